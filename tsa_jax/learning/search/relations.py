"""Frequencies from the integer relations m . phase = 0 that the planes' phase advances obey.

The frequencies generate a commutative group, which is the planes' free group with those relations
imposed. This needs no pair near the identity, so it serves discrete and sparsely sampled angles.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tsa_jax.core.integers import box, centred, leading_sign, prime_powers, quotient, shortening
from tsa_jax.learning.em.angles import times

_CLEAN_PAIRS = 400  # that show a relation. Noise in six phases calls for more
_MOST_HALVES = 900  # short vectors, whose differences are the relations tested
_LONGEST = 32  # of those vectors, by the sum of their entries
_MOST_RELATIONS = 20_000  # the best, among which every independent one appears many times
_LARGEST_GROUP = 5000  # of finite order. Its elements are listed, and 64 x 64 shifts must fit
_MOST_TABLES = 8  # earlier ones believe too few relations to tie the planes
_LEAST_ORDER = 4  # of a finite axis of its own. Any even cycle splits off a smaller one


class Stage(NamedTuple):
    table: np.ndarray  # (planes, generators)
    periods: np.ndarray  # of each generator, or 0 if it has none
    related: np.ndarray  # whether each plane is in a relation


def tables_of(
    stages: list[Stage], parameters: int, highest: int, loudness: np.ndarray | float = 1
) -> list[np.ndarray]:
    """Frequencies, (planes, at most `parameters`), with those that believe most relations first.

    A finite group can be labelled in many ways. The one chosen makes the loud planes slow.
    """
    found = []
    for table, periods, related in stages:
        used = table[related].any(axis=0)
        if (axes := _as_axes(table[:, used], periods[used], parameters, loudness)) is not None:
            # A plane in no relation may be junk, or an axis by itself.
            loners = np.eye(len(table), dtype=int)[:, ~related][:, : parameters - axes.shape[1]]
            found += [np.c_[axes, loners[:, :count]] for count in range(loners.shape[1], -1, -1)]
    return [f for f in found if f.any() and np.abs(f).max() <= highest][::-1][:_MOST_TABLES]


def stages_of(turns: np.ndarray) -> Iterator[Stage]:
    """The group, as ever weaker relations are believed.

    `turns` has the mean of exp(i phase) for each pair and plane, with the cleanest planes first.
    """
    count = _CLEAN_PAIRS / np.abs(turns).mean() ** 12  # the square of what six phases keep
    relations, planes = _relations(turns[: int(min(count, len(turns)))]), turns.shape[1]
    table, periods = np.eye(planes, dtype=int), np.zeros(planes, int)
    related = np.zeros(planes, bool)
    while np.abs(table).max(initial=0) < 10**6:  # or the products could overflow
        yield Stage(table, periods, related)
        relations = relations[centred(relations @ table, periods).any(axis=1)]
        if not len(relations):
            return
        related = related | (relations[0] != 0)
        table, periods = quotient(table, periods, relations[0] @ table)


def _relations(turns: np.ndarray) -> np.ndarray:
    """Short integer vectors m for which cos(m . phase) is clearly positive, best first."""
    halves = _short_vectors(turns.shape[1])
    angles = times(np.angle(turns), halves)
    # A pair counts for less where it shows a phase only faintly, but never underflows.
    weights = np.exp(times(np.log(np.abs(turns).clip(0.05, 1)), np.abs(halves)).clip(-9))
    weights /= np.sqrt(np.mean(weights**2, axis=0))
    waves = np.concatenate([np.cos(angles) * weights, np.sin(angles) * weights])
    upper = leading_sign(halves) > 0
    agreement = (waves[:, upper].T @ waves).ravel() / len(turns)
    # Five standard errors, and more than an uneven spread of angles would give by itself.
    clear = np.flatnonzero(agreement > max(5 / math.sqrt(len(turns)), 0.15))
    if len(clear) > _MOST_RELATIONS:
        clear = clear[np.argpartition(-agreement[clear], _MOST_RELATIONS)[:_MOST_RELATIONS]]
    best = clear[np.argsort(-agreement[clear], kind="stable")]
    return halves[upper][best // len(halves)] - halves[best % len(halves)]


@functools.cache
def _short_vectors(size: int) -> np.ndarray:
    steps = np.concatenate([np.eye(size, dtype=int), -np.eye(size, dtype=int)])
    vectors = np.zeros((1, size), int)
    for length in range(_LONGEST):
        # The next length has about this many, and relations need halves of length 2.
        if length >= 2 and len(vectors) * (1 + size / (length + 1)) > _MOST_HALVES:
            break
        vectors = np.unique([*vectors, *(vectors[:, None] + steps).reshape(-1, size)], axis=0)
    return vectors


def _as_axes(
    table: np.ndarray, periods: np.ndarray, parameters: int, loudness: np.ndarray | float
) -> np.ndarray | None:
    """Short frequencies for a group; with too many generators, for a slice of it."""
    free, finite = table[:, periods == 0], periods[periods > 0]
    if free.shape[1] > parameters + 1 or math.prod(finite.tolist()) > _LARGEST_GROUP:
        return None
    if free.shape[1]:
        free = free @ shortening(free)
    orders = _balanced_orders(finite, parameters - free.shape[1])
    elements = box([np.arange(period) / period for period in [*finite, 1]])[:, :-1]
    axes = np.c_[free, next(_generators(elements @ table[:, periods > 0].T, orders, loudness))]
    return axes[:, :parameters] * ~axes[:, parameters:].any(axis=1, keepdims=True)


def _balanced_orders(periods: np.ndarray, room: int) -> list[int]:
    """The same finite group as a product of cycles of like order, `room` of them if it can be."""
    powers = sorted((q for period in periods.tolist() for q in prime_powers(period)), reverse=True)
    splits = [[math.prod(powers)]] if len(periods) == 1 else [periods.tolist()]
    for count in range(1, 4 if len(powers) < 8 else 0):
        for places in itertools.product(range(count), repeat=len(powers)):
            parts = [
                [q for q, p in zip(powers, places, strict=True) if p == n] for n in range(count)
            ]
            if all(part and math.lcm(*part) == math.prod(part) for part in parts):
                splits.append(sorted(map(math.prod, parts), reverse=True))

    def drawbacks(orders: list[int]) -> tuple[int, ...]:
        extra = len(orders) - 1
        small = min(orders, default=_LEAST_ORDER) < _LEAST_ORDER
        return max(len(orders) - room, 0), extra * small, -extra, max(orders, default=0)

    return min(splits, key=drawbacks)


def _generators(
    turns: np.ndarray,
    orders: list[int],
    loudness: np.ndarray | float,
    reached: np.ndarray | None = None,
) -> Iterator[np.ndarray]:
    """Frequency columns, shortest first, of independent elements of these orders.

    `turns`, (elements, planes), is how far each element of a finite group turns each plane.
    """
    reached = np.zeros_like(turns[:1]) if reached is None else reached
    if not orders:
        yield np.zeros((turns.shape[1], 0), int)
        return
    columns = orders[0] * (turns - np.rint(turns))
    columns = np.rint(columns[np.abs(columns - np.rint(columns)).max(axis=1) < 1e-6]).astype(int)
    for column in columns[np.argsort((loudness * columns**2).sum(axis=1), kind="stable")]:
        cycle = np.arange(orders[0])[:, None] * column / orders[0]
        span = (cycle[:, None] + reached).reshape(-1, len(column))
        if (np.abs(span - np.rint(span)).max(axis=1) < 1e-6).sum() == 1:
            for rest in _generators(turns, orders[1:], loudness, span):
                yield np.c_[column, rest]
