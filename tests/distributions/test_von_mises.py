import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose

from tests import truth
from tsa_jax import gvm, von_mises

KAPPA = np.r_[0, np.geomspace(1e-8, 1e8, 97), 9.99, 10.01, 21.99, 22.01]


def test_closed_forms_match_scipy(dtype, rng):
    mu = rng.uniform(-np.pi, np.pi, len(KAPPA))
    eta = (KAPPA[:, None] * np.c_[np.cos(mu), np.sin(mu)]).astype(dtype)
    kappa, mu = np.hypot(*eta.T.astype(float)), np.arctan2(*eta.T.astype(float)[::-1])
    eps = np.finfo(dtype).eps
    log_z = np.log(2 * np.pi * scipy.special.i0e(kappa)) + kappa
    assert_allclose(von_mises.log_normalizer(eta), log_z, rtol=4 * eps)
    ratio = scipy.special.i1e(kappa) / scipy.special.i0e(kappa)
    assert_allclose(
        von_mises.moments(eta), ratio[:, None] * np.c_[np.cos(mu), np.sin(mu)], atol=8 * eps
    )
    assert truth.apart(von_mises.mode(eta)[1:], mu[1:]).max() < 4 * eps
    s = (mu + rng.normal(size=len(mu)) / np.sqrt(1 + kappa)).astype(dtype)
    error = von_mises.log_prob(eta, s) - scipy.stats.vonmises.logpdf(s, kappa, mu)
    assert (np.abs(error) < 16 * eps * (4 + np.sqrt(kappa))).all()


def test_cdf_and_quantile_match_adaptive_integration(dtype, rng):
    kappa = np.repeat(np.r_[KAPPA, 1e16], 4).astype(dtype).astype(float)
    s = np.clip(2.5 * rng.normal(size=len(kappa)) / np.sqrt(1 + kappa), -3.1, 3.1).astype(dtype)

    def mass(k, end):
        area = scipy.integrate.quad(
            lambda t: np.exp(-2 * k * np.sin(t * end / 2) ** 2), 0, 1, epsrel=1e-13, epsabs=0
        )
        return 0.5 + end * area[0] / (2 * np.pi * scipy.special.i0e(k))

    exact, eps = np.array(list(map(mass, kappa, s.astype(float)))), np.finfo(dtype).eps
    eta = np.c_[kappa, 0 * kappa].astype(dtype)
    assert_allclose(von_mises.cdf(eta, s), exact, atol=16 * eps, rtol=0)
    found = np.asarray(von_mises.quantile(eta, exact.astype(dtype)), float)
    assert_allclose(list(map(mass, kappa, found)), exact, atol=16 * eps, rtol=0)


@pytest.mark.slow
def test_cdf_and_quantile_agree_with_the_generalized_ones(x64, rng):
    eta = rng.normal(size=(300, 2)) * np.r_[0, np.geomspace(1e-3, 1e3, 299)][:, None]
    s, q = rng.uniform(-9, 9, 300), rng.uniform(0, 1, 300)
    assert_allclose(von_mises.cdf(eta, s), gvm.cdf(eta[:, None], s), atol=1e-12)
    assert_allclose(von_mises.quantile(eta, q), gvm.quantile(eta[:, None], q), atol=1e-11)
    slopes = jax.jit(jax.grad(lambda eta: von_mises.quantile(eta, q[:200:20]).sum()))
    truth.assert_derivative(slopes, eta[:200:20], rng, reverse=False)


def test_density_does_not_overflow(dtype):
    density = np.exp(von_mises.log_prob(np.array([800, 0], dtype), dtype(0.1)))
    assert_allclose(density, 0.20732725444588, rtol=max(16 * np.finfo(dtype).eps, 1e-13))


@pytest.mark.slow
def test_derivatives_at_the_origin(dtype):
    zero = np.zeros(2, dtype)
    assert not jax.grad(von_mises.log_normalizer)(zero).any()
    assert not jax.grad(von_mises.mode)(zero).any()
    for outer in jax.jacfwd, jax.jacrev:
        assert_allclose(outer(jax.grad(von_mises.log_normalizer))(zero), np.eye(2) / 2)
        assert_allclose(outer(jax.grad(von_mises.log_prob))(zero, 1.0), -np.eye(2) / 2)
        assert_allclose(outer(von_mises.moments)(zero), np.eye(2) / 2)


@pytest.mark.parametrize(
    "function",
    [
        von_mises.log_normalizer,
        von_mises.moments,
        von_mises.mode,
        lambda eta: von_mises.log_prob(eta, 1.0),
        lambda eta: von_mises.cdf(eta, 1.0),
        lambda eta: von_mises.quantile(eta, 0.3),
    ],
)
@pytest.mark.slow
def test_gradients_and_bad_rows(function, x64, rng):
    truth.assert_derivative(
        function, rng.normal(size=(8, 2)) * np.geomspace(0.1, 300, 8)[:, None], rng
    )
    result = np.asarray(function(np.array([[1, 2], [np.nan, 0], [0, np.inf], [1e30, 0]])))
    assert np.isfinite(result[0]).all()
    assert np.isnan(result[1:]).all()


def test_bad_shapes_are_named():
    with pytest.raises(ValueError, match="eta must"):
        von_mises.moments(np.ones(3))
    with pytest.raises(ValueError, match=r"eta \(3,\), s \(4,\)"):
        von_mises.log_prob(np.ones((3, 2)), np.ones(4))
