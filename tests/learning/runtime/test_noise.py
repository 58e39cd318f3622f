"""Noise levels are solved for, so where they start does not matter."""

import dataclasses

import jax
import optax
import pytest
from numpy.testing import assert_allclose

import tsa_jax as tsa
from tests import truth

KEY, FROZEN = jax.random.key(0), optax.sgd(0.0)


@pytest.mark.slow
@pytest.mark.parametrize("guess", [1e-6, 1.0, 1e4])
@pytest.mark.parametrize("sigma", [0.02, 1.0])
def test_any_guess_gives_the_planted_levels(guess, sigma, rng):
    true, x, y, _ = truth.planted(
        rng, (1, 2), dimension=6, count=5000, sigma=sigma, outside=2 * sigma
    )
    start = dataclasses.replace(true, sigma=guess, sigma_outside=1 / guess)
    for params, _ in (
        tsa.fit_coupled(KEY, x, y, planes=2, start=start, progress=False),
        tsa.fit_params(KEY, start, x, y, optimizer=FROZEN, steps=1, progress=False),
    ):
        assert_allclose([params.sigma, params.sigma_outside], [sigma, 2 * sigma], rtol=0.04)
