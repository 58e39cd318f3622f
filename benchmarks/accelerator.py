"""The one command for a GPU or TPU: accuracy, speed against the baselines, and the paper's task.

The sections with many cases have time budgets, chosen for a run of under 8 minutes. When one is
spent, it starts no further case and counts those skipped in the JSON. It also runs on a CPU.
"""

import collections
import functools
import itertools
import json
import pathlib
import time
from collections.abc import Iterator, Sequence

import baselines
import harness
import jax
import losses
import numpy as np
import training

import tsa_jax as tsa

REFERENCES = pathlib.Path(__file__).parent.parent / "tests" / "references" / "gvm.json"
# Their sum leaves time for the last case of each section, and for the paper's task.
BUDGET_SECONDS = {"accuracy": 40, "gbf": 70, "loss": 100}


def iterate_within_budget[Case](
    report: harness.Report, section: str, cases: Sequence[Case]
) -> Iterator[Case]:
    deadline = time.monotonic() + BUDGET_SECONDS[section]
    for index, case in enumerate(cases):
        if time.monotonic() > deadline:
            report.conclude(f"{section}: cases skipped for lack of time", len(cases) - index)
            return
        yield case


def check_accuracy(report: harness.Report, quick: bool) -> None:
    """Errors against interval arithmetic, in eps (4 + total concentration). The bound is 16."""
    by_order = collections.defaultdict(list)
    for case in json.loads(REFERENCES.read_text()):
        # Smaller orders are padded with zeros, so that few shapes compile.
        by_order[8 if len(case["eta"]) <= 8 else 64].append(case)
    evaluate = jax.jit(lambda eta: (tsa.gvm.log_normalizer(eta), tsa.gvm.moments(eta)))
    groups = list(itertools.product(harness.precisions(), sorted(by_order)))
    for dtype, order in iterate_within_budget(report, "accuracy", groups[: 1 if quick else None]):
        cases = by_order[order]
        eta = np.array(
            [np.pad(c["eta"], ((0, order - len(c["eta"])), (0, 0))) for c in cases], dtype
        )
        with jax.enable_x64(dtype == np.float64):
            log_z, moments = (np.asarray(result, float) for result in evaluate(eta))
        units = np.finfo(dtype).eps * (4 + np.linalg.norm(eta.astype(float), axis=-1).sum(axis=-1))
        moment_errors = [
            harness.worst_error(row[: len(case["eta"])], case["moments"])
            for row, case in zip(moments, cases, strict=True)
        ]
        expected = np.array([case["log_normalizer"] for case in cases])
        report.add(
            "errors against the references",
            dtype=dtype.name,
            max_order=order,
            cases=len(cases),
            log_normalizer=harness.worst_error(log_z / units, expected / units),
            moments=float(np.max(moment_errors / units)),
        )


def compare_gbf(report: harness.Report, quick: bool) -> None:
    """`gvm.log_normalizer` in float32, against the best tiling of a grid that an oracle sizes."""
    table = "gvm.log_normalizer"
    sizes = 8000, 100_000 if jax.default_backend() == "cpu" else 1_000_000
    cases = [(3, 64, 25)] if quick else list(itertools.product((12, 3, 48), sizes, (1, 25, 600)))
    for harmonics, rows, scale in iterate_within_budget(report, "gbf", cases):
        eta = scale * np.random.default_rng(rows).standard_normal((rows, harmonics, 2), np.float32)
        eta, grid = jax.device_put((eta, baselines.presized_table(eta[:20_000])))
        baseline = harness.best_tiling(baselines.grid_log_normalizer, (eta,), (grid,))
        call = functools.partial(jax.jit(tsa.gvm.log_normalizer), eta)
        gap = float(np.abs(call() / baseline() - 1).max())
        seconds, baseline_seconds = harness.race(call, baseline, budget=0.1)
        report.add(
            table,
            K=harmonics,
            rows=rows,
            scale=scale,
            ns_per_row=1e9 * seconds / rows,
            speed_up=baseline_seconds / seconds,
            gap=gap,
        )
    ratios = report.column(table, "speed_up")
    report.conclude(f"{table}: speed-up, geometric mean", harness.geometric_mean(ratios))


def compare_loss(report: harness.Report, quick: bool) -> None:
    """`compute_loss` with its gradient in float32, against plain JAX in its best tiles."""
    large = 8192 if jax.default_backend() == "cpu" else 131_072
    sizes = [(48, 64)] if quick else [(256, large), (256, 512), (48, large)]
    cases = list(itertools.product(sizes, ("coupled", "uncoupled")))
    for (size, rows), name in iterate_within_budget(report, "loss", cases):
        sigmas = [0.7] if quick else [2, 0.1]
        losses.compare_likelihoods(
            report, name, size, rows, np.dtype("f4"), sigmas, ["compute_loss"]
        )
    losses.summarize_speed_ups(report)


def run_experiment(report: harness.Report, quick: bool) -> None:
    training.compare_with_recipe(report, quick, seed_count=1, recipe_passes=1)


if __name__ == "__main__":
    sections = {
        "accuracy": check_accuracy,
        "experiment": run_experiment,
        "loss": compare_loss,
        "gbf": compare_gbf,
    }
    harness.run("accelerator", __doc__, sections)
