"""The density whose moments are those of a sample, which is the one of highest likelihood."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import Arrays, matmul
from tsa_jax.core.gate import standard_promotion
from tsa_jax.core.integers import Vectors
from tsa_jax.core.linear import damped_solve
from tsa_jax.special.bessel_series import factor
from tsa_jax.special.quadrature import over

_MOST_STEPS = 1000
_RISING = 0.1  # where there is no optimum, log p gains about 1/2 for each e-fold rise of eta


def match_chords(target: Array, harmonics: Vectors) -> tuple[Array, Array, Array]:
    """The eta with these mean chords, (..., M, 2); its mean log density; its inverse Fisher matrix.

    Each is NaN where rounding hides it.
    """
    if len(harmonics) == 1:
        eta, mean_log, inverse = _match_one(target[..., 0, :])
    else:
        several = functools.partial(_match_several, harmonics)
        flat = target.reshape(*target.shape[:-2], 2 * len(harmonics))
        eta, mean_log, inverse = jnp.vectorize(several, signature="(n)->(n),(),(n,n)")(flat)
    return eta.reshape(target.shape), mean_log - over(harmonics).log_volume, inverse


def spread_of(chords: Array) -> Array:
    """1 - R^2, where R is the mean resultant length."""
    return -chords[..., 0] * (2 + chords[..., 0]) - chords[..., 1] ** 2


def _match_one(target: Array) -> tuple[Array, Array, Array]:
    mean, spread = target + np.array([1, 0], target.dtype), spread_of(target)[..., None]
    ratio, slope = jax.jvp(_kappa_over_length, (spread,), (jnp.ones_like(spread),))
    parts = factor(ratio**2 * (1 - spread))
    along = 2 * (slope * mean)[..., None] * mean[..., None, :]
    inverse = ratio[..., None] * np.eye(2, dtype=target.dtype) - along
    return mean * ratio, -(parts.log_rest + parts.shortfall)[..., 0], inverse


def _kappa_over_length(spread: Array) -> Array:
    """kappa / R, where the mean resultant length R has 1 - R^2 = spread. Smooth at R = 0."""
    length_squared = 1 - spread

    def mismatch(ratio: Array) -> Array:
        parts = factor(ratio**2 * length_squared)
        short = parts.deficit
        sharp = jnp.where(parts.lead > 0, short * (2 - short), 1) / spread
        return jnp.log(jnp.where(parts.lead > 0, sharp, ratio * parts.ratio_over_x))

    def newton(_: int, ratio: Array) -> Array:
        value, slope = jax.jvp(mismatch, (ratio,), (ratio,))
        return ratio * jnp.exp(-value / slope)

    # The start is within 7% of the root, so these steps converge the derivatives as well.
    return lax.fori_loop(0, 5, newton, (1 + spread) / spread)


def _match_several(harmonics: Vectors, target: Array) -> tuple[Array, Array, Array]:
    eta, log_mean, fisher = _solve(harmonics, target)
    inverse = jnp.linalg.inv(fisher)
    resolved = _floor(target) * jnp.abs(inverse).max() < 0.1
    return eta, matmul(eta, target) - log_mean, inverse * jnp.where(resolved, 1, jnp.nan)


def _floor(chords: Array) -> Array:
    """Harmonics of concentrated data are nearly collinear, and smaller variances are rounding."""
    return jnp.finfo(chords.dtype).eps * jnp.abs(chords).max()


class _Point(NamedTuple):
    eta: Array
    log_mean: Array
    fisher: Array
    loss: Array
    step: Array  # Newton's
    decrement: Array  # twice the gain in mean log-likelihood that the step promises
    matched: Array


def _visit(harmonics: Vectors, eta: Array, target: Array) -> _Point:
    log_mean, chords, fisher = over(harmonics).cumulants(eta)
    residual, floor = target - chords, _floor(chords)
    step, loss = damped_solve(fisher, residual, floor), log_mean - matmul(eta, target)
    worst = jnp.max(jnp.abs(residual) / jnp.sqrt(jnp.maximum(jnp.diag(fisher), floor)))
    matched = (worst < jnp.finfo(eta.dtype).eps ** (1 / 3)) & (matmul(eta, residual) < _RISING)
    return _Point(eta, log_mean, fisher, loss, step, matmul(step, residual), matched)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@standard_promotion()
def _solve(harmonics: Vectors, target: Array) -> tuple[Array, ...]:
    """Newton's method with backtracking, until rounding hides any further gain."""
    eps = float(jnp.finfo(target.dtype).eps)

    def attempt(state: tuple[_Point, Array, Array]) -> tuple[_Point, Array, Array]:
        best, length, tries = state
        trial = _visit(harmonics, best.eta + length * best.step, target)
        noise = eps * (4 + matmul(jnp.abs(best.eta), jnp.abs(target)))
        gain = jnp.nan_to_num(best.loss - trial.loss, nan=-jnp.inf)
        # Near the optimum the loss is flat to rounding, and the decrement is the better judge.
        closer = (gain > -4 * noise) & (trial.decrement < best.decrement / 2)
        accept = closer | (gain > noise + length * best.decrement / 10)
        shorter = jnp.where(length * best.decrement > noise, length / 2, 0)
        best = jax.tree.map(lambda new, old: jnp.where(accept, new, old), trial, best)
        return best, jnp.where(accept, jnp.minimum(4 * length, 1), shorter), tries + 1

    zeros, one = jnp.zeros_like(target), jnp.ones((), target.dtype)
    start = _Point(zeros, one, jnp.diag(zeros), one * jnp.inf, zeros, one, one < 0)
    state = start, one * jnp.isfinite(target).all(), jnp.int32(0)
    found = lax.while_loop(lambda s: (s[1] > 0) & (s[2] < _MOST_STEPS), attempt, state)[0]
    return tuple(jnp.where(found.matched, field, jnp.nan) for field in found[:3])


@_solve.defjvp
@standard_promotion()
def _solve_jvp(harmonics: Vectors, primals: Arrays, tangents: Arrays) -> tuple[tuple, tuple]:
    eta, _, fisher = found = _solve(harmonics, *primals)
    change = jnp.linalg.solve(fisher, *tangents)
    _, (log_change, _, fisher_change) = jax.jvp(over(harmonics).cumulants, (eta,), (change,))
    return found, (change, log_change, fisher_change)
