"""Lattices of integer frequencies, held as NumPy tables with one row for each vector."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np

from tsa_jax.core.gate import on_host

Table = Sequence[Sequence[int]] | np.ndarray
Vectors = tuple[tuple[int, ...], ...]  # a table in a form that `jit` accepts as static


def integer_table(name: str, given: object, *, ndim: int) -> np.ndarray:
    """`given` as integers, or a ValueError that names it."""
    with contextlib.suppress(ValueError):  # rows of unequal length, masks and text
        table = on_host(name, given)
        if table.ndim == ndim and table.dtype.kind in "iuf" and _are_small_integers(table):
            return table.astype(int)
    kind = "a tuple of integers" if ndim == 1 else "tuples of integers, all of one length"
    raise ValueError(f"{name} must be {kind}, got {given!r}")


def _are_small_integers(table: np.ndarray) -> bool:
    return bool(np.all((np.abs(table.astype(float)) < 2**31) & (np.rint(table) == table)))


def as_vectors(table: np.ndarray) -> Vectors:
    return tuple(map(tuple, table.tolist()))


def box(axes: list[np.ndarray]) -> np.ndarray:
    """Every combination of one value from each axis, as rows."""
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


def leading_sign(table: np.ndarray) -> np.ndarray:
    """For each row, the sign of its first non-zero entry, or 1."""
    first = np.take_along_axis(table, (table != 0).argmax(axis=1)[:, None], axis=1)
    return np.where(first[:, 0] < 0, -1, 1)


def shortest_first(table: np.ndarray) -> np.ndarray:
    """The order that sorts rows by length, then by their entries, and keeps equal ones in place."""
    return np.lexsort([*table.T[::-1], (table**2).sum(axis=1)])


def distinct_directions(table: np.ndarray) -> np.ndarray:
    """The non-zero rows, with k and -k counted once, shortest first."""
    rows = np.unique((table * leading_sign(table)[:, None])[table.any(axis=1)], axis=0)
    return rows[shortest_first(rows)]


def shortening(table: np.ndarray) -> np.ndarray:
    """An invertible integer matrix U for which the rows of table @ U are shortest.

    Columns of table @ U come longest first, so those that the rank does not need are zero and last.
    This is Minkowski's reduction, which a greedy search reaches in up to three dimensions.
    """
    size = table.shape[1]
    change, nudges = np.eye(size, dtype=int), box([np.arange(-1, 2)] * size)
    while True:
        columns = table @ change
        gram = columns.T @ columns
        for target in range(size):
            multiples = np.diag(-np.rint(gram[target] / np.maximum(gram.diagonal(), 1)).astype(int))
            moves = np.concatenate([multiples, nudges])
            moves[:, target] = 1
            lengths = (moves @ gram * moves).sum(axis=1)
            if lengths.min() < gram[target, target]:
                change[:, target] = change @ moves[lengths.argmin()]
                break
        else:
            return change[:, np.argsort(-gram.diagonal(), kind="stable")]


def quotient(
    table: np.ndarray, periods: np.ndarray, relation: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """New coordinates and periods for rows of a commutative group, once `relation` counts as zero.

    Column r of `table` is read modulo periods[r], where 0 means no period. This is one update of
    Smith's diagonal form, by Euclid's steps on the rows and columns of the relations.
    """
    size = len(periods)
    relations = np.concatenate([np.diag(periods)[periods > 0], relation[None]])
    table, periods = table.copy(), np.zeros(size, int)
    while relations.any():
        sizes = np.where(relations == 0, np.inf, np.abs(relations))
        row, column = np.unravel_index(sizes.argmin(), sizes.shape)
        pivot = relations[row, column]
        across = np.rint(relations[row] / pivot).astype(int) * (np.arange(size) != column)
        table -= np.outer(table[:, column], across)
        relations -= np.outer(relations[:, column], across)
        down = np.rint(relations[:, column] / pivot).astype(int)
        down[row] = 0
        relations -= np.outer(down, relations[row])
        if np.count_nonzero(relations[row]) == np.count_nonzero(relations[:, column]) == 1:
            periods[column], relations[row, column] = abs(pivot), 0
    return centred(table, periods)[:, periods != 1], periods[periods != 1]


def centred(table: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """The smallest representatives, for columns read modulo `periods`, where 0 means no period."""
    return table - periods * np.rint(table / np.maximum(periods, 1)).astype(int)


def prime_powers(number: int) -> list[int]:
    """The largest powers of primes that divide `number`."""
    powers = []
    for prime in range(2, math.isqrt(number) + 1):
        power = 1
        while number % prime == 0:
            number, power = number // prime, power * prime
        powers.append(power)
    return [power for power in [*powers, number] if power > 1]
