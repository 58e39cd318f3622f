"""Rough new planes for a fit: those outside it that keep to some frequency of its angles."""

from typing import NamedTuple

import numpy as np

from tsa_jax.learning.em import beliefs, filters, loop
from tsa_jax.learning.em.beliefs import Links
from tsa_jax.learning.em.loop import Fit
from tsa_jax.learning.em.sample import Part, Sample
from tsa_jax.learning.search import labels

_CHEAP = 2**13  # frequencies times dimensions, up to which every frequency is tried in each round
_POWERS = 5  # steps of the power method, which lift a plane above noise of half its size
_CHANCE = 4  # standard errors of a correlation, which noise seldom reaches in a thousand offers


class Offers(NamedTuple):
    filters: np.ndarray
    links: Links
    strengths: np.ndarray  # the variance that each column explains, in the units of the data


def find_offers(
    rng: np.random.Generator, sample: Sample, fit: Fit, choices: np.ndarray | None
) -> Offers:
    """The independent ones, at frequencies among the `choices`, or near those of the fit."""
    table, peak, (train, check) = fit.links.frequencies, fit.check.posterior.peak, sample[:2]
    assert table is not None and peak is not None
    if beliefs.is_narrow(fit.noise) and loop.has_large_mean(fit):
        # Short arcs look alike in all planes, so a new plane would seem to be a mix of old ones.
        train, check = loop.without_means(train, fit.train), loop.without_means(check, fit.check)
        fit = fit._replace(
            patterns=filters.patterns_of(train.y, filters.product(train.y, fit.filters))
        )
    if choices is None:
        choices = labels.candidates(table, peak, _CHEAP // len(fit.filters) + 1)
    # Where a frequency has planes already, as many more may be waiting.
    found = by_powers(rng, train, fit, np.concatenate([choices, table, table]))
    u, v = filters.coordinates(check, found)
    centre = v.mean(axis=0)  # that of x may be a mean that turns
    at, correlations = labels.best_frequencies(u - centre, v - centre, fit.check, choices)
    order = np.argsort(-correlations)[: np.sum(correlations > _CHANCE / np.sqrt(2 * len(u)))]
    found, links = labels.labelled(found[:, order], at[order], peak)
    new = filters.independent(v := filters.product(train.y, found))
    v, links = v.take(new, axis=1), links.take(new)
    variances = loop.variances(sample, filters.patterns_of(train.y, v), v)
    return Offers(found[:, new], links, variances * correlations[order[new]] ** 2 / links.columns)


def by_powers(rng: np.random.Generator, part: Part, fit: Fit, table: np.ndarray) -> np.ndarray:
    """A filter outside those of `fit` for each frequency in `table`, by the power method."""
    assert fit.train.posterior.peak is not None
    turns, moving = fit.train.posterior.peak.turns(table), table.any(axis=1)
    # What a regression explains is no sign of this frequency. Narrow angles would hide all else.
    turns = fit.train.related[:, None] * (turns - turns.mean(axis=0) * moving)
    found, mean = (
        rng.standard_normal((len(fit.filters), 2 * len(table)), np.float32),
        part.x.mean(0),
    )
    for _ in range(_POWERS):
        u = filters.as_complex(part.x @ found - mean @ found * ~moving.repeat(2))
        found = part.y.T @ filters.as_real(turns * u)
        found[-1] = 0  # a constant predicts itself
        found = filters.outside(found, fit.filters, fit.patterns)
        found /= np.linalg.norm(filters.as_complex(found), axis=0).repeat(2) + 1e-30
    return filters.as_complex(found)
