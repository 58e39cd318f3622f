import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from scipy.special import i0e, i1e, logsumexp

from tests import truth
from tsa_jax import gvm, torus

PLANE = (1, 0), (0, 1), (1, 1), (2, -1), (-3, 2)
SPACE = (1, 0, 0), (0, 1, 0), (1, 1, 1), (0, 2, -1), (1, -1, 1)


def f(eta, harmonics, s):
    phases = np.asarray(s, float) @ np.transpose(harmonics)
    return (eta[..., 0] * np.cos(phases) + eta[..., 1] * np.sin(phases)).sum(axis=-1)


@pytest.mark.parametrize(("harmonics", "nodes", "top"), [(PLANE, 768, 300), (SPACE, 96, 8)])
@pytest.mark.slow
def test_against_a_dense_grid(harmonics, nodes, top, dtype, rng):
    eta = rng.normal(size=(8, 5, 2)) * np.r_[0, np.geomspace(0.01, top, 5), top, top][:, None, None]
    eta[6, :3] = 0  # several equal peaks, or a ridge
    eta[7, 1:] = 0  # a ridge
    eta = eta.astype(dtype)
    exponents = np.stack([truth.torus_f(row, harmonics, nodes).ravel() for row in eta])
    log_z = logsumexp(exponents, axis=1) + len(harmonics[0]) * np.log(2 * np.pi / nodes)
    bound = truth.bound(eta, dtype)
    assert (np.abs(torus.log_normalizer(eta, harmonics=harmonics) - log_z) < bound).all()
    mode = torus.mode(eta, harmonics=harmonics)
    assert mode.dtype == dtype
    assert (f(eta, harmonics, mode) > exponents.max(axis=1) - bound).all()


@pytest.mark.slow
def test_any_concentration_and_bad_rows_against_a_product_of_circles(x64, rng):
    kappa = np.zeros((1200, 5))
    kappa[:, [2, 3]] = 10 ** rng.uniform(-2, 3, (1200, 2))
    kappa[:4, [2, 3]] = [[4e8, 4e8], [1e5, 0], [2e9, 1], [np.nan, 1]]
    mu = rng.uniform(-3, 3, kappa.shape)
    eta = kappa[..., None] * np.stack([np.cos(mu), np.sin(mu)], axis=-1)
    exact = (np.log(i0e(kappa)) + kappa).sum(axis=1) + 2 * np.log(2 * np.pi)
    exact[2] = np.nan
    assert_allclose(torus.log_normalizer(eta, harmonics=PLANE), exact, rtol=1e-14)
    lengths = np.linalg.norm(torus.moments(eta[4:12], harmonics=PLANE), axis=-1)
    assert_allclose(lengths[:, 2:4], (i1e(kappa) / i0e(kappa))[4:12, 2:4], atol=1e-11)


@pytest.mark.slow
def test_the_mode_wins_near_ties(x64, rng):
    harmonics = (2, 0), (0, 2), (2, 2), (1, 0), (0, 1)
    eta = rng.normal(size=(2000, 5, 2))
    eta[:, 3:] *= 10 ** rng.uniform(-11, 0, (2000, 1, 1))
    mode = np.asarray(torus.mode(eta, harmonics=harmonics))
    for twin in [np.pi, 0], [0, np.pi], [np.pi, np.pi], [1e-6, 0], [0, -1e-6]:
        assert (f(eta, harmonics, mode) > f(eta, harmonics, mode + twin) - 1e-14).all()


@pytest.mark.slow
def test_harmonics_on_one_line_are_a_circle(x64, rng):
    eta, s = 30 * rng.normal(size=(2, 2)), rng.normal(size=(4, 3))
    circle = np.array([eta[0], [0, 0], eta[1] * [1, -1]])
    density = torus.log_prob(eta, s, harmonics=[[2, 3, -5], [-6, -9, 15]])
    assert_allclose(density, gvm.log_prob(circle, s @ [2, 3, -5]) - 2 * np.log(2 * np.pi))


@pytest.mark.slow
def test_second_derivatives_and_those_of_the_mode(x64, rng):
    def both(eta):
        moments = torus.moments(eta, harmonics=PLANE).ravel()
        return jax.numpy.append(moments, torus.mode(eta, harmonics=PLANE))

    truth.assert_derivative(jax.jit(both), 2 * rng.normal(size=(5, 2)), rng)


@pytest.mark.parametrize("size", [0.3, 1.5, 12], ids=["by rejection", "mostly", "also by search"])
def test_draws_follow_the_density(size, rng):
    eta = size * rng.normal(size=(5, 2))
    draws = torus.sample(jax.random.key(0), eta, (20_000,), harmonics=PLANE)
    weights = np.exp(truth.torus_f(eta, PLANE, 1024))
    for axis in 0, 1:
        mass = np.fft.fftshift(weights.sum(axis=1 - axis)) / weights.sum()
        shares = np.interp(draws[:, axis], truth.grid(1024), np.cumsum(mass) - mass / 2)
        assert scipy.stats.kstest(shares, "uniform").pvalue > 1e-3
    mean = np.average(np.log(weights), weights=weights)
    assert_allclose(f(eta, PLANE, draws).mean(), mean, atol=0.04)


@pytest.mark.parametrize(
    ("harmonics", "named"),
    [
        ([(1, 0), (0,)], "all of one length"),
        ([(1, 0), (0, 0)], "non-zero"),
        ([(1, 0, 0, 0)] * 2, "1 to 3"),
        ([(1, 0)], "eta must"),
        ([(9000, 0), (0, 9000)], "limit"),
    ],
)
def test_bad_harmonics_are_named(harmonics, named):
    with pytest.raises(ValueError, match=named):
        torus.log_normalizer(np.ones((2, 2)), harmonics=harmonics)


@pytest.mark.slow
def test_float32_loses_nothing_over_very_many_boxes():
    log_z = torus.log_normalizer([[0.1, 0], [0.1, 0]], harmonics=((500, 0), (0, 500)))
    assert_allclose(log_z, 2 * np.log(2 * np.pi * np.i0(0.1)), atol=2e-6)
    sheet = torus.log_prob([[1e4, 0], [0, 0], [0, 0]], np.zeros(3), harmonics=np.eye(3, dtype=int))
    assert_allclose(sheet, -np.log((2 * np.pi) ** 3 * i0e(1e4)), atol=5e-6)


def test_draws_refuse_a_gradient_that_they_do_not_have():
    def draw(eta):
        return torus.sample(jax.random.key(0), eta, harmonics=PLANE).sum()

    with pytest.raises(ValueError, match="no gradient"):
        jax.eval_shape(jax.grad(draw), np.ones((5, 2)))
