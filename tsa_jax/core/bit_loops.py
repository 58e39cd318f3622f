"""Loop over the true entries of a mask. Listing bits of words is far cheaper than `nonzero`."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.platforms import by_platform

WORD = 32


def pack_bits(mask: Array, *, axis: int) -> Array:
    """Turn an axis of WORD booleans into one word."""
    # A CPU sums floats far faster than integers, and half a word is exact in float32.
    halves = mask.reshape(*mask.shape[:axis], 2, WORD // 2, *mask.shape[axis + 1 :])
    bits = np.float32(2) ** np.arange(WORD // 2, dtype=np.float32)
    sums = jnp.where(halves, bits.reshape(-1, *[1] * (mask.ndim - axis - 1)), 0).sum(axis + 1)
    low, high = jnp.unstack(sums.astype(jnp.uint32), axis=axis)
    return low | high << WORD // 2


def bit_from_top(word: Array, rank: Array) -> Array:
    """Position of the rank-th highest set bit, counting from 1."""
    position = jnp.zeros_like(word)
    for step in (16, 8, 4, 2, 1):
        above = lax.population_count(word >> (position + step)).astype(rank.dtype)
        position = jnp.where(above >= rank, position + step, position)
    return position.astype(rank.dtype)


def count_up_to(ascending: Array, values: Array) -> Array:
    """How many of the `ascending` entries are no greater than each value."""
    method = by_platform(cpu="scan", accelerator="scan_unrolled")
    return jnp.searchsorted(ascending, values, side="right", method=method)


def fold_set_bits[Tree](
    visit: Callable[[Tree, Array, Array, Array], Tree], state: Tree, words: Array, chunk: int
) -> Tree:
    """Call `visit(state, word, bit, real)` on `chunk` set bits at a time. Padding is not `real`."""
    ends = jnp.cumsum(lax.population_count(words).astype(jnp.int32), dtype=jnp.int32)

    def visit_chunk(number: Array, state: Tree) -> Tree:
        item = number * chunk + jnp.arange(chunk, dtype=jnp.int32)
        word = jnp.minimum(count_up_to(ends, item), len(words) - 1)
        return visit(state, word, bit_from_top(words[word], ends[word] - item), item < ends[-1])

    return lax.fori_loop(jnp.int32(0), -(-ends[-1] // chunk), visit_chunk, state)


def in_place(mask: Array) -> Array:
    """The index of each true entry, and len(mask) for each of the others."""
    return jnp.where(mask, jnp.arange(len(mask), dtype=jnp.int32), len(mask))


def fold_true[Tree](
    visit: Callable[[Tree, Array], Tree], state: Tree, mask: Array, chunk: int
) -> Tree:
    """Call `visit(state, indices)` on `chunk` true entries at a time, padded with len(mask)."""
    if chunk >= len(mask):
        return lax.cond(mask.any(), lambda: visit(state, in_place(mask)), lambda: state)

    def visit_chunk(state: Tree, word: Array, bit: Array, real: Array) -> Tree:
        return visit(state, jnp.where(real, word * WORD + bit, len(mask)))

    words = pack_bits(jnp.pad(mask, (0, -len(mask) % WORD)).reshape(-1, WORD), axis=1)
    return fold_set_bits(visit_chunk, state, words, chunk)
