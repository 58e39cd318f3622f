"""The global maximum of a trigonometric polynomial."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import Arrays
from tsa_jax.core.platforms import repeat, skippable
from tsa_jax.core.row_kernels import Kernel
from tsa_jax.core.tiling import map_tiles
from tsa_jax.core.trigonometry import wrap

from . import circle_pruning as pruning
from .resolution import Sharpness, check_order, sharpness

_MOST_STEPS = 40
_NEAR = 8  # nats that a centre may lie below the peak, by a bound that overstates them severalfold


def centre(eta: Array, small: float = 64) -> Array:
    """An angle from which to measure f without cancellation: near `argmax`, or 0 if f is small.

    Up to a total concentration of `small`, rounding is no worse than that of turning f.
    """
    return _centre(lax.stop_gradient(eta), batch_ndim=eta.ndim - 2, small=small)[0]


def argmax(eta: Array) -> Array:
    """The angle at which f is highest, for eta of shape (..., K, 2); 0 where f is constant."""
    return _argmax(eta, batch_ndim=eta.ndim - 2)[0]


@Kernel
def _centre(eta: Array, *, small: float) -> tuple[Array]:
    return _over_tiles(functools.partial(_centre_rows, small=small), eta)


@Kernel
def _argmax(eta: Array) -> tuple[Array]:
    return _over_tiles(_argmax_rows, eta)


def _over_tiles(search: Callable[[Array], Array], eta: Array) -> tuple[Array]:
    check_order(eta)
    return (map_tiles(search, eta, row_size=2 * pruning.cell_count(eta.shape[1])),)


@_argmax.defjvp
def _argmax_jvp(primals: Arrays, tangents: Arrays) -> tuple[tuple[Array], tuple[Array]]:
    (eta,), (change,) = primals, tangents
    angle = argmax(eta)
    k = np.arange(1, eta.shape[-2] + 1, dtype=eta.dtype)
    cos, sin = jnp.cos(k * angle[..., None]), jnp.sin(k * angle[..., None])
    curvature = jnp.sum(k**2 * (eta[..., 0] * cos + eta[..., 1] * sin), axis=-1)
    slope_change = jnp.sum(k * (change[..., 1] * cos - change[..., 0] * sin), axis=-1)
    flat = curvature <= 0
    return (angle,), (slope_change * jnp.where(flat, 0, 1 / jnp.where(flat, 1, curvature)),)


def _centre_rows(eta: Array, small: float) -> Array:
    sharp, count = sharpness(eta), pruning.cell_count(eta.shape[1])
    wanted = sharp.computable & (sharp.total > small)
    rough = wanted & (pruning.peak_error(eta, sharp, count) < _NEAR)

    def estimate(angle: Array) -> Array:
        peaks, offsets = lax.optimization_barrier(pruning.cell_peaks(eta, count))
        cells = (np.fft.fftfreq(count) * count).astype(eta.dtype)[:, None]
        best = jnp.where(peaks == peaks.max(axis=0), cells + offsets, -count).max(axis=0)
        return jnp.where(rough, wrap(best * (2 * math.pi / count)), angle)

    return skippable(rough.any(), estimate, _search(eta, sharp, wanted & ~rough))


def _argmax_rows(eta: Array) -> Array:
    # The maximum does not depend on scale, so there is no limit on concentration here.
    scale = jnp.abs(eta.reshape(len(eta), -1).T).max(axis=0)
    eta = eta / jnp.where(scale > 0, scale, 1)[:, None, None]
    sharp = sharpness(eta)
    return _search(eta, sharp, sharp.computable & (scale > 0))


def _search(eta: Array, sharp: Sharpness, wanted: Array) -> Array:
    """The maximum of each `wanted` row, and 0 for the others that can be computed."""
    count = pruning.cell_count(eta.shape[1])

    def keep_best(best: tuple[Array, Array], live: pruning.Cells) -> tuple[Array, Array]:
        t, rise = _climb(live.series, 8 * jnp.finfo(eta.dtype).eps * sharp.total[live.row])
        value = live.height + rise
        index = jnp.where(live.number > count // 2, live.number - count, live.number)
        top = best[0].at[live.row].max(value)
        angle = jnp.where(value == top[live.row], (2 * index + t) * (math.pi / count), -jnp.inf)
        return top, jnp.where(top > best[0], -jnp.inf, best[1]).at[live.row].max(angle)

    zeros = jnp.zeros_like(sharp.total)
    _, angle = pruning.fold_live_cells(
        keep_best, (zeros - jnp.inf, zeros), eta, sharp, wanted, count, depth=0
    )
    return jnp.where(sharp.computable, wrap(angle), jnp.nan)


def _climb(series: Array, rounding: Array) -> tuple[Array, Array]:
    """The highest peak on each cell, by Newton's method from starts on both sides of any peak.

    Two peaks between neighbouring starts are found by one start each. Three that close together
    differ in height by no more than rounding.
    """
    gaps = 4 if series.dtype == np.float32 else 12
    reach = 2 / gaps
    starts = np.linspace(-1, 1, gaps + 1, dtype=series.dtype)[:, None]
    powers = np.arange(1, len(series) + 1, dtype=series.dtype)[:, None]
    first = series * powers
    second = first[1:] * powers[:-1]
    settled = math.sqrt(jnp.finfo(series.dtype).eps)

    def newton(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        t, _, steps = state
        slope = first[0] + pruning.rise(first[1:], t)
        bend = second[0] + pruning.rise(second[1:], t)
        step = slope / jnp.maximum(-bend, jnp.abs(slope) / reach + jnp.finfo(t.dtype).tiny)
        return jnp.clip(t + step, starts - reach, starts + reach), t, steps + 1

    def moving(state: tuple[Array, Array, Array]) -> Array:
        t, before, steps = state
        return jnp.any(jnp.abs(t - before) > settled) & (steps < _MOST_STEPS)

    t = starts + jnp.zeros_like(rounding)
    t, _, _ = repeat(moving, newton, (t, t + 1, jnp.int32(0)), stride=6)
    # A start held back just short of a peak must not beat the peak itself through rounding.
    held = (t <= starts - reach) | (t >= starts + reach)
    value = pruning.rise(series, t) - jnp.where(held, rounding, 0)
    return jnp.take_along_axis(t, value.argmax(axis=0)[None], axis=0)[0], value.max(axis=0)
