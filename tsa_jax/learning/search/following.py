"""Frequencies from the slope of the line, or flat, along which the planes' phases advance.

It starts at the identity, so pairs near there point along it. It is followed outwards, with its
slope refitted at each doubling. Where it closes, or would close, its winding numbers are the
frequencies. Unlike the relations among phases, this works for a narrow range of angles.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import expit, i0e

from tsa_jax.core.integers import box, shortening
from tsa_jax.learning.em import angles

_STEP = 0.8  # radians that the fastest plane turns between nodes. Newton's steps bridge that
_NEAREST = np.geomspace(0.005, 1, 9)  # shares of the pairs. Too few show noise, too many other laps
_NEARLY_ALL = 0.97  # of the pairs. The rest would not change the slope
_ROUGHNESS = 0.002  # of a slope. Interpolation and imperfect filters bend it by this much
_UNASKED = 10  # nats against a frequency that the user did not give


class Flat(NamedTuple):
    slopes: np.ndarray  # (planes, R)
    errors: np.ndarray  # (planes, R, R): the covariance of each row
    score: float  # mean log-likelihood, over that of unrelated phases
    share: float  # of the pairs that lie on it


def first_guesses(c: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, float]]:
    """Slopes and their reach, from the principal axes of the phases nearest to the identity."""
    phases, weights = np.angle(c), np.minimum(np.abs(c), np.abs(c).mean(axis=0))
    # A faint plane may hide any phase, so it counts as far from the identity.
    trust = weights / weights.max(axis=0)
    order = np.argsort((trust * (1 - np.cos(phases)) + (1 - trust) / 2).sum(axis=1))
    for share in _NEAREST:
        rows = order[: max(int(share * len(c)), 4 * size)]
        near = phases[rows] * trust[rows]
        slopes = np.linalg.eigh(near.T @ near)[1][:, -size:]
        tops = np.abs(slopes).max(axis=0)
        yield slopes / tops, 2 * float((near @ slopes * tops).std(axis=0).max()) + 1e-6


def follow(c: np.ndarray, slopes: np.ndarray, reach: float, highest: int) -> Flat:
    """Double the reach for as long as that explains more of the pairs."""
    # The slope is not exact yet, so no phase is trusted to better than a tenth of its motion.
    motion = 1 - np.abs(c.sum(axis=0)) / np.abs(c).sum(axis=0)
    c = c / (1 + 0.02 * motion * np.abs(c))
    best = refit(c, slopes, reach)
    while best.share < _NEARLY_ALL and (reach := 2 * reach) < 2 * np.pi * highest:
        if (flat := refit(c, best.slopes, reach)).score <= best.score:
            break
        best = flat
    return best


def refit(c: np.ndarray, slopes: np.ndarray, reach: np.ndarray | float, steps: int = 2) -> Flat:
    """EM, for a mixture of pairs that lie on the flat within `reach`, and pairs that do not."""
    size, kappa = slopes.shape[1], np.abs(c)
    reach = np.broadcast_to(reach, size)
    counts = np.ceil(reach * np.abs(slopes).max(axis=0) / _STEP).astype(int)
    nodes = box([np.linspace(-r, r, 2 * n + 1) for r, n in zip(reach, counts, strict=True)])
    by_chance, share = np.log(i0e(kappa)).sum(axis=1), 0.5
    for _ in range(steps):
        peak = angles.locate(c, slopes, nodes)
        seen = c * angles.cis(angles.times(peak.mode, -slopes))
        beyond = np.maximum(np.abs(peak.mode) - reach, 0) ** 2 / np.diagonal(peak.spread, 0, 1, 2)
        odds = (seen.real - kappa).sum(axis=1) - by_chance - beyond.sum(axis=1) / 2
        odds += np.minimum(peak.log_width + np.log(np.pi / reach).sum(), 0)
        for _ in range(3):
            on_flat = expit(odds + np.log(share / (1 - share)))[:, None] + 1e-9
            share = np.clip(on_flat.mean(dtype=float), 1e-3, 1 - 1e-3)
        normal = ((on_flat * kappa).T @ angles.outer(peak.mode)).reshape(-1, size, size)
        errors = np.linalg.inv(normal + 1e-9 * np.eye(size))
        change = (errors @ ((on_flat * seen.imag).T @ peak.mode)[..., None])[..., 0]
        slopes = slopes + change
        if (change**2 < 0.01 * np.diagonal(errors, 0, 1, 2)).all():
            break  # within a tenth of a standard error
    score = np.logaddexp(odds + np.log(share), np.log1p(-share)).mean()
    return Flat(slopes, errors, score, share)


def close(
    flat: Flat, highest: int, allowed: np.ndarray | None = None, doubt: float = 1
) -> np.ndarray:
    """The likeliest integer frequencies, (planes, R), under a prior that favours small ones."""
    slopes, errors = flat.slopes, doubt * flat.errors
    size, pivots = slopes.shape[1], []
    left = slopes / np.sqrt(np.trace(errors, axis1=1, axis2=2))[:, None]
    for _ in range(size):
        pivots.append(int(np.argmax((left**2).sum(axis=1))))
        left = _without(left, left[pivots[-1]])
    # A loop winds a whole number of times round the best-known planes.
    turns = box([np.arange(highest + 1), *[np.arange(-highest, highest + 1)] * (size - 1)])
    to_axes = np.linalg.pinv(slopes[pivots])
    loops = turns[turns.any(axis=1)] @ to_axes.T
    whole = np.rint(windings := loops @ slopes.T)
    variances = angles.outer(loops) @ errors.reshape(len(errors), -1).T
    variances += (_ROUGHNESS * windings) ** 2
    variances += variances[:, pivots] @ (slopes @ to_axes).T ** 2
    # Student's tails, with 7 degrees of freedom, so that one mixed plane cannot decide.
    costs = 4 * np.log1p((windings - whole) ** 2 / (7 * variances + 1e-12)).sum(axis=1)
    costs += (len(slopes) + 1) * np.log1p(np.linalg.norm(whole, axis=1))
    costs += 1e6 * (np.abs(whole).max(axis=1) > highest)
    if allowed is not None:
        costs += _UNASKED * ~np.isin(np.abs(whole), np.abs(allowed)) @ np.ones(len(slopes))
    whole, left = whole[np.argsort(costs)], turns[turns.any(axis=1)][np.argsort(costs)] * 1.0
    chosen = []
    for _ in range(size):
        first = np.argmax((left**2).sum(axis=1) > 1e-9)
        chosen.append(whole[first].astype(int))
        left = _without(left, left[first])
    table = np.stack(chosen, axis=1)
    return table @ shortening(table)


def _without(rows: np.ndarray, direction: np.ndarray) -> np.ndarray:
    return rows - np.outer(rows @ direction, direction) / (direction @ direction + 1e-30)
