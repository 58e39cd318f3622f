"""Distances, neighbours and a kernel between orbits, measured in the planes and lines.

The prior plays no part here: every transformation counts alike. Nor does the noise. A model's
`centre` and `metric` are applied to the examples first.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from tsa_jax.analysis import neighbours
from tsa_jax.core.arrays import check_count, flattened
from tsa_jax.core.blocks import even_blocks
from tsa_jax.core.buckets import bucketed
from tsa_jax.core.gate import admit, admit_params, gated, on_host, standard_promotion
from tsa_jax.core.scaling import times
from tsa_jax.models import Params, model_of, planes
from tsa_jax.models.protocol import Examples

__all__ = ["distance", "log_kernel", "nearest"]
__dir__ = __all__.copy


_PAIRS_AT_ONCE = 2**14


@bucketed(x=1, y=1)
@gated()
def distance(params: Params, x: Examples, y: Examples) -> Float[Array, "..."]:
    """The least |W^T y - R(angle) W^T x| over all angles.

    Args:
        params: The `Params` of any model. Its prior plays no part.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.
        y: Examples, (..., D). Batch axes broadcast with those of `x`.

    Returns:
        Distances inside the span of the basis, (...), in the units of the data.
    """
    params, arrays = planes.prepare(params, x=x, y=y)
    return neighbours.distance(params, *(planes.coordinates(params, data) for data in arrays))


@standard_promotion()
def nearest(
    params: Params, queries: ArrayLike, database: ArrayLike, *, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """The k database rows nearest to each query by `distance`.

    The search is exact, and of rows at equal distance the earlier comes first. It runs on the
    host, and either array may be memory-mapped.

    Args:
        params: The `Params` of any model. Its prior plays no part.
        queries: Examples, (Q, D) or of `params.shape`.
        database: Examples to search, (N, D) or of `params.shape`.
        k: The number of neighbours, from 1 to N.

    Returns:
        (distances, indices): NumPy arrays, each (Q, k), nearest first. Distances are in the
        units of the data, and indices are rows of `database`.

    Raises:
        ValueError: If a shape or `k` is wrong, or a value is not finite.
    """
    params = admit_params(Params, params)
    check_count("k", k, minimum=1)
    queries, database = on_host("queries", queries), on_host("database", database)
    queries, database = (flattened(array, params.shape) for array in (queries, database))
    for name, array in ("queries", queries), ("database", database):
        if array.shape[1:] != (len(params.basis),):
            raise ValueError(f"{name} must have shape (N, {len(params.basis)}), got {array.shape}")
    if k > len(database):
        raise ValueError(f"k={k} is more than the {len(database)} rows of the database")
    ready, _ = planes.prepare(params, x=admit("x", queries[:0]), y=admit("y", database[:0]))
    planes.check_orthonormal(ready)
    return neighbours.nearest(ready, queries, database, int(k))


@gated()
def log_kernel(
    params: Params,
    x: Float[ArrayLike, "N D"],
    y: Float[ArrayLike, "M D"],
    *,
    bandwidth: Float[ArrayLike, ""] | None = None,
) -> Float[Array, "N M"]:
    """The log of the mean over angles of exp(-|W^T y - R(angle) W^T x|^2 / (2 bandwidth^2)).

    The kernel is invariant in each argument and positive definite.

    Args:
        params: The `Params` of any model. Its prior plays no part.
        x: Examples, (N, D) or of `params.shape`.
        y: Examples, (M, D) or of `params.shape`.
        bandwidth: A positive scalar in the units of the data. None means `params.sigma`.

    Returns:
        The log of the kernel between every row of `x` and every row of `y`, (N, M).
    """
    model = model_of(params)
    x, y = (flattened(jnp.asarray(data), params.shape) for data in (x, y))
    if x.ndim != 2 or y.ndim != 2:
        raise ValueError(f"x and y must be (N, D) and (M, D), got {x.shape} and {y.shape}")
    width = params.sigma if bandwidth is None else bandwidth
    params, (x, y, width) = planes.prepare(params, x=x[:, None], y=y, bandwidth=width)
    if width.ndim:
        raise ValueError(f"bandwidth must be a scalar, got shape {width.shape}")
    width = jnp.where(width > 0, width, jnp.nan)
    u, v = (times(planes.coordinates(params, data), 1 / width) for data in (x[:, 0], y))
    count = params.basis.shape[1] // 2

    @jax.checkpoint
    def against_all(u: Array) -> Array:
        along_lines = planes.power(u[:, None, count:] - v[:, count:]).sum(axis=-1)
        return model.log_mean_kernel(params, u[:, None, :count], v[:, :count]) - along_lines / 2

    tiles = max(-(-len(u) * len(v) // _PAIRS_AT_ONCE), 1)
    if tiles == 1:
        return against_all(u)
    rows = even_blocks(len(u), -(-len(u) // tiles)).astype(np.int32)
    return lax.map(against_all, u[rows]).reshape(-1, len(v))[: len(u)]
