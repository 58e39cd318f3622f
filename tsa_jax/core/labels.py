"""Labels of groups, as integers that `jit` can compare."""

import numbers
import zlib

import numpy as np
from jax import Array

Label = int | str


def as_label(value: object) -> Label:
    """Whole numbers of any type count as one; anything else counts by its text."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, numbers.Real) and float(value).is_integer():
        return int(value)  # type: ignore[call-overload]
    return value.decode() if isinstance(value, bytes) else str(value)


def code(label: Label) -> int:
    """A small integer is its own code, so traced labels need no translation."""
    small = isinstance(label, int) and abs(label) < 2**31
    return int(label) if small else zlib.crc32(repr(label).encode()) - 2**31


def codes(labels: object) -> Array | np.ndarray | None:
    if labels is None or isinstance(labels, Array):
        return labels
    given = np.asarray(labels)
    found = {value: code(as_label(value)) for value in set(given.ravel().tolist())}
    return np.array(
        [found.get(value, 2**31 - 1) for value in given.ravel().tolist()], np.int32
    ).reshape(given.shape)
