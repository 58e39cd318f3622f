import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

from tests import truth
from tests.learning.planted import Planted
from tsa_jax.core.integers import box
from tsa_jax.learning.em import angles, beliefs, filters, loop, residuals, units
from tsa_jax.learning.em.beliefs import Links
from tsa_jax.learning.em.sample import Sample
from tsa_jax.learning.runtime.pairs import load_pairs


@pytest.mark.parametrize("size", [0.3, 3, 300])
@pytest.mark.parametrize("table", [[[1], [2], [-5], [2]], [[1, 0], [0, 1], [1, -1], [2, 1]]])
def test_the_posterior_of_tied_angles_matches_a_fine_grid(table, size, rng):
    table, true = np.array(table), rng.uniform(-3, 3, (20, len(table[0])))
    c = size * np.exp(1j * true @ table.T) + size**0.5 * filters.as_complex(
        rng.normal(size=(20, 8))
    )
    found = angles.tied(c.astype(np.complex64), table, np.zeros(table.shape[1], complex))
    turns = np.exp(
        1j * box([truth.grid(4096 if table.shape[1] == 1 else 400)] * table.shape[1]) @ table.T
    )
    heights = (c @ turns.conj().T).real
    # Laplace's approximation misses the skew of a peak that is only just too sharp for the grid.
    assert np.abs(found.turns - scipy.special.softmax(heights, axis=1) @ turns).mean() < 0.03
    log_mean = scipy.special.logsumexp(heights, axis=1) - np.log(len(turns))
    assert_allclose(found.log_mass + (c * found.best.conj()).real.sum(axis=1), log_mean, atol=0.1)


def test_noise_and_strays_are_measured(rng):
    u, noise = filters.as_complex(rng.normal(size=(2, 4000, 6)).astype("f4"))
    links = Links(np.array([[1], [2], [3]]), np.zeros(3, bool))
    turns = angles.cis(rng.vonmises(0, 4, (4000, 1)) * [1, 2, 3])
    v = (0.8 * turns * u + [0.1, 0.2, 0.3] * noise).astype(np.complex64)
    v[:800] = rng.permutation(v[:800])
    found = beliefs.from_scratch(u, v, links)[0]
    assert_allclose(found.gains, 0.8, atol=0.02)
    assert_allclose(found.variances**0.5, [0.1, 0.2, 0.3], rtol=0.06)
    assert_allclose([found.unrelated, abs(found.prior[0]) / 20], 0.2, atol=0.03)


def test_only_planes_that_keep_to_their_frequency_pass(rng):
    assert Planted(rng, (1, 2, 3, 5)).tied((1, 2, 3, 4)).passed.tolist() == [True] * 3 + [False]


@pytest.mark.parametrize("reach", [np.pi, 0.3])
def test_em_parts_mixed_planes_and_raises_the_criterion(reach, rng):
    data = Planted(rng, (2, 3, 7), count=10_000, reach=reach)
    first = data.tied(mix=np.eye(3) + 0.3 * (1 - np.eye(3)))
    last = loop.converge(data.sample, first)
    assert np.diag(data.shares(last.filters)).min() > 0.98
    assert first.score < last.score == pytest.approx(data.tied().score, abs=0.05)


def test_the_criterion_ignores_the_size_of_filters(rng):
    data = Planted(rng, (1, 2, 3))
    assert data.tied(mix=np.diag([0.1, 1j, 30])).score == pytest.approx(data.tied().score, abs=0.01)


def with_turning_mean(rng, *, dimension, count, sigma, units=1):
    """A sample, a rough fit to it, and a measure of a fit's errors against the least possible."""
    true, x, _, angle = truth.planted(rng, (1, 2, 3), dimension=dimension, count=count)
    x += (mean := 5 * rng.normal(size=dimension))
    y = truth.turn(true.basis, np.outer(angle, (1, 2, 3)), x) + sigma * rng.normal(size=x.shape)
    sample = Sample.of(rng, load_pairs(x * units, y * units, planes=3))
    basis = (true.basis + 0.01 * rng.normal(size=true.basis.shape)) / np.reshape(units, (-1, 1))
    planes = filters.as_complex(sample.frame.filters_in(basis, sample.frame.mean @ basis))
    least = sigma / np.linalg.norm(mean @ true.basis * np.repeat([1, 2, 3], 2))

    def excess(fit):
        errors = truth.apart(fit.check.posterior.peak.mode[:, 0], angle[sample.rows[1]])
        return np.sqrt(np.mean(errors**2)) / least

    links = Links(np.array([[1], [2], [3]]), np.zeros(3, bool))
    return sample, loop.started(sample, planes, links), excess


def test_steps_that_foresee_the_angles_undo_the_warp_of_a_large_mean(rng):
    sample, fit, excess = with_turning_mean(rng, dimension=20, count=8000, sigma=0.2)
    assert excess(loop.converge(sample, fit)) < 1.15


def test_further_steps_leave_a_converged_fit_alone(rng):
    sample, fit, _ = with_turning_mean(rng, dimension=10, count=2000, sigma=0.05)
    fit = first = loop.converge(sample, fit)
    for _ in range(6):
        fit = loop.step(sample, fit)
        assert fit.score == pytest.approx(first.score, abs=0.01)


def test_weighted_patterns_keep_noise_out_of_the_angles(rng):
    scales = 10 ** rng.uniform(-1, 1, 80)
    sample, fit, excess = with_turning_mean(rng, dimension=80, count=2000, sigma=0.2, units=scales)
    free = loop.converge(sample, fit)
    assert excess(units.steadied(sample, free)) < 1.15 < 1.3 < excess(free)


def test_blurred_turns_do_not_underflow():
    peak = angles.Peak(np.zeros((1, 1), "f4"), np.ones((1, 1, 1), "f4"))
    assert 0 < np.linalg.norm(peak.turns(np.array([[100]]))) < 1e-8


def test_a_step_along_the_constraint_keeps_a_basis_orthonormal(rng):
    basis = filters.as_complex(truth.orthonormal(rng, 9, 3))
    change = filters.as_complex(rng.normal(size=(9, 6)))
    step = residuals.keeping_orthonormal(basis, np.array([1.0, 10, 100]))[0](change)
    overlap = filters.as_real(basis).T @ filters.as_real(step)
    assert_allclose(overlap, -overlap.T, atol=1e-12)
    assert np.abs(overlap).max() > 0.1
