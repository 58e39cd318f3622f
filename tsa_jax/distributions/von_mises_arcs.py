"""Masses and quantiles of a von Mises distribution, with angles measured from its mode.

Mass counts from an antipode of the mode, as a whole number of turns and a signed rest. Kept apart,
they leave a far tail all of its digits.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import Arrays
from tsa_jax.core.trigonometry import arctan2, chord, wrap
from tsa_jax.special.quadrature import depth, gauss_legendre


def mass_to(along: Array, across: Array, log_peak: Array, angle: Array) -> tuple[Array, Array]:
    """The integral of exp(log_peak + along (cos t - 1) + across sin t) from -pi to `angle`.

    `angle` is within a turn of 0, and `across` is 0 but for its derivatives.
    """
    inside = wrap(angle)
    side = jnp.where(inside > 0, 1, -1).astype(angle.dtype)
    log_density, width = _tail(along, side * across, side * inside)
    turns = jnp.rint((angle - inside) / (2 * math.pi)) + (1 + side) / 2
    return turns, -side * width * jnp.exp(log_peak + log_density)


def angle_at(kappa: Array, log_peak: Array, turns: Array, rest: Array) -> Array:
    """The inverse of `mass_to`, without derivatives."""
    turns, rest = turns + jnp.rint(rest), rest - jnp.rint(rest)
    form = jnp.finfo(rest.dtype)
    tail, farthest = jnp.maximum(jnp.abs(rest), form.tiny), math.pi * (1 - 2 * float(form.eps))
    goal = jnp.log(tail) - log_peak

    def improve(state: Arrays) -> Arrays:
        """Halley's step on the log of the tail."""
        angle, _, steps = state
        log_density, width = _tail(kappa, 0 * kappa, angle)
        excess = log_density + jnp.log(width) - goal
        # The density only falls from here, so the tail needs at least this much room.
        room = jnp.where(excess > 0, jnp.exp(goal - log_density), 0)
        bend = jnp.clip(1 + excess * (1 - width * kappa * chord(angle)[1]) / 2, 0.5, 2)
        better = jnp.clip(angle + excess * width / bend, 0, farthest - room)
        moving = (jnp.abs(excess) > form.eps ** (1 / 3)) & (
            jnp.abs(better - angle) > 4 * form.eps * angle
        )
        return better, moving.any(), steps + 1

    # Both a Gaussian's tail and the uniform one are heavier, so the start is beyond the answer.
    gaussian = _half_sine_inverse(-jnp.log(2 * tail) / jnp.maximum(2 * kappa, form.tiny))
    start: Arrays = (
        jnp.minimum(gaussian, farthest * (1 - 2 * tail)),
        jnp.any(tail > 0),
        jnp.int32(0),
    )
    angle = lax.while_loop(lambda state: state[1] & (state[2] < 40), improve, start)[0]
    return jnp.where(rest < 0, angle + 2 * math.pi * (turns - 1), 2 * math.pi * turns - angle)


def _tail(along: Array, across: Array, angle: Array) -> tuple[Array, Array]:
    """The exponent at `angle`, in [0, pi]; and the mass from there to pi over the density there."""
    versine, sine = chord(angle)
    # Beyond this, the density is lost in the rounding of what it is at the start.
    fall = (depth(angle.dtype) + 2) / jnp.maximum(2 * along, 1) - versine / 2
    length = lax.stop_gradient(_half_sine_inverse(fall)) - angle
    a, b = along + along * versine + across * sine, across + across * versine - along * sine

    def add_node(total: Array, rule: np.ndarray) -> tuple[Array, None]:
        versine, sine = chord(length * rule[0])
        # Near the antipode, rounding can make `length` negative, and this would then overflow.
        return total + rule[1] * jnp.exp(jnp.minimum(a * versine + b * sine, 1)), None

    rules = gauss_legendre(13 if angle.dtype == np.float32 else 25).T.astype(angle.dtype)
    return along * versine + across * sine, length * lax.scan(add_node, 0 * length, rules)[0]


def _half_sine_inverse(square: Array) -> Array:
    """The angle a, at most pi, for which sin(a / 2)^2 is `square`."""
    square = jnp.minimum(lax.stop_gradient(square), 1)
    return 2 * arctan2(jnp.sqrt(square), jnp.sqrt(1 - square))
