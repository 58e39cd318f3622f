"""Learning the group from pairs alone, beside the paper's recipe; and how its cost grows."""

import functools
import itertools
import os
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any

import harness
import jax
import numpy as np

import tsa_jax as tsa


def fit_and_score(
    report: harness.Report,
    table: str,
    case: str,
    fit: Callable[[], Any],
    test: tsa.datasets.TransformedPairs,
) -> float:
    params, seconds, megabytes = harness.timed(fit)
    x, y = (images.reshape(len(images), -1) for images in test[:2])
    coherence, _ = tsa.plane_coherence(params, x, y, test.angle)
    report.add(
        table,
        case=case,
        seconds=seconds,
        MB=megabytes,
        clean_planes=int((coherence >= 0.9).sum()),
        mean_coherence=round(float(coherence.mean()), 4),
    )
    return seconds


def ours(seed: int, x: np.ndarray, y: np.ndarray, planes: int) -> Callable[[], Any]:
    return lambda: tsa.fit_coupled(jax.random.key(seed), x, y, planes=planes, progress=False)[0]


def noise(seed: int, count: int, size: int) -> tsa.datasets.TransformedPairs:
    return tsa.datasets.rotated_noise(jax.random.key(seed), count=count, size=size)


def papers_task(report: harness.Report, quick: bool) -> None:
    count, size, planes, seeds = (8000, 8, 8, 1) if quick else (250_000, 16, 50, 10)
    table, test, (x, y, _) = "the paper's task", noise(100, 20_000, size), noise(0, count, size)

    def recipe(rows: int | None = None) -> Any:
        return tsa.fit_as_published(
            jax.random.key(0), x[:rows], y[:rows], planes=planes, progress=False
        )

    cold = fit_and_score(report, table, "fit_coupled, compiling", ours(0, x, y, planes), test)
    recipe(10_000)
    published = fit_and_score(report, table, "the paper's recipe, warm", recipe, test)
    warm = []
    for seed in range(1, seeds + 1):
        x, y, _ = noise(seed, count, size)
        warm.append(
            fit_and_score(
                report, table, f"fit_coupled, seed {seed}", ours(seed, x, y, planes), test
            )
        )
    report.conclude("speed-up over the recipe, warm", published / float(np.median(warm)))
    report.conclude("speed-up over the warm recipe, with our compilation", published / cold)


def many_pairs(report: harness.Report, quick: bool) -> None:
    if quick:
        return
    test, block = noise(100, 20_000, 16), 25_000
    with tempfile.TemporaryDirectory() as folder:
        shape = 100 * block, 16, 16
        x, y = (
            np.lib.format.open_memmap(pathlib.Path(folder, name), "w+", "f4", shape)
            for name in "xy"
        )
        for start in range(0, len(x), block):
            x[start : start + block], y[start : start + block], _ = noise(start, block, 16)
        x.flush()
        y.flush()
        ours(0, x[:block], y[:block], 50)()
        for count in block, 10 * block, 100 * block:
            fit_and_score(
                report,
                "memory-mapped pairs",
                f"N = {count}",
                ours(0, x[:count], y[:count], 50),
                test,
            )


def large_patches(report: harness.Report, quick: bool) -> None:
    if not quick:
        fit = ours(0, *noise(0, 100_000, 32)[:2], 200)
        fit_and_score(
            report, "32 by 32 patches", "200 planes, compiling", fit, noise(100, 20_000, 32)
        )


def large_images(report: harness.Report, quick: bool) -> None:
    """20,000 pairs. Each colour channel is its own noise, and all three turn together."""
    for size, channels in [] if quick else [(64, 1), (32, 3)]:
        images = jax.random.normal(jax.random.key(0), (channels, 22_000, size, size))
        turned = [tsa.datasets.rotated_pairs(jax.random.key(1), each) for each in images]
        x, y = (np.stack([pairs[side] for pairs in turned], axis=-1) for side in (0, 1))
        test = tsa.datasets.TransformedPairs(x[:2000], y[:2000], turned[0].angle[:2000])
        del images, turned
        case = f"{size} by {size} by {channels}, 100 planes, compiling"
        fit_and_score(report, "large images", case, ours(0, x[2000:], y[2000:], 100), test)


def real_digits(report: harness.Report, quick: bool) -> None:
    """Upright MNIST digits and their rotations. Set MNIST to a folder, or they are downloaded."""
    if quick:
        return
    folder = os.environ.get("MNIST") or tsa.datasets.fetch_mnist()
    train, test = (
        tsa.datasets.rotated_pairs(
            jax.random.key(seed),
            tsa.datasets.resize(tsa.datasets.read_mnist(folder, split=split)[0], size=20),
        )
        for seed, split in enumerate(("train", "test"))
    )
    params, seconds, _ = harness.timed(ours(0, train.x, train.y, 50))
    x, y = (images.reshape(len(images), -1) for images in test[:2])
    angle = tsa.coupled.map_estimate(params, x, y)
    errors = (np.abs(np.angle(np.exp(1j * (angle - sign * test.angle)))) for sign in (1, -1))
    residual = y - tsa.coupled.transform(params, angle, x)
    report.add(
        "upright MNIST, 20 by 20, 50 planes",
        seconds=seconds,
        median_error_degrees=float(np.degrees(min(map(np.median, errors)))),
        explained_percent=float(100 - 100 * np.mean(residual**2) / y.var(axis=0).mean()),
    )


def translations(report: harness.Report, quick: bool) -> None:
    """Cyclic shifts of white noise. Each fit compiles afresh."""
    shapes = [(n, n) for n in range(5, 16, 2)] + [
        (5, 7),
        (5, 15),
        (9, 15),
        (13, 15),
        (6, 9),
        (8, 8),
    ]
    for seed, (shape, whole) in enumerate(
        itertools.product(shapes[:1] if quick else shapes, (0, 1))
    ):
        data_key, key = jax.random.split(jax.random.key(seed))
        x, y, _ = tsa.datasets.shifted_noise(
            data_key, count=40_000, shape=shape, whole_pixels=whole
        )
        # Waves at the Nyquist frequency of an even side turn only under whole shifts.
        evens = sum(side % 2 == 0 for side in shape)
        waves = x[0].size - 2**evens if whole else np.prod([n - 1 + n % 2 for n in shape]) - 1
        fit = functools.partial(tsa.fit_multiparameter, parameters=2, progress=False)
        jax.clear_caches()
        (params, verdict), seconds, _ = harness.timed(
            functools.partial(fit, key, x, y, planes=waves // 2)
        )
        report.add(
            "translations",
            shape=f"{shape[0]}x{shape[1]}",
            whole=whole,
            seconds=seconds,
            explained=100 * verdict.explained_variance,
            in_planes=100 * verdict.explained_in_planes,
            reach=str(np.abs(params.frequencies).max(axis=0)),
            needed=verdict.parameters_needed,
        )


if __name__ == "__main__":
    harness.run(
        "learning",
        __doc__,
        {
            "translations": translations,
            "paper": papers_task,
            "pairs": many_pairs,
            "large": large_patches,
            "images": large_images,
            "digits": real_digits,
        },
    )
