"""Reading NumPy files with plain errors, and writing files whole or not at all."""

import contextlib
import os
import pathlib
import shutil
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from numpy.lib.npyio import NpzFile

PathLike = str | os.PathLike[str]

_MOST_VALUES = 2**28
_DAMAGE = (
    EOFError,
    OverflowError,
    RuntimeError,
    ValueError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[np.ndarray | NpzFile]:
    """A memory-mapped .npy array or an open .npz archive. Nothing is ever unpickled."""
    with open(path, "rb") as file:
        magic = file.read(6)
        if not magic:
            raise ValueError(f"{path} is empty")
        if not magic.startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
            raise ValueError(f"{path} is not a NumPy .npy or .npz file")
        file.seek(0)
        with _naming_damage(path):
            content = np.load(file if magic.startswith(b"PK") else path, mmap_mode="r")
        yield content


def read_member(path: str, name: str | None) -> np.ndarray:
    """An .npy file's array, or one of an .npz file."""
    with opened(path) as content:
        if not isinstance(content, np.ndarray):
            return member(content, path, name)
    if name is not None:
        raise ValueError(f"{path} is one array, and has no member {name!r}")
    return content


def chosen_member(path: PathLike, name: str | None, names: list[str]) -> str:
    """`name` if the file has it, or else its only member if none was named."""
    if name is None and len(names) != 1:
        raise ValueError(f"{path} has the members {names}: name one, as {path}:NAME")
    if name is not None and name not in names:
        raise ValueError(f"{path} has no member {name!r}, only {names}")
    return names[0] if name is None else name


def check_size(source: str, values: int) -> None:
    """For files that are read whole."""
    if values > _MOST_VALUES:
        raise ValueError(
            f"{source} holds about {values:,} values, and the limit is {_MOST_VALUES:,}. "
            "An .npy file may be of any size"
        )


def member(archive: NpzFile, path: PathLike, name: str | None) -> np.ndarray:
    """One array of an archive from `opened`."""
    name = chosen_member(path, name, archive.files)
    with _naming_damage(path):
        array = archive[name]
    if not isinstance(array, np.ndarray):
        raise ValueError(f"member {name!r} of {path} is not a NumPy array")
    return array


@contextlib.contextmanager
def _naming_damage(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, OSError) as error:
        fault = "is truncated or damaged"
        if "object" in str(error).lower():
            fault = "holds Python objects, not numbers"
        raise ValueError(f"{path} {fault} ({error})") from None


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block has finished without error."""
    target, file = _draft(path)
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # no old file, or a file system without modes
            shutil.copymode(target, file.name)
        with contextlib.suppress(PermissionError):
            os.replace(file.name, target)
    except BaseException:
        pathlib.Path(file.name).unlink(missing_ok=True)
        raise
    if os.path.exists(file.name):
        _copy_over(file.name, target)


def _copy_over(draft: str, target: pathlib.Path) -> None:
    """Windows will not rename over a file that is held open, but most readers let it be written."""
    try:
        shutil.copyfile(draft, target)
    except OSError as error:
        raise type(error)(
            f"cannot write {target}: {error.strerror}. The whole new file is {draft}"
        ) from None
    os.unlink(draft)


def check_writable(path: PathLike) -> None:
    """Raise now the OSError that `replacing` would raise after the work is done."""
    _, file = _draft(path)
    file.close()
    os.unlink(file.name)


def _draft(path: PathLike) -> tuple[pathlib.Path, BinaryIO]:
    target = pathlib.Path(path).resolve()
    try:
        if os.fspath(path).endswith(os.sep) or (target.exists() and not target.is_file()):
            raise OSError(None, "it is not a regular file")
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(None, "it is read-only")
        return target, open(target.with_name(f".tsa-{uuid.uuid4().hex}.part"), "xb")
    except OSError as error:
        raise type(error)(f"cannot write {path}: {error.strerror}") from None
