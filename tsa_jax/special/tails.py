"""One coefficient of the GBF's generating function G, accurate relative to its own size.

Coefficient n is the mean of G(t) / t^n on any circle |t| = exp(a). Rounding is relative to the
integrand's peak, so the circle to take is the one on which that peak is lowest.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import matmul
from tsa_jax.core.trigonometry import cos_sin
from tsa_jax.special import quadrature

_MOST_STEPS = 60


def log_coefficient(order: Array, x: Array, phase: Array, is_i: np.ndarray) -> Array:
    """The complex log of coefficient `order`, (...), for x and phase of shape (..., M)."""
    a = _best_radius(order, *lax.stop_gradient((x, phase)), is_i)
    modulus, winding = _amplitudes(x, a, is_i)
    cos, sin = cos_sin(phase)
    real = jnp.stack([modulus * cos, -modulus * sin], axis=-1)
    imaginary = jnp.stack([winding * sin, winding * cos], axis=-1)
    values, log_mean = quadrature.spectrum(real, imaginary, variables := len(is_i), order)
    vanishes = _vanishes(order, x) & jnp.isfinite(phase.sum(axis=-1) + x.sum(axis=-1) + order)
    trusted = _trusted(*lax.stop_gradient((jnp.abs(values), modulus, winding)))
    value = jnp.where(vanishes, 1, values[..., variables] * jnp.where(trusted, 1, jnp.nan))
    return jnp.where(vanishes, -jnp.inf, jnp.log(value) + (log_mean - order * a))


def _trusted(sizes: Array, modulus: Array, winding: Array) -> Array:
    """Whether the error is small beside the value, or beside what rounding the input would cause.

    `sizes` are the moduli of the coefficient and of its M neighbours on each side.
    """
    variables, eps = modulus.shape[-1], jnp.finfo(modulus.dtype).eps
    m, own = np.arange(1, variables + 1, dtype=modulus.dtype), sizes[..., variables]
    total = jnp.sum(jnp.abs(modulus) + jnp.abs(winding), axis=-1)
    # Rounding in log G is about eps * total at a node, and averages out over those that carry mass.
    nodes = 1 + matmul(jnp.abs(winding), m) / jnp.sqrt(1 + matmul(jnp.abs(modulus), m * m))
    noise = eps * (2 + total * jnp.minimum(2 / jnp.sqrt(nodes), 0.15))
    # The derivatives in x_m and phase_m are the coefficients m below and m above, in these shares.
    known = jnp.maximum(sizes - noise[..., None], 0)
    below, above = known[..., variables - 1 :: -1], known[..., variables + 1 :]
    slopes = jnp.abs(modulus + winding) * below + jnp.abs(modulus - winding) * above
    by_rounding = eps * (slopes.sum(axis=-1) / 2 + total * known[..., variables])
    return noise < jnp.maximum((1e-2 if eps > 1e-10 else 1e-8) * own, 16 * by_rounding)


def _amplitudes(x: Array, a: Array, is_i: np.ndarray) -> tuple[Array, Array]:
    """On t = exp(a + is), a variable adds A cos(ms + phase) + i B sin(ms + phase) to log G."""
    power = jnp.abs(a)[..., None] * np.arange(1, x.shape[-1] + 1, dtype=x.dtype)
    # A tiny x makes up for a huge exponential, so that is applied in two halves.
    half = jnp.exp(jnp.minimum(power / 2, 0.9 * math.log(jnp.finfo(x.dtype).max)))
    grown, gap = lax.optimization_barrier(x * half) * half, -jnp.expm1(-2 * power) / 2
    cosh, sinh = grown * (1 - gap), grown * gap * jnp.sign(a)[..., None]
    return jnp.where(is_i, cosh, sinh), jnp.where(is_i, sinh, cosh)


def _best_radius(order: Array, x: Array, phase: Array, is_i: np.ndarray) -> Array:
    """Minimise the log of the peak over a. It is convex, so bisect on the sign of its slope."""
    m = np.arange(1, x.shape[-1] + 1, dtype=x.dtype)
    cos, sin = cos_sin(phase)

    def halve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high, _, steps = state
        a = (low + high) / 2
        modulus, winding = _amplitudes(x, a, is_i)
        peak = quadrature.argmax(jnp.stack([modulus * cos, -modulus * sin], axis=-1))
        slope = jnp.sum(m * winding * cos_sin(m * peak[..., None] + phase)[0], axis=-1) - order
        # By convexity, no point left in the bracket is lower than this one by more than that.
        unsure = jnp.abs(slope) * (high - a) > 0.25
        low = jnp.where(unsure & (slope > 0), low, a)
        high = jnp.where(unsure & (slope < 0), high, a)
        return low, high, unsure.any(), steps + 1

    # Once any one amplitude is this large, the peak grows faster than t^order.
    ample = 14 * jnp.abs(order) + 6 * jnp.abs(x).sum(axis=-1) + 2
    reach = ((jnp.log(ample)[..., None] - jnp.log(jnp.abs(x))) / m).min(axis=-1)
    reach = jnp.where(jnp.isfinite(reach), reach, 0)
    start: tuple[Array, ...] = -reach, reach, jnp.any(reach > 0), jnp.int32(0)
    low, high, _, _ = lax.while_loop(lambda s: s[2] & (s[3] < _MOST_STEPS), halve, start)
    return (low + high) / 2


def _vanishes(order: Array, x: Array) -> Array:
    """True where G is a function of some t^d, and d does not divide the order."""
    m = np.arange(1, x.shape[-1] + 1, dtype=x.dtype)
    pairs = [(d - 1, k - 1) for d in range(1, len(m) + 1) for k in range(d, len(m) + 1, d)]
    divisor, multiple = np.array(pairs, np.int32).T
    active = (x != 0).astype(x.dtype)
    obstacles = active.sum(axis=-1, keepdims=True) - jnp.zeros_like(x).at[..., divisor].add(
        active[..., multiple]
    )
    skipped = jnp.any((obstacles == 0) & (order[..., None] % m != 0), axis=-1)
    return skipped | ((x == 0).all(axis=-1) & (order != 0))
