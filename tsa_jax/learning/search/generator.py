"""Slow planes under narrow angles, where EM cannot tell frequency 1 from 0, nor undo a mistake.

There the change from x to y is the angle times one matrix, whose eigenvectors are the planes.
"""

import numpy as np

from tsa_jax.learning.em import filters, loop
from tsa_jax.learning.em.loop import Fit
from tsa_jax.learning.em.sample import Sample
from tsa_jax.learning.search import labels

_SLOW = 0.7  # radians: the deviation of a phase, up to which its tangent is nearly linear
_SURE = 4  # standard errors of a rate, beyond the largest that noise would give


def regenerated(sample: Sample, fit: Fit) -> Fit | None:
    """With the slow planes and lines replaced by those of their generator, if it turns any."""
    table, peak = fit.links.frequencies, fit.train.posterior.peak
    assert table is not None and peak is not None
    slow = (peak.mode @ table.T).std(axis=0) < _SLOW
    if (columns := slow.repeat(2) & fit.links.used).sum() < 2:
        return None
    root = np.sqrt(fit.train.related[:, None].astype(float))
    u, v = (filters.as_real(w)[:, columns] for w in (fit.train.u, fit.train.v))
    middle = np.c_[(u + v) / 2, np.ones(len(u))]
    design = root * (peak.mode[:, :, None] * middle[:, None]).reshape(len(u), -1)
    inverse = np.linalg.pinv(design.T @ design, hermitian=True)
    generators = inverse @ (design.T @ (change := root * (v - u)))
    noise = change - design @ generators
    generators = generators.reshape(table.shape[1], -1, u.shape[1])
    # The generators of all the angles share their eigenvectors with any generic mix of them.
    mix = np.sqrt([1, 2, 5])[: table.shape[1]]
    rates, vectors = np.linalg.eig((mixed := np.tensordot(mix, generators, 1))[:-1])
    duals = np.kron(mix, np.pad(np.linalg.pinv(vectors), ((0, 0), (0, 1))))
    errors = np.abs(np.sum(duals @ inverse * duals.conj(), axis=1)) * (noise @ vectors).var(axis=0)
    if not (turning := rates.imag > (_SURE + np.sqrt(len(rates))) * np.sqrt(errors)).any():
        return None
    planes = vectors[:, turning]
    rest = vectors[:, ~np.isin(rates.conj(), rates[turning]) & ~turning]
    lines = np.linalg.svd(np.hstack([rest.real, rest.imag]))[0][:, : rest.shape[1]]
    found = filters.as_real(fit.filters)[:, columns] @ np.hstack([planes, lines])
    found[-1, : planes.shape[1]] += mixed[-1] @ planes / rates[turning]
    inverses = np.linalg.pinv(vectors)[turning]
    slopes = np.einsum("jp,rpq,qj->jr", inverses, generators[:, :-1], planes).imag
    # No plane is left at 0. `reclosed` finds the scale at which all are whole.
    slopes /= np.minimum(np.abs(slopes).max(axis=1, keepdims=True), 1)
    table = np.vstack([table[~slow], np.rint(slopes).astype(int)])
    table = np.pad(table, ((0, lines.shape[1]), (0, 0)))
    found = np.hstack([fit.filters[:, ~slow], found], dtype=np.complex64)
    return loop.fitted(sample, *labels.labelled(found, table, peak), fit.check)
