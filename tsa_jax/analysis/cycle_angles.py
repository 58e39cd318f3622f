"""On the host: where any number of samples lie on a cycle, and the arc of each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from tsa_jax.core.blocks import map_blocks
from tsa_jax.core.labels import Label, codes
from tsa_jax.distributions import gvm, von_mises
from tsa_jax.learning.cycles.results import angles_of
from tsa_jax.models import cycle

LEVEL = 0.9


class Located(NamedTuple):
    angles: np.ndarray
    posterior: np.ndarray
    log_likelihood: np.ndarray  # of each sample alone; 0 unless it was asked for


def locate(
    params: cycle.Params,
    y: np.ndarray,
    groups: Sequence[Label] | np.ndarray | None,
    *,
    progress: bool = False,
    likelihood: bool = False,
) -> Located:
    """As a fit's report gives them, so smoothed if the model has a motion."""

    def answers(rows: np.ndarray, numbers: np.ndarray) -> tuple[Array, Array | np.ndarray]:
        own = {} if labels is None else {"groups": labels[numbers]}
        log = cycle.log_marginal(params, rows, **own) if likelihood else 0 * rows[:, 0]
        return cycle.posterior(params, rows, **own), log

    labels, dtype = codes(groups), jax.dtypes.canonicalize_dtype(float)
    evidence, logs = map_blocks(answers, y, dtype=dtype, progress=progress, numbered=True)
    angles, posterior = angles_of(np.asarray(evidence), params.motion)
    return Located(angles.astype(dtype), posterior.astype(dtype), np.asarray(logs))


def arcs(posterior: np.ndarray, *, progress: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The ends of each posterior's arc of `LEVEL`."""

    def ends(flat: np.ndarray) -> tuple[Array, Array]:
        if flat.shape[1] == 2:
            return von_mises.arc(flat, LEVEL)
        return gvm.arc(flat.reshape(len(flat), -1, 2), LEVEL)

    low, high = map_blocks(ends, posterior, dtype=posterior.dtype, progress=progress)
    return np.asarray(low), np.asarray(high)


def in_unit(angles: np.ndarray, period: float) -> np.ndarray:
    """From 0 to below `period`."""
    # The first remainder can round up to a whole turn.
    return angles * (period / math.tau) % period % period
