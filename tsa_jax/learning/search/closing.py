"""Better frequencies for a tied fit, from slopes refitted on all its moving planes and pairs.

Angles short of a whole turn fix only their ratios, which a few rough seeds may have had wrong.
"""

from collections.abc import Iterator

import numpy as np

from tsa_jax.learning.em import beliefs, filters, loop
from tsa_jax.learning.em.loop import Fit
from tsa_jax.learning.em.sample import Sample
from tsa_jax.learning.search import following, labels

_ROUGH_PLANES = 25  # by which errors in the planes themselves may raise the variance of a slope
_CHARGE = 0.03  # nats for each e-fold: about the noise in the difference of two criteria


def merit(fit: Fit) -> float:
    """The criterion, less a little for high frequencies, as they can mimic any ratios."""
    assert fit.links.frequencies is not None
    return fit.score - _CHARGE * np.log1p(np.abs(fit.links.frequencies).max(axis=0)).sum()


def reclosed(sample: Sample, fit: Fit, allowed: np.ndarray | None) -> Fit:
    if sample.train.angles is not None or not (rivals := list(_rivals(sample, fit, allowed))):
        return fit
    return max((loop.converge(sample, each) for each in [fit, *rivals]), key=merit)


def _rivals(sample: Sample, fit: Fit, allowed: np.ndarray | None) -> Iterator[Fit]:
    planes, links, _, belief = fit[:4]
    table, peak, moving = links.frequencies, belief.posterior.peak, ~links.real
    assert table is not None and peak is not None
    if not (used := table[moving].any(axis=0)).all():
        if used.any():
            fewer = table[:, used] // np.gcd.reduce(table[:, used], axis=0)
            yield labels.rescaled(sample, planes, links._replace(frequencies=fewer))
        return
    c = fit.evidence
    if loop.has_large_mean(fit):
        # Over a short arc, a wrong centre makes up for a wrong frequency in the mean alone.
        u, v = filters.coordinates(loop.without_means(sample.train, belief), planes)
        mix = filters.separation(v, links, belief.misses(u, v))
        planes, u, v = planes @ mix, u @ mix, v @ mix
        noise = beliefs.measure(u, v, links, belief.posterior.turns, belief.related)
        c = fit._replace(noise=noise, train=belief._replace(u=u, v=v)).evidence
    # A little beyond nearly all of the angles, as the rest may be on a wrong lap.
    reach = np.minimum(np.quantile(np.abs(peak.mode), 0.95, axis=0) * 1.2 + 1e-6, np.pi)
    flat = following.refit(c.compress(moving, axis=1), table[moving] * 1.0, reach, steps=30)
    tried = [table]
    for doubt in 1, _ROUGH_PLANES:
        other = table * 0  # lines that flip are lost, until they are offered again
        other[moving] = following.close(flat, labels.HIGHEST[len(reach)], allowed, doubt)
        if other.any() and not any(np.array_equal(other @ other.T, t @ t.T) for t in tried):
            tried.append(other := other[:, other.any(axis=0)])
            yield labels.rescaled(sample, planes, links._replace(frequencies=other))
