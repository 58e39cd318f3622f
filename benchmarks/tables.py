"""Reading a large table, against the bare call to pandas; and the memory of a large output."""

import pathlib
import sys
import tempfile
import time

import harness
import numpy as np
import pandas as pd
import psutil

import tsa_jax as tsa
from tsa_jax.io.layout import Hints
from tsa_jax.io.tables import read_table


def reading(report: harness.Report, quick: bool) -> None:
    for rows, columns in [(200, 20)] if quick else [(20_000, 2000), (50, 20_000), (10**6, 20)]:
        values = np.random.default_rng(0).lognormal(3, 1, (min(rows, 100), columns))
        lines = [",".join(f"{value:.5g}" for value in row) for row in values]
        with tempfile.TemporaryDirectory() as folder:
            with open(path := f"{folder}/table.csv", "w", encoding="utf-8") as file:
                print("id", *(f"g{n}" for n in range(columns)), sep=",", file=file)
                file.writelines(f"s{n},{lines[n % len(lines)]}\n" for n in range(rows))
            theirs = harness.timed(lambda: pd.read_csv(path, index_col=0).to_numpy())
            ours = harness.timed(lambda: read_table(path, Hints(), False).numbers())
        figures = {"seconds": ours[1], "over_pandas": ours[1] / theirs[1], "MB": ours[2]}
        gap = harness.worst_error(ours[0], theirs[0])
        report.add("reading", rows=rows, columns=columns, **figures, gap=gap)


def writing(report: harness.Report, quick: bool) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, rows = pathlib.Path(name), 100 if quick else 20_000
        tsa.save(folder / "model.npz", tsa.groups.rotations(16))
        np.save(folder / "x.npy", np.random.default_rng(0).normal(size=(rows, 256)))
        line = "features model.npz x.npy --phases --quiet -o out.npy"
        started, peak = time.perf_counter(), 0
        program = pathlib.Path(sys.executable).with_name("tsa")
        with psutil.Popen([program, *line.split()], cwd=folder) as run:
            while run.poll() is None:
                peak = max(peak, run.memory_info().rss)
                time.sleep(0.02)
        seconds, written = time.perf_counter() - started, (folder / "out.npy").stat().st_size
    report.add("tsa features", seconds=seconds, written_MB=written / 1e6, peak_MB=peak / 1e6)


if __name__ == "__main__":
    harness.run("tables", __doc__, {"reading": reading, "writing": writing})
