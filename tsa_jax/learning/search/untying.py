"""Planes with an angle each. Shared angles, where there are any, find them far more surely."""

import numpy as np

from tsa_jax.learning.em import loop
from tsa_jax.learning.em.beliefs import Links
from tsa_jax.learning.em.loop import Fit
from tsa_jax.learning.em.sample import Sample
from tsa_jax.learning.search import discovery
from tsa_jax.learning.search.discovery import Discovery
from tsa_jax.learning.search.growth import Wanted
from tsa_jax.learning.search.seeds import find_seeds


def discover(rng: np.random.Generator, sample: Sample, wanted: Wanted) -> Discovery:
    tied, more = discovery.discover(rng, sample, wanted)
    if more and (wider := discovery.discover(rng, sample, wanted._replace(parameters=2))).fit:
        tied = wider.fit
    fit = tied and untied(sample, tied)
    # Each round takes what seeds it can from beside the planes so far.
    while fit is not None and fit.links.columns.sum() < wanted.columns:
        if (seeds := find_seeds(rng, sample, wanted.columns // 2, fit, thorough=more)) is None:
            break
        real = np.pad(fit.links.real, (0, seeds.shape[1]))
        larger = _settled(sample, np.hstack([fit.filters, seeds]), real)
        if larger is None or len(larger.links.real) <= len(fit.links.real):
            break
        fit = larger
    return Discovery(fit)


def untied(sample: Sample, fit: Fit) -> Fit | None:
    """Lines that flip are left out, as they have no angle."""
    kept = np.flatnonzero(~fit.links.real | fit.links.still)
    return _settled(sample, fit.filters[:, kept], fit.links.real[kept]) if len(kept) else None


def _settled(sample: Sample, planes: np.ndarray, real: np.ndarray) -> Fit | None:
    return loop.pruned(
        sample, loop.converge(sample, loop.started(sample, planes, Links(None, real)))
    )
