"""The stages of a cycle fit: search a few samples, settle on more, and test what comes out."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tsa_jax.learning.cycles import counts, curves, motion, refine, search, starts, tours, verdict
from tsa_jax.learning.cycles.components import (
    MOST_SIZE,
    Cloud,
    Components,
    find_components,
    highest_order,
)
from tsa_jax.learning.cycles.motion import Steps
from tsa_jax.learning.cycles.refine import Settled
from tsa_jax.learning.cycles.samples import LEAST_SAMPLES, Samples
from tsa_jax.learning.cycles.search import Candidate
from tsa_jax.learning.cycles.verdict import Evidence

MOST_SEARCHED, _MOST_SETTLED = 400, 2000  # samples
_MANY_KNOWN = 16  # angles, from which they shape the curve rather than only align it


class Found(NamedTuple):
    settled: Settled
    rows: np.ndarray  # the samples behind `settled.posterior`
    steps: Steps | None
    evidence: Evidence


class Task(NamedTuple):
    rng: np.random.Generator
    samples: Samples
    rows: np.ndarray  # those to learn from
    sequence: bool
    order: int | None
    tick: Callable[[], object]

    def find(self, *, standardise: bool) -> tuple[Found, bool]:
        """Also says whether the features' units differ enough to try again with `standardise`."""
        components = find_components(self.rng, self.samples, self.rows, standardise=standardise)
        known = self.samples.known[self.rows]
        held = known if np.isfinite(known).sum() >= _MANY_KNOWN else np.nan * known
        kept, few, blur = self._subsets(components.cloud, held)
        cloud = components.cloud.rows(kept)
        seen = cloud._replace(scores=starts.blurred(cloud.scores, blur)) if blur else cloud
        if short := len(few) < LEAST_SAMPLES - 1 + seen.member.shape[1]:
            few = some_rows(self.rng, self.samples.group[self.rows], held, MOST_SEARCHED)
        small, held = seen.rows(few).whitened(), held[kept]
        data = components.data[kept[few]]
        tested, evidence = verdict.choose(small, data, search.search(self.rng, small, self.order))
        self.tick()

        if evidence.failed in (None, "ambiguous") and self._may_retrace(held):
            angles = tours.retraced(data, tested.angles)
            held = held if angles is None or not refine.is_rough(cloud, angles) else angles
        lead = tested
        if self.samples.counts:
            y = self._counts_near(kept, few, blur)
            lead = lead._replace(weights=counts.untangled(self.rng, y, small.member, lead.angles))
        guesses = self._guesses(cloud, seen, few, lead, held)
        settled, angles, steps = self._settle(components, kept, lead, guesses, held)
        if search.likeness(tested.angles, angles[few]) < 0.7 or (
            evidence.failed and (self.sequence or np.isfinite(held).any())
        ):
            # Time, counts, labels or a tour chose another curve, and it is the one that must pass.
            order = small.orders(search.MOST_ORDER, max(len(settled.fields["curve"]), 3))[0]
            refit = search.entry(small, small.sizes[-1], order, angles[few])
            tested, evidence = verdict.choose(small, data, [refit])
            if search.likeness(tested.angles, angles[few]) < 0.7:
                evidence.failed = evidence.failed or "unstable"
        evidence = Evidence("short") if short else evidence
        verdict.against_chance(self.rng, small, tested, evidence, self.order, self.tick)
        return Found(settled, self.rows[kept], steps, evidence), components.has_mixed_units

    def _may_retrace(self, held: np.ndarray) -> bool:
        """Only a few plain samples with many features each can show their order so."""
        samples = self.samples
        plain = not (self.sequence or samples.counts or samples.labels or np.isfinite(held).any())
        return plain and len(samples) <= min(tours.MOST_SAMPLES, samples.size / 4)

    def _subsets(self, cloud: Cloud, held: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """The rows to settle on, those among them to search, and the steps to blur those over."""
        if self.sequence:
            return np.arange(len(held)), *motion.independent_rows(self.rng, cloud, MOST_SEARCHED)
        group = self.samples.group[self.rows]
        kept = some_rows(self.rng, group, held, _MOST_SETTLED)
        return kept, some_rows(self.rng, group[kept], held[kept], MOST_SEARCHED), 0

    def _counts(self, kept: np.ndarray) -> np.ndarray:
        blocks = self.samples.blocks(self.rows[kept])
        return np.concatenate([block.astype(np.float32) for _, block in blocks])

    def _counts_near(self, kept: np.ndarray, few: np.ndarray, blur: float) -> np.ndarray:
        lags = range(-round(1.5 * blur), round(1.5 * blur) + 1)
        near = (self._counts(kept[np.clip(few + lag, 0, len(kept) - 1)]) for lag in lags)
        return functools.reduce(np.add, near) / len(lags)

    def _guesses(
        self, cloud: Cloud, seen: Cloud, few: np.ndarray, best: Candidate, held: np.ndarray
    ) -> list[np.ndarray]:
        """Weights for every kept row: from the search, from any rhythm, and from the labels."""
        guesses = [best.weights]
        if self.sequence or len(few) < len(held):
            guesses = [_extended(seen, few, best.angles, best.size, best.order)]
        if self.sequence:
            phases = starts.rhythms(cloud.scores[:, :MOST_SIZE])
            guesses += [curves.weights_at(phase, motion.NODES) for phase in phases]
        if not (labelled := np.flatnonzero(np.isfinite(held))).size:
            return guesses
        size, order = min(len(labelled) // 4, cloud.sizes[-1]), highest_order(len(labelled), 1, 3)
        guesses = [_aligned(weights, held) for weights in guesses]
        guesses.append(_extended(seen, labelled, held[labelled], size, order))
        return [refine.hold_known(weights, held) for weights in guesses]

    def _settle(
        self,
        components: Components,
        kept: np.ndarray,
        tested: Candidate,
        guesses: list[np.ndarray],
        held: np.ndarray,
    ) -> tuple[Settled, np.ndarray, Steps | None]:
        """The model, the angles of the kept rows, and the motion."""
        cloud, steps = components.cloud.rows(kept), None
        if self.sequence:
            best, steps = motion.track(
                cloud, guesses, self.order, held, briefly=self.samples.counts
            )
        else:
            best = refine.best_settled(cloud, tested, guesses, self.order, held)
        self.tick()
        if not self.samples.counts:
            settled = refine.gaussian_model(components, cloud, best, flat=self.sequence)
            return settled, best.angles, steps
        weights = best.weights if self.sequence else curves.weights_at(best.angles, motion.NODES)
        return counts.poisson_model(
            self._counts(kept), cloud.member, weights, steps, self.order, held
        )


def some_rows(
    rng: np.random.Generator, group: np.ndarray, known: np.ndarray, most: int
) -> np.ndarray:
    """Up to `most` rows: a few of each group, then some with known angles, then any."""
    order, rank = rng.permutation(len(group)), np.full(len(group), 2)
    rank[np.flatnonzero(np.isfinite(known[order]))[: most // 2]] = 1
    for label in np.unique(group):
        rank[np.flatnonzero(group[order] == label)[:3]] = 0
    return np.sort(order[np.argsort(rank, kind="stable")[:most]])


def _extended(
    cloud: Cloud, rows: np.ndarray, angles: np.ndarray, size: int, order: int
) -> np.ndarray:
    """Weights for all the samples, from the curve through these rows at these angles."""
    basis, scores = curves.basis(motion.NODES, order), cloud.scores[:, :size]
    own, level = curves.weights_at(angles, motion.NODES), np.ones((len(rows), 1))
    curve = curves.regress(scores[rows], level, own, basis, search.ridges(order, order))
    white = curves.whitening(curve.scatter / len(rows))
    path = (curve.coefficients[0] + basis @ curve.coefficients[1:]) @ white
    weights, _ = curves.normalised_weights(scores @ white @ path.T - (path**2).sum(axis=1) / 2)
    weights[rows] = own
    return weights


def _aligned(weights: np.ndarray, known: np.ndarray) -> np.ndarray:
    rows = np.isfinite(known)
    sign, turn, _ = curves.alignment(curves.angles_of(weights[rows]), known[rows])
    return curves.turned(weights if sign > 0 else np.roll(weights[:, ::-1], 1, axis=1), turn)
