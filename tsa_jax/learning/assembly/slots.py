"""Which of a fit's planes and lines go into the model. Two lines that turn alike make a plane."""

import collections

import numpy as np

from tsa_jax.core.integers import as_vectors
from tsa_jax.learning.em import filters, loop
from tsa_jax.learning.em.beliefs import Links
from tsa_jax.learning.em.loop import Fit
from tsa_jax.learning.em.sample import Sample


def strongest(sample: Sample, fit: Fit, planes: int, allowed: np.ndarray | None) -> Fit | None:
    """With enough for at most this many planes, and any strong line that stands still."""
    mix = loop.by_loudness(sample, fit)
    u, v = fit.train.u @ mix, fit.train.v @ mix
    misses = fit.train.misses(u, v)
    loudness = loop.variances(sample, fit.patterns @ np.linalg.pinv(mix).conj().T, v)
    worth = loudness / fit.links.columns * np.maximum(1 - misses.var(axis=0) / v.var(axis=0), 1e-3)
    slots = paired(fit.links, worth, planes, allowed)
    if not len(slots):
        return None
    left = ~np.isin(np.arange(len(worth)), slots)
    # Where the count of planes binds, a line must not slip in weaker than most of them.
    bar = np.median(worth[slots]) if np.any(left & ~fit.links.real) else 0
    kept = np.flatnonzero(~left | (fit.links.still & (worth >= bar)))
    u, v, misses, links = *(a.take(kept, axis=1) for a in (u, v, misses)), fit.links.take(kept)
    apart = filters.separation(v, links, misses)
    planes_kept, guide = fit.filters @ mix[:, kept] @ apart, loop.guide_for(fit, kept)
    return loop.fitted(sample, planes_kept, links, guide, train=(u @ apart, v @ apart))


def paired(links: Links, worth: np.ndarray, planes: int, allowed: np.ndarray | None) -> np.ndarray:
    """The numbers of each plane's two lines, or its own twice: (planes or fewer, 2), best first."""
    keys = [()] * len(worth) if links.frequencies is None else as_vectors(links.frequencies)
    room = collections.Counter(keys if allowed is None else as_vectors(allowed))
    slots, waiting = [], {}
    for n in np.argsort(-worth, kind="stable"):
        if links.real[n] and keys[n] not in waiting:
            waiting[keys[n]] = n
        elif room[keys[n]]:
            room[keys[n]] -= 1
            slots.append((waiting.pop(keys[n]) if links.real[n] else n, n))
    table = np.array(slots, int).reshape(-1, 2)
    return table[np.argsort(-worth[table].sum(axis=1), kind="stable")[:planes]]
