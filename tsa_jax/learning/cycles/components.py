"""The leading components of the samples, in which cycles are sought."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tsa_jax.core.blocks import blocks_of
from tsa_jax.learning.cycles.samples import Samples

MOST_SIZE = 18  # components with a full noise covariance
_SIZES = 2, 3, 4, 5, 6, 8, 10, 12, 15
_MOST_EXACT = 1024  # rows or features, up to which all components are found


class Cloud(NamedTuple):
    """Samples in their leading components, with the group means taken out."""

    scores: np.ndarray  # (N, components), of variance 1
    spreads: np.ndarray  # what each component's standard deviation was
    member: np.ndarray  # (N, groups), 1 for a sample's own group

    @property
    def room(self) -> int:
        """The most components, and the most regressors, that this many samples can support."""
        return _room(*self.member.shape)

    @property
    def sizes(self) -> list[int]:
        most = min(self.room, self.scores.shape[1], MOST_SIZE)
        return [*(size for size in _SIZES if size < most), most]

    def orders(self, most: int, asked: int | None) -> list[int]:
        highest = highest_order(len(self.member), self.member.shape[1], most)
        every = [order for order in (1, 2, 3, 4, 5, 6, 8, 10, 12) if order < highest]
        return [*every, highest] if asked is None else [min(asked, highest)]

    def rows(self, rows: np.ndarray) -> "Cloud":
        return self._replace(scores=self.scores[rows], member=self.member[rows])

    def whitened(self) -> "Cloud":
        """Centred and whitened again, one component after another, as a subset needs."""
        member, root = self.member[:, self.member.any(axis=0)], len(self.scores) ** 0.5
        scores, sizes = np.linalg.qr(centred(self.scores, member))
        return Cloud(
            scores * root, self.spreads[: len(sizes)] * np.abs(sizes.diagonal()) / root, member
        )


class Components(NamedTuple):
    """A sample is about means[group] + units * (axes @ (spreads * scores))."""

    cloud: Cloud
    means: np.ndarray  # (groups, D)
    units: np.ndarray  # (D,)
    axes: np.ndarray  # (D, components), orthonormal
    variance: float  # in all directions together
    data: np.ndarray  # (N, D): centred, and in those units

    @property
    def has_mixed_units(self) -> bool:
        """Whether the loud features could be drowning the others."""
        variances = np.einsum("nd,nd->d", self.data, self.data)
        return bool(variances.mean() > 4 * np.median(variances[variances > 0]))


def _room(count: int, groups: int) -> int:
    return max((count - groups + 1) // 4, 2)


def highest_order(count: int, groups: int, most: int) -> int:
    return min(max((_room(count, groups) - 1) // 2, 1), most)


def centred(rows: np.ndarray, member: np.ndarray) -> np.ndarray:
    return rows - member @ (member.T @ rows / member.sum(axis=0)[:, None])


def find_components(
    rng: np.random.Generator, samples: Samples, rows: np.ndarray, *, standardise: bool
) -> Components:
    """Of these rows. Counts go by their square roots, whose noise is about even."""
    member = samples.member(rows)

    def blocks() -> Iterator[tuple[slice, np.ndarray]]:
        for place, block in samples.blocks(rows):
            yield place, np.sqrt(block) if samples.counts else block

    # Sums are taken from the first row, so that a constant feature comes out as exactly 0.
    origin, shares = next(blocks())[1][0], member / np.maximum(member.sum(axis=0), 1)
    offsets = np.add.reduce([shares[place].T @ (block - origin) for place, block in blocks()])
    reach = functools.reduce(
        np.maximum, (np.abs(block - origin).max(axis=0) for _, block in blocks())
    )
    reach = np.where(reach > 0, reach, reach.max() or 1)
    data = np.empty((len(rows), samples.size), np.float32)
    for place, block in blocks():
        data[place] = (block - origin - member[place] @ offsets) / reach
    deviations = np.sqrt(np.einsum("nd,nd->d", data, data, dtype=float) / len(rows))
    if (deviations > 1e-6).sum() < 2:
        raise ValueError("y has fewer than two features that vary, so it can hold no cycle")
    loudest = (deviations * reach).max()
    units = np.where(standardise & (deviations > 1e-6), deviations * reach, loudest)
    data *= np.where(deviations > 1e-6, reach / units, 0).astype(np.float32)
    axes = _leading_axes(rng, data)
    scores = (data @ axes.astype(np.float32)).astype(float)
    spreads = np.sqrt((scores**2).mean(axis=0))
    variance = np.einsum("nd,nd->", data, data, dtype=float) / len(rows)
    freedom, features = len(rows) - member.any(axis=0).sum(), (deviations > 1e-6).sum()
    real = (spreads > 1e-5 * spreads[0]) & _above_noise(spreads**2, variance, freedom, features)
    real[:2] = True
    spreads = np.maximum(spreads[real], 1e-5 * spreads[0])
    cloud = Cloud(scores[:, real] / spreads, spreads, member[:, member.any(axis=0)])
    return Components(cloud, origin + offsets, units, axes[:, real], float(variance), data)


def _above_noise(leading: np.ndarray, total: float, freedom: int, features: int) -> np.ndarray:
    """Which of the leading variances come before the rest look like those of white noise.

    With more features than samples, such components are random directions among the samples, from
    which a search could only piece together a false curve.
    """
    if features < freedom:
        return np.ones(len(leading), bool)
    rest = (total - leading.cumsum() + leading) / np.maximum(freedom - np.arange(len(leading)), 1)
    above = leading > rest * (1 + np.sqrt(freedom / features)) ** 2  # Marchenko and Pastur's edge
    return np.logical_or.accumulate(above[::-1])[::-1]


def _leading_axes(rng: np.random.Generator, data: np.ndarray) -> np.ndarray:
    (count, size), wanted = data.shape, 2 * MOST_SIZE
    if size <= min(count, _MOST_EXACT):
        span = np.eye(size, dtype=np.float32)
    elif count <= _MOST_EXACT:
        across = np.linalg.eigh(_products(data.T))[1][:, : -2 * wanted : -1]
        span = np.linalg.qr(data.T @ across.astype(np.float32))[0]
    else:
        span = rng.standard_normal((size, 2 * wanted), np.float32)
        for _ in range(6):
            span = np.linalg.qr(data.T @ (data @ span))[0]
    inside = np.linalg.eigh(_products(data @ span))[1][:, : -wanted - 1 : -1]
    return np.linalg.qr(span @ inside)[0]


def _products(rows: np.ndarray) -> np.ndarray:
    """rows^T rows, in float64 without a whole copy."""
    wide = (block.astype(float) for _, block in blocks_of(rows))
    return functools.reduce(np.add, (block.T @ block for block in wide))
