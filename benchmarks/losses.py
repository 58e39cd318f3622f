"""What users pay for inside their own losses: the likelihoods with gradients, and first calls."""

import concurrent.futures
import functools
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import baselines
import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
import plain

import tsa_jax as tsa


def example(name: str, size: int, sigma: float, rows: int, dtype: Any) -> tuple[Any, Any, Any]:
    """A model with a plane for every four dimensions, and pairs from it."""
    rng, planes = np.random.default_rng(size), size // 4
    frequencies = 1 + np.arange(planes) % (order := size // 16 + 4)
    basis = np.linalg.qr(rng.normal(size=(size, 2 * planes)))[0]
    x, angles = rng.normal(size=(rows, size)), rng.uniform(-np.pi, np.pi, (rows, 1))
    turned = (x @ basis).view(complex) * np.exp(1j * angles * frequencies)
    y = turned.view(float) @ basis.T + sigma * rng.normal(size=x.shape)
    terms, labels = (order, [tuple(frequencies)]) if name == "coupled" else (planes, [])
    leaves = (np.asarray(a, dtype) for a in (basis, sigma, np.zeros((terms, 2)) + 1e-3))
    return getattr(tsa, name).Params(*leaves, *labels), x.astype(dtype), y.astype(dtype)


def loss_of(name: str) -> Callable[..., Any]:
    return jax.value_and_grad(lambda *a: getattr(tsa, name).log_marginal(*a).sum())


def tuned_rival(params: Any, x: np.ndarray, y: np.ndarray) -> Callable[[], Any]:
    """Each tile takes its own gradient, so that nothing leaves the cache."""

    def on_tile(x: Any, y: Any, *shared: Any) -> Any:
        def log_z(eta: Any) -> Any:
            return (
                plain.log_normalizer(eta, *grid) if grid else plain.vm_log_normalizer(eta).sum(-1)
            )

        grid, own = shared[:-3], jax.tree.unflatten(structure, shared[-3:])
        total = jax.value_and_grad(lambda p: plain.log_marginal(p, x, y, log_z).sum())(own)
        return jax.tree.map(lambda leaf: leaf[None], total)

    def summed(tiled: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: jax.tree.map(lambda leaf: leaf.sum(0), tiled(*arguments))

    leaves, structure = jax.tree.flatten(params)
    tied = isinstance(params, tsa.coupled.Params)
    grids = [baselines.presized_table(np.asarray(plain.posterior(params, x, y)))] if tied else []
    return harness.best_tiling(on_tile, (x, y), (*grids, *leaves), summed)


def compare_likelihoods(
    report: harness.Report,
    name: str,
    size: int,
    rows: int,
    dtype: np.dtype,
    sigmas: Iterable[float],
    functions: Iterable[str] = ("compute_loss", "log_marginal"),
) -> None:
    """Time each function with its gradient, and compare both with the baseline's."""
    # Each program comes with the factor that converts its results to those of the baseline.
    programs = {
        "compute_loss": (jax.jit(jax.value_and_grad(tsa.training.compute_loss)), -rows),
        "log_marginal": (jax.jit(loss_of(name)), 1),
    }
    with jax.enable_x64(dtype == np.float64):
        for sigma in sigmas:
            arguments = example(name, size, sigma, rows, dtype)
            baseline, on_device = tuned_rival(*arguments), jax.device_put(arguments)
            calls = {f: functools.partial(programs[f][0], *on_device) for f in functions}
            expected, *results = jax.device_get([call() for call in (baseline, *calls.values())])
            baseline_seconds, *times = harness.race(baseline, *calls.values(), budget=0.5)
            for function, (value, gradient), seconds in zip(calls, results, times, strict=True):
                factor = programs[function][1]
                report.add(
                    f"{name}: {function} with its gradient",
                    dtype=dtype.name,
                    D=size,
                    rows=rows,
                    sigma=sigma,
                    ns_per_row=1e9 * seconds / rows,
                    speed_up=baseline_seconds / seconds,
                    gap=abs(float(factor * value - expected[0])) / rows,
                    gradient_gap=float(np.abs(factor * gradient.basis - expected[1].basis).max())
                    / float(np.abs(expected[1].basis).max()),
                )


def summarize_speed_ups(report: harness.Report) -> None:
    for table in [name for name in report.content["tables"] if name.endswith("its gradient")]:
        ratios = report.column(table, "speed_up")
        report.conclude(f"{table}: speed-up, geometric mean", harness.geometric_mean(ratios))
        report.conclude(f"{table}: speed-up, minimum", min(ratios))


def likelihoods(report: harness.Report, quick: bool) -> None:
    sizes = [(48, 64)] if quick else [(48, 8000), (100, 4000), (200, 2000), (256, 4000)]
    precisions, sigmas = harness.precisions()[: 2 - quick], [0.7] if quick else [2, 0.7, 0.3, 0.1]
    for name, dtype, (size, rows) in itertools.product(("coupled", "uncoupled"), precisions, sizes):
        compare_likelihoods(report, name, size, rows, dtype, sigmas)
        jax.clear_caches()  # or their code would exhaust the memory maps
    summarize_speed_ups(report)


def training_batches(report: harness.Report, quick: bool) -> None:
    """`compute_loss` on batches of the sizes that optimizers take, and on a very large one."""
    sizes = [] if quick else [(64, 128), (256, 512), (144, 100_000)]
    for name, (size, rows) in itertools.product(("coupled", "uncoupled"), sizes):
        compare_likelihoods(report, name, size, rows, np.dtype("f4"), [1, 0.2], ["compute_loss"])


def adam_step() -> Callable[[], Any]:
    """Of a plain four-layer network: the unit of compilation."""
    layers = [(np.ones((64, 64), "f4"), np.ones(64, "f4")) for _ in range(4)]
    adam = optax.adam(1e-3)

    def loss(layers: Any, x: Any) -> Any:
        for weights, bias in layers:
            x = jnp.tanh(x @ weights + bias)
        return jnp.square(x).mean()

    def step(layers: Any, state: Any, x: Any) -> Any:
        updates, state = adam.update(jax.grad(loss)(layers, x), state)
        return optax.apply_updates(layers, updates), state

    return functools.partial(jax.jit(step), layers, adam.init(layers), np.ones((256, 64), "f4"))


def log_normalizer() -> Callable[[], Any]:
    eta = np.random.default_rng(0).normal(size=(8000, 12, 2)).astype("f4")
    return functools.partial(tsa.gvm.log_normalizer, eta)


def likelihood_with_gradient() -> Callable[[], Any]:
    return functools.partial(jax.jit(loss_of("coupled")), *example("coupled", 100, 0.3, 4000, "f4"))


def map_on_ten_batch_sizes() -> Callable[[], Any]:
    params, x, y = example("coupled", 100, 0.3, 960, "f4")
    return lambda: [tsa.coupled.map_estimate(params, x[:n], y[:n]) for n in range(600, 961, 40)]


def fit_coupled() -> Callable[[], Any]:
    x, y, _ = tsa.datasets.rotated_noise(key := jax.random.key(0), count=20_000, size=8)
    return functools.partial(tsa.fit_coupled, key, x, y, planes=10, progress=False)


def first_seconds(prepare: Callable[[], Callable[[], Any]]) -> float:
    jax.config.update("jax_enable_compilation_cache", False)
    jnp.ones(1).block_until_ready()  # JAX's own start is not counted
    call, started = prepare(), time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - started


def first_calls(report: harness.Report, quick: bool) -> None:
    """Each is the median of three new processes."""
    jobs = [
        adam_step,
        log_normalizer,
        likelihood_with_gradient,
        map_on_ten_batch_sizes,
        fit_coupled,
    ]
    spawn, unit = multiprocessing.get_context("spawn"), None
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for job in jobs[: 1 if quick else None]:
            seconds = statistics.median(pool.map(first_seconds, [job] * (1 if quick else 3)))
            unit = unit or seconds
            report.add("first calls", case=job.__name__, seconds=seconds, adam_steps=seconds / unit)


if __name__ == "__main__":
    sections = {"likelihoods": likelihoods, "batches": training_batches, "first_calls": first_calls}
    harness.run("losses", __doc__, sections)
