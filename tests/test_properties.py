"""Promises that hold for the whole public API, on seeded inputs."""

import dataclasses
import itertools

import cases
import jax
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tsa_jax as tsa
from tests import truth

CASES = cases.build(np.float32, shrink=10_000, seed=1)
NASTY = np.nan, np.inf, 1e30, -1e8, 1e-30, 0


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.by_row])
def test_a_row_ignores_its_neighbours_and_new_values_compile_nothing(name, rng):
    case, dtype = CASES[name], np.float32
    clean = jax.tree.leaves(case.call(*case.arrays))
    for which, value in itertools.product(range(len(case.arrays)), NASTY):
        arrays = [array.copy() for array in case.arrays]
        others = arrays[which][1:]
        others[rng.random(others.shape) < rng.choice([0.3, 1])] = value
        with jax.no_tracing():
            spoiled = jax.tree.leaves(case.call(*arrays))
        for before, after in zip(clean, spoiled, strict=True):
            expected = np.asarray(before)[0]
            assert np.isfinite(expected).all()
            tolerance = 300 * np.finfo(dtype).eps * (1 + np.abs(expected).max())
            assert_allclose(np.asarray(after)[0], expected, atol=tolerance, rtol=0)


@pytest.mark.slow
def test_host_functions_run_under_strict_modes(tmp_path, rng):
    _, x, y, _ = truth.planted(rng, (1, 2), dimension=5, count=600)
    with truth.strict():
        params, report = tsa.fit_coupled(jax.random.key(0), x, y, planes=2, progress=False)
        tsa.fit_uncoupled(jax.random.key(0), x, y, planes=2, steps=3, progress=False)
        tsa.fit_as_published(jax.random.key(0), x, y, planes=2, progress=False)
        tsa.save(tmp_path / "model", params)
        rows = tsa.orbits.nearest(tsa.load(tmp_path / "model"), x[:9], x, k=1)[1]
        tsa.datasets.rotated_noise(jax.random.key(0), count=3, size=4)
        tsa.datasets.resize(np.ones((2, 4, 4)), size=3)
        tsa.interop.InvariantFeatures(params=params).fit(x).score(x, y)
        assert 0 < tsa.interop.GeneralizedVonMises([[1.0, 2.0]]).variance < 1
    assert report.structured
    assert rows.ravel().tolist() == list(range(9))


def on_pairs(model, params, x, y):
    """Each function of a model and data, with the power of the data's unit in its result."""
    angle = np.float32(0.3) + 0 * model.map_estimate(params, x, y)
    return {
        "posterior": (model.posterior(params, x, y), 0),
        "map_estimate": (model.map_estimate(params, x, y), 0),
        "transform": (model.transform(params, angle, x), 1),
        "sample": (model.sample(jax.random.key(0), params, x)[0], 1),
        "log_marginal": (model.log_marginal(params, x, y) + 7 * np.log(params.sigma), 0),
        "stabilizer": (tsa.invariants.stabilizer(params, x), 0),
        "features": (tsa.invariants.features(params, x, phases=True), 1),
        "distance": (tsa.orbits.distance(params, x, y), 1),
        "nearest": (tsa.orbits.nearest(params, x, y, k=2)[0], 1),
        "log_kernel": (tsa.orbits.log_kernel(params, x, y), 0),
        "estimate_frequencies": (tsa.estimate_frequencies(params, x, y, 0.5), 0),
        "plane_coherence": (tsa.plane_coherence(params, x, y, x[:, 0] / params.sigma)[0], 0),
        "retract": (tsa.stiefel.retract(x.T), 0),
        "fit": (tsa.von_mises.fit(x[0] / params.sigma, weights=np.abs(y[0])).eta, 0),
        "mode": (tsa.gvm.mode(x[:, :6].reshape(-1, 3, 2) / max(params.sigma, 1)), 0),
        "rotate": (tsa.datasets.rotate(x, np.float32(1)), 1),
    }


def planted(rng, name, dtype):
    frequencies = ((1, 0), (0, 1), (1, 1)) if name == "multiparameter" else (1, -2, 3)
    params, x, y, _ = truth.planted(rng, frequencies, dimension=7, count=4, sigma=0.5)
    params = (
        tsa.uncoupled.Params(params.basis, 0.5, np.zeros((3, 2))) if name == "uncoupled" else params
    )
    return getattr(tsa, name), *truth.cast((params, x, y), dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, np.float32) for name in ("uncoupled", "coupled", "multiparameter")]
    + [("coupled", np.float64)],
    indirect=["dtype"],
)
def test_the_unit_of_the_data_changes_nothing(name, dtype, rng):
    model, params, x, y = planted(rng, name, dtype)
    expected, form = on_pairs(model, params, x, y), np.finfo(dtype)
    for share in -0.8, -0.55, -0.3, 0.3, 0.55, 0.9:
        unit = dtype(2.0 ** round(share * form.maxexp))
        scaled = dataclasses.replace(params, sigma=np.asarray(params.sigma * unit))
        for function, (found, power) in on_pairs(model, scaled, x * unit, y * unit).items():
            tolerance = 8 * form.eps * (form.maxexp if function == "log_marginal" else 16)
            found = np.asarray(found) / unit**power
            assert_allclose(found, expected[function][0], tolerance, tolerance, err_msg=function)
        # Under a flat prior, not even the noise level matters to the MAP.
        found = model.map_estimate(params, x * min(unit, 1), y * min(unit, 1))
        assert_allclose(found, expected["map_estimate"][0], atol=100 * form.eps)


@pytest.mark.slow
@pytest.mark.parametrize("size", [7.0, 1e3, 2e4, 1e6, 1e8, 1e17, 1e30])
def test_a_huge_angle_is_a_point_of_the_circle(size, dtype, rng):
    huge = (size * rng.uniform(-1, 1, 4)).astype(dtype)
    with mpmath.workdps(60):
        same = np.array([mpmath.arg(mpmath.expj(float(angle))) for angle in huge], dtype)
    eta = np.array([[1, 2], [-1, 0.5]], dtype)
    _, params, x, y = planted(rng, "coupled", dtype)
    for function in (
        lambda s: tsa.von_mises.log_prob(eta[0], s),
        lambda s: tsa.gvm.log_prob(eta, s),
        lambda s: tsa.torus.log_prob(eta, s.reshape(2, 2), harmonics=((1, 0), (2, 1))),
        lambda s: tsa.gvm.from_kappa_mu(eta.ravel(), s),
        lambda s: tsa.gvm.from_kappa_mu(eta.ravel(), s, convention="location"),
        lambda s: tsa.gbf.all_orders(eta.ravel(), s, max_order=2).values,
        lambda s: tsa.gbf.by_convolution(eta.ravel(), s, max_order=2).values,
        lambda s: tsa.coupled.transform(params, s, x),
        lambda s: tsa.plane_coherence(params, x, y, s, max_frequency=3)[0],
    ):
        assert_allclose(function(huge), function(same), atol=100 * np.finfo(dtype).eps)
