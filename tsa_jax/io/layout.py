"""How a table is laid out, judged from its first lines: separators, titles, header and names."""

import csv
import itertools
import re
import statistics
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

MISSING = "", "na", "n/a", "#n/a", "nan", "null", "none"
# The later ones may stand inside numbers or names, so they lose ties. Spaces must win by far.
_SEPARATORS = "\t;, "
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|index|sample|name|gene|probe)s?)$|[a-z](ID|Id)$")
_JUDGED = 256  # columns, which show the layout as well as thousands do
_LEAST_PATTERN = 8  # values that are seldom in order, or evenly spaced, by chance

Row = list[str]


class Hints(NamedTuple):
    """What the user says, where a file may leave it open."""

    header: bool | None = None
    decimal: str | None = None
    claimed: Collection[str] = ()  # columns that are wanted, or unwanted, and so name no rows


class Layout(NamedTuple):
    separator: str
    decimal: str
    skipped: int  # rows above the first of numbers
    width: int  # the most cells in a row
    header: Row | None
    names: int | None  # the column that names the rows


def layout_of(path: str, lines: list[str], hints: Hints) -> Layout:
    """Raises ValueError where the lines can be read in two ways, naming the option that decides."""
    splits = {separator: _split(lines, separator) for separator in _SEPARATORS}
    separator = max(splits, key=lambda own: _numbers_at_the_end(splits[own]) / (1 + (own == " ")))
    if not (filled := [(n, row) for n, row in enumerate(splits[separator]) if any(row)]):
        raise ValueError(f"{path} is empty")
    late = [row for _, row in filled[len(filled) // 2 :][-_LEAST_PATTERN:]]
    usual = statistics.mode(map(_extent, late))
    table = list(itertools.dropwhile(lambda entry: _is_title(entry[1], usual), filled)) or filled
    (start, first), body = table[0], [row for _, row in table[1:]]
    # R leaves out the corner above its row names.
    short = _extent(first) + 1 == statistics.mode(map(len, late)) == usual
    width = max(len(row) for _, row in table) + short
    titles, *rest = (row + [""] * (width - len(row)) for row in ([""] * short + first, *body))
    top, rest = titles[:_JUDGED], [row[:_JUDGED] for row in rest]
    columns = [list(column) for column in zip(*rest, strict=True)] or [[cell] for cell in top]
    has_header = _is_header(path, start, top, columns) if hints.header is None else hints.header
    header = titles if has_header else None
    numbers = [column for column in columns if not _is_text(column)]
    decimal = hints.decimal or _decimal_mark(path, numbers, separator)
    names = _names_column(header, columns, hints.claimed)
    return Layout(separator, decimal, start + has_header, width, header, names)


def _split(lines: list[str], separator: str) -> list[Row]:
    try:
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        return [[cell.strip() for cell in row] for row in rows]
    except csv.Error:  # a whole wide row is too long for one cell
        return []


def _numbers_at_the_end(rows: list[Row]) -> int:
    last = [row[:_JUDGED] for row in rows if any(row)][-3:]
    return sum(map(_is_number, itertools.chain(*last)))


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _is_word(cell: str) -> bool:
    return cell.lower() not in MISSING and not _is_number(cell)


def _is_text(cells: Row) -> bool:
    return sum(map(_is_word, cells)) > sum(map(_is_number, cells))


def _values(cells: Row) -> np.ndarray:
    return np.array([float(cell.replace(",", ".")) for cell in cells if _is_number(cell)])


def _extent(row: Row) -> int:
    return max((n + 1 for n, cell in enumerate(row) if cell), default=0)


def _is_title(row: Row, usual: int) -> bool:
    filled = [cell for cell in row if cell]
    narrow = _extent(row) < usual - 1 or (len(filled) == 1 and usual > 1 + (not row[0]))
    return narrow and not _is_number(filled[0])


def _is_header(path: str, start: int, top: Row, columns: list[Row]) -> bool:
    """A header is text, or numbers such as hours that are plainly unlike the rows below."""
    numeric = [n for n, column in enumerate(columns) if any(map(_is_number, column))]
    cells = [top[n] for n in numeric if not _is_text(columns[n])]
    if not cells or 2 * sum(map(_is_word, cells)) >= len(cells):
        return True
    if len(columns[0]) == 1 and columns[0][0] == top[0]:  # there is no other row
        return False
    own, rows = _values(cells), zip(*(columns[n] for n in numeric), strict=True)
    below = [_values(list(row)) for row in rows]

    def alone(test: Callable[[np.ndarray], object]) -> bool:
        return bool(test(own)) and not any(map(test, below))

    named = _is_text(columns[0])
    varied = named or _is_even(own) or len(set(own)) >= _LEAST_PATTERN
    whole = varied and alone(lambda row: (row % 1 == 0).all())
    ordered = len(own) >= _LEAST_PATTERN and alone(_is_rising)
    if whole or ordered or (len(own) > 3 and alone(_is_even)) or (named and not top[0]):
        return True
    if named:
        raise ValueError(
            f"{path}: row {start + 1} may be a header or may be data. Give --header or --no-header"
        )
    return False


def _is_rising(values: np.ndarray) -> bool:
    return bool(len(values) > 1 and values[-1] > values[0] and (np.diff(values) >= 0).all())


def _is_even(values: np.ndarray) -> bool:
    return _is_rising(values) and np.allclose(np.diff(values), values[1] - values[0], 1e-3, 0)


def _decimal_mark(path: str, columns: list[Row], separator: str) -> str:
    cells = [cell for column in columns for cell in column if _is_number(cell)]
    marked = {mark: [cell for cell in cells if mark in cell] for mark in ".,"}
    plain = {mark: sum(not _GROUPED.fullmatch(cell) for cell in marked[mark]) for mark in marked}
    mark = max(marked, key=lambda mark: (plain[mark], len(marked[mark])))
    if marked[mark] and not plain[mark] and (separator == ";" or mark == ","):
        # A fixed number of decimals would mark every cell of a column.
        mixed = any(len({mark in cell for cell in column if cell}) > 1 for column in columns)
        if mixed:
            raise ValueError(
                f"{path}: in {marked[mark][0]}, '{mark}' may mark decimals or thousands. Give "
                f"--decimal '{mark}', or save the table without thousands separators"
            )
    return mark


def _names_column(header: Row | None, columns: list[Row], claimed: Collection[str]) -> int | None:
    """The first free one, if it is text, or is numbers that only count or identify the rows."""
    titles = header or [""] * len(columns)
    free = [n for n, column in enumerate(columns) if any(column) and titles[n] not in claimed]
    if not free or sum(map(any, columns)) < 2:
        return None
    cells, title = columns[free[0]], titles[free[0]]
    counts = len(cells) >= _LEAST_PATTERN and _is_even(_values(cells))
    identifies = not title or (_IDENTIFIER.search(title) and not (_values(cells) % 1).any())
    return free[0] if _is_text(cells) or (header and (counts or identifies)) else None
