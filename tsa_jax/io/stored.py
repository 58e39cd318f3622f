"""Saving and loading: a model is an .npz archive of plain arrays, as docs/files.md describes."""

import dataclasses
import json
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from tsa_jax.core.gate import admit_params, on_host
from tsa_jax.io import files
from tsa_jax.models import PARAMS, Params, cycle, name_of, planes
from tsa_jax.models.protocol import parts_of
from tsa_jax.models.sequences import Motion

VERSION = 2  # which added cycles and parts. The paper's models are still written as version 1
Model = Params | cycle.Params
_KINDS: dict[str, Callable[..., Model]] = {**PARAMS, "cycle": cycle.Params}
Notes = dict[str, Any]  # the user's own tree of whatever JSON can hold


def save(path: files.PathLike, params: Model, *, notes: Notes | None = None) -> None:
    """Write any model to exactly `path`, as a versioned .npz file without pickle.

    The file is replaced whole or not at all.

    Args:
        path: The file to write. No suffix is added.
        params: The `Params` of any model.
        notes: A dictionary that may hold anything that JSON can, for `load_notes`. None stores
            an empty one.

    Raises:
        ValueError: If the model has wrong shapes, non-finite values, a basis that is not
            orthonormal, or a noise level that is not positive.
        OSError: If `path` cannot be written.
    """
    params = (
        admit_params(cycle.Params, params)
        if isinstance(params, cycle.Params)
        else admit_params(Params, params)
    )
    _check_usable(params)
    if isinstance(params, Params):
        planes.check_orthonormal(params)
    write(path, params, dict(notes or {}))


def load(path: files.PathLike) -> Model:
    """The model in a file from `save`, or in a checkpoint, with every digit that was stored.

    Args:
        path: The file to read. Nothing is unpickled.

    Returns:
        The `Params`, of the type that was stored. Outside JAX's 64-bit mode, a float64 model
        comes in NumPy arrays.

    Raises:
        ValueError: If the file is damaged, is not a model, or has a newer format.
    """
    params = read(path)[0]
    try:
        if isinstance(params, Params):
            planes.check_orthonormal(params)
    except ValueError as error:
        # Format 1 let such a model be stored, and what was stored must open to be mended.
        warnings.warn(f"{path} will give wrong answers as it is: {error}", stacklevel=2)
    return params


def load_notes(path: files.PathLike) -> Notes:
    """The `notes` that were given to `save`.

    Args:
        path: A file from `save`.

    Returns:
        The notes as JSON gives them back, or an empty dictionary if there were none.

    Raises:
        ValueError: If the file is damaged, is not a model, or has a newer format.
    """
    return read(path)[1]


def write(path: files.PathLike, params: Model, notes: Notes, **others: np.ndarray) -> None:
    """Store a model, JSON notes, and any other arrays."""
    kind = "cycle" if isinstance(params, cycle.Params) else name_of(params)
    header = {
        "tsa_jax": VERSION if isinstance(params, cycle.Params) or parts_of(params) else 1,
        "model": kind,
        "notes": json.dumps(notes),
    }
    members = _members(params) | {name: np.array(value) for name, value in header.items()}
    with files.replacing(path) as file:
        np.savez(file, allow_pickle=False, **members, **others)


def read(path: files.PathLike) -> tuple[Model, Notes, dict[str, np.ndarray]]:
    """What `write` stored. Raises ValueError, naming the fault, for any other file."""
    with files.opened(path) as archive:
        if isinstance(archive, np.ndarray) or "tsa_jax" not in archive.files:
            raise ValueError(f"{path} is not a tsa_jax model")
        if (version := files.member(archive, path, "tsa_jax").tolist()) not in (1, VERSION):
            raise ValueError(
                f"{path} has format version {version!r}, and this release reads up to {VERSION}: "
                "upgrade tsa_jax"
            )
        arrays = {name: files.member(archive, path, name) for name in archive.files}
    del arrays["tsa_jax"]
    try:
        kind, notes = _KINDS[str(arrays.pop("model"))], dict(json.loads(str(arrays.pop("notes"))))
        params = _assembled(kind, arrays)
        _check_usable(admit_params(type(params), params))
    except (ArithmeticError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a valid tsa_jax model ({error!r})") from None
    return params, notes, arrays


def _members(record: object, prefix: str = "") -> dict[str, np.ndarray]:
    members: dict[str, np.ndarray] = {}
    for name, value in vars(record).items():
        if isinstance(value, Motion):
            members |= _members(value, f"{name}.")
        elif value is not None and not (name == "shape" and value == ()):
            array = np.asarray(json.dumps(value) if name == "groups" else value)
            # An .npy file has no name for bfloat16.
            members[prefix + name] = array.astype(np.float32) if array.dtype.kind == "V" else array
    return members


def _assembled[Tree](
    kind: Callable[..., Tree], arrays: dict[str, np.ndarray], prefix: str = ""
) -> Tree:
    """The inverse of `_members`, which takes what it uses out of `arrays`."""
    fields = [f for f in vars(kind)["__dataclass_fields__"].values() if prefix + f.name in arrays]
    values: dict[str, object] = {f.name: _restored(arrays.pop(prefix + f.name), f) for f in fields}
    if kind is cycle.Params and any(name.startswith("motion.") for name in arrays):
        values["motion"] = _assembled(Motion, arrays, "motion.")
    return kind(**values)


def _check_usable(params: Model) -> None:
    if isinstance(params, Params):
        return planes.check_usable(params)
    jax.eval_shape(cycle.predict, params, 0.0)
    levels = [
        np.min(level, initial=1) for level in (params.noise, params.spreads) if level is not None
    ]
    if (
        not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params))
        or min(levels, default=1) <= 0
    ):
        raise ValueError("the model must be finite, with positive noise levels")


def _restored(array: np.ndarray, field: dataclasses.Field) -> ArrayLike:
    if field.metadata.get("static"):
        return json.loads(str(array)) if field.name == "groups" else array.tolist()
    array = on_host(field.name, array).astype(array.dtype.newbyteorder("="), copy=False)
    # A Python float keeps every digit, and does not widen a float32 model.
    if array.shape == () and array.dtype == np.float64:
        return float(array)
    # Without JAX's 64-bit mode, only NumPy can hold a float64 model whole.
    fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jax.device_put(array) if fits else array


def read_pair_model(path: files.PathLike) -> tuple[Params, Notes, dict[str, np.ndarray]]:
    params, notes, arrays = read(path)
    if not isinstance(params, Params):
        raise ValueError(f"{path} holds a cycle, and a model of pairs is needed here")
    return params, notes, arrays
