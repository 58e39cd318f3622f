"""Arrays on the host, which may be memory-mapped, read a block of rows at a time."""

import math
from collections.abc import Callable, Iterator

import jax
import numpy as np
from tqdm.auto import tqdm

_BLOCK = 2**21  # elements


def stream_blocks[Tree](
    function: Callable[..., Tree],
    *arrays: np.ndarray,
    dtype: np.dtype,
    progress: bool = False,
    width: int = 1,
    numbered: bool = False,
) -> Iterator[Tree]:
    """Like `map_tiles`, from the host and back, for examples of any shape, which are flattened.

    Blocks are padded to a power of two, so that few shapes are ever compiled. `width` is that of
    a row of results. If `numbered`, the function also gets the numbers of its rows.
    """
    count, size = len(arrays[0]), math.prod(arrays[0].shape[1:])
    if any(len(array) != count for array in arrays):
        raise ValueError(f"the arrays must have as many rows, got {[len(a) for a in arrays]}")
    height = 1 << (min(max(count, 16), max(_BLOCK // max(size, width), 1), 8192) - 1).bit_length()
    for rows in tqdm(even_blocks(count, height), unit="block", disable=not progress, leave=False):
        with np.errstate(over="ignore"):
            block = [a[rows].reshape(height, size).astype(dtype, copy=False) for a in arrays]
        parts, structure = jax.tree.flatten(function(*block, *[rows] * numbered))
        yield jax.tree.unflatten(structure, [np.asarray(p)[: count - rows[0]] for p in parts])


def map_blocks[Tree](
    function: Callable[..., Tree], *arrays: np.ndarray, dtype: np.dtype, **options: bool
) -> Tree:
    """All the results of `stream_blocks`, joined."""
    results: list[np.ndarray] = []
    start = 0
    for block in stream_blocks(function, *arrays, dtype=dtype, **options):
        parts, structure = jax.tree.flatten(block)
        results = results or [np.empty((len(arrays[0]), *p.shape[1:]), p.dtype) for p in parts]
        rows = slice(start, start := start + len(parts[0]))
        for whole, part in zip(results, parts, strict=True):
            whole[rows] = part
    return jax.tree.unflatten(structure, results)


def even_blocks(count: int, height: int) -> np.ndarray:
    """Row numbers, (blocks, height). The last row repeats, so one compiled shape serves all."""
    return np.minimum(np.arange(count + -count % height), count - 1).reshape(-1, height)


def largest_magnitude(name: str, array: np.ndarray, first_row: int = 0) -> float:
    """Raises ValueError, naming the row, unless every value is finite."""
    largest = 0.0
    for start, block in blocks_of(array):
        extremes = np.abs([float(block.min()), float(block.max())])
        if not np.isfinite(extremes).all():
            row = first_row + start + np.argwhere(~np.isfinite(block))[0, 0]
            raise ValueError(f"{name} has a non-finite value (NaN or infinity) in row {row}")
        largest = max(largest, *extremes)
    return largest


def blocks_of(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    height = max(_BLOCK // math.prod(array.shape[1:]), 1)
    for start in range(0, len(array), height):
        yield start, array[start : start + height]


def check_range(largest: float, dtype: np.dtype) -> None:
    """Refuse data whose largest value would overflow, or whose digits would underflow."""
    if not float(np.finfo(dtype).tiny) * 2**14 < largest < float(np.finfo(dtype).max) / 2:
        raise ValueError(f"the largest value, {largest:.1e}, is out of range in {dtype}")


def check_radians(angles: np.ndarray) -> None:
    if (farthest := largest_magnitude("angles", angles)) > 2.001 * math.pi:
        raise ValueError(
            f"angles must be radians, from -2 pi to 2 pi, but reach {farthest:.4g}. "
            "Convert degrees with np.radians; wrap whole turns with angles % (2 * np.pi)"
        )
