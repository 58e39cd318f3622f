"""The von Mises distribution, with density exp(eta[0] cos s + eta[1] sin s) / (2 pi I_0(|eta|)).

It is the generalized von Mises distribution of order 1, in closed form wherever there is one.
Rows of eta that are not finite, or with |eta| above 1e18, give NaN. For the gradient of `sample`,
the limit is 1e9.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray

from tsa_jax.core.arrays import as_floats, clip_value, safe_sqrt, updated
from tsa_jax.core.gate import gated
from tsa_jax.core.trigonometry import arctan2, cos_sin, tamed, wrap
from tsa_jax.distributions import fitting, gvm
from tsa_jax.distributions import von_mises_arcs as arcs
from tsa_jax.distributions.conventions import (
    checked,
    differentiable_inverse,
    sample_shape,
    split_turns,
    within_cdf_bounds,
)
from tsa_jax.distributions.von_mises_density import direction, log_prob_towards, squared_kappa
from tsa_jax.distributions.von_mises_draws import draw_offsets
from tsa_jax.special.bessel_series import factor
from tsa_jax.special.quadrature import LOG_TURN, reparameterize

__all__ = [
    "arc",
    "cdf",
    "entropy",
    "fit",
    "from_kappa_mu",
    "kl_divergence",
    "log_normalizer",
    "log_prob",
    "mean",
    "mode",
    "moments",
    "quantile",
    "sample",
    "to_kappa_mu",
    "variance",
]
__dir__ = __all__.copy


@gated()
def log_normalizer(eta: Float[ArrayLike, "... 2"]) -> Float[Array, "..."]:
    """log(2 pi I_0(|eta|)), smooth at eta = 0.

    Args:
        eta: Natural parameters (kappa cos mu, kappa sin mu), of shape (..., 2).

    Returns:
        log Z, (...), in nats. NaN where `eta` is not finite, or |eta| is above 1e18.

    Examples:
        >>> print(jax.hessian(log_normalizer)(jnp.zeros(2)))
        [[0.5 0. ]
         [0.  0.5]]
    """
    (eta,) = checked((2,), eta=eta)
    return _log_i0(squared_kappa(eta[..., 0], eta[..., 1])) + LOG_TURN


@jax.custom_jvp
def _log_i0(square: Array) -> Array:
    parts = factor(square)
    return parts.lead + parts.log_rest


_log_i0.defjvps(lambda change, _, square: change * (factor(square).ratio_over_x / 2))


@gated()
def moments(eta: Float[ArrayLike, "... 2"]) -> Float[Array, "... 2"]:
    """(E cos s, E sin s), which is the gradient of `log_normalizer`.

    Args:
        eta: Natural parameters (kappa cos mu, kappa sin mu), of shape (..., 2).

    Returns:
        The expected cosines and sines, (..., 2).
    """
    (eta,) = checked((2,), eta=eta)
    return eta * factor(squared_kappa(eta[..., 0], eta[..., 1])).ratio_over_x[..., None]


@gated()
def mode(eta: Float[ArrayLike, "... 2"]) -> Float[Array, "..."]:
    """The mean direction, and 0 for the uniform density.

    Args:
        eta: Natural parameters (kappa cos mu, kappa sin mu), of shape (..., 2).

    Returns:
        Angles, (...), in radians in [-pi, pi).
    """
    (eta,) = checked((2,), eta=eta)
    a, b = eta[..., 0], eta[..., 1]
    flat = (a == 0) & (b == 0)
    return wrap(arctan2(jnp.where(flat, 0, b), jnp.where(flat, 1, a))) + 0 * squared_kappa(a, b)


@gated()
def mean(eta: Float[ArrayLike, "... 2"]) -> Float[Array, "..."]:
    """The circular mean, which is the mode. That of a `fit` is the sample's own.

    Args:
        eta: Natural parameters (kappa cos mu, kappa sin mu), of shape (..., 2).

    Returns:
        Angles, (...), in radians in [-pi, pi), and 0 for the uniform density.
    """
    return mode(eta)


@gated()
def variance(eta: Float[ArrayLike, "... 2"]) -> Float[Array, "..."]:
    """The circular variance, 1 - |E exp(is)|. That of a `fit` is the sample's own.

    Args:
        eta: Natural parameters (kappa cos mu, kappa sin mu), of shape (..., 2).

    Returns:
        The variance, (...), from 0 for a point to 1 for the uniform density.
    """
    (eta,) = checked((2,), eta=eta)
    parts = factor(square := squared_kappa(eta[..., 0], eta[..., 1]))
    return jnp.where(parts.lead > 0, parts.deficit, 1 - safe_sqrt(square) * parts.ratio_over_x)


@gated()
def log_prob(eta: Float[ArrayLike, "... 2"], s: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
    """The log density at s.

    Args:
        eta: Natural parameters (kappa cos mu, kappa sin mu), of shape (..., 2).
        s: Angles in radians, (...), which broadcast with the batch axes of `eta`.

    Returns:
        The log of the density per radian, (...), in nats.

    Examples:
        >>> print(f"{jnp.exp(log_prob([800.0, 0.0], 0.1)):.5f}")
        0.20733
    """
    eta, s = checked((2,), eta=eta, s=s)
    return log_prob_towards(eta[..., 0], eta[..., 1], *cos_sin(tamed(s)))


@gated()
def entropy(eta: Float[ArrayLike, "... 2"]) -> Float[Array, "..."]:
    """The differential entropy, in nats.

    Args:
        eta: Natural parameters (kappa cos mu, kappa sin mu), of shape (..., 2).

    Returns:
        The entropy, (...), in nats. The uniform density has the most, log(2 pi).

    Examples:
        >>> print(f"{entropy([1000.0, 0.0]):.5f}")
        -2.03469
    """
    (eta,) = checked((2,), eta=eta)
    parts = factor(squared_kappa(eta[..., 0], eta[..., 1]))
    return LOG_TURN + parts.log_rest + parts.shortfall


@gated()
def kl_divergence(
    eta: Float[ArrayLike, "... 2"], other: Float[ArrayLike, "... 2"]
) -> Float[Array, "..."]:
    """KL(eta || other).

    Args:
        eta: Natural parameters (kappa cos mu, kappa sin mu), of shape (..., 2).
        other: Natural parameters of the second distribution, (..., 2). Batch axes broadcast.

    Returns:
        The divergence, (...), in nats. It is never negative.
    """
    eta, other = checked((2,), eta=eta, other=other)
    (a, b), (c, d) = jnp.moveaxis(eta, -1, 0), jnp.moveaxis(other, -1, 0)
    parts, log_z = factor(squared_kappa(a, b)), log_normalizer(other)
    broad = parts.ratio_over_x * (a * c + b * d) - log_z
    # The mean of (cos s, sin s) lies on the way to the mode, short of it by a small known share.
    kappa = jnp.where(parts.lead > 0, parts.lead, 1)
    short = parts.deficit
    sharp = (1 - short) * log_prob_towards(c, d, a / kappa, b / kappa) - short * log_z
    return clip_value(-entropy(eta) - jnp.where(parts.lead > 0, sharp, broad), 0, None)


@gated()
def cdf(eta: Float[ArrayLike, "... 2"], s: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
    """The probability of [-pi, s]. Beyond [-pi, pi], each further turn counts 1, as in SciPy.

    Args:
        eta: Natural parameters (kappa cos mu, kappa sin mu), of shape (..., 2).
        s: Angles in radians, (...), which broadcast with the batch axes of `eta`.

    Returns:
        Probabilities, (...), from 0 at s = -pi to 1 at s = pi.
    """
    eta, s = checked((2,), eta=eta, s=s)
    peak, along, across, log_peak = _seen_from_mode(eta)
    turns, inside = split_turns(s)
    before, after = (
        arcs.mass_to(along, across, log_peak, end - peak) for end in (-math.pi, inside)
    )
    return within_cdf_bounds((after[0] - before[0]) + (after[1] - before[1]) + turns, s)


@gated()
def quantile(eta: Float[ArrayLike, "... 2"], q: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
    """The inverse of `cdf`: from -pi at q = 0 to pi at q = 1, and NaN for q outside [0, 1].

    Args:
        eta: Natural parameters (kappa cos mu, kappa sin mu), of shape (..., 2).
        q: Probabilities, (...), which broadcast with the batch axes of `eta`.

    Returns:
        Angles, (...), in radians in [-pi, pi].
    """
    return _quantile(*checked((2,), eta=eta, q=q))


@differentiable_inverse(cdf, log_prob)
def _quantile(eta: Array, q: Array) -> Array:
    peak, kappa, across, log_peak = _seen_from_mode(eta)
    turns, rest = arcs.mass_to(kappa, across, log_peak, -math.pi - peak)
    return peak + arcs.angle_at(kappa, log_peak, turns + jnp.rint(q), rest + (q - jnp.rint(q)))


@gated()
def arc(
    eta: Float[ArrayLike, "... 2"], level: Float[ArrayLike, "..."]
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """The shortest arc that holds this probability, which is centred on the mode.

    Args:
        eta: Natural parameters (kappa cos mu, kappa sin mu), of shape (..., 2).
        level: The probability, (...), from 0 to 1, which broadcasts with the batch axes of `eta`.

    Returns:
        (low, high), each (...), in radians in [-pi, pi). The arc runs counter-clockwise from `low`,
        so `high` is the smaller if it crosses pi. NaN for a level that is out of range.

    Examples:
        >>> print("{:.4f} to {:.4f}".format(*arc([-30.0, 0.0], 0.9)))
        2.8388 to -2.8388
    """
    eta, level = checked((2,), eta=eta, level=level)
    kappa = safe_sqrt(squared_kappa(eta[..., 0], eta[..., 1]))
    tail = jnp.where(level >= 0, (1 - level) / 2, jnp.nan)
    reach = -_quantile(jnp.stack([kappa, 0 * kappa], axis=-1), tail)
    return wrap(mode(eta) - reach), wrap(mode(eta) + reach)


def _seen_from_mode(eta: Array) -> tuple[Array, Array, Array, Array]:
    """The mode, held constant; eta along and across it; and the log density there."""
    fixed, a, b = lax.stop_gradient(eta), eta[..., 0], eta[..., 1]
    cos, sin = direction(fixed[..., 0], fixed[..., 1])
    across = b * cos - a * sin
    along, log_peak = a * cos + b * sin, log_prob_towards(a, b, cos, sin)
    return mode(fixed), along, across - lax.stop_gradient(across), log_peak


@gated(shape=sample_shape)
def sample(
    key: PRNGKeyArray, eta: Float[ArrayLike, "... 2"], shape: tuple[int, ...] = ()
) -> Float[Array, "..."]:
    """Independent draws, of shape `shape` + batch shape, with reparameterised gradients.

    The gradient of a draw is right only for functions that are continuous on the circle, such as
    cos s, and not for s itself, which jumps at pi.

    Args:
        key: A JAX random key.
        eta: Natural parameters (kappa cos mu, kappa sin mu), of shape (..., 2).
        shape: The leading axes of the draws. The default gives one draw for each distribution.
            Static.

    Returns:
        Angles in radians in [-pi, pi), of shape `shape` + the batch shape of `eta`.
    """
    (eta,) = checked((2,), eta=eta)
    fixed = lax.stop_gradient(eta)
    kappa = jnp.sqrt(squared_kappa(fixed[..., 0], fixed[..., 1]))
    offsets = draw_offsets(key, kappa, shape + kappa.shape)
    return reparameterize(eta[..., None, :], wrap(mode(fixed) + offsets))


@gated()
def fit(
    angles: Float[ArrayLike, "... N"], *, weights: Float[ArrayLike, "... N"] | None = None
) -> fitting.Fit:
    """The maximum-likelihood distribution for each row of angles.

    If they are all equal there is no optimum: `converged` is False and `eta` is NaN.

    Args:
        angles: N angles for each fit, (..., N), in radians.
        weights: Non-negative weights, (..., N), of any total, which broadcast with `angles`.
            None weighs all alike.

    Returns:
        A result that unpacks as (eta, converged): natural parameters, (..., 2), and booleans,
        (...). It also has `log_likelihood`, (...), and the `covariance` of eta, (..., 2, 2).
        For these two a weight is a count.
    """
    found = gvm.fit(angles, order=1, weights=weights)
    return updated(found, eta=found.eta[..., 0, :])


@gated()
def from_kappa_mu(
    kappa: Float[ArrayLike, "..."], mu: Float[ArrayLike, "..."]
) -> Float[Array, "... 2"]:
    """eta for the density proportional to exp(kappa cos(s - mu)).

    Args:
        kappa: Concentrations, (...).
        mu: Mean directions, (...), in radians. They broadcast with `kappa`.

    Returns:
        Natural parameters (kappa cos mu, kappa sin mu), of shape (..., 2).
    """
    kappa, mu = as_floats(kappa=kappa, mu=mu)
    return gvm.from_kappa_mu(kappa[..., None], mu[..., None])[..., 0, :]


@gated()
def to_kappa_mu(eta: Float[ArrayLike, "... 2"]) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """The inverse of `from_kappa_mu`. Where kappa is 0, so is mu.

    Args:
        eta: Natural parameters (kappa cos mu, kappa sin mu), of shape (..., 2).

    Returns:
        (kappa, mu), each (...): the concentration |eta|, and the mean direction in radians in
        [-pi, pi).
    """
    (eta,) = checked((2,), eta=eta)
    kappa, mu = gvm.to_kappa_mu(eta[..., None, :])
    return kappa[..., 0], mu[..., 0]
