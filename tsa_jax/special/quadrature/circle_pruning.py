"""Find the few arcs of the circle where a sharp exp f is not negligible.

The circle is cut into cells so narrow that f is a short Taylor polynomial on each. A coarse
grid with an error bound rules most cells out, and probing shrinks the others to a window.
Inside a cell the coordinate t runs from -1 to 1. Arrays keep rows last, where they vectorise.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from tsa_jax.core.arrays import matmul
from tsa_jax.core.bit_loops import WORD, fold_set_bits, pack_bits
from tsa_jax.core.platforms import FULL, by_platform, repeat, skippable

from .resolution import LARGEST_TABLE, Sharpness, chord_table, chords_at, rise_by_fft
from .terms import turn_by_chord, turn_chord_sums

_PROBES = 12


class Cells(NamedTuple):
    """A list of cells. On each, f - f(0) = height + sum_p series[p - 1] t^p."""

    row: Array  # one past the last row for padding, which scatters then drop
    number: Array  # the cell is centred on the angle 2 pi number / count
    height: Array
    series: Array


def cell_count(harmonics: int) -> int:
    """At least eight cells to a period of the top harmonic."""
    return WORD * -(-8 * harmonics // WORD)


def taylor_table(harmonics: int, count: int, dtype: DTypeLike) -> np.ndarray:
    """Terms 1, 2, ... in t of (cos ks, sin ks) on the cell at s = 0, as (terms, 2 harmonics)."""
    if harmonics == 0:
        return np.zeros((0, 0), dtype)
    radii = np.arange(1, harmonics + 1) * np.pi / count
    needed = itertools.takewhile(
        lambda p: radii[-1] ** p / math.factorial(p) > jnp.finfo(dtype).eps / 8, itertools.count(1)
    )
    terms = np.array([(1j * radii) ** p / math.factorial(p) for p in needed])
    return np.stack([terms.real, terms.imag], axis=-1).reshape(len(terms), -1).astype(dtype)


def expand(eta: Array, row: Array, index: Array, count: int) -> Cells:
    """The Taylor polynomial of row `row` of eta, (rows, K, 2), on cell `index`."""
    rows, harmonics, _ = eta.shape
    chosen = eta.reshape(rows, -1).at[row].get(mode="clip").T
    centre = chords_at(index, harmonics, count, eta.dtype).reshape(len(index), -1).T
    parts = turn_by_chord(chosen[0::2], chosen[1::2], centre[0::2], centre[1::2])
    turned = jnp.concatenate(lax.optimization_barrier(parts))  # fused, it is ten times slower
    terms = taylor_table(harmonics, count, eta.dtype)
    table = np.zeros((1 + len(terms), 3 * harmonics), eta.dtype)
    table[0, :harmonics] = 1
    table[1:, harmonics:] = np.concatenate([terms[:, 0::2], terms[:, 1::2]], axis=1)
    polynomial = matmul(table, turned)
    return Cells(row, index, polynomial[0], polynomial[1:])


def rise(series: Array, t: Array) -> Array:
    """f at t, less f at the centre of the cell."""
    value = series[-1] * t
    for term in series[-2::-1]:
        value = (value + term) * t
    return value


def power_sums(weights: Array, t: Array, terms: int) -> Array:
    """Sums over the first axis of weights t^p, for p = 0 to `terms`."""
    products = itertools.accumulate([t] * terms, jnp.multiply, initial=weights)
    return jnp.stack([product.sum(axis=0) for product in products])


def chord_sums(powers: Array, index: Array, order: int, count: int) -> Array:
    """Turn `power_sums` on the cells `index` into sums of chords, (cells, order, 2)."""
    c, d = jnp.moveaxis(chords_at(index, order, count, powers.dtype), -1, 0)
    terms = taylor_table(order, count, powers.dtype)
    a, b = (matmul(powers[1:].T, terms[:, part::2]) for part in (0, 1))
    return jnp.stack(turn_chord_sums(powers[0], a, b, c, d), axis=-1)


def fold_live_cells[Tree](
    visit: Callable[[Tree, Cells], Tree],
    state: Tree,
    eta: Array,
    sharp: Sharpness,
    wanted: Array,
    count: int,
    depth: float,
    within: Callable[[Array], tuple[Array, Array]] | None = None,
) -> Tree:
    """Visit, a chunk at a time, each cell of the `wanted` rows within `depth` of its row's peak.

    `within` limits that to part of the circle. From the cells' peaks, (count, rows), it says which
    cells are in that part, and how high f gets there.
    """
    rows = len(eta)

    def live_words(_: Array) -> Array:
        (peaks, _), error = cell_peaks(eta, count), peak_error(eta, sharp, count)
        among, highest = (True, peaks.max(axis=0)) if within is None else within(peaks)
        live = (peaks >= highest - (error + depth)) & among & wanted
        return pack_bits(live.reshape(-1, WORD, rows), axis=1).ravel()

    none = jnp.zeros_like(wanted, jnp.uint32, (count // WORD * rows,))
    words = skippable(wanted.any(), live_words, none)

    def visit_chunk(state: Tree, word: Array, bit: Array, real: Array) -> Tree:
        row = jnp.where(real, word % rows, rows)
        return visit(state, expand(eta, row, word // rows * WORD + bit, count))

    chunk = by_platform(cpu=max(rows // 2, 8), accelerator=min(max(rows, FULL), rows * count))
    return fold_set_bits(visit_chunk, state, words, chunk)


def cell_peaks(eta: Array, count: int) -> tuple[Array, Array]:
    """About the top of f - f(0) on each cell, (count, rows), and its offset there, in cells."""
    rows, harmonics, _ = eta.shape
    around = np.arange(-1, count + 1, dtype=np.int32) % count
    if harmonics * count <= LARGEST_TABLE:
        table = chord_table(harmonics, count, eta.dtype).reshape(count, -1)
        f = matmul(table[around], eta.reshape(rows, -1).T)
    else:
        f = rise_by_fft(eta, count).T[around]
    slope, bend = jnp.abs(f[2:] - f[:-2]) / 2, (f[2:] + f[:-2]) / 2 - f[1:-1]
    vertex = jnp.where(slope < -bend, slope / (-2 * bend), 0.5)
    return f[1:-1] + vertex * (slope + bend * vertex), jnp.copysign(vertex, f[2:] - f[:-2])


def peak_error(eta: Array, sharp: Sharpness, count: int) -> Array:
    """How far the difference of two `cell_peaks` may be off."""
    # The parabola through three nodes is this close to f on the middle one's cell.
    error = sharp.jerk * (2 * math.pi * eta.shape[1] / count) ** 3 / 16
    return 2 * error + 16 * float(jnp.finfo(eta.dtype).eps) * sharp.total


def live_window(
    series: Array, depth: float, enough: Array, low: ArrayLike = -1, high: ArrayLike = 1
) -> tuple[Array, Array]:
    """An interval of t outside which f is `depth` below its peak between `low` and `high`.

    Probing stops once every interval is narrower than `enough` or has stopped shrinking.
    """
    powers = np.arange(1, len(series) + 1)
    weights = np.stack([powers * (powers - 1) / 8, 8 * jnp.finfo(series.dtype).eps * powers**0])
    bend, rounding = matmul(weights.astype(series.dtype), jnp.abs(series))
    probes = np.arange(_PROBES + 1, dtype=series.dtype)[:, None]

    def shrink(window: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, _ = window
        step = (high - low) / _PROBES
        f = rise(series, low + step * probes)
        live = f >= f.max(axis=0) - (bend * step**2 + rounding + depth)
        first = jnp.maximum(jnp.where(live, probes, _PROBES).min(axis=0) - 1, 0)
        last = jnp.where(live, probes, 0).max(axis=0) + 1
        narrower = (last - first <= 2 * _PROBES // 3) & (step * (last - first) > enough)
        high = jnp.where(last < _PROBES, low + step * last, high)
        return low + step * first, high, narrower.any()

    edge = jnp.ones_like(enough)
    first, last, _ = repeat(
        lambda w: w[2], shrink, (edge * low, edge * high, jnp.any(enough < 2)), stride=3
    )
    return first, last
