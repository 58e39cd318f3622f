"""The smoother against a grid, and `fit_cycle`'s size, false alarms and calibration."""

import collections
import functools
import itertools
import warnings

import baselines
import harness
import jax
import numpy as np
import plain
import planted

import tsa_jax as tsa

KEY = jax.random.key(0)
SHAPES = (24, 500), (60, 3), (100, 2000), (200, 10)

fit = functools.partial(tsa.fit_cycle, KEY, progress=False)


def walk(motion: tsa.sequences.Motion, steps: int, total: float, dtype: np.dtype) -> np.ndarray:
    """Evidence of three harmonics, whose concentrations sum to `total`."""
    rng = np.random.default_rng(0)
    s = np.cumsum(rng.normal(motion.drift, motion.spread, steps))
    mu = np.outer(s + rng.normal(size=steps) / np.sqrt(1 + 4 * total), [1, 2, 3])
    kappa = total * rng.dirichlet(np.ones(3), steps)
    return (kappa[..., None] * np.stack([np.cos(mu), np.sin(mu)], axis=-1)).astype(dtype)


def smoother(report: harness.Report, quick: bool) -> None:
    totals, motion = [100] if quick else 10.0 ** np.arange(7), tsa.sequences.Motion(0.15, 0.05)
    for dtype, total in itertools.product(harness.precisions()[: 2 - quick], totals):
        evidence = walk(motion, 100 if quick else 2000, total, dtype)
        table = baselines.sequence_table(evidence, motion.spread)
        with jax.enable_x64(dtype == np.float64):
            ours = harness.measure_jax(tsa.sequences.smooth, motion, evidence, budget=0)
            rival = functools.partial(plain.track, motion, both_ways=True)
            grid = harness.measure_jax(rival, evidence, table, budget=0)
            seconds, theirs = harness.race(ours.call, grid.call)
        report.add(
            "smoother",
            dtype=dtype.name,
            total=float(total),
            us_per_step=1e6 * seconds / len(evidence),
            nodes=table.shape[1],
            speed_up=theirs / seconds,
            gap=harness.worst_error(ours.result.moments, grid.result[0]),
            compile_s=ours.compile_seconds,
        )
    report.conclude("speed-up", harness.geometric_mean(report.column("smoother", "speed_up")))


def scaling(report: harness.Report, quick: bool) -> None:
    motion, rng = tsa.sequences.Motion(0.15, 0.05), np.random.default_rng(0)
    for steps in [1000] if quick else [10**4, 10**6]:
        ours = harness.measure_jax(tsa.sequences.smooth, motion, walk(motion, steps, 30, "f4"))
        report.add(
            "length", T=steps, us_per_step=1e6 * ours.seconds / steps, MB=ours.peak_bytes / 1e6
        )
    angles = rng.uniform(-np.pi, np.pi, 1000 if quick else 100_000)
    y = planted.cycle(rng, angles, 2000, noise=5).astype(np.float32)
    (_, found), seconds, megabytes = harness.timed(lambda: fit(y))
    error = planted.mean_error(found.angles, angles)
    report.add(
        "fit", samples=len(y), seconds=seconds, MB=megabytes, error=error, ok=found.structured
    )


def false_alarms(report: harness.Report, quick: bool) -> None:
    """100 runs of each kind, over four shapes. Half of the smooth ones are fitted as sequences."""
    for kind in planted.NULLS:
        rng, found = np.random.default_rng(0), collections.Counter()
        for shape, run in itertools.product(SHAPES, range(1 if quick else 25)):
            sequence = kind == "smooth in time" and run % 2 == 1
            found[shape] += fit(planted.null(rng, kind, *shape), sequence=sequence)[1].structured
        report.add("false cycles", case=kind, **{f"{n}x{d}": found[n, d] for n, d in SHAPES})


def coverage(report: harness.Report, quick: bool) -> None:
    """How often the 90% set of highest density holds the truth, in fits that are structured."""
    nodes = np.linspace(-np.pi, np.pi, 2048, endpoint=False)
    for count, size, noise in (50, 2000, 2), (50, 2000, 8), (200, 30, 1), (1000, 100, 2):
        rng, held, runs = np.random.default_rng(0), [], 1 if quick else max(1000 // count, 2)
        for _ in range(runs):
            angles = rng.uniform(-np.pi, np.pi, count)
            found = fit(planted.cycle(rng, angles, size, noise=noise))[1]
            turns = {sign: np.exp(1j * (found.angles - sign * angles)).mean() for sign in (1, -1)}
            sign = max(turns, key=lambda sign: abs(turns[sign]))
            at_truth = tsa.gvm.log_prob(found.posterior, sign * angles + np.angle(turns[sign]))
            logs = np.asarray(tsa.gvm.log_prob(found.posterior[:, None], nodes))
            above = np.exp(logs) * (logs > np.asarray(at_truth)[:, None])
            held += [2 * np.pi * above.mean(axis=1) < 0.9] * found.structured
        case = {"samples": count, "features": size, "noise": noise, "runs": runs}
        report.add("coverage", **case, structured=len(held), held=float(np.mean(held or np.nan)))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "no cycle found")
    sections = smoother, scaling, false_alarms, coverage
    harness.run("cycles", __doc__, {section.__name__: section for section in sections})
