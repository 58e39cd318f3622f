"""The integral without moments, on the one even grid that the diffuse rows of a tile share."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import matmul
from tsa_jax.core.platforms import accelerated
from tsa_jax.core.trigonometry import chord_of_turns

from .resolution import (
    LARGEST_TABLE,
    Sharpness,
    chord_table,
    curvature_limit,
    depth,
    node_count,
    rise_by_fft,
)
from .sums import Sums

# One wide product is far cheaper than several narrow ones, so each small grid has its own code.
GRIDS = 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512, 576, 640
_BLOCK = 256  # larger grids are shifted copies of this one
_NODES_PER_TEST = 2**22  # that an accelerator sums in the time that it takes to test a condition


class Menu(NamedTuple):
    """The grids on offer. Size 0 leaves every row to the cells."""

    sizes: np.ndarray
    small: list[int]  # the sizes, after 0, that have code of their own
    block: int  # the others are shifted copies of a grid of this size
    limits: np.ndarray  # the curvature that each can take
    costs: np.ndarray  # in nodes: of each grid, and of a chunk of cells beside it


def sum_shared_grid(
    eta: Array, sharp: Sharpness, from_zero: bool, chunk: int
) -> tuple[Sums, Array]:
    """Return the sums on the cheapest grid, and a mask of the rows too concentrated for it.

    `chunk` is the number of such rows that the caller will prune at a time.
    """
    rows, harmonics, _ = eta.shape
    *_, limits, costs = options = menu(rows, chunk, harmonics, from_zero, eta.dtype)
    curvature = jnp.where(sharp.computable, sharp.curvature, -1)
    # A sample tells well enough how many rows each size would leave over.
    sample = curvature[:: -(-rows // 128)]
    fractions = (sample > limits[:, None]).mean(axis=1, dtype=eta.dtype)
    chunk_counts = jnp.maximum(jnp.ceil(fractions * (rows / chunk)), curvature.max() > limits)
    choice = jnp.argmin(costs[0] + costs[1] * chunk_counts)
    needs_pruning = curvature > jnp.asarray(limits)[choice]
    is_active = (curvature >= 0) & ~needs_pruning
    return sum_every_node(eta, from_zero, sharp, is_active, options, choice), needs_pruning


def menu(rows: int, chunk: int, harmonics: int, from_zero: bool, dtype: np.dtype) -> Menu:
    own: tuple[int, ...]
    if accelerated():
        widest = min(LARGEST_TABLE // harmonics, 4096)
        block = 32 * max(min(_NODES_PER_TEST // rows, widest) // 32, 4)
        # The cells test several conditions, and look at every row.
        by_cells = 8 * _NODES_PER_TEST / rows + 256 + 24 * harmonics
        own, overhead, cells_cost = (), _NODES_PER_TEST / block, by_cells * rows
    else:
        by_cells = 1400 + 12 * harmonics
        own = () if rows <= 64 else GRIDS  # Smaller tiles do not repay the time to compile them.
        block, overhead, cells_cost = _BLOCK, 0, by_cells * (chunk + 64)
    # Cells pay only if f swings widely enough for most to be dead, which takes this curvature.
    swing = np.array(depth(dtype) * math.sqrt(harmonics / 2))
    broad = float(node_count(harmonics, 0, swing, nats=depth(dtype)))
    most = max(by_cells * rows / (rows + overhead), broad, block) / block
    # Close steps matter: a broad row that just misses a grid has every cell live.
    copies = np.unique(np.ceil(np.geomspace(1, most, 48)).astype(int))
    small = [size for size in own if size > 4 * harmonics]
    sizes = np.array([0, *small, *(n for n in block * copies if n > max(small, default=0))])
    limits = curvature_limit(harmonics, sizes, dtype, absolute=from_zero)
    costs = [(rows + overhead) * sizes, np.where(sizes < broad, 1.5, 1) * cells_cost]
    return Menu(sizes, small, block, limits.astype(dtype), np.array(costs, dtype))


def sum_every_node(
    eta: Array,
    from_zero: bool,
    sharp: Sharpness,
    wanted: Array,
    menu: Menu,
    choice: Array,
) -> Sums:
    """The trapezoid rule on menu.sizes[choice] nodes."""
    (rows, harmonics, _), (sizes, small, block, *_) = eta.shape, menu
    flat = eta.reshape(rows, -1)
    origin = np.tile(np.array([not from_zero, 0], eta.dtype), harmonics)

    nodes = jnp.asarray(sizes, eta.dtype)[choice]
    if accelerated():
        start = jnp.full_like(sharp.total, jnp.finfo(eta.dtype).min)
    else:
        # With the shift known, a CPU fuses product, exponential and sum, and stores none of them.
        start = _rough_top(flat, origin, jnp.where(wanted, sharp.total, 0), nodes, int(sizes[-1]))

    def sum_over(table: Array | np.ndarray, top: Array) -> tuple[Array, Array]:
        """Return the running maximum, and the mass relative to it."""
        f = matmul(flat, (table + origin).T)
        top = jnp.maximum(top, f.max(axis=1)) if accelerated() else top
        return top, jnp.exp(f - top[:, None]).sum(axis=1, keepdims=True)

    def sum_copies(top: Array) -> tuple[Array, Array]:
        grid = chord_table(harmonics, block, eta.dtype)
        points = grid + np.array([1, 0], eta.dtype)
        tangents = points[..., ::-1] * np.array([-1, 1], eta.dtype)
        grid, points, tangents = (table.reshape(block, -1) for table in (grid, points, tangents))
        steps = np.arange(1, harmonics + 1, dtype=eta.dtype).repeat(2)

        def add_copy(copy: Array, before: tuple[Array, Array]) -> tuple[Array, Array]:
            versine, sine = lax.optimization_barrier(chord_of_turns(steps * (copy / nodes)))
            top, sums = sum_over(grid + points * versine + tangents * sine, before[0])
            scale = jnp.exp(before[0] - top)[:, None] if accelerated() else 1
            return top, before[1] * scale + sums

        zeros = jnp.zeros_like(flat, shape=(rows, 1))
        return lax.fori_loop(jnp.int32(0), nodes.astype(jnp.int32) // block, add_copy, (top, zeros))

    tables = (chord_table(harmonics, size, eta.dtype).reshape(size, -1) for size in small)
    branches: list[Callable] = [
        sum_copies,
        *(functools.partial(sum_over, table) for table in tables),
    ]
    top, sums = lax.switch(jnp.where(choice <= len(small), choice, 0), branches, start)
    return Sums(top, sums[:, 0] / nodes, sums[:, :0])


def _rough_top(flat: Array, origin: np.ndarray, total: Array, nodes: Array, most: int) -> Array:
    """A level near enough to the top of f to keep exp in range, for rows that `nodes` resolve."""
    harmonics, room = flat.shape[1] // 2, 0.85 * math.log(jnp.finfo(flat.dtype).max)
    # The top is at most the total concentration, and at least that over sqrt(2K).
    known = 1.8 * room / (1 - (2 * harmonics) ** -0.5) if origin.any() else room / 2
    # Failing that, a grid this many times coarser falls short of the top by less than `room`.
    coarser = math.sqrt(4 * (depth(flat.dtype) - 6.5) * room) / math.pi
    grids = sorted({32, *(16 * math.ceil(most / coarser / 16 / part) for part in (1, 2))})

    def highest_on(count: int) -> Array:
        if harmonics * count > LARGEST_TABLE:
            eta = flat.reshape(len(flat), -1, 2)
            return rise_by_fft(eta, max(count, 4 * harmonics)).max(axis=1) + matmul(flat, origin)
        table = chord_table(harmonics, count, flat.dtype).reshape(count, -1)
        return matmul(flat, (table + origin).T).max(axis=1)

    which = 1 + (nodes > (coarser * np.array(grids[:-1])).astype(flat.dtype)).sum()
    probes = [functools.partial(highest_on, n) for n in grids]
    ways: list[Callable[[], Array]] = [lambda: jnp.maximum(total - room, 0), *probes]
    return lax.switch(jnp.where(total.max() > known, which, 0), ways)
