"""The supplement's section 3: MAP inference by smoothing, against the exact `map_estimate`.

The model is recast as U exp(s Lambda) U^H with diagonal Lambda. Blurring over s with a Gaussian of
width b multiplies each direction by exp(Lambda^2 b^2 / 2), and the squared error is descended in s
and b together (Sohl-Dickstein et al., 2010). Writes results.json.
"""

import argparse
import functools
import json
import pathlib
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tsa_jax as tsa

WIDTHS = 0.0, 0.3, 1.0, 2.0, 3.0, 5.0
STEPS = 400

matmul = functools.partial(jnp.matmul, precision="highest")


def diagonal_form(params: tsa.coupled.Params) -> tuple[np.ndarray, np.ndarray]:
    """U and the diagonal of Lambda. Eigenvalues repeat, so each plane gets its own vectors."""
    per_plane = np.array([[1, 1], [-1j, 1j]]) / np.sqrt(2)
    vectors = np.asarray(params.basis) @ np.kron(np.eye(len(params.frequencies)), per_plane)
    return vectors, np.kron(params.frequencies, [1j, -1j])


@jax.jit
def by_smoothing(
    vectors: jax.Array, rates: jax.Array, x: jax.Array, y: jax.Array, width: float
) -> jax.Array:
    # The directions come in conjugate pairs, so half of them tell all.
    before, after = (matmul(data, vectors[:, ::2].conj()) for data in (x, y))
    speeds, overlap, energy = rates[::2].imag, before * after.conj(), jnp.abs(before) ** 2
    optimizer = optax.adam(optax.cosine_decay_schedule(0.15, STEPS), b2=0.9)

    def error(point: jax.Array) -> jax.Array:
        turn, fade = speeds * point[0, :, None], jnp.exp(-((speeds * point[1, :, None]) ** 2) / 2)
        return jnp.sum(
            fade**2 * energy
            - 2 * fade * (overlap.real * jnp.cos(turn) - overlap.imag * jnp.sin(turn))
        )

    def step(_: int, state: tuple) -> tuple:
        updates, optimizer_state = optimizer.update(jax.grad(error)(state[0]), state[1])
        return optax.apply_updates(state[0], updates), optimizer_state

    start = jnp.stack([jnp.zeros(len(x)), jnp.full(len(x), width)])
    return jax.lax.fori_loop(0, STEPS, step, (start, optimizer.init(start)))[0][0]


def timed(call: Callable[[], jax.Array]) -> tuple[np.ndarray, float]:
    call().block_until_ready()
    started = time.perf_counter()
    return np.asarray(call()), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=2000, help="pairs whose angle is inferred")
    parser.add_argument("--size", type=int, default=16, help="side of a patch in pixels")
    parser.add_argument("--planes", type=int, default=50)
    parser.add_argument("--output", type=pathlib.Path, default="results/map_inference")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    keys = jax.random.split(jax.random.key(0), 3)
    train = tsa.datasets.rotated_noise(keys[0], count=50_000, size=arguments.size)
    params, _ = tsa.fit_coupled(keys[1], train.x, train.y, planes=arguments.planes)
    test = tsa.datasets.rotated_noise(keys[2], count=arguments.pairs, size=arguments.size)
    x, y = (jnp.asarray(images).reshape(arguments.pairs, -1) for images in test[:2])

    vectors, rates = diagonal_form(params)
    dense = tsa.coupled.transform(params, 0.7, np.eye(len(vectors))).T
    mismatch = float(np.abs(vectors * np.exp(0.7 * rates) @ vectors.conj().T - dense).max())
    print(f"largest difference between U exp(s Lambda) U^H and W R(s) W^T: {mismatch:.1e}")

    methods = {"map_estimate": functools.partial(tsa.coupled.map_estimate, params, x, y)}
    for width in WIDTHS:
        methods[f"smoothing from b = {width}"] = functools.partial(
            by_smoothing, vectors, rates, x, y, width
        )
    eta, grid = (
        tsa.coupled.posterior(params, x, y),
        np.linspace(-np.pi, np.pi, 2048, endpoint=False),
    )
    best = grid[np.argmax(tsa.gvm.log_prob(eta[:, None], grid), axis=1)]
    rows = {}
    print(f"{'':24} {'finds the maximum':>18} {'microseconds per pair':>22}")
    for name, method in methods.items():
        angles, seconds = timed(method)
        found = float(np.mean(np.cos(angles - best) > np.cos(0.02)))
        rows[name] = {"success_rate": found, "microseconds_per_pair": 1e6 * seconds / len(x)}
        print(f"{name:24} {found:18.1%} {1e6 * seconds / len(x):22.1f}")
    results = {
        "device": jax.devices()[0].device_kind,
        "diagonal_form_error": mismatch,
        "methods": rows,
    }
    (arguments.output / "results.json").write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
