"""The supplement's algorithm for the generalized Bessel function: convolve gapped tables."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.platforms import anywhere
from tsa_jax.core.tiling import map_tiles
from tsa_jax.core.trigonometry import phasor
from tsa_jax.special import quadrature
from tsa_jax.special.bessel_series import log_iv_less


def convolve_tables(x: Array, phase: Array, max_order: int) -> tuple[Array, Array]:
    """Orders up to `max_order` over exp(sum |x|), NaN if short of three digits; and sum |x|."""
    *batch, variables = x.shape
    x, phase = x.reshape(-1, variables), phase.reshape(-1, variables)
    # The supplement's L, and a far shorter cut for arguments so small that it loses nothing.
    widths = x.dtype.itemsize, 32
    short, long = (quadrature.fft_size(2 * (max_order + n * (16 + variables))) for n in widths)
    eta = jnp.stack([lax.stop_gradient(x), jnp.zeros_like(x)], axis=-1)
    wide = quadrature.nodes_needed(eta, 0) > short - max_order

    def on(size: int) -> Array:
        rows = functools.partial(_convolve, max_order=max_order, size=size)
        return map_tiles(rows, x, phase, row_size=variables * size)

    # Whatever the long cut kept for its gradient, the short one would have to fill with zeros.
    values = lax.cond(anywhere(wide), jax.checkpoint(lambda: on(long)), lambda: on(short))
    scale = jnp.abs(x).sum(axis=-1) + 0 * lax.stop_gradient(values[:, 0].real)
    return values.reshape(*batch, 2 * max_order + 1), scale.reshape(batch)


def _convolve(x: Array, phase: Array, max_order: int, size: int) -> Array:
    """All the convolutions at once, as a product of transforms on `size` points."""
    tables, cut = _gapped_tables(x, phase, size // 2)
    factors = jnp.fft.irfft(tables, size, norm="forward")
    half = jnp.fft.rfft(factors.prod(axis=1), norm="forward")
    # No factor is above 1, and each is off by rounding and by what was cut from its table.
    doubts = 8 * jnp.finfo(x.dtype).eps + lax.stop_gradient(cut)[..., None]
    bounds, moduli = jnp.abs(lax.stop_gradient(factors)) + doubts, jnp.abs(lax.stop_gradient(half))
    error = (bounds.prod(axis=1) * (doubts / bounds).sum(axis=1)).mean(axis=-1)
    wrapped = moduli[:, -x.shape[1] :].max(axis=-1)
    trusted = error + wrapped < 1e-3 * moduli[:, : max_order + 1].max(axis=-1)
    values = quadrature.two_sided(half[:, 1 : max_order + 1], centre=half[:, :1])
    return values * jnp.where(trusted, 1, jnp.nan)[:, None]


def _gapped_tables(x: Array, phase: Array, reach: int) -> tuple[Array, Array]:
    """I_l(x_m) tau_m^l exp(-|x_m|) at each place m l below `reach`; and the mass left out."""
    steps, places = np.arange(1, x.shape[1] + 1)[:, None], np.arange(reach)
    filled = places % steps == 0
    variable, order = np.nonzero(filled)[0], (places // steps)[filled].astype(x.dtype)
    size = jnp.abs(x)[:, variable]
    # At 0 the logarithm has no derivative, but I_l(x) is x / 2 for l = 1 and flatter beyond.
    at_zero = (order == 0) * (1 - size) + (order == 1) * size / 2
    logs = log_iv_less(jnp.asarray(order), jnp.where(size == 0, 1, size), scaled=True)
    moduli = jnp.where(size == 0, at_zero, jnp.exp(logs))
    signs = jnp.where((x[:, variable] < 0) & (order % 2 == 1), -1, 1)
    entries = lax.optimization_barrier(signs * moduli * phasor(order * phase[:, variable]))
    index = filled.cumsum().reshape(filled.shape) - 1
    # A table that is cut early falls off too slowly for its last entry to stand for the rest.
    return jnp.where(filled, entries[:, index], 0), moduli[:, index[:, -1]] * (
        1 + jnp.abs(x) ** 0.5
    )
