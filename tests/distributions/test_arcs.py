import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

from tests import truth
from tsa_jax import gvm, von_mises


def shortest(eta, level, nodes=2**16):
    """The least width over every start on a fine grid."""
    edges = np.linspace(-np.pi, np.pi, nodes + 1)
    below = truth.cdf(eta, edges, nodes)
    ends = np.interp(below + level, np.r_[below, below + 1], np.r_[edges, edges + 2 * np.pi])
    return (ends - edges).min()


def test_a_von_mises_arc_crosses_pi(dtype):
    eta = np.array([[-30, 0], [0, 0], [0, 1e12], [1, 0], [1, 0]], dtype)
    low, high = von_mises.arc(eta, np.array([0.9, 0.5, 0.9, 1.5, -0.5], dtype))
    assert_allclose([low[:2], high[:2]], np.outer([1, -1], [np.pi - 0.3028, -np.pi / 2]), atol=1e-4)
    assert_allclose(high[2] - low[2], 2 * 1.6448536e-6, atol=3 * np.finfo(dtype).eps, rtol=1e-6)
    assert np.isnan([low[3:], high[3:]]).all()


@pytest.mark.slow
def test_arcs_are_the_shortest_with_any_number_of_modes(dtype, rng):
    eta = rng.normal(size=(60, 4, 2)) * np.geomspace(0.01, 300, 60)[:, None, None]
    eta[::2, ::2] *= rng.uniform(0, 1, (30, 1, 1)) / np.abs(eta[::2]).max((1, 2), keepdims=True)
    level = rng.choice([0.05, 0.5, 0.9, 0.99], 60)
    # The taller of two modes holds only just enough, and then only just too little.
    eta[:2], level[:2] = [[np.log(3), 0], [80, 0], [0, 0], [0, 0]], [0.899, 0.901]
    eta[2], eta[3], level[4] = 0, np.nan, 1.1
    low, high = np.array(gvm.arc(eta.astype(dtype), level.astype(dtype)), float)
    assert low.shape == level.shape
    assert np.flatnonzero(np.isnan(low + high)).tolist() == [3, 4]
    for n in np.flatnonzero(np.isfinite(low)):
        mass = np.diff(truth.cdf(eta[n], [low[n], high[n]], 2**16))[0] % 1
        assert_allclose(mass, level[n], atol=1e-4)
        assert_allclose((high[n] - low[n]) % (2 * np.pi), shortest(eta[n], level[n]), 1e-3, 1e-5)


@pytest.mark.slow
def test_arcs_are_differentiable(x64, rng):
    ends = jax.jit(lambda point: jnp.stack(gvm.arc(*point)))
    truth.assert_derivative(ends, (rng.normal(size=(2, 2, 2)), np.array(0.7)), rng)


@pytest.mark.slow
def test_the_circular_mean_and_variance(dtype, rng):
    eta = (rng.normal(size=(8, 3, 2)) * np.geomspace(0.1, 30, 8)[:, None, None]).astype(dtype)
    first, eps = truth.expectation(eta, truth.statistics(1))[:, 0] @ [1, 1j], np.finfo(dtype).eps
    assert truth.apart(gvm.mean(eta), np.angle(first)).max() < 1e3 * eps
    assert_allclose(gvm.variance(eta), 1 - np.abs(first), atol=100 * eps)
    kappa = np.array([0, 0.5, 9, 50, 1e4])
    one = np.outer(kappa, [0.6, 0.8]).astype(dtype)
    expected = 1 - scipy.special.i1e(kappa) / scipy.special.i0e(kappa)
    assert_allclose(von_mises.variance(one), expected, rtol=max(100 * eps, 1e-10))
    assert_allclose(von_mises.mean(one)[1:], np.arctan2(0.8, 0.6), atol=4 * eps)
