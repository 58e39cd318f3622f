"""What a cycle fit found, and how far to trust it."""

import dataclasses

import numpy as np

from tsa_jax.core.blocks import blocks_of
from tsa_jax.learning.cycles import curves, verdict
from tsa_jax.learning.cycles.components import centred
from tsa_jax.learning.cycles.samples import Samples

BINS = 24


@dataclasses.dataclass(frozen=True, repr=False)
class CycleReport:
    """The result of `fit_cycle`. Print it for a summary.

    Attributes:
        structured: Whether the samples lie round a cycle. If not, the angles mean nothing.
        failed: None, or the name of the first test that failed, which the summary explains.
        angles: (N,), each sample's angle in radians: its posterior's mode, or for a sequence the
            smoother's mean direction. A sample's own weight in the fit is left out.
        posterior: (N, L, 2), the natural parameters of each angle for `gvm`, likewise. For a
            sequence it is the von Mises distribution with the smoother's first moment.
        strength: (D,), the share of each feature's variance within groups that follows the cycle,
            from 0 to 1, less what fitting the harmonics would explain by chance.
        peak: (D,), the angle in radians at which each feature is highest.
        occupancy: (24,), the density of samples in even arcs from -pi, where 1 is an even spread.
        order: The highest harmonic of the curve.
        tested: How many samples the verdict rests on.
        gain: Their left-out log-likelihood over a Gaussian's, in nats a sample.
        sharpness: The mean resultant length of their posteriors. A cycle needs 0.9.
        gap: The longest stretch with no samples, as a share of the curve's length.
        p_value: How often Gaussian data of the same covariance gives as good a curve. It is not
            resolved below 0.01, and is NaN if an earlier test failed.
    """

    structured: bool
    angles: np.ndarray
    posterior: np.ndarray
    strength: np.ndarray
    peak: np.ndarray
    occupancy: np.ndarray
    order: int
    failed: str | None
    tested: int
    gain: float
    sharpness: float
    gap: float
    p_value: float

    def __repr__(self) -> str:
        found = f"NO CYCLE FOUND: {verdict.REASONS[self.failed]}" if self.failed else "cycle found"
        relation = "<=" if self.structured else "="
        chance = "" if np.isnan(self.p_value) else f", p {relation} {self.p_value:.2g}"
        # An arc is scarce if chance alone would seldom leave it so empty.
        scarce = (self.occupancy < 0.25) & (len(self.angles) >= 8 * BINS)
        arcs = ", ".join(f"{n * 360 // BINS - 180}" for n in np.flatnonzero(scarce))
        return (
            f"{found}\n"
            f"evidence   {self.gain:.3g} nats a sample over a Gaussian, on {self.tested}{chance}\n"
            f"angles     sharpness {self.sharpness:.3f}, longest gap {self.gap:.0%} of the curve\n"
            f"curve      order {self.order}; {np.sum(self.strength > 0.5)} of {len(self.strength)} "
            "features follow it by more than half"
        ) + (f"\nscarce     in the {360 // BINS}-degree arcs from {arcs}" if arcs else "")


def feature_rhythms(
    samples: Samples, angles: np.ndarray, order: int
) -> tuple[np.ndarray, np.ndarray]:
    """`strength` and `peak`, from each feature's own regression on the harmonics."""
    rows = np.arange(len(samples))
    member = samples.member(rows)
    basis = centred(curves.waves(angles.astype(float), order), member)
    origin = next(samples.blocks(rows[:1]))[1]
    products, sums = np.zeros((2 * order, samples.size)), np.zeros((member.shape[1], samples.size))
    squares, unit = np.zeros(samples.size), None
    for place, block in samples.blocks(rows):
        block = block - origin
        unit = unit or np.abs(block).max() or None
        block /= unit or 1
        products += basis[place].T @ block
        sums += member[place].T @ block
        squares += np.einsum("nd,nd->d", block, block)
    variance = squares - (sums**2 / member.sum(axis=0)[:, None]).sum(axis=0)
    coefficients = np.linalg.lstsq(basis.T @ basis, products, rcond=1e-9)[0]
    variance[variance <= 1e-12 * squares] = np.inf
    left = 1 - (coefficients * products).sum(axis=0) / variance
    freedom, degrees = len(rows) - member.shape[1], curves.basis(360, order)
    peak = np.concatenate([(part @ degrees.T).argmax(1) for _, part in blocks_of(coefficients.T)])
    return np.clip(1 - left * freedom / max(freedom - 2 * order, 1), 0, 1), curves.grid(360)[peak]
