"""Exact nearest orbits: lower bounds rule out most pairs, and the rest are solved.

The first bound lets every plane turn freely, and costs one matrix product. The second, for the
pairs that are left, lets every frequency turn freely.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import matmul, safe_sqrt
from tsa_jax.core.blocks import check_range, even_blocks, largest_magnitude
from tsa_jax.core.scaling import inverse_scale, magnitude, normalised, times
from tsa_jax.models import Params, frequency_groups, model_of, planes

_DATABASE_ROWS = 2**16  # held on the device at a time
_BOUNDS = 2**22  # computed at a time
_REFINED, _SOLVED = 2**13, 2**10  # pairs given the second bound, and solved, at a time


def distance(params: Params, u: Array, v: Array) -> Array:
    """The least |v - R u|. Taken from the residual, it is accurate however small."""
    turning = (normalised(w[..., : params.basis.shape[1] // 2]) for w in (u, v))
    miss = v - planes.turned(model_of(params).best_rotation(params, *turning), u)
    scale = inverse_scale(magnitude(miss))
    return safe_sqrt(planes.power(times(miss, scale)).sum(axis=-1)) / scale[..., 0]


class _Rows(NamedTuple):
    """Each row in a unit of its own, so that none can push another out of range."""

    u: Array  # real parts, then imaginary ones, in the units of the data
    free: Array  # u over `unit`, but with just the length of each moving plane
    unit: Array


def nearest(
    params: Params, queries: np.ndarray, database: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """For checked arguments, the distances and indices of each query's k nearest rows."""
    largest = max(largest_magnitude("queries", queries), largest_magnitude("database", database))
    check_range(largest or 1, dtype := params.basis.dtype)
    best = np.full((len(queries), k), np.inf, dtype)
    indices = np.zeros((len(queries), k), np.int64)
    chunk = min(len(database), _DATABASE_ROWS)
    height = int(np.clip(_BOUNDS // chunk, 1, min(max(len(queries), 1), 1024)))
    for offset in range(0, len(database), chunk):
        stored = _coordinates(params, database[offset : offset + chunk].astype(dtype))
        for rows in even_blocks(len(queries), height):
            asked = _coordinates(params, queries[rows].astype(dtype))
            best[rows], indices[rows] = _improve(
                params, asked, stored, offset, best[rows], indices[rows]
            )
    return best, indices


def _improve(
    params: Params,
    asked: _Rows,
    stored: _Rows,
    offset: int,
    best: np.ndarray,
    indices: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Merge one chunk of the database into the best k so far of a block of queries."""
    bounds = np.asarray(_lower_bounds(asked, stored))
    (height, width), k = bounds.shape, best.shape[1]
    # The most promising row of each of a few groups gives a first distance to beat.
    size = max(width // (2 * k + 30), 1)
    groups = bounds[:, : width - width % size].reshape(height, -1, size)
    starts = size * np.arange(groups.shape[1]) + width * np.arange(height)[:, None]
    first = starts + groups.argmin(axis=2)

    def on_pairs(function: Callable[..., Array], flat: np.ndarray, batch: int) -> np.ndarray:
        pairs = np.stack(np.divmod(flat[even_blocks(len(flat), batch)], width), 1, dtype=np.int32)
        return np.ravel([function(params, asked, stored, p) for p in pairs])[: len(flat)]

    def merge(
        flat: np.ndarray, best: np.ndarray, indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        query, row = np.divmod(flat, width)
        found = on_pairs(_solve, flat, _SOLVED)
        good = found <= best[query, -1]
        query = np.concatenate([np.arange(height).repeat(k), query[good]])
        found, row = np.append(best, found[good]), np.append(indices, row[good] + offset)
        order = np.lexsort((row, found, query))
        kept = order[np.searchsorted(query[order], np.arange(height))[:, None] + np.arange(k)]
        return found[kept], row[kept]

    def to_beat() -> np.ndarray:
        with np.errstate(over="ignore"):
            return (best[:, -1] / np.asarray(asked.unit)) ** 2

    best, indices = merge(first.ravel(), best, indices)
    alive = bounds <= to_beat()[:, None]
    alive.ravel()[first] = False
    rest = np.flatnonzero(alive)
    refined = on_pairs(_refined_bounds, rest, _REFINED)
    # Solving the likelier pairs first lowers the distance that the others have to beat.
    for share in 0.6, 0.8, 1:
        now = ~(refined > share * to_beat()[rest // width])  # NaN is a bound that overflowed
        if now.any():
            best, indices = merge(rest[now], best, indices)
            rest, refined = rest[~now], refined[~now]
    return best, indices


@jax.jit
def _coordinates(params: Params, x: Array) -> _Rows:
    u, moving = planes.coordinates(params, x), frequency_groups(params)[1] != 0
    w = times(u, scale := inverse_scale(magnitude(u)))
    free = jnp.concatenate([jnp.abs(w[:, moving]), w[:, ~moving].real, w[:, ~moving].imag], axis=1)
    return _Rows(jnp.concatenate([u.real, u.imag], axis=1), free, 1 / scale[:, 0])


@jax.jit
def _lower_bounds(asked: _Rows, stored: _Rows) -> Array:
    """Of squared distances, in each query's unit."""
    own, theirs = (_allowance(a) * jnp.sum(a * a, axis=1) for a in (asked.free, stored.free))
    ratio = stored.unit * (1 / asked.unit)[:, None]
    return own[:, None] + ratio * (ratio * theirs + matmul(-2 * asked.free, stored.free.T))


@jax.jit
def _refined_bounds(params: Params, asked: _Rows, stored: _Rows, pairs: Array) -> Array:
    members, signs = frequency_groups(params)
    groups, signs = np.zeros((len(signs), len(members)), asked.u.dtype), signs.astype(asked.u.dtype)
    for group, together in enumerate(members.values()):
        groups[together, group] = 1
    scale = 1 / asked.unit[pairs[0], None]
    a, b = jnp.split(asked.u[pairs[0]] * scale, 2, axis=1)
    c, d = jnp.split(stored.u[pairs[1]] * scale, 2, axis=1)
    real, imaginary = a * c + b * d, a * d - b * c
    turning = jnp.sqrt(matmul(real, groups) ** 2 + matmul(imaginary, groups * signs[:, None]) ** 2)
    still = matmul(real, 1 - np.abs(signs))
    energy = (a * a + b * b + c * c + d * d).sum(axis=1)
    return _allowance(asked.u) * energy - 2 * (turning.sum(axis=1) + still)


def _allowance(rows: Array) -> float:
    """A factor on squared lengths that keeps a bound below the truth in spite of rounding."""
    return 1 - (16 + rows.shape[1] ** 0.5) * float(jnp.finfo(rows.dtype).eps)


@jax.jit
def _solve(params: Params, asked: _Rows, stored: _Rows, pairs: Array) -> Array:
    rows = asked.u[pairs[0]], stored.u[pairs[1]]
    u, v = (lax.complex(*jnp.split(parts, 2, axis=1)) for parts in rows)
    return distance(params, u, v)
