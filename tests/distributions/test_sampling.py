import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

from tests import truth
from tsa_jax import gvm, von_mises

KEY = jax.random.key(3)
SHAPES = {
    "uniform": [[0, 0], [0, 0], [0, 0]],
    "broad": [[0.5, -1], [2, 0.3], [-1, 1]],
    "tied": [[0, 0], [0, 0], [3e3, 4e3]],
    "across the seam": [[-1e5, 0], [0, 0], [0, 0]],
    "very sharp": [[3e5, 1e5], [-2e5, 4e5], [1e5, 1e5]],
    "flat top": [[4e5, 0], [-1e5, 0], [0, 0]],
}


def test_gvm_draws_follow_the_density(dtype):
    eta = np.array(list(SHAPES.values()), dtype)
    draws = np.asarray(gvm.sample(KEY, eta, (20_000,)))
    assert draws.shape == (20_000, len(eta))
    assert draws.dtype == dtype
    assert ((draws >= -np.pi) & (draws < np.pi)).all()
    for name, row, column in zip(SHAPES, eta, draws.T, strict=True):
        shares = truth.cdf(row, column)
        assert scipy.stats.kstest(shares, "uniform").pvalue > 1e-3, name
        assert abs(np.corrcoef(shares[1:], shares[:-1])[0, 1]) < 0.03, name


def test_von_mises_draws_follow_the_density(dtype):
    kappa = np.array([0, 1e-4, 0.5, 3, 50, 1e4, 1e6, 1e8])
    eta = (kappa[:, None] * [np.cos(0.3), np.sin(0.3)]).astype(dtype)
    draws = np.asarray(von_mises.sample(KEY, eta, (20_000,)), float)
    for row, column in zip(eta, draws.T, strict=True):
        assert scipy.stats.kstest(truth.cdf(row[None], column), "uniform").pvalue > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("module", [von_mises, gvm])
@pytest.mark.parametrize("kappa", [1e6, 1e8])
def test_sharp_draws_keep_their_resolution(module, kappa, dtype):
    eta = np.array([[kappa, 0]], dtype)
    draws = np.asarray(module.sample(KEY, eta, (5000,)), float)
    assert_allclose(draws.std(), kappa**-0.5, rtol=0.05)
    assert len(np.unique(draws)) > 4900


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "eta"),
    [
        (von_mises, [0, 0]),
        (von_mises, [-30, 0.1]),
        (gvm, [[0.5, -1], [1, 0.3]]),
        (gvm, [[-9, 0], [4, 1]]),
    ],
)
def test_reparameterised_gradients_are_unbiased(module, eta, dtype):
    eta = np.array(eta, dtype)

    def mean_statistic(eta):
        return jnp.sin(module.sample(KEY, eta, (200_000,)) + 0.5).mean()

    values = np.sin(truth.grid(2**14) + 0.5)
    statistics = truth.statistics(eta.size // 2)
    mean, product = (
        truth.expectation(eta.reshape(-1, 2), v)
        for v in (values, values[:, None, None] * statistics)
    )
    exact = product - mean * truth.expectation(eta.reshape(-1, 2), statistics)
    assert_allclose(
        jax.grad(mean_statistic)(eta).reshape(-1, 2), exact, atol=0.03 * np.abs(exact).max()
    )


@pytest.mark.parametrize("module", [von_mises, gvm])
def test_bad_rows_end_as_nan(module):
    eta = np.array([[1, 2], [np.nan, 0], [np.inf, 0], [1e30, 0]], "f4")
    draws = np.asarray(module.sample(KEY, eta if module is von_mises else eta[:, None], (5,)))
    assert np.isfinite(draws[:, 0]).all()
    assert np.isnan(draws[:, 1:]).all()
    with pytest.raises(ValueError, match="shape must"):
        module.sample(KEY, eta, (-1,))
