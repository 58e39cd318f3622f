"""Plane coordinates in the layout of the likelihoods: real arrays of shape (2, J, *batch).

Axis 0 holds the real and imaginary parts. With the batch last, elementwise loops are long and
contiguous for any J, and a projection or its gradient is a single matrix product.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import tensordot


def project(basis: Array, x: Array) -> Array:
    """Return W^T x for `basis` (D, 2J) and `x` (*batch, D)."""
    coordinates = tensordot(_split_columns(basis).reshape(-1, len(basis)), x, (1, -1))
    return coordinates.reshape(2, basis.shape[1] // 2, *x.shape[:-1])


def embed(basis: Array, u: Array) -> Array:
    """Return W u, of shape (*batch, D)."""
    return tensordot(lax.collapse(u, 0, 2), _split_columns(basis).reshape(-1, len(basis)), (0, 0))


def _split_columns(basis: Array) -> Array:
    return basis.reshape(len(basis), -1, 2).T


def expand_to[Values: (Array, np.ndarray)](values: Values, like: Array) -> Values:
    """Append axes of length 1 to `values`, so that it broadcasts over the batch of `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def align_batches(*vectors: Array) -> list[Array]:
    """Prepend axes of length 1 to each (*batch, D) array until all have the same rank."""
    rank = max(vector.ndim for vector in vectors)
    return [vector.reshape((1,) * (rank - vector.ndim) + vector.shape) for vector in vectors]


def multiply(first: Array, second: Array) -> Array:
    """Return the complex product of `first` and `second`."""
    return first[0] * second + first[1] * _multiply_by_i(second)


def multiply_conjugate(first: Array, second: Array) -> Array:
    """Return the complex product of conj(`first`) and `second`."""
    return first[0] * second - first[1] * _multiply_by_i(second)


def _multiply_by_i(u: Array) -> Array:
    return expand_to(np.array([-1, 1], u.dtype), u) * jnp.flip(u, 0)


def dot(first: Array, second: Array) -> Array:
    """Return Re(conj(`first`) `second`), of shape (J, *batch)."""
    return first[0] * second[0] + first[1] * second[1]


def from_pairs(pairs: Array) -> Array:
    """Convert from shape (*batch, J, 2)."""
    return jnp.moveaxis(pairs, (-1, -2), (0, 1))


def to_pairs(u: Array) -> Array:
    """Convert to shape (*batch, J, 2)."""
    return jnp.moveaxis(u, (0, 1), (-1, -2))


def from_complex(*arrays: Array) -> list[Array]:
    """Convert complex arrays of shape (*batch, J), whose batch shapes broadcast."""
    return [jnp.moveaxis(jnp.stack([u.real, u.imag]), -1, 1) for u in align_batches(*arrays)]


def to_complex(u: Array) -> Array:
    """Convert to a complex array of shape (*batch, J)."""
    return jnp.moveaxis(lax.complex(u[0], u[1]), 0, -1)
