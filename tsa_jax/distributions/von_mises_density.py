"""The von Mises density of eta = (a, b), in forms in which nothing cancels."""

import jax.numpy as jnp
from jax import Array, lax

from tsa_jax.special.bessel_series import factor
from tsa_jax.special.quadrature import LOG_TURN

_MAX_CONCENTRATION = 1e18  # its square still fits in float32


def direction(a: Array, b: Array) -> tuple[Array, Array]:
    """The unit vector along eta = (a, b), and (1, 0) for the uniform density."""
    size = jnp.maximum(jnp.abs(a), jnp.abs(b)) + 0 * squared_kappa(a, b)
    scale = lax.stop_gradient(jnp.where(size == 0, 1, size))
    a, b = jnp.where(size == 0, 1, a / scale), jnp.where(size == 0, 0, b / scale)
    length = jnp.sqrt(a * a + b * b)
    return a / length, b / length


def log_prob_towards(a: Array, b: Array, cos: Array, sin: Array) -> Array:
    """The log density of eta = (a, b) at the angle with this cosine and sine."""
    parts = factor(squared_kappa(a, b))
    along, across = a * cos + b * sin, b * cos - a * sin
    near = (parts.lead > 0) & (along > 0)
    # kappa - along = across^2 / (kappa + along), in which nothing cancels.
    drop = jnp.where(
        near, across * (across / jnp.where(near, parts.lead + along, 1)), parts.lead - along
    )
    return -drop - parts.log_rest - LOG_TURN


def squared_kappa(a: Array, b: Array) -> Array:
    square = a * a + b * b
    return square * jnp.where(square <= _MAX_CONCENTRATION**2, 1, jnp.nan)
