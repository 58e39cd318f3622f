"""The `Model` whose planes share R angles. `coupled` and `multiparameter` are its public faces."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tsa_jax.core.arrays import Arrays, einsum, safe_sqrt
from tsa_jax.core.gradients import call_with_gradients
from tsa_jax.core.integers import Vectors
from tsa_jax.core.platforms import anywhere
from tsa_jax.core.trigonometry import chord, wrap
from tsa_jax.models import gaussian, plane_major, planes
from tsa_jax.models.protocol import TiedParams
from tsa_jax.special.quadrature import over, phases


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trainable(TiedParams):
    """Checked parameters with the frequencies as data, so that one compiled program serves many."""

    basis: Array
    sigma: Array | float
    prior: Array
    frequencies: Array
    harmonics: Vectors = dataclasses.field(default=(), metadata={"static": True})
    sigma_outside: Array | None = None


def check_plane_count(params: TiedParams, count: int) -> None:
    if len(params.frequencies) != count:
        raise ValueError(
            f"frequencies has {len(params.frequencies)} entries, but basis has {count} planes"
        )


def posterior(params: TiedParams, x: ArrayLike, y: ArrayLike) -> Array:
    params, pair = gaussian.project_pair(params, x, y)
    return _posterior(params, pair.u, pair.v)


def log_marginal(params: TiedParams, x: ArrayLike, y: ArrayLike) -> Array:
    params, pair = gaussian.project_pair(params, x, y)
    return gaussian.log_total(params, pair, log_inside(params, pair.u, pair.v))


def map_estimate(params: TiedParams, x: ArrayLike, y: ArrayLike) -> Array:
    params, (u, v, *_) = gaussian.project_pair(params, x, y)
    u, v = (planes.rescale_if_underflow(params, w, ~params.prior.any(), (0, 1)) for w in (u, v))
    return over(params.harmonics).argmax(_posterior(params, u, v))


def transform(params: TiedParams, angle: ArrayLike, x: ArrayLike) -> Array:
    return planes.transform(
        params, angle, x, len(params.harmonics[0]), lambda p, s: _rotation(p, wrap(s))
    )


def sample(key: Array, params: TiedParams, x: ArrayLike) -> tuple[Array, Array]:
    params, (flat,) = planes.prepare(params, x=x)
    angle_key, noise_key = jax.random.split(key)
    angle = over(params.harmonics).draw(angle_key, params.prior, flat.shape[:-1])
    y = gaussian.draw(noise_key, params, _rotation(params, angle), flat)
    return planes.shaped_like(params, x, y), angle


def log_inside(params: TiedParams, u: Array, v: Array, origin: Array | None = None) -> Array:
    """Return log p(v | u). `origin` is the posterior mode, (..., R), if the caller has it."""
    log_mean = call_with_gradients(
        functools.partial(_compute_log_mean, params.harmonics),
        plane_major.expand_to(params.prior.T, u),
        u,
        v,
        jnp.reciprocal(params.sigma),
        lax.stop_gradient(_build_incidence(params)),
        *([] if origin is None else [lax.stop_gradient(origin)]),
    )
    return log_mean + gaussian.log_normal(0.0, params.sigma, 2 * u.shape[1])


def explain(params: TiedParams, u: Array, v: Array) -> tuple[Array, Array]:
    mode = over(params.harmonics).argmax(lax.stop_gradient(_posterior(params, u, v)))
    return log_inside(params, u, v, mode), _rotation(params, mode)


def log_joint(params: TiedParams, angle: Array, x: Array, y: Array) -> Array:
    """log p(y, angle | x), for training on pairs whose angles, (..., R), are known."""
    params, pair = gaussian.project_pair(params, x, y)
    chords, scale = _compute_chords(params.harmonics, angle), 1 / params.sigma
    squares = _sum_squared_residuals(
        _build_incidence(params), chords, pair.u * scale, pair.v * scale
    )
    inside = gaussian.log_normal(squares, params.sigma, params.basis.shape[1])
    log_prior = over(params.harmonics).log_prob_from_zero(params.prior, angle)
    return gaussian.log_total(params, pair, inside) + log_prior


class _ShiftedPosterior(NamedTuple):
    """The terms of the integrand, with the angles measured from an origin."""

    eta: Array  # the posterior's natural parameters, (2, M, ...)
    evidence: Array  # the data's contribution to them
    chords: Array  # exp(i k . origin) - 1 for each harmonic k
    squares: Array  # |v - R(origin) u|^2


def _compute_log_mean(
    harmonics: Vectors,
    prior: Array,
    u: Array,
    v: Array,
    scale: Array,
    incidence: Array,
    origin: Array | None = None,
    *,
    argnums: tuple[int, ...],
) -> tuple[Array, Arrays]:
    """Return log E exp(-scale^2 |v - R u|^2 / 2) under the prior, and its gradients.

    The gradients are linear in the posterior's moments, which the same quadrature gives.
    """
    domain = over(harmonics)
    u, v = u * scale, v * scale
    evidence = _pool_by_harmonic(incidence, plane_major.multiply_conjugate(u, v))
    eta = prior + evidence

    def shift_to(angle: Array) -> _ShiftedPosterior:
        chords = _compute_chords(harmonics, angle)
        squares = _sum_squared_residuals(incidence, chords, u, v)
        return _ShiftedPosterior(_shift(eta, chords), _shift(evidence, chords), chords, squares)

    if origin is None:
        squares = jnp.square(v - u).sum(axis=(0, 1))
        magnitude = jnp.sqrt(plane_major.dot(eta, eta)).sum(axis=0) + jnp.abs(prior).sum()
        cancels = magnitude > gaussian.MAX_CANCELLATION * u.shape[1]
        unshifted = _ShiftedPosterior(eta, evidence, jnp.zeros_like(eta), squares)
        shifted = _shift_where(harmonics, cancels, eta, shift_to, unshifted)
    else:
        shifted = shift_to(origin)

    integrals, prior_integrals = domain.integrate_with_prior(
        plane_major.to_pairs(shifted.eta), prior.reshape(2, -1).T, with_moments=bool(argnums)
    )
    log_prior_ratio = (prior * shifted.chords).sum(axis=(0, 1))
    value = log_prior_ratio - shifted.squares / 2 + (integrals.log_mean - prior_integrals.log_mean)
    if not argnums:
        return value, []

    shifted_moments = plane_major.from_pairs(integrals.chords)
    moments = shifted.chords + shifted_moments  # E exp(i k . s) - 1, with the next term
    moments += plane_major.multiply(shifted.chords, shifted_moments)
    # The gradients in u and v share one residual, so that its rounding cancels in a common scale.
    plane_chords, plane_moments = (
        _gather_by_plane(incidence, values) for values in (shifted.chords, shifted_moments)
    )
    residual = lax.optimization_barrier(_compute_residual(plane_chords, u, v))
    rotated_gradient = plane_major.multiply_conjugate(plane_moments, v) + residual
    expected_gain = (shifted_moments * shifted.evidence).sum(axis=(0, 1))
    gradients = (
        moments - plane_major.expand_to(prior_integrals.chords.T, moments),
        scale * (rotated_gradient + plane_major.multiply_conjugate(plane_chords, rotated_gradient)),
        scale * (plane_major.multiply(plane_moments, v - residual) - residual),
        (2 * expected_gain - shifted.squares) / scale,
    )
    return value, [gradients[index] for index in argnums]


def _shift_where[Tree](
    harmonics: Vectors, mask: Array, eta: Array, shift_to: Callable[[Array], Tree], unshifted: Tree
) -> Tree:
    """Call `shift_to` with the mode of `eta` for the rows in `mask`, and 0 for the others.

    Any origin gives the same integral, and at the mode no large terms cancel.
    """

    def shift_to_mode() -> Tree:
        mode = over(harmonics).centre(plane_major.to_pairs(jnp.where(mask, eta, 0)))
        # Without the checkpoint, the other branch would fill this one's intermediates with zeros.
        return jax.checkpoint(lambda: shift_to(mode))()

    return lax.cond(anywhere(mask), shift_to_mode, lambda: unshifted)


def best_rotation(params: TiedParams, u: Array, v: Array) -> Array:
    evidence = plane_major.multiply_conjugate(*plane_major.from_complex(u, v))
    eta = plane_major.to_pairs(_pool_by_harmonic(_build_incidence(params), evidence))
    return _rotation(params, over(params.harmonics).argmax(eta))


def log_mean_kernel(params: TiedParams, u: Array, v: Array) -> Array:
    incidence = _build_incidence(params)
    u, v = plane_major.from_complex(u, v)
    evidence = plane_major.multiply_conjugate(u, v)
    eta = _pool_by_harmonic(incidence, evidence)
    energy = (jnp.square(u).sum(axis=(0, 1)) + jnp.square(v).sum(axis=(0, 1))) / 2
    at_zero = evidence[0].sum(axis=0) - energy
    # No angle beats letting each harmonic turn freely. Near that bound, large terms have cancelled.
    bound = at_zero + (safe_sqrt(plane_major.dot(eta, eta)) - eta[0]).sum(axis=0)
    cancels = lax.stop_gradient(energy > gaussian.MAX_CANCELLATION * jnp.maximum(-bound, 1))

    def shift_to(angle: Array) -> tuple[Array, Array]:
        chords = _compute_chords(params.harmonics, angle)
        return _shift(eta, chords), -_sum_squared_residuals(incidence, chords, u, v) / 2

    shifted, at_origin = _shift_where(params.harmonics, cancels, eta, shift_to, (eta, at_zero))
    return at_origin + over(params.harmonics).log_mean(plane_major.to_pairs(shifted))


def _posterior(params: TiedParams, u: Array, v: Array) -> Array:
    evidence = _pool_by_harmonic(_build_incidence(params), planes.compute_evidence(params, u, v))
    return params.prior + plane_major.to_pairs(evidence)


def _rotation(params: TiedParams, angle: Array) -> Array:
    """Return exp(i omega_j . angle) for each plane, as a complex array (..., J)."""
    chords = _compute_chords(params.harmonics, angle)
    return 1 + plane_major.to_complex(_gather_by_plane(_build_incidence(params), chords))


def _compute_chords(harmonics: Vectors, angle: Array) -> Array:
    """Return exp(i k . angle) - 1 for each harmonic k, (2, M, ...), from `angle` (..., R)."""
    return jnp.stack(chord(jnp.moveaxis(phases(angle, np.array(harmonics)), -1, 0)))


def _shift(eta: Array, chords: Array) -> Array:
    """Return the natural parameters of f(s + origin), given the `chords` of the origin."""
    return eta + plane_major.multiply_conjugate(chords, eta)


def _sum_squared_residuals(incidence: Array, chords: Array, u: Array, v: Array) -> Array:
    """Return |v - R u|^2 for the rotation with these `chords`."""
    return jnp.square(_compute_residual(_gather_by_plane(incidence, chords), u, v)).sum(axis=(0, 1))


def _compute_residual(plane_chords: Array, u: Array, v: Array) -> Array:
    return v - u - plane_major.multiply(plane_chords, u)


def _pool_by_harmonic(incidence: Array, values: Array) -> Array:
    """Sum `values` (2, J, ...) over the planes of each harmonic, conjugating those of -k."""
    return einsum("cmj,cj...->cm...", incidence, values)


def _gather_by_plane(incidence: Array, values: Array) -> Array:
    """Transpose `_pool_by_harmonic`. A plane of frequency 0 gets 0."""
    return einsum("cmj,cm...->cj...", incidence, values)


def _build_incidence(params: TiedParams) -> Array:
    """Return (2, M, J): 1 where plane j has harmonic m, and then the sign of its frequency."""
    dtype, harmonics = params.prior.dtype, np.array(params.harmonics, np.int32)[:, None]
    frequencies = jnp.asarray(params.frequencies, dtype).reshape(-1, harmonics.shape[-1])
    same, opposite = ((frequencies == k).all(-1).astype(dtype) for k in (harmonics, -harmonics))
    return jnp.stack([same + opposite, same - opposite])
