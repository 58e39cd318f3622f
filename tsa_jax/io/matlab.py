"""One member of a MATLAB file."""

import math
import zlib
from collections.abc import Callable

import numpy as np
import scipy.io
import scipy.sparse

from tsa_jax.io.files import check_size, chosen_member


def read_member(path: str, member: str | None) -> np.ndarray:
    """As a dense array. A cell array of strings gives text."""
    listed = {name: rest for name, *rest in _read(scipy.io.whosmat, path)}
    shape, kind = listed[member := chosen_member(path, member, list(listed))]
    check_size(f"{path}:{member}", math.prod(shape))
    array = _read(scipy.io.loadmat, path, variable_names=[member])[member]
    if kind == "cell" and all(cell.dtype.kind == "U" and cell.size == 1 for cell in array.flat):
        return np.array([cell.item() for cell in array.flat])
    if array.dtype.kind in "OV":
        raise ValueError(f"{path}:{member} is a {kind}: save the matrix in it as its own variable")
    return array.toarray() if scipy.sparse.issparse(array) else array


def _read[Content](reader: Callable[..., Content], path: str, **options: object) -> Content:
    with open(path, "rb") as file:
        try:
            return reader(file, **options)
        except NotImplementedError:
            raise ValueError(f"{path} is in MATLAB's format 7.3: save it with '-v7'") from None
        except (
            IndexError,
            OSError,
            TypeError,
            ValueError,
            scipy.io.matlab.MatReadError,
            zlib.error,
        ) as error:
            raise ValueError(f"{path} is not a whole MATLAB file ({error})") from None
