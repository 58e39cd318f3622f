"""Optimization over matrices with orthonormal columns, with any optax optimizer."""

import jax
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Float, PRNGKeyArray, PyTree

from tsa_jax.core.arrays import as_floats
from tsa_jax.core.gate import gated, standard_promotion
from tsa_jax.training.manifold import Manifold
from tsa_jax.training.polar import compute_polar_factor, validate_tall
from tsa_jax.training.step import discard_if_not_finite, init_on_manifold, update_on_manifold

__all__ = ["constrain", "random_basis", "retract"]
__dir__ = __all__.copy


def constrain(
    optimizer: optax.GradientTransformation, *, where: PyTree = None
) -> optax.GradientTransformationExtraArgs:
    """Make `optimizer` keep the columns of W orthonormal, and any model in the tree valid.

    The gradient is projected onto the tangent space, the optimizer's step is projected again,
    and the result is retracted. A leaf named `lines` beside `basis` stays orthonormal with it.
    Put clipping, schedules and `optax.partition` inside, not after.

    In a model's `Params`, the optimizer moves the logarithms of the noise levels and the logit of
    `unrelated`. If the tree holds a model, an update that is not finite is replaced by zeros, and
    the optimizer's state is kept. All other leaves are updated as usual.

    Args:
        optimizer: Any optax optimizer.
        where: Which leaves are W, each (..., D, C) with D >= C: a prefix tree of booleans, or a
            function from the parameters to one. None means every leaf named `basis`, or else
            the only matrix in the tree.

    Returns:
        An optax optimizer whose `update` needs the parameters: `update(grads, state, params)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> optimizer = constrain(optax.sgd(10.0))
        >>> w = jnp.eye(3, 2)
        >>> updates, _ = optimizer.update(jnp.ones((3, 2)), optimizer.init(w), w)
        >>> w = optax.apply_updates(w, updates)
        >>> bool(jnp.allclose(w.T @ w, jnp.eye(2), atol=1e-6))
        True
    """

    def init(params: PyTree) -> optax.OptState:
        return init_on_manifold(optimizer, params, where)

    @standard_promotion()
    def update(
        grads: PyTree, state: optax.OptState, params: PyTree = None, **extra: PyTree
    ) -> tuple[PyTree, optax.OptState]:
        if params is None:
            raise ValueError("stiefel.constrain needs params: call update(grads, state, params)")
        updates, next_state = update_on_manifold(optimizer, grads, state, params, where, **extra)
        if Manifold.from_params(params, where).has_model:
            updates, next_state, _ = discard_if_not_finite(updates, next_state, state)
        return updates, next_state

    return optax.GradientTransformationExtraArgs(init, update)


@gated()
def retract(matrix: Float[ArrayLike, "... D C"]) -> Float[Array, "... D C"]:
    """The nearest matrix with orthonormal columns: U V^T of the SVD, by Newton-Schulz steps.

    Args:
        matrix: Matrices of full column rank, (..., D, C) with D >= C.

    Returns:
        Matrices with orthonormal columns, (..., D, C).
    """
    (matrix,) = as_floats(matrix=matrix)
    validate_tall(matrix)
    return compute_polar_factor(matrix)


def random_basis(
    key: PRNGKeyArray, *, dimension: int, planes: int, dtype: DTypeLike = float
) -> Array:
    """A (dimension, 2 planes) basis drawn uniformly.

    Args:
        key: A JAX random key.
        dimension: The number D of values in an example.
        planes: The number J of planes, from 1 to D // 2.
        dtype: The floating type. The default is float32, or float64 in JAX's 64-bit mode.

    Returns:
        A matrix with orthonormal columns, (D, 2J).
    """
    if not 0 < 2 * planes <= dimension:
        raise ValueError(
            f"planes must be from 1 to {dimension // 2} in {dimension} dimensions, got {planes}"
        )
    return retract(jax.random.normal(key, (dimension, 2 * planes), dtype))
