"""The pairs that a fit learns from, in coordinates that are free of their units."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tsa_jax.learning.runtime.examples import split_apart
from tsa_jax.learning.runtime.pairs import Pairs

_WHITENED = 256  # leading components. More would cost large images more than they save
ROUNDING = 1e-6  # of the loudest variance, below which float32 sums hold only rounding
_RARE = 0.03  # of its range: the deviation of a feature that moves in one example in 1,000
_PER_DIMENSION = 40  # pairs, with which errors in the filters add 3% to the noise
_LEAST_READ, _CHEAP, _MOST_VALUES = 8192, 2**18, 2**26
_MOST_CHECKED = 2048  # pairs, which fix a plane's noise to 1%


class Whitening(NamedTuple):
    """A symmetric matrix that gives the leading components variance 1, and the rest less."""

    axes: np.ndarray  # (D, P), loudest first
    factors: np.ndarray  # (P,)
    rest: float

    @classmethod
    def of(cls, rng: np.random.Generator, rows: np.ndarray, count: int) -> "Whitening":
        variances, axes = leading(rng, rows, count)
        floor = ROUNDING * variances[0] + 1e-30
        partial = len(variances) < rows.shape[1]
        rest = (partial * variances[-1] + floor) ** -0.5
        return cls(axes, (variances + floor) ** -0.5, float(rest))

    def apply(self, rows: np.ndarray, exponent: int = 1) -> np.ndarray:
        rest = self.rest**exponent
        inside = rows @ self.axes * (self.factors**exponent - rest).astype(rows.dtype)
        return inside @ self.axes.T + rest * rows


def leading(
    rng: np.random.Generator, rows: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The largest variances of centred rows, and their axes."""
    span = None
    if rows.shape[1] > count:
        span = rng.standard_normal((rows.shape[1], count), np.float32)
        for _ in range(2):
            span = np.linalg.qr(rows.T @ (rows @ span))[0]
        rows = rows @ span
    variances, axes = np.linalg.eigh((rows.T @ rows).astype(float) / len(rows))
    axes = axes[:, ::-1].astype(np.float32)
    return np.maximum(variances[::-1], 0), axes if span is None else span @ axes


class Frame(NamedTuple):
    """z = [whitening((x - mean) / ranges), 1]. The constant lets a filter hold a centre."""

    mean: np.ndarray
    ranges: np.ndarray
    whitening: Whitening

    @classmethod
    def of(cls, rng: np.random.Generator, arrays: list[np.ndarray], count: int) -> "Frame":
        some = np.concatenate([rows[: _LEAST_READ // 4] for rows in arrays[:2]])
        mean = some.mean(axis=0, dtype=float).astype(some.dtype)
        # A deviation, unlike a range, would blow up the rare ink at the edge of a picture.
        ranges = np.max([[rows.max(0) - mean, mean - rows.min(0)] for rows in arrays], axis=(0, 1))
        live = (some.std(axis=0) > _RARE * ranges) & (ranges > 8 * np.spacing(np.abs(mean)))
        ranges[~live] = np.maximum(ranges[~live], np.median(ranges[live]) if live.any() else 1)
        return cls(mean, ranges, Whitening.of(rng, ((some - mean) / ranges).astype("f4"), count))

    def enter(self, rows: np.ndarray) -> np.ndarray:
        out = np.ones((len(rows), rows.shape[1] + 1), np.float32)
        for start in range(0, len(rows), height := 1 + _CHEAP // rows.shape[1] * 4):
            block = slice(start, start + height)
            out[block, :-1] = self.whitening.apply(self.ranged(rows[block]))
        return out

    def ranged(self, rows: np.ndarray) -> np.ndarray:
        return ((rows - self.mean) / self.ranges).astype(np.float32, copy=False)

    def filters_out(self, filters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Real filters on z, as filters on x - mean and their offsets."""
        return self.whitening.apply(filters[:-1].T).T / self.ranges[:, None], filters[-1]

    def filters_in(self, filters: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        inside = self.whitening.apply(filters.T * self.ranges, -1).T
        return np.ascontiguousarray(np.vstack([inside, offsets]), np.float32)

    def patterns_out(self, patterns: np.ndarray) -> np.ndarray:
        """Real directions of z, as directions of x."""
        return self.whitening.apply(patterns[:-1].T, -1).T * self.ranges[:, None]


def with_constant(rows: np.ndarray, value: float = 1) -> np.ndarray:
    return np.concatenate([rows, np.full((len(rows), 1), value, np.float32)], axis=1, dtype="f4")


class Part(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    angles: np.ndarray | None = None  # (N, R), where they are known

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "Part":
        return Part(function(self.x), function(self.y), self.angles)

    def first(self, count: int) -> "Part":
        return Part(
            self.x[:count], self.y[:count], None if self.angles is None else self.angles[:count]
        )


class Sample(NamedTuple):
    """Filters learn on `train`. Noise is measured, and every choice made, on `check`."""

    train: Part
    check: Part
    raw: Part  # `check`, in the units of the data
    frame: Frame
    pairs: Pairs
    rows: tuple[np.ndarray, np.ndarray]  # in `pairs`, of `train` and `check`
    tick: Callable[[float | None], object]  # hears of each step, with the criterion if it has one

    @classmethod
    def of(
        cls, rng: np.random.Generator, pairs: Pairs, tick: Callable[[float | None], object] = bool
    ) -> "Sample":
        size = pairs.dimension
        wanted = max(_LEAST_READ, _PER_DIMENSION * size, min(_CHEAP // size, 4 * _LEAST_READ))
        wanted = min(wanted, max(_MOST_VALUES // size, _MOST_CHECKED), pairs.training_count)
        rows = pairs.draw(rng, (wanted,))
        checked = np.arange(min(max(wanted // 5, min(wanted // 3, 32)), _MOST_CHECKED))
        check, unused = split_apart(pairs.examples(rows), checked)
        parts = np.delete(rows, np.union1d(check, unused)), rows[check]
        train, raw = (Part(*pairs.read(part)) for part in parts)
        # The last components of a few examples are far too quiet for new ones.
        count = min(_WHITENED, len(np.unique(pairs.examples(parts[0]))) // 3 + 1)
        frame = Frame.of(rng, [*train[:2], *raw[:2]], count)
        return cls(
            train.mapped(frame.enter), raw.mapped(frame.enter), raw, frame, pairs, parts, tick
        )

    def first(self, training: int, checked: int) -> "Sample":
        rows = self.rows[0][:training], self.rows[1][:checked]
        return self._replace(
            train=self.train.first(training), check=self.check.first(checked), rows=rows
        )

    def rough(self) -> "Sample":
        """Enough to find the planes that are mostly signal."""
        size = self.pairs.dimension
        rows = min(_PER_DIMENSION // 4 * size, _MOST_VALUES // 2 // size)
        return self.first(max(rows, _LEAST_READ // 4), _MOST_CHECKED // 2)

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "Sample":
        return self._replace(train=self.train.mapped(function), check=self.check.mapped(function))
