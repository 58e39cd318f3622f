"""How many nodes a trigonometric polynomial needs, and tables of its harmonics."""

import functools
import math
import operator
from decimal import Decimal
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from tsa_jax.core.arrays import matmul, to_complex

MAX_CONCENTRATION = 1e9
MAX_ORDER = 4096  # a row that is broad costs time in proportion to the square of its order
LARGEST_TABLE = 2**18  # nodes times harmonics; larger ones are worked out as they are needed
_PESSIMISM = 1.5  # the bound on aliasing overstates its log by more than this


class Sharpness(NamedTuple):
    """Sums of kappa_k (k / K)^p for p = 0 to 3. Term p bounds |f^(p)| / K^p."""

    total: Array
    slope: Array
    curvature: Array
    jerk: Array

    @property
    def computable(self) -> Array:
        return is_computable(self.total)


def is_computable(total: Array) -> Array:
    """False for a total concentration that is past the limit, or is not finite."""
    return total <= MAX_CONCENTRATION * (1 + 1e-5)


def sharpness(eta: Array) -> Sharpness:
    """Measure rows of coefficients, (rows, K, 2)."""
    rows, harmonics, _ = eta.shape
    weights = (np.arange(1, harmonics + 1) / harmonics) ** np.arange(4)[:, None]
    # These layouts keep the CPU's loops long however few harmonics there are.
    if harmonics <= 6 and rows > 1024:
        columns = lax.split(eta.reshape(rows, -1), [1] * 2 * harmonics, axis=1)
        parts = zip(columns[::2], columns[1::2], strict=True)
        kappas = [lax.sqrt(a * a + b * b)[:, 0] for a, b in parts]
        return Sharpness._make(sum(map(operator.mul, w, kappas)) for w in weights.tolist())
    pairs = eta.reshape(-1, 2)
    kappa = lax.optimization_barrier(jnp.sqrt(pairs[:, 0] ** 2 + pairs[:, 1] ** 2))
    return Sharpness(*matmul(weights.astype(eta.dtype), kappa.reshape(rows, harmonics).T))


def check_order(eta: Array) -> None:
    if eta.shape[-2] > MAX_ORDER:
        raise ValueError(f"the highest harmonic is {eta.shape[-2]}, and the limit is {MAX_ORDER}")


def within_limit(eta: Array) -> Array:
    """`Sharpness.computable` for eta of any batch shape."""
    rows = lax.stop_gradient(eta).reshape(-1, *eta.shape[-2:])
    return sharpness(rows).computable.reshape(eta.shape[:-2])


def depth(dtype: DTypeLike) -> float:
    """How far below its peak f must lie for exp f to be lost in rounding."""
    return -math.log(jnp.finfo(dtype).eps)


def node_count[Values: (Array, np.ndarray)](
    harmonics: int,
    order: int,
    curvature: Values,
    winding: Array | None = None,
    nats: ArrayLike = 0,
    allowance: ArrayLike = 0,
) -> Values:
    """Nodes at which the trapezoid rule has the first `order` coefficients of exp(f + ig) right.

    `curvature` is that of f and `winding` the slope of g, as in `Sharpness`. Moving the contour
    by b / K bounds the aliasing error for any b > 0, and the b below is close to the best.
    `nats` is how far the error must fall, if not to rounding, which `allowance` nats then relax.
    NumPy input gives a static answer.
    """
    xp: ModuleType = np if isinstance(curvature, np.ndarray) else jnp
    nats = nats if np.any(nats) else depth(curvature.dtype) - _PESSIMISM - allowance
    reach = xp.sqrt(2 * nats / (curvature + 1e-6))
    if winding is not None:
        reach = xp.minimum(reach, xp.cbrt(3 * nats / (winding + 1e-6)))
    half_sinh = reach / xp.sqrt(2 + 2 * xp.sqrt(1 + reach**2))  # sinh(b / 2), as sinh b = reach
    growth = 2 * curvature * half_sinh**2 + (0 if winding is None else winding * reach)
    return order + harmonics * (growth + nats) / xp.log1p(reach + 2 * half_sinh**2)


def nodes_needed(eta: Array, order: int) -> Array:
    """`node_count` for rows of coefficients, and 0 for those that cannot be computed."""
    sharp = sharpness(eta)
    return jnp.where(sharp.computable, node_count(eta.shape[1], order, sharp.curvature), 0)


def compute_allowance[Values: (Array, np.ndarray)](curvature: Values) -> Values:
    """Return the nats by which the rounding of f itself exceeds eps, up to a factor of 100."""
    xp: ModuleType = np if isinstance(curvature, np.ndarray) else jnp
    return xp.log1p(xp.minimum(curvature / 2, 100))


def curvature_limit(
    harmonics: int, nodes: np.ndarray, dtype: DTypeLike, *, absolute: bool
) -> np.ndarray:
    """The inverse of `node_count`, rounded down; -1 where the nodes are too few even for f = 0.

    Unless the error must be `absolute`, it may grow like the rounding of f itself.
    """
    curvatures = np.r_[0, np.geomspace(1e-6, 1e7, 2000)]
    allowance = 0 if absolute else compute_allowance(curvatures)
    needed = node_count(harmonics, 0, curvatures, nats=depth(dtype) - _PESSIMISM - allowance)
    return np.r_[-1, curvatures][np.searchsorted(needed, nodes)]


def chord_table(harmonics: int, nodes: int, dtype: DTypeLike) -> np.ndarray:
    """Chords of k s at the nodes s = 2 pi j / nodes, as (nodes, harmonics, 2)."""
    steps = np.outer(np.arange(nodes), np.arange(1, harmonics + 1))
    angle = 2 * np.pi / nodes * ((steps + nodes // 2) % nodes - nodes // 2)
    return np.stack([-2 * np.sin(angle / 2) ** 2, np.sin(angle)], axis=-1).astype(dtype)


def chords_at(index: Array, harmonics: int, nodes: int, dtype: DTypeLike) -> Array:
    """Rows `index` of `chord_table`."""
    if harmonics * nodes <= LARGEST_TABLE:
        return jnp.asarray(chord_table(harmonics, nodes, dtype)).at[index].get(mode="clip")
    return jnp.asarray(chord_table(1, nodes, dtype)[:, 0])[multiply_modulo(index, harmonics, nodes)]


def multiply_modulo(indices: Array, harmonics: int, modulus: Array | int) -> Array:
    """Return k `indices` mod `modulus` for k = 1 to `harmonics`, on a new last axis."""
    k, indices = np.arange(1, harmonics + 1, dtype=np.int32), indices[:, None]
    # The product is taken in two parts, as it could pass 32 bits.
    return (indices * (k // 128) % modulus * 128 + indices * (k % 128)) % modulus


def rise_by_fft(eta: Array, nodes: int) -> Array:
    """f - f(0) at more than 2K nodes, as (rows, nodes), with no table."""
    f = jnp.fft.irfft(jnp.pad(to_complex(eta).conj(), ((0, 0), (1, 0))), nodes) * (nodes / 2)
    return f - f[:, :1]


@functools.cache
def gauss_legendre(points: int) -> np.ndarray:
    """Nodes and weights on [0, 1], as (2, points). NumPy's outer weights are 200 roundings off."""
    x = np.array([*map(Decimal, np.polynomial.legendre.leggauss(points)[0])])
    for _ in range(2):
        before, value = 0 * x + 1, x
        for n in range(2, points + 1):
            before, value = value, ((2 * n - 1) * x * value - (n - 1) * before) / n
        x = x - value / (slope := points * (before - x * value) / (1 - x * x))
    return np.array([(x + 1) / 2, 1 / ((1 - x * x) * slope**2)], float)
