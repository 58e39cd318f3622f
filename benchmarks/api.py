"""Time every public numerical function, and the command line, beside the best alternative.

`functions` covers a large batch in both precisions; and in float32 also batch 1, plain calls, vmap,
scan and gradients. Set ONLY to a regular expression to choose among them.
`scaling` holds the targets for `gvm.log_normalizer`.
"""

import functools
import itertools
import os
import pathlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import baselines
import cases
import gbf
import harness
import jax
import jax.numpy as jnp
import numpy as np

import tsa_jax as tsa

SCANNED_ROWS = 64


def compiled(function: Callable[..., Any], *arrays: Any) -> Callable[[], Any]:
    return functools.partial(jax.jit(function).lower(*arrays).compile(), *jax.device_put(arrays))


def with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.value_and_grad(lambda *a: jnp.sum(jax.tree.leaves(function(*a))[0].real))


def rivals(case: cases.Case, arrays: tuple[np.ndarray, ...]) -> dict[str, Callable[[], Any]]:
    def tuned(name: str, rival: Callable[..., Any]) -> Callable[[], Any]:
        if name in ("NumPy", "SciPy"):
            return functools.partial(rival, *arrays)
        if case.by_row:
            return harness.best_tiling(rival, arrays, case.grids)
        return compiled(rival, *arrays, *case.grids)

    return {name: tuned(name, rival) for name, rival in case.rivals.items()}


def large_batch(case: cases.Case) -> dict[str, Any]:
    ours, others = harness.measure_jax(case.call, *case.arrays, budget=0), rivals(case, case.arrays)
    seconds, *theirs = harness.race(ours.call, *others.values())
    best = list(others)[np.argmin(theirs)]
    results = jax.tree.leaves(ours.result), jax.tree.leaves(others[best]())
    # A quantile, since the rivals' maximisers miss now and then.
    gap = np.quantile(np.abs(results[0][0] - results[1][0]), 0.99) if case.comparable else np.nan
    return {
        "rows": (rows := len(case.arrays[0])),
        "ns_per_row": 1e9 * seconds / rows,
        "rival": best,
        "speed_up": min(theirs) / seconds,
        "gap": float(gap),
        "compile_s": ours.compile_seconds,
        "MB": ours.peak_bytes / 1e6,
        "call": ours.call,
    }


def other_modes(case: cases.Case, batched: Callable[[], Any]) -> dict[str, float]:
    """Costs relative to the jitted batch; and microseconds for one row, alone or in a scan."""
    one, some = (tuple(array[:rows] for array in case.arrays) for rows in (1, SCANNED_ROWS))
    calls = {
        "plain": functools.partial(case.call, *case.arrays),
        "one_us": compiled(case.call, *one),
    }
    if case.differentiable:
        calls["grad"] = compiled(with_gradient(case.call), *case.arrays)
    if case.by_row:
        calls["vmap"] = compiled(jax.vmap(case.call), *case.arrays)
        calls["scan_us"] = compiled(lambda *a: jax.lax.map(lambda row: case.call(*row), a), *some)
    calls["plain"]()
    unit, *seconds = harness.race(batched, *calls.values(), budget=0.06)
    units = {"one_us": 1e-6, "scan_us": 1e-6 * len(some[0])}
    costs = dict.fromkeys(("plain", "vmap", "grad", "one_us", "scan_us"), np.nan)
    costs |= {name: t / units.get(name, unit) for name, t in zip(calls, seconds, strict=True)}
    return costs | {
        "rival_one_us": 1e6 * min(harness.race(*rivals(case, one).values(), budget=0.02))
    }


def functions(report: harness.Report, quick: bool) -> None:
    chosen = re.compile(os.environ.get("ONLY", "von_mises.mode" if quick else ""))
    for dtype in harness.precisions():
        with jax.enable_x64(dtype == np.float64):
            for name, case in cases.build(dtype, shrink=100 if quick else 1).items():
                if chosen.search(name):
                    figures = large_batch(case)
                    call = figures.pop("call")
                    figures |= other_modes(case, call) if dtype == np.float32 else {}
                    report.add(f"functions in {dtype}", case=name, **figures)
                    jax.clear_caches()  # or their code would exhaust the memory maps


def scaling(report: harness.Report, quick: bool) -> None:
    rng, table = np.random.default_rng(1), "log_normalizer by coefficient scale"
    sweep = itertools.product((3, 7, 12, 25, 48), (1, 5, 25, 120, 600, 3000))
    sizes = zip([(3, 25)] if quick else sweep, itertools.cycle((2000, 5000, 12_000, 32_000, 8000)))
    for dtype, ((harmonics, scale), rows) in itertools.product(harness.precisions(), sizes):
        eta = (scale * rng.normal(size=(64 if quick else rows, harmonics, 2))).astype(dtype)
        gbf.compare_log_normalizer(report, table, eta, scale=scale)
    gbf.conclude(report, table)
    for dtype in [] if quick else harness.precisions():
        broad, middling, sharp = (
            gbf.random_eta(8000, 12, total, dtype) for total in (10, 1e3, 1e6)
        )
        mixed = np.where(np.arange(8000)[:, None, None] % 1999 == 7, sharp, broad)
        with jax.enable_x64(dtype == np.float64):
            call = jax.jit(tsa.gvm.log_normalizer).lower(broad).compile()
            batches = jax.device_put([broad, middling, sharp, mixed])
            grid = harness.best_tiling(
                baselines.grid_log_normalizer, (mixed[:1000],), (baselines.presized_table(mixed),)
            )
            seconds = harness.race(*(functools.partial(call, batch) for batch in batches), grid)
        report.add(
            "sharp rows at K = 12",
            dtype=dtype.name,
            cost_1e6_over_1e3=seconds[2] / seconds[1],
            cost_of_4_sharp_rows_in_8000=seconds[3] / seconds[0],
            vs_grid_then=8 * seconds[4] / seconds[3],
        )


def command_line(report: harness.Report, quick: bool) -> None:
    """Whole runs, with start-up and compilation, beside the start of a bare JAX program."""
    x, y, _ = tsa.datasets.rotated_noise(cases.KEY, count=2000 if quick else 100_000, size=12)
    commands = {
        "tsa --help": "",
        "tsa fit": "x.npy y.npy --planes 30 -o model.npz",
        "tsa info": "model.npz",
        "tsa infer": "model.npz x.npy y.npy -o out.npz",
        "tsa features": "model.npz x.npy -o out.npy",
        "tsa plot": "model.npz -o out.png",
        "python": "-c __import__('jax').numpy.ones(1)",
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, array in ("x", x), ("y", y):
            np.save(pathlib.Path(folder, name), array)
        for name, arguments in list(commands.items())[: 1 if quick else None]:
            program, *rest = f"{name} {arguments}".split()
            started = time.perf_counter()
            command = [pathlib.Path(sys.executable).with_name(program), *rest]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            report.add("command line", case=name, seconds=time.perf_counter() - started)


if __name__ == "__main__":
    harness.run("api", __doc__, {"functions": functions, "scaling": scaling, "cli": command_line})
