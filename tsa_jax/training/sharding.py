"""The devices and processes that share one fit. With no mesh, that is this process alone."""

import contextlib
import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from tsa_jax.core.arrays import from_host, to_host
from tsa_jax.core.gate import standard_promotion

_AXIS = "pairs"


@contextlib.contextmanager
def use_default_jax_config() -> Iterator[None]:
    """Disable the caller's strict modes and `jax.set_mesh`: a fit shards its own arrays."""
    with jax.set_mesh(None), standard_promotion():
        yield


@dataclasses.dataclass(frozen=True)
class ProcessGroup:
    mesh: Mesh | None = None  # of one axis, along which each process's devices lie together

    @classmethod
    def from_mesh(cls, mesh: Mesh | None) -> "ProcessGroup":
        """All the devices of a user's mesh, whatever its axes."""
        if mesh is None:
            return cls()
        if not isinstance(mesh, Mesh):
            raise ValueError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
        devices = sorted(mesh.devices.flat, key=lambda device: device.process_index)
        processes = {device.process_index for device in devices}
        if processes not in ({jax.process_index()}, set(range(jax.process_count()))):
            raise ValueError("mesh must have devices of every process, or only of this one")
        return cls(Mesh(np.array(devices), (_AXIS,), axis_types=(AxisType.Auto,)))

    @property
    def device_counts(self) -> np.ndarray:
        """The number of devices of each process."""
        owners = [0] if self.mesh is None else [d.process_index for d in self.mesh.devices]
        return np.unique(owners, return_counts=True)[1]

    @property
    def rank(self) -> int:
        return jax.process_index() if len(self.device_counts) > 1 else 0

    def all_gather[Tree](self, function: Callable[[], Tree]) -> list[Tree]:
        """Gather the small result of `function` from every process. An error is raised in all."""
        if len(self.device_counts) == 1:
            return [function()]
        try:
            outcome: object = function()
        except Exception as error:
            error.add_note(f"in process {self.rank}")
            outcome = error
        message = np.frombuffer(pickle.dumps(outcome), np.uint8)
        max_length = multihost_utils.process_allgather(np.int32(len(message))).max()
        messages = multihost_utils.process_allgather(
            np.pad(message, (0, max_length - len(message)))
        )
        outcomes = [pickle.loads(row.tobytes()) for row in messages]
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def broadcast_from[Tree](self, rank: int, function: Callable[[], Tree]) -> Tree:
        """The result of `function` in one process, for all."""
        return self.all_gather(lambda: [function()] if self.rank == rank else [])[rank][0]

    def all_reduce_sum[Tree](self, *values: Tree) -> list[Tree]:
        """Each value, summed over the processes."""
        return jax.tree.map(lambda *parts: sum(parts), *self.all_gather(lambda: list(values)))

    def shard_batches(self, batches: tuple[np.ndarray, ...]) -> tuple[ArrayLike, ...]:
        """Put this process's part of each (steps, rows, ...) array on its devices."""
        assert self.mesh is not None
        sharding = NamedSharding(self.mesh, PartitionSpec(None, _AXIS))
        per_device = batches[0].shape[1] // self.device_counts[self.rank]
        make_array = functools.partial(jax.make_array_from_process_local_data, sharding)
        return tuple(
            make_array(a, (len(a), per_device * self.mesh.size, *a.shape[2:])) for a in batches
        )

    def replicate[Tree](self, tree: Tree) -> Tree:
        """Put arrays that every process has on all the devices."""
        if self.mesh is None:
            return jax.device_put(tree)
        sharding = NamedSharding(self.mesh, PartitionSpec())
        make_array = functools.partial(jax.make_array_from_process_local_data, sharding)
        return jax.tree.map(lambda leaf: from_host(to_host(leaf), leaf, make_array), tree)

    def compute_mean(
        self, function: Callable[..., Array], shared: tuple, batch: Sequence[Array]
    ) -> Array:
        """Average `function(*shared, *rows)`. Under a mesh, `batch` ends with the rows' weights."""
        if self.mesh is None:
            return function(*shared, *batch).mean()

        def sum_shards(shared: tuple, batch: Sequence[Array]) -> Array:
            return lax.psum((function(*shared, *batch[:-1]) * batch[-1]).sum(), _AXIS)

        specs = PartitionSpec(), PartitionSpec(_AXIS)
        sharded = jax.shard_map(sum_shards, mesh=self.mesh, in_specs=specs, out_specs=specs[0])
        return sharded(shared, batch)
