"""Each pair's angles, from the evidence c_j = g_j conj(u_j) v_j / sigma_j^2 of its planes."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import i0e, i1e

from tsa_jax.core.integers import box
from tsa_jax.models.planes import power

# Nodes in the shortest period, by the number of angles. With more angles there are more planes, the
# main peak stands further above the rest, and a coarser grid still finds it.
_NODES = {1: 16, 2: 8, 3: 6}
_RESOLVED = 3  # deviations between nodes, up to which their sum beats Laplace's approximation
_BLOCK = 2**20  # heights held at a time


class Peak(NamedTuple):
    """A Gaussian about each pair's likeliest angles."""

    mode: np.ndarray  # (N, R)
    spread: np.ndarray  # (N, R, R)

    @classmethod
    def at(cls, angles: np.ndarray) -> "Peak":
        return cls(angles, np.zeros((*angles.shape, angles.shape[1]), np.float32))

    def turns(self, frequencies: np.ndarray) -> np.ndarray:
        """The mean of exp(i k . s), (N, F). It never fades so far that its square underflows."""
        fading = np.minimum(self.blur(frequencies) / 2, 20)
        return cis(times(self.mode, frequencies)) * np.exp(-fading)

    def blur(self, frequencies: np.ndarray) -> np.ndarray:
        """The variance of k . s, (N, F)."""
        return times(self.spread.reshape(len(self.mode), -1), outer(frequencies))

    @property
    def log_width(self) -> np.ndarray:
        """The log of the share of all angles that the peak covers."""
        single = self.spread.shape[1] == 1
        volume = self.spread[:, 0, 0] if single else np.linalg.det(self.spread)
        return (np.log(np.maximum(volume, 1e-37)) - self.mode.shape[1] * math.log(2 * math.pi)) / 2


class Posterior(NamedTuple):
    best: np.ndarray  # (N, J): each plane's turn at the likeliest angles
    turns: np.ndarray  # (N, J): its mean turn
    log_mass: np.ndarray  # (N,): log p(v | u) - log p(v | u, the likeliest angles)
    cost: np.ndarray  # (N, J): how much of the expected fit of each plane the others cannot foresee
    phasors: np.ndarray  # (N, angles): the mean of exp(i s)
    peak: Peak | None


def cis(angles: np.ndarray) -> np.ndarray:
    """exp(i angles). NumPy's own is ten times slower."""
    out = np.empty(angles.shape, np.complex64)
    out.real, out.imag = np.cos(angles), np.sin(angles)
    return out


def times(rows: np.ndarray, table: np.ndarray) -> np.ndarray:
    """rows @ table.T, in float32. With one column, broadcasting is far faster."""
    rows, table = rows.astype(np.float32, copy=False), table.astype(np.float32).T
    return rows * table if len(table) == 1 else rows @ table


def outer(rows: np.ndarray) -> np.ndarray:
    return (rows[:, :, None] * rows[:, None, :]).reshape(len(rows), rows.shape[1] ** 2)


def given(angles: np.ndarray, frequencies: np.ndarray) -> Posterior:
    """For pairs whose angles are known."""
    turns, nothing = cis(times(angles, frequencies)), np.zeros((len(angles), 1), np.float32)
    return Posterior(turns, turns, nothing[:, 0], nothing, cis(angles), Peak.at(angles))


def free(c: np.ndarray, turning: np.ndarray, prior: np.ndarray) -> Posterior:
    """For planes with an angle each, under von Mises priors. Only those `turning` have one."""
    eta = c + prior.astype(c.dtype)
    kappa = np.abs(eta) + np.float32(1e-20)
    scaled, best = i0e(kappa), np.where(turning, eta / kappa, 1)
    length = np.where(turning, i1e(kappa) / scaled, 1)
    log_mass = turning * (np.log(scaled) + _log_prior(prior, best))
    turns = best * length
    return Posterior(
        best, turns, log_mass.sum(axis=1), -log_mass - kappa * (1 - length), turns, None
    )


def tied(c: np.ndarray, frequencies: np.ndarray, prior: np.ndarray) -> Posterior:
    """For planes that share R angles, under a von Mises prior on each."""
    size = frequencies.shape[1]
    terms = np.concatenate([frequencies, np.eye(size, dtype=int)])
    harmonics, place = np.unique(terms, axis=0, return_inverse=True)
    member = np.eye(len(harmonics), dtype=c.dtype)[place]
    eta = c @ member[:-size] + prior.astype(c.dtype) @ member[-size:]
    counts = _NODES[size] * np.abs(harmonics).max(axis=0)
    # A narrow prior is a term like any other, so the grid need not resolve it.
    nodes = box([(np.arange(count) / count - 0.5) * 2 * np.pi for count in counts])
    peak = locate(eta, harmonics, nodes)
    best, turns = cis(times(peak.mode, harmonics)), peak.turns(harmonics)
    log_mass = np.minimum(peak.log_width, 0)
    deviations = np.sqrt(np.diagonal(peak.spread, 0, 1, 2))
    broad = np.flatnonzero((_RESOLVED * deviations > 2 * np.pi / counts).all(axis=1))
    table = cis(times(nodes, harmonics)).view(np.float32)
    for rows in np.array_split(broad, 1 + len(broad) * len(nodes) // _BLOCK):
        heights = eta[rows].view(np.float32) @ table.T
        top = heights.max(axis=1, keepdims=True)
        # Smaller weights would be subnormal, and slow.
        total = (weights := np.exp(np.maximum(heights - top, -40))).sum(axis=1, keepdims=True)
        turns[rows] = (weights @ table / total).view(c.dtype)
        at_mode = (eta[rows] * best[rows].conj()).real.sum(axis=1)
        log_mass[rows] = (np.log(total / len(nodes)) + top)[:, 0] - at_mode
    log_mass += _log_prior(prior, best[:, place[-size:]]).sum(axis=1)
    best, planes = best.take(place[:-size], axis=1), turns.take(place[:-size], axis=1)
    share = np.clip((c * best.conj()).real * peak.blur(frequencies), 0, 1 - 1e-7)
    cost = np.minimum(-np.log1p(-share) / 2, np.maximum(-log_mass - size / 2, 0)[:, None])
    return Posterior(best, planes, log_mass, cost, turns[:, place[-size:]], peak)


def locate(c: np.ndarray, slopes: np.ndarray, nodes: np.ndarray) -> Peak:
    """Where sum_j Re(c_j exp(-i slopes_j . t)) is highest: the best node, and Newton's steps."""
    table = cis(times(nodes, slopes)).view(np.float32).T
    blocks = np.array_split(c.view(np.float32), 1 + len(c) * len(nodes) // _BLOCK)
    mode = nodes.astype(np.float32)[np.concatenate([(b @ table).argmax(axis=1) for b in blocks])]
    size, slopes = slopes.shape[1], slopes.astype(np.float32)
    for _ in range(3):  # each cubes the error
        seen = c * cis(times(mode, -slopes))
        curvature = (np.maximum(seen.real, 0) @ outer(slopes)).reshape(-1, size, size)
        # The spread of a flat posterior is that of a whole turn. The rest outweighs rounding.
        curvature += np.eye(size, dtype=np.float32) * (3 / np.pi**2 + 1e-6 * curvature)
        spread = 1 / curvature if size == 1 else np.linalg.inv(curvature)
        mode += (spread * (seen.imag @ slopes)[:, None, :]).sum(axis=2)
    return Peak(mode, spread)


def with_mean(mean: np.ndarray) -> np.ndarray:
    """The complex von Mises parameters with this mean of exp(i s), by Banerjee's approximation."""
    squared = np.minimum(np.abs(mean) ** 2, 1 - 2e-7)
    return mean * (2 - squared) / (1 - squared)


def _log_prior(prior: np.ndarray, phasors: np.ndarray) -> np.ndarray:
    """Over that of a flat one. The chord keeps its digits where a cosine would not."""
    kappa = np.abs(prior).astype(np.float32)
    chord = phasors - cis(np.angle(prior))
    return -kappa / 2 * power(chord) - np.log(i0e(kappa))
