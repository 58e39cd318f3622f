"""The one EM loop, and the one criterion by which its results are compared."""

from typing import NamedTuple

import numpy as np

from tsa_jax.learning.em import beliefs, filters, residuals
from tsa_jax.learning.em.beliefs import Belief, Links, Noise
from tsa_jax.learning.em.sample import Part, Sample

_MOST_STEPS = 60  # far more than any fit that is going somewhere takes
_MOST_WORK = 2**31  # steps times values times planes: a few seconds. Large data gains most at once
_LARGE = 3  # EM undoes a warp by only 1 / (1 + this ratio) in each step
# The criterion is about the log of each plane's signal over its noise, so seldom above 5 a plane.
_ROUGH, _FINE = 0.1, 0.005  # gains that are worth a further step, as shares of it
_STILL = 0.1  # deviations, which add 1% to the variance of an angle


class Fit(NamedTuple):
    filters: np.ndarray  # (D + 1, J), complex
    links: Links
    noise: Noise
    train: Belief
    check: Belief
    patterns: np.ndarray  # like `filters`
    score: float  # the criterion

    def within(self, sample: Sample) -> Sample:
        """The part of a sample that this was fitted to."""
        return sample.first(len(self.train.log), len(self.check.log))

    @property
    def passed(self) -> np.ndarray:
        """The test of a plane."""
        return beliefs.clearly_positive(beliefs.plane_gains(self.check, self.links, self.noise))

    @property
    def evidence(self) -> np.ndarray:
        """Of the training pairs that seem related."""
        u, v, _, related, _ = self.train
        rows = related >= min(np.median(related), 0.5)
        return self.noise.evidence(u, v)[rows] + np.float32(1e-9)

    @property
    def unexplained(self) -> np.ndarray:
        """Each plane's noise, as a share of its variance."""
        return self.noise.variances * self.links.columns / self.check.v.var(axis=0).clip(1e-30)


def criterion(check: Belief, train_v: np.ndarray, links: Links) -> float:
    """The held-out log p(v | u), less that of v under a Gaussian of its own.

    Up to a constant, this is the likelihood of the whole of y when the best Gaussian models the
    rest of it. So it compares any filters, however many, in any metric.
    """
    matrix = filters.covariance(train_v)
    v = filters.as_real(check.v - train_v.mean(axis=0))
    distance = np.sum(np.linalg.inv(matrix) * (v.T @ v)) / len(v)
    constant = np.linalg.slogdet(matrix)[1] + links.columns.sum() * np.log(2 * np.pi)
    return float(check.log.mean(dtype=float) + (distance + constant) / 2)


def fitted(
    sample: Sample,
    planes: np.ndarray,
    links: Links,
    guide: Belief | None = None,
    *,
    train: tuple[np.ndarray, np.ndarray] | None = None,
) -> Fit:
    """These filters, with their noise and beliefs. `train` is u and v, if they are known."""
    noise, check = checked(sample, planes, links, guide)
    return _completed(sample, planes, links, noise, check, train)


def _completed(
    sample: Sample,
    planes: np.ndarray,
    links: Links,
    noise: Noise,
    check: Belief,
    train: tuple[np.ndarray, np.ndarray] | None = None,
) -> Fit:
    u, v = train or filters.coordinates(sample.train, planes)
    belief = beliefs.believe(u, v, links, noise, sample.train.angles)
    patterns = filters.patterns_of(sample.train.y, v)
    sample.tick(score := criterion(check, v, links))
    return Fit(planes, links, noise, belief, check, patterns, score)


def empty(sample: Sample) -> Fit:
    """With no plane yet, for a sample that has its angles."""
    assert sample.train.angles is not None and sample.check.angles is not None
    none, size = np.zeros(0), sample.train.angles.shape[1]
    planes, links = (
        np.zeros((sample.train.x.shape[1], 0), np.complex64),
        Links(np.zeros((0, size), int), none > 0),
    )
    known = beliefs.of_angles(sample.train.angles), beliefs.of_angles(sample.check.angles)
    return Fit(planes, links, Noise(none, none, 0, none, np.zeros(size)), *known, planes, 0)


def started(sample: Sample, planes: np.ndarray, links: Links) -> Fit:
    """`fitted`, with nothing known of the angles."""
    u, v = filters.coordinates(sample.check, planes)
    return _completed(
        sample, planes, links, *beliefs.from_scratch(u, v, links, sample.check.angles)
    )


def checked(
    sample: Sample, planes: np.ndarray, links: Links, guide: Belief | None
) -> tuple[Noise, Belief]:
    """The noise of some filters on the checked pairs, starting from the angles of a `guide`."""
    u, v = filters.coordinates(sample.check, planes)
    if guide is None:
        noise = beliefs.first_noise(u, v, links)
    else:
        turns, _, _, phasors, peak = guide.posterior[1:]
        if peak is not None and links.frequencies is not None:
            turns = peak.turns(links.frequencies)
        noise = beliefs.measure(u, v, links, turns, guide.related, phasors)
    return beliefs.settle(u, v, links, noise, sample.check.angles, steps=1)


def step(sample: Sample, fit: Fit, roughly: bool = False) -> Fit:
    follow, precisions = following(sample, fit) if not roughly else None, 1 / fit.noise.variances
    planes, u, v = residuals.lowered(
        sample.train,
        fit.filters,
        fit.train,
        residuals.keeping_patterns(fit.filters, fit.patterns, fit.links),
        effort=residuals.ROUGH if roughly or _steps_afforded(sample, fit) == 1 else residuals.FINE,
        precisions=precisions if follow else None,
        follow=follow,
    )
    if not follow and (beliefs.is_narrow(fit.noise) or fit.links.frequencies is None):
        mix = residuals.unmixing(u, v, fit.links, fit.train)
        planes, u, v = planes @ mix, u @ mix, v @ mix
    mix = filters.separation(v, fit.links, fit.train.misses(u, v))
    guide = relocated(sample, fit, planes) if follow else fit.check
    return fitted(sample, planes @ mix, fit.links, guide, train=(u @ mix, v @ mix))


def relocated(sample: Sample, fit: Fit, planes: np.ndarray) -> Belief:
    """A guide for filters that have moved the angles. The old angles would pass for noise."""
    return beliefs.believe(*filters.coordinates(sample.check, planes), fit.links, fit.noise)


def angles_follow(sample: Sample, fit: Fit) -> bool:
    """A large mean fixes the angles sharply, but only up to a warp that filters can make up for."""
    return sample.train.angles is None and has_large_mean(fit)


def following(sample: Sample, fit: Fit) -> residuals.Map | None:
    if not angles_follow(sample, fit):
        return None
    return residuals.follower(fit.train, fit.links, 1 / fit.noise.variances)


def without_means(part: Part, belief: Belief) -> Part:
    """x less its mean, and y less the smooth curve that this mean traces as it turns."""
    posterior, weights = belief.posterior, belief.related[:, None].astype(float)
    assert posterior.peak is not None
    turns = np.unique(posterior.best, axis=1)
    waves = np.hstack([turns, *(turns * angle[:, None] for angle in posterior.peak.mode.T)])
    basis = np.c_[np.ones(len(waves)), filters.as_real(waves)]
    curve = np.linalg.lstsq(basis.T @ (weights * basis), (weights * basis).T @ part.y, 1e-6)[0]
    x = part.x - (weights * part.x).sum(axis=0) / weights.sum()
    return Part(x.astype(np.float32), (part.y - basis @ curve).astype(np.float32), part.angles)


def has_large_mean(fit: Fit) -> bool:
    """Whether the mean of x says far more of the angles than all the rest of x does."""
    if (table := fit.links.frequencies) is None:
        return False
    u, weights = fit.train.u[:512], (table**2).sum(axis=1) / fit.noise.variances
    return bool(np.abs(u.mean(axis=0)) ** 2 @ weights > _LARGE * u.var(axis=0) @ weights)


def converge(sample: Sample, fit: Fit, *, roughly: bool = False) -> Fit:
    """Steps, while the criterion gains more than a small share of itself.

    It hardly sees a warp. So where the angles follow, steps go on while they move and it holds.
    """
    for _ in range(_steps_afforded(sample, fit)):
        last, fit = fit, step(sample, fit, roughly)
        slack = (_ROUGH if roughly else _FINE) * abs(last.score)
        slack += beliefs.SETTLED * len(fit.links.real)
        if not roughly and fit.score > last.score - slack and angles_follow(sample, last):
            if _moved(last.check, fit.check) < _STILL:
                return fit
        elif not fit.score > last.score + slack:
            break
    return fit if fit.score > last.score else last


def _moved(before: Belief, after: Belief) -> float:
    """How far a typical pair's angles have, in their own deviations."""
    assert before.posterior.peak is not None and after.posterior.peak is not None
    (first, _), (second, spread) = before.posterior.peak, after.posterior.peak
    return float(np.median(np.abs(second - first) / np.sqrt(np.diagonal(spread, 0, 1, 2))))


def _steps_afforded(sample: Sample, fit: Fit) -> int:
    return int(np.clip(_MOST_WORK // (sample.train.x.size * len(fit.links.real)), 1, _MOST_STEPS))


def subset(sample: Sample, fit: Fit, chosen: np.ndarray) -> Fit:
    """With only the planes that have these numbers."""
    if np.array_equal(chosen, np.arange(len(fit.links.real))):
        return fit
    train = fit.train.u.take(chosen, 1), fit.train.v.take(chosen, 1)
    links, guide = fit.links.take(chosen), guide_for(fit, chosen)
    return fitted(sample, fit.filters[:, chosen], links, guide, train=train)


def guide_for(fit: Fit, chosen: np.ndarray) -> Belief:
    """What a fit knows of the angles of some of its planes, on the checked pairs."""
    if fit.links.frequencies is not None:
        return fit.check
    turns = fit.check.posterior.turns.take(chosen, 1)
    return fit.check._replace(posterior=fit.check.posterior._replace(turns=turns, phasors=turns))


def pruned(sample: Sample, fit: Fit) -> Fit | None:
    """Without the planes that fail the test, if any is left."""
    passed = np.flatnonzero(fit.passed)
    return subset(sample, fit, passed) if len(passed) else None


def strengths(sample: Sample, fit: Fit) -> np.ndarray:
    """The variance of y that each plane explains, in the units of the data."""
    return variances(sample, fit.patterns, fit.train.v) * np.maximum(1 - fit.unexplained, 0)


def by_loudness(sample: Sample, fit: Fit) -> np.ndarray:
    """The mix of planes that turn alike whose patterns are orthogonal, in the units of the data."""
    moments = filters.as_real(fit.patterns) @ filters.covariance(fit.train.v).astype(np.float32)
    raw = filters.as_complex(sample.frame.patterns_out(moments))
    return filters.separation(fit.train.v, fit.links, raw)


def variances(sample: Sample, patterns: np.ndarray, v: np.ndarray) -> np.ndarray:
    """That of y in each plane, in the units of the data."""
    lengths = np.square(sample.frame.patterns_out(filters.as_real(patterns))).sum(axis=0)
    return (lengths * filters.as_real(v[:2048]).var(axis=0)).reshape(-1, 2).sum(axis=1)
