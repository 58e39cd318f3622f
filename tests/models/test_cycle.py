"""The cycle models against their densities, written out and summed on a grid."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose

import tsa_jax as tsa
from tests import truth
from tsa_jax import cycle

S = truth.grid(4096)
LABELS = "liver", "lung"


def model(rng, counts):
    mean, curve, prior = rng.normal(size=(2, 5)), rng.normal(size=(2, 2, 5)) / 2, np.ones((1, 2))
    noise = () if counts else (rng.uniform(0.3, 1, 5), truth.orthonormal(rng, 5, 1), np.r_[3.0, 2])
    return cycle.Params(mean, curve, *noise, prior=prior, groups=LABELS)


def level(params, group, s):
    return params.mean[group] + truth.f(np.moveaxis(params.curve, -1, 0), s).T


def covariance(params):
    white = np.eye(5) + params.axes * (params.spreads**2 - 1) @ params.axes.T
    return white * np.outer(params.noise, params.noise)


def log_joint(params, y, group):
    prior, levels = truth.f(params.prior, S), level(params, group, S)
    prior -= scipy.special.logsumexp(prior)
    if params.noise is None:
        return prior + scipy.stats.poisson.logpmf(y, np.exp(levels)).sum(axis=1)
    return prior + scipy.stats.multivariate_normal(cov=covariance(params)).logpdf(y - levels)


@pytest.mark.parametrize("counts", [False, True])
@pytest.mark.slow
def test_inference_matches_the_density(counts, dtype, rng):
    params, y, groups = model(rng, counts), rng.poisson(3, (4, 5)), [0, 1, 1, 0]
    joint = np.array([log_joint(params, *row) for row in zip(y, groups, strict=True)])
    given, labels = (truth.cast(params, dtype), y.astype(dtype)), [LABELS[g] for g in groups]
    tolerance = 2000 * np.finfo(dtype).eps
    found = truth.f(cycle.posterior(*given, groups=labels), S)
    assert_allclose(found, joint - joint.mean(axis=1, keepdims=True), atol=tolerance)
    marginal = scipy.special.logsumexp(joint, axis=1)
    assert_allclose(cycle.log_marginal(*given, groups=labels), marginal, atol=tolerance)
    assert truth.apart(cycle.map_estimate(*given, groups=labels), S[joint.argmax(1)]).max() < 2e-3


@pytest.mark.parametrize("counts", [False, True])
@pytest.mark.slow
def test_draws_scatter_about_the_prediction(counts, rng):
    params = model(rng, counts)
    y, s = map(np.asarray, cycle.sample(jax.random.key(0), params, (40_000,), groups="lung"))
    expected = np.exp(level(params, 1, s)) if counts else level(params, 1, s)
    assert_allclose(cycle.predict(params, s, groups="lung"), expected, rtol=1e-4, atol=1e-5)
    spread = np.diag(expected.mean(axis=0)) if counts else covariance(params)
    white = (y - expected) @ np.linalg.inv(np.linalg.cholesky(spread)).T
    assert_allclose(white.T @ white / len(y), np.eye(5), atol=0.05)
    moments = truth.expectation(params.prior, truth.statistics(1)).ravel()
    assert_allclose([np.cos(s).mean(), np.sin(s).mean()], moments, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("counts", [False, True])
def test_the_gradient_in_the_curve(counts, x64, rng):
    params, y = model(rng, counts), rng.poisson(3, (4, 5)).astype(float)

    def total(curve):
        return cycle.log_marginal(dataclasses.replace(params, curve=curve), y, groups="lung").sum()

    truth.assert_derivative(total, params.curve, rng)


def test_a_row_that_is_no_count_or_of_no_group_is_nan(rng):
    y = np.array([[1.0] * 5, [-1] * 5, [0.5] * 5, [np.inf] * 5, [1] * 5])
    eta = cycle.posterior(model(rng, True), y, groups=["lung"] * 4 + ["skin"])
    assert np.isnan(eta).any(axis=(1, 2)).tolist() == [False, True, True, True, True]


def test_mistakes_are_named(rng):
    params = model(rng, False)
    with pytest.raises(ValueError, match="give groups="):
        cycle.posterior(params, np.ones(5))
    with pytest.raises(ValueError, match="y must end in shape"):
        cycle.posterior(params, np.ones(4), groups="lung")
    with pytest.raises(ValueError, match="spreads need noise"):
        cycle.predict(dataclasses.replace(params, noise=None), 0.0)


@pytest.mark.parametrize("counts", [False, True])
def test_a_cycle_is_stored_whole(counts, rng, tmp_path):
    params = dataclasses.replace(
        model(rng, counts), motion=tsa.sequences.Motion(0.1, 0.2), groups=(3, '"é'), shape=(5, 1)
    )
    tsa.save(tmp_path / "model", params)
    loaded = tsa.load(tmp_path / "model")
    assert jax.tree.structure(loaded) == jax.tree.structure(params)
    assert all(jax.tree.leaves(jax.tree.map(np.array_equal, loaded, params)))
    with pytest.raises(ValueError, match="must be finite"):
        tsa.save(tmp_path / "model", dataclasses.replace(params, mean=np.nan * params.mean))


def test_format_2_opens():
    params = tsa.load(truth.ROOT / "tests" / "references" / "cycle_v2.npz")
    assert (params.groups, params.motion.drift, params.spreads.tolist()) == (("a", 7), 0.25, [2.0])
    # The curve is the unit circle, and noise along the second axis has a variance of 1/4.
    assert_allclose(cycle.posterior(params, [1.0, 3.0], groups=7)[0], [0, 8], atol=1e-5)
