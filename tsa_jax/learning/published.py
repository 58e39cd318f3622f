"""The paper's training recipe, kept as the baseline for the other fits."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PRNGKeyArray

from tsa_jax.core.arrays import check_count, host_rng, matmul, updated
from tsa_jax.distributions import von_mises
from tsa_jax.learning.runtime.pairs import load_pairs
from tsa_jax.models import uncoupled
from tsa_jax.training import loop, stiefel
from tsa_jax.training.sharding import use_default_jax_config
from tsa_jax.training.step import TrainInfo, TrainState, take_step

_BATCH_SIZE = 100
_LEARNING_RATE = 0.25  # in the first pass


@use_default_jax_config()
def fit_as_published(
    key: PRNGKeyArray,
    x: ArrayLike,
    y: ArrayLike,
    *,
    planes: int,
    passes: int = 3,
    progress: bool = True,
) -> uncoupled.Params:
    """The paper's own training recipe, as a baseline for the other fits.

    It is SGD on the mean of sum_j log I_0(|c_j|), where c_j = conj(u_j) v_j for the plane
    coordinates u of x and v of y, with sigma = 1 and minibatches of 100. The rate is 0.25 /
    sqrt(pass), and W becomes U V^T of its SVD after each step. These settings suit pixels of
    unit variance; `fit_uncoupled` adapts to any scale.

    It runs on the host, needs at least max(50, 2J + 16) pairs, and holds none out.

    Args:
        key: A JAX random key.
        x: N examples, (N, D), (N, H, W) or (N, H, W, C), of any real type. They may be
            memory-mapped.
        y: The same examples after their transformations, in the shape and units of `x`.
        planes: The number J of planes to learn, from 1 to D // 2.
        passes: The number of passes over the pairs.
        progress: Whether to show progress on standard error.

    Returns:
        An `uncoupled.Params` with a (D, 2J) basis, sigma = 1 and a flat prior. There is no
        report.

    Raises:
        ValueError: If the data or an argument is invalid.
        FloatingPointError: If the objective stops being finite.
    """
    check_count("passes", passes, minimum=1)
    pairs = load_pairs(x, y, planes=planes, judged=False)
    basis_key, order_key = jax.random.split(key)
    basis = stiefel.random_basis(
        basis_key, dimension=pairs.dimension, planes=planes, dtype=pairs.dtype
    )
    batch_size = min(_BATCH_SIZE, len(pairs.x))
    steps_per_pass = len(pairs.x) // batch_size
    chunk_steps = loop.compute_chunk_steps(batch_size, pairs.dimension)
    rng = host_rng(order_key)
    batch_rows = itertools.chain.from_iterable(
        rng.permutation(len(pairs.x))[: steps_per_pass * batch_size].reshape(-1, batch_size)
        for _ in itertools.count()
    )
    step_fn = loop.bind_step(
        _take_published_step,
        {},
        sigma=np.asarray(1 / pairs.scale, pairs.dtype),
        steps_per_pass=steps_per_pass,
    )
    params = uncoupled.Params(basis, jnp.ones((), pairs.dtype), jnp.zeros((planes, 2), pairs.dtype))
    state = loop.run_training_loop(
        step_fn,
        TrainState(params, _build_optimizer(steps_per_pass).init(params), jnp.zeros((), jnp.int32)),
        lambda _: pairs.read(np.stack(list(itertools.islice(batch_rows, chunk_steps)))),
        step_count=passes * steps_per_pass,
        chunk_steps=chunk_steps,
        progress=progress,
    )
    return pairs.shaped(updated(params, basis=state.params.basis))


def _take_published_step(
    state: TrainState, x: Array, y: Array, *, sigma: Array, steps_per_pass: int
) -> tuple[TrainState, TrainInfo]:
    def loss_fn(params: uncoupled.Params) -> Array:
        model = uncoupled.Params(params.basis, sigma, lax.stop_gradient(params.prior))
        return -von_mises.log_normalizer(uncoupled.posterior(model, x, y)).sum(axis=-1).mean()

    return take_step(state, loss_fn, _build_optimizer(steps_per_pass).update)


def _build_optimizer(steps_per_pass: int) -> optax.GradientTransformation:
    """Unlike `stiefel.constrain`, the paper does not project the gradient to the tangent space."""

    def compute_learning_rate(step: Array) -> Array:
        return _LEARNING_RATE / jnp.sqrt((1 + step // steps_per_pass).astype(float))

    return optax.chain(optax.sgd(compute_learning_rate), optax.stateless(_project_by_svd))


def _project_by_svd(updates: uncoupled.Params, params: uncoupled.Params) -> uncoupled.Params:
    left, _, right = jnp.linalg.svd(params.basis + updates.basis, full_matrices=False)
    return updated(updates, basis=matmul(left, right) - params.basis)
