import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from scipy.special import i0e, logsumexp

from tests import truth
from tsa_jax import uncoupled, von_mises


def example(rng, dimension=7, outside=None):
    params = uncoupled.Params(
        truth.orthonormal(rng, dimension, 2), 0.3, rng.normal(size=(2, 2)), outside
    )
    return params, *rng.normal(size=(2, 3, dimension))


@pytest.mark.parametrize(("dimension", "outside"), [(4, None), (7, None), (7, 1.3)])
def test_inference_matches_direct_integration(dimension, outside, dtype, rng):
    params, x, y = example(rng, dimension, outside)
    s, tolerance = truth.grid(256), 1e-10 if dtype == np.float64 else 1e-4
    phi = np.stack(np.meshgrid(s, s, indexing="ij"), axis=-1)
    priors = (
        truth.f(params.prior[:, None], s) - truth.log_normalizer(params.prior[:, None])[:, None]
    )
    joint = truth.log_gaussian(params, phi, x[:, None, None], y[:, None, None])
    joint += np.add.outer(*priors)
    marginal = logsumexp(joint, axis=(1, 2)) + 2 * np.log(2 * np.pi / len(s))
    given = truth.cast((params, x, y), dtype)
    assert_allclose(uncoupled.log_marginal(*given), marginal, atol=tolerance, rtol=0)
    density = von_mises.log_prob(uncoupled.posterior(*given)[:, None, None], phi.astype(dtype))
    assert_allclose(density.sum(-1), joint - marginal[:, None, None], atol=tolerance, rtol=0)
    best = phi.reshape(-1, 2)[joint.reshape(3, -1).argmax(axis=1)]
    assert truth.apart(uncoupled.map_estimate(*given), best).max() < 0.013


def test_sinusoidal_filters_give_the_dft(x64, rng):
    size, bins = 17, np.arange(1, 9)
    angles = 2 * np.pi * np.outer(np.arange(size), bins) / size
    basis = np.stack([np.cos(angles), -np.sin(angles)], axis=-1).reshape(size, -1) * np.sqrt(
        2 / size
    )
    params = uncoupled.Params(basis, 1.0, np.zeros((8, 2)))
    reference, signal = basis @ np.tile([1.0, 0.0], 8), rng.normal(size=size)
    spectrum = np.fft.fft(signal)[bins] * np.sqrt(2 / size)
    assert_allclose(uncoupled.posterior(params, reference, signal) @ np.array([1, 1j]), spectrum)
    assert_allclose(uncoupled.map_estimate(params, reference, signal), np.angle(spectrum))


def test_gradients_match_finite_differences(x64, rng):
    truth.assert_derivative(lambda point: uncoupled.log_marginal(*point), example(rng, 7, 1.3), rng)


@pytest.mark.slow
def test_a_blank_patch_under_a_flat_prior_has_finite_derivatives(dtype, rng):
    params = truth.cast(
        uncoupled.Params(truth.orthonormal(rng, 5, 2), 0.5, np.zeros((2, 2))), dtype
    )
    blank = np.zeros(5, dtype)
    for derivative in jax.grad, jax.hessian:
        result = derivative(uncoupled.log_marginal, (0, 1, 2))(params, blank, blank)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))


def test_a_bad_pair_is_nan_alone(rng):
    params, x, y = example(rng)
    x[0, 0], y[1, 1] = np.inf, np.nan
    for function in uncoupled.log_marginal, uncoupled.map_estimate, uncoupled.posterior:
        result = np.asarray(function(params, x, y))
        assert np.isnan(result[:2]).all()
        assert np.isfinite(result[2]).all()


def test_transform_and_sample(x64, rng):
    params, x, _ = example(rng)
    x = np.broadcast_to(x[0], (20_000, 7))
    y, angle = uncoupled.sample(jax.random.key(0), params, x)
    mean = truth.turn(params.basis, angle, x)
    assert_allclose(uncoupled.transform(params, angle, x), mean, atol=1e-13)
    assert_allclose(np.cov((y - mean).T) / 0.09, np.eye(7), atol=0.04)
    for prior, draws in zip(params.prior, angle.T, strict=True):
        assert scipy.stats.kstest(truth.cdf(prior[None], draws), "uniform").pvalue > 1e-3
    with pytest.raises(ValueError, match="angle must"):
        uncoupled.transform(params, np.ones(3), x)


@pytest.mark.parametrize("kappa", [0, 3, 30, 1e7])
def test_float32_likelihood_survives_low_noise_and_a_sharp_prior(kappa, rng):
    basis, x, sigma = truth.orthonormal(rng, 6, 3), rng.normal(size=(20, 6)), 1e-3
    y = truth.turn(basis, rng.vonmises(1, kappa, (20, 3)), x) + sigma * rng.normal(size=x.shape)
    u, v, prior = (x @ basis).view(complex), (y @ basis).view(complex), kappa * np.exp(1j)
    after = np.abs(prior + u.conj() * v / sigma**2)
    exact = after - kappa - (np.abs(u) ** 2 + np.abs(v) ** 2) / (2 * sigma**2)
    exact += np.log(i0e(after) / i0e(kappa) / (2 * np.pi * sigma**2))
    params = uncoupled.Params(basis, sigma, np.tile([prior.real, prior.imag], (3, 1)))
    assert_allclose(uncoupled.log_marginal(params, x, y), exact.sum(axis=1), atol=0.005)
