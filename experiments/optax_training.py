"""Training with `tsa.training` on batches that stay on the device, shared by the experiments."""

import contextlib
import dataclasses
import functools
import math
import pathlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import Array

import tsa_jax as tsa

BATCH_SIZE = 512  # rounded up to a multiple of the device count
UNCOUPLED_STEPS = 160
COUPLED_STEPS = 80
# Adam moves each entry by about its rate, and a unit column's entries have size 1 / sqrt(D).
UNCOUPLED_LEARNING_RATE = 0.8  # times 1 / sqrt(D)
COUPLED_LEARNING_RATE = 0.5  # likewise
# Relative to the RMS of y. A random basis explains nothing, and at the noise level that it implies
# the posteriors are too flat to give a gradient.
TRAINING_SIGMA = 0.6
MIN_COHERENCE = 0.9  # of a plane that is kept after uncoupled training
SPARE_FRACTION = 0.2  # of further planes in coupled training, after which the worst are dropped
PROBE_ANGLE = math.radians(8)  # below pi / max|frequency|, and large enough to move pixels


class Pairs(NamedTuple):
    """Flat examples, (..., D), and their true angles."""

    x: Array
    y: Array
    angle: Array


def get_batch_size() -> int:
    return jax.device_count() * -(-BATCH_SIZE // jax.device_count())


def use_all_devices() -> contextlib.AbstractContextManager:
    """Set a mesh with the one axis "pairs", if there are several devices."""
    count = jax.device_count()
    return jax.set_mesh(jax.make_mesh((count,), ("pairs",)) if count > 1 else None)


def train_basis(
    params: Any, x: Array, y: Array, *, learning_rate: float, steps: range
) -> tuple[Any, np.ndarray]:
    """Train the basis and lines with Adam. Step n takes batch n of `x` and `y`, cyclically.

    Returns the model, and each step's log-likelihood on its batch.
    """
    with use_all_devices():
        result = _scan_steps(jax.device_get(params), x, y, learning_rate, steps)
    params, losses = jax.device_get(result)
    return params, -losses


@functools.partial(jax.jit, static_argnames="steps")
def _scan_steps(
    params: Any, x: Array, y: Array, learning_rate: float, steps: range
) -> tuple[Any, Array]:
    decay_steps = max(len(steps) // 3, 1)
    schedule = optax.linear_schedule(learning_rate, 0, decay_steps, len(steps) - decay_steps)
    labels = jax.tree.map_with_path(
        lambda path, _: "train" if path[0].name in ("basis", "lines") else "freeze", params
    )
    optimizer = optax.partition(
        {"train": optax.adam(schedule, b1=0.8, b2=0.95), "freeze": optax.set_to_zero()}, labels
    )

    def run_step(state: tsa.training.TrainState, index: Array) -> tuple[Any, Array]:
        state, info = tsa.training.train_step(state, x[index], y[index], optimizer=optimizer)
        return state, info.loss

    state = tsa.training.init_state(params, optimizer)
    state, losses = jax.lax.scan(run_step, state, np.array(steps) % len(x))
    return state.params, losses


def plot_training_curves(curves: dict[str, np.ndarray], path: pathlib.Path) -> None:
    figure = plt.figure(figsize=(9, 3), layout="constrained")
    (axes,) = figure.subplots(1, len(curves), sharey=True, squeeze=False)
    for ax, (name, curve) in zip(axes, curves.items(), strict=True):
        ax.plot(curve, linewidth=1)
        ax.set(title=f"{name} model", xlabel="Adam step")
    axes[0].set_ylabel("batch log-likelihood per pair")
    figure.savefig(path, dpi=110)


def learn_rotations(
    key: Array, batches: Pairs, sample: Pairs, probe: Pairs, *, planes: int, effort: float = 1
) -> tuple[tsa.coupled.Params, dict[str, np.ndarray]]:
    """Train the uncoupled model from a random basis, and then the coupled model.

    Only the angle of `probe` is known: PROBE_ANGLE. `sample` is a few thousand training pairs.
    `effort` multiplies the numbers of steps. Returns the model and both training curves.
    """
    basis_key, spare_key = jax.random.split(key)
    dimension = sample.x.shape[-1]
    sigma = TRAINING_SIGMA * jnp.sqrt(jnp.mean(sample.y**2))
    basis = tsa.stiefel.random_basis(basis_key, dimension=dimension, planes=planes)
    first_steps = range(math.ceil(effort * UNCOUPLED_STEPS))
    uncoupled, uncoupled_curve = train_basis(
        tsa.uncoupled.Params(basis, sigma, jnp.zeros((planes, 2))),
        *batches[:2],
        learning_rate=UNCOUPLED_LEARNING_RATE / math.sqrt(dimension),
        steps=first_steps,
    )
    plane_count = min(math.ceil((1 + SPARE_FRACTION) * planes), dimension // 2)
    coupled, coupled_curve = train_basis(
        replace_stuck_planes(spare_key, couple_planes(uncoupled, probe), sample, plane_count),
        *batches[:2],
        learning_rate=COUPLED_LEARNING_RATE / math.sqrt(dimension),
        steps=range(first_steps.stop, first_steps.stop + math.ceil(effort * COUPLED_STEPS)),
    )
    curves = {"uncoupled": uncoupled_curve, "coupled": coupled_curve}
    return select_best_planes(coupled, sample, planes), curves


def build_coupled(basis: Array, sigma: Array, frequencies: np.ndarray) -> tsa.coupled.Params:
    flat_prior = np.zeros((max(np.abs(frequencies).max(), 1), 2), basis.dtype)
    return tsa.coupled.Params(basis, sigma, flat_prior, frequencies)


def couple_planes(params: tsa.uncoupled.Params, probe: Pairs) -> tsa.coupled.Params:
    """Give each plane the frequency that its phase advance under PROBE_ANGLE implies."""
    frequencies = tsa.estimate_frequencies(params, probe.x, probe.y, PROBE_ANGLE)
    return build_coupled(params.basis, params.sigma, np.rint(frequencies).astype(int))


def replace_stuck_planes(
    key: Array, params: tsa.coupled.Params, sample: Pairs, plane_count: int
) -> tsa.coupled.Params:
    """Keep the planes that follow the inferred angles, and add random ones up to `plane_count`.

    Uncoupled training leaves some planes in local optima that mix two frequencies.
    """
    angle = tsa.coupled.map_estimate(params, sample.x, sample.y)
    coherence, frequencies = jax.device_get(tsa.plane_coherence(params, sample.x, sample.y, angle))
    is_kept = coherence >= MIN_COHERENCE
    kept_basis = params.basis * is_kept.repeat(2)  # Zero columns keep the shapes fixed.
    counts = np.asarray(estimate_multiplicities(kept_basis, sample.x, sample.y, angle))
    # The new planes are apportioned to the frequencies in proportion to those counts.
    new_count = plane_count - is_kept.sum()
    quotients = counts[:, None] / np.arange(1, new_count + 1)
    new_frequencies = np.argsort(-quotients, axis=None)[:new_count] // max(new_count, 1)

    random_columns = np.asarray(jax.random.normal(key, (len(kept_basis), 2 * plane_count)))
    columns = np.hstack([kept_basis[:, is_kept.repeat(2)], random_columns[:, : 2 * new_count]])
    basis, triangle = np.linalg.qr(columns)
    basis *= np.sign(np.diag(triangle))  # A reflected plane would have the opposite frequency.
    return build_coupled(basis, params.sigma, np.r_[frequencies[is_kept], new_frequencies])


@jax.jit
def estimate_multiplicities(basis: Array, x: Array, y: Array, angle: Array) -> Array:
    """Return about how many planes of frequency k = 0, 1, ... lie outside the span of `basis`.

    In whitened data, a plane of frequency k adds 2 cos(k angle) to the expected inner product of x
    and y, so the counts are its cosine coefficients. A ridge discounts planes of low variance.
    """
    matmul = functools.partial(jnp.matmul, precision="highest")
    x -= matmul(matmul(x, basis), basis.T)
    second_moments = matmul(x.T, x) / len(x)
    ridge = jnp.diag(second_moments).mean() * jnp.eye(len(basis))
    products = (matmul(x, jnp.linalg.inv(second_moments + ridge)) * y).sum(axis=1)
    k = np.arange(int(math.pi / PROBE_ANGLE) + 1)
    return matmul(jnp.cos(k[:, None] * angle), products) * np.where(k == 0, 0.5, 1) / len(x)


def select_best_planes(params: tsa.coupled.Params, sample: Pairs, count: int) -> tsa.coupled.Params:
    """Keep the `count` most coherent planes, and estimate the noise inside and outside them."""
    angle = tsa.coupled.map_estimate(params, sample.x, sample.y)
    coherence = np.asarray(tsa.plane_coherence(params, sample.x, sample.y, angle)[0])
    best = np.argsort(-coherence)[:count]
    frequencies = np.array(params.frequencies)[best]
    order = np.argsort(np.abs(frequencies), kind="stable")
    basis = params.basis.reshape(len(params.basis), -1, 2)[:, best[order]].reshape(-1, 2 * count)
    return estimate_noise(build_coupled(basis, params.sigma, frequencies[order]), sample, angle)


@jax.jit
def estimate_noise(params: tsa.coupled.Params, sample: Pairs, angle: Array) -> tsa.coupled.Params:
    dimension, column_count = params.basis.shape
    projected = tsa.coupled.transform(params, 0.0, sample.y)
    inside = projected - tsa.coupled.transform(params, angle, sample.x)
    sigma = jnp.sqrt(jnp.mean(inside**2) * dimension / column_count)
    if column_count == dimension:
        return dataclasses.replace(params, sigma=sigma)
    outside_variance = (
        jnp.mean((sample.y - projected) ** 2) * dimension / (dimension - column_count)
    )
    return dataclasses.replace(params, sigma=sigma, sigma_outside=jnp.sqrt(outside_variance))
