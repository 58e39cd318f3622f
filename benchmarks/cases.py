"""Every public function that can be jitted, with inputs for it and the alternatives to it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import baselines
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions
import plain
import scipy.ndimage
import scipy.special
import scipy.stats

import tsa_jax as tsa

KEY = jax.random.key(0)
PLANE = tsa.multiparameter.harmonics_of(list(itertools.product(range(-3, 4), repeat=2)))
CIRCLE = tuple((k,) for k in range(1, 11))


@dataclasses.dataclass(frozen=True)
class Case:
    """`call` takes `arrays`, whose first axis is the rows. So do the rivals, and then `grids`."""

    call: Callable[..., Any]
    arrays: tuple[np.ndarray, ...]
    rivals: dict[str, Callable[..., Any]]  # those named for SciPy or NumPy run on the host
    grids: tuple[np.ndarray, ...] = ()
    by_row: bool = True  # `call` also takes single rows
    comparable: bool = True  # False for random draws
    differentiable: bool = True


Draw = Callable[..., np.ndarray]


def build(dtype: Any, *, shrink: float = 1, seed: int = 0) -> dict[str, Case]:
    """The cases at their large sizes, or at those divided by `shrink`."""
    rng = np.random.default_rng(seed)

    def normal(rows: int, *shape: int, scale: float = 1) -> np.ndarray:
        return (scale * rng.normal(size=(max(int(rows / shrink), 2), *shape))).astype(dtype)

    groups = _special, _von_mises, _gvm, _torus, _models, _cycle, _sequences, _others
    return {name: case for group in groups for name, case in group(normal).items()}


@jax.jit
def _key(rows: Any) -> Any:
    """A key that depends on the data, or tiles and rows under vmap would share their draws."""
    first = rows.ravel()[0].astype(jnp.float32)
    return jax.random.fold_in(KEY, jax.lax.bitcast_convert_type(first, jnp.uint32))


def _uniform(normal: Draw, rows: int, *shape: int) -> np.ndarray:
    return scipy.special.ndtr(normal(rows, *shape))


def _angles(normal: Draw, rows: int, *shape: int) -> np.ndarray:
    return 6.28 * (_uniform(normal, rows, *shape) - 0.5)


def _torus_table(eta: Any) -> np.ndarray:
    kappa, reach = np.linalg.norm(eta, axis=-1), np.abs(PLANE)[:, 0]
    by_order = np.stack([kappa[:, reach == k].sum(axis=1) for k in (1, 2, 3)], axis=1)
    nodes = baselines.nodes_needed(by_order, np.finfo(eta.dtype).eps)
    return _waves_on_grid(PLANE, nodes, eta.dtype)


def _waves_on_grid(harmonics: Any, nodes: int, dtype: Any) -> np.ndarray:
    phases = np.array(harmonics) @ np.indices((nodes, nodes)).reshape(2, -1) * (2 * np.pi / nodes)
    return np.stack([np.cos(phases), np.sin(phases)], axis=1).reshape(-1, nodes**2).astype(dtype)


def _special(normal: Draw) -> dict[str, Case]:
    x, phase = np.abs(normal(4096, 10, scale=8)), normal(4096, 10)
    wide, order = np.abs(normal(200_000, scale=30)) + 1, np.abs(normal(200_000, scale=8)).round()
    return {
        "bessel.log_i0": Case(tsa.bessel.log_i0, (wide,), {"JAX": plain.log_i0}),
        "bessel.log_iv": Case(
            lambda x, n: tsa.bessel.log_iv(n, x),
            (wide, order),
            {"SciPy": lambda x, n: np.log(scipy.special.ive(n, x)) + x},
        ),
        "gbf.all_orders": Case(
            lambda *a: tsa.gbf.all_orders(*a, max_order=20).values,
            (x, phase),
            {"NumPy": lambda *a: baselines.fft_all_orders(*a, 20)},
        ),
        "gbf.all_orders J": Case(
            lambda *a: tsa.gbf.all_orders(*a, max_order=20, kinds="J").values,
            (x, phase),
            {"NumPy": lambda *a: baselines.fft_all_orders(*a, 20, "J")},
        ),
        "gbf.log_at_order": Case(
            lambda *a: tsa.gbf.log_at_order(20, *a).real,
            (x / 30, phase),
            {
                "SciPy": lambda x, p: (
                    np.log(np.abs(baselines.table_convolution(x, p, 20)[:, -1])) + x.sum(1)
                )
            },
        ),
        "gbf.by_convolution": Case(
            lambda *a: tsa.gbf.by_convolution(*a, max_order=20).values,
            (x[:256] / 8, phase[:256]),
            {"SciPy": lambda *a: baselines.table_convolution(*a, 20)},
        ),
    }


def _von_mises(normal: Draw) -> dict[str, Case]:
    eta, other, s = (
        normal(200_000, 2, scale=10),
        normal(200_000, 2, scale=10),
        _angles(normal, 200_000),
    )
    few, vm = len(eta) // 10 + 2, tsa.von_mises

    def located(eta: Any) -> tuple[Any, Any]:
        return np.hypot(*eta.T), np.arctan2(eta[:, 1], eta[:, 0])

    def scipy_cdf(eta: Any, s: Any) -> Any:
        return scipy.stats.vonmises.cdf(s, *located(eta)) - scipy.stats.vonmises.cdf(
            -np.pi, *located(eta)
        )

    def numpyro_sample(eta: Any) -> Any:
        return numpyro.distributions.VonMises(plain.direction(eta), plain.length(eta)).sample(
            _key(eta)
        )

    def numpy_sample(eta: Any) -> Any:
        return np.random.default_rng(0).vonmises(*located(eta)[::-1])

    cases = {
        "log_normalizer": Case(vm.log_normalizer, (eta,), {"JAX": plain.vm_log_normalizer}),
        "moments": Case(vm.moments, (eta,), {"JAX": plain.vm_moments}),
        "mode": Case(vm.mode, (eta,), {"JAX": plain.direction}),
        "log_prob": Case(vm.log_prob, (eta, s), {"JAX": plain.vm_log_prob}),
        "entropy": Case(vm.entropy, (eta,), {"JAX": plain.vm_entropy}),
        "kl_divergence": Case(vm.kl_divergence, (eta, other), {"JAX": plain.vm_kl_divergence}),
        "cdf": Case(vm.cdf, (eta[:few], s[:few]), {"SciPy": scipy_cdf}),
        "quantile": Case(
            vm.quantile,
            (eta[:few], _uniform(normal, 200_000)[:few]),
            {"JAX": lambda eta, q, table: plain.quantile(eta[:, None], q, table)},
            (baselines.presized_table(eta[:few, None], finer=2),),
        ),
        "arc": Case(
            lambda eta: vm.arc(eta, 0.9),
            (eta[:few],),
            {"JAX": plain.vm_arc},
            (baselines.presized_table(eta[:few, None], finer=2),),
        ),
        "mean": Case(vm.mean, (eta,), {"JAX": plain.direction}),
        "variance": Case(
            vm.variance, (eta,), {"JAX": lambda e: 1 - plain.length(plain.vm_moments(e))}
        ),
        "sample": Case(
            lambda eta: vm.sample(_key(eta), eta),
            (eta,),
            {"NumPy": numpy_sample, "NumPyro": numpyro_sample},
            comparable=False,
        ),
        "fit": Case(lambda a: vm.fit(a).eta, (normal(2000, 200),), {"JAX": plain.vm_fit}),
        "from_kappa_mu": Case(vm.from_kappa_mu, (eta[:, 0], s), {"JAX": plain.polar}),
        "to_kappa_mu": Case(
            vm.to_kappa_mu, (eta,), {"JAX": lambda e: (plain.length(e), plain.direction(e))}
        ),
    }
    return {f"von_mises.{name}": case for name, case in cases.items()}


def _gvm(normal: Draw) -> dict[str, Case]:
    eta, other, s = (
        normal(8000, 10, 2, scale=20),
        normal(8000, 10, 2, scale=20),
        _angles(normal, 8000),
    )
    gvm, table = tsa.gvm, baselines.presized_table(np.concatenate([eta, other]))
    fine, few = baselines.presized_table(eta, finer=2), len(eta) // 4 + 2
    rivals = {
        "log_normalizer": ((eta,), plain.log_normalizer, table),
        "moments": ((eta,), plain.moments, table),
        "mode": ((eta,), plain.mode, table),
        "mean": ((eta,), lambda e, t: plain.direction(plain.first_moment(e, t)), table),
        "variance": ((eta,), lambda e, t: 1 - plain.length(plain.first_moment(e, t)), table),
        "log_prob": (
            (eta, s),
            lambda e, s, t: plain.exponent(e, s) - plain.log_normalizer(e, t),
            table,
        ),
        "entropy": ((eta,), plain.entropy, table),
        "kl_divergence": ((eta, other), plain.kl_divergence, table),
        "cdf": ((eta[:few], s[:few]), plain.cdf, fine),
        "quantile": ((eta[:few], _uniform(normal, 8000)[:few]), plain.quantile, fine),
    }
    cases = {
        name: Case(getattr(gvm, name), arrays, {"JAX": rival}, (grid,))
        for name, (arrays, rival, grid) in rivals.items()
    }
    cases["sample"] = Case(
        lambda eta: gvm.sample(_key(eta), eta),
        (eta,),
        {"JAX": lambda eta, table: plain.sample(_key(eta), eta, table, CIRCLE)},
        (table,),
        comparable=False,
    )
    cases["arc"] = Case(
        lambda eta: gvm.arc(eta, 0.9),
        (eta[: len(eta) // 16 + 2],),
        {"JAX": plain.arc},
        (baselines.harmonic_table(10, 4096).astype(eta.dtype),),
    )
    cases["fit"] = Case(
        lambda angles: gvm.fit(angles, order=3).eta,
        (normal(1000, 200, scale=1.2),),
        {"JAX": plain.fit},
        (baselines.harmonic_table(3, 64).astype(eta.dtype),),
    )
    cases["from_kappa_mu"] = Case(
        gvm.from_kappa_mu, (eta[..., 0], other[..., 0]), {"JAX": plain.polar}
    )
    cases["to_kappa_mu"] = Case(
        gvm.to_kappa_mu, (eta,), {"JAX": lambda e: (plain.length(e), plain.direction(e))}
    )
    return {f"gvm.{name}": case for name, case in cases.items()}


def _torus(normal: Draw) -> dict[str, Case]:
    eta, s = normal(500, len(PLANE), 2, scale=10), _angles(normal, 500, 2)
    log_z = functools.partial(plain.log_normalizer, parameters=2)

    def sample(eta: Any, harmonics: Any) -> Any:
        return tsa.torus.sample(_key(eta), eta, harmonics=harmonics)

    rivals = {
        "log_normalizer": ((eta,), log_z),
        "moments": ((eta,), plain.moments),
        "mode": ((eta,), lambda eta, table: plain.mode(eta, table, PLANE)),
        "log_prob": ((eta, s), lambda e, s, table: plain.exponent(e, s, PLANE) - log_z(e, table)),
        "sample": ((eta,), lambda eta, table: plain.sample(_key(eta), eta, table, PLANE)),
    }
    waves, points = ((1, 0), (0, 1), (1, 1), (1, -1)), normal(200, 200, 2, scale=1.2)
    fit = Case(
        lambda angles: tsa.torus.fit(angles, harmonics=waves).eta,
        (points,),
        {"JAX": lambda angles, table: plain.fit(angles, table, waves)},
        (_waves_on_grid(waves, 24, points.dtype),),
    )
    return {"torus.fit": fit} | {
        f"torus.{name}": Case(
            functools.partial(
                sample if name == "sample" else getattr(tsa.torus, name), harmonics=PLANE
            ),
            arrays,
            {"JAX": rival},
            (_torus_table(eta),),
            comparable=name != "sample",
            differentiable=name != "sample",
        )
        for name, (arrays, rival) in rivals.items()
    }


def _example(normal: Draw, name: str, rows: int) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
    """A model of 100 dimensions, and pairs from it with their angles."""
    x, noise = normal(rows, 100), normal(rows, 100, scale=0.7)
    frequencies, terms, angle = {
        "uncoupled": ((), 30, _angles(normal, rows, 30)),
        "coupled": ((tuple(np.arange(1, 11).repeat(3)),), 10, _angles(normal, rows)),
        "multiparameter": ((PLANE,), len(PLANE), _angles(normal, rows, 2)),
    }[name]
    rng = np.random.default_rng(terms)
    basis = np.linalg.qr(rng.normal(size=(100, 2 * len(frequencies[0]) if frequencies else 60)))[0]
    leaves = (np.asarray(a, x.dtype) for a in (basis, 0.7, 0.3 * rng.normal(size=(terms, 2))))
    params = getattr(tsa, name).Params(*leaves, *frequencies)
    return params, angle, x, np.asarray(plain.transform(params, angle, x)) + noise


def _model(normal: Draw, name: str, rows: int) -> dict[str, Case]:
    model, (params, angle, x, y) = getattr(tsa, name), _example(normal, name, rows)
    eta, harmonics = np.asarray(plain.posterior(params, x, y)), getattr(params, "harmonics", None)
    size = {"coupled": baselines.presized_table, "multiparameter": _torus_table}.get(name)
    grids, prior_grids = ((size(e),) if size else () for e in (eta, params.prior[None]))

    def log_marginal(x: Any, y: Any, *table: Any) -> Any:
        def log_z(eta: Any) -> Any:
            return (
                plain.log_normalizer(eta, *table) if table else plain.vm_log_normalizer(eta).sum(-1)
            )

        return plain.log_marginal(params, x, y, log_z)

    def map_estimate(x: Any, y: Any, *table: Any) -> Any:
        eta = plain.posterior(params, x, y)
        return (
            plain.mode(eta, *table, harmonics if name != "coupled" else None)
            if table
            else plain.direction(eta)
        )

    def sample(x: Any, *table: Any) -> Any:
        eta = jnp.broadcast_to(params.prior, (len(x), *params.prior.shape))
        circles = numpyro.distributions.VonMises(plain.direction(eta), plain.length(eta))
        first, second = jax.random.split(_key(x))
        angle = plain.sample(first, eta, *table, harmonics) if table else circles.sample(first)
        return plain.add_noise(second, params, angle, x), angle

    own = {
        n: functools.partial(getattr(model, n), params)
        for n in ("posterior", "log_marginal", "map_estimate")
    }
    return {
        "posterior": Case(
            own["posterior"], (x, y), {"JAX": functools.partial(plain.posterior, params)}
        ),
        "log_marginal": Case(own["log_marginal"], (x, y), {"JAX": log_marginal}, grids),
        "map_estimate": Case(own["map_estimate"], (x, y), {"JAX": map_estimate}, grids),
        "transform": Case(
            lambda x, angle: model.transform(params, angle, x),
            (x, angle),
            {"JAX": lambda x, angle: plain.transform(params, angle, x)},
        ),
        "sample": Case(
            lambda x: model.sample(_key(x), params, x),
            (x,),
            {"JAX": sample},
            prior_grids,
            comparable=False,
        ),
    }


def _models(normal: Draw) -> dict[str, Case]:
    sizes = {"uncoupled": 8000, "coupled": 8000, "multiparameter": 1000}
    return {
        f"{name}.{function}": case
        for name, rows in sizes.items()
        for function, case in _model(normal, name, rows).items()
    }


def _cycle(normal: Draw) -> dict[str, Case]:
    angle, rng = _angles(normal, 8000), np.random.default_rng(0)
    mean, curve = (rng.normal(size=shape).astype(angle.dtype) for shape in (100, (4, 2, 100)))
    params, cycle = tsa.cycle.Params(mean, curve, noise=2.0), tsa.cycle
    y = np.asarray(plain.on_curve(params, angle)) + normal(8000, 100, scale=2)
    table = baselines.presized_table(np.asarray(plain.cycle_posterior(params, y)))
    rivals = {
        "posterior": (y, plain.cycle_posterior, ()),
        "log_marginal": (y, plain.cycle_log_marginal, (table,)),
        "map_estimate": (y, lambda p, y, t: plain.mode(plain.cycle_posterior(p, y), t), (table,)),
        "predict": (angle, plain.on_curve, ()),
    }
    cases = {
        name: Case(
            functools.partial(getattr(cycle, name), params),
            (array,),
            {"JAX": functools.partial(rival, params)},
            grids,
        )
        for name, (array, rival, grids) in rivals.items()
    }
    cases["sample"] = Case(
        lambda rows: cycle.sample(_key(rows), params, rows.shape),
        (angle,),
        {"JAX": lambda rows: plain.cycle_sample(_key(rows), params, rows.shape)},
        comparable=False,
    )
    return {f"cycle.{name}": case for name, case in cases.items()}


def _sequences(normal: Draw) -> dict[str, Case]:
    """Each row is a sequence of 100 steps."""
    motion = tsa.sequences.Motion(0.3, 0.1, jump=0.01)
    s = np.cumsum(motion.drift + normal(64, 100, 1, scale=motion.spread), axis=1)
    phases = s * np.arange(1, 4, dtype=s.dtype)
    evidence = 3 * np.stack([np.cos(phases), np.sin(phases)], axis=-1) + normal(64, 100, 3, 2)
    table, sequences = baselines.sequence_table(evidence, motion.spread), tsa.sequences

    def rival(both_ways: bool, missing: int = 0) -> Callable[..., Any]:
        def angles(evidence: Any, table: Any) -> Any:
            evidence = jnp.pad(evidence, ((0, 0), (0, missing), (0, 0), (0, 0)))
            track = jax.vmap(lambda row: plain.track(motion, row, table, both_ways)[0])(evidence)
            return plain.direction(track[:, -missing:, 0])

        return angles

    calls = {
        "filter": (functools.partial(sequences.filter, motion), rival(False)),
        "smooth": (functools.partial(sequences.smooth, motion), rival(True)),
        "forecast": (
            lambda rows: sequences.forecast(motion, sequences.filter(motion, rows), steps=5),
            rival(False, 5),
        ),
    }
    return {
        f"sequences.{name}": Case(call, (evidence,), {"JAX": other}, (table,))
        for name, (call, other) in calls.items()
    }


def _others(normal: Draw) -> dict[str, Case]:
    params, angle, x, y = _example(normal, "coupled", 8000)
    table = baselines.presized_table(np.asarray(plain.posterior(params, x, y)))
    on = lambda function: functools.partial(function, params)  # noqa: E731
    matrix = np.broadcast_to(params.basis, (len(x) // 500 + 2, 100, 60))
    matrix = matrix + 0.01 * np.resize(x, matrix.shape)

    def advances(x: Any, y: Any) -> Any:
        return (
            jnp.angle((plain.coordinates(params, x).conj() * plain.coordinates(params, y)).sum(0))
            / 0.1
        )

    moments = np.stack([np.zeros(60, x.dtype), np.ones(60, x.dtype)])
    mixture = dataclasses.replace(params, unrelated=0.5, unrelated_moments=moments)

    def unrelated(x: Any, y: Any, table: Any) -> Any:
        log_z = functools.partial(baselines.grid_log_normalizer, table=table)
        v, sigma = plain.matmul(y, params.basis), params.sigma
        otherwise = -((y * y).sum(-1) / sigma**2 + (v * v).sum(-1) * (1 - sigma**-2)) / 2
        otherwise -= 40 * jnp.log(sigma) + 50 * plain.LOG_TURN
        return jax.nn.sigmoid(otherwise - plain.log_marginal(params, x, y, log_z))

    def compute_loss(x: Any, y: Any, table: Any) -> Any:
        log_z = functools.partial(baselines.grid_log_normalizer, table=table)
        return -plain.log_marginal(params, x, y, log_z).mean()

    def scipy_rotate(images: Any, angles: Any) -> Any:
        turn = functools.partial(scipy.ndimage.rotate, reshape=False, order=1, mode="grid-constant")
        return np.stack(list(map(turn, images, np.degrees(angles))))

    return {
        "invariants.stabilizer": Case(
            on(tsa.invariants.stabilizer),
            (x,),
            {
                "JAX": lambda x: (
                    plain.length(plain.matmul(x, params.basis).reshape(len(x), -1, 2)) ** 2
                    / params.sigma**2
                )
            },
        ),
        "invariants.features": Case(on(tsa.invariants.features), (x,), {"JAX": on(plain.features)}),
        "orbits.distance": Case(
            on(tsa.orbits.distance), (x, y), {"JAX": on(plain.distance)}, (table,)
        ),
        "orbits.log_kernel": Case(
            on(tsa.orbits.log_kernel),
            (x[:160], y[:160]),
            {"JAX": on(plain.log_kernel)},
            (table,),
            by_row=False,
        ),
        "estimate_frequencies": Case(
            lambda x, y: tsa.estimate_frequencies(params, x, y, 0.1),
            (x, y),
            {"JAX": advances},
            by_row=False,
        ),
        "plane_coherence": Case(
            lambda *a: tsa.plane_coherence(params, *a)[0],
            (x, y, angle),
            {"JAX": on(plain.coherence)},
            by_row=False,
        ),
        "unrelated_probability": Case(
            functools.partial(tsa.unrelated_probability, mixture),
            (x, y),
            {"JAX": unrelated},
            (table,),
        ),
        "training.compute_loss": Case(
            on(tsa.training.compute_loss), (x, y), {"JAX": compute_loss}, (table,), by_row=False
        ),
        "stiefel.retract": Case(tsa.stiefel.retract, (matrix,), {"JAX": plain.polar_factor}),
        "datasets.rotate": Case(
            tsa.datasets.rotate,
            (x[:1000].reshape(-1, 10, 10), angle[:1000]),
            {"SciPy": scipy_rotate},
        ),
    }
