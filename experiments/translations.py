"""Learn the group of 2-D cyclic shifts from pairs of noise patches, and use it.

The search of `fit_multiparameter` finds the planes and frequencies from a sample of the pairs.
Adam then trains the basis on all of them, through the likelihood on the torus.

Writes filters.png (they are the Fourier basis), lattice.png, posteriors.png (a peak for a textured
patch, a ridge for a striped one), training.png and results.json. Shifts are also estimated by
scikit-image's upsampled phase correlation, which is told the group.
"""

import argparse
import dataclasses
import json
import pathlib
import time
from collections.abc import Callable

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax_training
from skimage.registration import phase_cross_correlation

import tsa_jax as tsa

HELD_OUT = 2000
# Times sigma / sqrt(D), so that a step moves the predictions by a small fraction of the noise.
LEARNING_RATE = 0.05


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(15, 15), metavar=("H", "W"))
    parser.add_argument("--pairs", type=int, default=40_000)
    parser.add_argument("--sigma", type=float, default=0.1)
    parser.add_argument("--whole-pixels", action="store_true")
    parser.add_argument("--passes", type=int, default=1, help="of Adam over the pairs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=pathlib.Path, default="results/translations")
    return parser.parse_args()


def fourier_modes(basis: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The wave vector that holds most of each plane, and the share that it holds."""
    filters = (basis[:, 0::2] + 1j * basis[:, 1::2]).T.reshape(-1, *shape)
    power = np.abs(np.fft.fft2(filters, norm="ortho")).reshape(len(filters), -1) ** 2 / 2
    modes = np.stack(np.unravel_index(power.argmax(axis=1), shape), axis=1)
    return (modes + np.array(shape) // 2) % shape - np.array(shape) // 2, power.max(axis=1)


def in_pixel_axes(
    params: tsa.multiparameter.Params, modes: np.ndarray
) -> tsa.multiparameter.Params:
    """The same model with its angles read as (down, right), which pairs alone cannot name."""
    prior = np.zeros((len(tsa.multiparameter.harmonics_of(modes)), 2), params.basis.dtype)
    return dataclasses.replace(params, prior=prior, frequencies=modes, harmonics=())


def score(estimate: Callable[[], np.ndarray], test: tsa.datasets.TransformedPairs) -> dict:
    """The error in pixels of estimated angles, and the time of a warm call."""
    estimate()
    started = time.perf_counter()
    angles = np.asarray(estimate())
    seconds = time.perf_counter() - started
    error = np.angle(np.exp(1j * (angles - test.angle))) * test.x.shape[1:] / (2 * np.pi)
    return {
        "rms_error_pixels": float(np.sqrt(np.mean(error**2))),
        "microseconds_a_pair": 1e6 * seconds / len(angles),
    }


def correlate(test: tsa.datasets.TransformedPairs, normalization: str | None) -> np.ndarray:
    shifts = [
        phase_cross_correlation(y, x, upsample_factor=200, normalization=normalization)[0]
        for x, y in zip(test.x, test.y, strict=True)
    ]
    return 2 * np.pi * np.array(shifts) / test.x.shape[1:]


def plot_posteriors(params: tsa.multiparameter.Params, texture: np.ndarray) -> plt.Figure:
    """Stripes show only the motion across them: the aperture problem."""
    shape, truth = np.array(texture.shape), np.array([1.0, -0.6])
    down, right = np.indices(shape) * (2 * np.pi / shape)[:, None, None]
    stripes = np.cos(down + right) + 0.5 * np.sin(2 * (down + right))
    figure, rows = plt.subplots(2, 3, figsize=(10, 6.5), layout="constrained")
    for name, x, (left, middle, density) in zip(
        ("textured", "striped"), (texture, stripes), rows, strict=True
    ):
        x = x * (4 * params.sigma / np.linalg.norm(x))  # faint, or the peak would be a dot
        y = tsa.datasets.shift(x[None], [truth * shape / (2 * np.pi)])[0]
        for ax, image, title in (left, x, f"x, {name}"), (middle, y, "y"):
            ax.imshow(image, cmap="gray")
            ax.set(title=title, xticks=[], yticks=[])
        eta = tsa.multiparameter.posterior(params, x.ravel(), y.ravel())
        tsa.plots.posterior(eta, harmonics=params.harmonics, truth=truth, ax=density)
    return figure


def train_with_optax(
    params: tsa.multiparameter.Params, train: tsa.datasets.TransformedPairs, passes: int
) -> tuple[tsa.multiparameter.Params, np.ndarray]:
    """Return the model and its training curve. The last batch wraps round to the first pairs."""
    batch_size, dimension = optax_training.get_batch_size(), len(params.basis)
    shape = -(-len(train.x) // batch_size), batch_size, dimension
    with optax_training.use_all_devices():
        sharding = jax.P(None, "pairs") if jax.device_count() > 1 else None
        x, y = (jax.device_put(np.resize(images, shape), sharding) for images in train[:2])
    learning_rate = LEARNING_RATE * float(params.sigma) / dimension**0.5
    return optax_training.train_basis(
        params, x, y, learning_rate=learning_rate, steps=range(passes * len(x))
    )


def main() -> None:
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    shape = tuple(arguments.shape)
    *data_keys, key = jax.random.split(jax.random.key(arguments.seed), 3)
    options = {"shape": shape, "sigma": arguments.sigma, "whole_pixels": arguments.whole_pixels}
    train, test = (
        tsa.datasets.shifted_noise(data_key, count=count, **options)
        for data_key, count in zip(data_keys, (arguments.pairs, HELD_OUT), strict=True)
    )
    # Every wave below the Nyquist frequencies, except the mean, shares a plane with its negative.
    planes = int(np.prod([side - 1 + side % 2 for side in shape])) // 2
    started = time.perf_counter()
    params, report = tsa.fit_multiparameter(key, train.x, train.y, planes=planes, parameters=2)
    results = {"search_seconds": time.perf_counter() - started}
    print(report)
    started = time.perf_counter()
    searched, (params, curve) = params, train_with_optax(params, train, arguments.passes)
    results["optax_seconds"] = time.perf_counter() - started
    for name, model in ("search", searched), ("optax", params):
        loss = tsa.training.compute_loss(model, test.x, test.y)
        results[f"held_out_log_likelihood_after_{name}"] = -float(loss)

    modes, shares = fourier_modes(np.asarray(params.basis), shape)
    results |= {
        "explained_variance": report.explained_variance,
        "explained_in_planes": report.explained_in_planes,
        "least_share_in_one_fourier_mode": float(shares.min()),
        "distinct_fourier_modes": len(tsa.multiparameter.harmonics_of(modes)),
    }
    if not arguments.whole_pixels:
        # One signed permutation takes the learned angles to (down, right). Nothing else is given.
        axes = np.rint(np.linalg.lstsq(params.frequencies, modes)[0])
        flat = [data.reshape(HELD_OUT, -1) for data in test[:2]]
        estimators = {
            "map_estimate": lambda: tsa.multiparameter.map_estimate(params, *flat) @ axes,
            "phase_correlation": lambda: correlate(test, "phase"),
            "cross_correlation": lambda: correlate(test, None),
        }
        results |= {name: score(estimate, test) for name, estimate in estimators.items()}

    figures = {
        "filters": tsa.plots.filters(params, shape=shape).figure,
        "lattice": tsa.plots.frequencies(params).figure,
        "posteriors": plot_posteriors(in_pixel_axes(params, modes), test.x[0]),
    }
    for name, figure in figures.items():
        figure.savefig(arguments.output / f"{name}.png", dpi=110, bbox_inches="tight")
    optax_training.plot_training_curves(
        {"multiparameter": curve}, arguments.output / "training.png"
    )
    text = json.dumps(results | {"device": jax.devices()[0].device_kind}, indent=2)
    (arguments.output / "results.json").write_text(text + "\n")
    print(f"{text}\nFiles are in {arguments.output}")


if __name__ == "__main__":
    main()
