"""The training loop of the fit functions: compiled chunks of steps on batches from the host."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import PyTree
from tqdm.auto import tqdm

from tsa_jax.training.step import TrainInfo, TrainState

# (state, *batch) -> (state, info). As a `jax.tree_util.Partial`, its bound arguments are traced.
StepFn = Callable[..., tuple[TrainState, TrainInfo]]

_ELEMENTS_PER_CHUNK = 2**21  # of x, which are sent to the device at a time
_MAX_CHUNK_STEPS = 50  # between two opportunities to write a checkpoint


def compute_chunk_steps(batch_size: int, dimension: int) -> int:
    return int(np.clip(_ELEMENTS_PER_CHUNK // (batch_size * dimension), 1, _MAX_CHUNK_STEPS))


def run_training_loop(
    step_fn: StepFn,
    state: TrainState,
    read_batches: Callable[[int], tuple[ArrayLike, ...]],
    *,
    step_count: int,
    chunk_steps: int,
    progress: bool,
    on_chunk: Callable[[TrainState, np.ndarray], None] = lambda state, losses: None,
) -> TrainState:
    """Train from `state.step` to `step_count`.

    `read_batches(first_step)` returns arrays of shape (chunk_steps, rows, ...). `on_chunk` gets the
    state after each chunk, and that chunk's losses.

    Raises:
        FloatingPointError: If a loss or an update is not finite.
    """
    first_step = int(state.step)
    starts = range(first_step, step_count, chunk_steps)
    chunks = map(read_batches, starts)
    batches = next(chunks, None)
    with tqdm(
        total=step_count,
        initial=first_step,
        desc="training",
        unit="step",
        disable=not progress,
        leave=False,
    ) as bar:
        for start in starts:
            count = min(chunk_steps, step_count - start)
            state, device_losses = run_training_chunk(step_fn, state, batches, count)
            batches = next(chunks, None)  # This read overlaps the device's work.
            losses = np.asarray(device_losses)[:count]
            if not np.isfinite(losses).all():
                raise FloatingPointError(
                    "the loss or its update stopped being finite at step "
                    f"{start + np.isfinite(losses).argmin()}; lower the learning rate"
                )
            bar.update(count)
            on_chunk(state, losses)
    return state


@jax.jit
def run_training_chunk(
    step_fn: StepFn, state: TrainState, batches: PyTree, count: int
) -> tuple[TrainState, Array]:
    """Take `count` steps. It is traced, so that a shorter last chunk shares the compilation."""

    def run_step(index: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
        state, info = step_fn(carry[0], *(array[index] for array in batches))
        return state, carry[1].at[index].set(jnp.where(info.is_finite, info.loss, jnp.nan))

    losses = jnp.zeros(len(batches[0]), batches[0].dtype)
    return lax.fori_loop(0, count, run_step, (state, losses))


def bind_step(function: StepFn, static: dict[str, object], **traced: PyTree) -> StepFn:
    """Bind arguments of a step function, so that new `traced` values need no new compilation."""
    return jax.tree_util.Partial(_bind_static(function, tuple(static.items())), **traced)


@functools.lru_cache(maxsize=32)
def _bind_static(function: StepFn, static: tuple[tuple[str, object], ...]) -> StepFn:
    # `jit` compares the function of a `Partial` by identity.
    return lambda *args, **kwargs: function(*args, **dict(static), **kwargs)
