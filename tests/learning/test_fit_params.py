import dataclasses

import jax
import numpy as np
import optax
import pytest
import scipy.linalg
import scipy.optimize
from numpy.testing import assert_allclose

import tsa_jax as tsa
from tests import truth

KEY = jax.random.key(0)


@pytest.mark.slow
def test_fit_uncoupled_finds_planted_planes_and_their_frequencies(dtype, rng):
    true, x, y, angle = truth.planted(rng, (1, 2, 5), dimension=9, count=6000)
    params, report = tsa.fit_uncoupled(
        KEY, x.astype(dtype), y.astype(dtype), planes=3, progress=False
    )
    assert params.basis.dtype == dtype
    assert_allclose(params.sigma, 0.2, rtol=0.05)
    coherence, frequencies = tsa.plane_coherence(params, x, y, angle)
    assert coherence.min() > 0.97
    assert sorted(np.abs(frequencies)) == [1, 2, 5]
    turned = truth.turn(true.basis, 0.3 * np.array(true.frequencies), x)
    assert_allclose(tsa.estimate_frequencies(params, x, turned, 0.3), frequencies, atol=0.05)
    assert_allclose(
        report.log_likelihood, tsa.uncoupled.log_marginal(params, x, y).mean(), atol=0.4
    )


@pytest.mark.slow
def test_fit_params_recovers_basis_noise_and_prior(rng, capsys):
    angles = rng.vonmises(1.0, 3.0, 8000)
    true, x, y, _ = truth.planted(rng, (1, -2), dimension=7, count=8000, angles=angles, outside=0.6)
    basis = tsa.stiefel.retract(true.basis + 0.15 * rng.normal(size=true.basis.shape))
    start = dataclasses.replace(true, basis=basis, sigma=1.0, sigma_outside=1.0)
    params, report = tsa.fit_params(KEY, start, x, y, learn_prior=True)
    assert_allclose([params.sigma, params.sigma_outside], [0.2, 0.6], rtol=0.05)
    assert_allclose(params.basis @ params.basis.T, true.basis @ true.basis.T, atol=0.03)
    assert_allclose(params.prior, [[3 * np.cos(1), 3 * np.sin(1)], [0, 0]], atol=0.4)
    assert report.curve.shape == (1000,)
    assert report.curve[-20:].mean() > report.curve[:5].mean() + 1
    assert "training" in capsys.readouterr().err


def test_the_published_recipe_finds_clean_planes(rng):
    _, x, y, angle = truth.planted(rng, (1, 3), dimension=6, count=20_000, sigma=0.05)
    params = tsa.fit_as_published(KEY, x, y, planes=2, progress=False)
    assert tsa.plane_coherence(params, x, y, angle)[0].min() > 0.95


@pytest.mark.slow
def test_failures_are_raised(rng):
    true, x, y, _ = truth.planted(rng, (1, 2), dimension=5, count=200)
    with pytest.raises(FloatingPointError, match="learning rate"):
        tsa.fit_params(KEY, true, x, y, optimizer=optax.sgd(np.inf), steps=5, progress=False)
    with pytest.raises(ValueError, match="orthonormal"):
        tsa.fit_params(KEY, dataclasses.replace(true, basis=2 * true.basis), x, y)
    with pytest.raises(ValueError, match="sigma must be positive, got sigma=-1"):
        tsa.fit_params(KEY, dataclasses.replace(true, sigma=-1.0), x, y)
    assert np.isnan(tsa.estimate_frequencies(true, x, y, 8.0)).all()  # degrees, surely


def test_the_published_recipe_takes_the_papers_steps(x64, rng):
    _, x, y, _ = truth.planted(rng, (1, 3), dimension=6, count=100)  # one batch to a pass
    basis = np.asarray(tsa.stiefel.random_basis(jax.random.split(KEY)[0], dimension=6, planes=2))

    def objective(flat):
        u, v = (np.linalg.norm((a @ flat.reshape(6, 4)).reshape(-1, 2, 2), axis=-1) for a in (x, y))
        return np.log(np.i0(u * v)).sum(axis=1).mean()

    for number in 1, 2, 3:
        slope = scipy.optimize.approx_fprime(basis.ravel(), objective).reshape(6, 4)
        basis = scipy.linalg.polar(basis + 0.25 / number**0.5 * slope)[0]
    assert_allclose(
        tsa.fit_as_published(KEY, x, y, planes=2, progress=False).basis, basis, atol=1e-5
    )
