import jax
import numpy as np
import pytest
import scipy.ndimage
import skimage.data
from numpy.testing import assert_allclose, assert_array_equal

import tsa_jax as tsa
from tests import truth
from tsa_jax.models.protocol import parts_of

KEY = jax.random.key(0)


def fit(x, y, planes, key=KEY, **options):
    return tsa.fit_coupled(key, x, y, planes=planes, progress=False, **options)


def angle_error(params, x, y, angles):
    estimate = tsa.coupled.map_estimate(params, x, y)
    return min(np.median(truth.apart(estimate, sign * angles)) for sign in (1, -1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frequencies", "reach"),
    [
        ((2, 3, 7), np.pi),
        ((0, 2, -2), np.pi),
        ((17, 23, 30), np.pi),
        ((2, 3, 7), 0.1),
        ((5, 12, 30), 0.5),
    ],
)
def test_planted_frequencies_are_exact(frequencies, reach, rng):
    angles = rng.uniform(-reach, reach, 20_000)
    _, x, y, _ = truth.planted(rng, frequencies, dimension=13, count=20_000, angles=angles)
    params, report = fit(x, y, 3)
    assert params.frequencies == tuple(np.sort(np.abs(frequencies)) // np.gcd.reduce(frequencies))
    assert_allclose([params.sigma, params.sigma_outside], 0.2, rtol=0.05)
    assert report.structured
    assert report.coherence.min() > 0.97
    assert report.parameters_needed == "as asked"
    assert not parts_of(params)


@pytest.mark.slow
def test_many_planes_with_repeats_and_gaps(dtype, rng):
    frequencies = (0, 0, 1, 1, 1, 2, 5, 5, 11, 19, 30)
    _, x, y, angles = truth.planted(rng, frequencies, dimension=22, count=20_000)
    params, _ = fit(x.astype(dtype), y.astype(dtype), 11)
    assert params.frequencies == frequencies
    assert params.basis.dtype == dtype
    assert_allclose(params.basis.T @ params.basis, np.eye(22), atol=20 * np.finfo(dtype).eps)
    assert angle_error(params, x, y, angles) < 0.005


@pytest.mark.slow
def test_posteriors_are_calibrated_with_more_variance_outside(rng):
    _, x, y, angles = truth.planted(rng, (2, 3, 7), dimension=13, count=24_000, outside=1.5)
    params, _ = fit(x[4000:], y[4000:], 3)
    assert_allclose([params.sigma, params.sigma_outside], [0.2, 1.5], rtol=0.05)
    eta = np.asarray(tsa.coupled.posterior(params, x[:4000], y[:4000]))
    f = truth.f(eta, truth.grid(4096))
    weights = np.exp(f - f.max(axis=1, keepdims=True))
    denser = [
        (weights * (f > truth.f_by_row(eta, sign * angles[:4000])[:, None])).sum(1) / weights.sum(1)
        for sign in (1, -1)
    ]
    assert 0.88 < max(np.mean(mass < 0.9) for mass in denser) < 0.92


@pytest.mark.slow
def test_two_keys_give_one_canonical_model(rng):
    _, x, y, _ = truth.planted(rng, (3, -1, 4), dimension=13, count=20_000)
    first, second = (fit(x, y, 3, jax.random.key(seed))[0] for seed in (1, 2))
    assert_allclose(first.basis, second.basis, atol=0.05)
    assert_array_equal(first.basis, fit(x, y, 3, jax.random.key(1))[0].basis)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_any_scale(scale, rng):
    _, x, y, _ = truth.planted(rng, (1, 2, 4), dimension=13, count=20_000)
    params, report = fit(x * scale, y * scale, 3)
    assert params.frequencies == (1, 2, 4)
    assert_allclose(params.sigma, 0.2 * scale, rtol=0.05)
    likelihood = tsa.coupled.log_marginal(params, x * scale, y * scale).mean()
    assert_allclose(report.log_likelihood, likelihood, atol=0.3)


@pytest.mark.slow
def test_whole_shifts_of_smooth_integer_signals_from_a_memory_map(tmp_path, rng):
    x = 128 + 60 * scipy.ndimage.gaussian_filter1d(rng.normal(size=(12_000, 24)), 1.2, mode="wrap")
    x, shifts = x.clip(0, 255).astype("u1"), rng.integers(24, size=12_000)
    y = np.take_along_axis(x, (np.arange(24) - shifts[:, None]) % 24, axis=1)
    for name, array in ("x", x), ("y", y):
        np.save(tmp_path / name, array.reshape(-1, 4, 6))
    params, report = fit(*(np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in "xy"), 7)
    assert params.frequencies == tuple(range(1, 8))
    assert_allclose(np.abs(params.lines), 24**-0.5, atol=0.01)  # the mean
    assert angle_error(params, x, y, shifts * np.pi / 12) < 0.01
    assert report.explained_variance > 0.95


@pytest.mark.slow
def test_rotated_photographs_need_one_parameter(rng):
    windows = np.lib.stride_tricks.sliding_window_view(
        skimage.data.astronaut()[::2, ::2, 1], (14, 14)
    )
    x, y, _ = tsa.datasets.rotated_pairs(KEY, windows[*rng.integers(240, size=(2, 6000))])
    _, report = fit(x[:, 2:-2, 2:-2], y[:, 2:-2, 2:-2], 20)
    assert report.explained_variance > 0.95
    assert report.parameters_needed == "as asked"


@pytest.mark.slow
def test_white_signals_with_no_loud_direction(rng):
    x, angles = rng.normal(size=(20_000, 97)), rng.uniform(-np.pi, np.pi, (20_000, 1))
    y = np.fft.irfft(np.fft.rfft(x) * np.exp(1j * angles * np.arange(49)), 97)
    assert fit(x, y, 48)[0].frequencies == tuple(range(1, 49))


@pytest.mark.slow
def test_noiseless_pairs_stay_within_the_limits(rng):
    _, x, y, angles = truth.planted(rng, (1, 2, 4), dimension=13, count=20_000, sigma=0.0)
    params, report = fit(x, y, 3)
    assert params.frequencies == (1, 2, 4)
    assert report.structured
    assert np.isfinite(tsa.coupled.log_marginal(params, x, y)).all()
    assert angle_error(params, x, y, angles) < 1e-3


@pytest.mark.slow
def test_what_the_user_knows_is_kept(rng):
    true, x, y, angles = truth.planted(rng, (6, -2, 4), dimension=13, count=20_000)
    params, _ = fit(x, y, 3, angles=angles)
    assert params.frequencies == (2, 4, 6)
    expected = truth.turn(true.basis, 0.4 * np.array(true.frequencies), x)
    assert_allclose(tsa.coupled.transform(params, 0.4, x), expected, atol=0.1)
    for known in {"frequencies": (3, -1, 2)}, {"frequencies": (6, -2, 4)}, {"start": true}:
        params, report = fit(x, y, 3, **known)
        assert params.frequencies == known.get("frequencies", true.frequencies)
        assert_allclose(
            params.basis[:, :2] @ params.basis[:, :2].T,
            true.basis[:, :2] @ true.basis[:, :2].T,
            atol=0.03,
        )
        assert report.coherence.min() > 0.97


@pytest.mark.slow
@pytest.mark.parametrize("known", [False, True])
def test_the_prior_is_learned_on_request(known, rng):
    angles = rng.vonmises(0, 8, 20_000)
    _, x, y, _ = truth.planted(rng, (1, 2, 3), dimension=13, count=20_000, angles=angles)
    params, _ = fit(x, y, 3, learn_prior=True, angles=angles if known else None)
    assert tsa.gvm.kl_divergence([[8.0, 0.0]], params.prior) < 0.02


@pytest.mark.slow
def test_shuffled_pairs_are_not_a_confident_model(rng):
    _, x, y, _ = truth.planted(rng, (1, 2, 3), dimension=13, count=20_000)
    with pytest.warns(UserWarning, match="no group structure"):
        params, report = fit(x, rng.permutation(y), 3)
    assert not report.structured
    assert "NO GROUP STRUCTURE" in str(report)
    assert not params.gains.any()


@pytest.mark.slow
def test_noisy_copies_are_not_a_group(rng):
    x = rng.normal(size=(20_000, 13))
    with pytest.warns(UserWarning, match="no group structure"):
        assert not fit(x, x + 0.2 * rng.normal(size=x.shape), 3)[1].structured


def spoiled(x, value):
    x = x.copy()
    x[137, 2] = value
    return x


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda x, y: {"y": y[:-1]}, "same shape"),
        (lambda x, y: {"x": x[:, 0], "y": y[:, 0]}, r"shape \(N, D\)"),
        (lambda x, y: {"y": spoiled(y, np.nan)}, "y has a non-finite .* row 137"),
        (lambda x, y: {"x": spoiled(x, -np.inf)}, "x has a non-finite .* row 137"),
        (lambda x, y: {"x": x[:9], "y": y[:9]}, "too few pairs"),
        (lambda x, y: {"x": x[[0] * 200]}, "x is constant"),
        (lambda x, y: {"y": x}, "nothing moves"),
        (lambda x, y: {"x": x * 1j}, "real numbers"),
        (lambda x, y: {"planes": 4}, "needs 8 dimensions"),
        (lambda x, y: {"planes": 0}, "planes must"),
        (lambda x, y: {"frequencies": (1, 2, 3)}, "frequencies must"),
        (lambda x, y: {"angles": x}, "angles must"),
        (lambda x, y: {"angles": 50 * x[:, 0]}, "radians.*degrees"),
        (lambda x, y: {"dtype": np.float64}, "64-bit mode"),
        (lambda x, y: {"start": "model"}, "start must"),
    ],
)
def test_bad_input_is_named(change, named, rng):
    x, y = rng.normal(size=(2, 200, 6))
    with pytest.raises(ValueError, match=named):
        fit(**{"x": x, "y": y, "planes": 2} | change(x, y))
