"""CDFs and quantiles are right relative to the tail, however far out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

from tests import truth
from tsa_jax import gvm, von_mises

NODES, WEIGHTS = np.polynomial.legendre.leggauss(12)


def log_mass(eta, low, high):
    edges = np.linspace(low, high, 3001)
    s = edges[:-1, None] + (NODES + 1) / 2 * (step := (high - low) / 3000)
    f = truth.f(eta, s.ravel()) - truth.log_normalizer(eta)
    return scipy.special.logsumexp(f, b=np.tile(WEIGHTS * step / 2, 3000))


def examples(rng, order):
    return rng.normal(size=(8, order, 2)) * np.geomspace(0.3, 3000, 8)[:, None, None]


@pytest.mark.parametrize(
    ("module", "order"), [(von_mises, 1), pytest.param(gvm, 3, marks=pytest.mark.slow)]
)
def test_both_tails_against_direct_integration(module, order, dtype, rng):
    eta, form = examples(rng, order).astype(dtype), np.finfo(dtype)
    given = eta[:, 0] if module is von_mises else eta
    q = np.array([1e-30, 1e-14, 1e-8, 1e-4, 1 - 1e-4, 1 - 2.0**-23], dtype)
    angles = np.asarray(module.quantile(given, q[:, None]))
    masses = np.asarray(module.cdf(given, angles), float)
    for (n, row), s in np.ndenumerate(angles.astype(float)):
        low, tail = q[n] < 0.5, min(float(q[n]), 1 - float(q[n]))
        # The answer must lie between the tails of angles a few roundings to each side.
        ends = np.clip(s + np.array([-16, 16]) * form.eps, -np.pi + 1e-15, np.pi - 1e-15)
        logs = [log_mass(eta[row], *((-np.pi, end) if low else (end, np.pi))) for end in ends]
        slack = truth.bound(eta[row], dtype) / 4 + 2 * form.eps ** (2 / 3)
        if abs(s) < np.pi - 20 * form.eps:
            assert min(logs) - slack < np.log(tail) < max(logs) + slack
            assert not low or min(logs) - slack < np.log(masses[n, row]) < max(logs) + slack
        else:
            assert np.log(tail) < max(logs) + slack


def test_known_values(dtype):
    eta = np.array([750, 0], dtype)
    assert_allclose(von_mises.quantile(eta, 1e-8), -0.205316, atol=1e-6)
    assert_allclose(
        von_mises.cdf(eta, np.array([-0.215, -0.214], dtype)), [2.105e-9, 2.481e-9], 3e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("module", [von_mises, gvm])
def test_derivatives_far_in_a_tail(module, x64, rng):
    eta = np.array([[200.0, 30], [9, -4]])[: 2 if module is gvm else 1]
    truth.assert_derivative(jax.jit(lambda p: jnp.log(module.cdf(*p))), (eta, -0.6), rng)
    truth.assert_derivative(
        jax.jit(lambda p: module.quantile(p[0], jnp.exp(p[1]))), (eta, -60.0), rng
    )
