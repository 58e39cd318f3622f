import dataclasses

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from numpy.testing import assert_allclose

from tests import truth
from tsa_jax import invariants, uncoupled

DENSE, SPARSE = (0, 1, -1, 1, 2, 2, -3), (2, -2, 3, 7)


def example(rng, frequencies):
    return truth.planted(rng, frequencies, dimension=17, count=6)[:2]


@pytest.mark.parametrize("frequencies", [DENSE, SPARSE, (0, 0)])
def test_features_are_invariant(frequencies, dtype, rng):
    params, x = example(rng, frequencies)
    turned = truth.turn(params.basis, rng.normal(size=(6, 1)) * frequencies, x)
    params, x, turned = truth.cast((params, x, turned), dtype)
    before, after = (invariants.features(params, data, phases=True) for data in (x, turned))
    assert before.dtype == dtype
    assert_allclose(after, before, atol=200 * np.finfo(dtype).eps)


def test_the_uncoupled_features_are_the_papers(x64, rng):
    coupled, x = example(rng, SPARSE)
    params = uncoupled.Params(coupled.basis, 0.5, np.zeros((4, 2)))
    lengths = np.linalg.norm((x @ params.basis).reshape(6, 4, 2), axis=-1)
    assert_allclose(invariants.features(params, x), lengths)
    assert_allclose(invariants.stabilizer(params, x), uncoupled.posterior(params, x, x)[..., 0])
    assert_allclose(invariants.stabilizer(params, x), 4 * lengths**2)


@pytest.mark.parametrize("phases", [False, True])
def test_distances_ignore_the_basis_among_equal_frequencies(phases, x64, rng):
    params, x = example(rng, (0, 0, 1, 1, 1, 2, 2, 3))
    mixing = scipy.linalg.block_diag(
        *(scipy.stats.unitary_group.rvs(n, random_state=rng) for n in (2, 3, 2)), 1j
    )
    filters = (params.basis[:, 0::2] + 1j * params.basis[:, 1::2]) @ mixing
    filters[:, 3] = filters[:, 3].conj()
    basis = np.stack([filters.real, filters.imag], axis=-1).reshape(17, -1)
    other = dataclasses.replace(params, basis=basis, frequencies=(0, 0, 1, -1, 1, 2, 2, 3))
    first, second = (np.asarray(invariants.features(p, x, phases=phases)) for p in (params, other))
    assert_allclose(first @ first.T, second @ second.T)


@pytest.mark.parametrize("frequencies", [DENSE, SPARSE])
def test_phases_separate_orbits_that_gram_matrices_confuse(frequencies, x64, rng):
    params, x = example(rng, frequencies)
    impostor = truth.turn(params.basis, 0.5 * (np.array(frequencies) == frequencies[-1]), x)
    assert_allclose(
        invariants.features(params, impostor), invariants.features(params, x), atol=1e-12
    )
    gap = invariants.features(params, impostor, phases=True) - invariants.features(
        params, x, phases=True
    )
    assert np.linalg.norm(gap, axis=1).min() > 0.02


def test_features_go_to_zero_with_the_data(rng):
    params, x = example(rng, DENSE)
    scales = np.array([1, 1e-3, 1e-12, 0])[:, None]
    result = invariants.features(params, scales * x[0], phases=True)
    assert_allclose(result, scales * result[0], rtol=1e-3, atol=1e-30)
    assert np.isfinite(
        jax.grad(lambda x: invariants.features(params, x, phases=True).sum())(0 * x)
    ).all()


def test_too_many_phase_features_are_refused(rng):
    params, x, _, _ = truth.planted(rng, (13,) * 6 + (17,) * 6, dimension=24, count=1)
    with pytest.raises(ValueError, match="limit"):
        invariants.features(params, x, phases=True)


def test_a_phase_feature_is_a_product_scaled_to_its_weakest_factor(rng):
    params = dataclasses.replace(example(rng, (1, 2))[0], basis=np.eye(4))
    u = np.array([3 * np.exp(0.5j), 2 * np.exp(0.2j)])
    product = 2 / np.sqrt(2) * np.exp(2 * 0.5j - 0.2j)
    found = invariants.features(params, u.view(float), phases=True)
    assert_allclose(found, [3, 2, product.real, product.imag], rtol=1e-5)
