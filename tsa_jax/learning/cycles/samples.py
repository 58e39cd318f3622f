"""Samples on the host, dense, memory-mapped or sparse, checked once and read a block at a time."""

import dataclasses
import math
from collections.abc import Iterator

import jax
import numpy as np
from jax.typing import ArrayLike

from tsa_jax.core.blocks import check_radians, check_range, largest_magnitude
from tsa_jax.core.gate import on_host
from tsa_jax.core.labels import Label, as_label, code

LEAST_SAMPLES, MOST_GROUPS = 16, 64
_BLOCK = 2**22  # elements read at a time


@dataclasses.dataclass(frozen=True)
class Samples:
    source: np.ndarray  # or a sparse matrix in rows
    counts: bool
    labels: tuple[Label, ...]  # () for no groups
    group: np.ndarray  # each sample's place among the labels
    known: np.ndarray  # angles, NaN where unknown

    def __len__(self) -> int:
        return self.source.shape[0]

    @property
    def size(self) -> int:
        return math.prod(self.source.shape[1:])

    @property
    def dtype(self) -> np.dtype:
        wide = self.source.dtype.kind == "f" and self.source.dtype.itemsize > 4
        return jax.dtypes.canonicalize_dtype(np.float64 if wide else np.float32)

    def member(self, rows: np.ndarray) -> np.ndarray:
        """(rows, groups), 1 for a sample's own group."""
        return np.eye(max(len(self.labels), 1))[self.group[rows]]

    def blocks(self, rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Sorted `rows`, flat and in float64, each block with its place among them."""
        height = max(_BLOCK // self.size, 1)
        for start in range(0, len(rows), height):
            block = self.source[rows[place := slice(start, start + height)]]
            block = block.toarray() if hasattr(block, "toarray") else block
            yield place, np.asarray(block, float).reshape(-1, self.size)


def load_samples(
    y: ArrayLike, *, counts: bool, groups: object, angles: ArrayLike | None
) -> Samples:
    """Raises ValueError, naming the fault, for anything that cannot be fitted."""
    source = y.tocsr() if hasattr(y, "tocsr") else on_host("y", y)
    on_host("y", np.empty(0, source.dtype))
    if source.ndim < 2 or math.prod(source.shape[1:]) < 2:
        raise ValueError(f"y must have shape (N, D) with D >= 2, or (N, H, W), got {source.shape}")
    count = source.shape[0]
    labels, group = _groups(groups, count)
    if count < (least := LEAST_SAMPLES + max(len(labels) - 1, 0)):
        raise ValueError(f"too few samples: a cycle needs at least {least}, got {count}")
    known = np.full(count, np.nan) if angles is None else on_host("angles", angles).astype(float)
    if known.shape != (count,):
        raise ValueError(f"angles must have shape ({count},), NaN where unknown, got {known.shape}")
    check_radians(np.where(np.isnan(known), 0, known))
    samples, largest = Samples(source, counts, labels, group, known), 0.0
    for place, block in samples.blocks(np.arange(count)):
        largest = max(largest, largest_magnitude("y", block, first_row=place.start))
        if counts and (wrong := (block < 0) | (block != np.rint(block))).any():
            row, column = np.argwhere(wrong)[0]
            raise ValueError(
                f"counts must be whole and not negative, but row {place.start + row} of y holds "
                f"{block[row, column]:g}"
            )
    check_range(largest or 1, samples.dtype)
    return samples


def _groups(groups: object, count: int) -> tuple[tuple[Label, ...], np.ndarray]:
    if groups is None:
        return (), np.zeros(count, int)
    given = np.asarray(groups)
    if given.shape != (count,):
        raise ValueError(
            f"groups must hold one label for each of {count} samples, got {given.shape}"
        )
    if np.ma.is_masked(groups) or any(label is None or label != label for label in given.tolist()):
        raise ValueError("groups has a missing label")
    own = [as_label(label) for label in given.tolist()]
    labels = sorted(set(own), key=lambda label: (isinstance(label, str), label))
    if len(labels) > MOST_GROUPS or len({*map(code, labels)}) < len(labels):
        raise ValueError(f"groups has {len(labels)} labels, and the limit is {MOST_GROUPS}")
    group = np.array([*map({label: n for n, label in enumerate(labels)}.get, own)])
    if (sizes := np.bincount(group)).min() < 3:
        raise ValueError(
            f"group {labels[sizes.argmin()]!r} has only {sizes.min()} of the samples: its own mean "
            "would hide their angles, so each group needs at least 3"
        )
    return tuple(labels), group
