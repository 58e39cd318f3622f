"""The generalized Bessel function against Bessel tables and against a grid sized beforehand."""

import functools
import itertools

import baselines
import harness
import jax
import matplotlib.pyplot as plt
import numpy as np

import tsa_jax as tsa

CHECKED_ROWS = 32  # rows compared with the reference


def random_eta(rows: int, harmonics: int, total: float, dtype: np.dtype) -> np.ndarray:
    """Rows with random phases and random shares of the total concentration."""
    eta = np.random.default_rng(harmonics).normal(size=(rows, harmonics, 2))
    return (eta * total / np.linalg.norm(eta, axis=-1).sum(axis=-1)[:, None, None]).astype(dtype)


def compare_log_normalizer(
    report: harness.Report, table: str, eta: np.ndarray, **labels: float
) -> None:
    grid = baselines.presized_table(eta)
    # Tables are timed on as many rows as fit in the cache, which is their best case.
    table_rows = int(np.clip(2**17 // grid.shape[1], CHECKED_ROWS, len(eta)))
    with jax.enable_x64(eta.dtype == np.float64):
        ours = harness.measure_jax(tsa.gvm.log_normalizer, eta, budget=0)
        presized = harness.best_tiling(baselines.grid_log_normalizer, (eta,), (grid,))
        seconds, grid_seconds = harness.race(ours.call, presized)
        on_grid = np.asarray(presized())
    tables = harness.measure_host(baselines.table_log_normalizer, eta[:table_rows])
    exact = baselines.exact_log_normalizer(eta[:CHECKED_ROWS])
    ours_error, grid_error, tables_error = (
        harness.worst_error(result[:CHECKED_ROWS], exact)
        for result in (ours.result, on_grid, tables.result)
    )
    report.add(
        table,
        dtype=eta.dtype.name,
        K=eta.shape[1],
        **labels,
        rows=len(eta),
        ns_per_row=1e9 * seconds / len(eta),
        vs_grid=grid_seconds / seconds,
        vs_tables=tables.seconds / table_rows / (seconds / len(eta)),
        compile_s=ours.compile_seconds,
        MB=ours.peak_bytes / 1e6,
        tables_MB=tables.peak_bytes / 1e6,
        error=ours_error,
        grid_error=grid_error,
        tables_error=tables_error,
    )


def conclude(report: harness.Report, table: str) -> None:
    for rival in "grid", "tables":
        ratios = report.column(table, f"vs_{rival}")
        report.conclude(
            f"{table}: speed-up over the {rival}, geometric mean", harness.geometric_mean(ratios)
        )
        report.conclude(f"{table}: speed-up over the {rival}, least", min(ratios))


def by_concentration(report: harness.Report, quick: bool) -> None:
    table = "log_normalizer by total concentration"
    cases = (
        [(4, 100)]
        if quick
        else list(itertools.product((2, 4, 8, 16, 32, 64), (1, 10, 100, 1000, 10_000)))
    )
    for dtype, (harmonics, total) in itertools.product(harness.precisions(), cases):
        eta = random_eta(64 if quick else 8192, harmonics, total, dtype)
        compare_log_normalizer(report, table, eta, total=total)
    conclude(report, table)


def compare_all_orders(
    report: harness.Report,
    table: str,
    dtype: np.dtype,
    *,
    M: int,
    order: int,
    rows: int,
    total: float,
) -> None:
    eta = random_eta(rows, M, total, dtype)
    x, phase = np.linalg.norm(eta, axis=-1), np.arctan2(eta[..., 1], eta[..., 0])
    few = x[:128], phase[:128]  # the best case of the slow methods, which leave the cache beyond it
    with jax.enable_x64(dtype == np.float64):
        ours = harness.measure_jax(functools.partial(tsa.gbf.all_orders, max_order=order), x, phase)
        printed = harness.measure_jax(
            functools.partial(tsa.gbf.by_convolution, max_order=order), x[:4], phase[:4]
        )
    tables = harness.measure_host(baselines.table_convolution, *few, order)
    numpy_fft = harness.measure_host(baselines.fft_all_orders, x, phase, order)
    exact = baselines.fft_all_orders(*(array.astype(float) for array in few), 2 * order)
    per_row = {
        "us_per_row": ours.seconds / rows,
        "numpy_fft": numpy_fft.seconds / rows,
        "tables": tables.seconds / len(few[0]),
        "by_convolution": printed.seconds / len(x[:4]),
    }
    report.add(
        table,
        dtype=dtype.name,
        M=M,
        order=order,
        rows=rows,
        total=total,
        **{name: 1e6 * seconds for name, seconds in per_row.items()},
        vs_numpy=per_row["numpy_fft"] / per_row["us_per_row"],
        vs_tables=per_row["tables"] / per_row["us_per_row"],
        compile_s=ours.compile_seconds,
        MB=ours.peak_bytes / 1e6,
        error=harness.worst_error(ours.result.values[:128], exact[:, order:-order]),
    )


def all_orders(report: harness.Report, quick: bool) -> None:
    table = "all_orders at M = 16"
    for dtype, total in itertools.product(
        harness.precisions(), [10] if quick else [1, 10, 100, 1000, 10_000]
    ):
        compare_all_orders(
            report, table, dtype, M=16, order=32, rows=8 if quick else 4096, total=total
        )
    for rival in "numpy", "tables":
        ratios = report.column(table, f"vs_{rival}")
        report.conclude(
            f"{table}: speed-up over {rival}, geometric mean", harness.geometric_mean(ratios)
        )


def growth(report: harness.Report, quick: bool) -> None:
    """Vary one size at a time, and plot the cost of every method."""
    sweeps = {
        "M": (2, 8, 32, 128, 256),
        "order": (4, 32, 256, 2048, 10_000),
        "rows": (1, 16, 256, 4096, 16_384),
    }
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.4), sharey=True, layout="constrained")
    for ax, (name, sizes) in zip(axes, sweeps.items(), strict=True):
        table = f"all_orders by {name}"
        for size in sizes[: 1 if quick else None]:
            case = {"M": 16, "order": 32, "rows": 8 if quick else 512} | {name: size}
            compare_all_orders(report, table, harness.precisions()[-1], **case, total=100)
        for method in "us_per_row", "numpy_fft", "tables", "by_convolution":
            label = "all_orders" if method == "us_per_row" else method
            ax.loglog(report.column(table, name), report.column(table, method), "o-", label=label)
        ax.set_xlabel(name)
    axes[0].set_ylabel("microseconds per row")
    axes[0].legend()
    figure.savefig(report.path.with_name("gbf_growth.png"), dpi=90)


if __name__ == "__main__":
    sections = {"concentration": by_concentration, "all_orders": all_orders, "growth": growth}
    harness.run("gbf", __doc__, sections)
