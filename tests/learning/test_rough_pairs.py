"""The troubles of real pairs, the parts that they call for, and the verdict."""

import dataclasses

import jax
import numpy as np
import pytest
import robustness
import scipy.ndimage
import skimage.data
import skimage.transform
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import tsa_jax as tsa
from tests import truth
from tsa_jax.learning.em.sample import Sample
from tsa_jax.learning.learner import Learner
from tsa_jax.learning.runtime.examples import split_apart
from tsa_jax.learning.runtime.pairs import load_pairs
from tsa_jax.models.protocol import parts_of

KEY = jax.random.key(0)
PARTS = {
    "none": set(),
    "noise in x": {"gains"},
    "background": {"centre"},
    "units": {"metric", "gains"},
    "mismatched": {"unrelated"},
    "turning mean": set(),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:left out")
@pytest.mark.parametrize("name", robustness.ROWS)
def test_each_trouble_is_solved_with_only_the_parts_that_it_needs(name, rng):
    true, x, y, angles = robustness.plant(rng, trial := robustness.ROWS[name])
    tested = x[: robustness.TESTED], y[: robustness.TESTED]
    params, report = tsa.fit_coupled(KEY, x[len(tested[0]) :], y[len(tested[0]) :], progress=False)
    assert report.structured
    assert params.frequencies == trial.frequencies
    (oracle, _), (error, coverage) = (
        robustness.score(tsa.coupled.posterior(model, *tested), angles[: robustness.TESTED])
        for model in (true, params)
    )
    assert error < 1.25 * oracle
    assert 0.85 < coverage < 0.95
    if name in PARTS:
        assert set(parts_of(params)) - {"levels", "unrelated_moments"} == PARTS[name]


@pytest.mark.slow
def test_a_learned_frame_reaches_transforms_invariants_and_further_training(dtype, rng):
    trial = robustness.Trial(("background", "units"), (1, 2, 3), dimension=6, sigma=0.02)
    true, x, y, _ = truth.cast(robustness.plant(rng, trial), dtype)
    params, report = tsa.fit_coupled(KEY, x, y, progress=False)
    assert params.metric.dtype == dtype
    assert report.explained_variance > 0.99
    turned, units = tsa.coupled.transform(true, np.pi, x[:50]), 1 / true.metric.diagonal()
    assert_allclose((tsa.coupled.transform(params, np.pi, x[:50]) - turned) / units, 0, atol=0.02)
    before, after = (tsa.invariants.features(params, a) for a in (x[:50], turned))
    assert_allclose(after, before, atol=0.01 * before.max())
    trained, again = tsa.fit_params(KEY, params, x, y, progress=False)
    assert_allclose(trained.centre, params.centre)
    assert_allclose(again.log_likelihood, report.log_likelihood, atol=0.5)


@pytest.mark.slow
def test_spare_planes_hold_nothing_and_lines_stay_orthogonal_in_training(rng):
    x, y, _ = tsa.datasets.shifted_noise(KEY, count=6000, shape=(5,))
    x, y = (np.c_[a, rng.normal(size=(6000, 4))] for a in (x, y))
    params, report = tsa.fit_coupled(KEY, x, y, planes=4, progress=False)
    assert params.frequencies == (0, 0, 1, 2)
    assert np.asarray(params.gains[:2]).tolist() == report.coherence[:2].tolist() == [0, 0]
    assert tsa.orbits.distance(params, x[:200], y[:200]).max() < 0.6
    trained, _ = tsa.fit_params(KEY, params, x, y, steps=50, progress=False)
    assert_allclose(trained.lines.T @ trained.basis, 0, atol=1e-5)
    assert_allclose(np.abs(trained.lines[:5]), 5**-0.5, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "whole", "lattice"),
    [((5, 5), False, (2, 2)), ((3, 41), False, (20, 1)), ((9, 9), True, (4, 4))],
)
def test_shifts_of_any_shape_are_explained_with_their_mean(shape, whole, lattice):
    x, y, _ = tsa.datasets.shifted_noise(KEY, count=12_000, shape=shape, whole_pixels=whole)
    params, report = tsa.fit_multiparameter(KEY, x, y, parameters=2, progress=False)
    assert params.frequencies == truth.waves(*lattice)
    assert report.explained_variance > 0.98


@pytest.mark.slow
def test_fit_uncoupled_recovers_every_independent_plane(rng):
    basis, x = truth.orthonormal(rng, 24, 8), rng.normal(size=(10_000, 24))
    y = truth.turn(basis, rng.uniform(-np.pi, np.pi, (10_000, 8)), x)
    params, report = tsa.fit_uncoupled(KEY, x, y + 0.3 * rng.normal(size=x.shape), progress=False)
    shares = np.square(basis.T @ params.basis).reshape(8, 2, 8, 2).sum(axis=(1, 3)) / 2
    assert shares.max(axis=1).min() > 0.99
    assert report.structured


@pytest.mark.slow
def test_pairs_of_views_of_one_picture_give_angles_for_unseen_views(rng):
    picture = skimage.transform.resize(skimage.data.camera(), (32, 32))
    views = np.array([skimage.transform.rotate(picture, 5 * n) for n in range(72)]).reshape(72, -1)
    seen, unseen = np.flatnonzero(np.arange(72) % 4), np.arange(0, 72, 4)
    params, report = tsa.fit_coupled(KEY, *views[rng.choice(seen, (2, 2000))], progress=False)
    assert report.structured
    first, second = rng.choice(unseen, (2, 200))
    found = tsa.coupled.map_estimate(params, views[first], views[second])
    errors = [truth.apart(sign * found, np.radians(5 * (second - first))) for sign in (1, -1)]
    assert np.degrees(np.mean(errors, axis=1).min()) < 4


def nulls(rng, name):
    x, noise = rng.normal(size=(2, 4000, 12))
    if name == "repeated":
        return x[rows := rng.integers(25, size=4000)], noise[rows]
    if name == "one step":
        return truth.planted(rng, (1, 2, 3), dimension=12, count=4000, angles=np.full(4000, 0.7))[
            1:3
        ]
    if name == "smooth":
        series = scipy.ndimage.gaussian_filter1d(x, 4, axis=0)
        return series[:-1], series[1:]
    turns = Rotation.from_rotvec({"3-D": 9, "small 3-D": 0.4}[name] * rng.normal(size=(4000, 3)))
    return x, (x.reshape(-1, 4, 3) @ turns.as_matrix()).reshape(-1, 12) + 0.05 * noise


@pytest.mark.slow
@pytest.mark.parametrize("name", ["repeated", "one step", "smooth", "3-D", "small 3-D"])
def test_nulls_are_not_structured_and_the_report_says_why(name, rng):
    with pytest.warns(UserWarning, match="no group structure") as caught:
        report = tsa.fit_coupled(KEY, *nulls(rng, name), progress=False)[1]
    assert not report.structured
    assert str(caught[0].message).split(": ", 1)[1] in str(report)


def test_the_verdict_passes_one_right_plane_and_fails_wrong_ones(rng):
    def failed(params, x, y):
        return Learner(rng, Sample.of(rng, load_pairs(x, y, planes=1))).failed_test(params)

    assert failed(*truth.planted(rng, (1,), dimension=2, count=200)[:3]) is None
    true, x, y, _ = truth.planted(rng, (1, 2, 3), dimension=6, count=4000, sigma=0.02)
    assert failed(true, x, y) is None
    mirrored = true.basis * [1, 1, 1, 1, 1, -1]
    mixed = tsa.stiefel.retract(true.basis + 0.25 * rng.normal(size=(6, 6)))
    for basis in mirrored, mixed:
        assert failed(dataclasses.replace(true, basis=basis), x, y) == "unexplained"
    step = truth.turn(true.basis, np.array([0.7, 1.4, 2.1]), x) + 0.1 * rng.normal(size=x.shape)
    assert failed(true, x, step) == "linear"


def test_held_out_pairs_share_no_example_with_the_rest(rng):
    examples = rng.integers(60, size=(2, 3000)).astype(float)
    held, unused = split_apart(examples, np.arange(0, 3000, 10))
    rest = np.delete(examples, np.r_[held, unused], axis=1)
    assert not np.isin(examples[:, held], rest).any()
    assert len(held) >= 16
    assert rest.shape[1] > 1500
