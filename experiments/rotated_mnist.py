"""Classify rotated MNIST digits with a basis learned from noise: the paper's Figure 4, and more.

Each digit is rotated by a random angle and resized to 16 by 16. Writes accuracy.png and
results.json.
"""

import argparse
import json
import pathlib
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import scipy.linalg
import scipy.ndimage

import tsa_jax as tsa

SIZES = 100, 1000, 10_000, 60_000
PAPER = {  # read from Figure 4
    "pixels": (39.9, 67.8, 85.0, 91.6),
    "tangent distance": (44.9, 73.1, 87.8, 92.9),
    "root of stabilizer": (58.3, 78.1, 88.6, 93.1),
    "orbit distance": (68.0, 87.5, 94.3, 96.2),
    "pixels, not rotated": (72.9, 89.7, 95.7, 97.9),
}
KERNEL_SIZE, NEIGHBOURS = 12_000, 200


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=pathlib.Path, metavar="FOLDER", help="default: download it")
    parser.add_argument("--output", type=pathlib.Path, default="results/rotated_mnist")
    return parser.parse_args()


def load(
    folder: pathlib.Path, split: str, key: jax.Array
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rotated digits, upright digits and labels."""
    images, labels = tsa.datasets.read_mnist(folder, split=split)
    both = tsa.datasets.rotated_pairs(key, images).y, images
    rotated, upright = (tsa.datasets.resize(a, size=16).reshape(len(a), -1) for a in both)
    return rotated, upright, labels


@jax.jit
def _closest(queries: jax.Array, tangents: jax.Array, database: jax.Array) -> jax.Array:
    def one(arguments: tuple[jax.Array, jax.Array]) -> jax.Array:
        query, axes = arguments
        products = jnp.matmul(jnp.vstack([query, axes]), database.T, precision="highest")
        along = products[1:] - jnp.matmul(axes, query, precision="highest")[:, None]
        return jnp.argmin((database**2).sum(axis=1) - 2 * products[0] - (along**2).sum(axis=0))

    return jax.lax.map(one, (queries, tangents), batch_size=100 // (1 + tangents.shape[1]) * 2)


def euclidean(queries: np.ndarray, database: np.ndarray) -> np.ndarray:
    return np.asarray(
        _closest(queries, np.zeros((len(queries), 0, queries.shape[1]), "f4"), database)
    )


def tangent(queries: np.ndarray, database: np.ndarray) -> np.ndarray:
    """One-sided tangent distance, with Simard's seven tangents: the affine six, and thickness."""
    images = queries.reshape(-1, 16, 16)
    slopes = [
        scipy.ndimage.gaussian_filter(images, 0.7, order, axes=(1, 2)) for order in ((1, 0), (0, 1))
    ]
    fields = [
        slope * factor for slope in slopes for factor in (1, *(np.indices((16, 16), "f4") - 7.5))
    ]
    tangents = np.stack([*fields, slopes[0] ** 2 + slopes[1] ** 2], axis=-1).reshape(
        len(images), -1, 7
    )
    return np.asarray(_closest(queries, np.linalg.qr(tangents)[0].mT, database))


def unit_length(params: tsa.coupled.Params, digits: np.ndarray) -> np.ndarray:
    return digits / np.linalg.norm(digits @ np.asarray(params.basis), axis=1, keepdims=True)


@jax.jit
def kernel(params: tsa.coupled.Params, x: jax.Array, y: jax.Array, bandwidth: float) -> jax.Array:
    """The invariant kernel, scaled to 1 between a digit and itself."""

    def own(rows: jax.Array) -> jax.Array:
        return jax.vmap(lambda row: tsa.orbits.log_kernel(params, row, row, bandwidth=bandwidth))(
            rows[:, None]
        ).ravel()

    return jnp.exp(
        tsa.orbits.log_kernel(params, x, y, bandwidth=bandwidth) - (own(x)[:, None] + own(y)) / 2
    )


def ridge_predict(
    gram: np.ndarray, cross: np.ndarray, labels: np.ndarray, ridge: float
) -> np.ndarray:
    regularised = np.array(gram, float)
    regularised[np.diag_indices(len(gram))] += ridge
    factor = scipy.linalg.cho_factor(regularised.T, overwrite_a=True, check_finite=False)
    weights = scipy.linalg.cho_solve(factor, np.eye(10)[labels] - 0.1, check_finite=False)
    return (np.asarray(cross) @ weights.astype("f4")).argmax(axis=-1)


def choose_settings(
    params: tsa.coupled.Params, x: np.ndarray, labels: np.ndarray
) -> tuple[float, float]:
    """The bandwidth and ridge that do best on a validation split of the training digits."""
    count = min(3000, len(x) // 2)
    fit, check, scores = np.s_[:count], np.s_[-count:], {}
    for bandwidth in 0.3, 0.4, 0.55:
        gram, cross = (kernel(params, x[rows], x[fit], bandwidth) for rows in (fit, check))
        for ridge in 1e-3, 1e-2, 1e-1:
            scores[bandwidth, ridge] = np.mean(
                ridge_predict(gram, cross, labels[fit], ridge) == labels[check]
            )
    return max(scores, key=scores.__getitem__)


def kernel_classifiers(
    params: tsa.coupled.Params, train: np.ndarray, labels: np.ndarray, test: np.ndarray
) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Kernel ridge regression on the first digits, and on each query's neighbours among all."""
    train, test = unit_length(params, train), unit_length(params, test)
    bandwidth, ridge = choose_settings(params, train, labels)
    some = train[:KERNEL_SIZE]
    gram, cross = (kernel(params, rows, some, bandwidth) for rows in (some, test))
    overall = ridge_predict(gram, cross, labels[:KERNEL_SIZE], ridge)

    local = overall.copy()
    _, closest = tsa.orbits.nearest(params, test, train, k=5)
    disputed = np.flatnonzero((labels[closest] != overall[:, None]).any(axis=1))
    _, around = tsa.orbits.nearest(params, test[disputed], train, k=min(NEIGHBOURS, len(train)))
    for query, rows in zip(disputed, around, strict=True):
        both = np.asarray(
            kernel(params, np.vstack([train[rows], test[query]]), train[rows], bandwidth)
        )
        local[query] = ridge_predict(both[:-1], both[-1], labels[rows], ridge)
    predictions = {
        f"kernel, {len(some)} digits": overall,
        f"local kernel, {len(train)} digits": local,
    }
    return {"bandwidth": bandwidth, "ridge": ridge}, predictions


def plot(
    accuracy: dict[str, dict[int, float]], kernels: dict[str, float], path: pathlib.Path
) -> None:
    figure, ax = plt.subplots(figsize=(8, 5.5), layout="constrained")
    for method, by_size in accuracy.items():
        (line,) = ax.semilogx(list(by_size), list(by_size.values()), "o-", label=method)
        if method in PAPER:
            ax.semilogx(SIZES, PAPER[method], "x:", color=line.get_color())
    for (name, value), style in zip(kernels.items(), ("--", "-"), strict=True):
        ax.axhline(value, color="black", linewidth=0.7, linestyle=style, label=name)
    ax.set(
        xlabel="training digits", ylabel="accuracy (%)", title="Rotated MNIST (dotted: the paper)"
    )
    ax.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    arguments, started = parse_arguments(), time.perf_counter()
    arguments.output.mkdir(parents=True, exist_ok=True)
    folder, keys = (
        arguments.mnist or tsa.datasets.fetch_mnist(),
        jax.random.split(jax.random.key(0), 4),
    )
    (train, upright_train, labels), (test, upright_test, answers) = (
        load(folder, split, key) for split, key in zip(("train", "test"), keys, strict=False)
    )
    params, _ = tsa.fit_coupled(
        keys[2], *tsa.datasets.rotated_noise(keys[3], count=100_000)[:2], planes=50
    )

    def through(
        encode: Callable[[np.ndarray], jax.Array],
    ) -> tuple[Callable, np.ndarray, np.ndarray]:
        blocks = (np.split(digits, range(2000, len(digits), 2000)) for digits in (test, train))
        return euclidean, *(np.concatenate([encode(block) for block in part]) for part in blocks)

    methods = {
        "pixels": (euclidean, test, train),
        "tangent distance": (tangent, test, train),
        "root of stabilizer": through(lambda x: jnp.sqrt(tsa.invariants.stabilizer(params, x))),
        "orbit distance": (
            lambda q, d: tsa.orbits.nearest(params, q, d, k=1)[1][:, 0],
            test,
            train,
        ),
        "pixels, not rotated": (euclidean, upright_test, upright_train),
        "features": through(lambda x: tsa.invariants.features(params, x)),
        "features with phases": through(lambda x: tsa.invariants.features(params, x, phases=True)),
    }
    sizes, accuracy = [size for size in SIZES if size <= len(train)], {}
    print(f"{'1-NN accuracy (paper)':28}", *(f"{size:>13}" for size in sizes))
    for method, (find, queries, database) in methods.items():
        accuracy[method] = {
            n: 100 * np.mean(labels[find(queries, database[:n])] == answers) for n in sizes
        }
        notes = [f"({value})" for value in PAPER[method]] if method in PAPER else [""] * len(SIZES)
        cells = (
            f"{value:6.2f} {note:6}"
            for value, note in zip(accuracy[method].values(), notes, strict=False)
        )
        print(f"{method:28}", *cells, flush=True)

    settings, predictions = kernel_classifiers(params, train, labels, test)
    kernels = {name: 100 * np.mean(guess == answers) for name, guess in predictions.items()}
    for name, value in kernels.items():
        print(f"{name:28} {value:6.2f}")
    plot(accuracy, kernels, arguments.output / "accuracy.png")
    results = {
        "device": jax.devices()[0].device_kind,
        "seconds": time.perf_counter() - started,
        "nearest_neighbour": accuracy,
        "paper": {method: dict(zip(SIZES, row, strict=True)) for method, row in PAPER.items()},
        "kernel": kernels,
        "kernel_settings": settings,
    }
    (arguments.output / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(f"{results['seconds']:.0f} s on {results['device']}; files are in {arguments.output}")


if __name__ == "__main__":
    main()
