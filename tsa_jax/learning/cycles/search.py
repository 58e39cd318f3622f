"""Find the best closed curve through a few hundred samples.

One criterion chooses the start, the order and the number of components: the gain in left-out
log-likelihood over a Gaussian, less a charge for high harmonics.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from tsa_jax.learning.cycles import curves, starts
from tsa_jax.learning.cycles.components import MOST_SIZE, Cloud

MOST_ORDER, NODES = 8, 96
_STEPS = 8  # of EM between comparisons
# A tangle through any lumpy cloud gains about the log of its length for every sample. So each pays
# this many times the log of the order, beyond the third, which most cycles in nature need.
_CHARGE = 3


class Candidate(NamedTuple):
    size: int  # of the leading components that it uses
    order: int
    weights: np.ndarray  # (N, nodes): each sample's posterior, with the sample left out
    gain: float = -np.inf  # in nats, before the charge

    @property
    def merit(self) -> float:
        return self.gain - _CHARGE * len(self.weights) * math.log(max(self.order / 3, 1))

    @property
    def angles(self) -> np.ndarray:
        return curves.angles_of(self.weights)


Improve = Callable[[Cloud, Candidate], Candidate]


def ridges(order: int, most: int) -> np.ndarray:
    """In samples. Shrinking the higher harmonics keeps a few samples from bending the curve."""
    k = np.arange(1, most + 1).repeat(2)
    return np.where(k > order, 1e9, np.where(k > 1, 1, 1e-6))


def gain(logs: float, cloud: Cloud, size: int, regressors: int, padding: int = 0) -> float:
    """Over a Gaussian, from the sum of `curves.log_student` with the angles integrated out."""
    (count, groups), scores = cloud.member.shape, cloud.scores[:, :size]
    freedom, flat = count - groups - 1, np.zeros((1, 0))
    level = curves.regress(scores, cloud.member, np.ones((count, 1)), flat, np.zeros(0))
    gaussian = curves.log_student(curves.leave_out(scores, level, flat), size, freedom).sum()
    constants = curves.log_student_constant(size, freedom - regressors, padding, count)
    constants -= curves.log_student_constant(size, freedom)
    return float(np.nan_to_num(logs - gaussian + count * constants, nan=-np.inf))


def search(rng: np.random.Generator, cloud: Cloud, order: int | None) -> list[Candidate]:
    """Every start after a few steps, and the most promising after climbing, best first."""
    sizes, orders = cloud.sizes, cloud.orders(MOST_ORDER, order)
    low, middle, high = orders[0], orders[min(2, len(orders) - 1)], orders[-1]

    field = [entry(cloud, size, low, starts.rings(rng, cloud.scores[:, :size])) for size in sizes]
    used = cloud.scores[:, : 2 * cloud.room], cloud.spreads[: 2 * cloud.room]
    raw, half = (starts.distances(used[0] * used[1] ** power) for power in (1, 0.5))
    white = starts.distances(cloud.scores[:, : sizes[-1]])
    for angles in *map(starts.tour, (raw, half, white)), *map(starts.diffusion, (raw, half)):
        field += [
            entry(cloud, sizes[-1], high, angles),
            entry(cloud, sizes[len(sizes) // 2], middle, angles),
        ]
    field += [climb(cloud, leader, orders, improve) for leader in _leaders(field, low)]
    laps = [_unwound(cloud, lap, high) for lap in _leaders(field, low)]
    field += laps
    if any(best_of(field) is lap for lap in laps):
        field.append(climb(cloud, best_of(field), orders, improve))
    return sorted(field, key=lambda candidate: -candidate.merit)


def entry(cloud: Cloud, size: int, order: int, angles: np.ndarray) -> Candidate:
    return improve(cloud, Candidate(size, order, curves.weights_at(angles, NODES)))


def likeness(first: np.ndarray, second: np.ndarray, laps: int = 1) -> float:
    """1 if both put the samples in one order, however spaced, with `second` wound `laps` times."""
    ranks = [
        np.argsort(np.argsort(angles)) * (2 * np.pi / len(angles)) for angles in (first, second)
    ]
    return curves.alignment(ranks[0], laps * ranks[1])[2]


def differ(first: Candidate, second: Candidate) -> bool:
    return likeness(first.angles, second.angles) < 0.7


def _leaders(field: list[Candidate], low: int) -> list[Candidate]:
    """The best few that differ, and the best of the lowest order, whose merit says little yet."""
    leaders = [best_of(c for c in field if c.order == low)]
    for candidate in sorted(field, key=lambda candidate: -candidate.merit):
        if (
            len(leaders) < 4
            and all(c.order == low or differ(candidate, c) for c in leaders)
            and candidate is not leaders[0]
        ):
            leaders.append(candidate)
    return leaders


def _unwound(cloud: Cloud, lap: Candidate, order: int) -> Candidate:
    scores = cloud.scores[:, : cloud.sizes[-1]]
    basis = np.c_[cloud.member, curves.waves(lap.angles, max(order // 2, 1))]
    angles = starts.unwound(scores - basis @ np.linalg.lstsq(basis, scores)[0], lap.angles, order)
    return entry(cloud, cloud.sizes[-1], order, angles)


def best_of(candidates: Iterable[Candidate]) -> Candidate:
    return max(candidates, key=lambda candidate: candidate.merit)


def climb(cloud: Cloud, best: Candidate, orders: list[int], improve: Improve) -> Candidate:
    """Move to the best neighbouring size and order, for as long as that gains."""
    sizes, seen = cloud.sizes, set[tuple[int, int]]()
    while True:
        at = int(np.abs(np.subtract(sizes, best.size)).argmin())
        k = int(np.abs(np.subtract(orders, best.order)).argmin())
        moves = {(size, orders[k]) for size in sizes[max(at - 1, 0) : at + 3]}
        moves |= {(sizes[at], order) for order in orders[max(k - 1, 0) : k + 3]}
        moves.add((sizes[min(at + 2, len(sizes) - 1)], orders[min(k + 1, len(orders) - 1)]))
        tried = [improve(cloud, Candidate(*move, best.weights)) for move in sorted(moves - seen)]
        seen |= moves
        if (leader := best_of([best, *tried])) is best:
            return best
        best = leader


def improve(cloud: Cloud, start: Candidate) -> Candidate:
    """A few steps of EM. Components and harmonics are padded, so that one program serves all."""
    weights, logs = jax.device_get(_steps(*padded(cloud, start, MOST_ORDER)))
    found = gain(float(logs), cloud, start.size, 2 * start.order, MOST_SIZE - start.size)
    return start._replace(weights=weights if found > -np.inf else start.weights, gain=found)


def padded(cloud: Cloud, start: Candidate, most: int) -> list[np.ndarray]:
    """The weights, and then the other arguments of `left_out_logs`."""
    scores = np.pad(cloud.scores[:, : start.size], ((0, 0), (0, MOST_SIZE - start.size)))
    freedom = len(scores) - cloud.member.shape[1] - 1 - 2 * start.order
    given = start.weights, scores, cloud.member, ridges(start.order, most), start.size, freedom
    return [np.asarray(array, np.float32) for array in given]


@jax.jit
def left_out_logs(
    weights: np.ndarray,
    scores: np.ndarray,
    member: np.ndarray,
    ridge: np.ndarray,
    size: float,
    freedom: float,
) -> np.ndarray:
    """An M-step, and the log density of each sample at each node."""
    basis = curves.basis(weights.shape[1], len(ridge) // 2).astype(np.float32)
    with jax.default_matmul_precision("highest"):
        curve = curves.regress(scores, member, weights, basis, ridge)
        return curves.log_student(curves.leave_out(scores, curve, basis), size, freedom)


@jax.jit
def _steps(weights: np.ndarray, *fixed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    def step(weights: np.ndarray, _: None) -> tuple[np.ndarray, np.ndarray]:
        weights, marginals = curves.normalised_weights(left_out_logs(weights, *fixed))
        return weights, marginals.sum()

    weights, logs = lax.scan(step, weights, length=_STEPS)
    return weights, logs[-1]
