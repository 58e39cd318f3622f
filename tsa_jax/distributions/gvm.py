"""The generalized von Mises distribution of order K.

Its density is exp f(s) / Z, with f(s) = sum_k eta[k-1, 0] cos ks + eta[k-1, 1] sin ks. Rows of eta
that are not finite, or whose concentrations sum to more than 1e9, give NaN. K is at most 4,096.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray

from tsa_jax.core.arrays import (
    as_floats,
    batch_shape,
    check_count,
    clip_value,
    safe_sqrt,
    stack_pairs,
)
from tsa_jax.core.buckets import bucketed
from tsa_jax.core.gate import gated
from tsa_jax.core.trigonometry import arctan2, cos_sin, principal, tamed, wrap
from tsa_jax.distributions import fitting
from tsa_jax.distributions.conventions import (
    checked,
    differentiable_inverse,
    sample_shape,
    split_turns,
    within_cdf_bounds,
)
from tsa_jax.distributions.matching import spread_of
from tsa_jax.special import quadrature
from tsa_jax.special.quadrature import LOG_TURN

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


_AXES = "K", 2
_SMALL_FOR_MOMENTS = 4  # their rounding is multiplied by eta, so they need centring sooner


@bucketed(eta=2)
@gated()
def log_normalizer(eta: Float[ArrayLike, "... K 2"]) -> Float[Array, "..."]:
    """log Z, the log of the integral of exp f over one turn.

    Args:
        eta: Natural parameters, (..., K, 2), of the density exp f(s) / Z. Row k - 1 holds the
            coefficients of cos ks and sin ks in f.

    Returns:
        log Z, (...), in nats. NaN where `eta` is not finite, or its concentrations sum to more
        than 1e9.

    Examples:
        >>> print(f"{log_normalizer([[50.0, 0.0], [-50.0, 0.0]]):.4f}")
        55.2484
    """
    (eta,) = checked(_AXES, eta=eta)
    return quadrature.integrate(eta, 0, from_zero=False).log_mean + LOG_TURN


@bucketed(eta=2)
@gated()
def moments(eta: Float[ArrayLike, "... K 2"]) -> Float[Array, "... K 2"]:
    """(E cos ks, E sin ks) for k = 1 to K, which is the gradient of `log_normalizer`.

    Args:
        eta: Natural parameters, (..., K, 2), of the density exp f(s) / Z. Row k - 1 holds the
            coefficients of cos ks and sin ks in f.

    Returns:
        The expected cosines and sines, (..., K, 2).
    """
    (eta,) = checked(_AXES, eta=eta)
    chords = quadrature.integrate(eta, eta.shape[-2], from_zero=False).chords
    return chords + np.array([1, 0], eta.dtype)


@bucketed(eta=2)
@gated()
def mean(eta: Float[ArrayLike, "... K 2"]) -> Float[Array, "..."]:
    """The circular mean: the direction of E exp(is). It means little where `variance` is near 1.

    Args:
        eta: Natural parameters, (..., K, 2), of the density exp f(s) / Z. Row k - 1 holds the
            coefficients of cos ks and sin ks in f.

    Returns:
        Angles, (...), in radians in [-pi, pi), and 0 for the uniform density.
    """
    (eta,) = checked(_AXES, eta=eta)
    versine, sine = jnp.moveaxis(quadrature.integrate(eta, 1, from_zero=False)[1][..., 0, :], -1, 0)
    flat = ~eta.any(axis=(-2, -1)) | ((versine == -1) & (sine == 0))
    return wrap(arctan2(jnp.where(flat, 0, sine), jnp.where(flat, 1, 1 + versine)))


@bucketed(eta=2)
@gated()
def variance(eta: Float[ArrayLike, "... K 2"]) -> Float[Array, "..."]:
    """The circular variance, 1 - |E exp(is)|, taken about the mode so that nothing cancels.

    Args:
        eta: Natural parameters, (..., K, 2), of the density exp f(s) / Z. Row k - 1 holds the
            coefficients of cos ks and sin ks in f.

    Returns:
        The variance, (...), from 0 for a point to 1 for the uniform density.
    """
    _, centred = quadrature.centred_on_peak(checked(_AXES, eta=eta)[0], small=1)
    first = quadrature.integrate(centred, 1, from_zero=True).chords[..., 0, :]
    length = safe_sqrt((1 + first[..., 0]) ** 2 + first[..., 1] ** 2)
    return clip_value(spread_of(first) / (1 + length), 0, 1)


@bucketed(eta=2)
@gated()
def mode(eta: Float[ArrayLike, "... K 2"]) -> Float[Array, "..."]:
    """The global maximum of the density: one of them in a tie, and 0 for the uniform density.

    Args:
        eta: Natural parameters, (..., K, 2), of the density exp f(s) / Z. Row k - 1 holds the
            coefficients of cos ks and sin ks in f.

    Returns:
        Angles, (...), in radians in [-pi, pi).
    """
    (eta,) = checked(_AXES, eta=eta)
    return jnp.where(quadrature.within_limit(eta), quadrature.argmax(eta), jnp.nan)


@bucketed(eta=2, s=0)
@gated()
def log_prob(eta: Float[ArrayLike, "... K 2"], s: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
    """f(s) - log Z, measured from the mode so that high concentrations do not cancel.

    Args:
        eta: Natural parameters, (..., K, 2), of the density exp f(s) / Z. Row k - 1 holds the
            coefficients of cos ks and sin ks in f.
        s: Angles in radians, (...), which broadcast with the batch axes of `eta`.

    Returns:
        The log of the density per radian, (...), in nats.
    """
    return quadrature.log_density(*checked(_AXES, eta=eta, s=s))


@bucketed(eta=2)
@gated()
def entropy(eta: Float[ArrayLike, "... K 2"]) -> Float[Array, "..."]:
    """The differential entropy, in nats.

    Args:
        eta: Natural parameters, (..., K, 2), of the density exp f(s) / Z. Row k - 1 holds the
            coefficients of cos ks and sin ks in f.

    Returns:
        The entropy, (...), in nats. The uniform density has the most, log(2 pi).
    """
    (eta,) = checked(_AXES, eta=eta)
    _, centred = quadrature.centred_on_peak(eta, small=_SMALL_FOR_MOMENTS)
    log_mean, chords = quadrature.integrate(centred, eta.shape[-2], from_zero=True)
    return LOG_TURN + log_mean - _dot(centred, chords)


@bucketed(eta=2, other=2)
@gated()
def kl_divergence(
    eta: Float[ArrayLike, "... K 2"], other: Float[ArrayLike, "... L 2"]
) -> Float[Array, "..."]:
    """KL(eta || other). The two may differ in order.

    Args:
        eta: Natural parameters, (..., K, 2), of the density exp f(s) / Z. Row k - 1 holds the
            coefficients of cos ks and sin ks in f.
        other: Natural parameters of the second distribution, (..., L, 2). Batch axes broadcast.

    Returns:
        The divergence, (...), in nats. It is never negative.
    """
    eta, other = checked(_AXES, eta=eta, other=other)
    peak, centred = quadrature.centred_on_peak(eta, small=_SMALL_FOR_MOMENTS)
    own, others = eta.shape[-2], other.shape[-2]
    other = quadrature.turn(other, quadrature.multiples(peak, others))
    log_mean, chords = quadrature.integrate(centred, max(own, others), from_zero=True)
    gap = _dot(centred, chords[..., :own, :]) - _dot(other, chords[..., :others, :])
    return clip_value(gap - log_mean + quadrature.integrate(other, 0, from_zero=True)[0], 0, None)


@bucketed(eta=2, s=0)
@gated()
def cdf(eta: Float[ArrayLike, "... K 2"], s: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
    """The probability of [-pi, s]. Beyond [-pi, pi], each further turn counts 1, as in SciPy.

    Args:
        eta: Natural parameters, (..., K, 2), of the density exp f(s) / Z. Row k - 1 holds the
            coefficients of cos ks and sin ks in f.
        s: Angles in radians, (...), which broadcast with the batch axes of `eta`.

    Returns:
        Probabilities, (...), from 0 at s = -pi to 1 at s = pi.
    """
    eta, s = checked(_AXES, eta=eta, s=s)
    turns, inside = split_turns(s)
    return within_cdf_bounds(quadrature.mass_below(eta, inside) + turns, s)


@bucketed(eta=2, q=0)
@gated()
def quantile(eta: Float[ArrayLike, "... K 2"], q: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
    """The inverse of `cdf`: from -pi at q = 0 to pi at q = 1, and NaN for q outside [0, 1].

    Args:
        eta: Natural parameters, (..., K, 2), of the density exp f(s) / Z. Row k - 1 holds the
            coefficients of cos ks and sin ks in f.
        q: Probabilities, (...), which broadcast with the batch axes of `eta`.

    Returns:
        Angles, (...), in radians in [-pi, pi].
    """
    return _quantile(*checked(_AXES, eta=eta, q=q))


_quantile = differentiable_inverse(cdf, log_prob)(quadrature.angle_at_mass)


@bucketed(eta=2, level=0)
@gated()
def arc(
    eta: Float[ArrayLike, "... K 2"], level: Float[ArrayLike, "..."]
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """The shortest arc that holds this probability. It may span several modes.

    Args:
        eta: Natural parameters, (..., K, 2), of the density exp f(s) / Z. Row k - 1 holds the
            coefficients of cos ks and sin ks in f.
        level: The probability, (...), from 0 to 1, which broadcasts with the batch axes of `eta`.

    Returns:
        (low, high), each (...), in radians in [-pi, pi). The arc runs counter-clockwise from `low`,
        so `high` is the smaller if it crosses pi. NaN for a level that is out of range.
    """
    eta, level = checked(_AXES, eta=eta, level=level)
    batch = jnp.broadcast_shapes(eta.shape[:-2], level.shape)
    eta, level = jnp.broadcast_to(eta, batch + eta.shape[-2:]), jnp.broadcast_to(level, batch)
    return quadrature.shortest_arc(eta, level)


@gated(shape=sample_shape)
def sample(
    key: PRNGKeyArray, eta: Float[ArrayLike, "... K 2"], shape: tuple[int, ...] = ()
) -> Float[Array, "..."]:
    """Independent draws, of shape `shape` + batch shape, with reparameterised gradients.

    The gradient of a draw is right only for functions that are continuous on the circle, such as
    cos s, and not for s itself, which jumps at pi.

    Args:
        key: A JAX random key.
        eta: Natural parameters, (..., K, 2), of the density exp f(s) / Z. Row k - 1 holds the
            coefficients of cos ks and sin ks in f.
        shape: The leading axes of the draws. The default gives one draw for each distribution.
            Static.

    Returns:
        Angles in radians in [-pi, pi), of shape `shape` + the batch shape of `eta`.
    """
    return quadrature.draw(key, checked(_AXES, eta=eta)[0], shape)


@gated(order=None)
def fit(
    angles: Float[ArrayLike, "... N"],
    *,
    order: int,
    weights: Float[ArrayLike, "... N"] | None = None,
) -> fitting.Fit:
    """The maximum-likelihood distribution of this order, for each row of angles.

    With `order` or fewer distinct angles there is no optimum. Then, and where the sample's
    moments cannot be matched in this precision, `converged` is False and `eta` is NaN.

    Args:
        angles: N angles for each fit, (..., N), in radians.
        order: The number K of harmonics, at least 1. Static.
        weights: Non-negative weights, (..., N), of any total, which broadcast with `angles`.
            None weighs all alike.

    Returns:
        A result that unpacks as (eta, converged): natural parameters, (..., K, 2), and booleans,
        (...). It also has `log_likelihood`, (...), and the `covariance` of the flat eta,
        (..., 2K, 2K). For these two a weight is a count.

    Examples:
        >>> print(fit([0.1, 0.5, 2.0], order=2).converged, fit([0.1, 0.1, 2.0], order=2).converged)
        True False
    """
    check_count("order", order, minimum=1)
    if (angles := jnp.asarray(angles)).ndim == 0 or angles.shape[-1] == 0:
        raise ValueError(f"angles must have shape (..., N) with N >= 1, got {angles.shape}")
    return fitting.fit(angles[..., None], weights, tuple((k + 1,) for k in range(order)))


@gated(convention=None)
def from_kappa_mu(
    kappa: Float[ArrayLike, "... K"], mu: Float[ArrayLike, "... K"], *, convention: str = "phase"
) -> Float[Array, "... K 2"]:
    """eta for f(s) = sum_k kappa_k cos(ks - mu_k).

    With convention="location", f(s) = sum_k kappa_k cos k(s - mu_k), as in R's circular,
    libDirectional and pyrecest.

    Args:
        kappa: The concentration of each harmonic, (..., K).
        mu: The phase or location of each harmonic, (..., K), in radians. It broadcasts with
            `kappa`.
        convention: Whether `mu` is a "phase" or a "location". Static.

    Returns:
        Natural parameters, (..., K, 2).
    """
    kappa, mu = as_floats(kappa=kappa, mu=mu)
    shape = batch_shape(kappa=kappa.shape, mu=mu.shape)
    if not shape:
        raise ValueError("kappa and mu must have shape (..., K), got scalars")
    steps = _phase_per_mu(convention, shape[-1], mu.dtype)
    cos, sin = cos_sin(principal(mu) * steps if steps.max(initial=1) > 1 else tamed(mu))
    return stack_pairs(kappa * cos, kappa * sin)


@gated(convention=None)
def to_kappa_mu(
    eta: Float[ArrayLike, "... K 2"], *, convention: str = "phase"
) -> tuple[Float[Array, "... K"], Float[Array, "... K"]]:
    """The inverse of `from_kappa_mu`. Where kappa_k is 0, so is mu_k.

    Args:
        eta: Natural parameters, (..., K, 2), of the density exp f(s) / Z. Row k - 1 holds the
            coefficients of cos ks and sin ks in f.
        convention: "phase" for terms kappa_k cos(ks - mu_k), or "location" for kappa_k cos k(s
            - mu_k). Static.

    Returns:
        (kappa, mu), each (..., K): non-negative concentrations, and radians in [-pi, pi). For
        "location", mu_k lies in [-pi / k, pi / k).
    """
    (eta,) = checked(_AXES, eta=eta)
    flat = (eta[..., 0] == 0) & (eta[..., 1] == 0)
    a, b = jnp.where(flat, 1, eta[..., 0]), eta[..., 1]
    mu = wrap(arctan2(b, a)) / _phase_per_mu(convention, eta.shape[-2], eta.dtype)
    return jnp.where(flat, 0, jnp.hypot(a, b)), mu


def _phase_per_mu(convention: str, order: int, dtype: np.dtype) -> np.ndarray:
    if convention not in ("phase", "location"):
        raise ValueError(f"convention must be 'phase' or 'location', got {convention!r}")
    return np.arange(1, order + 1, dtype=dtype) ** (convention == "location")


def _dot(eta: Array, chords: Array) -> Array:
    return jnp.sum(eta[..., 0] * chords[..., 0] + eta[..., 1] * chords[..., 1], axis=-1)
