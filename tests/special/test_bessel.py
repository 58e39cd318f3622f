import jax
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

from tests import truth
from tsa_jax import bessel


def test_log_i0_and_its_derivatives(dtype):
    x = np.r_[-np.geomspace(1e-3, 1e8, 50), np.linspace(0.1, 40, 400)].astype(dtype)
    exact, eps = x.astype(float), np.finfo(dtype).eps
    ratio = scipy.special.i1e(exact) / scipy.special.i0e(exact)
    log_i0 = np.log(scipy.special.i0e(exact)) + np.abs(exact)
    assert_allclose(bessel.log_i0(x), log_i0, rtol=4 * eps, atol=1e-15)
    assert_allclose(jax.vmap(jax.grad(bessel.log_i0))(x), ratio, rtol=16 * eps)
    second = jax.vmap(jax.hessian(bessel.log_i0))(x)
    assert_allclose(second, 1 - ratio / exact - ratio**2, atol=32 * eps)


def test_log_i0_at_the_extremes(dtype):
    eps = np.finfo(dtype).eps
    assert_allclose(bessel.log_i0(dtype(1e4)), 9994.47590378143, rtol=4 * eps)
    assert_allclose(bessel.log_i0(np.array([1e-10, 1e30], dtype)), [2.5e-21, 1e30], rtol=4 * eps)
    assert jax.grad(bessel.log_i0)(dtype(0)) == 0
    assert jax.hessian(bessel.log_i0)(dtype(0)) == 0.5
    assert np.isnan(bessel.log_i0(np.array([np.nan, np.inf], dtype))).all()


def test_log_iv_references(dtype):
    cases = truth.references("bessel")
    n, x, log_i, ratio = (np.array([c[key] for c in cases]) for key in ("n", "x", "log_i", "ratio"))
    tolerance = 1e-12 if dtype == np.float64 else 2e-5
    result = bessel.log_iv(n, x.astype(dtype))
    assert result.dtype == dtype
    assert (np.abs(result - log_i) <= tolerance * np.maximum(1, np.abs(log_i))).all()
    slope = jax.vmap(jax.grad(bessel.log_iv, 1))(n, x.astype(dtype))
    assert_allclose(slope, ratio + n / x, rtol=tolerance, atol=1e-30)


def test_log_iv_across_the_change_of_method(dtype):
    n, x = np.arange(-35, 36)[:, None], np.linspace(0.25, 35, 140)
    expected = np.log(scipy.special.ive(n, x)) + x
    assert_allclose(bessel.log_iv(n, x.astype(dtype)), expected, atol=500 * np.finfo(dtype).eps)


@pytest.mark.slow
def test_log_iv_at_the_edges(dtype):
    assert_allclose(
        bessel.log_iv(200, dtype(1)), -1001.86017952713, rtol=max(1e-14, 4 * np.finfo(dtype).eps)
    )
    assert bessel.log_iv([0, 1, 500], dtype(0)).tolist() == [0, -np.inf, -np.inf]
    assert jax.grad(bessel.log_iv, 1)(0, dtype(0)) == 0
    assert jax.hessian(bessel.log_iv, 1)(0, dtype(0)) == 0.5
    assert np.isnan(bessel.log_iv([0, 0, 0, 0.5], np.array([-1, np.nan, np.inf, 1], dtype))).all()
