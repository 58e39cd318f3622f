"""The mean negative log-likelihood, with its value and gradient from one pass over each tile."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from tsa_jax.core.arrays import Arrays, batch_shape
from tsa_jax.core.gate import gated
from tsa_jax.core.gradients import call_with_gradients
from tsa_jax.models import Params, gaussian, model_of, parts, planes
from tsa_jax.models.protocol import Examples

# Bytes of x per tile. A CPU's tile fits its last-level cache; an accelerator's bounds memory.
_CPU_TILE_BYTES = 2**21
_ACCELERATOR_TILE_BYTES = 2**29


@gated()
def compute_loss(params: Params, x: Examples, y: Examples) -> Float[Array, ""]:
    """The mean of -log p(y | x) over a batch, for any model of pairs.

    It equals `-log_marginal(params, x, y).mean()`. Under `grad`, each tile of rows gives its value
    and its gradient together, so memory does not grow with the batch.

    Args:
        params: The `Params` of any model of pairs.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.
        y: The transformed examples, (..., D). Batch axes broadcast with those of `x`.

    Returns:
        The loss in nats per pair, a scalar. It is NaN if any pair cannot be computed.

    Examples:
        >>> import tsa_jax as tsa
        >>> params = tsa.uncoupled.Params(jnp.eye(2), 1.0, jnp.zeros((1, 2)))
        >>> print(f"{compute_loss(params, jnp.zeros((5, 2)), jnp.zeros((5, 2))):.4f}")  # log 2 pi
        1.8379
    """
    model = model_of(params)
    params, (x, y) = planes.prepare(params, x=x, y=y)
    shape = batch_shape(x=x.shape[:-1], y=y.shape[:-1])
    if (pair_count := math.prod(shape)) == 0:
        raise ValueError(f"x and y must hold at least one pair, got a batch of shape {shape}")
    leaves, structure = jax.tree.flatten(params)

    def compute_rows(x: Array, y: Array, *leaves: Array) -> Array:
        params = jax.tree.unflatten(structure, leaves)
        pair = gaussian.project_framed_pair(
            params, parts.framed(params, x), parts.framed(params, y)
        )
        return gaussian.log_total(params, pair, model.log_inside(params, pair.u, pair.v))

    def sum_rows(tile_bytes: int) -> Array:
        max_tile_rows = max(tile_bytes // (x.shape[-1] * x.dtype.itemsize), 256)
        if pair_count <= max_tile_rows:
            return compute_rows(x, y, *leaves).sum()
        rows = (array.reshape(pair_count, -1) for array in (x, y))
        sum_tiles = functools.partial(_sum_tiles, compute_rows, max_tile_rows)
        return call_with_gradients(sum_tiles, *rows, *leaves)

    # Tiles would repeat the projection of a broadcast array, or gather a sharded one.
    is_sharded = any(any(jax.typeof(array).sharding.spec) for array in (x, y))
    if x.shape != y.shape or is_sharded or x.size * x.dtype.itemsize <= _CPU_TILE_BYTES:
        total = compute_rows(x, y, *leaves).sum()
    else:
        total = lax.platform_dependent(
            cpu=lambda: sum_rows(_CPU_TILE_BYTES), default=lambda: sum_rows(_ACCELERATOR_TILE_BYTES)
        )
    return -total / pair_count - parts.log_volume(params)


def _sum_tiles(
    compute_rows: Callable[..., Array], max_tile_rows: int, *arrays: Array, argnums: tuple[int, ...]
) -> tuple[Array, Arrays]:
    """Return the sum of `compute_rows(x, y, *shared)` over all rows, and its gradients."""
    x, y, *shared = arrays
    tile_count = -(-len(x) // max_tile_rows)
    tile_rows = -(-len(x) // tile_count)

    def add_tile(tile: Array, totals: tuple[Array, Arrays]) -> tuple[Array, Arrays]:
        # The last tile overlaps its neighbour, which saves padding the batch.
        start = jnp.minimum(tile * tile_rows, len(x) - tile_rows)
        is_new = start + jnp.arange(tile_rows) >= tile * tile_rows

        def slice_rows(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(array, start, tile_rows)

        def sum_tile(*arrays: Array) -> Array:
            return jnp.where(is_new, compute_rows(*arrays), 0).sum()

        def accumulate(index: int, total: Array, gradient: Array) -> Array:
            if index >= 2:
                return total + gradient
            return lax.dynamic_update_slice_in_dim(total, slice_rows(total) + gradient, start, 0)

        inputs = slice_rows(x), slice_rows(y), *shared
        if not argnums:
            return totals[0] + sum_tile(*inputs), []
        value, gradients = jax.value_and_grad(sum_tile, argnums)(*inputs)
        return totals[0] + value, list(map(accumulate, argnums, totals[1], gradients))

    zeros = jnp.zeros_like(x, shape=()), [jnp.zeros_like(arrays[index]) for index in argnums]
    return lax.fori_loop(0, tile_count, add_tile, zeros)
