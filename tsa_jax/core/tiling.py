"""Run a function of rows over a batch in tiles that suit the platform being compiled for."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from tsa_jax.core.platforms import by_platform


def tile_size() -> int:
    """Elements of working memory. A CPU wants them in cache; an accelerator wants to be full."""
    return by_platform(cpu=2**19, accelerator=2**27)


def map_tiles[Tree](
    function: Callable[..., Tree], *arrays: Array, row_size: int, most_rows: int = 2**31 - 1
) -> Tree:
    """Apply `function`, which maps (rows, ...) arrays to a pytree of them, a tile at a time.

    `row_size` is the working memory of one row, in elements.
    """
    count, most_rows = len(arrays[0]), max(min(tile_size() // row_size, most_rows), 1)
    if 0 < count <= most_rows:
        return function(*arrays)
    tiles = -(-count // most_rows)
    height = -(-count // tiles) if count else 1
    traced_once = jax.jit(function)
    specs = [jax.ShapeDtypeStruct((height, *array.shape[1:]), array.dtype) for array in arrays]
    shapes = traced_once.eval_shape(*specs)
    # Derived from the input, so that it varies over the same axes under shard_map.
    blank = jax.tree.map(
        lambda out: jnp.zeros_like(arrays[0], out.dtype, (count, *out.shape[1:])), shapes
    )

    def fill(tile: Array, results: Tree) -> Tree:
        # The last tile overlaps its neighbour, which saves padding the batch.
        start = jnp.minimum(tile * height, count - height)
        parts = traced_once(*(lax.dynamic_slice_in_dim(array, start, height) for array in arrays))
        place = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(place, results, parts)

    return lax.fori_loop(0, tiles, fill, blank) if count else blank
