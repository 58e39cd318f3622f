"""The noise levels of a model in training, in units of the pairs' scale."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from tsa_jax.core.arrays import updated
from tsa_jax.learning.runtime.pairs import Pairs
from tsa_jax.models import Params, TiedParams, frequency_table, model_of, tied
from tsa_jax.models.planes import spanning
from tsa_jax.training.step import MAX_TRAINING_CONCENTRATION

NOISE_LEVELS = ("sigma", "sigma_outside")
_IN_UNITS = *NOISE_LEVELS, "centre", "unrelated_moments"
LEAST_SIGMA = 1e-6
_MOST_STEPS = 100  # of EM, which about halve the error in sigma^2, or better


class NoiseSample:
    """One sample of every process's pairs, on which noise levels are solved for."""

    def __init__(self, rng: np.random.Generator, pairs: Pairs) -> None:
        self._pairs, self._rows = pairs, pairs.sample(rng, 4096)

    def loudness(self, params: Params) -> list[float]:
        """The root mean square of y inside the planes and lines, and outside them."""
        y = framed(params, self._rows[1])
        count, totals = self._pairs.processes.all_reduce_sum(
            np.array(len(y)), len(y) * mean_squares(params, y)
        )
        return np.maximum(np.sqrt(totals / count), LEAST_SIGMA).tolist()

    def solved[P: Params](self, params: P) -> P:
        """With the likeliest noise levels for this basis, whatever they were before.

        Each step of EM is a closed form. The first is from the loudness of y, which bounds sigma.
        """
        loudness = self.loudness(params)
        if params.sigma_outside is not None and spanning(params).shape[1] < self._pairs.dimension:
            params = updated(params, sigma_outside=np.asarray(loudness[1], self._pairs.dtype))
        floor, sigma = least_sigma(params, self._pairs), max(loudness)
        for _ in range(_MOST_STEPS):
            params = updated(params, sigma=np.asarray(max(sigma, floor), self._pairs.dtype))
            slope = float(_slope(params, *self._rows))
            count, slope = self._pairs.processes.all_reduce_sum(float(len(self._rows[0])), slope)
            factor = float(em_factor(params, "sigma", slope / count))
            if abs(factor - 1) < 1e-3 or (sigma <= floor and factor < 1):
                break
            sigma = float(params.sigma) * math.sqrt(factor)
        return params


def framed(params: Params, rows: np.ndarray) -> np.ndarray:
    """A (x - centre), on the host."""
    rows = rows if params.centre is None else rows - np.asarray(params.centre)
    return rows if params.metric is None else rows @ np.asarray(params.metric).T


def mean_squares(params: Params, y: np.ndarray) -> np.ndarray:
    """Of each value of framed rows inside the planes and lines, and outside them."""
    size, columns = (basis := spanning(params)).shape
    v = y @ basis
    squares = [np.square(part).sum(dtype=float) for part in (v, y - v @ basis.T)]
    return squares / np.maximum([len(y) * columns, len(y) * (size - columns)], 1)


def em_factor(params: Params, level: str, slope: ArrayLike) -> Array:
    """What EM multiplies a level's square by, given the mean log-likelihood's slope in its log.

    That slope is the expected squared residual over the level's square, less the count of values.
    """
    size, inside = params.basis.shape
    inside += 0 if params.lines is None else params.lines.shape[1]
    count = size if params.sigma_outside is None else inside if level == "sigma" else size - inside
    return jnp.maximum(1 + slope / max(count, 1), 1e-4)  # less would be lost in rounding


@jax.jit
def _slope(params: Params, x: Array, y: Array, *angles: Array) -> Array:
    def total(sigma: Array) -> Array:
        return log_likelihood(updated(params, sigma=sigma), x, y, *angles).sum()

    return jax.jvp(total, (params.sigma,), (params.sigma,))[1]


def log_likelihood(params: Params, x: Array, y: Array, *angles: Array) -> Array:
    """Of y given x, and of the angles too where they are known."""
    if angles and isinstance(params, TiedParams):
        return tied.log_joint(params, angles[0], x, y)
    return model_of(params).log_marginal(params, x, y)


def least_sigma(params: Params, pairs: Pairs) -> float:
    """The `sigma_floor` for the planes of this model that move."""
    if not isinstance(params, TiedParams):
        return LEAST_SIGMA
    moving = np.asarray(params.basis)[:, frequency_table(params).any(axis=1).repeat(2)]
    y = pairs.read(pairs.own(pairs.held_out[:: 1 + len(pairs.held_out) // 1024]))[1]
    energy = max(
        pairs.processes.all_gather(
            lambda: float(np.square(framed(params, y) @ moving).sum(axis=1).max(initial=0))
        )
    )
    return sigma_floor(energy)


def sigma_floor(energy: float) -> float:
    """For pairs whose squared length in the planes reaches `energy`.

    Noiseless data would drive sigma down until the posteriors passed the quadrature's limit.
    """
    return max(math.sqrt(energy / MAX_TRAINING_CONCENTRATION), LEAST_SIGMA)


def rescale[P: Params](params: P, factor: float) -> P:
    """The same model for data multiplied by `factor`."""
    lengths = {name: getattr(params, name) for name in _IN_UNITS}
    return updated(params, **{name: a * factor for name, a in lengths.items() if a is not None})
