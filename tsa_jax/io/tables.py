"""CSV and TSV files, as numbers that remember the row and column that they came from."""

import collections
import csv
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TextIO

import numpy as np
from tqdm.auto import tqdm

from tsa_jax.core.arrays import updated
from tsa_jax.core.extras import needs_extra
from tsa_jax.core.labels import Label, as_label
from tsa_jax.io.files import check_size
from tsa_jax.io.layout import MISSING, Hints, Layout, layout_of

_HEAD_LINES, _HEAD_CHARACTERS, _LEAST_LINES = 200, 2**17, 12
_CHUNK = 2**22  # cells
_MOST_BYTES = 2**32

Words = dict[tuple[int, int], str]  # the cells that are not numbers, by their place in the file


class Axis(NamedTuple):
    places: np.ndarray  # in the file, from 1, as a spreadsheet counts
    names: list[str] | None

    def take(self, chosen: Sequence[int]) -> "Axis":
        return Axis(self.places[list(chosen)], self.names and [self.names[n] for n in chosen])


@dataclasses.dataclass(frozen=True)
class Table:
    path: str
    values: np.ndarray  # NaN for a cell that is empty, or is among the `words`
    words: Words
    rows: Axis
    columns: Axis
    is_transposed: bool = False

    def transposed(self) -> "Table":
        flipped = {"rows": self.columns, "columns": self.rows, "values": self.values.T}
        return updated(self, is_transposed=not self.is_transposed, **flipped)

    def with_columns(self, chosen: Sequence[int]) -> "Table":
        if list(chosen) == list(range(self.values.shape[1])):
            return self
        return updated(self, values=self.values[:, chosen], columns=self.columns.take(chosen))

    def without(self, names: Sequence[str]) -> "Table":
        if self.columns.names is None:
            return self
        return self.with_columns(
            [n for n, own in enumerate(self.columns.names) if own not in names]
        )

    def ignoring(self, names: Sequence[str]) -> "Table":
        """Without the rows and the columns of these names."""
        if unknown := {*names} - {*(self.rows.names or ()), *(self.columns.names or ())}:
            raise ValueError(f"{self.path} has no row or column {min(unknown)!r} to ignore")
        return self.without(names).transposed().without(names).transposed()

    def check_no_total(self) -> None:
        """Raise ValueError if the last row only adds up the others, as under a spreadsheet."""
        values, last, names = self.values, self.values[-1:], self.rows.names or [""]
        adds_up = len(values) > 3 and last.any() and np.allclose(values[:-1].sum(0), last, 1e-4, 0)
        if adds_up or names[-1].lower() in ("total", "grand total"):
            place = self.cell(len(values) - 1, 0)
            raise ValueError(f"{place} starts a line of totals: delete it, or --ignore its name")

    def matched_to(self, names: Sequence[str]) -> "Table":
        """With just these columns, in this order. A name that repeats is matched in turn."""
        places = collections.defaultdict(list)
        for n, name in reversed(list(enumerate(self.columns.names or ()))):
            places[name].append(n)
        if lacking := collections.Counter(names) - collections.Counter(self.columns.names):
            listed = ", ".join(map(repr, itertools.islice(lacking, 5))) + ", ..." * (
                len(lacking) > 5
            )
            raise ValueError(
                f"{self.path} lacks {lacking.total()} of the {len(names)} features: {listed}"
            )
        return self.with_columns([places[name].pop() for name in names])

    def cell(self, row: int, column: int) -> str:
        """Where it is, for a message."""
        sides = [(self.rows, row), (self.columns, column)][:: -1 if self.is_transposed else 1]
        parts = [
            f"{kind} {axis.places[n]}" + (f" ({axis.names[n]})" if axis.names else "")
            for kind, (axis, n) in zip(("row", "column"), sides, strict=True)
        ]
        return ", ".join([self.path, *parts])

    def numbers(self, *, missing: bool = False) -> np.ndarray:
        """Raises ValueError for the first cell that is no number, unless it may be `missing`."""
        for row in np.flatnonzero(~np.isfinite(self.values).all(axis=1)).tolist():
            for column in np.flatnonzero(~np.isfinite(self.values[row])).tolist():
                if not (missing and (self._text(row, column).lower() in MISSING)):
                    raise ValueError(self._fault(row, column, "a number"))
        return self.values

    def labels(self, column: int) -> list[Label]:
        labels: list[Label] = []
        for row, value in enumerate(self.values[:, column].tolist()):
            if (text := self._text(row, column)) in ("", "NA"):
                raise ValueError(self._fault(row, column, "a label"))
            labels.append(as_label(value) if np.isfinite(value) else text)
        return labels

    def _text(self, row: int, column: int) -> str:
        down, across = int(self.rows.places[row]), int(self.columns.places[column])
        value = self.values[row, column]
        place = (across, down) if self.is_transposed else (down, across)
        return self.words.get(place, "" if np.isnan(value) else str(value))

    def _fault(self, row: int, column: int, wanted: str) -> str:
        text = self._text(row, column)
        found = f"holds {text[:40]!r}" if text else "is empty"
        return f"{self.cell(row, column)} {found}, where {wanted} is needed"


def read_table(path: str, hints: Hints, progress: bool) -> Table:
    if (size := os.path.getsize(path)) > _MOST_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, and the limit for a table is {_MOST_BYTES:,}")
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            layout = layout_of(path, lines := list(_head(file)), hints)
            check_size(path, size * layout.width // len(max(lines, key=len)))
            file.seek(0)
            above = csv.reader(file, delimiter=layout.separator, skipinitialspace=True)
            collections.deque(itertools.islice(above, layout.skipped), maxlen=0)
            options = {"unit": "B", "unit_scale": True, "disable": not progress, "leave": False}
            with tqdm(desc="reading", total=size, **options) as bar:
                return _assembled(path, layout, _chunks(path, file, layout, bar))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as CSV in UTF-8") from None


def _head(file: TextIO) -> Iterator[str]:
    """Fewer lines of a wide table, but enough to get past any titles."""
    length = beyond = 0
    for line in itertools.islice(file, _HEAD_LINES):
        yield line
        length += len(line)
        if (beyond := beyond + (length > _HEAD_CHARACTERS)) == _LEAST_LINES:
            return


def _chunks(
    path: str, file: TextIO, layout: Layout, bar: tqdm
) -> Iterator[tuple[np.ndarray, Words, list[str]]]:
    """Values, words and row names. One spare column catches a row that is too long."""
    with needs_extra("tables"):
        import pandas as pd

    try:
        for frame in pd.read_csv(
            file,
            sep=layout.separator,
            decimal=layout.decimal,
            names=range(layout.width + 1),
            dtype={} if layout.names is None else {layout.names: str},
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
            chunksize=max(_CHUNK // layout.width, 64),
        ):
            words, names = {}, [""] * len(frame)
            for column in [n for n, dtype in frame.dtypes.items() if dtype.kind not in "iuf"]:
                text = frame[column].astype(str).fillna("").str.strip()
                if column == layout.names:
                    frame[column], names = np.nan, text.tolist()
                    continue
                # The other mark becomes a comma, which no number holds.
                swap = str.maketrans(layout.decimal + ".", "." + layout.decimal)
                frame[column] = pd.to_numeric(text.str.translate(swap), errors="coerce")
                for row, word in text[frame[column].isna() & (text != "")].items():
                    words[layout.skipped + row + 1, column + 1] = word
            yield frame.to_numpy(float), words, names
            bar.update(file.buffer.tell() - bar.n)
    except pd.errors.EmptyDataError:
        return
    except pd.errors.ParserError as error:
        raise ValueError(
            f"{path} is not a regular table, counting lines after row {layout.skipped}: "
            f"{str(error).rpartition('error: ')[2].strip()}"
        ) from None


def _assembled(
    path: str, layout: Layout, chunks: Iterator[tuple[np.ndarray, Words, list[str]]]
) -> Table:
    """Without the rows that are blank, and the columns that are blank and have no title."""
    blocks, words, names = [np.zeros((0, layout.width + 1))], Words(), []
    for block, own_words, own_names in chunks:
        blocks.append(block)
        words |= own_words
        names += own_names
        check_size(path, len(names) * layout.width)
    values, titles = np.concatenate(blocks), [*(layout.header or [""] * layout.width), ""]
    blocks.clear()
    filled = ~np.isnan(values)
    down, across = np.array(list(words), int).reshape(-1, 2).T
    filled[down - layout.skipped - 1, across - 1] = True
    rows = np.flatnonzero(filled.any(axis=1) | np.array(names, bool))
    used = filled.any(axis=0) | np.array(titles, bool)
    columns = np.setdiff1d(np.flatnonzero(used), [] if layout.names is None else layout.names)
    if not (len(rows) and len(columns)):
        raise ValueError(f"{path} holds no rows of numbers")
    if 2 * filled[rows, last := columns[-1]].sum() < len(rows) and not titles[last]:
        row = layout.skipped + 1 + filled[:, last].argmax()
        raise ValueError(f"{path}, row {row} has more cells than the others, in column {last + 1}")
    return Table(
        path,
        values[np.ix_(rows, columns)],
        words,
        Axis(layout.skipped + 1 + rows, None if layout.names is None else [names[n] for n in rows]),
        Axis(1 + columns, layout.header and [titles[n] for n in columns]),
    )
