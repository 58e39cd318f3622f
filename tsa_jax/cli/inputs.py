"""The data that a command is given, from any kind of file."""

import contextlib
import math
import os
import pathlib
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tsa_jax.core.blocks import blocks_of, largest_magnitude
from tsa_jax.core.gate import on_host
from tsa_jax.io import files
from tsa_jax.io.layout import Hints
from tsa_jax.io.tables import Table, read_table

_TABLES, _SPREADSHEETS = (".csv", ".tsv", ".tab", ".txt"), (".xlsx", ".xls", ".ods")


class Data(NamedTuple):
    source: str
    values: np.ndarray  # a sample to a row. Only those of a table are known to be finite
    samples: list[str] | None = None  # their names
    table: Table | None = None  # that of the values
    whole: Table | None = None  # with the columns that are not features

    @property
    def features(self) -> list[str] | None:
        return self.table.columns.names if self.table else None

    def require(self, test: Callable[[np.ndarray], np.ndarray], rule: str) -> None:
        """Raise ValueError for the first finite value that fails the test."""
        for start, block in blocks_of(self.values):
            flat = block.reshape(len(block), -1)
            if (wrong := np.isfinite(flat) & ~test(flat)).any():
                row, column = divmod(int(wrong.argmax()), flat.shape[1])
                name = f" ({self.samples[start + row]})" if self.samples else ""
                place = f"{self.source}, row {start + row}{name}, column {column}"
                place = self.table.cell(start + row, column) if self.table else place
                raise ValueError(f"{place} holds {flat[row, column]:g}, but {rule}")


def split(name: str) -> tuple[str, str | None]:
    """The path and the member in FILE or FILE:MEMBER."""
    path, _, member = name.rpartition(":")
    whole = os.path.exists(name) or not (os.path.isfile(path) or path.endswith((".npz", ".mat")))
    return (name, None) if whole else (path, member)


def read(
    name: str,
    arguments: Namespace,
    *,
    features: list[str] | None = None,
    apart: Sequence[str] = (),
    or_by_place: bool = False,
) -> Data:
    """A table's columns are matched to any named `features`, and those set `apart` are left out.

    With `or_by_place`, a table that has none of those names is taken as it stands.
    """
    if not is_table(name):
        values, samples = read_array(name, arguments)
        values = on_host(name, values)
        transposed = arguments.samples_in_columns and samples is None
        return Data(name, np.moveaxis(values, -1, 0) if transposed else values, samples)
    hints = Hints(
        arguments.header, arguments.decimal, {*apart, *arguments.ignore, *(features or ())}
    )
    whole = read_table(name, hints, not arguments.quiet).ignoring(arguments.ignore)
    in_rows, in_columns = (
        len({*(axis.names or ())} & {*(features or ())}) for axis in (whole.rows, whole.columns)
    )
    whole = whole.transposed() if arguments.samples_in_columns or in_rows > in_columns else whole
    titles = whole.columns.names or []
    for title in apart:
        if title not in titles and not os.path.exists(split(title)[0]):
            raise ValueError(f"{name} has no column {title!r}: its first are {titles[:6]}")
    by_name = titles and (in_rows or in_columns or not or_by_place)
    table = whole.matched_to(features) if features and by_name else whole.without(apart)
    values = np.ascontiguousarray(table.numbers())
    table.check_no_total()
    if not features:  # a model names its own
        table.transposed().check_no_total()
    return Data(name, values, table.rows.names, table, whole)


def is_table(name: str) -> bool:
    return pathlib.Path(name).suffix.lower() in _TABLES and not os.path.isdir(name)


def read_array(name: str, arguments: Namespace) -> tuple[np.ndarray, list[str] | None]:
    """Anything but a table, with the names of its rows if it has them."""
    path, member = split(name)
    if os.path.isdir(path):
        from tsa_jax.io.pictures import read_pictures

        return read_pictures(path, not arguments.quiet)
    if (suffix := pathlib.Path(path).suffix.lower()) in _SPREADSHEETS:
        raise ValueError(f"{path} is a workbook: save its sheet as CSV")
    if suffix == ".mat":
        from tsa_jax.io import matlab

        array = matlab.read_member(path, member)
    else:
        array = files.read_member(path, member)
    if not (array.ndim and array.size):
        raise ValueError(f"{name} holds no examples: its shape is {array.shape}")
    return array, None


def read_angles(name: str, arguments: Namespace, data: Data) -> np.ndarray:
    """From a file of their own, with NaN for a gap. Named rows go to the samples of those names."""
    if not is_table(name):
        return _one_to_a_row(on_host(name, read_array(name, arguments)[0]).astype(float), data)
    table = read_table(name, Hints(arguments.header, arguments.decimal), progress=False)
    angles, names = table.numbers(missing=True), table.rows.names or []
    if data.samples and set(names) & set(data.samples):
        if strangers := sorted(set(names) - set(data.samples)):
            raise ValueError(f"{name} names {strangers[0]!r}, which is not in {data.source}")
        known = dict(zip(names, angles, strict=True))
        angles = np.array([known.get(own, np.nan * angles[0]) for own in data.samples])
    return _one_to_a_row(angles, data)


def _one_to_a_row(values: np.ndarray, data: Data) -> np.ndarray:
    return values.ravel() if values.size == len(data.values) else values


def fitting(data: Data, shape: tuple[int, ...]) -> Data:
    """As examples for a model that was fitted on ones of this shape. A lone example will do."""
    given = data.values.shape
    sides = [[side for side in own if side != 1] for own in (given[1:], shape)]
    flat = min(map(len, sides)) == 1
    if math.prod(given[1:]) == math.prod(shape) and (flat or sides[0] == sides[1]):
        return data
    if given in (shape, (math.prod(shape),)):
        return Data(data.source, data.values[None])
    if data.samples and (*given[1:], 3) == shape:  # pictures that happen to have no colour
        return data._replace(values=data.values[..., None].repeat(3, axis=-1))
    raise ValueError(
        f"{data.source} has shape {given}, but the model takes examples of shape {shape}"
    )


def check_paired(x: Data, y: Data) -> None:
    if x.values.shape != y.values.shape:
        raise ValueError(
            f"{x.source} has shape {x.values.shape}, but {y.source} has shape {y.values.shape}"
        )


@contextlib.contextmanager
def naming_faults(*given: Data) -> Iterator[None]:
    """Put a file's name to bad values that the work inside refuses. Good files are read once."""
    try:
        yield
    except ValueError:
        for data in given:
            largest_magnitude(data.source, data.values)
        raise
