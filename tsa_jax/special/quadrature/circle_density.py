"""exp f as a probability density on the circle, measured from its peak so that nothing cancels."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import Arrays
from tsa_jax.core.gate import standard_promotion
from tsa_jax.core.trigonometry import principal, wrap

from .circle_integrals import integrate
from .circle_partials import accumulate, invert, origin
from .circle_peak import argmax, centre
from .circle_tails import tail_angle, tail_mass
from .terms import LOG_TURN, multiples, rise, turn

_LIFT = 32  # nats by which tails are raised, so that the last of their digits do not underflow


def centred_on_peak(eta: Array, **options: float) -> tuple[Array, Array]:
    """The mode if it is sharp, held constant, and eta turned to put it at 0."""
    peak = centre(eta, **options)
    return peak, turn(eta, multiples(peak, eta.shape[-2]))


def log_density(eta: Array, s: Array) -> Array:
    peak, centred = centred_on_peak(eta)
    at_peak = -integrate(centred, 0, from_zero=True).log_mean - LOG_TURN
    return rise(centred, multiples(wrap(principal(s) - peak), eta.shape[-2])) + at_peak


def mass_below(eta: Array, ends: Array) -> Array:
    """Probability from -pi to `ends`, in [-pi, pi], with relative accuracy in the lower tail."""
    peak, centred = centred_on_peak(eta)
    start = (-math.pi - peak).ravel()

    def masses(centred: Array, ends: Array) -> Array:
        shares, total, log_scale = _shares(centred, start, ends)
        faint = shares < _faint(eta.dtype)
        tails = tail_mass(centred, jnp.where(faint, ends, start[:, None]), start, log_scale - _LIFT)
        return jnp.where(faint, tails.mass / (total * math.exp(_LIFT)), shares)

    return _by_row(masses, centred, ends - peak)


def angle_at_mass(eta: Array, mass: Array) -> Array:
    """The inverse of `mass_below`, without derivatives."""
    peak, centred = centred_on_peak(eta)
    start = (-math.pi - peak).ravel()

    def angles(centred: Array, mass: Array) -> Array:
        # The centred circle starts near the mode's antipode, so -pi lies part of the way along it.
        first = jnp.full_like(start, origin(eta.shape[-2]))[:, None]
        before, total, log_scale = _shares(centred, start, first)
        turns, rest = jnp.floor(mass - before), mass - jnp.rint(mass)
        faint = jnp.abs(rest) < _faint(eta.dtype)
        wanted = jnp.where(faint, rest * math.exp(_LIFT) * total, 0)
        tails = tail_angle(centred, wanted, start, log_scale - _LIFT)
        return jnp.where(faint, tails, invert(centred, mass - before - turns) + 2 * math.pi * turns)

    return _by_row(angles, centred, mass) + peak


def draw(key: Array, eta: Array, shape: tuple[int, ...]) -> Array:
    """Draws of shape `shape` + batch shape, with reparameterised gradients."""
    peak, centred = centred_on_peak(lax.stop_gradient(eta))
    # Zero is left out, as it would land wherever the density first stops underflowing.
    shares = jax.random.uniform(key, shape + peak.shape, eta.dtype, jnp.finfo(eta.dtype).epsneg)
    return reparameterize(eta, wrap(peak + _by_row(invert, centred, shares)))


@jax.custom_jvp
def reparameterize(eta: Array, draws: Array) -> Array:
    """Return `draws` from the distribution, with the derivative that keeps their CDF fixed."""
    return draws


@reparameterize.defjvp
@standard_promotion()
def _reparameterize_jvp(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    eta, draws = primals[0], reparameterize(*primals)
    # No mass crosses the CDF's origin, so it goes where the density is lowest.
    start = argmax(-lax.stop_gradient(eta))
    _, flux = jax.jvp(lambda eta: mass_between(eta, start, draws), (eta,), tangents[:1])
    return draws, -flux * jnp.exp(-log_density(eta, draws))


def mass_between(eta: Array, start: Array, ends: Array) -> Array:
    """Probability from each row's `start` to `ends`."""
    peak, centred = centred_on_peak(eta)
    start = (start - peak).ravel()
    return _by_row(lambda centred, ends: _shares(centred, start, ends)[0], centred, ends - peak)


def _shares(eta: Array, start: Array, ends: Array) -> tuple[Array, Array, Array]:
    """Probability from each row's `start` to its `ends`, where each full turn counts 1.

    Also gives the integral of exp(f - f(0) - log_scale), as (rows, 1), and that log_scale.
    """
    angles = jnp.concatenate([ends, start[:, None]], axis=1)
    turns = jnp.round(angles / (2 * math.pi))
    limits = (0, 0), (-math.pi, math.pi)
    inside = jnp.pad(angles - 2 * math.pi * turns, ((0, 0), (1, 1)), constant_values=limits)
    mass, _, log_scale = accumulate(eta, inside, 0)
    total = mass[:, -1:] - mass[:, :1]
    shares = (mass[:, 1:-2] - mass[:, -2:-1]) / total + (turns[:, :-1] - turns[:, -1:])
    return shares, total, log_scale[:, 0]


def _faint(dtype: np.dtype) -> float:
    """The share below which a table of the whole circle keeps under two thirds of the digits."""
    return float(jnp.finfo(dtype).eps) ** (1 / 3)


def _by_row(function: Callable[[Array, Array], Array], eta: Array, queries: Array) -> Array:
    """Call `function` on (R, K, 2) and (R, S), so that queries of one row share its work."""
    shape = jnp.broadcast_shapes(eta.shape[:-2], queries.shape)
    own = (1,) * (len(shape) + 2 - eta.ndim) + eta.shape[:-2]
    axes = sorted(range(len(shape)), key=lambda axis: own[axis] == 1)
    per_row = math.prod(size for size, rows in zip(shape, own, strict=True) if rows == 1)
    grouped = jnp.broadcast_to(queries, shape).transpose(axes)
    rows = eta.reshape(-1, *eta.shape[-2:])
    result = function(rows, grouped.reshape(len(rows), per_row))
    return result.reshape(grouped.shape).transpose(np.argsort(axes).tolist())
