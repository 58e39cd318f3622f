"""The planes that every model shares: their checks, their coordinates, and the group action.

Columns 2j and 2j + 1 of the basis span plane j, whose coordinates are read as one complex number.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tsa_jax.core.arrays import (
    as_floats,
    batch_shape,
    flattened,
    is_shaped,
    matmul,
    to_pairs,
    updated,
)
from tsa_jax.core.gate import standard_promotion
from tsa_jax.core.scaling import inverse_scale, magnitude, times
from tsa_jax.core.trigonometry import tamed
from tsa_jax.models import parts, plane_major
from tsa_jax.models.constraints import validate_values
from tsa_jax.models.protocol import Params, parts_of


def prepare[P: Params](params: P, **data: ArrayLike) -> tuple[P, list[Array]]:
    """Check shapes, and bring parameters and data to one precision. `x` and `y` are vectors."""
    own = {name: getattr(params, name) for name in ("basis", "sigma", "prior")}
    own |= {"sigma_outside": outside_level(params)} | (extra := parts_of(params))
    basis, sigma, prior, outside, *arrays = as_floats(**own, **data)
    extra, arrays = dict(zip(extra, arrays, strict=False)), arrays[len(extra) :]
    if basis.ndim != 2 or basis.shape[1] % 2 or not 0 < basis.shape[1] <= basis.shape[0]:
        raise ValueError(f"basis must have shape (D, 2J) with 0 < 2J <= D, got {basis.shape}")
    for name, value in ("sigma", sigma), ("sigma_outside", outside):
        if value.ndim:
            raise ValueError(f"{name} must be a scalar, got shape {value.shape}")
    if params.shape and (min(params.shape) < 1 or math.prod(params.shape) != len(basis)):
        raise ValueError(f"shape {params.shape} does not hold the basis's {len(basis)} values")
    named = dict(zip(data, arrays, strict=True))
    vectors = {name: flattened(named[name], params.shape) for name in "xy" if name in named}
    for name, array in vectors.items():
        if array.shape[-1:] != basis.shape[:1]:
            shaped = f", or end in {params.shape}" * bool(params.shape)
            raise ValueError(
                f"{name} must have shape (..., {len(basis)}) to match basis{shaped}, "
                f"got {array.shape}"
            )
    batch_shape(**{name: array.shape[:-1] for name, array in vectors.items()})
    sigma, outside = (jnp.where(value > 0, value, jnp.nan) for value in (sigma, outside))
    extra = parts.checked(extra, *basis.shape)
    ready = updated(params, basis=basis, sigma=sigma, sigma_outside=outside, prior=prior, **extra)
    ready.check(planes=basis.shape[1] // 2)
    return ready, [*(named | vectors).values()]


def shaped_like(params: Params, x: ArrayLike, flat: Array) -> Array:
    """Examples that were made from `x`, in the form in which that was given."""
    shaped = is_shaped(jnp.asarray(x).shape, params.shape)
    return flat.reshape(flat.shape[:-1] + params.shape) if shaped else flat


def check_usable(params: Params) -> None:
    """On the host: raise ValueError for a model that could only give NaN."""
    with standard_promotion():
        jax.eval_shape(prepare, params)
    validate_values(params)


def spanning(params: Params) -> np.ndarray:
    """On the host: the basis, and then any lines."""
    return np.hstack([np.asarray(a) for a in (params.basis, params.lines) if a is not None])


def check_orthonormal(params: Params) -> None:
    """On the host: raise ValueError unless W^T W is I, to what bfloat16 or a sloppy step keeps."""
    basis = spanning(params).astype(float)
    with np.errstate(all="ignore"):
        gap = np.abs(basis.T @ basis - np.eye(basis.shape[1])).max()
    if not gap <= 1e-2:
        raise ValueError(
            f"the basis must have orthonormal columns, but W^T W is {gap:.2g} from the identity; "
            "stiefel.retract gives the nearest basis that has"
        )


def coordinates(params: Params, x: Array) -> Array:
    """Those of an example in the planes, and then its real ones along any lines.

    A spare plane, which has a gain of 0, holds nothing.
    """
    u = along(params, parts.framed(params, x))
    return u if params.gains is None else times(u, jnp.abs(jnp.sign(params.gains)))


def turned(rotation: Array, u: Array) -> Array:
    """`coordinates` after this rotation of each plane."""
    ends = [(0, 0)] * (rotation.ndim - 1) + [(0, u.shape[-1] - rotation.shape[-1])]
    return jnp.pad(rotation, ends, constant_values=1) * u


def real_columns(params: Params, u: Array) -> Array:
    """`coordinates` as real numbers, one for each column of the basis and then of the lines."""
    inside, lines = jnp.split(u, [params.basis.shape[1] // 2], axis=-1)
    return jnp.concatenate([lax.collapse(to_pairs(inside), u.ndim - 1), lines.real], axis=-1)


def along(params: Params, framed: Array) -> Array:
    """The `coordinates` of an example that is framed already."""
    u = project(params.basis, framed)
    return u if params.lines is None else jnp.concatenate([u, matmul(framed, params.lines)], -1)


def spanned(params: Params, u: Array) -> Array:
    """The framed example with these `coordinates`."""
    inside = embed(params.basis, u[..., : (count := params.basis.shape[1] // 2)])
    return inside if params.lines is None else inside + matmul(u[..., count:].real, params.lines.T)


def project(basis: Array, x: Array) -> Array:
    """W^T x, as J complex coordinates."""
    return lax.complex(*jnp.split(matmul(x, _real_parts_first(basis)), 2, axis=-1))


def embed(basis: Array, u: Array) -> Array:
    """W u, for J complex coordinates."""
    return matmul(jnp.concatenate([u.real, u.imag], axis=-1), _real_parts_first(basis).T)


def transform[P: Params](
    params: P, angle: ArrayLike, x: ArrayLike, angles: int, rotation: Callable[[P, Array], Array]
) -> Array:
    """W R W^T x, where `rotation` gives each plane's exp(i phi) from this many `angles`."""
    params, (angle, flat) = prepare(params, angle=angle, x=x)
    if angle.shape[-1:] != (angles,):
        raise ValueError(f"angle must have shape (..., {angles}), got {angle.shape}")
    batch_shape(angle=angle.shape[:-1], x=flat.shape[:-1])
    u = turned(rotation(params, tamed(angle)), coordinates(params, flat))
    return shaped_like(params, x, parts.unframed(params, spanned(params, u)))


def compute_evidence(params: Params, u: Array, v: Array) -> Array:
    """Return c_j = conj(u_j) v_j / sigma^2 for `plane_major` coordinates."""
    scale = 1 / params.sigma
    product = plane_major.multiply_conjugate(u * scale, v * scale)
    # Infinity becomes NaN, as later steps could turn it into a finite value.
    return product + 0 * product


def rescale_if_underflow(params: Params, u: Array, is_flat: Array, axis: tuple[int, ...]) -> Array:
    """Scale up `u` where its evidence would underflow. Where `is_flat`, the MAP is unchanged."""
    size = magnitude(u, axis) / params.sigma
    return u * jnp.where(is_flat & (size < 2**-30), inverse_scale(size), 1)


def power[Values: (Array, np.ndarray)](u: Values) -> Values:
    """|u|^2, smooth at 0."""
    return u.real**2 + u.imag**2


def outside_level(params: Params) -> Array | float:
    return params.sigma if params.sigma_outside is None else params.sigma_outside


def _real_parts_first(basis: Array) -> Array:
    # Reordering the basis once is cheaper than striding through every row of the batch.
    return jnp.concatenate([basis[:, 0::2], basis[:, 1::2]], axis=1)
