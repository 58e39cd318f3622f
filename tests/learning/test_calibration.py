import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tsa_jax as tsa
from tests import truth

pytestmark = pytest.mark.slow


def planted(rng, sigma, frequencies=(1, 2, 3, 5)):
    true, x, y, _ = truth.planted(rng, frequencies, dimension=11, count=6000, sigma=sigma)
    return dataclasses.replace(true, sigma=77.0), x, y


@pytest.mark.parametrize("sigma", [0.01, 0.5])
def test_the_papers_data_keeps_the_papers_model(sigma, rng):
    guess, x, y = planted(rng, sigma)
    params = tsa.recalibrate(guess, 1e3 * x, 1e3 * y)
    assert_allclose([params.sigma, params.sigma_outside], 1e3 * sigma, rtol=0.04)
    assert params.gains is params.levels is params.unrelated is None
    assert not tsa.unrelated_probability(params, 1e3 * x[:5], 1e3 * y[5:10]).any()


@pytest.mark.parametrize("frequencies", [(1, 2, 3, 5), ((1, 0), (0, 1), (1, 1), (1, -1))])
def test_noise_in_x_gives_the_gain_and_level_of_theory(frequencies, rng):
    guess, x, y = planted(rng, 0.5, frequencies)
    params = tsa.recalibrate(guess, x + 0.5 * rng.normal(size=x.shape), y)
    assert_allclose(params.gains, 1 / 1.25, atol=0.04)
    assert_allclose(params.sigma * params.levels, 0.5 * np.sqrt(1.8), rtol=0.08)
    assert params.unrelated is None


def test_mismatched_pairs_are_counted_and_told_apart(dtype, rng):
    guess, x, y = truth.cast(planted(rng, 0.2), dtype)
    y[:1200] = 1 + rng.permutation(y[:1200]) @ guess.basis @ guess.basis.T
    params = tsa.recalibrate(guess, x, y)
    assert params.sigma.dtype == dtype
    assert_allclose([params.unrelated, params.sigma], [0.2, 0.2], atol=0.02)
    assert_allclose(params.unrelated_moments[0], guess.basis.sum(axis=0), atol=0.15)
    flagged = np.asarray(tsa.unrelated_probability(params, x, y)) > 0.5
    assert np.mean(flagged == (np.arange(6000) < 1200)) > 0.99
    assert tsa.recalibrate(guess, x[1200:], y[1200:], unrelated=0.25).unrelated == 0.25


def test_an_uncoupled_model_keeps_its_frame_and_mistakes_are_named(rng):
    true, x, y = planted(rng, 0.2)
    guess = tsa.uncoupled.Params(true.basis, 9.0, np.zeros((4, 2)), centre=np.full(11, 500.0))
    params = tsa.recalibrate(guess, 500 + 30 * x, 500 + 30 * y)
    assert params.centre is guess.centre
    assert_allclose([params.sigma, params.sigma_outside], 6, rtol=0.04)
    with pytest.raises(ValueError, match=r"x must have shape \(..., 11\)"):
        tsa.recalibrate(guess, x[:, 1:], y[:, 1:])
    with pytest.raises(ValueError, match="between 0 and 1"):
        tsa.recalibrate(guess, x, y, unrelated=20)


def test_a_fill_value_costs_only_its_own_pair(rng):
    _, x, y = planted(rng, 0.2)
    x[0, 3] = y[77, 1] = -9999
    with pytest.warns(UserWarning, match="left out 2 of 6000 pairs, from row 0"):
        params, report = tsa.fit_coupled(jax.random.key(0), x, y, planes=4, progress=False)
    assert report.structured
    assert params.frequencies == (1, 2, 3, 5)
    assert_allclose(params.sigma, 0.2, rtol=0.05)
