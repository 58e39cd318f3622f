"""Sets of filters. A plane is a complex filter f, with u = x f and v = y f."""

import numpy as np
from jax.typing import ArrayLike

from tsa_jax.core.integers import leading_sign
from tsa_jax.learning.em.beliefs import Links
from tsa_jax.learning.em.sample import Part

_NEW = 0.3  # of its variance. A copy of a known plane has less, and a mix with a new one has more


def as_real(columns: np.ndarray) -> np.ndarray:
    """Complex columns, as their real and imaginary parts side by side."""
    return np.ascontiguousarray(columns).view(columns.real.dtype)


def as_complex(columns: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(columns).view(np.result_type(columns, np.complex64))


def product(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Of a real matrix and complex columns."""
    return as_complex(matrix @ as_real(columns))


def coordinates(part: Part, filters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return product(part.x, filters), product(part.y, filters)


def forwards(planes: np.ndarray, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same planes and turns, with each frequency made positive."""
    signs = leading_sign(table)
    return np.where(signs < 0, planes.conj(), planes), table * signs[:, None]


def through(metric: ArrayLike | None, columns: np.ndarray) -> np.ndarray:
    """Real columns of a model's basis, as filters on the data itself."""
    return columns if metric is None else np.asarray(metric).T @ columns


def covariance(v: np.ndarray) -> np.ndarray:
    """Of the real columns. Those that lines leave empty get a variance that changes nothing."""
    columns = as_real(v - v.mean(axis=0))
    matrix = (columns.T @ columns).astype(float) / len(v)
    diagonal = matrix.diagonal()
    return matrix + np.diag(np.where(diagonal > 0, 1e-6 * diagonal, 1))


def patterns_of(y: np.ndarray, v: np.ndarray) -> np.ndarray:
    """What a unit of each real column of v adds to y, as complex columns."""
    moments = y.T @ as_real(v - v.mean(axis=0)) / len(v)
    return as_complex((moments @ np.linalg.inv(covariance(v))).astype(np.float32))


def outside(columns: np.ndarray, filters: np.ndarray, patterns: np.ndarray) -> np.ndarray:
    """Real filters, less whatever would correlate their v with that of the `filters`."""
    return columns - as_real(filters) @ (as_real(patterns).T @ columns)


def alike(links: Links) -> np.ndarray:
    """(J, J): whether two coordinates always turn together, so that any mix of them does too."""
    if links.frequencies is None:
        return np.eye(len(links.real), dtype=bool) | np.outer(links.real, links.real)
    same = (links.frequencies[:, None] == links.frequencies).all(axis=2)
    return same & (links.real[:, None] == links.real)


def separation(v: np.ndarray, links: Links, other: np.ndarray) -> np.ndarray:
    """The (J, J) mix that leaves those `alike` uncorrelated, and of variance 1.

    It makes the columns of `other` orthogonal too, and puts the shortest first.
    """
    mix, v = np.zeros((v.shape[1],) * 2, np.complex64), v.astype(np.complex64)
    for group in map(np.flatnonzero, np.unique(alike(links), axis=0)):
        real, both = links.real[group[0]], (v[:, group] - v[:, group].mean(axis=0), other[:, group])
        spread, gram = ((a.conj().T @ a).astype(complex) / len(a) for a in both)
        sizes, axes = np.linalg.eigh(spread.real if real else spread / 2)
        white = axes / np.sqrt(np.maximum(sizes, 1e-6 * sizes[-1] + 1e-30))
        gram = white.conj().T @ gram @ white
        mix[np.ix_(group, group)] = white @ np.linalg.eigh(gram.real if real else gram)[1]
    return mix


def independent(v: np.ndarray) -> np.ndarray:
    """The numbers of the columns that are mostly new, taken in order. A line's is real."""
    columns = as_real(v - v.mean(axis=0))
    gram = (columns.T @ columns).astype(float)
    known, chosen = np.zeros((len(gram), 0)), []
    for plane in range(v.shape[1]):
        own = 2 * plane + np.flatnonzero(gram.diagonal()[2 * plane : 2 * plane + 2])
        left = gram[:, own] - known @ known[own].T
        if len(own) and np.linalg.eigvalsh(left[own])[0] > _NEW * gram[own, own].mean():
            known = np.hstack([known, left @ np.linalg.inv(np.linalg.cholesky(left[own])).T])
            chosen.append(plane)
    return np.array(chosen, int)
