"""Pass messages along a chain of angles, held as densities with mean 1 on an even grid.

A step keeps only low harmonics, so such a grid carries the messages exactly. Evidence enters as
weights on the grid, which integrate those harmonics against it, however sharp it is.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tsa_jax.core.arrays import Arrays, matmul, to_complex, to_pairs
from tsa_jax.core.scaling import times
from tsa_jax.core.trigonometry import phasor


def damping(spread: ArrayLike, drift: ArrayLike, nodes: int) -> Array:
    """What a step without a jump does to each coefficient of `rfft`."""
    n = jnp.arange(nodes // 2 + 1, dtype=jnp.result_type(spread))
    return times(phasor(-n * drift), jnp.exp(-((n * spread) ** 2) / 2))


def stepped(density: Array, step: Array) -> Array:
    return jnp.fft.irfft(jnp.fft.rfft(density) * step, density.shape[-1])


class Messages(NamedTuple):
    """What the steps on one side say of each angle, if no jump comes between.

    There is a forward side and perhaps a backward one, each in its own order of time.
    """

    densities: Array  # (T + 1, sides, rows, nodes)
    likelihoods: Array  # (T, sides, rows): of each step's evidence, given that side


def rounding(density: Array) -> Array:
    """About the error in the mean of `density` times the evidence's weights."""
    return 2 * jnp.finfo(density.dtype).eps * jnp.sqrt((density * density).mean(axis=-1))


def each_way(step: Array, sides: int) -> Array:
    """(sides, rows or 1, harmonics): the step forwards, and perhaps backwards."""
    return jnp.stack([step, step.conj()][:sides]).reshape(sides, -1, step.shape[-1])


def update(message: Array, weights: Array, jump: Array) -> tuple[Array, Array]:
    """The posterior of one step, and the likelihood of its evidence."""
    met = message * weights
    overlap = met.mean(axis=-1, keepdims=True)
    # An overlap that is only rounding would leave a ghost of the old angle after a jump.
    share = jnp.where(overlap > rounding(message)[..., None], 1 - jump, 0)
    likelihood = jump + share * overlap
    return (jump * weights + share * met) / likelihood, likelihood[..., 0]


def pass_messages(
    weights: Array, first: Array, step: Array, jump: Array, *, reach: int | None = None
) -> Messages:
    """For weights, (T, rows, nodes), from the `first` message of each side.

    A step that goes no further than `reach` nodes from its mean is taken without an FFT.
    """
    sides, _, nodes = first.shape
    steps = each_way(step, sides)
    move = functools.partial(stepped, step=steps) if reach is None else _banded(steps, nodes, reach)

    def advance(message: Array, now: Arrays) -> tuple[Array, tuple[Array, Array]]:
        joint, likelihood = update(message, jnp.stack(now), jump)
        return move(joint), (message, likelihood)

    in_turn: Arrays = [weights, weights[::-1]][:sides]
    last, outputs = lax.scan(advance, first, in_turn)
    messages, likelihoods = outputs
    return Messages(jnp.concatenate([messages, last[None]]), likelihoods)


def _banded(steps: Array, nodes: int, reach: int) -> Callable[[Array], Array]:
    """`stepped`, as a short sum of shifted copies, for steps that all rows share."""
    kernels, width = jnp.fft.irfft(steps[:, 0], nodes), min(2 * reach + 1, nodes)
    farthest = kernels.argmax(axis=1).astype(jnp.int32) + width // 2
    taps = jnp.take_along_axis(
        kernels, (farthest[:, None] - np.arange(width, dtype=np.int32)) % nodes, axis=1
    )

    def move(density: Array) -> Array:
        laps = jnp.concatenate([density] * 3, axis=-1)
        near = [
            lax.dynamic_slice_in_dim(lap, -far % nodes, nodes + width, axis=1)
            for lap, far in zip(laps, farthest, strict=True)
        ]
        copies = lax.optimization_barrier(jnp.stack(near))
        return functools.reduce(
            jnp.add, (taps[:, n, None, None] * copies[..., n : n + nodes] for n in range(width))
        )

    return move


def on_grid(moments: Array, nodes: int, mean: int = 1) -> Array:
    """The function with this mean and these moments, (..., order, 2), and none higher."""
    zeroth = jnp.full_like(moments[..., :1, 0], mean)
    return nodes * jnp.fft.irfft(jnp.concatenate([zeroth, to_complex(moments).conj()], -1), nodes)


def moments_of(density: Array, order: int) -> Array:
    """The first moments of a density on the grid, which need not be normalised."""
    if order > 32:
        spectrum = jnp.fft.rfft(density)
        return to_pairs(spectrum[..., 1 : order + 1].conj() / spectrum[..., :1].real)
    nodes = density.shape[-1]
    angles = np.outer(np.arange(nodes), np.arange(1, order + 1)) * (2 * np.pi / nodes)
    table = np.stack([np.cos(angles), np.sin(angles)], axis=-1).reshape(nodes, -1)
    sums = matmul(density, np.c_[np.ones(nodes), table].astype(density.dtype))
    return (sums[..., 1:] / sums[..., :1]).reshape(*sums.shape[:-1], order, 2)
