"""Data-dependent control flow in the code for accelerators, where each test is a host sync.

`syncs` counts the tests at run time, on any device. `h100` counts the loops that XLA's GPU compiler
emits. It needs `jax[cuda13]` and JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1, but no GPU.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import cases
import gbf
import harness
import jax
import losses
import numpy as np
import optax
from jax import lax
from jax.experimental import topologies

import tsa_jax as tsa
from tsa_jax.core.platforms import written_for

# The hardware's figures, in the text form of XLA's GpuTargetConfigProto.
H100_CONFIG = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 30 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
}
"""


@contextlib.contextmanager
def record_host_syncs() -> Iterator[list[None]]:
    """The list gains an entry whenever code traced in here tests a condition on its data."""
    syncs: list[None] = []
    record = functools.partial(jax.debug.callback, lambda: syncs.append(None))
    plain = {name: getattr(lax, name) for name in ("while_loop", "fori_loop", "cond", "switch")}

    def with_counter(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: (record(), function(*arguments))[1]

    def while_loop(cond_fn: Callable, step: Callable, state: Any) -> Any:
        return with_counter(plain["while_loop"])(cond_fn, with_counter(step), state)

    def fori_loop(low: Any, high: Any, step: Callable, state: Any, **options: Any) -> Any:
        if not isinstance(high, jax.core.Tracer):
            return plain["fori_loop"](low, high, step, state, **options)
        return with_counter(plain["fori_loop"])(low, high, with_counter(step), state)

    def switch(index: Any, branches: list[Callable], *operands: Any) -> Any:
        choose = with_counter(plain["switch"]) if len(branches) > 1 else plain["switch"]
        return choose(index, branches, *operands)

    counted = {"while_loop": while_loop, "fori_loop": fori_loop, "switch": switch}
    jax.clear_caches()
    with mock.patch.multiple(lax, cond=with_counter(plain["cond"]), **counted):
        yield syncs
        jax.effects_barrier()
    jax.clear_caches()


def count_host_syncs(call: Callable[[], Any], *, accelerator: bool = True) -> int:
    with written_for(accelerator=accelerator), record_host_syncs() as syncs:
        jax.block_until_ready(call())
    return len(syncs)


def build_jobs(rows: int) -> dict[str, Callable[[], Any]]:
    broad, sharp = (gbf.random_eta(rows, 12, total, np.float32) for total in (10, 1e6))
    plane = 10 * np.random.default_rng(0).normal(size=(rows, len(cases.PLANE), 2))
    on_torus = functools.partial(tsa.torus.log_normalizer, harmonics=cases.PLANE)
    angles = np.random.default_rng(0).normal(0, 1.2, (rows // 8, 200))

    def fit() -> Any:
        x, y, _ = tsa.datasets.rotated_noise(cases.KEY, count=20_000, size=8)
        return tsa.fit_coupled(cases.KEY, x, y, planes=10, progress=False)[0]

    return {
        "gvm.log_normalizer, broad": lambda: tsa.gvm.log_normalizer(broad),
        "gvm.log_normalizer, sharp": lambda: tsa.gvm.log_normalizer(sharp),
        "gvm.moments, sharp": lambda: tsa.gvm.moments(sharp),
        "gvm.mode, sharp": lambda: tsa.gvm.mode(sharp),
        "torus.log_normalizer": lambda: on_torus(plane),
        "gvm.fit": lambda: tsa.gvm.fit(angles, order=3),
        "fit_coupled": fit,
    }


def report_host_syncs(report: harness.Report, quick: bool) -> None:
    jobs, optimizer = build_jobs(8000), optax.adam(1e-2)
    for name, sigma in ("uncoupled", 0.5), ("coupled", 2), ("coupled", 0.1):
        params, x, y = losses.example(name, 256, sigma, 512, np.float32)
        state = tsa.training.init_state(params, optimizer)
        step = functools.partial(tsa.training.train_step, state, x, y, optimizer=optimizer)
        jobs[f"train_step, {name}, {sigma=}"] = step
    for name, job in list(jobs.items())[: 1 if quick else None]:
        counts = {
            "accelerator": count_host_syncs(job),
            "cpu": count_host_syncs(job, accelerator=False),
        }
        report.add("host syncs for 8,000 rows, or a step on 512", case=name, **counts)


def count_h100_control_flow(report: harness.Report, quick: bool) -> None:
    """Static counts for one `train_step` of Adam on 512 pairs. A loop's body counts once."""
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=H100_CONFIG, topology="1x1x1"
    )
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])
    optimizer = optax.adam(1e-2)
    step = functools.partial(tsa.training.train_step, optimizer=optimizer)
    for name in ["uncoupled", "coupled"][: 1 if quick else None]:
        params, x, y = losses.example(name, 256, 0.5, 512, np.float32)
        state = jax.eval_shape(lambda params: tsa.training.init_state(params, optimizer), params)
        specs = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            (state, x, y),
        )
        compiled = jax.jit(step).lower(*specs).compile({"xla_gpu_autotune_level": 0})
        text = compiled.as_text()
        loops = re.findall(r" while\(.*", text)
        report.add(
            "train_step, compiled for an H100",
            case=name,
            kernels=len(re.findall(r" (?:fusion|custom-call)\(", text)),
            dynamic_loops=sum("known_trip_count" not in loop for loop in loops),
            conditionals=text.count(" conditional("),
        )


if __name__ == "__main__":
    harness.run(
        "control_flow", __doc__, {"syncs": report_host_syncs, "h100": count_h100_control_flow}
    )
