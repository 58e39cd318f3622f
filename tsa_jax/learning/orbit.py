"""Pairs whose examples all lie round one cycle, as views of one object do.

Any two such examples make a true pair, so the pairing shows nothing. The cycle gives each example
an angle s, and the plane of frequency k is the regression of exp(i k s) on the examples.
"""

from typing import NamedTuple

import numpy as np

from tsa_jax.learning.cycles import fit as cycle_fit
from tsa_jax.learning.cycles.samples import LEAST_SAMPLES, load_samples
from tsa_jax.learning.em import filters, loop
from tsa_jax.learning.em.beliefs import Links
from tsa_jax.learning.em.loop import Fit
from tsa_jax.learning.em.sample import Part, Sample
from tsa_jax.learning.runtime.pairs import Pairs

_MOST_PAIRS = 1000  # whose examples are as many as the fit of a cycle settles on
_RIDGES = np.geomspace(1e-6, 1, 13)  # of the loudest variance


class Orbit(NamedTuple):
    signatures: np.ndarray  # of some examples, sorted
    angles: np.ndarray  # of each
    order: int  # the highest harmonic of their curve


def find_orbit(rng: np.random.Generator, sample: Sample) -> Orbit | None:
    """It sees no pairing, and has a verdict of its own, so it may read held-out examples too."""
    rows = np.r_[_learned_rows(sample), sample.pairs.held_out[: _MOST_PAIRS // 4]]
    signatures, examples, _ = _pooled(sample.pairs, rows)
    if len(examples) < LEAST_SAMPLES:
        return None
    # Sorted examples would pass for a smooth series.
    shuffled = examples[order := rng.permutation(len(examples))]
    samples = load_samples(_steadied(shuffled), counts=False, groups=None, angles=None)
    report = cycle_fit.learn(rng, samples, False, None, lambda: sample.tick(None))[1]
    if not report.structured:
        return None
    return Orbit(signatures, report.angles[np.argsort(order)], report.order)


def planes_of(sample: Sample, orbit: Orbit, table: np.ndarray) -> tuple[Sample, Fit]:
    """A plane for each frequency in `table`, and the sample to measure its noise on.

    Examples are too few to spare any. So each is checked as the others would have placed it.
    """
    signatures, examples, places = _pooled(sample.pairs, _learned_rows(sample))
    angles = orbit.angles[np.searchsorted(orbit.signatures, signatures), None].astype(float)
    waves, mean = filters.as_real(np.exp(1j * angles * table.T)), examples.mean(axis=0)
    found = left_out_ridge(examples - mean, waves - waves.mean(axis=0))
    patterns = np.linalg.lstsq((examples - mean) @ found.filters, examples - mean)[0]
    unseen = (examples + found.shifts @ patterns).astype(examples.dtype)[places]
    raw = Part(*unseen)
    sample = sample._replace(check=raw.mapped(sample.frame.enter), raw=raw)
    offsets = waves.mean(axis=0) + (sample.frame.mean - mean) @ found.filters
    planes = filters.as_complex(sample.frame.filters_in(found.filters, offsets))
    return sample, loop.started(sample, planes, Links(table, np.zeros(len(table), bool)))


class Ridge(NamedTuple):
    filters: np.ndarray  # (D, targets)
    shifts: np.ndarray  # (N, targets): how each row's prediction changes if it is left out


def left_out_ridge(rows: np.ndarray, targets: np.ndarray) -> Ridge:
    """The ridge regression that best predicts a row from the others. Both sides are centred."""
    left, sizes, right = np.linalg.svd(rows.astype(float), full_matrices=False)
    moments, ridges = left.T @ targets, []
    for ridge in _RIDGES * sizes[0] ** 2:
        kept = sizes**2 / (sizes**2 + ridge)
        misses = targets - left @ (kept[:, None] * moments)
        unseen = misses / (1 - left**2 @ kept - 1 / len(rows))[:, None]
        ridges.append((np.square(unseen).sum(), ridge, misses - unseen))
    _, ridge, shifts = min(ridges, key=lambda tried: tried[0])
    return Ridge(right.T @ ((sizes / (sizes**2 + ridge))[:, None] * moments), shifts)


def _steadied(examples: np.ndarray) -> np.ndarray:
    """Roots of counts and rates, which are skewed, and whose noise grows with their size."""
    centred = examples - examples.mean(axis=0)
    skewed = np.mean(centred**3) > np.mean(centred**2) ** 1.5
    return np.sqrt(examples) if skewed and examples.min() >= 0 else examples


def _learned_rows(sample: Sample) -> np.ndarray:
    return np.concatenate(sample.rows[::-1])[:_MOST_PAIRS]


def _pooled(pairs: Pairs, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The signatures and values of distinct examples; and the (2, rows) places of x and y there."""
    signatures, firsts, places = np.unique(pairs.examples(rows), True, True)
    return signatures, np.concatenate(pairs.read(rows)[:2])[firsts], places.reshape(2, -1)
