"""The state of a fit on disk: a model file that also holds what training needs to resume."""

import hashlib
import os
import time
from collections.abc import Sequence

import jax
import numpy as np

from tsa_jax.core.arrays import from_host, to_host
from tsa_jax.core.blocks import blocks_of
from tsa_jax.io import files, stored
from tsa_jax.models import Params
from tsa_jax.training.sharding import ProcessGroup


class Checkpoint:
    """The first process reads and writes the file. With no path, nothing is stored."""

    def __init__(
        self,
        path: files.PathLike | None,
        interval_seconds: float,
        processes: ProcessGroup,
        data: Sequence[np.ndarray],
        settings: object,
    ) -> None:
        """`data` is this process's arrays, and `settings` a tree of all else that fixes the fit."""
        if not interval_seconds >= 0:
            raise ValueError(
                f"checkpoint_every must be at least 0 seconds, got {interval_seconds!r}"
            )
        self._path = path if processes.rank == 0 else None
        self._interval_seconds = interval_seconds
        self._last_write_time = -np.inf
        self._arrays: dict[str, np.ndarray] = {}
        self.model: Params | None = None  # as last stored
        self.notes: stored.Notes = {}
        if path is not None:
            digests = processes.all_gather(lambda: _hash_rows(data))
            run_digest = _hash_leaves([settings, digests])
            self.model, notes, self._arrays = processes.broadcast_from(
                0, lambda: _read_checkpoint(path, run_digest)
            )
            self.notes = notes | {"run": run_digest}

    def restore[Tree](self, name: str, default: Tree) -> Tree:
        """Return the tree stored under `name`; or else `default`, which is stored from now on."""
        leaves, structure = jax.tree.flatten(default)
        if f"{name}_0" not in self._arrays:
            self.set_tree(name, default)
            return default
        keys = (f"{name}_{index}" for index in range(len(leaves) + 1))
        arrays = [self._arrays[key] for key in keys if key in self._arrays]
        if [to_host(leaf).ndim for leaf in leaves] != [array.ndim for array in arrays]:
            raise ValueError("the checkpoint was written with another optimizer")
        return jax.tree.unflatten(structure, map(from_host, arrays, leaves))

    def set_tree(self, name: str, tree: object) -> None:
        """Include `tree` in every later `write`."""
        if self._path is not None:
            for index, leaf in enumerate(jax.tree.leaves(tree)):
                self._arrays[f"{name}_{index}"] = to_host(leaf)

    @property
    def is_due(self) -> bool:
        elapsed_seconds = time.monotonic() - self._last_write_time
        return self._path is not None and elapsed_seconds >= self._interval_seconds

    def write(self, model: Params) -> None:
        """Store `model`, with the current notes and trees."""
        if self._path is not None:
            stored.write(self._path, model, self.notes, **self._arrays)
            self._last_write_time = time.monotonic()


def _read_checkpoint(
    path: files.PathLike, run_digest: str
) -> tuple[Params | None, stored.Notes, dict[str, np.ndarray]]:
    files.check_writable(path)
    if not os.path.exists(path):
        return None, {}, {}
    model, notes, arrays = stored.read_pair_model(path)
    if notes.get("run") != run_digest:
        raise ValueError(
            f"{path} is not a checkpoint of this fit: the data, key, settings or release differ. "
            "Choose another path. To continue from its model, pass tsa.load(path) as start=, "
            "or as the params of fit_params"
        )
    return jax.device_get(model), notes, arrays


def _hash_rows(arrays: Sequence[np.ndarray]) -> str:
    """Hash every value, whatever the memory order, without copying a whole array."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.shape}{array.dtype}".encode())
        for _, block in blocks_of(array):
            digest.update(np.ascontiguousarray(block).view(np.uint8))
    return digest.hexdigest()


def _hash_leaves(tree: object) -> str:
    return _hash_rows([np.reshape(leaf, (-1, 1)) for leaf in jax.tree.leaves(tree)])
