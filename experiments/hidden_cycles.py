"""`fit_cycle` against PCA, Isomap and a supervised fit, on made data and on real sets.

The score is the mean error in degrees, under the best zero and direction. Each real set runs when
its path is given; docs/cycles.md says where to get them. Writes results.json.
"""

import argparse
import csv
import json
import pathlib
import sys
import time
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.io
import scipy.ndimage
import skimage.data
import skimage.io
import skimage.transform
import sklearn.covariance
import sklearn.decomposition
import sklearn.manifold
import sklearn.model_selection

import tsa_jax as tsa

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "benchmarks"))
import planted

HOUR = np.pi / 12


class Data(NamedTuple):
    name: str
    y: np.ndarray
    angles: np.ndarray
    groups: np.ndarray | None = None
    sequence: bool = False
    counts: bool = False  # these are fitted on the first half and scored on the second


def made() -> Iterator[Data]:
    rng = np.random.default_rng(0)
    angles = rng.uniform(-np.pi, np.pi, 150)
    yield Data("made", planted.cycle(rng, angles, 200, order=3, noise=2), angles)


def photograph() -> Iterator[Data]:
    image, angles = skimage.data.camera()[::16, ::16], np.arange(72) * np.pi / 36
    views = [skimage.transform.rotate(image, np.degrees(angle)) for angle in angles]
    yield Data("photograph", np.array(views), angles)


def liver(path: pathlib.Path) -> Iterator[Data]:
    levels = np.loadtxt(path, delimiter=",", skiprows=1, usecols=range(1, 49))
    yield Data("liver", np.log2(levels.T), np.arange(18, 66) * HOUR)


def organs(path: pathlib.Path) -> Iterator[Data]:
    table = np.array(list(csv.reader(path.read_text(encoding="utf-8").splitlines()))[1:])
    yield Data("organs", table[:, 2:].astype(float), table[:, 1].astype(float) * HOUR, table[:, 0])


def coil(path: pathlib.Path) -> Iterator[Data]:
    with zipfile.ZipFile(path) as archive:
        for number in range(1, len([n for n in archive.namelist() if n.endswith("__0.png")]) + 1):
            views = [skimage.io.imread(archive.open(f"obj{number}__{n}.png")) for n in range(72)]
            yield Data(f"coil {number}", np.array(views), np.arange(72) * np.pi / 36)


def head_direction(path: pathlib.Path) -> Iterator[Data]:
    """In bins of 100 ms."""
    members = scipy.io.loadmat(path)
    starts = np.arange(0, len(members["Qrun"]), 10)
    spikes = np.add.reduceat(members["Qrun"].astype(int), starts)
    heading = np.angle(np.add.reduceat(np.exp(1j * members["angRun"][:, 1]), starts))
    yield Data("head direction", spikes[:-1], heading[:-1], sequence=True, counts=True)


def ecg(path: pathlib.Path) -> Iterator[Data]:
    """Windows of 0.8 s, every 50 ms. The phase runs evenly from one R peak to the next."""
    with np.load(path) as members:
        trace, peaks = members["millivolts"][:, 0], members["r_peaks"]
    centres = np.arange(max(peaks[0], 144), min(peaks[-1], len(trace) - 144), 18)
    phase = np.interp(centres, peaks, 2 * np.pi * np.arange(len(peaks)))
    yield Data("ecg", trace[centres[:, None] + np.arange(-144, 144)], phase, sequence=True)


def ours(data: Data, seed: int) -> tuple[float, str, float]:
    """The error, the verdict and the seconds."""
    rows = np.random.default_rng(seed).permutation(len(data.y))
    rows = np.arange(len(rows) // (1 + data.counts)) if data.sequence else rows
    started = time.perf_counter()
    params, report = tsa.fit_cycle(
        jax.random.key(seed),
        data.y[rows],
        groups=None if data.groups is None else data.groups[rows],
        counts=data.counts,
        sequence=data.sequence,
        progress=False,
    )
    seconds, found = time.perf_counter() - started, report.angles
    if data.counts:
        rows = np.arange(len(rows), len(data.y))
        found = tsa.sequences.smooth(params.motion, tsa.cycle.posterior(params, data.y[rows])).angle
    return planted.mean_error(found, data.angles[rows]), report.failed or "structured", seconds


def rivals(data: Data) -> dict[str, float]:
    """Groups are centred and counts smoothed for them, and the truth picks Isomap's neighbours."""
    y = data.y.reshape(len(data.y), -1).astype(float)
    for label in [] if data.groups is None else np.unique(data.groups):
        y[data.groups == label] -= y[data.groups == label].mean(axis=0)
    y = np.sqrt(scipy.ndimage.gaussian_filter1d(y, 2, axis=0)) if data.counts else y
    y, angles = (array[:: len(y) // 2500 + 1] for array in (y, data.angles))
    scores = sklearn.decomposition.PCA(min(20, y.shape[1]), random_state=0).fit_transform(y)

    def error(plane: np.ndarray) -> float:
        return planted.mean_error(np.arctan2(*(plane / plane.std(axis=0)).T), angles)

    isomaps = (sklearn.manifold.Isomap(n_neighbors=n).fit_transform(y) for n in (4, 8, 16))
    return {
        "pca": error(scores[:, :2]),
        "isomap": min(map(error, isomaps)),
        "supervised": min(supervised(scores, angles, order) for order in (1, 2, 3, 5, 8)),
    }


def supervised(scores: np.ndarray, angles: np.ndarray, order: int) -> float:
    """A curve with Gaussian noise, fitted to the true angles of the other folds of ten."""
    nodes, found = np.linspace(-np.pi, np.pi, 720, endpoint=False), np.empty(len(angles))
    own, every = (
        np.exp(1j * np.outer(s, np.arange(order + 1))).view(float) for s in (angles, nodes)
    )
    for train, test in sklearn.model_selection.KFold(10, shuffle=True, random_state=0).split(own):
        curve = np.linalg.lstsq(own[train], scores[train])[0]
        noise = sklearn.covariance.LedoitWolf().fit(scores[train] - own[train] @ curve)
        pull = (path := every @ curve) @ noise.precision_
        found[test] = nodes[(scores[test] @ pull.T - (pull * path).sum(axis=1) / 2).argmax(axis=1)]
    return planted.mean_error(found, angles)


def main() -> None:
    shipped = {source.__name__: source for source in (made, photograph)}
    real = {source.__name__: source for source in (liver, organs, coil, head_direction, ecg)}
    parser = argparse.ArgumentParser(description=__doc__)
    for name in real:
        parser.add_argument(f"--{name.replace('_', '-')}", type=pathlib.Path, metavar="PATH")
    parser.add_argument("--only", nargs="*", choices=list(shipped), default=list(shipped))
    parser.add_argument("--keys", type=int, default=1, help="how many keys to fit each set with")
    parser.add_argument("--output", type=pathlib.Path, default="results/hidden_cycles")
    arguments = parser.parse_args()
    sets = [data for name in arguments.only for data in shipped[name]()]
    sets += [data for name in real if (path := vars(arguments)[name]) for data in real[name](path)]
    arguments.output.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {}
    for data in sets:
        runs, others = [ours(data, n) for n in range(arguments.keys)], rivals(data)
        errors, verdicts, seconds = zip(*runs, strict=True)
        results[data.name] = {"errors": errors, "verdicts": verdicts, "seconds": seconds} | others
        print(
            f"{data.name}: {min(errors):.1f} to {max(errors):.1f} degrees, structured "
            f"{verdicts.count('structured')} of {len(verdicts)}, at most {max(seconds):.0f} s;",
            ", ".join(f"{name} {error:.1f}" for name, error in others.items()),
            flush=True,
        )
        (arguments.output / "results.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
