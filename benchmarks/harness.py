"""What every benchmark shares: timing, memory, the machine's description, a table and JSON."""

import argparse
import concurrent.futures
import dataclasses
import functools
import json
import os
import pathlib
import platform
import statistics
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil


@dataclasses.dataclass(frozen=True)
class Measurement:
    result: Any
    seconds: float  # median of warm calls
    compile_seconds: float  # tracing included; 0 for host code
    peak_bytes: int  # working memory, without inputs
    call: Callable[[], Any]


def warm_seconds(call: Callable[[], Any], *, budget: float = 0.25, least: int = 3) -> float:
    """The median time of as many calls as fit in the budget, and of at least `least`."""
    times: list[float] = []
    while len(times) < least or (sum(times) < budget and len(times) < 300):
        started = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def race(*calls: Callable[[], Any], budget: float = 0.25) -> list[float]:
    """`warm_seconds` of each call, in alternating rounds so that all meet the same conditions."""
    rounds = [[warm_seconds(call, budget=budget / 5, least=1) for call in calls] for _ in range(5)]
    return np.median(rounds, axis=0).tolist()


def measure_jax(function: Callable[..., Any], *arguments: Any, budget: float = 0.25) -> Measurement:
    """Compile `function` from nothing, then time it with its arguments already on the device."""
    arguments = jax.block_until_ready(jax.device_put(arguments))
    jax.clear_caches()
    started = time.perf_counter()
    compiled = jax.jit(function).lower(*arguments).compile()
    compile_seconds = time.perf_counter() - started
    call, peak = (
        functools.partial(compiled, *arguments),
        compiled.memory_analysis().temp_size_in_bytes,
    )
    result = jax.device_get(call())
    return Measurement(result, warm_seconds(call, budget=budget), compile_seconds, peak, call)


def in_tiles(function: Callable[..., Any], height: int) -> Callable[..., Any]:
    """`function(*rows, *shared)` as one of (rows, shared), taken `height` rows at a time."""

    def tiled(rows: tuple[jax.Array, ...], shared: tuple[jax.Array, ...]) -> Any:
        if (count := len(rows[0])) <= height:
            return function(*rows, *shared)
        whole = count - count % height
        tiles = [array[:whole].reshape(-1, height, *array.shape[1:]) for array in rows]
        stacked = jax.lax.map(lambda tile: function(*tile, *shared), tiles)
        parts = [jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), stacked)]
        if whole < count:
            parts.append(function(*(array[whole:] for array in rows), *shared))
        return jax.tree.map(lambda *pieces: jnp.concatenate(pieces), *parts)

    return tiled


def best_tiling(
    function: Callable[..., Any],
    rows: tuple[Any, ...],
    grids: tuple[Any, ...],
    around: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda tiled: tiled,
) -> Callable[[], Any]:
    """The fastest way to run a rival: whole if it fits, or in tiles that suit the device.

    `around` wraps the tiled function before it is compiled, as to take its gradient.
    """
    count, row_bytes = len(rows[0]), max([1024, *(g[0].nbytes for g in grids if g.ndim)])
    if jax.default_backend() == "cpu":
        heights = 64, 256, 1024, count if count * row_bytes <= 2**28 else 64
    else:  # what stays in the cache, and what fits in memory
        heights = 2**25 // row_bytes, 2**32 // row_bytes
    arguments = jax.device_put((rows, grids))
    lowered = [
        jax.jit(around(in_tiles(function, height))).lower(*arguments)
        for height in {min(max(height, 1), count) for height in heights}
    ]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda program: program.compile(), lowered))
    calls = [functools.partial(program, *arguments) for program in programs]
    jax.block_until_ready([call() for call in calls])
    return min(calls, key=functools.partial(warm_seconds, budget=0.03, least=2))


def measure_host(function: Callable[..., Any], *arguments: Any) -> Measurement:
    """Time NumPy or SciPy code. Memory is traced in a call of its own, as tracing is slow."""
    tracemalloc.start()
    result = function(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    call = functools.partial(function, *arguments)
    return Measurement(result, warm_seconds(call, least=1), 0.0, peak, call)


def timed(call: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, the seconds taken, and the most megabytes added. Mapped files do not count."""

    def private() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    samples, finished = [private()], threading.Event()

    def watch() -> None:
        while not finished.wait(0.02):
            samples.append(private())

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    result = jax.block_until_ready(call())
    finished.set()
    return result, time.perf_counter() - started, (max(samples) - samples[0]) / 1e6


def worst_error(result: Any, reference: Any) -> float:
    """The largest absolute error; infinite if any result is NaN."""
    return float(np.nan_to_num(np.abs(result - reference), nan=np.inf, posinf=np.inf).max())


def geometric_mean(values: Iterable[float]) -> float:
    return statistics.geometric_mean(values)


def machine() -> dict[str, Any]:
    return {
        "device": jax.devices()[0].device_kind,
        "architecture": platform.machine(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "jax": jax.__version__,
    }


class Report:
    """Prints rows as they are measured, and keeps them in a JSON file."""

    def __init__(self, path: pathlib.Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.content: dict[str, Any] = {"machine": machine(), "tables": {}, "summary": {}}
        print(", ".join(f"{name}: {value}" for name, value in machine().items()))

    def add(self, table: str, **row: Any) -> None:
        rows = self.content["tables"].setdefault(table, [])
        widths = [
            max(len(name), 28 if isinstance(v, str) and name == "case" else 9)
            for name, v in row.items()
        ]
        if not rows:
            print(f"\n{table}")
            print(*(name.rjust(width) for name, width in zip(row, widths, strict=True)))
        cells = (
            f"{value:.3g}" if isinstance(value, float) else str(value) for value in row.values()
        )
        print(*(cell.rjust(width) for cell, width in zip(cells, widths, strict=True)), flush=True)
        rows.append(row)
        self._save()

    def column(self, table: str, name: str) -> list[Any]:
        return [row[name] for row in self.content["tables"][table]]

    def conclude(self, claim: str, value: float) -> None:
        print(f"{claim}: {value:.3g}")
        self.content["summary"][claim] = value
        self._save()

    def _save(self) -> None:
        # JSON has no infinity, so a failed result is stored as null.
        finite = json.loads(json.dumps(self.content), parse_constant=lambda _: None)
        self.path.write_text(json.dumps(finite, indent=1) + "\n")


def run(name: str, description: str, sections: dict[str, Callable[[Report, bool], None]]) -> None:
    """The command line of a benchmark made of named sections."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=list(sections), default=list(sections))
    parser.add_argument("--quick", action="store_true", help="a few small cases, as a smoke test")
    parser.add_argument("--output", type=pathlib.Path, default=f"results/benchmarks/{name}.json")
    arguments = parser.parse_args()
    report = Report(arguments.output)
    for section in arguments.only:
        sections[section](report, arguments.quick)


def precisions() -> list[np.dtype]:
    """TPUs have no float64."""
    return [np.dtype(d) for d in (["f4"] if jax.default_backend() == "tpu" else ["f4", "f8"])]
