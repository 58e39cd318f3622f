"""Small linear systems, solved across a batch, where LAPACK would take them one at a time."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def damped_solve(matrix: Array, vector: Array, damping: Array) -> Array:
    """Solve (n, n, ...) and (n, ...), with `damping` on the diagonal and as least pivot."""
    identity = np.eye(size := len(vector), dtype=bool).reshape(size, size, *[1] * damping.ndim)

    def eliminate(n: Array, rows: Array) -> Array:
        row = rows[n] / jnp.maximum(rows[n, n], damping)
        return jnp.where(jnp.asarray(identity)[:, n, None], row, rows - rows[:, n, None] * row)

    rows = jnp.concatenate([jnp.where(identity, matrix + damping, matrix), vector[:, None]], axis=1)
    return lax.fori_loop(0, size, eliminate, rows, unroll=size <= 3)[:, -1]
