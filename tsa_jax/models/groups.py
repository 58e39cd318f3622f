"""Ready models of groups that are known beforehand: rotations of a picture, and cyclic shifts."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from tsa_jax.core.arrays import check_count
from tsa_jax.core.integers import as_vectors, box, distinct_directions, integer_table
from tsa_jax.models import coupled, multiparameter
from tsa_jax.special.quadrature import MAX_PARAMETERS

__all__ = ["rotations", "shifts"]
__dir__ = __all__.copy

_MOST_ENTRIES = 2**24  # of the basis, which is dense: a whole one for 64 by 64 values


def rotations(size: int, *, planes: int | None = None, sigma: float = 1.0) -> coupled.Params:
    """The rotations of square pictures about their centre, anticlockwise as `datasets.rotate` is.

    The planes are Fourier-Bessel waves on the inscribed disc, down to the finest that the pixels
    resolve. The corners play no part, and what is round is held in `lines`.

    Args:
        size: The side of a picture, in pixels, at least 4.
        planes: How many planes to take, smoothest first. None takes all, up to a size of 64.
        sigma: The noise level. Angles and invariants do not depend on it, but posteriors do:
            `tsa.recalibrate` measures it on pairs.

    Returns:
        A `coupled.Params` for examples of shape (size, size), with a flat prior.

    Examples:
        >>> picture = np.tri(12)
        >>> print(f"{coupled.map_estimate(rotations(12), picture, np.rot90(picture)):.3f}")
        1.571
    """
    import scipy.special  # it is slow to load, and every model imports this module

    check_count("size", size, minimum=4)
    _check_request(size**2, planes, sigma)
    # The disc has about z^2 / 8 planes of wave number below z.
    finest = min(math.pi * size / 2, math.sqrt(8 * (planes or math.inf)) + 4)
    zeros = [scipy.special.jn_zeros(k, int(finest / 3) + 1) for k in range(int(finest))]
    waves = sorted((z, k) for k, own in enumerate(zeros) for z in own[own < finest])
    turning = _first([(z, k) for z, k in waves if k], planes)
    still = [z for z, k in waves if not k and z < turning[-1][0]]
    numbers, frequencies = np.array(sorted(turning, key=lambda wave: wave[1])).T

    down, right = (np.indices((size, size)).reshape(2, -1) - (size - 1) / 2) / (size / 2)
    radii, ring = np.unique(np.hypot(down, right), return_inverse=True)

    def profiles(k: np.ndarray | int, z: np.ndarray | list[float]) -> np.ndarray:
        return (scipy.special.jv(k, np.outer(radii, z)) * (radii < 1)[:, None])[ring]

    # A level background would otherwise leak into the planes that share the pixels' symmetry.
    lines = np.linalg.qr(np.c_[radii[ring] < 1, profiles(0, still)])[0]
    turns = np.exp(1j * np.outer(np.arctan2(-down, right), frequencies))
    basis = np.ascontiguousarray(profiles(frequencies, numbers) * turns).view(float)
    basis -= lines @ (lines.T @ basis)
    # The nearest orthonormal basis, unlike Gram and Schmidt's, treats all quarter turns alike.
    basis /= np.linalg.norm(basis, axis=0)
    lengths, axes = np.linalg.eigh(basis.T @ basis)
    return coupled.Params(
        jnp.asarray(basis @ (axes / np.sqrt(lengths) @ axes.T)),
        sigma,
        _flat(int(frequencies.max())),
        tuple(frequencies.astype(int).tolist()),
        lines=jnp.asarray(lines),
        shape=(size, size),
    )


def shifts(
    shape: int | Sequence[int], *, planes: int | None = None, sigma: float = 1.0
) -> multiparameter.Params:
    """The cyclic shifts of signals, pictures or volumes, by whole samples or not.

    Each axis has an angle, 2 pi times its shift over its side, in the direction of `np.roll`. The
    planes are Fourier waves, and the mean is a line. An even side's Nyquist waves are left out,
    as they fade instead of turning.

    Args:
        shape: The one to three sides of an example.
        planes: How many planes to take, smoothest first. None takes all, up to 4,096 values.
        sigma: The noise level. Angles and invariants do not depend on it, but posteriors do:
            `tsa.recalibrate` measures it on pairs.

    Returns:
        A `multiparameter.Params` for examples of this shape, with a flat prior.
    """
    sides = integer_table("shape", np.atleast_1d(shape), ndim=1)
    if not 0 < len(sides) <= MAX_PARAMETERS or sides.min() < 1 or sides.max() < 3:
        raise ValueError(f"shape must be 1 to {MAX_PARAMETERS} sides, one above 2, got {shape!r}")
    _check_request(size := math.prod(sides.tolist()), planes, sigma)
    waves = distinct_directions(box([np.arange(-reach, reach + 1) for reach in (sides - 1) // 2]))
    smooth = np.argsort(np.square(waves / sides).sum(axis=1), kind="stable")
    waves = waves[np.sort(_first(smooth.tolist(), planes))]
    turns = np.indices(sides.tolist()).reshape(len(sides), -1).T @ (waves / sides).T
    return multiparameter.Params(
        jnp.asarray(np.exp(2j * np.pi * (turns % 1)).view(float) * math.sqrt(2 / size)),
        sigma,
        _flat(len(waves)),
        as_vectors(waves),
        lines=jnp.full((size, 1), size**-0.5, float),
        shape=tuple(sides.tolist()),
    )


def _check_request(size: int, planes: int | None, sigma: float) -> None:
    if planes is not None:
        check_count("planes", planes, minimum=1)
    if not 0 < sigma < math.inf:
        raise ValueError(f"sigma must be a positive number, got {sigma!r}")
    if size * min(2 * (planes or size), size) > _MOST_ENTRIES:
        raise ValueError(
            f"a basis may have {_MOST_ENTRIES:,} entries, so examples of {size:,} values need "
            f"planes={_MOST_ENTRIES // (2 * size)} or fewer"
        )


def _first[Wave](waves: list[Wave], planes: int | None) -> list[Wave]:
    if planes is not None and planes > len(waves):
        raise ValueError(f"planes must be at most {len(waves)} for this shape, got {planes}")
    return waves[:planes]


def _flat(order: int) -> Array:
    return jnp.zeros((order, 2), float)
