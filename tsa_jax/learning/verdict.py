"""Whether a model explains what turns, judged on pairs that share no example with its training."""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import gammaln

from tsa_jax.learning.assembly.noise import coordinates, linked
from tsa_jax.learning.em import beliefs
from tsa_jax.learning.em.beliefs import Belief, Links, Noise
from tsa_jax.learning.em.filters import as_real, through
from tsa_jax.learning.em.sample import Part, Sample
from tsa_jax.learning.search import conserved
from tsa_jax.models import Params

REASONS = {
    "still": "no plane turns from x to y. Check that y[i] is a transformed x[i]",
    "linear": "one fixed linear map from x to y does as well as a turn by each pair's own angle",
    "shuffled": "shuffled pairs fit as well as true ones, and the examples lie on no single cycle",
    "more": "some planes turn independently of these angles. Try fit_multiparameter with more",
    "unexplained": "the pairs keep lengths far better than this model predicts them. Either its "
    "planes or frequencies are wrong, or the transformations do not commute",
}
_SURE = 4.0  # standard errors by which the model must win
_MOST_PAIRS = 2049  # with which a gain of 0.1 nats a pair is clear
_MOST_PLANES = 8  # that are tested. Their regression already has 400 coefficients
_PAIRS_PER_PLANE = 16  # with fewer, that regression would fit anything
_TAILS = 3, 8, 1000  # degrees of freedom of its noise
_ROUGH = 0.1  # noise in the cleanest plane, as a share of its motion, that needs an explanation
_EXACT = 0.005  # of its variance. Interpolation alone turns a plane out of step by this much
_MANY = 0.4  # unrelated pairs, which need one too. Fewer may only be the tails of the noise
_FAR_BETTER = 2.5  # noise in x as well as y accounts for a factor of 2 at most


def failed_test(
    rng: np.random.Generator, params: Params, sample: Sample, on_cycle: Callable[[], bool]
) -> str | None:
    """The first key of `REASONS` that applies, but for "more", which only a search can tell."""
    rows = sample.pairs.held_out[:: 1 + len(sample.pairs.held_out) // _MOST_PAIRS]
    held, links = Part(*sample.pairs.read(rows)), linked(params)[1]
    # A regression can learn a handful of examples by heart, in however many pairs they come.
    distinct = min(len(rows), len(np.unique(sample.pairs.examples(rows))))
    u, v = coordinates(params, held.x), coordinates(params, held.y)
    moving = ~links.still & (True if params.gains is None else np.asarray(params.gains) > 0)
    if not moving.any():
        return "still"
    u, v, links = u.compress(moving, 1), v.compress(moving, 1), links.take(moving)
    noise, belief = beliefs.from_scratch(u, v, links, held.angles)
    variances = noise.variances.mean() if params.levels is None else noise.variances
    claimed = np.min(2 * variances / (np.minimum(v.var(axis=0), (v - u).var(axis=0)) + 1e-30))
    claimed += noise.unrelated * (noise.unrelated > _MANY)
    order = np.argsort(-beliefs.plane_gains(belief, links, noise).mean(axis=0))
    if len(best := order[: np.clip(distinct // _PAIRS_PER_PLANE, 2, _MOST_PLANES)]) < len(order):
        u, v, links = u.take(best, 1), v.take(best, 1), links.take(best)
        noise, belief = beliefs.from_scratch(u, v, links, held.angles)
    if not beliefs.clearly_positive(over_regression(belief, noise, distinct), _SURE):
        return "linear"
    if held.angles is not None:
        return None
    if not beliefs.clearly_positive(over_shuffled(rng, belief, links, noise), _SURE):
        return None if on_cycle() else "shuffled"
    # With an angle of its own, a plane is left only its true noise.
    own = beliefs.from_scratch(u, v, links._replace(frequencies=None))[0].variances
    if np.mean(np.log(noise.variances / (own + _EXACT * v.var(axis=0)))) > math.log(_FAR_BETTER):
        return "unexplained"
    if claimed > _ROUGH and _FAR_BETTER * least_leak(rng, params, sample) < claimed:
        return "unexplained"
    return None


def over_regression(belief: Belief, noise: Noise, distinct: int) -> np.ndarray:
    """Each pair's log-likelihood, over that of a linear regression of v on u with heavy tails."""
    x, y = (as_real(w - w.mean(axis=0)).astype(float) for w in (belief.u, belief.v))
    x, size = np.c_[x / (x.std(axis=0) + 1e-30), np.ones(len(x))], y.shape[1]
    unrelated = belief.log + np.log(np.maximum(1 - belief.related, 1e-30))
    rivals = []
    for tail in _TAILS:
        weights = belief.related[:, None].astype(float)
        for _ in range(4):
            left = y - x @ np.linalg.lstsq(x.T @ (weights * x), x.T @ (weights * y))[0]
            scatter = left.T @ (weights * left) / weights.sum() + np.diag(
                1e-7 * y.var(axis=0) + 1e-30
            )
            distances = np.sum(left @ np.linalg.inv(scatter) * left, axis=1)
            weights = (belief.related * (tail + size) / (tail + distances))[:, None]
        log = gammaln((tail + size) / 2) - gammaln(tail / 2) - size / 2 * math.log(tail * math.pi)
        log -= (np.linalg.slogdet(scatter)[1] + (tail + size) * np.log1p(distances / tail)) / 2
        rivals.append(np.logaddexp(log + math.log1p(-noise.unrelated), unrelated))
    # Both were fitted to these pairs, and each parameter flatters by half a nat in all.
    return belief.log - max(rivals, key=np.mean) + 1.5 * size * (size - 1) / (2 * distinct)


def over_shuffled(
    rng: np.random.Generator, belief: Belief, links: Links, noise: Noise
) -> np.ndarray:
    """Under a flat prior, so that pairs from one orbit gain nothing by being near each other."""
    flat = noise._replace(prior=0 * noise.prior)
    true, shuffled = (
        beliefs.believe(belief.u, v, links, flat).log for v in (belief.v, rng.permutation(belief.v))
    )
    return true - shuffled


def least_leak(rng: np.random.Generator, params: Params, sample: Sample) -> float:
    """That of the best conserved form, in and around the model's first planes; or a little more."""
    size, width = sample.pairs.dimension, conserved.width_for(len(sample.train.x))
    span = np.eye(size + 1, size, dtype=np.float32)
    if size > width:
        own = through(params.metric, np.asarray(params.basis)[:, : width // 4 * 2])
        own = sample.frame.filters_in(own, np.zeros(own.shape[1]))
        loudest = np.pad(sample.frame.whitening.axes[:, : width - own.shape[1]], ((0, 1), (0, 0)))
        span = np.hstack([own / np.linalg.norm(own, axis=0), loudest])
    span = conserved.narrowed(rng, sample.train.y, span, width)
    train, check = (part.mapped(lambda rows: rows @ span) for part in (sample.train, sample.check))
    form = conserved.conserved_forms(rng, train.x, train.y, 1)[0]
    return conserved.leak(form, check.x, check.y) * (1 + 6 / math.sqrt(len(check.x)))
