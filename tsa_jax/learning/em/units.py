"""Filters for features that differ only in their units, and whose noise is independent.

A large mean lets any feature outside the planes pass for a turn, so free filters pick up its noise
as errors in the angles. These filters are the patterns with one weight for each feature, which
leaves far less to learn.
"""

import numpy as np

from tsa_jax.learning.em import beliefs, filters, loop
from tsa_jax.learning.em.loop import Fit
from tsa_jax.learning.em.sample import Sample

_MOST_STEPS = 300  # a few do, unless the planes nearly fill the space


def steadied(sample: Sample, fit: Fit) -> Fit:
    """With such filters, if there is a large mean and they are not clearly worse."""
    if not loop.angles_follow(sample, fit):
        return fit
    planes = _weighted_patterns(sample, fit)
    other = loop.fitted(sample, planes, fit.links, loop.relocated(sample, fit, planes))
    losses = fit.check.log - other.check.log
    losses += fit.score - other.score - losses.mean()  # the criterion's mean, with their spread
    return fit if beliefs.clearly_positive(losses) else other


def _weighted_patterns(sample: Sample, fit: Fit) -> np.ndarray:
    """They give the same coordinates as before to each pattern, and to the means of x and y."""
    frame = sample.frame
    free, offsets = frame.filters_out(filters.as_real(fit.filters))
    means = np.stack([rows.mean(axis=0) for rows in sample.train[:2]], axis=1)
    means = frame.patterns_out(means).astype(float)
    patterns = frame.patterns_out(filters.as_real(fit.patterns))[:, fit.links.used]
    patterns = np.c_[patterns, means[:, 0] - means[:, 1]]
    kept, weights, error = patterns.T @ free, frame.ranges[:, None].astype(float) ** -2, np.inf
    for _ in range(_MOST_STEPS):
        plain = patterns @ np.linalg.lstsq(patterns.T @ (weights * patterns), kept)[0]
        found, last = weights * plain, error
        error = np.square((found - free) * frame.ranges[:, None]).sum()
        if abs(last - error) < beliefs.SETTLED * error:
            break
        weights = (np.vecdot(free, plain) / (np.vecdot(plain, plain) + 1e-30))[:, None]
    return filters.as_complex(frame.filters_in(found, offsets + means[:, 1] @ (free - found)))
