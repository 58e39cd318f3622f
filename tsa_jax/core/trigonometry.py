"""Sines, cosines and arctangents as polynomials.

XLA calls its own one element at a time on a CPU, which is several times slower. These are right to
a few roundings for angles up to 20,000. An angle that comes from a user goes through `tamed` first.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import Arrays, with_value
from tsa_jax.core.platforms import skippable
from tsa_jax.core.row_kernels import Kernel

_LARGEST = 20_000  # of the angles that `_less_turns` reduces exactly


def tamed(angle: Array) -> Array:
    """The same point of the circle, with angles too large for the polynomials reduced exactly."""
    return with_value(angle, _tamed(lax.stop_gradient(angle), batch_ndim=angle.ndim)[0])


@Kernel
def _tamed(angle: Array) -> tuple[Array]:
    def reduce(angle: Array) -> Array:
        exact = jnp.arctan2(jnp.sin(angle), jnp.cos(angle))
        return jnp.where(jnp.abs(angle) > _LARGEST, exact, angle)

    excess = jnp.maximum(jnp.abs(angle) - _LARGEST, 0).sum()  # a CPU finds a maximum more slowly
    return (skippable(excess != 0, reduce, angle),)


def wrap(angle: Array) -> Array:
    """Map angles to [-pi, pi), leaving those already there untouched."""
    turned = _less_turns(lax.stop_gradient(angle))
    # The count of turns is itself rounded, so that can stop just past an end.
    turned = jnp.where(turned < -math.pi, turned + 2 * math.pi, turned)
    return with_value(angle, jnp.where(turned >= math.pi, turned - 2 * math.pi, turned))


def principal(angle: Array) -> Array:
    """`wrap`, for angles of any size."""
    return wrap(tamed(angle))


def _less_turns(angle: Array) -> Array:
    turns = jnp.rint(angle * (0.5 / math.pi))
    # Two pi, in pieces so short that their multiples are exact.
    for piece in 6.28125, 0.0019354820251464844, -1.748455600074497e-07:
        angle -= turns * piece
    return angle


@jax.jit
def chord_of_turns(turns: Array) -> tuple[Array, Array]:
    """`chord` of 2 pi turns, for callers who need no derivative."""
    return _from_half(math.pi * (turns - jnp.rint(turns)))


@jax.custom_jvp
@jax.jit
def chord(angle: Array) -> tuple[Array, Array]:
    """cos a - 1 and sin a, each accurate relative to itself near a = 0."""
    return _from_half(jnp.clip(_less_turns(angle) / 2, -1.6, 1.6) + 0 * angle)


@chord.defjvp
def _chord_jvp(primals: Arrays, tangents: Arrays) -> tuple[tuple, tuple]:
    versine, sine = chord(*primals)
    return (versine, sine), (-sine * tangents[0], (1 + versine) * tangents[0])


def cos_sin(angle: Array) -> tuple[Array, Array]:
    versine, sine = chord(angle)
    return 1 + versine, sine


def phasor(angle: Array) -> Array:
    """exp(i angle)."""
    return lax.complex(*cos_sin(angle))


@jax.custom_jvp
@jax.jit
def arctan2(y: Array, x: Array) -> Array:
    """The angle of a finite, non-zero (x, y), in [-pi, pi]."""
    small, large = jnp.minimum(jnp.abs(x), jnp.abs(y)), jnp.maximum(jnp.abs(x), jnp.abs(y))
    steep = small > math.tan(math.pi / 8) * large
    t = jnp.where(steep, small - large, small) / jnp.where(steep, small + large, large)
    terms = 9 if t.dtype == np.float32 else 21
    angle = t * _series([(-1) ** n / (2 * n + 1) for n in range(terms)], t * t)
    angle = jnp.where(steep, math.pi / 4 + angle, angle)
    angle = jnp.where(jnp.abs(y) > jnp.abs(x), math.pi / 2 - angle, angle)
    return jnp.copysign(jnp.where(x < 0, math.pi - angle, angle), y)


@arctan2.defjvp
def _arctan2_jvp(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    (y, x), (dy, dx) = primals, tangents
    length = jnp.hypot(x, y)
    return arctan2(y, x), (x / length * dy - y / length * dx) / length


def _from_half(half: Array) -> tuple[Array, Array]:
    terms = range(14 if half.dtype == np.float32 else 22)
    taylor = [(-1) ** (n // 2) / math.factorial(n) for n in terms]
    cosine, ratio = (_series(taylor[odd::2], half * half) for odd in (0, 1))
    return -2 * (half * ratio) ** 2, 2 * (half * ratio) * cosine


def _series(coefficients: list[float], x: Array) -> Array:
    value = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        value = (value + coefficient) * x
    return value + coefficients[0]
