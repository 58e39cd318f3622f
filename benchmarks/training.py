"""The paper's task by optax alone, as in `experiments/rotated_patches.py`, and by its recipe."""

import functools
import pathlib
import statistics
import sys

import harness
import jax
import numpy as np

import tsa_jax as tsa

sys.path.append(str(pathlib.Path(__file__).parent.parent / "experiments"))
import rotated_patches


def compare_with_recipe(
    report: harness.Report, quick: bool, *, seed_count: int = 5, recipe_passes: int = 3
) -> None:
    """Each seed draws new data and a new basis. No time includes generating the data."""
    count, size, planes = (8000, 8, 8) if quick else (250_000, 16, 50)
    table, warm_times = "the paper's task", []

    def add_row(case: str, seed: int, params: object, seconds: float, first_seconds: float) -> None:
        coherence = np.asarray(tsa.plane_coherence(params, *dataset.test)[0])
        report.add(
            table,
            case=case,
            seed=seed,
            warm_seconds=seconds,
            first_seconds=first_seconds,
            clean_planes=int((coherence >= 0.9).sum()),
            mean_coherence=float(coherence.mean()),
        )

    for seed in range(1, 2 if quick else seed_count + 1):
        data_key, key = jax.random.split(jax.random.key(seed))
        dataset = rotated_patches.generate_dataset(data_key, count=count, size=size)
        learn = functools.partial(rotated_patches.learn_model, "optax", key, dataset, planes=planes)
        (params, _), first_seconds, _ = harness.timed(learn)
        warm_times.append(harness.warm_seconds(learn))
        add_row("optax", seed, params, warm_times[-1], first_seconds)

    x, y = (np.asarray(array).reshape(-1, size * size)[:count] for array in dataset.batches[:2])
    fit = functools.partial(tsa.fit_as_published, key, planes=planes, progress=False)
    fit(x[:1000], y[:1000], passes=1)  # compiles
    params, seconds, _ = harness.timed(lambda: fit(x, y, passes=recipe_passes))
    add_row(f"the recipe, passes={recipe_passes}", seed, params, seconds, np.nan)
    speed_up = seconds / statistics.median(warm_times)
    report.conclude(f"warm speed-up over the recipe with passes={recipe_passes}", speed_up)


if __name__ == "__main__":
    harness.run("training", __doc__, {"paper": compare_with_recipe})
