"""Learn the rotation group from pairs of image patches: the paper's Figures 2 and 3.

The default method, "optax", trains the uncoupled model from a random basis, estimates each plane's
frequency from pairs with a known rotation, and trains the coupled model through the generalized
Bessel function. Its data stays on the device, or on a mesh of all devices. For comparison, "pairs"
is the search of `fit_coupled`, and "paper" is the paper's recipe for the uncoupled model.

Writes results.json, the first method's filters.png and posteriors.png, and optax's training.png.
"""

import argparse
import dataclasses
import functools
import json
import pathlib
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax_training
from jax import Array
from optax_training import PROBE_ANGLE, Pairs

import tsa_jax as tsa
from tsa_jax import plots

METHODS = "optax", "pairs", "paper"
SAMPLE_SIZE = 4096  # pairs in each of `sample`, `probe` and `test`


class Dataset(NamedTuple):
    batches: Pairs  # (batches, rows, ...), for training
    sample: Pairs  # further training pairs
    probe: Pairs  # related by PROBE_ANGLE
    test: Pairs


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--digits", action="store_true", help="use scikit-learn's digits, not noise"
    )
    source.add_argument(
        "--mnist", type=pathlib.Path, metavar="DIRECTORY", help="use MNIST, not noise"
    )
    parser.add_argument("--method", nargs="+", choices=METHODS, default=METHODS[:1])
    parser.add_argument("--pairs", type=int, default=250_000)
    parser.add_argument("--size", type=int, default=16, help="side of a patch in pixels")
    parser.add_argument("--planes", type=int, default=50)
    parser.add_argument("--effort", type=float, default=1, help="multiplies the optax step counts")
    parser.add_argument("--warm", action="store_true", help="also time a run after compilation")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=pathlib.Path, default="results/rotated_patches")
    arguments = parser.parse_args()
    for name in "pairs", "size", "planes", "effort":
        if not 0 < getattr(arguments, name) < float("inf"):
            parser.error(f"--{name} must be positive, got {getattr(arguments, name)}")
    if 2 * arguments.planes > arguments.size**2:
        parser.error(f"--planes must be at most {arguments.size**2 // 2}, got {arguments.planes}")
    return arguments


def load_digits(arguments: argparse.Namespace) -> list[np.ndarray] | None:
    """Return the training and test digits at the requested size, or None for noise."""
    if arguments.mnist:
        splits = [tsa.datasets.read_mnist(arguments.mnist, split=s)[0] for s in ("train", "test")]
    elif arguments.digits:
        import sklearn.datasets

        images = np.pad(sklearn.datasets.load_digits().images / 16, ((0, 0), (1, 1), (1, 1)))
        splits = np.split(images, [1500])
    else:
        return None
    return [tsa.datasets.resize(images, size=arguments.size) for images in splits]


@functools.partial(jax.jit, static_argnames=("count", "size", "angle"))
def generate_pairs(
    key: Array, digits: Array | None, *, count: int, size: int, angle: float | None = None
) -> Pairs:
    """Pair noise patches, or digits at random orientations, with rotations of themselves."""
    image_key, angle_key = jax.random.split(key)
    orientation, rotation = jax.random.uniform(angle_key, (2, count), minval=-np.pi, maxval=np.pi)
    if digits is None:
        x = jax.random.normal(image_key, (count, size, size))
    else:
        x = tsa.datasets.rotate(jax.random.choice(image_key, digits, (count,)), orientation)
    rotation = rotation if angle is None else jnp.full(count, angle)
    y = tsa.datasets.rotate(x, rotation)
    return Pairs(x.reshape(count, -1), y.reshape(count, -1), rotation)


@functools.partial(jax.jit, static_argnames=("count", "size"))
def generate_batches(key: Array, digits: Array | None, *, count: int, size: int) -> Pairs:
    """Generate at least `count` pairs in whole batches, each divided among the devices."""
    batch_size = optax_training.get_batch_size()

    def generate_batch(key: Array) -> Pairs:
        pairs = generate_pairs(key, digits, count=batch_size, size=size)
        return pairs if jax.device_count() == 1 else jax.sharding.reshard(pairs, jax.P("pairs"))

    return jax.lax.map(generate_batch, jax.random.split(key, -(-count // batch_size)))


def generate_dataset(
    key: Array, *, count: int, size: int, digits: list[np.ndarray] | None = None
) -> Dataset:
    batch_key, sample_key, probe_key, test_key = jax.random.split(key, 4)
    train_digits, test_digits = digits or (None, None)
    with optax_training.use_all_devices():
        batches = generate_batches(batch_key, train_digits, count=count, size=size)
    generate = functools.partial(generate_pairs, count=SAMPLE_SIZE, size=size)
    dataset = Dataset(
        batches,
        generate(sample_key, train_digits),
        generate(probe_key, train_digits, angle=PROBE_ANGLE),
        generate(test_key, test_digits),
    )
    return jax.block_until_ready(dataset)


def evaluate_model(params: tsa.coupled.Params, test: Pairs) -> dict[str, float]:
    x, y = test.x, test.y
    coherence, _ = tsa.plane_coherence(params, x, y, test.angle)
    estimate = tsa.coupled.map_estimate(params, x, y)
    error = np.abs(np.angle(np.exp(1j * (estimate - test.angle))))
    residual = y - tsa.coupled.transform(params, estimate, x)
    return {
        "log_likelihood": float(tsa.coupled.log_marginal(params, x, y).mean()),
        "explained_variance": float(1 - np.mean(residual**2) / y.var(axis=0).mean()),
        "median_angle_error_degrees": float(np.degrees(np.median(error))),
        "clean_planes": int((coherence >= 0.9).sum()),
        "mean_coherence": float(coherence.mean()),
        "highest_clean_frequency": int(np.abs(params.frequencies)[coherence >= 0.9].max(initial=0)),
    }


def plot_posteriors(params: tsa.coupled.Params, size: int, path: pathlib.Path) -> None:
    """Shapes that look the same after a turn of 1/n have posteriors with n peaks."""
    down, right = np.indices((size, size)) / ((size - 1) / 2) - 1
    radius, bearing = np.hypot(down, right), np.arctan2(-down, right)
    figure, rows = plt.subplots(3, 3, figsize=(9, 6), width_ratios=(1, 1, 4), layout="constrained")
    truth = 1.0
    for folds, (left, middle, density) in zip((1, 2, 6), rows, strict=True):
        petals = np.exp(6 / folds * (np.cos(folds * bearing) - 1))
        x = petals * np.exp(-(((radius - 0.6) / 0.25) ** 2))
        y = np.asarray(tsa.datasets.rotate(x, truth))
        for ax, image, title in (left, x, "x"), (middle, y, "y"):
            ax.imshow(image, cmap="gray")
            ax.set(title=title, xticks=[], yticks=[])
        plots.posterior(
            tsa.coupled.posterior(params, x.ravel(), y.ravel()), truth=truth, ax=density
        )
        density.set_title(f"{folds}-fold symmetry (dotted: the true angle)")
    figure.savefig(path, dpi=110)


def learn_model(
    method: str, key: Array, dataset: Dataset, *, planes: int, effort: float = 1
) -> tuple[tsa.coupled.Params, dict[str, np.ndarray]]:
    """Return the coupled model, and the training curves of the method "optax"."""
    batches, sample, probe, _ = dataset
    if method == "optax":
        return optax_training.learn_rotations(
            key, batches, sample, probe, planes=planes, effort=effort
        )
    x, y = (np.asarray(array).reshape(-1, array.shape[-1]) for array in batches[:2])
    if method == "paper":
        params = optax_training.couple_planes(tsa.fit_as_published(key, x, y, planes=planes), probe)
        return optax_training.select_best_planes(params, sample, planes), {}
    params, _ = tsa.fit_coupled(key, x, y, planes=planes)
    # Pairs cannot tell clockwise from anticlockwise. Only this sign comes from the probe.
    sign = np.sign(np.median(tsa.coupled.map_estimate(params, probe.x, probe.y)))
    mirror = np.tile([1, sign], planes).astype(params.basis.dtype)
    return dataclasses.replace(params, basis=params.basis * mirror), {}


def main() -> None:
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    data_key, key = jax.random.split(jax.random.key(arguments.seed))
    dataset = generate_dataset(
        data_key, count=arguments.pairs, size=arguments.size, digits=load_digits(arguments)
    )

    models, curves, figures = {}, {}, {}
    for method in arguments.method:
        figures[method] = {}
        for name in ["training_seconds", "warm_training_seconds"][: 1 + arguments.warm]:
            started = time.perf_counter()
            models[method], curves[method] = jax.block_until_ready(
                learn_model(method, key, dataset, planes=arguments.planes, effort=arguments.effort)
            )
            figures[method][name] = time.perf_counter() - started
        figures[method] |= evaluate_model(models[method], dataset.test)

    first_method = arguments.method[0]
    plots.filters(models[first_method], shape=(arguments.size,) * 2).figure.savefig(
        arguments.output / "filters.png", dpi=110, bbox_inches="tight"
    )
    plot_posteriors(models[first_method], arguments.size, arguments.output / "posteriors.png")
    if "optax" in curves:
        optax_training.plot_training_curves(curves["optax"], arguments.output / "training.png")
    results = {
        "device": jax.devices()[0].device_kind,
        "device_count": jax.device_count(),
        "training_curves": {name: c.tolist() for name, c in curves.get("optax", {}).items()},
        "frequencies": {method: params.frequencies for method, params in models.items()},
        "held_out": figures,
    }
    (arguments.output / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    print(f"{'held-out figures':28}", *(f"{method:>10}" for method in figures))
    for name in figures[arguments.method[0]]:
        print(f"{name:28}", *(f"{column[name]:10.4g}" for column in figures.values()))
    print(f"Ran on {results['device']}; files are in {arguments.output}")


if __name__ == "__main__":
    main()
