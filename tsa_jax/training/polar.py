"""The polar factor U V^T of a tall matrix, by Newton-Schulz iterations."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from tsa_jax.core.arrays import Arrays, einsum, matmul
from tsa_jax.core.gate import standard_promotion
from tsa_jax.core.scaling import inverse_scale, magnitude

_MAX_ITERATIONS = 300  # Each multiplies a small singular value by up to 1.5.


@jax.custom_jvp
def compute_polar_factor(matrix: Array) -> Array:
    """Return the nearest orthonormal columns to each (..., D, C) matrix, or else NaN."""
    identity = jnp.eye(matrix.shape[-1], dtype=matrix.dtype)
    tolerance = math.sqrt(jnp.finfo(matrix.dtype).eps)  # of the error before the last iteration

    def iterate(state: Arrays) -> Arrays:
        matrix, error, iteration = state
        gram = matmul(matrix.mT, matrix)
        # The iteration diverges on singular values above sqrt(3), so bring them below sqrt(2).
        shrink = jnp.minimum(2 / _bound_spectral_norm(gram), 1)
        factor = jnp.sqrt(shrink) * (1.5 * identity - 0.5 * shrink * gram)
        # Each matrix stops when it has converged, whatever the others do.
        is_active = error > tolerance
        matrix = matmul(matrix, jnp.where(is_active, factor, identity))
        error = jnp.where(is_active, _bound_spectral_norm(gram - identity), error)
        return matrix, error, iteration + 1

    def is_running(state: Arrays) -> Array:
        return (state[1] > tolerance).any() & (state[2] < _MAX_ITERATIONS)

    matrix *= inverse_scale(magnitude(matrix, (-2, -1)))
    max_norm = jnp.sqrt(einsum("...dc,...dc->...c", matrix, matrix).max(axis=-1))[..., None, None]
    state: Arrays = matrix * inverse_scale(1.4 * max_norm), jnp.ones_like(max_norm), jnp.int32(0)
    matrix, error, _ = lax.while_loop(is_running, iterate, state)
    return jnp.where(error <= tolerance, matrix, jnp.nan)


@compute_polar_factor.defjvp
@standard_promotion()
def _compute_polar_factor_jvp(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    """Only sums of singular values divide, so equal ones do no harm, as they would to the SVD's."""
    (matrix,), (tangent,) = primals, tangents
    basis = compute_polar_factor(matrix)
    values, right = jnp.linalg.eigh(matmul(basis.mT, matrix))
    left, tangent = matmul(basis, right), matmul(tangent, right)
    overlap = matmul(left.mT, tangent)
    skew = (overlap - overlap.mT) / (values[..., :, None] + values[..., None, :])
    complement = (tangent - matmul(left, overlap)) / values[..., None, :]
    return basis, matmul(matmul(left, skew) + complement, right.mT)


def _bound_spectral_norm(symmetric: Array) -> Array:
    """Return an upper bound on the largest absolute eigenvalue, as (..., 1, 1)."""
    return jnp.abs(symmetric).sum(axis=-1, keepdims=True).max(axis=-2, keepdims=True)


def validate_tall(matrix: Array) -> None:
    if jnp.ndim(matrix) < 2 or matrix.shape[-2] < matrix.shape[-1]:
        raise ValueError(f"W needs at least as many rows as columns, got shape {jnp.shape(matrix)}")
