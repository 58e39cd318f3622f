"""Keep squares and products in range, by powers of two, which change no digit."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def inverse_scale(size: Array) -> Array:
    """The power of two that takes `size` to between 1 and 2; 1 for 0. It has no derivative."""
    form, whole = jnp.finfo(size.dtype), f"int{8 * size.dtype.itemsize}"
    bias = form.maxexp - 1
    exponent = lax.bitcast_convert_type(lax.stop_gradient(jnp.abs(size)), whole) >> form.nmant
    exponent = jnp.where(exponent == 0, bias, jnp.maximum(2 * bias - exponent, 1))
    return lax.bitcast_convert_type(exponent << form.nmant, size.dtype)


def magnitude(u: Array, axis: int | tuple[int, ...] | None = -1) -> Array:
    """The largest real or imaginary part along `axis`, which is kept. It has no derivative."""
    u = lax.stop_gradient(u)
    return jnp.maximum(jnp.abs(u.real), jnp.abs(u.imag)).max(axis, keepdims=True, initial=0)


def times(u: Array, factor: ArrayLike) -> Array:
    """Complex u times a real factor, without a complex product."""
    return lax.complex(u.real * factor, u.imag * factor)


def normalised(u: Array, axis: int | tuple[int, ...] | None = -1) -> Array:
    """Complex u, scaled so that its largest part along `axis` is about 1."""
    return times(u, inverse_scale(magnitude(u, axis)))
