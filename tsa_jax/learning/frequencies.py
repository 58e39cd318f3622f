"""Each plane's frequency, from pairs whose angles are known."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from tsa_jax.core.arrays import check_count, matmul
from tsa_jax.core.gate import gated
from tsa_jax.core.scaling import normalised
from tsa_jax.core.trigonometry import phasor, principal
from tsa_jax.models import Params, parts, planes


@gated()
def estimate_frequencies(
    params: Params,
    x: Float[ArrayLike, "N D"],
    y: Float[ArrayLike, "N D"],
    angle: Float[ArrayLike, ""],
) -> Float[Array, " J"]:
    """The paper's estimate of each plane's frequency, from pairs related by one known angle.

    It is each plane's phase advance over the pairs, divided by that angle. Take `angle` as
    large as max|frequency| * angle < pi allows: interpolation understates the motion of a small
    one.

    Args:
        params: The `Params` of any model. Its noise and prior play no part.
        x: Examples, (N, D) or of `params.shape`.
        y: The same examples, each transformed by `angle`, (N, D).
        angle: The angle of every pair, a scalar in radians. Zero gives NaN.

    Returns:
        Real frequencies, (J,), in turns of the plane per turn of the angle. Round them to get
        integers.
    """
    params, (x, y, angle) = planes.prepare(params, x=x, y=y, angle=angle)
    if angle.ndim:
        raise ValueError(f"angle must be a scalar, got shape {angle.shape}")
    u, v = (planes.project(params.basis, parts.framed(params, data)) for data in (x, y))
    advance = normalised(u, axis=None).conj() * normalised(v, axis=None)
    total = advance.reshape(-1, advance.shape[-1]).sum(axis=0)
    return jnp.angle(total) / jnp.where((angle == 0) | (jnp.abs(angle) > math.pi), jnp.nan, angle)


@gated(max_frequency=None)
def plane_coherence(
    params: Params,
    x: Float[ArrayLike, "N D"],
    y: Float[ArrayLike, "N D"],
    angle: Float[ArrayLike, " N"],
    *,
    max_frequency: int = 64,
) -> tuple[Float[Array, " J"], Int[Array, " J"]]:
    """How cleanly each plane turns with the true angles, and the frequency at which it does.

    Coherence is the largest, over integers m, of Re sum conj(u) v exp(-i m angle), divided by
    sqrt(sum |u|^2 sum |v|^2). The sums run over the pairs, and u and v are the plane's complex
    coordinates of x and y. It is 1 for a perfect plane; 0.9 and above counts as clean.

    Args:
        params: The `Params` of any model. Its noise and prior play no part.
        x: Examples, (N, D) or of `params.shape`.
        y: The transformed examples, (N, D).
        angle: Each pair's true angle, (N,), in radians.
        max_frequency: The largest |m| to try. Static.

    Returns:
        (coherence, frequency), each (J,): that largest value, and the integer m that gives it.
    """
    check_count("max_frequency", max_frequency, minimum=0)
    params, (x, y, angle) = planes.prepare(params, x=x, y=y, angle=angle)
    if x.ndim != 2 or x.shape != y.shape or angle.shape != x.shape[:1]:
        raise ValueError(
            f"x, y and angle must have shapes (N, D), (N, D) and (N,), "
            f"got {x.shape}, {y.shape} and {angle.shape}"
        )
    u, v = (planes.project(params.basis, parts.framed(params, data)) for data in (x, y))
    u, v = normalised(u, axis=0), normalised(v, axis=0)
    candidates = np.arange(-max_frequency, max_frequency + 1, dtype=angle.dtype)
    agreement = matmul(phasor(principal(angle) * -candidates[:, None]), u.conj() * v).real
    norm = jnp.sqrt(planes.power(u).sum(axis=0)) * jnp.sqrt(planes.power(v).sum(axis=0))
    return agreement.max(axis=0) / norm, agreement.argmax(axis=0) - max_frequency
