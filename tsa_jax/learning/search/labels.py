"""Which frequency a plane keeps to, once each pair's angles are roughly known."""

import numpy as np

from tsa_jax.core.integers import box, leading_sign
from tsa_jax.learning.em import angles, filters, loop
from tsa_jax.learning.em.angles import Peak
from tsa_jax.learning.em.beliefs import Belief, Links
from tsa_jax.learning.em.loop import Fit
from tsa_jax.learning.em.sample import Sample
from tsa_jax.models.planes import power

HIGHEST = {1: 128, 2: 16, 3: 6}  # frequencies that are always searched, by number of angles
_ON_GRID = 0.7  # the mean cosine at a period, which allows errors of an eighth of a cell


def candidates(table: np.ndarray, peak: Peak, most: int | None = None) -> np.ndarray:
    """One of each two opposite frequencies, to twice those of `table` or as far as `most` allows.

    If the angles lie on a grid, only the lowest of the frequencies that agree on it is one.
    """
    near = 2 * np.abs(table).max(axis=0, initial=2) + 1
    points = box([np.arange(-n, n + 1) for n in np.maximum(near, HIGHEST[len(near)])])
    points = points[leading_sign(points) > 0]
    halves = np.cos(angles.times(peak.mode[:256], points / 2))
    # Narrow angles all but agree on a low frequency too, but then also on half of it.
    periods = points[(np.mean(2 * halves**2 - 1, axis=0) > _ON_GRID) & (halves.mean(axis=0) < 0.5)]
    points = points[(2 * np.abs(points @ periods.T) <= (periods**2).sum(axis=1)).all(axis=1)]
    distance = np.linalg.norm(points / near, axis=1)
    return points[np.argsort(distance, kind="stable")[: most and max(most, np.sum(distance <= 1))]]


def best_frequencies(
    u: np.ndarray, v: np.ndarray, belief: Belief, choices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which of the `choices` or their opposites each plane keeps to; and its correlation."""
    assert belief.posterior.peak is not None
    weights = belief.related[:, None] / belief.related.sum()
    turns = angles.cis(angles.times(belief.posterior.peak.mode, choices)).view(np.float32)
    c = weights * u.conj() * v
    sums = (turns.T @ c.view(np.float32)).astype(float)
    even, odd = sums[::2, ::2], sums[1::2, 1::2]
    scale = np.sqrt((weights * power(u)).sum(axis=0) * (weights * power(v)).sum(axis=0)) + 1e-30
    correlations, choices = (
        np.vstack([even + odd, even - odd]) / scale,
        np.vstack([choices, -choices]),
    )
    best = correlations.argmax(axis=0)
    return choices[best], correlations[best, np.arange(len(best))]


def kept_to(u: np.ndarray, v: np.ndarray, fit: Fit) -> tuple[np.ndarray, np.ndarray]:
    """`best_frequencies` on the checked pairs, under the angles of a fit."""
    assert fit.links.frequencies is not None and fit.check.posterior.peak is not None
    choices = candidates(fit.links.frequencies, fit.check.posterior.peak)
    return best_frequencies(u, v, fit.check, choices)


def labelled(planes: np.ndarray, table: np.ndarray, peak: Peak) -> tuple[np.ndarray, Links]:
    """Filters with these frequencies, each made positive; and made real where its turn is."""
    real, (planes, table) = flips(table, peak), filters.forwards(planes, table)
    return np.where(real, planes.real, planes), Links(table, real)


def flips(table: np.ndarray, peak: Peak) -> np.ndarray:
    """Whether each frequency only keeps or flips signs, as 0 does, and the highest of a grid."""
    # A turn that is round gives 1 for this ratio, and errors of an eighth of a cell give 0.1.
    turns = angles.cis(angles.times(peak.mode[:1024], table))
    return np.mean(turns.imag**2, axis=0) <= 0.1 * turns.real.var(axis=0)


def relabelled(sample: Sample, planes: np.ndarray, guide: Belief, table: np.ndarray) -> Fit:
    """Filters at the frequencies that they keep to, under the angles of a `guide` with `table`."""
    assert guide.posterior.peak is not None
    u, v = filters.coordinates(sample.check, planes)
    table = best_frequencies(u, v, guide, candidates(table, guide.posterior.peak))[0]
    return loop.fitted(sample, *labelled(planes, table, guide.posterior.peak), guide)


def corrected(sample: Sample, fit: Fit, choices: np.ndarray | None) -> Fit:
    """With each plane at the frequency that it keeps to. Lines stay as they are."""
    table, peak = fit.links.frequencies, fit.check.posterior.peak
    assert table is not None and peak is not None
    choices = candidates(table, peak) if choices is None else choices
    found = best_frequencies(fit.check.u, fit.check.v, fit.check, choices)[0]
    found = np.where(fit.links.real[:, None], table, found)
    if np.array_equal(found, table):
        return fit
    return loop.fitted(sample, *labelled(fit.filters, found, peak), fit.check)


def rescaled(sample: Sample, planes: np.ndarray, links: Links) -> Fit:
    """With frequencies for other axes or units of angle, under which each plane turns as before."""
    assert links.frequencies is not None
    real, (planes, table) = links.real | links.still, filters.forwards(planes, links.frequencies)
    return loop.started(sample, np.where(real, planes.real, planes), Links(table, real))
