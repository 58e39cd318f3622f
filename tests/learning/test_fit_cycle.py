import functools

import jax
import numpy as np
import planted
import pytest
import scipy.ndimage
import scipy.sparse
import skimage.data
import skimage.transform
from numpy.testing import assert_allclose

import tsa_jax as tsa
from tests import truth
from tsa_jax.learning.cycles import counts, curves, tours

fit = functools.partial(tsa.fit_cycle, jax.random.key(0), progress=False)


@pytest.fixture
def angles(rng):
    return rng.uniform(-np.pi, np.pi, 120)


def test_a_planted_cycle_is_found_and_new_samples_are_placed(rng, angles):
    y = planted.cycle(rng, angles, 60)
    params, report = fit(y[:90])
    assert report.structured
    assert str(report).startswith("cycle found")
    found = np.r_[report.angles, tsa.cycle.map_estimate(params, y[90:])]
    assert planted.mean_error(found, angles) < 8


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:no cycle found")
def test_a_weak_ring_among_many_features_is_found_with_honest_doubt(rng):
    squares = []
    for _ in range(6):
        angles = rng.uniform(-np.pi, np.pi, 50)
        _, report = fit(planted.cycle(rng, angles, 2000, order=1, noise=5))
        error = planted.mean_error(report.angles, angles)
        assert error < 14
        variance = 2 * (1 - np.linalg.norm(tsa.gvm.moments(report.posterior)[:, 0], axis=-1))
        squares.append(np.pi / 2 * np.radians(error) ** 2 / variance.mean())
    assert 0.6 < np.mean(squares) < 1.4


@pytest.mark.slow
def test_known_angles_fix_zero_and_direction_so_that_peaks_are_right(rng, angles, dtype):
    peaks = np.linspace(-3, 3, 30)
    y = np.c_[np.cos(angles[:, None] - peaks), np.zeros((120, 6))] + rng.normal(0, 0.2, (120, 36))
    y[:, -1] = 7
    for sign in 1, -1:
        known = np.where(np.arange(120) < 5, sign * angles, np.nan)
        params, report = fit(y.reshape(120, 6, 6).astype(dtype), angles=known)
        assert truth.apart(report.angles, sign * angles).mean() < 0.08
        assert truth.apart(report.peak[:30], sign * peaks).mean() < 0.1
        assert report.strength[:30].min() > 0.85 > 0.15 > report.strength[30:].max()
        assert params.curve.dtype == report.angles.dtype == dtype
        assert_allclose(tsa.cycle.predict(params, sign * peaks[8])[1, 2], 1, atol=0.12)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_each_group_has_its_own_mean_at_any_scale(unit, rng, angles):
    group = np.arange(120) % 3
    y = unit * (planted.cycle(rng, angles, 60) + rng.normal(0, 20, (3, 60))[group])
    labels = np.array(["a", "b", "c"])[group]
    params, report = fit(y, groups=labels)
    assert report.structured
    assert planted.mean_error(report.angles, angles) < 8
    assert planted.mean_error(tsa.cycle.map_estimate(params, y, groups=labels), angles) < 8


@pytest.mark.slow
def test_counts_are_the_same_dense_sparse_or_mapped(rng, angles, tmp_path):
    y = rng.poisson(np.exp(planted.cycle(rng, angles, 80, order=1, noise=0, factors=0)))
    np.save(tmp_path / "y.npy", y.astype(">u2"))
    _, report = fit(y, counts=True)
    assert report.structured
    assert planted.mean_error(report.angles, angles) < 6
    for same in scipy.sparse.coo_array(y), np.load(tmp_path / "y.npy", mmap_mode="r"):
        assert truth.apart(fit(same, counts=True)[1].angles, report.angles).max() < 1e-3


@pytest.mark.slow
def test_a_sequence_learns_its_motion(rng):
    angles = np.cumsum(rng.normal(0.2, 0.15, 3000))
    y = planted.cycle(rng, angles, 12)
    params, report = fit(y[:2000], sequence=True)
    assert report.structured
    assert_allclose([params.motion.drift, params.motion.spread], [0.2, 0.15], atol=0.03)
    track = tsa.sequences.smooth(params.motion, tsa.cycle.posterior(params, y[2000:]))
    alone = planted.mean_error(tsa.cycle.map_estimate(params, y[2000:]), angles[2000:])
    assert planted.mean_error(track.angle, angles[2000:]) < 0.7 * alone


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(24, 500), (100, 10)])
@pytest.mark.parametrize("kind", planted.NULLS)
def test_no_cycle_is_found_where_there_is_none(kind, shape, rng):
    with pytest.warns(UserWarning, match="no cycle found"):
        _, report = fit(planted.null(rng, kind, *shape))
    assert not report.structured
    assert str(report).startswith("NO CYCLE FOUND")


@pytest.mark.slow
def test_clean_views_are_a_cycle_in_any_order_and_half_of_them_are_not(rng):
    angles, image = np.arange(72) * np.pi / 36, skimage.data.camera()[::16, ::16]
    views = np.array([skimage.transform.rotate(image, 5 * n) for n in range(72)])
    for rows in np.arange(72), rng.permutation(72):
        _, report = fit(views[rows])
        assert report.structured
        assert planted.mean_error(report.angles, angles[rows]) < 1
    with pytest.warns(UserWarning, match="no cycle found"):
        assert not fit(rng.permutation(views[:36]))[1].structured


@pytest.mark.slow
def test_a_long_memory_among_many_features_is_no_cycle(rng):
    for _ in range(3):
        y = scipy.ndimage.gaussian_filter1d(rng.normal(size=(100, 2000)), 2, axis=0)
        with pytest.warns(UserWarning, match="no cycle found"):
            assert not fit(y, sequence=True)[1].structured


@pytest.mark.slow
def test_a_folded_start_for_sparse_counts_is_undone(rng):
    angles, peaks = rng.uniform(-np.pi, np.pi, 400), rng.uniform(-np.pi, np.pi, 20)
    y = rng.poisson(2 * np.exp(3 * (np.cos(angles[:, None] - peaks) - 1))).astype(np.float32)
    weights = counts.untangled(rng, y, np.ones((400, 1)), 2 * np.abs(angles))
    assert planted.mean_error(curves.angles_of(weights), angles) < 25


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (np.full((20, 3), np.nan), {}, "row 0"),
        (-np.ones((20, 3)), {"counts": True}, "not negative"),
        (np.full((20, 3), 0.5), {"counts": True}, "must be whole"),
        (np.ones((9, 3)), {}, "too few samples"),
        (np.ones(20), {}, "must have shape"),
        (np.ones((20, 3)), {}, "constant|var"),
        (np.eye(20), {"groups": [0] * 19}, "one label for each"),
        (np.eye(20), {"groups": [0] * 19 + [1]}, "at least 3"),
        (np.eye(20), {"angles": np.zeros(19)}, "angles must have shape"),
        (np.eye(20), {"angles": np.full(20, 90)}, "radians"),
        (np.eye(20), {"order": 15}, "order must be at most"),
    ],
)
def test_bad_input_is_named(y, options, message):
    with pytest.raises(ValueError, match=message):
        fit(y, **options)


def test_a_tour_unwinds_a_nearly_symmetric_object(rng):
    angles, orders = rng.permutation(np.arange(41) * 2 * np.pi / 41), np.arange(1, 30)
    waves = np.exp(1j * np.outer(angles, orders)) * np.where(orders % 2, 0.3, 1) / orders**1.25
    views = waves.view(float) @ rng.normal(size=(58, 400))
    for guess in 2 * angles, angles + 0.05 * rng.normal(size=41):
        found = tours.retraced(views, guess)
        assert max(abs(np.exp(1j * (found + sign * angles)).mean()) for sign in (1, -1)) > 0.999
    assert tours.retraced(rng.normal(size=(41, 400)), angles) is None
