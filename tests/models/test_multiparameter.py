import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import tsa_jax as tsa
from tests import truth
from tsa_jax import multiparameter

PLANE = (1, 0), (0, -1), (0, 0), (0, 1), (2, -1)
SPACE = (1, 0, 0), (0, 1, -1), (0, 0, 1), (-1, 1, 1)


def example(rng, frequencies, count=3):
    params, x, y, _ = truth.planted(
        rng, frequencies, dimension=11, count=count, sigma=0.8, outside=1.3
    )
    return dataclasses.replace(params, prior=rng.normal(size=params.prior.shape)), x, y


def torus_grid(parameters, nodes):
    axes = np.meshgrid(*[np.arange(nodes) * 2 * np.pi / nodes] * parameters, indexing="ij")
    return np.stack(axes, axis=-1).reshape(-1, parameters)


@pytest.mark.parametrize(
    ("frequencies", "nodes", "dtype"),
    [(PLANE, 128, np.float32), (PLANE, 128, np.float64), (SPACE, 52, np.float64)],
    indirect=["dtype"],
)
@pytest.mark.slow
def test_inference_matches_direct_integration(frequencies, nodes, dtype, rng):
    params, x, y = example(rng, frequencies)
    s, tolerance = torus_grid(len(frequencies[0]), nodes), 1e-10 if dtype == np.float64 else 1e-4
    prior = truth.torus_f(params.prior, params.harmonics, nodes).ravel()
    phi = s @ np.transpose(frequencies)
    joint = truth.log_gaussian(params, phi, x[:, None], y[:, None]) + prior - logsumexp(prior)
    given = truth.cast((params, x, y), dtype)
    assert_allclose(
        multiparameter.log_marginal(*given), logsumexp(joint, 1), atol=tolerance, rtol=0
    )
    eta = np.asarray(multiparameter.posterior(*given))
    exponent = np.stack([truth.torus_f(row, params.harmonics, nodes).ravel() for row in eta])
    assert np.ptp(exponent - joint, axis=1).max() < tolerance
    assert truth.apart(multiparameter.map_estimate(*given), s[joint.argmax(axis=1)]).max() < 0.2


@pytest.mark.slow
def test_one_parameter_is_the_coupled_model(x64, rng):
    params, x, y = example(rng, ((3,), (-1,), (0,), (1,)))
    prior = np.array([params.prior[0], [0, 0], params.prior[1]])
    coupled = tsa.coupled.Params(params.basis, 0.8, prior, (3, -1, 0, 1), 1.3)
    assert_allclose(
        multiparameter.log_marginal(params, x, y),
        tsa.coupled.log_marginal(coupled, x, y),
        rtol=1e-14,
    )
    estimate = multiparameter.map_estimate(params, x, y)
    assert_allclose(estimate[:, 0], tsa.coupled.map_estimate(coupled, x, y), rtol=1e-13)


@pytest.mark.slow
def test_gradients_match_finite_differences(x64, rng):
    truth.assert_derivative(
        lambda point: multiparameter.log_marginal(*point), example(rng, PLANE), rng
    )


@pytest.mark.slow
def test_samples_follow_a_prior_with_harmonics_of_its_own(rng):
    frequencies, harmonics = ((1, 1), (1, -1)), ((1, 1), (-1, 1), (1, 0), (0, 1))
    basis, x = truth.orthonormal(rng, 4, 2), rng.normal(size=(2000, 4))
    prior = np.array([[0, 0], [0, 0], [0, 400], [400, 0]])
    params = multiparameter.Params(basis, 0.1, prior, frequencies, harmonics=harmonics)
    y, angle = multiparameter.sample(jax.random.key(0), params, x)
    assert_allclose(angle.mean(axis=0), [np.pi / 2, 0], atol=0.005)
    assert_allclose(angle.std(axis=0), 0.05, rtol=0.1)
    assert_allclose(
        np.std(y - truth.turn(basis, angle @ np.transpose(frequencies), x)), 0.1, rtol=0.05
    )


@pytest.mark.slow
def test_invariants_and_orbits(rng):
    params, x, y = example(rng, (*PLANE[:4], (1, 1)), count=40)
    moved = multiparameter.transform(params, rng.uniform(-3, 3, (40, 2)), x)
    features = tsa.invariants.features(params, np.stack([x, moved]), phases=True)
    assert_allclose(*features, atol=1e-4)
    phi = torus_grid(2, 96) @ np.transpose(params.frequencies)
    turned, v = truth.turn(params.basis, phi, x[:3, None]) @ params.basis, y @ params.basis
    squares = ((turned[:, None] - v[:, None]) ** 2).sum(axis=-1)
    kernel = logsumexp(-squares / (2 * 0.8**2), axis=-1) - np.log(len(phi))
    assert_allclose(tsa.orbits.log_kernel(params, x[:3], y), kernel, atol=1e-4)
    distances, indices = tsa.orbits.nearest(params, x[:3], y, k=2)
    assert_array_equal(indices, np.argsort(squares.min(axis=-1))[:, :2])
    assert_allclose(distances, np.sqrt(np.sort(squares.min(axis=-1))[:, :2]), atol=0.01)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"frequencies": PLANE[:4]}, "frequencies has 4"),
        ({"frequencies": (1, 2, 3, 4, 5)}, "frequencies must"),
        ({"frequencies": ((3, 3),) * 5}, r"lack \(3, 3\)"),
        ({"frequencies": ((1, 0, 0, 1),) * 5, "harmonics": ()}, "1 to 3"),
        ({"harmonics": ((1, 0), (0, 1), (2, -1), (-1, 0))}, "distinct"),
        ({"prior": np.zeros((5, 2))}, r"prior must have shape \(3, 2\)"),
    ],
)
def test_bad_shapes_are_named(change, named, rng):
    params, x, y = example(rng, PLANE)
    with pytest.raises(ValueError, match=named):
        multiparameter.log_marginal(dataclasses.replace(params, **change), x, y)
