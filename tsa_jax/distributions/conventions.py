"""What the distributions share: the shapes of their arguments, and the ends of their CDFs."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tsa_jax.core.arrays import Arrays, as_floats, batch_shape, clip_value
from tsa_jax.core.gate import standard_promotion
from tsa_jax.core.trigonometry import principal

Binary = Callable[[Array, Array], Array]


def checked(axes: tuple[int | str, ...], **named: ArrayLike) -> tuple[Array, ...]:
    """Floats whose batches broadcast. Coefficients end in `axes`, where a letter is any size."""
    arrays, batches = as_floats(**named), {}
    for name, array in zip(named, arrays, strict=True):
        own = axes if name in ("eta", "other", "evidence") else ()
        sizes = zip(array.shape[::-1], own[::-1], strict=False)
        if array.ndim < len(own) or not all(n == m or (n and isinstance(m, str)) for n, m in sizes):
            listed = ", ".join(map(str, own))
            raise ValueError(f"{name} must have shape (..., {listed}), got {array.shape}")
        batches[name] = array.shape[: array.ndim - len(own)]
    batch_shape(**batches)
    return arrays


def sample_shape(shape: int | tuple[int, ...]) -> tuple[int, ...]:
    """The leading axes of a sample, as a tuple."""
    axes = np.atleast_1d(shape)
    if axes.ndim != 1 or (axes.size and (axes.dtype.kind not in "iu" or axes.min() < 0)):
        raise ValueError(f"shape must be a tuple of non-negative integers, got {shape!r}")
    return tuple(axes.tolist())


def split_turns(s: Array) -> tuple[Array, Array]:
    """Whole turns, and the angle in [-pi, pi] that is left."""
    inside = jnp.where(jnp.abs(s) <= math.pi, s, principal(s))
    return lax.stop_gradient(jnp.rint((s - inside) / (2 * math.pi))), inside


def within_cdf_bounds(mass: Array, s: Array) -> Array:
    return jnp.where(jnp.abs(s) <= math.pi, clip_value(mass, s == math.pi, s != -math.pi), mass)


def differentiable_inverse(cdf: Binary, log_prob: Binary) -> Callable[[Binary], Binary]:
    """Give a function that inverts `cdf` the bounds and the derivatives of a quantile."""

    def decorate(invert: Binary) -> Binary:
        @jax.custom_jvp
        def quantile(eta: Array, q: Array) -> Array:
            low, high = jnp.where(q == 1, math.pi, -math.pi), jnp.where(q == 0, -math.pi, math.pi)
            return jnp.where((q >= 0) & (q <= 1), jnp.clip(invert(eta, q), low, high), jnp.nan)

        @quantile.defjvp
        @standard_promotion()
        def _(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
            (eta, q), angle = primals, quantile(*primals)
            _, flux = jax.jvp(lambda eta: cdf(eta, angle), (eta,), tangents[:1])
            log_density = jnp.where((q == 0) | (q == 1), jnp.inf, log_prob(eta, angle))
            return angle, (tangents[1] - flux) * jnp.exp(-log_density)

        return quantile

    return decorate
