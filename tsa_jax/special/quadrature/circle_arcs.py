"""The shortest arc that holds a given share of exp f.

An arc is named by the share that lies before it. Moving it on shortens it while the density is
lower at its start than at its end, so the shortest is at a place where that stops being so.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import Arrays
from tsa_jax.core.bit_loops import fold_true
from tsa_jax.core.gate import standard_promotion
from tsa_jax.core.row_kernels import Kernel
from tsa_jax.core.tiling import map_tiles
from tsa_jax.core.trigonometry import wrap

from .circle_density import centred_on_peak, log_density, mass_between
from .circle_partials import Table, locate, tabulate
from .circle_pruning import cell_count
from .terms import multiples, rise

_EVEN = 16  # starts at even shares, besides those that put either end at even angles


@jax.custom_jvp
@standard_promotion()
def shortest_arc(eta: Array, level: Array) -> tuple[Array, Array]:
    """Its ends, counter-clockwise, for (..., K, 2) and (...) of the same batch shape."""
    peak, centred = centred_on_peak(eta)
    low, high = _shortest(centred, level, batch_ndim=level.ndim)
    return wrap(low + peak), wrap(high + peak)


@shortest_arc.defjvp
@standard_promotion()
def _shortest_arc_jvp(primals: Arrays, tangents: Arrays) -> tuple[tuple, tuple]:
    """The mass between the ends stays at the level, and the density stays equal at both."""
    (eta, _), (change, level_change) = primals, tangents
    ends, order = jnp.stack(shortest_arc(*primals)), eta.shape[-2]
    _, flux = jax.jvp(lambda eta: mass_between(eta, *ends), (eta,), (change,))
    widening = (level_change - flux) * jnp.exp(-log_density(eta, ends[0]))
    _, slopes = jax.jvp(lambda s: rise(eta, multiples(s, order)), (ends,), (jnp.ones_like(ends),))
    lifts, bend = rise(change, multiples(ends, order)), slopes[0] - slopes[1]
    moved = (lifts[1] - lifts[0] + slopes[1] * widening) / jnp.where(bend == 0, jnp.inf, bend)
    return (ends[0], ends[1]), (moved, moved + widening)


class _Arc(NamedTuple):
    low: Array
    high: Array  # not below `low`: neither is wrapped
    shrinking: Array


@Kernel
def _shortest(eta: Array, level: Array) -> tuple[Array, Array]:
    starts = cell_count(eta.shape[1]) + _EVEN
    return map_tiles(_shortest_rows, eta, level, row_size=32 * starts)


def _shortest_rows(eta: Array, level: Array) -> tuple[Array, Array]:
    rows, count, form = len(eta), cell_count(eta.shape[1]), jnp.finfo(eta.dtype)
    table = tabulate(eta, 0, count)
    # Between neighbouring starts neither end moves by over two cells, so no valley is passed over.
    edges = table.before[:, :count:2, 0] / table.before[:, count:, 0]
    even = jnp.broadcast_to(np.arange(_EVEN + 1, dtype=eta.dtype) / _EVEN, (rows, _EVEN + 1))
    starts = jnp.sort(jnp.concatenate([even, edges, (edges - level[:, None]) % 1], axis=1))
    every = lax.broadcasted_iota(jnp.int32, starts.shape, 0)
    low, high, shrinking = _arcs(table, level, every, starts)
    first = (high - low).argmin(axis=1, keepdims=True)
    start, end = (jnp.take_along_axis(part, first, axis=1)[:, 0] for part in (low, high))
    # Near its least, the width changes by less than rounding, so a refined arc wins near ties.
    width = (end - start) * (1 + math.sqrt(form.eps)) + 8 * math.pi * form.eps
    live = shrinking[:, :-1] & ~shrinking[:, 1:] & (high[:, :-1] - low[:, 1:] <= width[:, None])

    def refine(best: tuple[Array, Array], index: Array) -> tuple[Array, Array]:
        row, place = jnp.divmod(jnp.minimum(index, live.size - 1), live.shape[1])

        def halve(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
            below, above, *ends = state
            arc = _arcs(table, level, row, middle := (below + above) / 2)
            side = jnp.stack([arc.shrinking, ~arc.shrinking])
            below, above = jnp.where(side, middle, jnp.stack([below, above]))
            return below, above, *map(jnp.where, (side, side), arc[:2], ends)

        sides = jnp.stack([place, place + 1])
        state = *starts[row, sides], low[row, sides], high[row, sides]
        *_, lows, highs = lax.fori_loop(0, form.nmant - 2, halve, state)
        widths, owner = highs - lows, jnp.where(index < live.size, row, rows)[None].repeat(2, 0)
        least = best[0].at[owner].min(widths)
        chosen = jnp.where(widths == least[row], lows, -jnp.inf)
        return least, jnp.where(least < best[0], -jnp.inf, best[1]).at[owner].max(chosen)

    least, found = fold_true(refine, (width, start), live.ravel(), chunk=rows + rows // 4)
    known = jnp.where((level >= 0) & (level <= 1) & jnp.isfinite(table.log_scale), 1, jnp.nan)
    return found * known, jnp.where(least < width, found + least, end) * known


def _arcs(table: Table, level: Array, row: Array, start: Array) -> _Arc:
    shares = jnp.stack([start, start + level[row]])
    turns = jnp.floor(shares)
    found = locate(table, jnp.stack([row, row]).ravel(), (shares - turns).ravel())
    angles, heights = (part.reshape(shares.shape) for part in found)
    low, high = angles + 2 * math.pi * turns
    return _Arc(low, high, heights[0] < heights[1])
