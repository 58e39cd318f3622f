"""Maximum likelihood on a circle or torus: summarise a weighted sample, then match its moments."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tsa_jax.core.arrays import as_floats, batch_shape
from tsa_jax.core.integers import Vectors
from tsa_jax.core.pytrees import register
from tsa_jax.core.scaling import inverse_scale
from tsa_jax.core.trigonometry import chord, principal, wrap
from tsa_jax.distributions.matching import match_chords, spread_of
from tsa_jax.special import quadrature


@dataclasses.dataclass(frozen=True)
class Fit:
    """It unpacks as (eta, converged). The other fields are NaN wherever `converged` is False."""

    eta: Array
    converged: Array
    log_likelihood: Array  # of the whole sample, in which a weight is a count
    covariance: Array  # of the flattened eta: the inverse of the sample's Fisher information

    def __getitem__(self, index: int) -> Array:
        return (self.eta, self.converged)[index]


register(Fit, name="Fit")


def fit(angles: ArrayLike, weights: ArrayLike | None, harmonics: Vectors) -> Fit:
    """For angles of shape (..., N, R)."""
    angles, shares, count = _weighed(angles, weights)
    axes, k = jnp.unstack(angles, axis=-1), np.array(harmonics, angles.dtype)
    centre, chords = _summarise(axes, shares, k)
    eta, mean_log, inverse = match_chords(chords, harmonics)
    back = quadrature.phases(-centre, k)

    def turned_rows(matrix: Array) -> Array:
        pairs = matrix.reshape(*matrix.shape[:-1], -1, 2)
        return quadrature.turn(pairs, back[..., None, :]).reshape(matrix.shape)

    converged = jnp.isfinite(eta).all(axis=(-2, -1))
    covariance = turned_rows(turned_rows(inverse).mT) / count[..., None, None]
    return Fit(quadrature.turn(eta, back), converged, count * mean_log, covariance)


def _weighed(angles: ArrayLike, weights: ArrayLike | None) -> tuple[Array, Array, Array]:
    """The angles; the share of each, which is NaN for a negative weight; and the total weight."""
    if weights is None:
        (angles,) = as_floats(angles=angles)
        count = jnp.array(angles.shape[-2], angles.dtype)
        return angles, 1 / count[None], count
    angles, weights = as_floats(angles=angles, weights=weights)
    shape = batch_shape(angles=angles.shape[:-1], weights=weights.shape)
    weights = jnp.broadcast_to(weights, shape)
    # An angle of no weight may be a fill value, but a real one still gives its weight a gradient.
    angles = jnp.where((weights == 0)[..., None] & ~jnp.isfinite(angles), 0, angles)
    scaled = weights * inverse_scale(weights.max(axis=-1, keepdims=True))
    shares = jnp.where(scaled >= 0, scaled, jnp.nan) / scaled.sum(axis=-1, keepdims=True)
    return angles, shares, weights.sum(axis=-1)


def _summarise(axes: Sequence[Array], shares: Array, k: np.ndarray) -> tuple[Array, Array]:
    """Each axis's mean direction, held constant, and the mean chord of each harmonic from there.

    The chords are NaN for a bad sample, and for one that plainly has no optimum.
    """

    def mean(values: Array) -> Array:
        return (shares * values).sum(axis=-1)

    centres = [lax.stop_gradient(jnp.arctan2(mean(jnp.sin(s)), mean(jnp.cos(s)))) for s in axes]
    offsets = [wrap(principal(s) - at[..., None]) for s, at in zip(axes, centres, strict=True)]
    phases = sum(own[:, None] * t[..., None, :] for own, t in zip(k.T, offsets, strict=True))
    parts = lax.optimization_barrier(chord(phases))
    chords = jnp.stack([(shares[..., None, :] * part).sum(axis=-1) for part in parts], axis=-1)
    eps, sizes = jnp.finfo(k.dtype).eps, jnp.stack([mean(jnp.abs(s)) for s in axes], axis=-1)
    rounding = (2 * eps * quadrature.phases(sizes, np.abs(k))) ** 2 - 16 * eps * chords[..., 0]
    varied = (spread_of(chords) > rounding).all(axis=-1)
    if len(k) > 1 and np.array_equal(k, 1 + np.arange(len(k))[:, None]):
        varied &= _has_more_points_than(len(k), *lax.stop_gradient((offsets[0], axes[0], shares)))
    return jnp.stack(centres, axis=-1), jnp.where(varied[..., None, None], chords, jnp.nan)


def _has_more_points_than(order: int, offsets: Array, angles: Array, shares: Array) -> Array:
    """Whether no `order` points lie within rounding of all the angles."""
    rounding = 2 * jnp.finfo(offsets.dtype).eps * (jnp.abs(angles) + jnp.abs(offsets))

    def drop_lowest(_: int, left: Array) -> Array:
        point = jnp.where(left, offsets + rounding, jnp.inf).min(axis=-1, keepdims=True)
        apart = jnp.abs(offsets - point)
        return left & (jnp.minimum(apart, 2 * math.pi - apart) > 2 * rounding)

    return lax.fori_loop(0, order, drop_lowest, (shares > 0) & (rounding >= 0)).any(axis=-1)
