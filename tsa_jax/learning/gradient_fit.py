"""The gradient steps of the fit functions: which fields they train, and by which optimizers."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import PyTree

from tsa_jax.core.arrays import updated
from tsa_jax.learning.runtime.noise import LEAST_SIGMA, NOISE_LEVELS, em_factor, least_sigma
from tsa_jax.learning.runtime.pairs import Pairs
from tsa_jax.models import Params
from tsa_jax.training import loop
from tsa_jax.training.checkpoint import Checkpoint
from tsa_jax.training.sharding import ProcessGroup
from tsa_jax.training.step import TrainInfo, TrainState, init_state, take_step, update_on_manifold

_PRIOR_LEARNING_RATE = 0.1


class TrainingCallbacks(NamedTuple):
    progress: bool
    checkpoint: Checkpoint
    export_params: Callable[..., Params]  # converts the model in training to the user's units


class _Hyperparameters(NamedTuple):
    """These are traced, so that one compilation serves every value."""

    learning_rate: float
    step_count: int
    min_sigma: float


def train_params[P: Params](
    rng: np.random.Generator,
    params: P,
    pairs: Pairs,
    *,
    objective: Callable[..., Array],
    learning_rate: float,
    optimizer: optax.GradientTransformation | None = None,
    fields: tuple[str, ...],
    step_count: int,
    batch_size: int,
    constants: tuple[np.ndarray, ...] = (),
    callbacks: TrainingCallbacks,
) -> tuple[P, np.ndarray]:
    """Maximize the batch mean of `objective(params, *constants, *batch)` over `fields`.

    Without an `optimizer`, it uses Adam with a cosine decay, from `learning_rate` for the basis.
    Noise levels take steps of EM instead. The caller writes the final model to the checkpoint.

    Returns:
        The trained model in NumPy arrays, and the objective at each step.
    """
    checkpoint, processes = callbacks.checkpoint, pairs.processes
    hyperparameters = _Hyperparameters(learning_rate, step_count, least_sigma(params, pairs))
    state = init_state(params, _build_optimizer(params, fields, optimizer, hyperparameters))
    if "basis" not in fields:
        state = state._replace(params=params)
    state, curve = checkpoint.restore("training", (state, np.zeros(0, pairs.dtype)))
    curves = [curve]

    def record_chunk(state: TrainState, losses: np.ndarray) -> None:
        curves.append(-losses)
        checkpoint.notes["steps_done"] = steps_done = int(state.step)
        is_due = checkpoint.is_due
        if is_due or steps_done == step_count:
            checkpoint.set_tree("training", (state, np.concatenate(curves)))
        if is_due:
            checkpoint.write(callbacks.export_params(jax.device_get(state.params)))

    step_fn = loop.bind_step(
        _take_fit_step,
        {"objective": objective, "fields": fields, "optimizer": optimizer, "processes": processes},
        constants=processes.replicate(constants),
        hyperparameters=hyperparameters,
    )
    chunk_steps = loop.compute_chunk_steps(batch_size, pairs.dimension)
    seed = int(rng.integers(2**63))
    state = loop.run_training_loop(
        step_fn,
        processes.replicate(state),
        lambda step: pairs.batches(np.random.default_rng([seed, step]), chunk_steps, batch_size),
        step_count=step_count,
        chunk_steps=chunk_steps,
        progress=callbacks.progress,
        on_chunk=record_chunk,
    )
    return jax.device_get(state.params), np.concatenate(curves)


def _take_fit_step(
    state: TrainState,
    *batch: Array,
    objective: Callable[..., Array],
    fields: tuple[str, ...],
    optimizer: optax.GradientTransformation | None,
    processes: ProcessGroup,
    constants: tuple[Array, ...],
    hyperparameters: _Hyperparameters,
) -> tuple[TrainState, TrainInfo]:
    def loss_fn(params: Params) -> Array:
        return -processes.compute_mean(objective, (params, *constants), batch)

    combined = _build_optimizer(state.params, fields, optimizer, hyperparameters)
    return take_step(state, loss_fn, functools.partial(update_on_manifold, combined))


def _build_optimizer(
    params: Params,
    fields: tuple[str, ...],
    optimizer: optax.GradientTransformation | None,
    hyperparameters: _Hyperparameters,
) -> optax.GradientTransformation:
    """Partition the fields among `optimizer` or Adam, steps of EM, and no update."""

    def compute_decay(step: Array) -> Array:
        fraction = step.astype(params.basis.dtype) / hyperparameters.step_count
        return optax.cosine_decay_schedule(1.0, decay_steps=1)(fraction)

    def build_adam(learning_rate: float) -> optax.GradientTransformation:
        return optax.adam(lambda step: learning_rate * compute_decay(step), b1=0.85, b2=0.97)

    transforms = {"frozen": optax.set_to_zero()}
    labels = {"basis": "optimizer", "prior": "optimizer"}
    if optimizer is None:
        optimizer = build_adam(hyperparameters.learning_rate)
        transforms["prior"], labels["prior"] = build_adam(_PRIOR_LEARNING_RATE), "prior"
    transforms["optimizer"] = optimizer
    for name, minimum in zip(NOISE_LEVELS, (hyperparameters.min_sigma, LEAST_SIGMA), strict=True):
        transforms[name], labels[name] = (
            _build_em_update(params, name, minimum, compute_decay),
            name,
        )

    def get_label(path: jax.tree_util.KeyPath, _: Array) -> str:
        name = "basis" if path[0].name == "lines" else path[0].name
        return labels[name] if name in fields else "frozen"

    return _partition_with_line_search(transforms, jax.tree.map_with_path(get_label, params))


def _build_em_update(
    params: Params, name: str, minimum: float, schedule: optax.Schedule
) -> optax.GradientTransformation:
    """Return damped EM for the logarithm of the noise level `name`, which stays above `minimum`."""

    def to_log_step(variance_step: Array, log_level: Array) -> Array:
        return jnp.maximum(jnp.log1p(variance_step) / 2, jnp.log(minimum) - log_level)

    return optax.chain(
        optax.stateless_with_tree_map(lambda gradient, _: em_factor(params, name, -gradient) - 1),
        # As the schedule falls, this averages over ever more batches.
        optax.scale_by_schedule(lambda step: jnp.sqrt(schedule(step))),
        optax.stateless_with_tree_map(to_log_step),
    )


def _partition_with_line_search(
    transforms: dict[str, optax.GradientTransformation], labels: Params
) -> optax.GradientTransformationExtraArgs:
    """`optax.partition`, with `grad` and `value_fn` restricted to the label "optimizer"."""
    partitioned = optax.partition(transforms, labels)
    names = [name for name, label in vars(labels).items() if label == "optimizer"]

    def update(
        gradients: Params, state: optax.OptState, params: Params, **extra: PyTree
    ) -> tuple[Params, optax.OptState]:
        def evaluate_trial(trial: Params) -> Array:
            return extra["value_fn"](updated(params, **{n: getattr(trial, n) for n in names}))

        def mask_leaf(label: str, gradient: Array) -> Array | optax.MaskedNode:
            return gradient if label == "optimizer" else optax.MaskedNode()

        masked = {"grad": jax.tree.map(mask_leaf, labels, gradients), "value_fn": evaluate_trial}
        return partitioned.update(gradients, state, params, **extra | masked)

    return optax.GradientTransformationExtraArgs(partitioned.init, update)
