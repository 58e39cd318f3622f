"""Frequencies that are high and close together, such as 30 to 37.

Their short relations leave two angles: where a pair is within a lap, and which lap it is on. Many
lines wind through those two almost as well as the true one, which only a sum over all pairs shows.
"""

import math

import numpy as np

from tsa_jax.core.integers import box, leading_sign
from tsa_jax.learning.em import angles

_FAINTEST = 3  # radians of blur, at which a line's pattern has a contrast of 1%


def line_in(c: np.ndarray, flat: np.ndarray, highest: int) -> tuple[np.ndarray, float]:
    """The best frequencies, (J, 1), within the (J, 2) `flat`; and their gain on it in nats."""
    peak = angles.tied(c, flat, np.zeros(2, complex)).peak
    assert peak is not None
    normals = box([np.arange(-highest, highest + 1)] * 2)
    normals = normals[(leading_sign(normals) > 0) & (np.gcd.reduce(normals, axis=1) == 1)]
    tables = flat @ (normals[:, ::-1] * [1, -1]).T
    blurs = np.sum(normals @ np.quantile(peak.spread, 0.5, axis=0) * normals, axis=1)
    tried = np.flatnonzero((np.abs(tables).max(axis=0) <= highest) & (blurs < _FAINTEST**2))
    gains = []
    for some in np.array_split(normals[tried], 1 + len(tried) // 256):
        # A wrapped Cauchy density, whose tails forgive a pair on the wrong peak.
        length = np.minimum(np.exp(-peak.blur(some) / 2), 0.99)
        cosines = np.cos(angles.times(peak.mode, some))
        gains += [*np.log((1 - length**2) / (1 + length**2 - 2 * length * cosines)).sum(axis=0)]
    if not gains:
        return flat[:, :1], -math.inf
    return tables[:, tried[[np.argmax(gains)]]], float(max(gains)) - math.log(len(gains))


def exact_turns(table: np.ndarray) -> np.ndarray:
    """Those of pairs that follow a table, with some noise to put short relations first."""
    rng = np.random.default_rng(0)
    phases = rng.uniform(-np.pi, np.pi, (400, 1)) * table.T
    return angles.cis(phases + 0.2 * rng.standard_normal(phases.shape))
