"""Draws from a von Mises distribution, measured from its mode."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tsa_jax.core.bit_loops import fold_true, in_place
from tsa_jax.core.platforms import accelerated, repeat
from tsa_jax.core.row_kernels import Kernel
from tsa_jax.core.trigonometry import arctan2, chord_of_turns


def draw_offsets(key: Array, kappa: Array, shape: tuple[int, ...]) -> Array:
    """Best and Fisher's rejection sampler, in half-angle tangents so that no kappa cancels."""
    words = [jax.random.bits(part, shape, jnp.uint32) for part in jax.random.split(key)]
    kappa = jnp.broadcast_to(kappa, shape)
    (tangent,) = _draw_tangents(kappa, *words, batch_ndim=len(shape))
    return 2 * arctan2(tangent, jnp.ones_like(tangent))


@Kernel
def _draw_tangents(kappa: Array, *words: Array) -> tuple[Array, ...]:
    """Only the rejected rows try again, each with fresh words hashed from its last."""

    def retry(state: tuple[Array, ...], row: Array) -> tuple[Array, ...]:
        own, *words = (array.at[row].get(mode="clip") for array in (kappa, *state[2:]))
        words = _hashed(words, 2)
        found = *_attempt(own, words), *words
        return tuple(whole.at[row].set(part) for whole, part in zip(state, found, strict=True))

    def retry_all(state: tuple[Array, ...]) -> tuple[Array, ...]:
        if accelerated():
            return retry(state, in_place(state[1]))
        return fold_true(retry, state, state[1], len(kappa) // 64 + 1)

    if not len(kappa):
        return (kappa,)
    start = *_attempt(kappa, list(words)), *words
    return repeat(lambda state: state[1].any(), retry_all, start, stride=4)[:1]


def _hashed(words: list[Array], count: int) -> list[Array]:
    keys = jax.random.wrap_key_data(jnp.stack(words, axis=-1), impl="threefry2x32")
    fresh = jax.random.key_data(jax.vmap(lambda key: jax.random.fold_in(key, count))(keys))
    return [fresh[:, 0], fresh[:, 1]]


def _attempt(kappa: Array, words: list[Array]) -> tuple[Array, Array]:
    """A proposal, and whether it is rejected: never for NaN, which must not hang."""
    where, height = ((word.astype(kappa.dtype) + 0.5) * 2.0**-32 for word in words)
    if kappa.dtype == np.float64:
        where += (_hashed(words, 1)[0].astype(kappa.dtype) - 2.0**31) * 2.0**-64
    floor = (1 + 1 / (jnp.sqrt(1 + 4 * kappa**2) + 2 * kappa)) / 2
    versine, sine = chord_of_turns(where)
    # This is a cotangent, which is as Cauchy as a tangent.
    proposal = jnp.sqrt(floor / (floor + 2 * kappa)) * sine / jnp.maximum(-versine, 1e-30)
    level = floor + 2 * kappa * (proposal**2 / (1 + proposal**2))
    return proposal, height >= level * jnp.exp(1 - level)
