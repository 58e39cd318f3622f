"""Where a command's rows go, a block at a time, in the format that the file's extension names."""

import collections
import contextlib
import functools
import io
import json
import pathlib
import re
import sys
import warnings
import zipfile
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np

from tsa_jax.io import files

Columns = dict[str, np.ndarray]  # each has a row for every example of a block
Blocks = Iterator[Columns]

_TEXT = ".csv", ".tsv", ".json"
# With no extension, a command writes the first of its formats.
_FORMATS = {"infer": (".npz", *_TEXT), "features": (".npy", ".npz", *_TEXT)}
_PICTURES = ".png", ".pdf", ".svg", ".eps", ".ps", ".jpg", ".jpeg", ".tif", ".tiff", ".webp"
_NOT_MODELS = *_TEXT, *_PICTURES, ".mat", ".npy", ".txt", ".xlsx"
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def is_text(path: str) -> bool:
    return _suffix(path) in _TEXT


def check_format(kind: str, path: str) -> None:
    """`kind` is "model", "picture", or the command whose rows these are."""
    if kind == "model" and _suffix(path) in _NOT_MODELS:
        raise ValueError(f"cannot write {path}: a model is an .npz file")
    formats = (_FORMATS | {"picture": _PICTURES}).get(kind)
    if formats and _suffix(path) not in ("", *formats):
        writer = "plot" if kind == "picture" else kind
        raise ValueError(f"cannot write {path}: {writer} writes {', '.join(formats)}")


def save_picture(savefig: Callable[..., None], path: str) -> None:
    with files.replacing(path) as file:
        savefig(file, format=_suffix(path)[1:] or "png", dpi=110, bbox_inches="tight")


def deliver(
    blocks: Iterable[Columns],
    count: int,
    names: list[str] | range | None,
    path: str | None,
    arguments: Namespace,
) -> None:
    """To the file, or else to standard output as CSV. JSON is printed whenever it is asked for."""
    stream = _named(_with_bad_rows_blanked(blocks), names)
    with contextlib.ExitStack() as stack:
        if path:
            suffix = _suffix(path) or _FORMATS[arguments.command][0]
            file = stack.enter_context(files.replacing(path))
            if suffix in _TEXT:
                text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
                stack.callback(text.detach)
                stream = _TEXT_WRITERS[suffix](text, stream)
            else:
                stream = (_to_npy if suffix == ".npy" else _to_npz)(file, stream, count)
        if arguments.json or not path:
            stream = _TEXT_WRITERS[".json" if arguments.json else ".csv"](sys.stdout, stream)
        collections.deque(stream, maxlen=0)


def json_text(content: object) -> str:
    """Strict JSON, in which a number that is not finite is null."""
    loose = json.dumps(content, default=np.ndarray.tolist)
    return json.dumps(json.loads(loose, parse_constant=lambda _: None))


def _suffix(path: str) -> str:
    return pathlib.Path(path).suffix.lower()


def _with_bad_rows_blanked(blocks: Iterable[Columns]) -> Blocks:
    verdicts = []
    for block in blocks:
        finite = [np.isfinite(v.reshape(len(v), -1)).all(axis=1) for v in block.values()]
        verdicts.append(good := np.logical_and.reduce(finite))
        yield block if good.all() else {n: np.where(good, v.T, np.nan).T for n, v in block.items()}
    if not (good := np.concatenate(verdicts)).all():
        warnings.warn(
            f"{np.sum(~good)} of {len(good)} rows are NaN, from row {good.argmin()}: they are not "
            "finite, or too large for this model's noise level",
            stacklevel=1,
        )


def _named(blocks: Blocks, names: list[str] | range | None) -> Blocks:
    start = 0
    for block in blocks:
        rows = slice(start, start := start + len(next(iter(block.values()))))
        yield block if names is None else {"sample": np.array(names[rows])} | block


# Each writer passes on the blocks that it has written, so that several can share one stream.


def _to_table(file: IO[str], blocks: Blocks, separator: str) -> Blocks:
    for number, block in enumerate(blocks):
        numbers = {name: v for name, v in block.items() if name not in ("sample", "posterior")}
        if number == 0:
            titles = ["sample"] * ("sample" in block) + [
                name if values.ndim == 1 else f"{name}_{column}"
                for name, values in numbers.items()
                for column in range(values[0].size)
            ]
            file.write(separator.join(titles) + "\n")
        table = np.column_stack(list(numbers.values()))
        form = separator.join(["%.17g" if table.dtype == np.float64 else "%.9g"] * table.shape[1])
        for n, row in enumerate(table):
            name = _as_cell(str(block["sample"][n])) + separator if "sample" in block else ""
            file.write(name + form % tuple(row.tolist()) + "\n")
        yield block


def _as_cell(name: str) -> str:
    """Text that no spreadsheet takes for a formula, or for several cells."""
    if _FORMULA.match(name) and not re.fullmatch(r"[+-]\d+(\.\d+)?", name):
        name = f"'{name}"
    return '"' + name.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', name) else name


def _to_json(file: IO[str], blocks: Blocks) -> Blocks:
    held: dict[str, list[np.ndarray]] = {}
    for number, block in enumerate(blocks):
        name, values = _widest({n: v for n, v in block.items() if n != "posterior"}, held)
        file.write((", " if number else f'{{"{name}": [') + json_text(values)[1:-1])
        yield block
    rest = (f', "{name}": {json_text(np.concatenate(parts))}' for name, parts in held.items())
    file.write("]" + "".join(rest) + "}\n")


def _to_npy(file: IO[bytes], blocks: Blocks, count: int) -> Blocks:
    for number, block in enumerate(blocks):
        _append(file, _widest(block, {})[1], None if number else count)
        yield block


def _to_npz(file: IO[bytes], blocks: Blocks, count: int) -> Blocks:
    held: dict[str, list[np.ndarray]] = {}
    with zipfile.ZipFile(file, "w") as archive:
        with contextlib.ExitStack() as stack:
            for number, block in enumerate(blocks):
                name, values = _widest(block, held)
                if number == 0:
                    member = stack.enter_context(archive.open(f"{name}.npy", "w", force_zip64=True))
                _append(member, values, None if number else count)
                yield block
        for name, parts in held.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, np.concatenate(parts))


def _widest(block: Columns, held: dict[str, list[np.ndarray]]) -> tuple[str, np.ndarray]:
    """The column to stream, in a format that takes one at a time. The others are `held`."""
    widest = max(block, key=lambda name: block[name].size * (name != "sample"))
    for name in block:
        if name != widest:
            held.setdefault(name, []).append(block[name])
    return widest, block[widest]


def _append(file: IO[bytes], values: np.ndarray, count: int | None) -> None:
    """Rows of an .npy file. The first come with the `count` of all."""
    if count is not None:
        shape = count, *values.shape[1:]
        header = {"descr": values.dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    file.write(values.tobytes())


_TEXT_WRITERS: dict[str, Callable[[IO[str], Blocks], Blocks]] = {
    ".csv": functools.partial(_to_table, separator=","),
    ".tsv": functools.partial(_to_table, separator="\t"),
    ".json": _to_json,
}
