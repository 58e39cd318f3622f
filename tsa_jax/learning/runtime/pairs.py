"""Training pairs on the host, checked once and read a block at a time."""

import dataclasses
import math
import warnings
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from tsa_jax.core.arrays import check_count, updated
from tsa_jax.core.blocks import blocks_of, check_radians, check_range, largest_magnitude
from tsa_jax.core.gate import on_host
from tsa_jax.learning.runtime.examples import signatures, split_apart
from tsa_jax.training.sharding import ProcessGroup

_MOST_HELD_OUT = 4096
LEAST_PAIRS = 50
# Times the size of nine examples in ten. Such a pair weighs as much as a batch of the others.
_WILD = 20


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Arrays of N examples each, which may be memory-mapped. They are never copied whole.

    Rows come back flat and divided by `scale`, so that training sees values of size about 1.
    They are numbered through the parts of all processes, of which x and y are this one's.
    """

    x: np.ndarray
    y: np.ndarray
    scale: float
    dtype: np.dtype
    held_out: np.ndarray  # sorted row numbers, spread evenly, which `draw` never returns
    wild: np.ndarray  # those of pairs with a gross outlier
    unused: np.ndarray  # the wild ones, and those with an example that is held out
    signatures: np.ndarray  # (2, N), of this process's examples
    angles: np.ndarray | None  # the true ones, (N, R), where the user has them
    processes: ProcessGroup
    starts: np.ndarray  # the first row of each process, and then the number of rows

    @property
    def dimension(self) -> int:
        return math.prod(self.x.shape[1:])

    @property
    def training_count(self) -> int:
        return int(self.starts[-1]) - len(self.held_out) - len(self.unused)

    def in_precision[Tree](self, tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: np.asarray(leaf, self.dtype), tree)

    def shaped[Tree](self, params: Tree) -> Tree:
        """The model, for examples of the shape of these if they are not flat."""
        return updated(params, shape=self.x.shape[1:]) if self.x.ndim > 2 else params

    def owners(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def own(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.owners(rows) == self.processes.rank]

    def alone(self, planes: int | None) -> "Pairs":
        """This process's part, as if there were no other."""
        _check_enough(len(self.x), planes or 1)
        first, starts = self.starts[self.processes.rank], np.array([0, len(self.x)])
        rows = {
            name: self.own(getattr(self, name)) - first for name in ("held_out", "wild", "unused")
        }
        return updated(self, **rows, processes=ProcessGroup(), starts=starts)

    def examples(self, rows: np.ndarray) -> np.ndarray:
        """The (2, rows) `signatures` of x and y at our own `rows`."""
        return self.signatures[:, rows - self.starts[self.processes.rank]]

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """x and y at our own `rows`, each of shape rows.shape + (D,); then the angles, if known."""
        rows = rows - self.starts[self.processes.rank]

        def scaled(array: np.ndarray) -> np.ndarray:
            chosen = array[rows.ravel()].reshape(*rows.shape, self.dimension)
            chosen = chosen.astype(np.promote_types(chosen.dtype, self.dtype), copy=False)
            chosen /= self.scale
            return chosen.astype(self.dtype, copy=False)

        known = [] if self.angles is None else [self.angles[rows].astype(self.dtype)]
        return scaled(self.x), scaled(self.y), *known

    def sample(self, rng: np.random.Generator, most: int) -> tuple[np.ndarray, ...]:
        """`read` our own among up to `most` distinct training rows."""
        return self.read(self.own(self.draw(rng, (min(most, self.training_count),))))

    def batches(self, rng: np.random.Generator, steps: int, size: int) -> tuple[ArrayLike, ...]:
        """Training batches, each array (steps, rows, ...). Under a mesh, weights come last.

        Every process draws the same rows, reads its own, and fills up with rows of weight 0.
        """
        rows, devices = self.draw(rng, (steps, size)), self.processes.device_counts
        if self.processes.mesh is None:
            return self.read(rows)
        mine = self.owners(rows) == np.arange(len(devices))[:, None, None]
        # Room for five standard deviations keeps the shape, and so the compiled loop, the same.
        shares = np.diff(self.starts) / self.starts[-1]
        likely = np.minimum(size * shares + 5 * np.sqrt(size * shares * (1 - shares)), size)
        room = math.ceil((np.maximum(likely, mine.sum(axis=2).max(axis=1)) / devices).max())
        step, column = np.nonzero(mine[self.processes.rank])
        place = mine[self.processes.rank].cumsum(axis=1)[step, column] - 1
        filled = []
        for array in *self.read(rows[step, column]), np.full(len(step), 1 / size, self.dtype):
            shape = steps, room * devices[self.processes.rank], *array.shape[1:]
            filled.append(np.zeros(shape, self.dtype))
            filled[-1][step, place] = array
        return self.processes.shard_batches(tuple(filled))

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Numbers of training rows, with no repeats until all have been used."""
        count, wanted = self.training_count, math.prod(shape)
        sizes = np.minimum(count, np.arange(wanted, 0, -count))
        picks = np.concatenate([rng.choice(count, size, replace=False) for size in sizes])
        unused = np.union1d(self.held_out, self.unused)
        skipped = np.searchsorted(unused - np.arange(len(unused)), picks, "right")
        return (picks + skipped).reshape(shape)


class _Part(NamedTuple):
    """What the other processes need to know of one's pairs."""

    rows: int
    layout: str
    largest: float
    wide: bool
    constant: set[str]
    identical: bool
    wild: np.ndarray


def load_pairs(
    x: ArrayLike,
    y: ArrayLike,
    *,
    planes: int | None,
    angles: ArrayLike | None = None,
    parameters: int = 1,
    mesh: Mesh | None = None,
    dtype: DTypeLike | None = None,
    judged: bool = True,
) -> Pairs:
    """Check the pairs, raising ValueError that names any fault, and measure their scale.

    Unless a fit is to be `judged` on held-out pairs, no example is compared with another.
    """
    check_count("planes", planes := 1 if planes is None else planes, minimum=1)
    processes = ProcessGroup.from_mesh(mesh)
    arrays = {"x": x, "y": y} | ({} if angles is None else {"angles": angles})
    parts = processes.all_gather(
        lambda: _inspect({n: on_host(n, a) for n, a in arrays.items()}, planes, parameters)
    )
    x, y = on_host("x", x), on_host("y", y)
    counts, layouts, largest, wide, constant, identical, own_wild = zip(*parts, strict=True)
    if len(set(layouts)) > 1:
        raise ValueError(f"every process must have the same kind of pairs, got {list(layouts)}")
    _check_enough(count := sum(counts), planes)
    if names := set.intersection(*constant):
        raise ValueError(f"{min(names)} is constant: all of its rows are the same")
    if all(identical):
        raise ValueError("x and y are identical: nothing moves")
    precision = jax.dtypes.canonicalize_dtype(dtype or (np.float64 if any(wide) else np.float32))
    if dtype is not None and (precision != dtype or precision.name not in ("float32", "float64")):
        raise ValueError(f"dtype must be float32, or float64 in JAX's 64-bit mode, got {dtype}")
    check_range(max(largest), precision)
    held_out = np.linspace(0, count - 1, min(max(count // 10, 16), _MOST_HELD_OUT)).astype(int)
    starts = np.cumsum([0, *counts])
    wild = np.concatenate([rows + start for rows, start in zip(own_wild, starts, strict=False)])
    if wild.size:
        warnings.warn(
            f"left out {wild.size} of {count} pairs, from row {wild[0]}: each has a value far "
            "beyond those of the others, such as a fill value",
            stacklevel=4,
        )
    # A power of two changes no digit of the data.
    scale = 2.0 ** round(math.log2(max(largest)))
    known = None if angles is None else on_host("angles", angles).reshape((len(x), parameters))
    examples = np.stack([signatures(x), signatures(y)]) if judged else np.arange(2 * len(x))
    examples, first = examples.reshape(2, -1), starts[processes.rank]
    own = np.setdiff1d(held_out, wild) - first
    apart = processes.all_gather(lambda: split_apart(examples, own[(own >= 0) & (own < len(x))]))
    held_out, shared = (
        np.concatenate(list(map(np.add, rows, starts))) for rows in zip(*apart, strict=True)
    )
    held_out, unused = np.setdiff1d(held_out, wild), np.union1d(shared, wild)
    return Pairs(x, y, scale, precision, held_out, wild, unused, examples, known, processes, starts)


def _tame(x: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    """The largest magnitude, but for the rows that hold a gross outlier; and those rows."""
    largest = max(largest_magnitude("x", x), largest_magnitude("y", y))

    def sizes(rows: slice) -> np.ndarray:
        blocks = (block for array in (x, y) for _, block in blocks_of(array[rows]))
        each = [np.abs(block, dtype=float).reshape(len(block), -1).max(axis=1) for block in blocks]
        return np.concatenate(each).reshape(2, -1)

    limit = _WILD * np.quantile(sizes(np.s_[:: 1 + len(x) // 1024]), 0.9) if len(x) else 0
    if not 0 < limit < largest:
        return largest, np.zeros(0, int)
    # A group keeps lengths, so a pair that is loud on both sides may well be real.
    quiet, loud = np.sort(sizes(np.s_[:]), axis=0)
    wild = loud > np.maximum(limit, _WILD * quiet)
    return float(loud[~wild].max()), np.flatnonzero(wild)


def _check_enough(count: int, planes: int) -> None:
    if count < (least := max(LEAST_PAIRS, 2 * planes + 16)):
        raise ValueError(f"too few pairs: planes={planes} needs at least {least}, got {count}")


def _inspect(named: dict[str, np.ndarray], planes: int, parameters: int) -> _Part:
    x, y, angles = named["x"], named["y"], named.get("angles")
    if x.shape != y.shape:
        raise ValueError(f"x and y must have the same shape, got {x.shape} and {y.shape}")
    if x.ndim < 2:
        raise ValueError(f"x and y must have shape (N, D) or (N, H, W), got {x.shape}")
    dimension = math.prod(x.shape[1:])
    if 2 * planes > dimension:
        raise ValueError(
            f"planes={planes} needs {2 * planes} dimensions, but the data has only {dimension}"
        )
    if angles is not None:
        wanted = (len(x), parameters)[: min(parameters, 2)]
        if angles.shape not in (wanted, (len(x), parameters)):
            raise ValueError(f"angles must have shape {wanted}, got {angles.shape}")
        check_radians(angles)
    largest, wild = _tame(x, y)
    return _Part(
        len(x),
        f"{dimension} values {'without' if angles is None else 'with'} angles",
        largest,
        any(array.dtype.kind == "f" and array.dtype.itemsize > 4 for array in (x, y)),
        {name for name, a in named.items() if all((b == a[0]).all() for _, b in blocks_of(a))},
        all(np.array_equal(a, y[start : start + len(a)]) for start, a in blocks_of(x)),
        wild,
    )
