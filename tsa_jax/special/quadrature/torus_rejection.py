"""Many draws from one broad density on a torus, by rejection under a table of upper bounds."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import matmul
from tsa_jax.core.bit_loops import count_up_to
from tsa_jax.core.integers import box

from .terms import phases, rise, turn

_CELLS = 4096
_LEAST_DRAWS = 128  # which repay the table
_TRIES = 8  # a broad density accepts over half, which leaves few draws to the search
_MOST_CONCENTRATION = 1000  # up to which rounding moves a chance by under 1e-4. Few pass beyond


def try_draws(
    key: Array, eta: Array, harmonics: np.ndarray, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """Angles of this `shape`, (..., R), and whether each is an exact draw from exp f, (..., 1)."""
    *batch, size = shape
    if eta.ndim > 2 or math.prod(batch) < _LEAST_DRAWS:
        return jnp.zeros(shape, eta.dtype), jnp.zeros((*batch, 1), bool)
    eta, side = lax.stop_gradient(eta), round(_CELLS ** (1 / size))
    reach, k = math.pi / side, harmonics.astype(eta.dtype)
    centres = jnp.asarray(box([2 * reach * np.arange(side) - math.pi] * size), eta.dtype)
    kappa, local = jnp.hypot(*eta.T), turn(eta, phases(centres, harmonics))
    # Taylor's theorem bounds f - f(0) on each cell.
    tops = (local - eta)[..., 0].sum(-1) + reach * jnp.abs(matmul(local[..., 1], k)).sum(-1)
    tops += matmul(kappa, (reach * np.abs(k).sum(-1)) ** 2) / 2
    running = jnp.cumsum(jnp.exp(tops - tops.max()))
    shares = jax.random.uniform(key, (size + 2, _TRIES, *batch), eta.dtype)
    cell = count_up_to(running[:-1], shares[0] * running[-1])
    angles = centres[cell] + reach * (2 * jnp.moveaxis(shares[2:], 0, -1) - 1)
    passed = shares[1] < jnp.exp(rise(eta, phases(angles, harmonics)) - tops[cell])
    passed = passed[..., None] & (kappa.sum() < _MOST_CONCENTRATION)
    return jnp.take_along_axis(angles, passed.argmax(axis=0)[None], axis=0)[0], passed.any(axis=0)
