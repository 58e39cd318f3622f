"""The integral of exp f over the circle, and its first few moments.

Moments are measured from s = 0, as E[exp(iks) - 1], and f can be too, as f(s) - f(0). A caller who
first turns the peak to 0 then gets results in which nothing large has cancelled.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import Arrays, matmul, to_complex, to_pairs
from tsa_jax.core.bit_loops import fold_true
from tsa_jax.core.platforms import accelerated, by_platform, skippable
from tsa_jax.core.row_kernels import Kernel
from tsa_jax.core.tiling import map_tiles

from . import circle_pruning as pruning
from .circle_grids import sum_shared_grid
from .circle_moments import sum_shared_grids
from .resolution import Sharpness, check_order, compute_allowance, depth, node_count, sharpness
from .spectra import differentiate, two_sided
from .sums import RunningSums, Sums

_WINDOW = 16  # nodes that a cell sums at a time on a CPU
_CHUNK = 512  # sharp rows that a CPU gathers at a time


class Integrals(NamedTuple):
    log_mean: Array  # log of the mean over s of exp f, or of exp(f - f(0))
    chords: Array  # (..., order, 2): E[cos ks - 1] and E[sin ks]


def integrate(eta: Array, order: int, *, from_zero: bool, tolerance: float = 1) -> Integrals:
    """Integrate exp f, or exp(f - f(0)), for eta of shape (..., K, 2), with `order` moments.

    `tolerance` is the aliasing error, in eps, that moments measured `from_zero` may have.
    """
    check_order(eta)
    static = {"order": order, "from_zero": from_zero, "tolerance": tolerance}
    return Integrals(*_integrate(eta, batch_ndim=eta.ndim - 2, **static))


@Kernel
def _integrate(eta: Array, *, order: int, from_zero: bool, tolerance: float) -> Integrals:
    highest = max(eta.shape[1], order)
    size = 96 + 2 * highest if order else 4 + highest
    if accelerated():  # it stores the result of a product, where a CPU does not
        size += 128 + 3 * pruning.cell_count(highest)
    by_rows = functools.partial(
        _integrate_rows, order=order, from_zero=from_zero, tolerance=tolerance
    )
    return map_tiles(by_rows, eta, row_size=size)


@_integrate.defjvp
def _integrate_jvp(
    primals: Arrays, tangents: Arrays, *, order: int, from_zero: bool, tolerance: float
) -> tuple[Integrals, Integrals]:
    (eta,), (change,) = primals, tangents
    log_mean, further = integrate(
        eta, order + eta.shape[-2], from_zero=from_zero, tolerance=tolerance
    )
    kept = further[..., :order, :]
    mean_change, products = differentiate_chords(further, change)
    covariance = products - kept * mean_change[..., None, None]
    if not from_zero:
        mean_change += _at_zero(change)
    return Integrals(log_mean, kept), Integrals(mean_change, covariance)


def differentiate_chords(integrals: Array, change: Array) -> tuple[Array, Array]:
    """Derivatives along `change` of the integral of exp f, and of all but the last K `integrals`.

    `integrals`, (..., order + K, 2), are those of exp f times each chord, over any one arc.
    """
    harmonics = change.shape[-2]
    order = integrals.shape[-2] - harmonics
    mass_change = jnp.sum(integrals[..., :harmonics, :] * change, axis=(-2, -1))
    if order == 0:
        return mass_change, jnp.zeros_like(integrals[..., :0, :])
    # (e_j - 1)(e_k - 1) = (e_(j+k) - 1) - (e_j - 1) - (e_k - 1), with e_k = exp(iks).
    values = to_complex(integrals)
    shifted = differentiate(two_sided(values.conj(), centre=0), change)[..., order + 1 :].conj()
    own = values[..., :order] * change[..., 0].sum(axis=-1, keepdims=True)
    return mass_change, to_pairs(shifted - own - mass_change[..., None])


def _at_zero(eta: Array) -> Array:
    rows, harmonics, _ = eta.shape
    return matmul(eta.reshape(rows, 2 * harmonics), np.tile(np.array([1, 0], eta.dtype), harmonics))


def _integrate_rows(eta: Array, order: int, from_zero: bool, tolerance: float) -> Integrals:
    """Most rows share a grid. Those too concentrated for it are gathered, and summed by cells."""
    rows = len(eta)
    sharp = sharpness(eta)
    chunk = by_platform(cpu=min(max(_CHUNK, rows // 8), rows), accelerator=rows)

    def add_origin(sums: Sums, eta: Array) -> Sums:
        return sums if from_zero else sums._replace(top=sums.top + _at_zero(eta))

    if order:
        allowance = math.log(tolerance) if from_zero else compute_allowance(sharp.curvature)
        shared, needs_pruning = sum_shared_grids(eta, order, sharp, allowance)
        shared = add_origin(shared, eta)
    else:
        shared, needs_pruning = sum_shared_grid(eta, sharp, from_zero, chunk)

    def add_chunk(sums: Sums, row: Array) -> Sums:
        gathered = eta.at[row].get(mode="clip")
        chunk_sums = _sum_live_cells(gathered, order, sharpness(gathered), row < rows)
        return sums.with_rows(row, add_origin(chunk_sums, gathered))

    add_pruned_rows = functools.partial(fold_true, add_chunk, mask=needs_pruning, chunk=chunk)
    top, mass, moments = skippable(needs_pruning.any(), add_pruned_rows, shared)
    mass = jnp.where(sharp.computable, mass, jnp.nan)
    return Integrals(top + jnp.log(mass), (moments / mass[:, None]).reshape(rows, order, 2))


def _sum_live_cells(eta: Array, order: int, sharp: Sharpness, wanted: Array) -> Sums:
    """The trapezoid rule on each row's own grid, leaving out the nodes that cannot matter."""
    harmonics = eta.shape[1]
    count = pruning.cell_count(max(harmonics, order))
    per_cell = jnp.ceil(node_count(harmonics, order, sharp.curvature) / count)
    nats = depth(eta.dtype) + 1

    def add_cells(sums: RunningSums, live: pruning.Cells) -> RunningSums:
        nodes = per_cell.at[live.row].get(mode="fill", fill_value=1)
        top, powers = _sum_in_cells(live.series, nodes, nats, order, count)
        top += live.height
        sums = sums.raised_to(sums.top.at[live.row].max(top))
        scale = jnp.exp(top - sums.top[live.row]) / (nodes * count)
        moments = pruning.chord_sums(powers * scale, live.number, order, count)
        return sums.added(live.row, powers[0] * scale, moments.reshape(len(top), 2 * order))

    empty = RunningSums.empty(sharp.total, order)
    return pruning.fold_live_cells(
        add_cells, empty, eta, sharp, wanted, count, depth=nats
    ).finished()


def _sum_in_cells(
    series: Array, nodes: Array, nats: float, order: int, count: int
) -> tuple[Array, Array]:
    """The top of f, and `power_sums` of exp(f - top), on cells of `nodes` evenly spaced nodes."""
    spacing, width = 2 / nodes, by_platform(cpu=_WINDOW, accelerator=8 * _WINDOW)
    low, high = pruning.live_window(series, nats, enough=2 * _WINDOW * spacing)
    # Node j lies at t = (j - middle) * spacing, which keeps those near the centre exact.
    middle = (nodes - 1) / 2
    first = jnp.maximum(jnp.floor(low / spacing + middle), 0)
    last = jnp.minimum(jnp.ceil(high / spacing + middle), nodes - 1)
    offsets = np.arange(width, dtype=series.dtype)[:, None]
    terms = len(pruning.taylor_table(order, count, series.dtype))

    def add_window(window: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        node = first + window * width + offsets
        t = (node - middle) * spacing
        f = jnp.where(node <= last, pruning.rise(series, t), -jnp.inf)
        top = jnp.maximum(sums[0], f.max(axis=0))
        powers = pruning.power_sums(jnp.exp(f - top), t, terms)
        return top, sums[1] * jnp.exp(sums[0] - top) + powers

    windows = ((last - first).max() // width + 1).astype(jnp.int32)
    zeros = jnp.zeros_like(nodes)
    start = zeros + jnp.finfo(series.dtype).min, jnp.stack([zeros] * (1 + terms))
    return lax.fori_loop(jnp.int32(0), windows, add_window, start)
