"""Integrals of exp f over arcs that hold very little of its mass, right relative to themselves.

A table of the whole circle loses these in the rounding of the peak. So each query gets its own
sum, over whatever is high enough to matter on its own arc.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import Arrays
from tsa_jax.core.bit_loops import fold_true
from tsa_jax.core.platforms import FULL, by_platform
from tsa_jax.core.row_kernels import QueryKernel
from tsa_jax.core.trigonometry import chord

from . import circle_pruning as pruning
from .circle_partials import (
    Arcs,
    Partials,
    differentiate_partials,
    integrate_arcs,
    panel_rule,
    widest_panel,
)
from .resolution import depth, sharpness
from .terms import multiples, rise, turn_by_chord

_CHUNK = 256  # most queries that a CPU answers at a time


def tail_mass(eta: Array, end: Array, start: Array, log_scale: Array, order: int = 0) -> Partials:
    """Integrate exp(f - f(0) - log_scale) from each row's `start` to its `end`s, (rows, S)."""
    return Partials(*_tail_mass(eta, end, *lax.stop_gradient((start, log_scale)), order=order))


def tail_angle(eta: Array, mass: Array, start: Array, log_scale: Array) -> Array:
    """The inverse of `tail_mass`. A negative mass is counted back from a turn after `start`."""
    return _tail_angle(*lax.stop_gradient((eta, mass, start, log_scale)))[0]


@QueryKernel
def _tail_mass(eta: Array, end: Array, start: Array, log_scale: Array, *, order: int) -> Partials:
    def answer(row: Array, end: Array) -> Array:
        return _sum_arc(eta[row], start[row], end, log_scale[row], order)

    sums = _for_each(answer, end, end > start[:, None], 1 + 2 * order, rarity=8)
    chords = sums[..., 1:].reshape(*end.shape, order, 2)
    return Partials(sums[..., 0], chords, jnp.broadcast_to(log_scale[:, None], end.shape))


@_tail_mass.defjvp
def _tail_mass_jvp(primals: Arrays, tangents: Arrays, *, order: int) -> tuple[Partials, Partials]:
    eta, end, start, log_scale = primals
    further = tail_mass(eta, end, start, log_scale, order + eta.shape[-2])
    return differentiate_partials(further, primals, tangents)


@QueryKernel
def _tail_angle(eta: Array, mass: Array, start: Array, log_scale: Array) -> tuple[Array]:
    def answer(row: Array, mass: Array) -> Array:
        # Walking back is walking forward in a mirror.
        side = jnp.sign(mass)
        mirrored = eta[row] * jnp.stack([jnp.ones_like(side), side], axis=1)[:, None]
        first = jnp.where(side > 0, start[row], -2 * math.pi - start[row])
        return (side * _walk(mirrored, first, log_scale[row], side * mass))[:, None]

    return (_for_each(answer, mass, jnp.abs(mass) > 0, 1, rarity=64)[..., 0],)


def _for_each(answer: Callable, queries: Array, wanted: Array, size: int, rarity: int) -> Array:
    """`answer(rows, queries)`, of this size, for the `wanted` queries alone; 0 for the others.

    On a CPU, a chunk holds about one query in `rarity`.
    """
    flat = queries.ravel()

    def fill(results: Array, item: Array) -> Array:
        own = flat.at[item].get(mode="fill", fill_value=np.nan)
        return results.at[item].set(answer(item // queries.shape[1], own))

    results = jnp.zeros_like(flat, shape=(len(flat), size))
    if len(flat):
        chunk = by_platform(cpu=min(len(flat) // rarity + 1, _CHUNK), accelerator=FULL // 4)
        results = fold_true(fill, results, wanted.ravel(), chunk)
    return results.reshape(*queries.shape, size)


def _sum_arc(eta: Array, start: Array, end: Array, log_scale: Array, order: int) -> Array:
    """The mass and moments of each row, from `start` to `end`."""
    (rows, harmonics, _), sharp, nats = eta.shape, sharpness(eta), depth(eta.dtype) + 1
    count = pruning.cell_count(max(harmonics, order))
    panels = widest_panel(harmonics, sharp) * (count / math.pi)
    # Places count cells, from the centre of the one in which the arc starts.
    first = jnp.rint(start * (count / (2 * math.pi)))
    low, high = (angle * (count / (2 * math.pi)) - first for angle in (start, end))
    number = first.astype(jnp.int32) % count

    def places(cell: Array, start: Array) -> Array:
        return ((cell - start - 1) % count + 1).astype(eta.dtype)

    def add(sums: Array, cells: pruning.Cells, place: Array) -> Array:
        ends = (jnp.clip(2 * (edge[cells.row] - place), -1, 1) for edge in (low, high))
        a, b = (jnp.where(cells.row < rows, jnp.nan_to_num(edge), 0) for edge in ends)
        a, b = pruning.live_window(cells.series, nats, jnp.zeros_like(a), a, b)
        # On a slope, a window falls by all its depth, and the curvature does not show that.
        panel = jnp.fmin(panels[cells.row], (b - a) / 3.99 + 1e-30)
        arcs = Arcs(cells.number, cells.height - log_scale[cells.row], cells.series, a, b, panel)
        return sums.at[cells.row].add(integrate_arcs(arcs, b, order, count))

    def within(peaks: Array) -> tuple[Array, Array]:
        place = places(jnp.arange(count, dtype=np.int32)[:, None], number)
        at_ends = jnp.maximum(*(rise(eta, multiples(angle, harmonics)) for angle in (start, end)))
        whole = jnp.where(place + 0.5 <= high, peaks, -jnp.inf).max(axis=0)
        least = log_scale + math.log(jnp.finfo(eta.dtype).tiny)
        return place - 0.5 < high, jnp.maximum(jnp.maximum(whole, at_ends), least)

    def add_later(sums: Array, cells: pruning.Cells) -> Array:
        return add(sums, cells, places(cells.number, number[cells.row]))

    # The first cell is taken apart, as an arc can come round to it again.
    own = pruning.expand(eta, jnp.arange(rows, dtype=jnp.int32), number, count)
    sums = add(jnp.zeros_like(end, shape=(rows, 1 + 2 * order)), own, 0 * low)
    return pruning.fold_live_cells(add_later, sums, eta, sharp, end > start, count, nats, within)


def _walk(eta: Array, start: Array, log_scale: Array, mass: Array) -> Array:
    """Where the integral reaches `mass`: stride over what cannot matter, and sum the rest."""
    harmonics, form, sharp = eta.shape[1], jnp.finfo(eta.dtype), sharpness(eta)
    (nodes, weights, _), widest = panel_rule(eta.dtype), widest_panel(harmonics, sharp)
    bend, floor = harmonics**2 * sharp.curvature + 1e-6, jnp.log(mass) - depth(eta.dtype)
    k, (a, b) = np.arange(1, harmonics + 1, dtype=eta.dtype)[:, None], eta.T

    def level(t: Array) -> tuple[Array, Array]:
        """The log of the integrand, and its slope."""
        change, _, across = turn_by_chord(
            a, b, *lax.optimization_barrier(chord(k * t[..., None, :]))
        )
        return change.sum(axis=-2) - log_scale, (k * across).sum(axis=-2)

    def step(state: Arrays) -> Arrays:
        t, left, going = state
        height, slope = level(t)
        # The bound on the curvature keeps the integrand below the floor for this far.
        room = jnp.maximum(floor - height, 0)
        root = jnp.sqrt(slope**2 + 2 * bend * room)
        stride = jnp.where(slope > 0, 2 * room / (root + slope), (root - slope) / bend)
        width = 1 / (1 / widest + jnp.abs(slope) / len(nodes))
        for _ in range(2):
            # The integrand grows no faster than this, so a panel never takes too much.
            rate = jnp.maximum(slope + bend * width / 2, form.eps / width)
            safe = jnp.minimum(width, jnp.log1p(rate * left * jnp.exp(-height)) / rate)
            width = jnp.minimum(width, 2 * safe)
        after = t + jnp.maximum(jnp.where(room > 1, stride, safe), form.eps * jnp.abs(t))
        gain = (after - t) * (weights * jnp.exp(level(t + (after - t) * nodes)[0])).sum(axis=0)
        more = (left - gain > 8 * form.eps * mass) & (after > t) & (after < start + 2 * math.pi)
        return jnp.where(going, after, t), left - gain, going & more

    state: Arrays = start, mass, mass > 0
    return lax.while_loop(lambda state: state[2].any(), step, state)[0]
