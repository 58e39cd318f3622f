"""The Gaussian noise that every model of pairs shares: its density, and draws of it."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from tsa_jax.core.arrays import tensordot
from tsa_jax.core.platforms import anywhere
from tsa_jax.core.scaling import times
from tsa_jax.models import parts, plane_major, planes
from tsa_jax.models.protocol import Params

# Terms of up to this many nats per plane may cancel, which costs as many eps per plane.
MAX_CANCELLATION = 256
_MIN_UNSCALED_SIGMA = 2.0**-40  # Below this, squares that matter could underflow in float32.


class Pair(NamedTuple):
    """x and y in the planes, `plane_major` and scaled so that v = R u + noise of level `sigma`."""

    u: Array
    v: Array
    rest: Array | float  # what turns log p(v | u) into log p(y | x), if the pair is related
    otherwise: Array | None  # log p(y), if it is not


def project_pair[P: Params](params: P, x: ArrayLike, y: ArrayLike) -> tuple[P, Pair]:
    """Validate the arguments, and return the `prepare`d parameters and the projected pair."""
    params, vectors = planes.prepare(params, x=x, y=y)
    pair = project_framed_pair(params, *(parts.framed(params, vector) for vector in vectors))
    log_volume = parts.log_volume(params)
    otherwise = None if pair.otherwise is None else pair.otherwise + log_volume
    return params, pair._replace(rest=pair.rest + log_volume, otherwise=otherwise)


def project_framed_pair(params: Params, x: Array, y: Array) -> Pair:
    """Project examples to which `parts.framed` has been applied, without its log-determinant."""
    x, y = plane_major.align_batches(x, y)
    u, v = plane_major.project(params.basis, x), plane_major.project(params.basis, y)
    plane_count = u.shape[1]
    # Coordinates along the lines have shape (L, *batch), where L may be 0.
    lines = params.basis[:, :0] if params.lines is None else params.lines
    u_lines, v_lines = tensordot(lines, x, (0, -1)), tensordot(lines, y, (0, -1))
    rest = _compute_log_outside(params, lines, y, v, v_lines)

    def split_planes_and_lines(values: Array) -> list[Array]:
        return jnp.split(plane_major.expand_to(values, u_lines), [plane_count])

    otherwise = None
    if params.unrelated_moments is not None:
        columns = jnp.concatenate([lax.collapse(v.swapaxes(0, 1), 0, 2), v_lines])
        mean, deviation = (plane_major.expand_to(row, columns) for row in params.unrelated_moments)
        squares = _sum_squares((columns - mean) / deviation, rank=1)
        otherwise = rest + log_normal(squares, 1.0, len(columns)) - jnp.log(deviation).sum()
    if params.gains is not None:
        # A gain of exactly 0 marks a spare plane, so its gradient is 0 too.
        plane_gains, line_gains = split_planes_and_lines(params.gains * (params.gains != 0))
        u, u_lines = u * plane_gains, u_lines * line_gains
    line_residual = (v_lines - u_lines) * (1 / params.sigma)
    if params.levels is not None:
        plane_weights, line_weights = split_planes_and_lines(1 / params.levels)
        u, v, line_residual = u * plane_weights, v * plane_weights, line_residual * line_weights
        rest -= jnp.log(params.levels).sum() + jnp.log(params.levels[:plane_count]).sum()
    if params.lines is not None:
        rest += log_normal(_sum_squares(line_residual, rank=1), params.sigma, len(line_residual))
    return Pair(u, v, rest, otherwise)


def log_terms(params: Params, pair: Pair, inside: Array) -> list[Array]:
    """log p(y, related | x), from log p(v | u); and log p(y, unrelated), if the model has it."""
    if params.unrelated is None or pair.otherwise is None:
        return [inside + pair.rest]
    related = inside + pair.rest + jnp.log1p(-params.unrelated)
    return [related, pair.otherwise + jnp.log(params.unrelated)]


def log_total(params: Params, pair: Pair, inside: Array) -> Array:
    return functools.reduce(jnp.logaddexp, log_terms(params, pair, inside))


def log_normal(squares: Array | float, sigma: ArrayLike, dimension: int) -> Array:
    """Return the log density of isotropic noise whose squared norm is `squares` times sigma^2."""
    return -squares / 2 - dimension * (jnp.log(sigma) + math.log(2 * math.pi) / 2)


def draw(key: Array, params: Params, rotation: Array, x: Array) -> Array:
    """y, with noise of level `sigma` inside the planes and lines and `sigma_outside` elsewhere."""
    key, chance_key = (key, key) if params.unrelated is None else jax.random.split(key)
    noise = jax.random.normal(key, x.shape, x.dtype)
    mean, inside = (
        planes.turned(rotation, planes.coordinates(params, x)),
        planes.along(params, noise),
    )
    v = mean if params.gains is None else times(mean, params.gains)
    v += times(inside, params.sigma * (1 if params.levels is None else params.levels))
    if params.unrelated is not None and params.unrelated_moments is not None:
        middle, deviation = params.unrelated_moments
        flat, columns = (
            middle + deviation * planes.real_columns(params, inside),
            params.basis.shape[1],
        )
        pairs = lax.complex(flat[..., :columns:2], flat[..., 1:columns:2])
        other = jnp.concatenate([pairs, flat[..., columns:]], axis=-1)
        chance = jax.random.uniform(chance_key, (*x.shape[:-1], 1), x.dtype)
        v = jnp.where(chance < params.unrelated, other, v)
    level = planes.outside_level(params)
    return parts.unframed(params, planes.spanned(params, v - times(inside, level)) + level * noise)


def _compute_log_outside(
    params: Params, lines: Array, y: Array, v: Array, v_lines: Array
) -> Array | float:
    """Return the log density of the component of a framed `y` outside the planes and lines."""
    dimension = len(params.basis) - params.basis.shape[1] - lines.shape[1]
    if dimension == 0:
        return 0.0
    sigma = planes.outside_level(params)
    scale = 1 / sigma
    # |y|^2 - |v|^2 needs no further matrix product. Rows in which it would cancel, overflow or
    # underflow take the residual instead.
    inside = _sum_squares(v, rank=2) + _sum_squares(v_lines, rank=1)
    difference = jnp.square(y).sum(axis=-1) - inside
    cancels = inside * scale * scale / 2 > MAX_CANCELLATION * v.shape[1]
    needs_residual = cancels | jnp.isinf(difference) | (sigma < _MIN_UNSCALED_SIGMA)

    # Without the checkpoint, the other branch would fill this one's intermediates with zeros.
    @jax.checkpoint
    def sum_squared_residuals() -> Array:
        residual = y - plane_major.embed(params.basis, v) - tensordot(v_lines, lines, (0, 1))
        return jnp.square(residual * scale).sum(axis=-1)

    exact = lax.cond(
        anywhere(needs_residual), sum_squared_residuals, lambda: jnp.zeros_like(inside)
    )
    squares = jnp.where(needs_residual, 0, difference) * scale * scale
    return log_normal(jnp.where(needs_residual, exact, squares), sigma, dimension)


def _sum_squares(values: Array, *, rank: int) -> Array:
    """Sum the squares of `values` over the first `rank` axes."""
    return jnp.square(values).sum(axis=range(rank))
