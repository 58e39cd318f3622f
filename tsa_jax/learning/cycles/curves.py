"""One step of EM for a closed curve through a few components, with a full noise covariance.

Angles lie on a grid. Each sample is judged by the curve and the noise that the others give, or its
own weight would pin it wherever it started. The code runs on NumPy and JAX arrays alike.
"""

import math
from typing import NamedTuple

import numpy as np

# The least variance of noise, for components of variance 1. It keeps noiseless data in range.
_LEAST_SCATTER = {4: 1e-4, 8: 1e-9}  # by the bytes of the precision


def grid(nodes: int) -> np.ndarray:
    return np.arange(nodes) * (2 * np.pi / nodes) - np.pi


def waves(angles: np.ndarray, order: int) -> np.ndarray:
    """cos s, sin s, cos 2s, ... on a new last axis."""
    phases = angles[..., None] * np.arange(1, order + 1)
    return np.stack([np.cos(phases), np.sin(phases)], axis=-1).reshape(*angles.shape, 2 * order)


def basis(nodes: int, order: int) -> np.ndarray:
    return waves(grid(nodes), order)


def weights_at(angles: np.ndarray, nodes: int) -> np.ndarray:
    """Certain angles, each shared between the two nodes beside it."""
    apart = ((angles[..., None] + np.pi) * (nodes / (2 * np.pi)) - np.arange(nodes) + 1) % nodes - 1
    return np.maximum(1 - np.abs(apart), 0)


def mean_direction(weights: np.ndarray) -> np.ndarray:
    """E exp(is) of each row of weights on the grid."""
    return weights @ np.exp(1j * grid(weights.shape[-1]))


def angles_of(weights: np.ndarray) -> np.ndarray:
    return np.angle(mean_direction(weights))


def moves(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return np.angle(mean_direction(after) * mean_direction(before).conj())


def whitening(covariance: np.ndarray) -> np.ndarray:
    return np.linalg.inv(np.linalg.cholesky(covariance)).T


class Curve(NamedTuple):
    """The regression of the scores on the groups and on the harmonics of the angle."""

    coefficients: np.ndarray  # (groups + 2K, d)
    inverse: np.ndarray  # of the regressors' products
    scatter: np.ndarray  # (d, d), of the residuals
    regressors: np.ndarray  # (N, groups + 2K), as expected under each sample's weights


def regress(
    scores: np.ndarray,
    member: np.ndarray,
    weights: np.ndarray,
    basis: np.ndarray,
    ridge: np.ndarray,
) -> Curve:
    """The M-step. `member` marks groups, and `basis` holds the harmonics at the nodes."""
    xp, groups = scores.__array_namespace__(), member.shape[1]
    regressors = xp.concat([member, weights @ basis], axis=1)
    across = member.T @ regressors
    own = (basis.T * weights.sum(axis=0)) @ basis + xp.diag(ridge)
    inverse = xp.linalg.inv(xp.concat([across, xp.concat([across[:, groups:].T, own], axis=1)]))
    products = regressors.T @ scores
    coefficients = inverse @ products
    floor = _LEAST_SCATTER[scores.dtype.itemsize] * xp.eye(scores.shape[1], dtype=scores.dtype)
    scatter = scores.T @ scores - products.T @ coefficients + len(scores) * floor
    return Curve(coefficients, inverse, scatter, regressors)


class LeftOut(NamedTuple):
    """How each sample lies to the curve that the others give, in units of their scatter."""

    squares: np.ndarray  # (N, nodes): the squared residual at each angle
    doubt: np.ndarray  # (N, nodes): 1 plus the variance of the curve there
    log_volume: np.ndarray  # (N, 1): of the others' scatter, over that of all
    log_scatter: np.ndarray  # of that of all


def leave_out(scores: np.ndarray, curve: Curve, basis: np.ndarray) -> LeftOut:
    """Taking a sample away changes the regression and the scatter by rank one."""
    xp, groups = scores.__array_namespace__(), len(curve.inverse) - basis.shape[1]
    root = xp.linalg.cholesky(curve.scatter)
    whiten = xp.linalg.inv(root).T
    member, coefficients = curve.regressors[:, :groups], curve.coefficients @ whiten
    z, path = scores @ whiten - member @ coefficients[:groups], basis @ coefficients[groups:]
    residual = z - curve.regressors[:, groups:] @ coefficients[groups:]

    def total(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a * b).sum(axis=1, keepdims=True)

    pull, of_group = curve.regressors @ curve.inverse, member @ curve.inverse[:groups]
    rest = xp.maximum(1 - total(pull, curve.regressors), 1e-3)
    influence = total(pull[:, :groups], member) + pull[:, groups:] @ basis.T
    at_node = total(basis @ curve.inverse[groups:, groups:], basis).T
    leverage = total(of_group[:, :groups], member) + 2 * of_group[:, groups:] @ basis.T + at_node
    shift, own = influence / rest, total(residual, residual)
    along = total(z, residual) - residual @ path.T
    plain = total(z, z) - 2 * z @ path.T + total(path, path).T + shift * (2 * along + shift * own)
    left = xp.maximum(1 - own / rest, 1e-3)
    squares = xp.maximum(plain, 0) + (along + shift * own) ** 2 / (rest * left)
    log_scatter = 2 * xp.log(xp.diagonal(root)).sum()
    return LeftOut(squares, 1 + leverage + influence * shift, xp.log(left), log_scatter)


def log_student(left_out: LeftOut, size: float, freedom: float) -> np.ndarray:
    """The log density of each sample at each angle, but for `log_student_constant`."""
    xp = left_out.squares.__array_namespace__()
    log_doubt = xp.log(left_out.doubt)
    tail = xp.log(left_out.doubt + left_out.squares) - log_doubt
    log_volume = size * log_doubt + left_out.log_volume + left_out.log_scatter
    return -((freedom + 1) * tail + log_volume) / 2


def log_student_constant(size: int, freedom: float, padding: int = 0, count: int = 1) -> float:
    """For `size` components with this many degrees of freedom, beside float32 padding."""
    gammas = math.lgamma((freedom + 1) / 2) - math.lgamma((freedom + 1 - size) / 2)
    return gammas - size * math.log(math.pi) / 2 + padding * math.log(_LEAST_SCATTER[4] * count) / 2


def normalised_weights(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The E-step: weights that sum to 1, and the log of the mean of exp(logs), for each row."""
    xp = logs.__array_namespace__()
    weights = xp.exp(logs - (top := logs.max(axis=1, keepdims=True)))
    mass = weights.sum(axis=1, keepdims=True)
    return weights / mass, (top + xp.log(mass / logs.shape[1]))[:, 0]


def to_harmonics(logs: np.ndarray, order: int) -> np.ndarray:
    """The coefficients, (..., order, 2), of a trigonometric polynomial given on the grid."""
    *batch, nodes = logs.shape
    return (logs @ basis(nodes, order) * (2 / nodes)).reshape(*batch, order, 2)


def turned(weights: np.ndarray, angles: np.ndarray | float) -> np.ndarray:
    """Weights whose moments are those of s + angles. They may ring below zero."""
    spectrum = np.fft.rfft(weights)
    turns = np.exp(-1j * np.multiply.outer(angles, np.arange(spectrum.shape[-1])))
    return np.fft.irfft(spectrum * turns, weights.shape[-1])


def alignment(angles: np.ndarray, others: np.ndarray) -> tuple[int, float, float]:
    """The sign and turn that take `angles` nearest to `others`, and their mean cosine then."""
    agreement = {sign: np.exp(1j * (others - sign * angles)).mean() for sign in (1, -1)}
    sign = max(agreement, key=lambda sign: abs(agreement[sign]) + 1e-9 * sign)
    return sign, float(np.angle(agreement[sign])), abs(agreement[sign])


def evenly(angles: np.ndarray) -> np.ndarray:
    """Evenly spaced angles in the same order."""
    return np.argsort(np.argsort(angles % (2 * np.pi))) * 2 * np.pi / len(angles) - np.pi
