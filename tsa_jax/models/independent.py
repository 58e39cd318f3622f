"""The `Model` in which each plane has an angle of its own. `uncoupled` is its public face."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from tsa_jax.core.arrays import Arrays
from tsa_jax.core.gradients import call_with_gradients
from tsa_jax.core.trigonometry import phasor
from tsa_jax.distributions import von_mises
from tsa_jax.distributions.von_mises_density import direction, squared_kappa
from tsa_jax.models import gaussian, plane_major, planes
from tsa_jax.models.protocol import Params
from tsa_jax.special.bessel_series import factor


def posterior(params: Params, x: ArrayLike, y: ArrayLike) -> Array:
    params, pair = gaussian.project_pair(params, x, y)
    return _posterior(params, pair.u, pair.v)


def log_marginal(params: Params, x: ArrayLike, y: ArrayLike) -> Array:
    params, pair = gaussian.project_pair(params, x, y)
    return gaussian.log_total(params, pair, log_inside(params, pair.u, pair.v))


def map_estimate(params: Params, x: ArrayLike, y: ArrayLike) -> Array:
    params, (u, v, *_) = gaussian.project_pair(params, x, y)
    is_flat = plane_major.expand_to(~params.prior.any(axis=1)[None], u)
    u, v = (planes.rescale_if_underflow(params, w, is_flat, axis=(0,)) for w in (u, v))
    return von_mises.mode(_posterior(params, u, v))


def transform(params: Params, angle: ArrayLike, x: ArrayLike) -> Array:
    return planes.transform(params, angle, x, len(params.prior), lambda _, phi: phasor(phi))


def sample(key: Array, params: Params, x: ArrayLike) -> tuple[Array, Array]:
    params, (flat,) = planes.prepare(params, x=x)
    angle_key, noise_key = jax.random.split(key)
    angle = von_mises.sample(angle_key, params.prior, flat.shape[:-1])
    y = gaussian.draw(noise_key, params, phasor(angle), flat)
    return planes.shaped_like(params, x, y), angle


def log_inside(params: Params, u: Array, v: Array) -> Array:
    prior = plane_major.expand_to(params.prior.T, u)
    log_mean = call_with_gradients(_compute_log_mean, prior, u, v, jnp.reciprocal(params.sigma))
    return log_mean + gaussian.log_normal(0.0, params.sigma, 2 * u.shape[1])


def explain(params: Params, u: Array, v: Array) -> tuple[Array, Array]:
    eta = lax.stop_gradient(_posterior(params, u, v))
    return log_inside(params, u, v), lax.complex(*direction(eta[..., 0], eta[..., 1]))


def best_rotation(params: Params, u: Array, v: Array) -> Array:
    c = u.conj() * v
    return lax.complex(*direction(c.real, c.imag))


def log_mean_kernel(params: Params, u: Array, v: Array) -> Array:
    u, v = plane_major.from_complex(u, v)
    prior = plane_major.expand_to(jnp.zeros(u.shape[:2], u.dtype), u)
    return call_with_gradients(_compute_log_mean, prior, u, v, jnp.ones((), u.dtype))


def _compute_log_mean(
    prior: Array, u: Array, v: Array, scale: Array, *, argnums: tuple[int, ...]
) -> tuple[Array, Arrays]:
    """Return log E exp(-scale^2 |v - R u|^2 / 2) under von Mises priors, and its gradients.

    At high concentration log I_0 nearly cancels |u|^2 + |v|^2, so the value is computed from the
    residual at the posterior mode. A diffuse posterior takes 0 as its mode, to be smooth at 0.
    """
    u, v = u * scale, v * scale
    evidence = lax.optimization_barrier(plane_major.multiply_conjugate(u, v))
    eta = prior + evidence
    before, after = _evaluate_von_mises(prior), _evaluate_von_mises(eta)
    mode = eta * after.inverse_kappa
    residual = lax.optimization_barrier(v - plane_major.multiply(mode, u))
    is_diffuse = after.inverse_kappa == 0
    squares = plane_major.dot(residual, residual) + jnp.where(is_diffuse, plane_major.dot(u, u), 0)

    # The prior's log density falls by kappa - parallel from its mode to the posterior's. This
    # form of that difference does not cancel for a concentrated prior.
    parallel = plane_major.dot(mode, prior)
    perpendicular = (evidence[0] * prior[1] - evidence[1] * prior[0]) * after.inverse_kappa
    is_near = (before.kappa > 0) & (parallel > 0)
    denominator = jnp.where(is_near, before.kappa + parallel, 1)
    prior_drop = jnp.where(is_near, perpendicular**2 / denominator, before.kappa - parallel)
    # Without the barrier, the sum would fuse with these terms and store each of their inputs.
    ratio, penalty = lax.optimization_barrier(
        (after.scaled_i0 * (1 / before.scaled_i0), prior_drop + squares / 2)
    )
    value = jnp.sum(jnp.log(ratio) - penalty, axis=0)

    # The gradients in u and v share one residual, so that its rounding cancels in a common scale.
    offset = eta * after.mean_offset
    u_gradient = plane_major.multiply_conjugate(mode, residual) - jnp.where(is_diffuse, u, 0)
    expected_gain = plane_major.dot(offset, evidence)
    gradients = (
        mode + offset - prior * (before.inverse_kappa + before.mean_offset),
        scale * (plane_major.multiply_conjugate(offset, v) + u_gradient),
        scale * (plane_major.multiply(offset, u) - residual),
        lax.optimization_barrier(2 * expected_gain - squares).sum(axis=0) / scale,
    )
    return value, [gradients[index] for index in argnums]


class _VonMisesTerms(NamedTuple):
    """Functions of a natural parameter eta. The first two are 0 for a diffuse density."""

    kappa: Array
    inverse_kappa: Array
    mean_offset: Array  # E(cos s, sin s) = eta (inverse_kappa + mean_offset)
    scaled_i0: Array  # I_0(|eta|) exp(-kappa)


def _evaluate_von_mises(eta: Array) -> _VonMisesTerms:
    terms = factor(lax.optimization_barrier(squared_kappa(eta[0], eta[1])))
    is_concentrated = terms.lead > 0
    inverse_kappa = jnp.where(is_concentrated, 1 / jnp.where(is_concentrated, terms.lead, 1), 0)
    offset = jnp.where(is_concentrated, -terms.shortfall * inverse_kappa**2, terms.ratio_over_x)
    # Without the barrier, XLA would evaluate the series again for each use.
    inverse_kappa, offset = lax.optimization_barrier((inverse_kappa, offset))
    return _VonMisesTerms(terms.lead, inverse_kappa, offset, terms.scaled_i0)


def _posterior(params: Params, u: Array, v: Array) -> Array:
    return params.prior + plane_major.to_pairs(planes.compute_evidence(params, u, v))
