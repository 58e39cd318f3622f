"""The second step: integer frequencies that tie some planes to a few shared angles."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tsa_jax.learning.em import angles, beliefs, loop
from tsa_jax.learning.em.beliefs import Belief, Links, Noise, is_narrow
from tsa_jax.learning.em.loop import Fit
from tsa_jax.learning.em.sample import Sample
from tsa_jax.learning.search import following, labels, laps
from tsa_jax.learning.search.labels import HIGHEST
from tsa_jax.learning.search.relations import Stage, stages_of, tables_of
from tsa_jax.special.quadrature import MAX_PARAMETERS

_JUDGED, _FOLLOWED = 512, 1024  # pairs. Rival tables differ by tenths of a nat a pair, or more
_RELATED = 2048  # pairs, which show a relation among six phases at a quarter of their strength
_BENT = 0.03  # of its variance, by which a rough seed may stray from its frequency
_JUNK = 1 / 6  # the share of seeds that may be mixes of planes, and keep to no frequency
_TIED = 1.5  # times its noise when free, as the angle no longer takes up any
_LOST = 0.2  # of the pairs. A table that holds on only some laps gives up more as unrelated
_CLEAR = 3  # nats in all, or odds of 20 to 1
_IDLE = 0.05  # nats a pair that a further angle must gain, since it can always tie


class Lattice(NamedTuple):
    frequencies: np.ndarray  # (planes, R)
    noise: Noise
    belief: Belief
    score: float


class Finding(NamedTuple):
    frequencies: np.ndarray
    plain: bool  # the relations gave them, and they leave nothing to explain
    more: bool  # an angle more does as well


def find_lattice(
    sample: Sample, seeds: Fit, parameters: int, allowed: np.ndarray | None = None
) -> Finding:
    """For planes with an angle each, cleanest first. It has fewer angles if those do as well."""
    c = seeds.evidence
    turns = angles.free(c[:_RELATED], ~seeds.links.real, np.zeros(1, complex)).turns
    stages = list(stages_of(turns))
    judged: list[Lattice] = []
    loudness = loop.variances(sample, seeds.patterns, seeds.train.v)
    tables = tables_of(stages, parameters, HIGHEST[parameters], loudness)
    for table in _distinct(tables):
        judged.append(best := judge(seeds, table))
        if _is_complete(seeds, best):
            return Finding(best.frequencies, plain=True, more=False)
    for table in _distinct(_unrelated_guesses(c.shape[1], parameters, judged)):
        judged.append(judge(seeds, table))
    followed = (judge(seeds, table) for table in _distinct(_followed(c, parameters, allowed)))
    best = _best([*judged, *followed])
    if line := _unlapped(seeds, c, stages, best):
        return Finding(line.frequencies, plain=False, more=False)
    # A long enough line passes for a flat. Its mark is that the flat does as well, unaided.
    rival = _wider(seeds, stages, parameters, np.abs(best.frequencies).max() // 2)
    more = rival is not None and rival.score + 2 * _IDLE > best.score and not is_narrow(rival.noise)
    return Finding(best.frequencies, plain=False, more=more)


def _unrelated_guesses(planes: int, parameters: int, judged: list[Lattice]) -> Iterator[np.ndarray]:
    """Tables that need no relation. The caller adds each to `judged`."""
    yield from (np.eye(planes, size + 1, dtype=int) for size in range(parameters))
    # A plane far faster than the rest is in no short relation, but shows under their angles.
    table, _, belief, _ = _best(judged)
    assert belief.posterior.peak is not None
    choices = labels.candidates(table, belief.posterior.peak)
    yield labels.best_frequencies(belief.u, belief.v, belief, choices)[0]


def _followed(c: np.ndarray, parameters: int, allowed: np.ndarray | None) -> Iterator[np.ndarray]:
    for size in range(1, min(parameters, c.shape[1]) + 1):
        for slopes, reach in following.first_guesses(c, size):
            flat = following.follow(c[:_FOLLOWED], slopes, reach, HIGHEST[size])
            yield following.close(flat, HIGHEST[size], allowed)


def _unlapped(seeds: Fit, c: np.ndarray, stages: list[Stage], best: Lattice) -> Lattice | None:
    """A line that clearly beats the flat round it: that of the pairs' relations, or of `best`."""
    sources, lines = [stages], []
    if best.frequencies.shape[1] == 1:
        sources.append(list(stages_of(laps.exact_turns(best.frequencies))))
    for flat in filter(None, (_wider(seeds, source, 1, HIGHEST[2]) for source in sources)):
        table, gain = laps.line_in(c, flat.frequencies, HIGHEST[1])
        lines += [judge(seeds, table)] * (gain > _CLEAR)
    return line if lines and (line := _best(lines)).score > best.score - _IDLE else None


def _wider(seeds: Fit, stages: list[Stage], parameters: int, highest: int) -> Lattice | None:
    """The best that the relations give with one angle more."""
    if parameters >= min(MAX_PARAMETERS, len(seeds.links.real) - 1):
        return None
    tables = tables_of(stages, parameters + 1, min(highest, HIGHEST[parameters + 1]))
    wider = list(_distinct(table for table in tables if np.linalg.matrix_rank(table) > parameters))
    return _best([judge(seeds, table) for table in wider[:2]]) if wider else None


def _best(judged: list[Lattice]) -> Lattice:
    return max(judged, key=lambda found: found.score)


def judge(seeds: Fit, frequencies: np.ndarray, count: int | None = _JUDGED) -> Lattice:
    """By the likelihood of `count` held-out pairs, less the cost of writing the table down."""
    u, v, links = seeds.check.u[:count], seeds.check.v[:count], Links(frequencies, seeds.links.real)
    flat = seeds.noise._replace(prior=np.zeros(frequencies.shape[1], complex))
    # Pairs that seemed related stay so at first. If not, those at the identity might take over.
    first = beliefs.believe(u, v, links, flat)._replace(related=seeds.check.related[:count])
    noise, belief = beliefs.settle(u, v, links, beliefs.remeasure(first, links), steps=3)
    length = len(frequencies) * np.log1p(np.abs(frequencies).max(axis=0)).sum()
    score = belief.log.mean(dtype=float) - length / len(u) - _IDLE * frequencies.shape[1]
    return Lattice(frequencies, noise, belief, float(score))


def _distinct(tables: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    seen = set()
    for table in (table[:, table.any(axis=0)] for table in tables if table.any()):
        if table.tobytes() not in seen:
            seen.add(table.tobytes())
            yield table


def _is_complete(seeds: Fit, lattice: Lattice) -> bool:
    """Whether most planes are hardly noisier tied than free, and few lost, over a whole turn."""
    own = seeds.unexplained
    tied = own * lattice.noise.variances / seeds.noise.variances
    # A plane at frequency 0 that is at all noisier tied is turning slowly.
    limits = np.where(lattice.frequencies.any(axis=1), (1 + own) / 2, _TIED * own + _BENT)
    close = np.median(tied - _TIED * own) < _BENT and np.mean(tied > limits) < _JUNK
    return (
        close
        and lattice.noise.unrelated < seeds.noise.unrelated + _LOST
        and not is_narrow(lattice.noise)
    )
