import dataclasses

import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from tests import truth
from tsa_jax import coupled, gvm

LAYOUTS = {
    "complete": (6, (1, 2, 3), None),
    "undercomplete, odd, signed, repeated": (13, (2, -2, 0, 2, -5), None),
    "own noise outside": (9, (-1, 4), 1.7),
    "nothing turns": (5, (0, 0), None),
}


def example(rng, layout):
    dimension, frequencies, outside = LAYOUTS[layout]
    params, x, y, _ = truth.planted(
        rng, frequencies, dimension=dimension, count=4, sigma=0.4, outside=outside
    )
    return dataclasses.replace(params, prior=rng.normal(size=(6, 2))), x, y


def log_joint(params, x, y, s):
    """log p(y, s | x) as (pairs, angles)."""
    phi = np.outer(s, params.frequencies)
    prior = truth.f(params.prior, s) - truth.log_normalizer(params.prior)
    return truth.log_gaussian(params, phi, x[:, None], y[:, None]) + prior


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inference_matches_direct_integration(layout, dtype, rng):
    params, x, y = example(rng, layout)
    s, tolerance = truth.grid(4096), 1e-10 if dtype == np.float64 else 3e-4
    joint = log_joint(params, x, y, s)
    marginal = logsumexp(joint, axis=1) + np.log(2 * np.pi / len(s))
    given = truth.cast((params, x, y), dtype)
    assert coupled.log_marginal(*given).dtype == dtype
    assert_allclose(coupled.log_marginal(*given), marginal, atol=tolerance, rtol=0)
    density = gvm.log_prob(coupled.posterior(*given)[:, None], s.astype(dtype))
    assert_allclose(density, joint - marginal[:, None], atol=tolerance, rtol=0)
    best = np.diag(log_joint(params, x, y, np.asarray(coupled.map_estimate(*given), float)))
    assert (best >= joint.max(axis=1) - tolerance).all()


@pytest.mark.slow
def test_the_map_is_the_global_maximum_of_100_000_hard_posteriors(dtype, rng):
    eta = rng.normal(size=(4, 25_000, 4, 2))
    small = 10 ** rng.uniform(-14, -1, (3, 25_000, 1, 1))
    eta[1, :, ::2] *= small[0]  # two nearly tied peaks
    eta[2] = small[1] * eta[2] + [[4, 0], [-1, 0], [0, 0], [0, 0]]  # flat to fourth order
    eta[3] = small[2] * eta[3] + [[15, 0], [-6, 0], [1, 0], [0, 0]]  # and to sixth
    turned = (
        eta.reshape(-1, 4, 2) @ [1, 1j] * np.exp(1j * rng.normal(size=(100_000, 1)) * [1, 2, 3, 4])
    )
    y = (turned * 10 ** rng.uniform(-3, 5, (100_000, 1))).view(float).astype(dtype)
    params = truth.cast(coupled.Params(np.eye(8), 1.0, np.zeros((4, 2)), (1, 2, 3, 4)), dtype)
    estimate = coupled.map_estimate(params, np.tile([1, 0], 4).astype(dtype), y)
    # Every stationary point is a root of a polynomial in exp(is).
    eta = y.astype(float).reshape(-1, 4, 2)
    slopes = eta @ [1, -1j] * [1, 2, 3, 4]
    slopes[:, 3] += 1e-17 * np.abs(slopes).max(axis=1)
    companion = np.tile(np.eye(8, k=-1, dtype=complex), (100_000, 1, 1))
    companion[:, 0] = np.c_[-slopes[:, 2::-1], np.zeros(100_000), slopes.conj()] / slopes[:, 3:]
    highest = truth.f_by_row(eta[:, None], np.angle(np.linalg.eigvals(companion))).max(axis=1)
    shortfall = (highest - truth.f_by_row(eta, estimate)) / np.linalg.norm(eta, axis=-1).sum(axis=1)
    assert shortfall.max() < 16 * np.finfo(dtype).eps


@pytest.mark.parametrize(("sigma", "error"), [(1e-3, 0.02), (0.05, 1e-3), (0.1, 1e-3)])
def test_float32_likelihood_survives_low_noise(sigma, error, rng):
    params, x, y, _ = truth.planted(rng, (1, 2, 5), dimension=40, count=8, sigma=sigma)
    with jax.enable_x64(True):
        exact = np.asarray(coupled.log_marginal(params, x, y))
    assert_allclose(coupled.log_marginal(params, x, y), exact, atol=error)


@pytest.mark.parametrize("layout", ["complete", "own noise outside"])
@pytest.mark.slow
def test_gradients_match_finite_differences(layout, x64, rng):
    truth.assert_derivative(lambda point: coupled.log_marginal(*point), example(rng, layout), rng)


@pytest.mark.slow
def test_a_blank_patch_under_a_flat_prior_has_finite_derivatives(dtype, rng):
    params = truth.cast(truth.planted(rng, (1, 0, -3), dimension=7, count=1)[0], dtype)
    blank = np.zeros(7, dtype)
    gradient = jax.grad(coupled.log_marginal, (0, 1, 2))(params, blank, blank)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    assert_allclose(gradient[0].sigma, -7 / 0.2, rtol=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_pair_is_nan_alone(bad, rng):
    params, x, y = example(rng, "own noise outside")
    spoiled = y.copy()
    spoiled[2, 3] = bad
    for function in coupled.log_marginal, coupled.map_estimate, coupled.posterior:
        result = np.asarray(function(params, x, spoiled))
        assert np.isnan(result[2]).all()
        assert_allclose(result[[0, 1, 3]], np.asarray(function(params, x, y))[[0, 1, 3]], atol=1e-4)


def test_transform_is_the_group_action(x64, rng):
    params, x, _ = example(rng, "undercomplete, odd, signed, repeated")
    angle = rng.normal(size=(3, 1))
    expected = truth.turn(params.basis, angle[..., None] * params.frequencies, x)
    assert_allclose(coupled.transform(params, angle, x), expected, atol=1e-13)


@pytest.mark.slow
def test_samples_follow_the_model(rng):
    params, x, _ = example(rng, "own noise outside")
    x = np.broadcast_to(x[0], (20_000, 9))
    y, angle = coupled.sample(jax.random.key(0), params, x)
    assert scipy.stats.kstest(truth.cdf(params.prior, angle), "uniform").pvalue > 1e-3
    noise = y - truth.turn(params.basis, np.outer(angle, params.frequencies), x)
    inside = params.basis @ params.basis.T
    whitened = noise @ (inside / 0.4 + (np.eye(9) - inside) / 1.7)
    assert_allclose(np.cov(whitened.T), np.eye(9), atol=0.04)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"frequencies": (1, 2)}, "frequencies has 2"),
        ({"frequencies": (1, 2.5, 3)}, "frequencies must"),
        ({"frequencies": (1, 2, -7)}, "K >= 7"),
        ({"basis": np.ones((6, 5))}, "basis must"),
        ({"basis": np.ones((7, 6))}, "x must"),
        ({"sigma": np.ones(3)}, "sigma must"),
    ],
)
def test_bad_shapes_are_named(change, named, rng):
    params, x, y = example(rng, "complete")
    with pytest.raises(ValueError, match=named):
        coupled.log_marginal(dataclasses.replace(params, **change), x, y)


@pytest.mark.parametrize("unit", [2.0**-90, 2.0**90])
def test_low_noise_is_recognised_in_any_unit(unit, rng):
    params, x, y, _ = truth.planted(rng, (1, 2, 5), dimension=40, count=8, sigma=1e-3)
    scaled = coupled.Params(params.basis, params.sigma * unit, params.prior, params.frequencies)
    found = coupled.log_marginal(scaled, x * unit, y * unit) + 40 * np.log(unit)
    assert_allclose(found, coupled.log_marginal(params, x, y), atol=0.02)
