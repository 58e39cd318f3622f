"""The trapezoid rule with moments, on grids that the rows of a tile share.

Moments need each node's weight in memory, so the cost is proportional to the node count. The tile
therefore takes the cheapest grid that resolves most of its rows: the whole circle, or a short arc
around each row's highest peak. The remaining rows are gathered and summed on finer grids.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import matmul, stack_pairs
from tsa_jax.core.bit_loops import fold_true
from tsa_jax.core.platforms import by_platform, skippable
from tsa_jax.core.trigonometry import chord_of_turns

from .circle_pruning import cell_count
from .resolution import LARGEST_TABLE, Sharpness, chord_table, depth, multiply_modulo, node_count
from .sums import Sums


class _Tuning(NamedTuple):
    """Sizes and costs for a platform. The unit of cost is one node of one row."""

    block_size: int  # nodes per loop iteration; the rounding of a product grows with its length
    chunk_size: int  # rows gathered at a time
    iteration_cost: int  # overhead of one loop iteration
    pruning_cost: int  # of one row in `circle_pruning`, without the part that grows with K


_CPU = _Tuning(block_size=64, chunk_size=64, iteration_cost=2**12, pruning_cost=1500)
_ACCELERATOR = _Tuning(block_size=256, chunk_size=2**12, iteration_cost=2**22, pruning_cost=1500)
_ARC_HALF_WIDTHS = 2, 3, 5  # in steps of the coarse grid, which has 8 per period of harmonic K
_MAX_SAMPLE_SIZE = 128  # rows from which the cost of each grid is estimated


class _Peaks(NamedTuple):
    """Each row's highest node on the coarse grid, and the arc around it that holds its mass."""

    coefficients: Array  # (2K, rows): those of f(s + peak)
    height: Array  # f(peak) - f(0)
    chords: Array  # (2 order, rows): cos(k peak) - 1 and sin(k peak), interleaved
    half_width: Array  # of the arc, as a fraction of half the circle


def sum_shared_grids(
    eta: Array, order: int, sharp: Sharpness, allowance: Array | float
) -> tuple[Sums, Array]:
    """Return the sums of exp(f - f(0)), and a mask of rows too concentrated to be among them.

    The aliasing error may exceed eps by a factor of exp(`allowance`).
    """
    row_count, harmonics, _ = eta.shape
    tuning = by_platform(cpu=_CPU, accelerator=_ACCELERATOR)
    nodes = node_count(harmonics, order, sharp.curvature, allowance=allowance)
    nodes = jnp.where(sharp.computable, nodes, 0)
    # Pruning pays only if f varies enough for most of the circle to be negligible.
    pruning_curvature = np.array(depth(eta.dtype) * math.sqrt(harmonics / 2), eta.dtype)
    max_nodes = max(
        tuning.pruning_cost + 12 * max(harmonics, order),
        float(node_count(harmonics, order, pruning_curvature)),
    )
    coefficients = eta.reshape(row_count, -1).T
    sum_circle = functools.partial(_sum_circle, order=order, block_size=tuning.block_size)
    if row_count <= tuning.chunk_size:
        needs_pruning = nodes > max_nodes
        return sum_circle(coefficients, jnp.where(needs_pruning, 0, nodes)), needs_pruning

    sums, is_resolved = _sum_best_grid(coefficients, order, sharp, nodes, max_nodes, tuning)

    def add_chunk(sums: Sums, rows: Array) -> Sums:
        chunk = eta.reshape(row_count, -1).at[rows].get(mode="clip").T
        chunk_sums = sum_circle(chunk, nodes.at[rows].get(mode="fill", fill_value=0))
        return sums.with_rows(rows, chunk_sums)

    needs_pruning = ~is_resolved & (nodes > max_nodes)
    is_gathered = ~is_resolved & ~needs_pruning
    return fold_true(add_chunk, sums, is_gathered, tuning.chunk_size), needs_pruning


def _sum_circle(coefficients: Array, nodes: Array, *, order: int, block_size: int) -> Sums:
    """Sum over the whole circle, on a grid of at least max(`nodes`) nodes."""
    block_count = jnp.ceil(nodes.max() / block_size).astype(jnp.int32)
    sizes = block_count * block_size, block_count, block_size
    top, sums = _sum_blocks(coefficients, order, *sizes, may_overflow=jnp.array(True))
    return Sums(top, sums[0], sums[1:].T)


def _sum_best_grid(
    coefficients: Array,
    order: int,
    sharp: Sharpness,
    nodes: Array,
    max_nodes: float,
    tuning: _Tuning,
) -> tuple[Sums, Array]:
    """Sum every row on the one grid of least estimated cost. Return the rows that it resolves."""
    harmonics, row_count = len(coefficients) // 2, len(nodes)
    zeros = jnp.zeros_like(nodes)
    no_chords = jnp.zeros_like(zeros, shape=(2 * order, row_count))
    peaks = _Peaks(coefficients, zeros, no_chords, zeros + 1)
    sample = np.s_[:: -(-row_count // _MAX_SAMPLE_SIZE)]
    choose_grid = functools.partial(_choose_grid, nodes[sample], row_count, max_nodes, tuning)
    if max(harmonics, order) * cell_count(harmonics) > LARGEST_TABLE:
        half_width, circle_size, block_count = choose_grid(zeros[sample], harmonics, ())
    else:
        sampled = _find_peaks(coefficients[:, sample], order, sharp.curvature[sample])
        grid = choose_grid(sampled.half_width, harmonics, _ARC_HALF_WIDTHS)
        half_width, circle_size, block_count = grid
        peaks = skippable(
            half_width < 1, lambda _: _find_peaks(coefficients, order, sharp.curvature), peaks
        )

    sizes = circle_size.astype(jnp.int32), block_count.astype(jnp.int32), tuning.block_size
    is_resolved = (nodes == 0) | ((peaks.half_width <= half_width) & (nodes <= circle_size))
    # f - f(0) is at most twice the total concentration.
    is_large = 2 * sharp.total > 0.85 * math.log(jnp.finfo(nodes.dtype).max)
    may_overflow = jnp.any(is_large & is_resolved)
    top, sums = _sum_blocks(peaks.coefficients, order, *sizes, may_overflow=may_overflow)
    mass, moments = sums[0], sums[1:]
    moments += mass * peaks.chords + _multiply_interleaved(peaks.chords, moments)
    return Sums(top + peaks.height, mass, lax.optimization_barrier(moments).T), is_resolved


def _choose_grid(
    nodes: Array,
    row_count: int,
    max_nodes: float,
    tuning: _Tuning,
    row_half_widths: Array,
    harmonics: int,
    arc_steps: tuple[int, ...],
) -> Array:
    """Return the half-width, circle size and block count of the cheapest grid for sampled rows."""
    coarse_size = cell_count(harmonics)
    # The margin keeps the rounding of a row's half-width from excluding it.
    half_widths = [1, *((steps + 0.01) / (coarse_size // 2) for steps in arc_steps)]
    counts = np.unique(np.r_[0, np.ceil(np.geomspace(1, max_nodes / tuning.block_size, 24))])
    widths, counts = (axis.reshape(-1, 1) for axis in np.meshgrid(half_widths, counts))
    sizes = np.floor(counts * tuning.block_size / widths)
    # Finding the peaks costs about as much as summing the coarse grid.
    costs = counts * (tuning.block_size + tuning.iteration_cost / row_count)
    costs += (widths < 1) * coarse_size
    options = np.hstack([widths, sizes, counts, costs]).astype(nodes.dtype)
    is_resolved = (row_half_widths <= options[:, :1]) & (nodes <= options[:, 1:2])
    # A gathered row shares its grid with others, and has to be copied both ways.
    fallback_costs = jnp.minimum(2 * (nodes + tuning.block_size), max_nodes)
    total_costs = options[:, 3] + jnp.where(is_resolved, 0, fallback_costs).mean(axis=1)
    return jnp.asarray(options[:, :3])[total_costs.argmin()]


def _find_peaks(coefficients: Array, order: int, curvature: Array) -> _Peaks:
    harmonics, dtype = len(coefficients) // 2, coefficients.dtype
    size = cell_count(harmonics)
    f = matmul(chord_table(harmonics, size, dtype).reshape(size, -1), coefficients)
    height = f.max(axis=0)
    indices = np.arange(size, dtype=dtype)[:, None]
    peak = jnp.where(f == height, indices, 0).max(axis=0)
    # Between two nodes, f exceeds the higher one by no more than this.
    overshoot = curvature * (2 * math.pi * harmonics / size) ** 2 / 8
    cutoff = height - overshoot - (depth(dtype) + 1)
    offsets = jnp.abs(indices - peak)
    extent = jnp.where(f >= cutoff, jnp.minimum(offsets, size - offsets), 0).max(axis=0)

    steps = np.arange(1, max(harmonics, order) + 1, dtype=dtype)[:, None] * peak
    versine, sine = chord_of_turns((steps - size * jnp.rint(steps / size)) / size)
    chords = jnp.stack(lax.optimization_barrier((versine, sine)), axis=1).reshape(-1, len(peak))
    conjugates = chords[: 2 * harmonics] * np.tile(np.array([[1], [-1]], dtype), (harmonics, 1))
    shifted = coefficients + _multiply_interleaved(conjugates, coefficients)
    return _Peaks(shifted, height, chords[: 2 * order], jnp.minimum((extent + 1) / (size // 2), 1))


def _sum_blocks(
    coefficients: Array,
    order: int,
    circle_size: Array,
    block_count: Array,
    block_size: int,
    *,
    may_overflow: Array,
) -> tuple[Array, Array]:
    """Sum the `block_count * block_size` nodes nearest to 0, of a grid of `circle_size` nodes.

    Returns a shift, which is the maximum of f - f(0) if its exponential `may_overflow`; and the
    sums of exp(f - f(0) - shift), (1 + 2 order, rows): the mass, and then the interleaved chords.
    """
    harmonics, dtype = len(coefficients) // 2, coefficients.dtype
    size = circle_size.astype(dtype)

    def add_block(block: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        first = block * block_size - block_count * (block_size // 2)
        indices = first + np.arange(block_size, dtype=np.int32)
        steps = multiply_modulo(indices, max(harmonics, order), circle_size)
        steps = jnp.where(2 * steps > circle_size, steps - circle_size, steps).astype(dtype)
        table = stack_pairs(*chord_of_turns(steps / size)).reshape(block_size, -1)
        f = matmul(table[:, : 2 * harmonics], coefficients)
        top = skippable(may_overflow, lambda top: jnp.maximum(top, f.max(axis=0)), state[0])
        statistics = jnp.pad(table[:, : 2 * order], ((0, 0), (1, 0)), constant_values=1)
        sums = matmul(statistics.T, jnp.exp(f - top))
        return top, state[1] * lax.optimization_barrier(jnp.exp(state[0] - top)) + sums

    zeros = jnp.zeros_like(coefficients[0])  # f - f(0) at the node 0, which every grid has
    empty = zeros, jnp.zeros_like(zeros, shape=(1 + 2 * order, len(zeros)))
    top, sums = lax.fori_loop(jnp.int32(0), block_count, add_block, empty)
    return top, sums * (1 / size)


def _multiply_interleaved(first: Array, second: Array) -> Array:
    """Multiply complex numbers whose real and imaginary parts alternate along axis 0."""
    first, second = (array.reshape(-1, 2, array.shape[1]) for array in (first, second))
    second_times_i = np.array([[-1], [1]], second.dtype) * jnp.flip(second, 1)
    return lax.collapse(first[:, :1] * second + first[:, 1:] * second_times_i, 0, 2)
