import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import tsa_jax as tsa
from tests import truth
from tsa_jax.training import compute_loss, loss


def integrate_directly(params, x, y):
    """The loss of a coupled model, by a dense sum in float64."""
    angles = truth.grid(2048)
    u, v = ((array @ params.basis).view(complex) for array in (x, y))
    products = (u.conj() * v) @ np.exp(-1j * np.outer(params.frequencies, angles))
    squares = (np.abs(u) ** 2).sum(axis=1) + (y**2).sum(axis=1)
    prior = truth.f(params.prior, angles)
    logs = logsumexp((products.real - squares[:, None] / 2) / params.sigma**2 + prior, axis=1)
    return logsumexp(prior) - logs.mean() + x.shape[1] * np.log(2 * np.pi * params.sigma**2) / 2


@pytest.mark.slow
def test_loss_and_gradient_match_direct_integration_at_every_noise_level(dtype, rng):
    eps = np.finfo(dtype).eps
    evaluate = jax.jit(jax.value_and_grad(compute_loss))
    for sigma in 3, 0.7, 0.25, 0.08:
        frequencies = 1, -1, 2, 3, 3, 0, -5, 4
        params, x, y, _ = truth.planted(rng, frequencies, dimension=19, count=300, sigma=sigma)
        params = dataclasses.replace(params, prior=rng.normal(size=(5, 2)))
        value, gradient = evaluate(*truth.cast((params, x, y), dtype))
        assert value.dtype == dtype
        assert_allclose(value, integrate_directly(params, x, y), atol=256 * 8 * eps, rtol=0)

        # The direction is tangent to the constraint, as the forms of the likelihood agree there.
        skew = rng.normal(size=(19, 19))
        basis_direction = (skew - skew.T) @ params.basis / 10
        direction = tsa.coupled.Params(basis_direction, sigma, rng.normal(size=(5, 2)), frequencies)
        ahead, behind = (
            integrate_directly(jax.tree.map(lambda p, d, h=h: p + h * d, params, direction), x, y)
            for h in (1e-6, -1e-6)
        )
        slope = sum(map(np.vdot, jax.tree.leaves(gradient), jax.tree.leaves(direction)))
        assert_allclose(slope, (ahead - behind) / 2e-6, atol=1e-5 + 4000 * eps, rtol=0)


@pytest.mark.parametrize("kind", ["uncoupled", pytest.param("coupled", marks=pytest.mark.slow)])
def test_tiles_give_the_value_and_every_gradient_of_the_whole_batch(kind, x64, rng, monkeypatch):
    monkeypatch.setattr(loss, "_CPU_TILE_BYTES", 1)  # three overlapping tiles of 201 rows
    params, (x, y) = truth.build_full_model(rng, kind), rng.normal(size=(2, 601, 7))

    def compute_whole(*arguments):
        return -getattr(tsa, kind).log_marginal(*arguments).mean()

    result, expected = (
        jax.jit(jax.value_and_grad(function, (0, 1, 2)))(params, x, y)
        for function in (compute_loss, compute_whole)
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-11), result, expected)
    assert_allclose(compute_loss(params, x, y), expected[0], atol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "sigma"), [("uncoupled", 0.5), ("coupled", 0.02)])
def test_tiled_second_derivatives_match_finite_differences(kind, sigma, x64, rng, monkeypatch):
    monkeypatch.setattr(loss, "_CPU_TILE_BYTES", 1)
    params, x, y, _ = truth.planted(rng, (1, -2), dimension=5, count=259, sigma=sigma)
    params = dataclasses.replace(params, prior=rng.normal(size=(2, 2)))
    if kind == "uncoupled":
        params = tsa.uncoupled.Params(params.basis, sigma, params.prior)

    @jax.jit
    def compute_gradient(params):
        leaves = jax.tree.leaves(jax.grad(compute_loss)(params, x, y))
        return jax.numpy.concatenate([leaf.ravel() for leaf in leaves])

    truth.assert_derivative(compute_gradient, params, rng, step=1e-8, reverse=kind == "uncoupled")


def test_batches_broadcast_and_invalid_input_is_reported(rng):
    params = tsa.uncoupled.Params(truth.orthonormal(rng, 6, 2), 0.7, np.zeros((2, 2)), shape=(2, 3))
    x, y = rng.normal(size=(4, 1, 2, 3)), rng.normal(size=(5, 6))
    expected = -tsa.uncoupled.log_marginal(params, x, y).mean()
    assert_allclose(compute_loss(params, x, y), expected, rtol=1e-6)
    y[3, 0] = np.inf
    assert np.isnan(compute_loss(params, x, y))
    with pytest.raises(ValueError, match="at least one pair"):
        compute_loss(params, y[:0], y[:0])
    with pytest.raises(ValueError, match="params must be"):
        compute_loss({"basis": params.basis}, x, y)


@pytest.mark.slow
def test_gradient_memory_does_not_grow_with_the_batch(rng):
    params = tsa.uncoupled.Params(truth.orthonormal(rng, 64, 16), 0.7, np.zeros((16, 2)))

    def measure_bytes(row_count):
        rows = jax.ShapeDtypeStruct((row_count, 64), np.float32)
        compiled = jax.jit(jax.grad(compute_loss)).lower(params, rows, rows).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert measure_bytes(4_000_000) < 1.5 * measure_bytes(40_000)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["uncoupled", "coupled"])
def test_float32_noise_gradients_do_not_cancel_at_low_noise(kind, rng):
    params, x, y, _ = truth.planted(rng, (1, 2, -5), dimension=12, count=8, sigma=1e-3)
    params = dataclasses.replace(params, sigma_outside=1e-3, levels=np.ones(3))
    if kind == "uncoupled":
        params = tsa.uncoupled.Params(params.basis, 1e-3, np.zeros((3, 2)), 1e-3, levels=np.ones(3))

    def compute_log_gradients(dtype):
        gradient = jax.jit(jax.grad(compute_loss))(*truth.cast((params, x, y), dtype))
        return np.r_[1e-3 * gradient.sigma, 1e-3 * gradient.sigma_outside, gradient.levels]

    with jax.enable_x64(True):
        expected = compute_log_gradients(np.float64)
    assert_allclose(compute_log_gradients(np.float32), expected, atol=0.01)
