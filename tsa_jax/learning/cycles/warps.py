"""Smooth changes of all the angles at once, which the curve can almost make up for.

EM crawls along these, and no single sample's posterior shows how uncertain they are.
"""

import math
from typing import NamedTuple

import numpy as np

from tsa_jax.learning.cycles import curves


class Warps(NamedTuple):
    order: int
    covariance: np.ndarray  # of a warp's 2 order coefficients
    precision: np.ndarray  # (nodes,): of one sample's angle, given the curve

    def leap(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """How far to turn each sample's new weights, for a Newton step along the warps."""
        old, new = curves.mean_direction(before), curves.mean_direction(after)
        basis, moved = curves.waves(np.angle(new), self.order), np.angle(new * old.conj())
        variance = 2 * np.maximum(1 - np.abs(new), 0)
        precision = 1 / np.maximum(variance, 1 / (after @ self.precision))
        # A sample that has changed its mode is not following a warp.
        pull = np.clip(moved * precision, -(most := 2 * np.sqrt(precision)), most)
        shift = 0.7 * basis @ self.covariance @ (pull @ basis)
        return shift * min(1, 0.1 / (np.abs(shift).max() + 1e-12))

    def unrest(self, moved: np.ndarray, weights: np.ndarray) -> float:
        """The mean square of these moves in units of the doubt, but for a turn of them all."""
        return float(np.mean((moved - moved.mean()) ** 2 * (weights @ self.precision)))

    def tempering(self, weights: np.ndarray) -> np.ndarray:
        """The power of each sample's posterior that widens it by the doubt in the warp."""
        basis = curves.basis(len(self.precision), self.order)
        doubt = (basis @ self.covariance * basis).sum(axis=1)
        return 1 / (1 + weights @ (doubt * self.precision))


def measure(
    occupancy: np.ndarray,
    coefficients: np.ndarray,
    rates: np.ndarray | float,
    ridge: np.ndarray,
    prior_order: int,
) -> Warps:
    """For a curve, (2K, D), whose features have precision `rates`, (nodes, D), about it.

    `occupancy` is the number of samples at each node.
    """
    order, nodes = len(coefficients) // 2, curves.grid(len(occupancy))
    basis, warps = curves.waves(nodes, order), curves.waves(nodes, reach := min(order + 1, 6))
    k = np.arange(1, order + 1).repeat(2)
    tangents = (basis.reshape(len(nodes), -1, 2)[..., ::-1] * [-1, 1]).reshape(basis.shape)
    slopes = tangents * k @ coefficients
    precision, basis = (rates * slopes**2).sum(axis=1) + 1e-9, np.c_[np.ones(len(nodes)), basis]
    amounts = np.broadcast_to(occupancy[:, None] * rates, slopes.shape)
    own = np.tensordot(amounts, basis[:, :, None] * basis[:, None], (0, 0))
    own += np.diag(np.r_[1e-9, ridge])
    across = np.tensordot(amounts * slopes, basis[:, :, None] * warps[:, None], (0, 0))
    absorbed = np.tensordot(across, np.linalg.solve(own, across), ((0, 1), (0, 1)))
    information = (warps.T * (occupancy * precision)) @ warps - absorbed
    # The prior resists whatever warps it cannot follow.
    k = np.arange(1, reach + 1).repeat(2)
    stiffness = np.where(k > prior_order, occupancy.sum() / 2, 10) * k**2
    return Warps(reach, np.linalg.inv(information + np.diag(stiffness)), precision)


def learned_prior(weights: np.ndarray, order: int) -> np.ndarray:
    """The log density, with mean exp 1 on the grid, of this order that best fits the samples."""
    basis, logs = curves.basis(weights.shape[1], order), np.zeros(weights.shape[1])
    target, eta = weights.mean(axis=0) @ basis, np.zeros(2 * order)
    for _ in range(12):
        shares = np.exp(logs) / len(logs)
        about, ridge = basis - shares @ basis, 0.1 / len(weights)
        slope = target - shares @ basis - ridge * eta
        eta += np.clip(
            np.linalg.solve((about.T * shares) @ about + ridge * np.eye(2 * order), slope), -1, 1
        )
        logs = basis @ eta
        logs -= np.log(np.exp(logs).mean())
    return logs


def prior_order(weights: np.ndarray) -> int:
    """By BIC: 0 for samples that are spread evenly."""
    occupancy, charge = weights.sum(axis=0), math.log(len(weights))
    return max(range(3), key=lambda k: occupancy @ learned_prior(weights, k) - k * charge)
