"""Integrals of exp f up to given angles, and their inverse.

The trapezoid rule needs a whole period, so here each live cell's window is covered with
Gauss-Legendre panels. Rows are eta, (rows, K, 2), each with its own queries, (rows, S).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import Arrays, stack_pairs
from tsa_jax.core.platforms import accelerated, by_platform, repeat
from tsa_jax.core.row_kernels import QueryKernel
from tsa_jax.core.tiling import map_tiles
from tsa_jax.core.trigonometry import chord

from . import circle_pruning as pruning
from .circle_integrals import differentiate_chords
from .resolution import Sharpness, depth, gauss_legendre, node_count, sharpness
from .terms import multiples

_MOST_STEPS = 40
_PANELS = 4  # that an accelerator takes at a time


class Partials(NamedTuple):
    """Integrals of exp(f - f(0) - log_scale). Only ratios of differences in a row have meaning."""

    mass: Array  # (..., S)
    chords: Array  # (..., S, order, 2)
    log_scale: Array  # (..., S), the same along S, and constant under differentiation


class Arcs(NamedTuple):
    """Parts of cells, on which the integrand is exp(height + rise(series, t))."""

    number: Array
    height: Array
    series: Array
    low: Array
    high: Array
    panel: Array  # the widest interval of t that one panel may cover


class Table(NamedTuple):
    """Each row's cells in order, from the one round -pi to the same one round pi."""

    arcs: Array  # (rows, count, fields), which is zero for dead cells
    log_scale: Array  # (rows,)
    before: Array  # (rows, count + 1, 1 + 2 order): the mass and moments of the earlier cells

    def take(self, row: Array, cell: Array) -> Arcs:
        count = self.arcs.shape[1]
        top, height, low, high, panel, *series = self.arcs[row, cell % count].T
        height = jnp.where(panel > 0, height + (top - self.log_scale[row]), -jnp.inf)
        number = (cell + count // 2) % count
        return Arcs(number, height, jnp.stack(series), low, high, jnp.where(panel > 0, panel, 1))


def accumulate(eta: Array, angle: Array, order: int) -> Partials:
    """Integrate exp f, alone and times chords 1 to `order`, up to angles in [-pi, pi].

    The integrals start half a cell before -pi.
    """
    return Partials(*_accumulate(eta, angle, order=order))


@QueryKernel
def _accumulate(eta: Array, angle: Array, *, order: int) -> Partials:
    count = pruning.cell_count(max(eta.shape[-2], order))

    def prepare(eta: Array) -> Callable[[Array, Array], Partials]:
        table = tabulate(eta, order, count)

        def answer(row: Array, angle: Array) -> Partials:
            position = angle * (count / (2 * math.pi))
            cell = jnp.clip(jnp.nan_to_num(jnp.round(position)), -count // 2, count // 2)
            place = cell.astype(jnp.int32) + count // 2
            arc = table.take(row, place)
            end = jnp.clip(2 * (position - cell), arc.low, arc.high)
            sums = table.before[row, place] + integrate_arcs(arc, end, order, count)
            return Partials(
                sums[:, 0], sums[:, 1:].reshape(len(row), order, 2), table.log_scale[row]
            )

        return answer

    return _map_queries(prepare, eta, angle, count)


@_accumulate.defjvp
def _accumulate_jvp(primals: Arrays, tangents: Arrays, *, order: int) -> tuple[Partials, Partials]:
    eta, angle = primals
    return differentiate_partials(accumulate(eta, angle, order + eta.shape[-2]), primals, tangents)


def differentiate_partials(
    further: Partials, primals: Arrays, tangents: Arrays
) -> tuple[Partials, Partials]:
    """`Partials` and their derivatives in eta and the end, from those with K more moments."""
    (eta, angle, *_), (change, angle_change, *_) = primals, tangents
    harmonics, order = eta.shape[-2], further.chords.shape[-2] - eta.shape[-2]
    mass_change, chord_change = differentiate_chords(further.chords, change[..., None, :, :])
    at_end = stack_pairs(*chord(multiples(angle, max(order, harmonics))))
    f = jnp.sum(eta[..., None, :, :] * at_end[..., :harmonics, :], axis=(-2, -1))
    swept = jnp.exp(f - further.log_scale) * angle_change
    chord_change += at_end[..., :order, :] * swept[..., None, None]
    changes = Partials(mass_change + swept, chord_change, jnp.zeros_like(further.log_scale))
    return further._replace(chords=further.chords[..., :order, :]), changes


def origin(harmonics: int) -> float:
    """Where `invert` starts its turn: half a cell before -pi."""
    return -math.pi * (1 + 1 / pruning.cell_count(harmonics))


def invert(eta: Array, share: Array) -> Array:
    """The angles up to which exp f holds the given shares of its mass. Not differentiable.

    Shares count from `origin`.
    """
    return _invert(lax.stop_gradient(eta), lax.stop_gradient(share))[0]


@QueryKernel
def _invert(eta: Array, share: Array) -> tuple[Array]:
    count = pruning.cell_count(eta.shape[-2])

    def prepare(eta: Array) -> Callable[[Array, Array], Array]:
        table = tabulate(eta, 0, count)
        return lambda row, share: locate(table, row, share)[0]

    return (_map_queries(prepare, eta, share, count),)


def locate(table: Table, row: Array, share: Array) -> tuple[Array, Array]:
    """The angles up to which these rows hold these shares, and f there less `log_scale`."""
    count, before = table.arcs.shape[1], table.before[..., 0]
    target = share * before[row, count]

    def bisect(level: Array, cell: Array) -> Array:
        later = jnp.minimum(cell + (1 << (count.bit_length() - 1 - level)), count - 1)
        return jnp.where(before[row, later] < target, later, cell)

    levels = np.int32(0), np.int32(count.bit_length())
    cell = lax.fori_loop(*levels, bisect, 0 * row, unroll=accelerated())
    t = _solve(arcs := table.take(row, cell), target - before[row, cell], count)
    angle = ((2 * cell - count).astype(t.dtype) + t) * (math.pi / count)
    return jnp.where(jnp.isnan(target), jnp.nan, angle), arcs.height + pruning.rise(arcs.series, t)


def _map_queries[Tree](
    prepare: Callable[[Array], Callable[[Array, Array], Tree]],
    eta: Array,
    queries: Array,
    count: int,
) -> Tree:
    """Prepare a tile of rows once, then answer its queries in tiles of their own."""

    def over_tile(eta: Array, queries: Array) -> Tree:
        rows = lax.broadcasted_iota(jnp.int32, queries.shape, 0)
        answers = map_tiles(prepare(eta), rows.ravel(), queries.ravel(), row_size=64)
        return jax.tree.map(lambda flat: flat.reshape(queries.shape + flat.shape[1:]), answers)

    return map_tiles(over_tile, eta, queries, row_size=16 * count)


def tabulate(eta: Array, order: int, count: int) -> Table:
    rows, harmonics, _ = eta.shape
    sharp, nats = sharpness(eta), depth(eta.dtype) + 1
    panels = widest_panel(harmonics, sharp) * (count / math.pi)
    probes = np.linspace(0, 1, 9, dtype=eta.dtype)[:, None]
    fields = 5 + len(pruning.taylor_table(harmonics, count, eta.dtype))

    def record(entries: Array, live: pruning.Cells) -> Array:
        panel = panels.at[live.row].get(mode="fill", fill_value=2)
        low, high = pruning.live_window(live.series, nats, enough=8 * panel)
        rise = pruning.rise(live.series, low + (high - low) * probes).max(axis=0)
        arcs = Arcs(live.number, -rise, live.series, low, high, panel)
        arc = jnp.stack([live.height + rise, -rise, low, high, panel, *live.series], axis=1)
        entry = jnp.concatenate([arc, integrate_arcs(arcs, high, order, count)], axis=1)
        return entries.at[live.row, (live.number + count // 2) % count].set(entry)

    empty = jnp.zeros_like(eta, shape=(rows, count, fields + 1 + 2 * order))
    entries = pruning.fold_live_cells(
        record, empty, eta, sharp, sharp.computable, count, depth=nats
    )
    tops = jnp.where(entries[..., 4] > 0, entries[..., 0], -jnp.inf)
    log_scale = jnp.where(sharp.computable, tops.max(axis=1), jnp.nan)
    wholes = entries[..., fields:] * jnp.exp(tops - log_scale[:, None])[..., None]
    before = jnp.cumsum(jnp.pad(wholes, ((0, 0), (1, 0), (0, 0))), axis=1)
    return Table(entries[..., :fields], log_scale, before)


def panel_rule(dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, float]:
    """Nodes and weights on [0, 1], and how many trapezoid steps they cover to full precision."""
    points, steps = (8, 2.0) if dtype == np.float32 else (14, 4.0)
    nodes, weights = gauss_legendre(points)[..., None].astype(dtype)
    return nodes, weights, steps


def widest_panel(harmonics: int, sharp: Sharpness) -> Array:
    """In radians, for full precision relative to the peak."""
    return (
        2 * math.pi * panel_rule(sharp.total.dtype)[2] / node_count(harmonics, 0, sharp.curvature)
    )


def _panel(arcs: Arcs, start: Array, width: Array, terms: int, count: int) -> Array:
    nodes, weights, _ = panel_rule(start.dtype)
    t = start + width * nodes
    values = weights * jnp.exp(arcs.height + pruning.rise(arcs.series, t))
    return pruning.power_sums(values, t, terms) * width * (math.pi / count)


def _split(arcs: Arcs, end: Array) -> tuple[Array, Array]:
    """A common number of panels from the start of each arc to `end`, and their widths."""
    batch = by_platform(cpu=1, accelerator=_PANELS)
    panels = (jnp.nan_to_num((end - arcs.low) / arcs.panel).max() // batch + 1) * batch
    return panels.astype(jnp.int32), (end - arcs.low) / panels


def _fold_panels[Tree](visit: Callable[[Array, Tree], Tree], state: Tree, panels: Array) -> Tree:
    def step(carry: tuple[Array, Tree]) -> tuple[Array, Tree]:
        return carry[0] + 1, visit(*carry)

    return repeat(lambda carry: carry[0] < panels, step, (0 * panels, state), stride=_PANELS)[1]


def integrate_arcs(arcs: Arcs, end: Array, order: int, count: int) -> Array:
    """The mass of each arc up to `end`, then its moments: (arcs, 1 + 2 order)."""
    terms = len(pruning.taylor_table(order, count, end.dtype))
    panels, width = _split(arcs, end)
    powers = _fold_panels(
        lambda n, sums: sums + _panel(arcs, arcs.low + n * width, width, terms, count),
        jnp.stack([jnp.zeros_like(end)] * (1 + terms)),
        panels,
    )
    moments = pruning.chord_sums(powers, arcs.number, order, count).reshape(len(end), 2 * order)
    return jnp.concatenate([powers[:1].T, moments], axis=1)


def _solve(arcs: Arcs, target: Array, count: int) -> Array:
    """Where each arc's integral reaches `target`: find the panel, then use Newton's method."""
    panels, width = _split(arcs, arcs.high)

    def skip_panel(n: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        skipped, left, own = state
        mass = _panel(arcs, arcs.low + n * width, width, 0, count)[0]
        skip = (skipped == n) & (mass < left) & (n + 1 < panels)
        own = jnp.where(skipped == n, mass, own)
        return skipped + skip, jnp.where(skip, left - mass, left), own

    skipped, left, own = _fold_panels(skip_panel, (jnp.zeros_like(target), target, target), panels)
    start = arcs.low + skipped * width
    settled = math.sqrt(jnp.finfo(target.dtype).eps) / 4 * width

    def newton(state: tuple[Array, ...]) -> tuple[Array, ...]:
        run, below, above, _, steps = state
        excess = _panel(arcs, start, run, 0, count)[0] - left
        density = jnp.exp(arcs.height + pruning.rise(arcs.series, start + run)) * (math.pi / count)
        below, above = jnp.where(excess < 0, run, below), jnp.where(excess < 0, above, run)
        proposal = run - excess / density
        inside = (proposal >= below - settled) & (proposal <= above + settled)
        better = jnp.where(inside, proposal, (below + above) / 2)
        return better, below, above, jnp.any(jnp.abs(better - run) > settled), steps + 1

    guess = width * jnp.clip(jnp.nan_to_num(left / own), 0, 1)
    state: tuple[Array, ...] = guess, jnp.zeros_like(width), width, jnp.any(width > 0), jnp.int32(0)
    return start + repeat(lambda s: s[3] & (s[4] < _MOST_STEPS), newton, state, stride=3)[0]
