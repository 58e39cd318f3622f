import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tsa_jax as tsa
from tests import truth


@pytest.mark.slow
def test_every_figure_matches_its_definition(rng):
    true, x, y, _ = truth.planted(rng, (1, 2), dimension=7, count=2000, sigma=0.3)
    x, y, start = 50 * x, 50 * y, dataclasses.replace(true, sigma=15.0)
    params, report = tsa.fit_params(jax.random.key(0), start, x, y, steps=200, progress=False)
    x, y = (data[np.linspace(0, 1999, 200).astype(int)] for data in (x, y))
    basis, angle = np.asarray(params.basis), np.asarray(tsa.coupled.map_estimate(params, x, y))
    turned = truth.turn(basis, np.outer(angle, (1, 2)), x)
    for figure, seen in (report.explained_variance, np.eye(7)), (report.explained_in_planes, basis):
        left = np.mean(((y - turned) @ seen) ** 2) / (y @ seen).var(axis=0).mean()
        assert_allclose(1 - figure, left, rtol=1e-3)
    likelihood = np.asarray(tsa.coupled.log_marginal(params, x[:, None], y))
    assert_allclose(report.log_likelihood, np.diag(likelihood).mean(), rtol=1e-4)
    assert_allclose(report.gain_over_shuffled, report.log_likelihood - likelihood.mean(), rtol=0.2)
    assert_allclose(report.curve[-20:].mean(), report.log_likelihood, atol=0.5)
