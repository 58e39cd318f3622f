"""Given the coordinates u and v of pairs: the E-step, the noise, and the one test of a plane."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tsa_jax.learning.em import angles
from tsa_jax.models.planes import power

_LEAST_VARIANCE = 2e-7  # of the noise, as a share of the signal's: float32 resolves no less
_FIRST_SHARE = 0.1  # of unrelated pairs, which EM soon forgets
# EM never leaves a share of 0. Above a half, a model that suits only some pairs would look right.
_SHARES = 1e-4, 0.5
_BORROWED = 30  # typical pairs, which keep the moments of unrelated ones from closing in on a few
_SURE = 2.0  # standard errors of a gain in likelihood, which are four of the correlation behind it
_NARROW = 0.6  # the concentration of a prior from which the angles leave part of a turn empty
SETTLED = 1e-3  # nats a pair and plane. That much is 0.05% of the error in an angle


class Links(NamedTuple):
    """What turns each coordinate."""

    frequencies: np.ndarray | None  # (J, R), or None if each plane has its own angle
    real: np.ndarray  # (J,): a line, which stands still or flips sign, and has no imaginary part

    @property
    def columns(self) -> np.ndarray:
        return (2 - self.real).astype(np.float32)

    @property
    def still(self) -> np.ndarray:
        return self.real if self.frequencies is None else np.abs(self.frequencies).sum(axis=1) == 0

    @property
    def used(self) -> np.ndarray:
        """Which of the 2J real columns are not empty."""
        return np.stack([np.ones_like(self.real), ~self.real], axis=1).ravel()

    def joined(self, other: "Links") -> "Links":
        tables = self.frequencies, other.frequencies
        table = (
            None if tables[0] is None or tables[1] is None else np.vstack([tables[0], tables[1]])
        )
        return Links(table, np.r_[self.real, other.real])

    def take(self, chosen: np.ndarray) -> "Links":
        table = None if self.frequencies is None else self.frequencies[chosen]
        return Links(table, self.real[chosen])


class Noise(NamedTuple):
    gains: np.ndarray  # (J,)
    variances: np.ndarray  # (J,), of each real column
    unrelated: float
    moments: np.ndarray  # (2, 2J): the mean and variance of each real column of an unrelated v
    prior: np.ndarray  # of each angle

    def evidence(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        return u.conj() * v * (self.gains / self.variances)


class Belief(NamedTuple):
    """What the E-step knows of some pairs."""

    u: np.ndarray
    v: np.ndarray
    posterior: angles.Posterior
    related: np.ndarray  # (N,): the chance that each is
    log: np.ndarray  # (N,): log p(v | u)

    def misses(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """What these turns leave of other coordinates, for the pairs that seem related."""
        return (v - self.posterior.turns * u) * np.sqrt(self.related[:, None])


def is_narrow(noise: Noise) -> bool:
    return bool(np.abs(noise.prior).max() > _NARROW)


def of_angles(known: np.ndarray) -> Belief:
    """Before there is any plane, for pairs whose angles are known."""
    none, ones = np.zeros((len(known), 0), np.complex64), np.ones(len(known), np.float32)
    posterior = angles.given(known, np.zeros((0, known.shape[1]), int))
    return Belief(none, none, posterior, ones, 0 * ones)


def believe(
    u: np.ndarray, v: np.ndarray, links: Links, noise: Noise, known: np.ndarray | None = None
) -> Belief:
    if links.frequencies is None:
        posterior = angles.free(noise.evidence(u, v), ~links.real, noise.prior)
    elif known is None:
        posterior = angles.tied(noise.evidence(u, v), links.frequencies, noise.prior)
    else:
        posterior = angles.given(known, links.frequencies)
    misses = power(v - noise.gains * posterior.best * u) @ (0.5 / noise.variances)
    related = posterior.log_mass - misses - links.columns @ np.log(2 * np.pi * noise.variances) / 2
    mean, variance = noise.moments
    otherwise = np.square(v.view(np.float32) - mean) @ (-0.5 / variance * links.used)
    otherwise -= links.used @ np.log(2 * np.pi * variance) / 2
    first = related + math.log1p(-noise.unrelated)
    log = np.logaddexp(first, otherwise + math.log(noise.unrelated or 1e-300))
    return Belief(u, v, posterior, np.exp(np.maximum(first - log, -20)), log)


def measure(
    u: np.ndarray,
    v: np.ndarray,
    links: Links,
    turns: np.ndarray,
    related: np.ndarray | None = None,
    phasors: np.ndarray | None = None,
    alike: bool = False,
) -> Noise:
    """The likeliest noise, given each plane's mean turn, and the rest of a belief if there is one.

    Planes that are `alike` have a gain of 1 and share their level, as in the paper.
    """
    related = np.full(len(u), 1 - _FIRST_SHARE, np.float32) if related is None else related
    weights, columns = related / related.sum(), v.view(np.float32)
    gains = np.maximum(weights @ ((turns * u).conj() * v).real, 0) / (weights @ power(u) + 1e-30)
    gains, spread = np.ones_like(gains) if alike else gains, columns.var(axis=0)
    least = _LEAST_VARIANCE * (spread[::2] + spread[1::2]) / links.columns + 1e-30
    variances = np.maximum(weights @ residuals(u, v, turns, gains) / links.columns, least)
    if alike:
        variances[:] = np.average(variances, weights=links.columns)
    strays = 1 - related + _BORROWED / len(u)
    mean = strays @ columns / strays.sum()
    moments = np.stack([mean, strays @ np.square(columns - mean) / strays.sum() + least.repeat(2)])
    share = float(np.clip(1 - related.mean(), *_SHARES))
    size = len(gains) if links.frequencies is None else links.frequencies.shape[1]
    typical = np.zeros(size, complex) if phasors is None else weights.astype(float) @ phasors
    return Noise(gains, variances, share, moments, angles.with_mean(typical))


def remeasure(belief: Belief, links: Links, alike: bool = False) -> Noise:
    u, v, posterior, related = belief[:4]
    return measure(u, v, links, posterior.turns, related, posterior.phasors, alike)


def settle(
    u: np.ndarray,
    v: np.ndarray,
    links: Links,
    noise: Noise,
    known: np.ndarray | None = None,
    *,
    steps: int = 100,
    measured: Callable[[Belief, Links], Noise] = remeasure,
    enough: float = SETTLED / 10,
) -> tuple[Noise, Belief]:
    """EM on the noise alone."""
    belief = believe(u, v, links, noise, known)
    for _ in range(steps):
        last, noise = belief.log.mean(), measured(belief, links)
        belief = believe(u, v, links, noise, known)
        if belief.log.mean() - last < enough * u.shape[1]:
            break
    return noise, belief


def from_scratch(
    u: np.ndarray, v: np.ndarray, links: Links, known: np.ndarray | None = None
) -> tuple[Noise, Belief]:
    """`settle`, with no guide. At first every pair is related, or one poor plane would lose all."""
    noise = remeasure(
        believe(u, v, links, first_noise(u, v, links)._replace(unrelated=0), known), links
    )
    return settle(u, v, links, noise._replace(unrelated=_FIRST_SHARE), known)


def first_noise(u: np.ndarray, v: np.ndarray, links: Links) -> Noise:
    """With no angles yet, as if each plane turned by just what it shows."""
    return measure(u, v, links, np.where(links.real, 1, angles.cis(np.angle(u.conj() * v))))


def residuals(u: np.ndarray, v: np.ndarray, turns: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """The expected |v - g exp(i phi) u|^2."""
    u = gains * u
    return power(v - turns * u) + power(u) * np.maximum(1 - power(turns), 0)


def plane_gains(belief: Belief, links: Links, noise: Noise) -> np.ndarray:
    """For each pair and plane, (N, J), the log-likelihood that turning gains.

    The rival of a plane is the regression of its v on its u, and that of a line is its mean.
    """
    weights = belief.related / belief.related.sum()
    u, v = (w - weights @ w for w in (belief.u, belief.v))
    left = v - u * (~links.real * (weights @ (u.conj() * v)) / (weights @ power(u) + 1e-30))
    energy, lopsided = weights @ power(left) + 1e-15, ~links.real * (weights @ left**2)
    area = np.maximum(energy**2 - power(lopsided), _LEAST_VARIANCE * energy**2)
    distances = (energy * power(left) - (lopsided.conj() * left**2).real) / area
    rival = links.columns / 2 * (distances + np.log(np.sqrt(area) / links.columns))
    misses = residuals(belief.u, belief.v, belief.posterior.turns, noise.gains) / noise.variances
    own = (misses + links.columns * np.log(noise.variances)) / 2 + belief.posterior.cost
    return belief.related[:, None] * (rival - own)


def clearly_positive(values: np.ndarray, errors: float = _SURE) -> np.ndarray:
    """Whether the mean over the first axis is, by this many standard errors."""
    return values.mean(axis=0) > errors * values.std(axis=0) / math.sqrt(len(values))
