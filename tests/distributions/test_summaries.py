"""Entropy, divergence, CDF, quantiles and conversions, for both distributions."""

import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

from tests import truth
from tsa_jax import gvm, von_mises


def rows(rng, order, scales):
    return rng.normal(size=(len(scales), order, 2)) * np.array(scales)[:, None, None]


def test_entropy_references(dtype):
    cases = truth.references("gvm")
    eta = np.array([np.pad(c["eta"], ((0, 64 - len(c["eta"])), (0, 0))) for c in cases], dtype)
    for case, row, entropy in zip(cases, eta, gvm.entropy(eta), strict=True):
        # One clear peak is well conditioned at any concentration; tied and flat ones are not.
        limit = 3000 * np.finfo(dtype).eps if case["mode_curvature"] else truth.bound(row, dtype)
        assert abs(entropy - case["entropy"]) < limit, case["name"]


@pytest.mark.slow
@pytest.mark.parametrize("order", [2, 12])
def test_float32_resolves_one_clear_peak_at_any_concentration(order, rng):
    eta = rows(rng, order, np.geomspace(1, 1e7, 200) / order).astype("f4")
    with jax.enable_x64(True):
        mode, entropy = (np.asarray(f(eta.astype(float))) for f in (gvm.mode, gvm.entropy))
    assert truth.apart(gvm.mode(eta), mode).max() < 1e-5
    assert_allclose(gvm.entropy(eta), entropy, atol=1e-3)


@pytest.mark.slow
def test_von_mises_entropy_and_its_slope(dtype):
    kappa = np.r_[0, np.geomspace(1e-3, 1e8, 60)].astype(dtype)
    eta = kappa[:, None] * np.array([0, -1], dtype)
    k = kappa.astype(float)
    large = np.maximum(k, 1e3)
    series = (
        np.log(2 * np.pi * np.e / large) / 2
        + 1 / (4 * large)
        + 3 / (16 * large**2)
        + 25 / (96 * large**3)
    )
    expected = np.where(k > 1e3, series, scipy.stats.vonmises.entropy(np.maximum(k, 1e-30)))
    tolerance = max(2e-12, 64 * np.finfo(dtype).eps)
    assert_allclose(von_mises.entropy(eta), expected, atol=tolerance)
    assert_allclose(gvm.entropy(eta[:, None]), expected, atol=30 * tolerance)
    assert_allclose(
        von_mises.entropy(np.array([1000, 0], dtype)), -2.03468891852547, atol=tolerance
    )
    slope = jax.vmap(jax.grad(von_mises.entropy))(eta)[k > 1e5, 1]
    assert_allclose(slope, 1 / (2 * k[k > 1e5]), rtol=1e-4)


@pytest.mark.slow
def test_divergence_matches_brute_force(dtype, rng):
    eta, other = (
        rows(rng, 2, [0, 0.3, 5, 200]).astype(dtype),
        rows(rng, 3, [4, 0, 90, 2]).astype(dtype),
    )
    s = truth.grid(2**14)
    for module, p, q, pick in (
        (gvm, eta, other, np.s_[:]),
        (von_mises, eta[:, :1], other[:, :1], np.s_[:, 0]),
    ):
        log_p, log_q = (truth.f(r, s) - truth.log_normalizer(r)[:, None] for r in (p, q))
        expected = 2 * np.pi * np.mean(np.exp(log_p) * (log_p - log_q), axis=1)
        tolerance = 200 * np.finfo(dtype).eps
        assert_allclose(
            module.kl_divergence(p[pick], q[pick]), expected, rtol=tolerance, atol=tolerance
        )


@pytest.mark.slow
@pytest.mark.parametrize("module", [von_mises, gvm])
@pytest.mark.parametrize("kappa", [1e4, 1e6, 1e8])
def test_divergence_of_sharp_neighbours_is_gaussian(module, kappa, dtype):
    p, q = (
        np.array([[k * np.cos(mu), k * np.sin(mu)]], dtype)
        for k, mu in [(kappa, 2), (2 * kappa, 2 + kappa**-0.5)]
    )
    assert_allclose(module.kl_divergence(p, q), (3 - np.log(2)) / 2, rtol=5e-3)
    assert 0 <= module.kl_divergence(p, p).item() < 1e-4


@pytest.mark.slow
def test_the_curvature_of_the_divergence_is_the_fisher_information(x64, rng):
    for module, eta in (von_mises, np.zeros(2)), (gvm, rng.normal(size=(2, 2))):
        curvature = jax.jit(jax.hessian(module.kl_divergence, 1))(eta, eta)
        assert_allclose(curvature, jax.hessian(module.log_normalizer)(eta), atol=1e-12)


@pytest.mark.slow
def test_cdf_matches_a_fourier_series(dtype, rng):
    eta = np.concatenate(
        [rows(rng, 3, [0, 0.5, 8, 300, 1e4]), [[[0, 0], [-500, 0], [0, 0]]]]
    ).astype(dtype)
    q = np.linspace(0.001, 0.999, 41, dtype=dtype)[:, None]
    s = np.asarray(gvm.quantile(eta, q))
    assert (np.diff(s, axis=0) > 0).all()
    density = np.exp(truth.f(eta, truth.grid(2**14)) - truth.log_normalizer(eta)[:, None])
    terms, n = np.fft.rfft(density)[:, 1:] / 2**14, np.arange(1, 2**13 + 1)
    run = s.astype(float) + np.pi
    expected = run / (2 * np.pi) + 2 * (
        terms * np.expm1(1j * n * run[..., None]) / (1j * n)
    ).real.sum(-1)
    limit = np.finfo(dtype).eps * (64 + 16 * density.max(axis=1)) + truth.bound(eta, dtype) / 16
    assert (np.abs(gvm.cdf(eta, s) - expected) < limit).all()
    assert (np.abs(q - expected) < limit).all()


@pytest.mark.parametrize("kappa", [1e6, 1e8])
def test_sharp_quantiles_are_gaussian(kappa, dtype):
    mu, q = np.array([0, np.pi / 32, -2.5]), np.array([0.01, 0.3, 0.5, 0.9], dtype)[:, None]
    eta = von_mises.from_kappa_mu(dtype(kappa), mu.astype(dtype))
    s = von_mises.quantile(eta, q)
    assert_allclose((s - mu) * kappa**0.5, scipy.stats.norm.ppf(q).repeat(3, 1), atol=0.02)
    assert_allclose(von_mises.cdf(eta, s), q.repeat(3, 1), atol=0.005)


def test_the_ends_and_bad_rows(dtype):
    eta, pi = np.array([[0, 0], [3, 4], [-1e5, 0], [1e5, 0]], dtype)[:, None], dtype(np.pi)
    assert (von_mises.cdf(eta, np.array([-pi, pi])) == np.array([0, 1])).all()
    assert (von_mises.quantile(eta, np.array([0, 1], dtype)) == np.array([-pi, pi])).all()
    assert np.isnan(von_mises.quantile(eta, np.array([-0.1, np.nan], dtype))).all()
    assert_allclose(np.diff(von_mises.cdf(eta, np.array([1, 1 + 2 * pi], dtype))), 1, atol=1e-5)
    assert np.isnan(von_mises.cdf(eta, np.array([np.inf, np.nan], dtype))).all()
    eta[1:, 0, 0] = np.nan, np.inf, 1e30
    for function in von_mises.cdf, von_mises.quantile:
        result = np.asarray(function(eta, np.array([0.5, 1], dtype)))
        assert np.isfinite(result[0]).all()
        assert np.isnan(result[1:]).all()


@pytest.mark.slow
@pytest.mark.parametrize("function", [gvm.cdf, gvm.quantile, lambda eta, s: gvm.entropy(eta) * s])
def test_derivatives_match_finite_differences(function, x64, rng):
    point = rows(rng, 2, [0, 1, 30]), np.array([0.2, 0.5, 0.7])
    truth.assert_derivative(lambda p: function(*p), point, rng)
    slope = jax.jit(jax.grad(lambda *p: function(*p).sum()))
    truth.assert_derivative(lambda p: slope(*p), point, rng, tolerance=1e-5, reverse=False)


def test_conversions(x64):
    kappa, mu, s = np.array([2.0, 0.0, 1.5]), np.array([0.4, 0.0, -0.7]), np.linspace(-3, 3, 7)
    k = np.arange(1, 4)[:, None]
    for convention, angles in ("phase", k * s - mu[:, None]), ("location", k * (s - mu[:, None])):
        eta = gvm.from_kappa_mu(kappa, mu, convention=convention)
        assert_allclose(truth.f(eta, s), kappa @ np.cos(angles))
        assert_allclose(gvm.to_kappa_mu(eta, convention=convention), (kappa, mu))
    assert_allclose(von_mises.to_kappa_mu(von_mises.from_kappa_mu(kappa, mu)), (kappa, mu))


@pytest.mark.slow
def test_vmap_over_queries_alone_matches_the_batch(rng):
    eta, q = rows(rng, 2, [1, 40]), rng.uniform(0.01, 0.99, (3, 2))
    s = jax.vmap(gvm.quantile, (None, 0))(eta, q)
    assert_allclose(s, gvm.quantile(eta, q), atol=1e-5)
    assert_allclose(jax.vmap(gvm.cdf, (None, 1))(eta, s.T), q, atol=1e-4)
