import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import tsa_jax as tsa
from tests import truth
from tsa_jax.training import compute_loss, init_state, train_step


@functools.partial(jax.jit, static_argnames=("optimizer", "step_count"))
def train(params, x, y, optimizer, step_count):
    def run_step(state, _):
        return train_step(state, x, y, optimizer=optimizer)

    return jax.lax.scan(run_step, init_state(params, optimizer), length=step_count)


def build_start(rng, kind, dtype):
    """Return a perturbed model, the true basis and pairs with noise 0.2 inside, 0.5 outside."""
    frequencies = ((1, 0), (0, 1), (1, 1)) if kind == "multiparameter" else (1, 2, 3)
    true, x, y, _ = truth.planted(rng, frequencies, dimension=8, count=600, outside=0.5)
    if kind == "uncoupled":
        true = tsa.uncoupled.Params(true.basis, 0.2, np.zeros((3, 2)), 0.5)
    basis = true.basis + 0.1 * rng.normal(size=true.basis.shape)
    start = dataclasses.replace(true, basis=basis, sigma=1.0, sigma_outside=1.0)
    return truth.cast((start, true.basis, x, y), dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(kind, np.float32) for kind in truth.MODEL_KINDS] + [("coupled", np.float64)],
    indirect=["dtype"],
)
def test_adam_recovers_the_planes_and_noise_levels(kind, dtype, rng):
    start, basis, x, y = build_start(rng, kind, dtype)
    with truth.strict():
        state, info = train(start, x, y, optax.adam(optax.cosine_decay_schedule(0.06, 150)), 150)
    assert state.step == 150
    assert info.is_finite.all()
    assert {leaf.dtype for leaf in jax.tree.leaves(state.params)} == {np.dtype(dtype)}
    assert_allclose([state.params.sigma, state.params.sigma_outside], [0.2, 0.5], rtol=0.1)
    assert_allclose(state.params.basis @ state.params.basis.T, basis @ basis.T, atol=0.08)


@pytest.mark.slow
def test_a_line_search_never_raises_the_loss(x64, rng):
    start, _, x, y = build_start(rng, "uncoupled", np.float64)
    state, info = train(start, x, y, optax.lbfgs(), 40)
    assert (np.diff(info.loss) < 1e-9).all()
    assert_allclose([state.params.sigma, state.params.sigma_outside], [0.2, 0.5], rtol=0.1)


def test_an_optimizer_that_is_already_constrained_takes_the_same_step(rng):
    params, (x, y) = truth.build_full_model(rng, "uncoupled"), rng.normal(size=(2, 20, 7))
    plain = optax.sgd(1e-3)
    expected, result = (
        train_step(init_state(params, optimizer), x, y, optimizer=optimizer)[0].params
        for optimizer in (plain, optax.chain(tsa.stiefel.constrain(plain)))
    )
    jax.tree.map(functools.partial(assert_allclose, atol=1e-5), result, expected)


def test_an_sgd_step_matches_its_definition(x64, rng):
    params, (x, y) = truth.build_full_model(rng, "uncoupled"), rng.normal(size=(2, 20, 7))
    optimizer = optax.sgd(0.05)
    state, info = train_step(init_state(params, optimizer), x, y, optimizer=optimizer)
    loss, gradient = jax.value_and_grad(compute_loss)(params, x, y)
    assert_allclose(info.loss, loss)

    frame, direction = np.c_[params.basis, params.lines], np.c_[gradient.basis, gradient.lines]
    tangent = direction - frame @ (frame.T @ direction + direction.T @ frame) / 2
    expected = scipy.linalg.polar(frame - 0.05 * tangent)[0]
    assert_allclose(np.c_[state.params.basis, state.params.lines], expected, atol=1e-12)
    for name in "sigma", "sigma_outside", "levels":
        value = getattr(params, name)
        expected = value * np.exp(-0.05 * value * getattr(gradient, name))
        assert_allclose(getattr(state.params, name), expected)
    odds = 0.25 * np.exp(-0.05 * 0.2 * 0.8 * gradient.unrelated)
    assert_allclose(state.params.unrelated, odds / (1 + odds))
    assert_allclose(state.params.centre, params.centre - 0.05 * gradient.centre)


def test_a_non_finite_batch_and_a_frozen_field_change_nothing(rng):
    params, (x, y) = truth.build_full_model(rng, "uncoupled"), rng.normal(size=(2, 20, 7))
    labels = jax.tree.map_with_path(lambda path, _: path[0].name == "prior", params)
    optimizer = optax.partition({True: optax.adam(0.1), False: optax.set_to_zero()}, labels)
    first = init_state(params, optimizer)
    second, info = train_step(first, x, y, optimizer=optimizer)
    assert info.is_finite
    assert (second.params.prior != 0).all()
    restored = dataclasses.replace(second.params, prior=first.params.prior)
    jax.tree.map(assert_array_equal, restored, first.params)

    x[3, 3] = np.nan
    third, info = train_step(second, x, y, optimizer=optimizer)
    assert np.isnan(info.loss)
    assert not info.is_finite
    jax.tree.map(assert_array_equal, third[:2], second[:2])


@pytest.mark.slow
def test_noiseless_pairs_stay_within_the_limit_of_the_quadrature(x64, rng):
    params, x, y, _ = truth.planted(rng, (1, 2), dimension=4, count=20, sigma=1e-12)
    params = dataclasses.replace(params, sigma=1.0)
    labels = jax.tree.map_with_path(lambda path, _: path[0].name == "sigma", params)
    optimizer = optax.partition({True: optax.adam(1.0), False: optax.set_to_zero()}, labels)
    state, info = train(params, x, y, optimizer, 30)
    assert np.isfinite(info.loss).all()
    assert 1e-4 < state.params.sigma < 1e-3


@pytest.mark.slow
def test_models_train_in_parallel_under_vmap(rng):
    start, _, x, y = build_start(rng, "uncoupled", np.float32)
    starts = [start, dataclasses.replace(start, sigma=np.float32(3), basis=start.basis[::-1])]
    run = functools.partial(train, x=x, y=y, optimizer=optax.sgd(0.01), step_count=3)
    stacked = jax.vmap(run)(jax.tree.map(lambda *leaves: np.stack(leaves), *starts))
    expected = jax.tree.map(lambda *leaves: np.stack(leaves), *map(run, starts))
    jax.tree.map(functools.partial(assert_allclose, atol=1e-4), stacked, expected)


@pytest.mark.parametrize(
    ("change", "error_pattern"),
    [
        ({"sigma": 0.0}, "sigma must be positive, got sigma=0"),
        ({"levels": np.array([1, -2.0, 1])}, r"levels\[1\]=-2"),
        ({"centre": np.full(7, np.nan)}, "centre must be finite"),
        ({"basis": np.zeros((7, 4))}, "linearly independent"),
        ({"prior": np.zeros((3, 2))}, "prior must have shape"),
    ],
)
def test_init_state_names_an_invalid_field(change, error_pattern, rng):
    params = dataclasses.replace(truth.build_full_model(rng, "uncoupled"), **change)
    with pytest.raises(ValueError, match=error_pattern):
        init_state(params, optax.sgd(0.1))
