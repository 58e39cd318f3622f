"""The filter and smoother against the forward-backward algorithm with a dense matrix."""

import jax
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

from tests import truth
from tsa_jax import sequences

Motion = sequences.Motion
MOTION = Motion(0.3, drift=0.2, jump=1e-3)


def brute_force(motion, evidence, nodes=512):
    s = truth.grid(nodes)
    lags = (s - s[0] - motion.drift)[:, None] + 2 * np.pi * np.arange(-3, 3)
    kernel = np.exp(-((lags / motion.spread) ** 2) / 2).sum(axis=1)
    step = motion.jump + (1 - motion.jump) * scipy.linalg.circulant(kernel / kernel.mean())
    logs = truth.f(evidence, s)
    weights = np.exp(logs - logs.max(axis=1, keepdims=True))

    def messages(step, weights):
        found = [np.ones(nodes)]
        for weight in weights[:-1]:
            found.append(step @ (found[-1] * weight) / (found[-1] @ weight))
        return np.array(found)

    filtered = messages(step, weights) * weights
    smoothed = filtered * messages(step.T, weights[::-1])[::-1]
    waves = np.exp(1j * np.outer(s, np.arange(1, evidence.shape[1] + 1)))
    moments = [joint @ waves / joint.sum(axis=1, keepdims=True) for joint in (filtered, smoothed)]
    return *moments, (logs.max(axis=1) + np.log(filtered.mean(axis=1))).sum()


def evidence_of(rng, total, motion=MOTION):
    """A walk with a jump, a missing step, and steps with two modes."""
    s = np.cumsum(rng.normal(motion.drift, motion.spread, 16)) + 2 * (np.arange(16) > 9)
    kappa = total * rng.dirichlet(np.ones(2), 16)
    kappa[1::3, 0] = kappa[5] = 0
    mu = np.outer(s + rng.normal(size=16) / np.sqrt(1 + total), [1, 2])
    return kappa[..., None] * np.stack([np.cos(mu), np.sin(mu)], axis=-1)


@pytest.mark.slow
@pytest.mark.parametrize("total", [0, 3, 100, 1e4])
@pytest.mark.parametrize("motion", [MOTION, Motion(0.05, -0.1)], ids=["loose", "tight"])
def test_both_match_brute_force(motion, total, dtype, rng):
    evidence = evidence_of(rng, total, motion).astype(dtype)
    *expected, log_likelihood = brute_force(motion, evidence, 2048)
    tolerance = 1e-8 if dtype == np.float64 else 1e-2
    for function, moments in zip((sequences.filter, sequences.smooth), expected, strict=True):
        track = function(motion, evidence)
        assert_allclose(np.asarray(track.moments) @ [1, 1j], moments, atol=tolerance, rtol=0)
        assert_allclose(track.log_likelihood, log_likelihood, 20 * np.finfo(dtype).eps, tolerance)


@pytest.mark.slow
def test_a_filter_goes_on_from_where_it_stopped_and_forecasts(rng):
    evidence = evidence_of(rng, 10)
    expected, _, log_likelihood = brute_force(MOTION, np.r_[evidence, 0 * evidence[:8]])
    first = sequences.filter(MOTION, evidence[:8])
    second = sequences.filter(MOTION, evidence[8:], after=first)
    tracks = first, second, sequences.forecast(MOTION, second, steps=8)
    assert_allclose(np.concatenate([t.moments for t in tracks]) @ [1, 1j], expected, atol=1e-3)
    assert_allclose(sum(t.log_likelihood for t in tracks), log_likelihood, atol=1e-2)


@pytest.mark.slow
def test_gradients(x64, rng):
    evidence = evidence_of(rng, 5)

    def log_likelihood(values, evidence):
        return sequences.filter(Motion(*values, resolution=40), evidence).log_likelihood

    values = np.array([MOTION.spread, MOTION.drift, MOTION.jump])
    gradient = jax.jit(jax.grad(log_likelihood, (0, 1)))(values, evidence)
    # The derivative in the evidence is the smoother's moments.
    assert_allclose(np.asarray(gradient[1]) @ [1, 1j], brute_force(MOTION, evidence)[1], atol=1e-8)
    for step, found in zip(1e-7 * np.eye(3), gradient[0], strict=True):
        up, down = (brute_force(Motion(*(values + d)), evidence)[2] for d in (step, -step))
        assert_allclose(found, (up - down) / 2e-7, rtol=1e-5)


@pytest.mark.slow
def test_vmap_is_a_batch_and_bad_evidence_spoils_only_its_own_future(rng):
    evidence = np.stack([evidence_of(rng, total) for total in (3, 30)])
    expected = np.stack([brute_force(MOTION, row)[0] for row in evidence])
    evidence[1, 12], expected[1, 12:] = np.nan, np.nan
    for function in sequences.filter, jax.vmap(sequences.filter, (None, 0)):
        assert_allclose(np.asarray(function(MOTION, evidence).moments) @ [1, 1j], expected, 0, 1e-3)


def test_mistakes_are_named():
    for spread, message in (0, "positive"), (np.nan, "positive"), (1e-5, "at most 4096"):
        with pytest.raises(ValueError, match=message):
            Motion(spread)
    with pytest.raises(ValueError, match="needs resolution="):
        jax.jit(Motion)(0.1)
    with pytest.raises(ValueError, match="evidence"):
        sequences.smooth(MOTION, np.ones((5, 2)))
