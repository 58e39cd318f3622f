import functools

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose

from tests import truth
from tsa_jax import gvm, torus, von_mises

FITS = {"von_mises": von_mises.fit, "gvm": functools.partial(gvm.fit, order=2)}


@pytest.mark.parametrize("order", [1, 2, 8])
@pytest.mark.slow
def test_the_fit_matches_the_weighted_moments(order, dtype, rng):
    angles = rng.vonmises(rng.choice([-2, 1, 1.8], (3, 400)), [[1], [3], [6]]).astype(dtype)
    weights = rng.exponential(size=400).astype(dtype)
    eta, converged = gvm.fit(angles, order=order, weights=weights)
    assert converged.all()
    phases = np.exp(1j * angles[..., None].astype(float) * np.arange(1, order + 1))
    moments = truth.expectation(eta, truth.statistics(order)) @ [1, 1j]
    assert_allclose(
        moments, np.average(phases, 1, weights.astype(float)), atol=500 * np.finfo(dtype).eps
    )


def test_von_mises_fits_from_flat_to_very_sharp(dtype, rng):
    kappa = np.geomspace(0.01, 1e8, 41)
    angles = rng.vonmises(3.1, kappa[:, None], (41, 500)).astype(dtype)
    expected = np.array(
        [scipy.stats.vonmises.fit(row.astype(float), fscale=1)[:2] for row in angles]
    )
    eta, converged = von_mises.fit(angles)
    assert converged.all()
    assert_allclose(
        np.linalg.norm(eta, axis=1), expected[:, 0], rtol=1e-4 if dtype == np.float32 else 1e-6
    )
    assert truth.apart(von_mises.mode(eta), expected[:, 1]).max() < 1e-5
    general = gvm.fit(angles, order=1)
    assert general.converged.all()
    assert_allclose(general.eta[:, 0], eta, rtol=1e-3, atol=1e-5)


def test_balanced_angles_give_the_uniform_density(dtype):
    eta, converged = von_mises.fit(np.array([0, np.pi], dtype))
    assert converged
    assert_allclose(eta, 0, atol=1e-6)


@pytest.mark.parametrize("name", FITS)
def test_no_optimum_and_bad_samples_are_reported(name, dtype):
    angles = np.array(
        [[0, 1, 2, 3], [0.7] * 4, [np.pi, -np.pi] * 2, [0, 1, 2, np.nan], *[[0, 1, 2, 3]] * 3]
    )
    weights = np.array([*[[1, 1, 1, 1]] * 4, [0, 5, 0, 0], [1, 1, 1, -1], [0, 0, 0, 0]])
    eta, converged = FITS[name](angles.astype(dtype), weights=weights.astype(dtype))
    assert converged.tolist() == [True] + [False] * 6
    assert np.isnan(eta[1:]).all()
    with pytest.raises(ValueError, match="angles must"):
        FITS[name](np.zeros(0))


@pytest.mark.slow
@pytest.mark.parametrize("name", FITS)
def test_fits_are_differentiable(name, x64, rng):
    point = rng.vonmises(1, 2, 30), rng.uniform(1, 2, 30)
    truth.assert_derivative(jax.jit(lambda p: FITS[name](p[0], weights=p[1]).eta), point, rng)


@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize("fill", [1e6, 1e20, np.nan])
@pytest.mark.slow
def test_an_angle_of_no_weight_does_not_count(name, fill, dtype):
    angles, weights = np.array([[0.1, 0.9, 2.4, fill], [1, 1, 1, 0]], dtype)
    found = FITS[name](angles, weights=weights).eta
    assert_allclose(
        found, FITS[name](np.nan_to_num(angles) % 3, weights=weights).eta, 1e-3, equal_nan=False
    )
    if name == "von_mises":
        assert_allclose(
            np.linalg.norm(found), scipy.stats.vonmises.fit(angles[:3], fscale=1)[0], 1e-5
        )


def information(exponent, statistics):
    """The log-normaliser, mean and covariance of statistics, (nodes, n), on an even grid."""
    weights = scipy.special.softmax(exponent)
    log_mean = scipy.special.logsumexp(exponent) - np.log(len(exponent))
    return log_mean, weights @ statistics, np.cov(statistics.T, aweights=weights, bias=True)


@pytest.mark.parametrize(
    "harmonics",
    [
        ((1,),),
        pytest.param(((1,), (-3,)), marks=pytest.mark.slow),
        pytest.param(((1, 0), (0, 1), (1, 1), (1, -1)), marks=pytest.mark.slow),
    ],
)
def test_likelihood_and_covariance_match_brute_force(harmonics, dtype, rng):
    k, counts = np.array(harmonics), rng.integers(1, 4, 300)
    angles = rng.vonmises(2.5, 1.5, (300, 1)) + rng.normal(0, 0.7, (300, k.shape[1]))
    samples = np.stack([angles, angles[:1].repeat(300, 0), angles[np.arange(300) % 2]])
    found = torus.fit(samples.astype(dtype), harmonics=harmonics, weights=counts.astype(dtype))
    assert found.converged.tolist() == [True, False, len(k) == 1]
    nodes = np.indices([64] * k.shape[1]).reshape(k.shape[1], -1).T * np.pi / 32
    own, every = (np.exp(1j * s @ k.T).view(float) for s in (angles, nodes))
    eta, tolerance = np.ravel(found.eta[0]).astype(float), 2e3 * np.finfo(dtype).eps
    log_mean, mean, fisher = information(every @ eta, every)
    assert_allclose(mean, np.average(own, 0, counts), atol=tolerance)
    expected = counts @ (own @ eta - log_mean - k.shape[1] * np.log(2 * np.pi))
    assert_allclose(found.log_likelihood[0], expected, rtol=tolerance)
    assert_allclose(found.covariance[0] @ fisher * counts.sum(), np.eye(len(eta)), atol=tolerance)
    assert np.isnan(found.log_likelihood[1] + found.covariance[1]).all()


def test_a_torus_fit_names_bad_arguments():
    with pytest.raises(ValueError, match="distinct"):
        torus.fit(np.ones((9, 2)), harmonics=((1, 0), (-1, 0)))
    with pytest.raises(ValueError, match=r"\(\.\.\., N, 2\)"):
        torus.fit(np.ones((2, 9)), harmonics=((1, 0), (0, 1)))
