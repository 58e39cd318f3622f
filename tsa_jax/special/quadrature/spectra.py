"""All Fourier coefficients of exp(f + ig) up to some order, by FFT."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import Arrays, to_complex, to_pairs
from tsa_jax.core.platforms import by_platform
from tsa_jax.core.row_kernels import Kernel
from tsa_jax.core.tiling import map_tiles
from tsa_jax.core.trigonometry import phasor

from .resolution import node_count, sharpness
from .sums import kahan

MAX_WINDING = 1e7  # sum of k kappa_k over g, which is about the number of nodes that g needs


def spectrum(
    real: Array | None, imaginary: Array | None, order: int, centre: Array | None = None
) -> tuple[Array, Array]:
    """Coefficients -order to order of exp(f + ig), over the mean of exp f; and that mean's log.

    `real` and `imaginary`, (..., K, 2), are the coefficients of f and g, and None stands for zero.
    With `centre`, a whole number for each row, orders are counted from there. That needs g.
    """
    optional = real, imaginary, centre
    arrays = [array for array in optional if array is not None]
    given = tuple(array is not None for array in optional)
    values, log_mean = _spectrum(*arrays, batch_ndim=arrays[0].ndim - 2, order=order, given=given)
    return values, log_mean


@Kernel
def _spectrum(*arrays: Array, order: int, given: tuple[bool, ...]) -> tuple[Array, Array]:
    rows, harmonics, _ = arrays[0].shape
    # With few rows, a longer transform costs little and saves many turns of the loop.
    spare = min(by_platform(cpu=2**10, accelerator=2**21) // max(rows, 1), 4096)
    size = fft_size(max(2 * order + 1, 4 * harmonics + 32, spare))

    def transform(*tile: Array) -> tuple[Array, Array]:
        real, imaginary, centre = _with_gaps(tile, given)
        return _transform(real, imaginary, centre, order, size)

    return map_tiles(transform, *arrays, row_size=4 * size)


def _with_gaps(arrays: Arrays, given: tuple[bool, ...]) -> list[Array | None]:
    remaining = iter(arrays)
    return [next(remaining) if present else None for present in given]


@_spectrum.defjvp
def _spectrum_jvp(
    primals: Arrays, tangents: Arrays, *, order: int, given: tuple[bool, ...]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    real, imaginary, centre = _with_gaps(primals, given)
    real_change, imaginary_change, _ = _with_gaps(tangents, given)
    harmonics = primals[0].shape[1]
    further, log_mean = spectrum(real, imaginary, order + harmonics, centre)
    values = further[..., harmonics:-harmonics]
    change, log_change = jnp.zeros_like(values), jnp.zeros_like(log_mean)
    if real_change is not None:
        modulus = further if imaginary is None else spectrum(real, None, harmonics)[0]
        moments = modulus[..., modulus.shape[-1] // 2 + 1 :][..., :harmonics].conj()
        log_change = jnp.sum(to_pairs(moments) * real_change, axis=(-2, -1))
        change += differentiate(further, real_change) - values * log_change[..., None]
    if imaginary_change is not None:
        change += 1j * differentiate(further, imaginary_change)
    return (values, log_mean), (change, log_change)


def two_sided(positive: Array, *, centre: Array | float) -> Array:
    """Coefficients -n to n of a real function, from those of orders 1 to n and 0."""
    middle = jnp.broadcast_to(jnp.asarray(centre, positive.dtype), (*positive.shape[:-1], 1))
    return jnp.concatenate([positive[..., ::-1].conj(), middle, positive], axis=-1)


def differentiate(coefficients: Array, change: Array) -> Array:
    """Multiply a two-sided series by the polynomial `change`, (..., K, 2).

    This is the derivative of the coefficients of exp f along `change`. It has K fewer orders on
    each side, as those would need coefficients that are not given.
    """
    length, harmonics = coefficients.shape[-1], change.shape[-2]
    size = fft_size(length)
    product = jnp.fft.fft(coefficients, size) * jnp.fft.fft(
        two_sided(to_complex(change).conj() / 2, centre=0), size
    )
    return jnp.fft.ifft(product)[..., 2 * harmonics : length]


def fft_size(least: int) -> int:
    return min(
        odd << max(math.ceil(math.log2(least / odd)), 3) for odd in (1, 3, 5, 9, 15, 27, 45, 135)
    )


def _transform(
    real: Array | None, imaginary: Array | None, centre: Array | None, order: int, size: int
) -> tuple[Array, Array]:
    some = next(part for part in (real, imaginary) if part is not None)
    harmonics, zeros = some.shape[1], jnp.zeros_like(some[:, 0, 0])
    computable, curvature, winding = zeros == 0, zeros, None
    if real is not None:
        sharp = sharpness(real)
        computable, curvature = sharp.computable, sharp.curvature
    if imaginary is not None:
        winding = sharpness(imaginary).slope
        computable &= harmonics * winding <= MAX_WINDING * (1 + 1e-5)
    needed = node_count(harmonics, order, curvature, winding)
    if centre is not None:
        computable &= jnp.abs(centre) <= MAX_WINDING
        needed += jnp.abs(centre)
    needed = jnp.where(computable, needed, 1)
    copies = jnp.ceil(needed.max() / size)
    # A real exp f has a Hermitian spectrum, so half of it is enough.
    orders = jnp.arange(0 if imaginary is None else -order, order + 1, dtype=zeros.dtype)
    if centre is not None:
        orders += centre[:, None]

    def add_copy(copy: Array, sums: Arrays) -> Arrays:
        shift = 2 * math.pi / size * copy / copies

        def on_grid(part: Array) -> Array:
            turn = phasor(shift * np.arange(1, harmonics + 1, dtype=part.dtype)) * (size / 2)
            padding = (0, 0), (1, size // 2 - harmonics)
            return jnp.fft.irfft(jnp.pad(to_complex(part).conj() * turn, padding), size)

        f = zeros[:, None] if real is None else on_grid(real)
        top = jnp.maximum(sums[0], f.max(axis=1))
        weights, scale = jnp.exp(f - top[:, None]), jnp.exp(sums[0] - top)
        if imaginary is None:
            block = jnp.fft.rfft(weights)[:, : order + 1]
        else:
            whole = jnp.fft.fft(weights * phasor(on_grid(imaginary)))
            block = jnp.take_along_axis(whole, jnp.atleast_2d(orders).astype(jnp.int32) % size, 1)
        block *= phasor(-shift * orders)
        gain = jnp.concatenate([weights.mean(axis=1, keepdims=True), block], axis=1)
        return top, *kahan(sums[1] * scale[:, None], sums[2] * scale[:, None] + gain)

    nothing = 0j + zeros[:, None].repeat(1 + orders.shape[-1], 1)
    start: Arrays = zeros + jnp.finfo(zeros.dtype).min, nothing, nothing
    top, totals, _ = lax.fori_loop(jnp.int32(0), copies.astype(jnp.int32), add_copy, start)
    mass = jnp.where(computable, totals[:, 0].real, jnp.nan)
    values = totals[:, 1:] * (1 / (size * mass))[:, None]
    if imaginary is None:
        values = two_sided(values[:, 1:], centre=values[:, :1])
    return values, top + jnp.log(mass / copies)
