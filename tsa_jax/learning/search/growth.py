"""The third step: with each pair's angles roughly known, find every plane that turns with them."""

import collections
from typing import NamedTuple

import numpy as np

from tsa_jax.core.integers import as_vectors, distinct_directions
from tsa_jax.learning.em import beliefs, loop
from tsa_jax.learning.em.beliefs import Links
from tsa_jax.learning.em.loop import Fit
from tsa_jax.learning.em.sample import Sample
from tsa_jax.learning.search import generator, labels
from tsa_jax.learning.search.closing import merit, reclosed
from tsa_jax.learning.search.offers import find_offers

_MOST_ROUNDS = 12  # each may double the reach of the frequencies, and the planes of each
_SPARE = 16  # columns beyond those wanted, so that a plane can improve before it is judged
_STRONG = 0.5  # the share of noise below which a rough sample misses no plane
_UNRIPE = 0.7  # the share of its final strength that an offer has at least
_ENOUGH = 1.01  # the growth in explained variance at which rounds stop


class Wanted(NamedTuple):
    parameters: int
    columns: int
    allowed: np.ndarray | None = None  # the frequency of each plane, (J, R), if they are known

    @property
    def choices(self) -> np.ndarray | None:
        """The known frequencies, and 0."""
        if self.allowed is None:
            return None
        return np.pad(distinct_directions(self.allowed), ((1, 0), (0, 0)))

    def worth(self, strengths: np.ndarray, links: Links) -> np.ndarray:
        """The `strengths` of each column, made tiny for those that no known frequency awaits."""
        if self.allowed is None or links.frequencies is None:
            return strengths
        room = collections.Counter(as_vectors(self.allowed) * 2)
        keys, spare = as_vectors(links.frequencies), np.zeros(len(strengths), bool)
        for n in np.argsort(-strengths):
            room[keys[n]] -= int(links.columns[n])
            spare[n] = room[keys[n]] < 0
        return strengths * np.where(spare, 1e-9, 1)


def grow(rng: np.random.Generator, sample: Sample, fit: Fit | None, wanted: Wanted) -> Fit | None:
    """From some tied planes; or from none, if the sample has its angles."""
    last, fit = np.zeros(0), fit or loop.empty(sample)
    for _ in range(_MOST_ROUNDS):
        if not len((current := _with_offers(rng, sample, fit, wanted)).links.real):
            return None
        current = loop.converge(sample, current, roughly=True)
        if (tidied := _tidied(sample, current, wanted, first=not len(last))) is None:
            return fit if len(last) else None
        strengths = _leading(sample, fit := tidied, wanted)
        if strengths.sum() < _ENOUGH * last.sum() and len(strengths) <= len(last):
            break
        last = strengths
    return fit


def completed(
    rng: np.random.Generator, sample: Sample, fit: Fit | None, wanted: Wanted
) -> Fit | None:
    """A fit to a rough sample, grown on the whole if that may show more planes or finer ratios."""
    if fit is not None:
        enough = fit.links.columns[fit.unexplained < _STRONG].sum() >= wanted.columns
        if enough and not beliefs.is_narrow(fit.noise):
            return fit
        fit = loop.started(sample, fit.filters, fit.links)
    return grow(rng, sample, fit, wanted)


def _with_offers(rng: np.random.Generator, sample: Sample, fit: Fit, wanted: Wanted) -> Fit:
    """With the offers that are strong enough to be wanted."""
    if (room := len(fit.filters) - 1 - (taken := fit.links.columns.sum())) < 1:
        return fit
    found, links, strengths = find_offers(rng, sample, fit, wanted.choices)
    least = _leading(sample, fit, wanted)[0] * _UNRIPE if taken >= wanted.columns else 0
    most = min(room, max(wanted.columns - taken, wanted.columns // 2) + _SPARE)
    chosen = _strongest(wanted.worth(strengths, links), links.columns, most)
    if not len(chosen := chosen[strengths[chosen] > least]):
        return fit
    planes = np.hstack([fit.filters, found[:, chosen]])
    return loop.fitted(sample, planes, fit.links.joined(links.take(chosen)), fit.check)


def _tidied(sample: Sample, fit: Fit, wanted: Wanted, first: bool) -> Fit | None:
    """With the right frequencies, and without the planes that fail or are not wanted."""
    fit = labels.corrected(sample, fit, None if sample.train.angles is None else wanted.choices)
    passed = np.flatnonzero(fit.passed)
    strengths, columns = _worth(sample, fit, wanted)[passed], fit.links.columns[passed]
    chosen = np.sort(passed[_strongest(strengths, columns, wanted.columns + _SPARE)])
    if not len(chosen):
        return None
    fit = loop.subset(sample, fit, chosen)
    if fit.links.still.all():
        return fit
    if (narrow := beliefs.is_narrow(fit.noise)) or first:
        fit = reclosed(sample, fit, wanted.allowed)
    # Angles that seem wide may be narrow ones, with the slow planes taken for lines.
    if (narrow or fit.links.still.any()) and (other := generator.regenerated(sample, fit)):
        return max(fit, reclosed(sample, loop.step(sample, other), wanted.allowed), key=merit)
    return fit


def _worth(sample: Sample, fit: Fit, wanted: Wanted) -> np.ndarray:
    """What decides which planes and lines are kept."""
    return wanted.worth(loop.strengths(sample, fit) / fit.links.columns, fit.links)


def _leading(sample: Sample, fit: Fit, wanted: Wanted) -> np.ndarray:
    """The worth of the columns that are wanted, least first."""
    return np.sort(_worth(sample, fit, wanted).repeat(2 - fit.links.real))[-wanted.columns :]


def _strongest(strengths: np.ndarray, columns: np.ndarray, most: float) -> np.ndarray:
    order = np.argsort(-strengths, kind="stable")
    return order[np.cumsum(columns[order]) <= most]
