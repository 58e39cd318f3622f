"""The order of a few views round a rough closed curve, which a few harmonics cannot follow.

Each feature is a Gaussian process in the angle, so only the products of samples matter. Odd
harmonics have a weight of their own, which is small for a nearly symmetric object.
"""

import itertools
from typing import NamedTuple

import numpy as np

from tsa_jax.learning.cycles import curves, starts

MOST_SAMPLES = 100  # beyond which the harmonics that a fit can afford do follow the curve
_HARMONICS, _NODES = np.arange(1, 65), 192
_LEVEL = 10  # the variance of the mean, beside the curve's 1: as good as unknown
_SHAPES = list(itertools.product((1, 1.25, 1.5, 2), (0.01, 0.03, 0.1, 0.3, 1)))  # decay, odd weight
_NOISES = 0.001, 0.004, 0.015, 0.06, 0.25, 1, 4  # as shares of the curve's variance
_SWEEPS = 3  # over all the samples, after which hardly any moves
_CLEAR = 0.015  # nats a value. Unwinding a curve that has one lap gains under half of this
_LAPS = 6  # ways to share the samples between two laps that are tried


class Tour(NamedTuple):
    evidence: float  # nats a value, up to a constant
    shape: tuple[float, float]
    noise: float
    angles: np.ndarray


def retraced(samples: np.ndarray, angles: np.ndarray) -> np.ndarray | None:
    """Evenly spaced angles in the best order near these, or on a curve twice as long.

    None if the samples are so noisy that their order says little.
    """
    centred = samples - samples.mean(axis=0, dtype=float)
    gram = centred @ centred.T
    first = _judged(gram, angles)
    if first.noise > _NOISES[-2]:
        return None
    best = _settled(gram, angles)
    laps = _leaders(gram, [*_unwound(gram, first), *_unwound(gram, best)], _LAPS)
    laps = _leaders(gram, [_reordered(gram, lap) for lap in laps], _LAPS // 2)
    longer = max((_settled(gram, lap) for lap in laps), key=lambda tour: tour.evidence)
    best = longer if longer.evidence > best.evidence + _CLEAR else best
    return curves.evenly(best.angles) if best.noise < _NOISES[-2] else None


def _leaders(gram: np.ndarray, guesses: list[np.ndarray], count: int) -> list[np.ndarray]:
    evidence = [_judged(gram, angles).evidence for angles in guesses]
    return [guesses[n] for n in np.unique(np.round(evidence, 6), return_index=True)[1][-count:]]


def _kernel(first: np.ndarray, second: np.ndarray, decay: float, odd: float) -> np.ndarray:
    spectrum = ((_HARMONICS + 1.0) ** (-2 * decay) * np.where(_HARMONICS % 2, odd, 1)).repeat(2)
    left, right = (curves.waves(angles, len(_HARMONICS)) for angles in (first, second))
    return left * (spectrum / spectrum[::2].sum()) @ right.T + _LEVEL


def _judged(gram: np.ndarray, angles: np.ndarray) -> Tour:
    """Under the likeliest shape, noise and scale."""
    tours = []
    for shape in _SHAPES:
        sizes, axes = np.linalg.eigh(_kernel(angles, angles, *shape))
        energies = np.sum(axes * (gram @ axes), axis=0)
        for noise in _NOISES:
            cost = np.log(sizes + noise).mean() + np.log(np.sum(energies / (sizes + noise)))
            tours.append(Tour(-cost / 2, shape, noise, angles))
    return max(tours, key=lambda tour: tour.evidence)


def _precision(tour: Tour) -> np.ndarray:
    kernel = _kernel(tour.angles, tour.angles, *tour.shape)
    return np.linalg.inv(kernel + tour.noise * np.eye(len(kernel)))


def _settled(gram: np.ndarray, angles: np.ndarray) -> Tour:
    """Move each sample in turn to where the others predict it best."""
    nodes, count = curves.grid(_NODES), len(angles)
    for _ in range(_SWEEPS):
        tour = _judged(gram, angles := angles.copy())
        precision, links = _precision(tour), _kernel(angles, nodes, *tour.shape)
        scale, own = np.sum(precision * gram) / count, _LEVEL + 1 + tour.noise
        for n in range(count):
            precision -= np.outer(precision[n], precision[n]) / precision[n, n]
            weights = precision @ links
            doubt = own - np.sum(weights * links, axis=0)
            misses = gram[n, n] + np.sum(weights * (gram @ weights - 2 * gram[:, [n]]), axis=0)
            node = np.argmin(np.log(doubt) + misses / (doubt * scale))
            change = weights[:, node] - (np.arange(count) == n)
            precision += np.outer(change, change) / doubt[node]
            angles[n], links[n] = nodes[node], _kernel(nodes[[node]], nodes, *tour.shape)[0]
    return _judged(gram, angles)


def _unwound(gram: np.ndarray, tour: Tour) -> np.ndarray:
    """Angles, (_LAPS, N), if the tour went twice round: its residuals then change sign by lap."""
    precision = _precision(tour)
    slopes = precision @ gram @ precision * len(gram) / np.sum(precision * gram) - precision
    links = slopes * (_kernel(tour.angles / 2, tour.angles / 2, 1.25, 1e6) - _LEVEL)
    np.fill_diagonal(links, 0)
    laps = starts.lap_signs(links, _LAPS)
    return tour.angles / 2 + np.pi * (laps.T < 0)


def _reordered(gram: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Reverse a stretch, or swap it with the one opposite, for as long as that gains."""
    count, order = len(angles), np.argsort(angles % (2 * np.pi))
    even = np.arange(count) * 2 * np.pi / count
    precision = _precision(_judged(gram[np.ix_(order, order)], even))
    first, last = (index[:, None] for index in np.triu_indices(count))
    places = np.arange(count)
    inside = (first <= places) & (places <= last)
    swapped = np.where(
        inside,
        places + count // 2,
        np.where(np.roll(inside, count // 2, 1), places - count // 2, places),
    )
    moves = np.vstack(
        [np.where(inside, first + last - places, places), swapped[last[:, 0] < count // 2]]
    )
    # Nearly all of the precision links neighbours, or the neighbours of the opposite view.
    lags = 1 + np.argsort(-np.abs(precision[0, 1 : count // 2 + 1]))[:6]
    weights = precision[0] * np.where(2 * places == count, 1, 2)
    while True:
        tried = order[moves]
        links = [gram[tried, np.roll(tried, lag, 1)].sum(axis=1) for lag in lags]
        costs = weights[lags] @ np.array(links)
        if not np.min(costs) < costs[0] - 1e-9 * abs(costs[0]):
            return even[np.argsort(order)]
        order = tried[np.argmin(costs)]
