"""Conventions that every module shares: precision, shapes, angles and planar pairs."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

Arrays = Sequence[Array]

# Accelerators round float32 products to 11 or 8 bits unless each product says otherwise.
matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
tensordot = functools.partial(jnp.tensordot, precision=lax.Precision.HIGHEST)
einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def as_floats(**named: ArrayLike) -> tuple[Array, ...]:
    """Convert the arguments to their common real type, which is at least float32."""
    arrays = [jnp.asarray(value) for value in named.values()]
    for name, array in zip(named, arrays, strict=True):
        if jnp.iscomplexobj(array):
            raise ValueError(f"{name} must be real, got {array.dtype}")
    dtype = jnp.promote_types(jnp.result_type(*arrays, float), jnp.float32)
    return tuple(array.astype(dtype) for array in arrays)


def batch_shape(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Broadcast the batch shapes of named arguments, or say which ones disagree."""
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"batch shapes do not broadcast: {listed}") from None


def is_shaped(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether the `given` axes end in a model's `shape`, rather than in a flat example."""
    # With a shape of (1, D), a flat batch of one could be either.
    flat = given[-1:] == (math.prod(shape),) and len(given) <= len(shape)
    return len(shape) > 1 and not flat and given[-len(shape) :] == shape


def flattened[Values: (Array, np.ndarray)](examples: Values, shape: tuple[int, ...]) -> Values:
    """Examples of this `shape` as vectors. Any others stay as they are."""
    if not is_shaped(examples.shape, shape):
        return examples
    return examples.reshape(*examples.shape[: -len(shape)], math.prod(shape))


def check_count(name: str, value: object, *, minimum: int) -> None:
    """Refuse a static argument that is not a plain integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a static integer of at least {minimum}, got {value!r}")


def host_rng(key: Array) -> np.random.Generator:
    """A NumPy generator determined by a JAX key, for work on the host."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def clip_value(value: Array, low: ArrayLike | None, high: ArrayLike | None) -> Array:
    """Undo rounding past known bounds, and keep the derivatives."""
    return with_value(value, jnp.clip(value, low, high))


def with_value(original: Array, value: Array) -> Array:
    """`value`, with the derivatives of `original`."""
    return original - lax.stop_gradient(original) + lax.stop_gradient(value)


def safe_sqrt(square: Array) -> Array:
    """A square root whose derivative at 0 is 0, which suits the length of a vector."""
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def to_complex(pairs: Array) -> Array:
    """Read a last axis of length 2 as (real, imaginary)."""
    return lax.complex(pairs[..., 0], pairs[..., 1])


def to_pairs(numbers: Array) -> Array:
    """Inverse of `to_complex`."""
    return jnp.stack([numbers.real, numbers.imag], axis=-1)


def stack_pairs(first: Array, second: Array) -> Array:
    """Join two arrays on a new last axis."""
    # Work that fuses into the interleaving is not vectorised.
    return jnp.stack(lax.optimization_barrier((first, second)), axis=-1)


def updated[Tree](record: Tree, **fields: object) -> Tree:
    """`dataclasses.replace` for pytrees, whose leaves may be on the host or on a device."""
    return dataclasses.replace(record, **fields)  # type: ignore[type-var]


def to_host(leaf: ArrayLike) -> np.ndarray:
    """Any leaf of a user's tree in a form that NumPy can hold and store, with every bit."""
    if isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    array = np.asarray(leaf)
    return array if array.dtype.type.__module__ == "numpy" else array.view(f"V{array.itemsize}")


def from_host(array: np.ndarray, like: ArrayLike, place: Callable = np.asarray) -> ArrayLike:
    """The inverse of `to_host`, for a leaf of the same type as `like`."""
    if isinstance(like, Array) and jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(place(array), impl=jax.random.key_impl(like))
    return place(array.view(np.asarray(like).dtype) if array.dtype.kind == "V" else array)
