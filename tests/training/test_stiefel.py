import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import tsa_jax as tsa
from tests import truth
from tsa_jax import coupled, stiefel


def minimise(optimizer, loss, params, steps):
    def step(carry, _):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(
            grads, state, params, value=value, grad=grads, value_fn=loss
        )
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), length=steps)[0][0]


@pytest.mark.parametrize("shape", [(40, 16), (12, 12)])
@pytest.mark.parametrize("inner", [optax.sgd(1.0), optax.adam(1.0)], ids=["sgd", "adam"])
@pytest.mark.slow
def test_ten_thousand_float32_steps_of_every_size_stay_orthonormal(shape, inner, rng):
    optimizer = stiefel.constrain(inner)
    basis = jnp.asarray(truth.orthonormal(rng, shape[0], shape[1] // 2), jnp.float32)

    def step(carry, key):
        basis, state = carry
        size_key, dense_key, rank_key = jax.random.split(key, 3)
        noise = jax.random.normal(dense_key, shape)
        noise = jnp.where(jax.random.bernoulli(rank_key), noise, jnp.outer(noise[:, 0], noise[0]))
        grads = noise * 10 ** jax.random.uniform(size_key, minval=-6, maxval=12)
        updates, state = optimizer.update(grads, state, basis)
        basis = optax.apply_updates(basis, updates)
        return (basis, state), basis

    keys = jax.random.split(jax.random.key(0), 10_000)
    path = np.asarray(jax.lax.scan(step, (basis, optimizer.init(basis)), keys)[1], float)
    assert np.linalg.norm(path.mT @ path - np.eye(shape[1]), axis=(1, 2)).max() < 1e-5


@pytest.mark.parametrize(
    "inner",
    [
        optax.sgd(0.02, momentum=0.8),
        optax.adam(optax.cosine_decay_schedule(0.05, 800)),
        optax.chain(
            optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.05, 800))
        ),
        optax.lbfgs(),
    ],
    ids=["momentum", "adam", "clipped adamw", "lbfgs"],
)
def test_optimisers_reach_the_procrustes_solution(inner, rng):
    target = rng.normal(size=(9, 4))
    left, _, right = np.linalg.svd(target, full_matrices=False)
    start = {"w": jnp.asarray(truth.orthonormal(rng, 9, 2)), "shift": jnp.zeros(3)}

    def loss(params):
        return jnp.sum((params["w"] - target) ** 2) + jnp.sum((params["shift"] - 2) ** 2)

    result = minimise(stiefel.constrain(inner), loss, start, 800)
    assert_allclose(result["w"], left @ right, atol=2e-3)
    assert_allclose(result["shift"], 2, atol=2e-3)


def test_only_the_basis_of_a_larger_tree_is_constrained(rng):
    model = truth.cast(truth.planted(rng, (1, 2), dimension=6, count=1)[0], np.float32)
    tree = {"model": model, "head": np.eye(3, dtype="f4")}
    grads = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype("f4"), tree)
    labels = {"model": coupled.Params("w", "free", "free", (1, 2)), "head": "free"}
    for optimizer in (
        stiefel.constrain(optax.sgd(1.0)),
        stiefel.constrain(optax.sgd(1.0), where=jax.tree.map(lambda label: label == "w", labels)),
        optax.partition({"w": stiefel.constrain(optax.sgd(1.0)), "free": optax.sgd(1.0)}, labels),
    ):
        moved = optax.apply_updates(tree, optimizer.update(grads, optimizer.init(tree), tree)[0])
        assert_allclose(moved["model"].basis.T @ moved["model"].basis, np.eye(4), atol=1e-6)
        assert_allclose(moved["head"], tree["head"] - grads["head"])
        assert_allclose(moved["model"].prior, -grads["model"].prior)


def test_retraction_is_the_polar_factor(x64, rng):
    matrix = rng.normal(size=(2, 8, 4)) * np.array([1e-3, 1, 10, 1e3])
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    assert_allclose(stiefel.retract(matrix), left @ right, atol=1e-9)


def test_misuse_is_named():
    optimizer = stiefel.constrain(optax.sgd(1.0))
    with pytest.raises(ValueError, match="cannot tell which leaf"):
        optimizer.init({"a": np.eye(3), "b": np.eye(3)})
    with pytest.raises(ValueError, match="as many rows"):
        optimizer.init(np.eye(2, 3))
    with pytest.raises(ValueError, match="needs params"):
        optimizer.update(np.eye(3), optimizer.init(np.eye(3)))


@pytest.mark.parametrize("offset", [0, 0.3])
def test_retract_has_a_derivative_even_where_singular_values_tie(offset, x64, rng):
    matrix = truth.orthonormal(rng, 7, 2) + offset * rng.normal(size=(7, 4))
    truth.assert_derivative(stiefel.retract, matrix, rng)


def test_each_matrix_is_retracted_or_nan_by_itself(dtype):
    eye = np.eye(3, 2)
    batch = np.array(
        [eye / 2, 1e-20 * eye, eye * [1, 1e-12], np.ones((3, 2)), 0 * eye, eye * np.nan]
    )
    found = np.asarray(stiefel.retract(batch.astype(dtype)))
    assert_allclose(found[:3], [eye] * 3, atol=4 * np.finfo(dtype).eps)
    assert np.isnan(found[3]).all() or np.allclose(found[3].T @ found[3], np.eye(2), atol=1e-5)
    assert np.isnan(found[4:]).all()


def test_a_boxed_flax_parameter_is_found_by_name():
    # Flax uses private parts of JAX, and may not import beside a new release.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    state = nnx.State({"basis": nnx.Param(jnp.eye(3, 2)), "head": nnx.Param(jnp.eye(2))})
    optimizer, grads = stiefel.constrain(optax.sgd(0.1)), jax.tree.map(jnp.ones_like, state)
    moved = optax.apply_updates(state, optimizer.update(grads, optimizer.init(state), state)[0])
    basis, head = jax.tree.leaves(moved)
    assert_allclose(basis.T @ basis, np.eye(2), atol=1e-6)
    assert_allclose(head, np.eye(2) - 0.1)


def test_a_line_search_can_read_the_signature_of_the_loss():
    def loss(w, target):
        return jnp.sum((w - target) ** 2)

    def peek(updates, state, params, *, value_fn, **_):
        assert inspect.signature(value_fn) == inspect.signature(loss)
        return updates, state

    peeking = optax.GradientTransformationExtraArgs(lambda _: (), peek)
    optimizer = stiefel.constrain(optax.chain(peeking, optax.lbfgs()))
    w, target = jnp.eye(3, 2), jnp.eye(3, 2, -1)
    value, grad = jax.value_and_grad(loss)(w, target)
    extra = {"value": value, "grad": grad, "value_fn": loss, "target": target}
    assert loss(w + optimizer.update(grad, optimizer.init(w), w, **extra)[0], target) < value


@pytest.mark.parametrize("as_dict", [False, True])
def test_lines_stay_orthogonal_to_the_basis(as_dict, rng):
    columns = truth.orthonormal(rng, 7, 3).astype("f4")
    tree = {"basis": columns[:, :4], "lines": columns[:, 4:]}
    if not as_dict:
        tree = coupled.Params(**tree, sigma=1.0, prior=np.zeros((2, 2), "f4"), frequencies=(1, 2))
    optimizer = stiefel.constrain(optax.sgd(1.0))
    grads = jax.tree.map(lambda leaf: rng.normal(size=np.shape(leaf)).astype("f4"), tree)
    moved = optax.apply_updates(tree, optimizer.update(grads, optimizer.init(tree), tree)[0])
    fields = moved if as_dict else vars(moved)
    result = np.c_[fields["basis"], fields["lines"]]
    assert_allclose(result.T @ result, np.eye(6), atol=1e-5)
    assert np.abs(result - columns).max(axis=0).min() > 0.05


@pytest.mark.parametrize("inner", [optax.sgd(1.0), optax.adamw(3.0)], ids=["sgd", "adamw"])
def test_no_gradient_corrupts_a_model(inner, dtype, rng, tmp_path):
    tree = truth.cast({"model": truth.build_full_model(rng), "encoder": np.eye(3)}, dtype)
    optimizer = stiefel.constrain(inner)

    @jax.jit
    def take_step(tree, state, grads):
        updates, state = optimizer.update(grads, state, tree)
        return optax.apply_updates(tree, updates), state

    state = optimizer.init(tree)
    # Gradients of constant sign drive each constrained value towards both of its bounds.
    direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), tree)
    for scale in [1e6] * 160 + [np.nan, np.inf, 1e-9, 0] + [-1e6] * 320:
        previous = tree
        tree, state = take_step(tree, state, truth.cast(optax.tree.scale(scale, direction), dtype))
        model = jax.device_get(tree["model"])
        assert min(model.sigma, model.sigma_outside, *model.levels, *model.unrelated_moments[1]) > 0
        assert 0 < model.unrelated < 1
        is_unchanged = np.array_equal(tree["encoder"], previous["encoder"])
        assert is_unchanged if not np.isfinite(scale) else abs(scale) < 1 or not is_unchanged
    tsa.save(tmp_path / "model.npz", model)  # validates every field


def test_masking_the_lines_alone_is_refused(rng):
    params = truth.build_full_model(rng)
    labels = jax.tree.map_with_path(lambda path, _: path[0].name == "basis", params)
    transforms = {True: stiefel.constrain(optax.sgd(1.0)), False: optax.sgd(1.0)}
    with pytest.raises(ValueError, match="inside stiefel"):
        optax.partition(transforms, labels).init(params)
