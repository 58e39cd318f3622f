"""Find the few boxes of a 2- or 3-torus where f(s) = sum_m eta_m . (cos, sin)(k_m . s) is high.

Each box holds 64 nodes, and each node is the centre of a box one level down. The square root of
max f - f changes no faster than the curvature allows, so a low node rules out its whole box.
Boxes of all rows wait in one queue per level and are opened a chunk at a time, which keeps memory
fixed and lets each row pay for its own sharpness. Positions are in turns, on exact binary grids.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import matmul
from tsa_jax.core.bit_loops import WORD, bit_from_top, count_up_to, pack_bits
from tsa_jax.core.integers import box
from tsa_jax.core.platforms import FULL, by_platform, skippable
from tsa_jax.core.tiling import tile_size
from tsa_jax.core.trigonometry import chord_of_turns

from .terms import phases, turn_by_chord

NODES = 64
MAX_BOXES = 2**22  # opened for one row, after which it is given up


class BoxTree(NamedTuple):
    """The static shape of the search for one table of harmonics, (M, R)."""

    harmonics: np.ndarray
    levels: int

    @property
    def reach(self) -> np.ndarray:
        """The highest harmonic on each axis."""
        return np.abs(self.harmonics).max(axis=0)

    @property
    def split(self) -> int:
        return round(NODES ** (1 / self.harmonics.shape[1]))

    @property
    def halvings(self) -> int:
        """Of the spacing, from one level to the next."""
        return self.split.bit_length() - 1

    @property
    def first_nodes(self) -> np.ndarray:
        """Nodes along each axis before any halving: at least three to a period."""
        return np.maximum(2 ** np.ceil(np.log2(3 * self.reach)).astype(int), self.split)

    @property
    def most_roots(self) -> int:
        """Boxes of level 0, after the longest head start."""
        return int((self.first_nodes // 2).prod())

    @property
    def offsets(self) -> np.ndarray:
        """Of the nodes from the centre of their box, after each halving: (halvings, NODES, R)."""
        steps = box([np.arange(self.split) - (self.split - 1) / 2] * len(self.reach))
        return steps / self.first_nodes / 2 ** np.arange(self.levels * self.halvings)[:, None, None]

    def chord_tables(self, harmonics: np.ndarray, dtype: np.dtype) -> Array:
        """cos - 1 of each harmonic at the offsets, then sin: (halvings, NODES, 2 harmonics)."""
        angle = 2 * np.pi * self.offsets @ harmonics.T
        return jnp.asarray(np.concatenate([-2 * np.sin(angle / 2) ** 2, np.sin(angle)], -1), dtype)


class Plan(NamedTuple):
    """How far to search for each row."""

    tree: BoxTree
    last_level: Array
    computable: Array
    depth: float
    head_start: Array | int = 0


class Boxes(NamedTuple):
    """A chunk of opened boxes, all of one level."""

    halved: Array  # how often their spacing has been
    row: Array  # one past the last row for those to ignore, which scatters then drop
    centre: Array  # (boxes, R)
    values: Array  # (boxes, NODES): f - f(0) at the nodes


class _Queues(NamedTuple):
    """For each level, half boxes of the level above, whose set bits mark the nodes to open."""

    waiting: Array  # (levels,) nodes
    first: Array  # (levels, slots): how many wait before this slot's
    word: Array
    owner: Array  # twice the row, plus the half
    centre: Array


def turned(eta: Array, harmonics: np.ndarray, row: Array, turns: Array) -> tuple[Array, ...]:
    """The terms of f - f(0) at `turns`, and the two coefficients of f seen from there."""
    a, b = (part.at[row].get(mode="clip") for part in eta)
    return turn_by_chord(a, b, *chord_of_turns(phases(turns, harmonics)))


def curvature(eta: Array, harmonics: np.ndarray) -> tuple[Array, Array]:
    """The sum of kappa_m, and of kappa_m k_m k_m^T, which bounds the Hessian of f."""
    kappa, size = jnp.sqrt(eta[0] ** 2 + eta[1] ** 2), harmonics.shape[1]
    outer = (harmonics[:, :, None] * harmonics[:, None, :]).reshape(len(harmonics), -1)
    return kappa.sum(axis=1), matmul(kappa, outer.astype(kappa.dtype)).reshape(-1, size, size)


def fold_live_boxes[Tree](
    visit: Callable[[Tree, Boxes], Tree], state: Tree, eta: Array, plan: Plan, wanted: Array
) -> tuple[Tree, Array]:
    """Visit each box, of its row's `last_level`, that may come within `depth` of the row's peak.

    `eta` is (2, rows, M). Level 0 has its spacing halved `head_start` times.
    Also returns which rows have a result: those that are computable and kept within MAX_BOXES.
    """
    (tree, last_level, computable, depth, head_start), rows, dtype = plan, eta.shape[1], eta.dtype
    room = tile_size() // (4 * NODES + 8 * eta.shape[2])
    chunk = by_platform(cpu=max(rows // 2, 64), accelerator=min(max(32 * rows, FULL // 4), room))
    slots, items = 3 * chunk, np.arange(chunk, dtype=np.int32)
    total, bend = curvature(eta, tree.harmonics)
    spacing = 2 * math.pi / tree.first_nodes
    # The root of the most that f can fall, from a peak to the nearest of the first nodes.
    slack = jnp.sqrt((jnp.abs(bend) * (np.outer(spacing, spacing) / 8).astype(dtype)).sum((1, 2)))
    shrink = jnp.asarray(0.5 ** np.arange(len(tree.offsets)), dtype)
    rounding = 4 * float(jnp.finfo(dtype).eps) * total
    tables, offsets = tree.chord_tables(tree.harmonics, dtype), jnp.asarray(tree.offsets, dtype)
    sides = [n << head_start for n in (tree.first_nodes // tree.split).tolist()]
    roots = math.prod(sides)
    (queued_rows,) = jnp.nonzero(wanted, size=rows)

    def pop(queues: _Queues, level: Array) -> tuple[_Queues, Array, Array]:
        item = queues.waiting[level] - chunk + items
        slot = jnp.maximum(count_up_to(queues.first[level], item) - 1, 0)
        first, word, owner, centre = (field[level, slot] for field in queues[1:])
        node = owner % 2 * WORD + bit_from_top(word, item - first + 1)
        # Level 0 needs no slots: it is every root box of every wanted row.
        row = jnp.where(level == 0, queued_rows[item // roots], owner // 2)
        root = [(item // math.prod(sides[:r]) % n).astype(dtype) / n for r, n in enumerate(sides)]
        inside = centre + offsets[(level - 1) * tree.halvings + head_start, node]
        centre = jnp.where(level == 0, jnp.stack(root, axis=1) - 0.5, inside)
        left = queues.waiting.at[level].set(jnp.maximum(item[0], 0))
        row = jnp.where(item < 0, rows, row).astype(item.dtype)
        return queues._replace(waiting=left), row, centre

    def push(queues: _Queues, level: Array, row: Array, centre: Array, live: Array) -> _Queues:
        words = pack_bits(live.reshape(-1, WORD), axis=1)
        sizes, waiting = lax.population_count(words).astype(jnp.int32), queues.waiting[level]
        kept = queues.first[level] < waiting
        ends, places = jnp.cumsum(jnp.stack([sizes, jnp.sign(sizes)]), axis=1, dtype=jnp.int32)
        slot = jnp.where(sizes > 0, kept.sum(dtype=jnp.int32) + places - 1, slots)
        first = queues.first.at[level].set(jnp.where(kept, queues.first[level], 2**31 - 1))
        owner = (2 * row[:, None] + np.arange(2, dtype=np.int32)).ravel()
        entries = waiting + ends - sizes, words, owner, centre.repeat(2, axis=0)
        fields = zip((first, *queues[2:]), entries, strict=True)
        filled = (field.at[level, slot].set(entry) for field, entry in fields)
        return _Queues(queues.waiting.at[level].add(ends[-1]), *filled)

    def open_chunk(carry: tuple[Tree, _Queues, Array, Array]) -> tuple:
        state, queues, best, opened = carry
        # The deepest full queue goes first, so none overflows; failing that, the shallowest.
        order = np.arange(tree.levels + 1, dtype=np.int32)
        priority = jnp.where(
            queues.waiting >= chunk, order, -order - (queues.waiting == 0) * len(order)
        )
        level = priority.argmax().astype(jnp.int32)
        queues, row, centre = pop(queues, level)
        halved = level * tree.halvings + head_start
        change, a, b = turned(eta, tree.harmonics, row, centre)
        values = matmul(jnp.concatenate([a, b], axis=1), tables[halved].T)
        values += change.sum(axis=1, keepdims=True)
        best, opened = best.at[row].max(values.max(axis=1)), opened.at[row].add(1)
        floor = best - (math.sqrt(depth) + slack * shrink[halved]) ** 2 - rounding
        floor = jnp.where((level < last_level) & (opened <= MAX_BOXES), floor, jnp.inf)
        live = values >= floor.at[row].get(mode="fill", fill_value=np.inf)[:, None]
        last = (level == last_level).at[row].get(mode="fill", fill_value=False)
        boxes = Boxes(halved, jnp.where(last, row, rows), centre, values)
        state = skippable(last.any(), lambda state: visit(state, boxes), state)
        return state, push(queues, level + 1, row, centre, live), best, opened

    def zeros(kind: np.dtype, *shape: int) -> Array:
        return jnp.zeros_like(total, kind, (tree.levels + 1, *shape))

    whole = np.dtype(np.int32)
    queues = _Queues(
        zeros(whole).at[0].set(wanted.sum(dtype=whole) * roots),
        zeros(whole, slots),
        zeros(np.dtype(np.uint32), slots),
        zeros(whole, slots),
        zeros(dtype, slots, len(spacing)),
    )
    start = state, queues, jnp.full_like(total, -np.inf), jnp.zeros_like(total, whole)
    state, _, _, opened = lax.while_loop(lambda carry: carry[1].waiting.any(), open_chunk, start)
    return state, computable & (opened <= MAX_BOXES)
