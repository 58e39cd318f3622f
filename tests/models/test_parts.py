"""The widened model against its density, written out with dense matrices."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import tsa_jax as tsa
from tests import truth


def log_terms(params, table, x, y):
    """log p(y, related | x) by a sum on a grid, and log p(y, unrelated)."""
    span, back = np.c_[params.basis, params.lines], np.linalg.inv(params.metric)
    gains, levels = (np.repeat(part, [2, 2, 1]) for part in (params.gains, params.levels))

    def density(means, deviations):
        outside = params.sigma_outside**2 * (np.eye(7) - span @ span.T)
        covariance = back @ (span * deviations**2 @ span.T + outside) @ back.T
        miss = y - params.centre - means @ span.T @ back.T
        return scipy.stats.multivariate_normal(cov=covariance).logpdf(miss)

    s = np.stack(np.meshgrid(*[truth.grid(96)] * table.shape[1]), -1).reshape(-1, table.shape[1])
    u = (x - params.centre) @ params.metric.T @ span
    turned = np.c_[truth.turn(np.eye(4), s @ table.T, u[:4]), np.full(len(s), u[4])]
    related = logsumexp(density(gains * turned, params.sigma * levels)) - np.log(len(s))
    otherwise = density(*params.unrelated_moments)
    return related + np.log(1 - params.unrelated), otherwise + np.log(params.unrelated)


@pytest.mark.slow
@pytest.mark.parametrize("kind", truth.MODEL_KINDS)
def test_the_likelihood_is_the_mixture_of_dense_gaussians(kind, dtype, rng):
    (module, table, *_), params = truth.MODEL_KINDS[kind], truth.build_full_model(rng, kind)
    x, y = params.centre + rng.normal(size=(2, 4, 7))
    terms = np.array([log_terms(params, table, *pair) for pair in zip(x, y, strict=True)])
    given, tolerance = truth.cast((params, x, y), dtype), 2000 * np.finfo(dtype).eps
    assert_allclose(module.log_marginal(*given), logsumexp(terms, axis=1), atol=tolerance, rtol=0)
    chance = scipy.special.softmax(terms, axis=1)[:, 1]
    assert_allclose(tsa.unrelated_probability(*given), chance, atol=tolerance)


def test_the_posterior_weighs_each_plane_by_its_gain_and_noise(rng):
    params, (x, y) = truth.build_full_model(rng), rng.normal(size=(2, 7))
    u, v = (((a - params.centre) @ params.metric.T @ params.basis).view(complex) for a in (x, y))
    c = u.conj() * v * (params.gains / (params.sigma * params.levels) ** 2)[:2]
    found = np.asarray(tsa.coupled.posterior(params, x, y)) @ [1, 1j]
    assert_allclose(found, [c[0], 0, c[1].conj()], atol=1e-4)


@pytest.mark.slow
def test_draws_have_the_models_density(rng):
    params = truth.build_full_model(rng)
    x = np.tile(params.centre + rng.normal(size=7), (40_000, 1))
    with jax.debug_key_reuse(True):
        y, _ = tsa.coupled.sample(jax.random.key(0), params, x)
    slopes = jax.grad(lambda p: tsa.coupled.log_marginal(p, x, y).mean())(params)
    for name in "centre", "metric", "gains", "levels", "unrelated", "unrelated_moments":
        assert np.abs(getattr(slopes, name)).max() < 0.06, name


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["coupled", "uncoupled"])
def test_the_group_acts_and_invariants_see_all_that_it_keeps(kind, rng):
    module, params, x = (
        truth.MODEL_KINDS[kind][0],
        truth.build_full_model(rng, kind),
        rng.normal(size=(9, 7)),
    )
    a, b = rng.normal(size=(2, 9, 2) if kind == "uncoupled" else (2, 9))
    y = np.asarray(module.transform(params, a, x))
    assert_allclose(module.transform(params, b, y), module.transform(params, a + b, x), atol=1e-4)
    assert_allclose(module.transform(params, a[0], params.centre), params.centre, atol=1e-5)
    for invariant in tsa.invariants.features, tsa.invariants.stabilizer:
        assert_allclose(invariant(params, y), invariant(params, x), 1e-4, 1e-4)
    moved = y + 0.25 * np.linalg.solve(params.metric, params.lines[:, 0])
    change = tsa.invariants.features(params, moved) - tsa.invariants.features(params, x)
    assert_allclose(np.linalg.norm(change, axis=1), 0.25, atol=1e-4)
    distances, rows = tsa.orbits.nearest(params, moved, x, k=9)
    every = np.asarray(tsa.orbits.distance(params, moved[:, None], x))
    assert_allclose(np.diag(every), 0.25, atol=1e-4)
    assert_allclose(distances, np.take_along_axis(every, rows, axis=1), atol=1e-4)
    assert_array_equal(rows, every.argsort(axis=1))
    still, apart = (np.diag(tsa.orbits.log_kernel(params, x, other)) for other in (x, moved))
    assert_allclose(still - apart, (0.25 / params.sigma) ** 2 / 2, atol=1e-3)


def test_parts_are_stored_in_version_2(rng, tmp_path):
    tsa.save(tmp_path / "model.npz", params := truth.build_full_model(rng))
    jax.tree.map(assert_array_equal, tsa.load(tmp_path / "model.npz"), params)
    with np.load(tmp_path / "model.npz") as archive:
        assert archive["tsa_jax"] == 2


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"centre": np.zeros(6)}, "centre must have shape"),
        ({"gains": np.ones(2)}, r"gains must have shape \(3,\)"),
        ({"levels": -np.ones(3)}, "levels must be positive"),
        ({"metric": np.zeros((7, 7))}, "invertible"),
        ({"lines": np.ones((7, 1))}, "orthonormal"),
        ({"unrelated": 1.5}, "unrelated must be a probability"),
        ({"unrelated": None}, "together"),
    ],
)
def test_bad_parts_are_named(change, named, rng, tmp_path):
    with pytest.raises(ValueError, match=named):
        tsa.save(tmp_path / "model.npz", dataclasses.replace(truth.build_full_model(rng), **change))
