"""The algebra of f, term by term. A chord is (cos a - 1, sin a), which is accurate near a = 0."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import stack_pairs
from tsa_jax.core.trigonometry import chord, cos_sin

LOG_TURN = math.log(2 * math.pi)


def phases(position: Array, harmonics: np.ndarray) -> Array:
    """k_m . position, as (..., M)."""
    table = harmonics.astype(position.dtype)
    terms = [position[..., axis, None] * column for axis, column in enumerate(table.T)]
    return sum(terms[1:], terms[0])


def multiples(angle: Array, order: int) -> Array:
    """`phases` on the circle: k angle for k = 1 to `order`, on a new last axis."""
    return angle[..., None] * np.arange(1, order + 1, dtype=angle.dtype)


def turn(eta: Array, phases: Array) -> Array:
    """The coefficients of f, once each term has advanced by its phase."""
    (cos, sin), a, b = cos_sin(phases), eta[..., 0], eta[..., 1]
    return stack_pairs(a * cos + b * sin, b * cos - a * sin)


def rise(eta: Array, phases: Array) -> Array:
    """How much f grows from s = 0 when each term advances by its phase."""
    versine, sine = lax.optimization_barrier(chord(phases))  # fused with the sum, they are slow
    return jnp.sum(eta[..., 0] * versine + eta[..., 1] * sine, axis=-1)


def turn_by_chord(a: Array, b: Array, versine: Array, sine: Array) -> tuple[Array, Array, Array]:
    """How much each term (a, b) grows along a chord, and its two coefficients seen from there."""
    change = a * versine + b * sine
    return change, a + change, b + b * versine - a * sine


def turn_chord_sums(mass: Array, a: Array, b: Array, c: Array, d: Array) -> list[Array]:
    """Weighted sums (a, b) of chords from a centre, as sums from 0. The centre's is (c, d)."""
    cosine = mass[:, None] + a
    return [a + cosine * c - b * d, b + cosine * d + b * c]
