"""Where to look for the first planes: small sets of filters that the group may keep together."""

import math
from collections.abc import Iterator

import numpy as np

from tsa_jax.core.integers import box, leading_sign, shortest_first
from tsa_jax.learning.em.sample import Sample, leading

_READ = 4096  # pairs, which show loud or steady directions well enough
_MARGIN = 120  # further components, without which the leading ones converge slowly


def subspaces(rng: np.random.Generator, sample: Sample, count: int) -> Iterator[np.ndarray]:
    """Each is about `count` filters on the sample, (D + 1, count)."""
    frame = sample.frame

    def on_sample(columns: np.ndarray) -> np.ndarray:
        return frame.filters_in(columns, np.zeros(columns.shape[1]))

    x, y = (frame.ranged(rows) for rows in sample.pairs.read(sample.rows[0][:_READ])[:2])
    x, y = x - x.mean(axis=0), y - y.mean(axis=0)
    units = frame.ranges[:, None]
    # With wide angles, the covariance of y commutes with the group.
    yield on_sample(leading(rng, y, count + _MARGIN)[1][:, :count] / units)
    yield on_sample(steadiest(x, y, count) / units)
    yield on_sample(smoothest(sample.pairs.x.shape[1:], count))


def steadiest(x: np.ndarray, y: np.ndarray, count: int) -> np.ndarray:
    """The features that change least, such as the pixels round the centre of a rotation."""
    both, before, after = (np.einsum("nd,nd->d", a, b) for a, b in ((x, y), (x, x), (y, y)))
    chosen = np.argsort(-both / (before + after + 1e-30))[:count]
    return (np.arange(x.shape[1])[:, None] == chosen).astype(np.float32)


def smoothest(shape: tuple[int, ...], count: int) -> np.ndarray:
    """The longest waves across an example, which shifts and small warps keep to themselves."""
    waves = box([np.arange(side) - side // 2 for side in shape])
    waves = waves[leading_sign(waves) > 0]
    waves = waves[shortest_first(waves)][: count // 2]
    phases = 2 * math.pi * box([np.arange(side) / side for side in shape]) @ waves.T
    return np.concatenate([np.cos(phases), np.sin(phases)], axis=1, dtype=np.float32)
