"""`fit_coupled` on random pairs from one cycle, with no angles, tested on unseen samples."""

import argparse
import pathlib

import hidden_cycles
import jax
import numpy as np
import scipy.ndimage
import skimage.measure

import tsa_jax as tsa

SIDE = 32  # pixels, to which larger pictures are scaled down


def mean_error(data: hidden_cycles.Data, seed: int) -> tuple[float, str]:
    """In degrees, and the verdict. Every fourth view is unseen, or the second half of a series."""
    y, rows = data.y.reshape(len(data.y), -1).astype(np.float32), np.arange(len(data.y))
    if data.y.ndim == 3:
        block = 1, *(-(-side // SIDE) for side in data.y.shape[1:])
        y = skimage.measure.block_reduce(y.reshape(data.y.shape), block, np.mean).reshape(
            len(y), -1
        )
    y = scipy.ndimage.gaussian_filter1d(y, 2, axis=0) if data.counts else y
    unseen, rng = (
        rows >= len(y) // 2 if data.sequence else rows % 4 == 0,
        np.random.default_rng(seed),
    )
    train = rng.choice(rows[~unseen], (2, 20_000 if data.sequence else 2000))
    params, report = tsa.fit_coupled(jax.random.key(seed), *y[train], progress=False)
    first, second = rng.choice(rows[unseen], (2, 1000))
    found = np.asarray(tsa.coupled.map_estimate(params, y[first], y[second]))
    misses = np.outer([1, -1], found) - (data.angles[second] - data.angles[first])
    error = np.degrees(np.abs(np.angle(np.exp(1j * misses))).mean(axis=1).min())
    return float(error), report.failed or "structured"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coil", type=pathlib.Path, metavar="PATH")
    parser.add_argument("--head-direction", type=pathlib.Path, metavar="PATH")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    sets = [*hidden_cycles.coil(arguments.coil)] if arguments.coil else []
    sets += (
        hidden_cycles.head_direction(arguments.head_direction) if arguments.head_direction else []
    )
    for data in sets or hidden_cycles.photograph():
        print(
            "{}: {:.1f} degrees, {}".format(data.name, *mean_error(data, arguments.seed)),
            flush=True,
        )


if __name__ == "__main__":
    main()
