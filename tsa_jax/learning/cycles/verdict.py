"""Whether a fitted curve is a cycle.

No one statistic tells: clusters and half turns beat a Gaussian too. So a cycle must pass every test
here, and the cheap ones come first.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from tsa_jax.learning.cycles import curves, search, starts
from tsa_jax.learning.cycles.components import Cloud, centred
from tsa_jax.learning.cycles.search import Candidate

_LEAST_SHARPNESS = 0.9  # a mean resultant length: doubt of about 26 degrees
_WIDEST_GAP = 1 / 8  # of the curve's length, which eight even clusters leave
_BY_CHANCE = 0.02  # the most that a true cycle may risk in each test of its shape
_RUNNER_UP, _RIVAL = 0.7, 0.9  # shares of the best merit: to be tested, and to cast doubt
_SURROGATES, _LEAST_SURROGATES = 99, 6

REASONS = {
    "short": "the sequence is too short: it holds too few independent samples to test",
    "vague": "the angles are vague: left out of the fit, samples have no clear place on the curve",
    "gap": "a long stretch of the curve has no samples: this may be clusters, or part of a turn",
    "open": "the samples do not join up all the way round: this may be a path with two ends",
    "smooth": "the rows change smoothly, as in time, and do not come back to where they were: this "
    "may be slow noise. If they are a series, give sequence=True",
    "fold": "a path that goes out and comes back the same way explains the samples about as well",
    "clusters": "a few clusters explain the samples about as well",
    "chance": "Gaussian data with the same covariance gives curves as good",
    "unstable": "the model's angles differ from those of the curve that was tested",
    "ambiguous": "the cycle is ambiguous: another order of the samples fits about as well, "
    "as when a nearly symmetric object is wound twice",
}


@dataclasses.dataclass
class Evidence:
    """What the tests measured. NaN is a test that was not reached."""

    failed: str | None = None  # a key of REASONS
    tested: int = 0  # the number of samples behind these figures
    gain: float = np.nan  # left-out log-likelihood over a Gaussian, in nats a sample
    sharpness: float = np.nan  # the mean resultant length of the left-out posteriors
    gap: float = np.nan  # the longest empty stretch, as a share of the curve's length
    p_value: float = np.nan  # of the gain, among surrogates that were given the whole search


def choose(cloud: Cloud, data: np.ndarray, field: list[Candidate]) -> tuple[Candidate, Evidence]:
    """The best curve of a search that has a cycle's shape, or else just the best.

    A trend or a batch can make a better curve than the cycle does, but not a closed one. `data`
    holds all the features of the cloud's samples.
    """
    apart, tested = starts.distances(data.astype(float)), list[tuple[Candidate, Evidence]]()
    for candidate in field:
        close = candidate.merit > _RUNNER_UP * field[0].merit
        # One that failed may have a near twin that closes the gap.
        new = (
            search.likeness(candidate.angles, other.angles) < (0.9 if found.failed else 0.7)
            for other, found in tested
        )
        if not tested or (close and all(new)):
            tested.append((candidate, _shape(cloud, apart, candidate)))
    passed = [(candidate, evidence) for candidate, evidence in tested if not evidence.failed]
    if any(_casts_doubt(rival, passed[0][0]) for rival, _ in passed[1:]):
        passed[0][1].failed = "ambiguous"
    return (passed or tested)[0]


def _casts_doubt(rival: Candidate, best: Candidate) -> bool:
    # A curve that is wound twice gets twice the detail from each harmonic, which is not fair play.
    unwinds = (
        search.likeness(best.angles, rival.angles, laps=2) > 0.7 and 2 * best.order > rival.order
    )
    return rival.merit > (_RUNNER_UP if unwinds else _RIVAL) * best.merit


def against_chance(
    rng: np.random.Generator,
    cloud: Cloud,
    best: Candidate,
    evidence: Evidence,
    order: int | None,
    tick: Callable[[], object],
) -> None:
    """Complete the `evidence`, unless a cheaper test has failed."""
    if evidence.failed in (None, "ambiguous"):
        evidence.p_value = _p_value(rng, cloud, best.merit, order, tick)
        if evidence.p_value > 2 / (_SURROGATES + 1):
            evidence.failed = "chance"


def _shape(cloud: Cloud, apart: np.ndarray, best: Candidate) -> Evidence:
    count, sharpness = len(apart), float(np.abs(curves.mean_direction(best.weights)).mean())
    evidence = Evidence(None, count, best.gain / count, sharpness, _gap(cloud, best))
    by_chance = count * (1 - evidence.gap) ** (count - 1)
    if not sharpness >= _LEAST_SHARPNESS:
        evidence.failed = "vague"
    elif evidence.gap > _WIDEST_GAP and by_chance < _BY_CHANCE:
        evidence.failed = "gap"
    elif _is_open(apart, best.angles):
        evidence.failed = "open"
    elif _wanders(apart, best.angles):
        evidence.failed = "smooth"
    elif best.gain <= max(_gain_of_clusters(cloud, best, n) for n in (2, 3)) - math.log(_BY_CHANCE):
        evidence.failed = "clusters"
    elif best.gain <= _gain_of_folds(cloud, best) - math.log(_BY_CHANCE):
        evidence.failed = "fold"
    elif _lead_of_paths(cloud, best) > count:
        # Any cycle is a path too, so the path must win plainly: by a nat a sample.
        evidence.failed = "open"
    return evidence


def _gap(cloud: Cloud, best: Candidate) -> float:
    """The longest stretch that holds no more than a few strays, by length in units of the noise."""
    scores, nodes = cloud.scores[:, : best.size], curves.grid(search.NODES)
    basis, ridge = curves.waves(nodes, best.order), search.ridges(best.order, best.order)
    curve = curves.regress(scores, cloud.member, best.weights.astype(float), basis, ridge)
    path = basis @ curve.coefficients[-2 * best.order :] @ curves.whitening(curve.scatter)
    lengths = np.r_[0, np.linalg.norm(np.roll(path, -1, axis=0) - path, axis=1).cumsum()]
    places = np.sort(np.interp(best.angles, np.r_[nodes, np.pi], lengths / lengths[-1]))
    return float(((np.roll(places, -1 - len(places) // 200) - places) % 1).max())


def _is_open(apart: np.ndarray, angles: np.ndarray) -> bool:
    """Whether the way round takes one long leap that is unlike its other steps.

    Leading components can bend any path into a loop, so this looks at all the features. Each cut
    of the circle is bridged by the nearest two samples on its two sides.
    """
    rank, count = np.argsort(angles), len(angles)
    side = np.arange(max(count // 8, 1))
    banks = ((rank[cut - 1 - side], rank[(cut + side) % count]) for cut in range(count))
    bridges = np.array([apart[np.ix_(*two)].min() for two in banks])
    bridges = bridges[bridges != np.roll(bridges, 1)]
    if len(bridges) < 4:
        return True
    usual, typical = np.median(bridges) ** 2, np.median(apart) ** 2
    long, logs = bridges**2 - usual > (typical - usual) / 4, np.log(bridges + 1e-6 * bridges.max())
    # Where the path's speed varies, a leap stands out only from the steps beside it.
    beside = logs - (np.roll(logs, 1) + np.roll(logs, -1)) / 2
    luck = np.log(len(bridges)) * np.quantile(np.abs(beside), 0.75)  # the largest of so many
    sudden = long & (beside > max(0.5, luck))
    # The longest steps have an exponential tail, whether samples are spaced evenly or at random.
    longest = np.sort(bridges)[::-1][: 1 + np.clip(len(bridges) // 2, 3, 20)]
    spacings = -np.diff(longest) * np.arange(1, len(longest))
    by_chance = (1 + spacings[0] / (spacings[1:].sum() + 1e-300)) ** (1 - len(spacings))
    return bool(sudden.any() or (long.any() and by_chance < _BY_CHANCE / 4))


def _wanders(apart: np.ndarray, angles: np.ndarray) -> bool:
    """Whether the rows are a smooth path that fails to return where its angle does.

    Such rows are not independent, as the surrogates take them to be, and any smooth path makes a
    good curve. Its returns are the neighbours in angle that lie far apart among the rows.
    """
    steps, typical, rank = np.diagonal(apart, 1), np.median(apart), np.argsort(angles)
    if np.mean(steps < typical) < 0.5 + 1.5 / math.sqrt(len(rank)):  # three standard errors
        return False
    pairs = np.stack([rank, np.roll(rank, 1)])
    pairs = pairs[:, np.ptp(pairs, axis=0) > len(rank) / 8]
    if not pairs.size:
        return True
    if np.median(steps) > typical / 2:
        # Among many features even a faint likeness of neighbours traces out a curve.
        near, back = (typical**2 - np.median(d) ** 2 for d in (steps, apart[*pairs]))
        return bool(back < near / 10)
    strides = np.maximum(np.r_[steps, steps[-1]], np.quantile(steps, 0.9))[pairs].max(axis=0)
    # Many laps may drift apart a little, but a single one has only its ends to show.
    if pairs.shape[1] <= len(rank) / 2:
        return bool(np.any(apart[*pairs] > 2 * strides))
    return bool(np.mean(apart[*pairs] > np.maximum(2 * strides, typical / 2)) >= 0.5)


def _gain_of_clusters(cloud: Cloud, best: Candidate, clusters: int) -> float:
    """That of so many clusters, from cuts of the curve."""
    cuts = (np.floor(best.angles * (clusters / (2 * np.pi)) + offset / 3) for offset in range(3))
    weights = [np.eye(clusters)[cut.astype(int) % clusters] for cut in cuts]
    return _gain_of_rival(cloud, best.size, np.eye(clusters)[:, 1:], weights, even=False)


def _gain_of_folds(cloud: Cloud, best: Candidate) -> float:
    """That of an open path, from folding the curve in two about one axis or another."""
    nodes = curves.grid(search.NODES // 2)
    basis = curves.waves(nodes, min(best.order + 2, 2 * best.order))[:, ::2]
    weights = [curves.weights_at(best.angles + axis * np.pi / 6, len(nodes)) for axis in range(6)]
    return _gain_of_rival(cloud, best.size, basis, weights, even=True)


def _lead_of_paths(cloud: Cloud, best: Candidate) -> float:
    """Of the curve cut open over itself, refitted alike. It sees a leap that loud noise hides."""
    nodes, closed = search.NODES, curves.basis(search.NODES, best.order)
    basis = curves.waves((np.arange(nodes) + 0.5) * np.pi / nodes, 2 * best.order)[:, ::2]
    weights = [curves.weights_at(best.angles + cut * np.pi / 6, nodes) for cut in range(12)]
    gain = functools.partial(_gain_of_rival, cloud, best.size, even=True)
    return gain(basis, weights) - gain(closed, weights[:1])


def _gain_of_rival(
    cloud: Cloud, size: int, basis: np.ndarray, guesses: list[np.ndarray], *, even: bool
) -> float:
    """By the same criterion as a cycle's. Unless the nodes are `even`, their shares are learned."""
    scores, ridge, gains = cloud.scores[:, :size], np.full(basis.shape[1], 1e-3), []
    freedom = len(scores) - cloud.member.shape[1] - 1 - len(ridge)
    for weights in guesses:
        for _ in range(10):
            curve = curves.regress(scores, cloud.member, weights, basis, ridge)
            logs = curves.log_student(curves.leave_out(scores, curve, basis), size, freedom)
            prior = 0 if even else np.log(len(basis) * weights.mean(axis=0) + 1e-9)
            weights, marginals = curves.normalised_weights(logs + prior)
        gains.append(search.gain(marginals.sum(), cloud, size, len(ridge)))
    return max(gains)


def _p_value(
    rng: np.random.Generator,
    cloud: Cloud,
    merit: float,
    order: int | None,
    tick: Callable[[], object],
) -> float:
    """Among random rotations of the data across samples, which keep its covariance."""
    rivals: list[float] = []
    while len(rivals) < _SURROGATES and sum(rival >= merit for rival in rivals) < 2:
        noise = centred(rng.standard_normal(cloud.scores.shape), cloud.member)
        surrogate = cloud._replace(scores=np.linalg.qr(noise)[0] * len(noise) ** 0.5)
        rivals.append(search.search(rng, surrogate, order)[0].merit)
        tick()
        # The best of a search has an exponential tail. Its scale is estimated, and so is uncertain.
        lead = max(merit - np.mean(rivals), 0) / (np.std(rivals) + 1)
        if (
            len(rivals) >= _LEAST_SURROGATES
            and merit > max(rivals)
            and (1 + lead / len(rivals)) ** -len(rivals) < 1e-3
        ):
            return 1 / (_SURROGATES + 1)
    return (1 + sum(rival >= merit for rival in rivals)) / (1 + len(rivals))
