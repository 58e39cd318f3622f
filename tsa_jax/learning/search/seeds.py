"""The first step from pairs alone: a few planes whose coordinates move while their length stays."""

import itertools
from collections.abc import Iterator

import numpy as np

from tsa_jax.learning.em import filters, loop
from tsa_jax.learning.em.beliefs import Links
from tsa_jax.learning.em.loop import Fit
from tsa_jax.learning.em.sample import Part, Sample
from tsa_jax.learning.search import conserved, starts

_FORMS = 3  # two planes may share an eigenvalue in one form, but seldom in all
_LEAST_PAIRS, _PER_DIMENSION = 4096, 16  # seeds need not be exact, so they read only so many
_CHECKED = 1024  # pairs, among which a plane with half its variance in noise stands out
_MOST_VALUES = 2**26  # that are read for a form on the whole space
_TRIMS, _KEPT = 4, 0.7  # each trim drops a further part of the mismatched pairs, if under 30%
CLEAN = 0.2  # the leak below which a plane surely keeps its length
_HOPELESS = 0.85  # the leak of the best among hundreds of planes of noise


def find_seeds(
    rng: np.random.Generator, sample: Sample, count: int, beside: Fit | None, thorough: bool
) -> np.ndarray | None:
    """The filters of up to `count` planes with an angle each, outside those of `beside`.

    If the cheap starts give no clean plane, a `thorough` search takes on the whole space.
    """
    size = sample.train.x.shape[1]
    sample = sample.first(max(_LEAST_PAIRS, _PER_DIMENSION * size * (beside is None)), _CHECKED)
    found, leaks = np.zeros((size, 0), np.complex64), np.zeros(0)
    taken = (found, found) if beside is None else (beside.filters, beside.patterns)
    room = size - 1 - (0 if beside is None else int(beside.links.columns.sum()))
    for part, span, width, trims in _places(rng, sample, room, thorough):
        span = conserved.narrowed(rng, part.y, filters.outside(span, *taken), width)
        offers = _offers(rng, part, span, trims)
        found = np.concatenate([found, offers], axis=1)
        leaks = np.r_[leaks, conserved.plane_leaks(*filters.coordinates(sample.check, offers))]
        if leaks.min(initial=1) < CLEAN:
            break
    order = np.argsort(leaks)[: np.sum(leaks < _HOPELESS)]
    chosen = order[filters.independent(filters.product(sample.train.y, found[:, order]))[:count]]
    if not len(chosen):
        return None
    if beside is not None:
        sample = sample.mapped(lambda rows: filters.outside(rows.T, *taken[::-1]).T)
    fit = loop.fitted(sample, found[:, chosen], Links(None, np.zeros(len(chosen), bool)))
    if (kept := loop.pruned(sample, loop.converge(sample, fit, roughly=True))) is None:
        return None
    return filters.as_complex(filters.outside(filters.as_real(kept.filters), *taken))


def _places(
    rng: np.random.Generator, sample: Sample, room: int, thorough: bool
) -> Iterator[tuple[Part, np.ndarray, int, int]]:
    """Pairs, filters, how many mixes of those filters to look among, and how often to trim."""
    size, width = sample.pairs.dimension, conserved.width_for(len(sample.train.x))
    whole = np.eye(size + 1, size, dtype=np.float32) if room**3 <= 2 * _MOST_VALUES else None
    if room > width:
        spans = itertools.tee(starts.subspaces(rng, sample, width + size - room))
        for trims, same in zip((0, _TRIMS)[: 1 + thorough], spans, strict=False):
            for span in same:
                yield sample.train, span, width, trims
    if whole is None or room < 2:
        return
    if room <= width:
        yield sample.train, whole, room, _TRIMS * thorough
    elif thorough and sample.pairs.training_count > room**2 / 2:
        part = Part(
            *sample.pairs.sample(rng, min(room**2 + 2 * _LEAST_PAIRS, _MOST_VALUES // size))
        )
        yield part.mapped(sample.frame.enter), whole, room, 0


def _offers(rng: np.random.Generator, part: Part, span: np.ndarray, trims: int) -> np.ndarray:
    """Planes from the conserved forms within a span."""
    if span.shape[1] < 3:
        return np.zeros((len(span), 0), np.complex64)
    x, y = part.x @ span, part.y @ span
    planes, kept = list[np.ndarray](), np.arange(len(x))
    for _ in range(1 + trims):
        # A constant difference between x and y makes forms that only seem conserved.
        forms = conserved.conserved_forms(rng, x[kept], y[kept], 2 * _FORMS)
        leaks = np.array([conserved.leak(form, x[kept], y[kept]) for form in forms])
        forms = forms[np.argsort(leaks)[:_FORMS]]
        # The filters are uncorrelated in y when angles are wide, and often in x when they are not.
        planes[2:] = [conserved.planes_of(forms, rows[kept]) for rows in (y, x)]
        if leaks.min() < CLEAN / 2:
            break
        # Mismatched pairs may be what leaks, so try again without the worst.
        gains = np.einsum("fnp,np->nf", (y - x) @ forms, y + x)
        gains = np.abs(gains - np.median(gains, axis=0))
        kept = np.argsort(np.square(gains / (np.median(gains, axis=0) + 1e-30)).sum(axis=1))
        kept = kept[: int(_KEPT * len(x))]
    return filters.product(span, np.hstack(planes))
