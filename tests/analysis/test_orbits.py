import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import i0e, logsumexp

import tsa_jax as tsa
from tests import truth
from tsa_jax import orbits, uncoupled
from tsa_jax.analysis import neighbours

FREQUENCIES = (0, 1, -1, 2, 5)


def example(rng, kind, count):
    params, x, y, _ = truth.planted(rng, FREQUENCIES, dimension=11, count=count, sigma=1.0)
    if kind == "uncoupled":
        params = uncoupled.Params(params.basis, 1.0, np.ones((5, 2)))
    return params, x, y


def squares_on_grid(params, x, y, nodes):
    """|v - R u|^2 as (N, M, independent angles, nodes)."""
    u, v = ((data @ params.basis).reshape(len(data), -1, 2) @ [1, 1j] for data in (x, y))
    turns = np.exp(1j * np.outer(getattr(params, "frequencies", np.ones(5)), truth.grid(nodes)))
    squares = np.abs(v[..., None] - u[:, None, :, None] * turns) ** 2
    return squares.sum(axis=2, keepdims=True) if hasattr(params, "frequencies") else squares


@pytest.mark.parametrize("kind", ["uncoupled", "coupled"])
@pytest.mark.slow
def test_distance_and_kernel_match_brute_force(kind, dtype, rng):
    params, x, y = example(rng, kind, 4)
    squares = squares_on_grid(params, x, y[:3], 2**14)
    params, x, y = truth.cast((params, x, y[:3]), dtype)
    assert_allclose(orbits.distance(params, x[:, None], y) ** 2, squares.min(-1).sum(-1), rtol=1e-5)
    expected = (logsumexp(-squares / (2 * 0.7**2), axis=-1) - np.log(2**14)).sum(-1)
    assert_allclose(
        orbits.log_kernel(params, x, y, bandwidth=0.7), expected, atol=500 * np.finfo(dtype).eps
    )


def test_the_distance_within_an_orbit_is_zero_and_has_a_gradient(rng):
    params, x, _ = example(rng, "coupled", 50)
    assert (
        orbits.distance(params, x, truth.turn(params.basis, 2.0 * np.array(FREQUENCIES), x)).max()
        < 1e-5
    )
    assert np.isfinite(jax.grad(orbits.distance, 1)(params, 0 * x[0], 0 * x[0])).all()


@pytest.mark.slow
def test_the_kernel_is_positive_definite_and_differentiable(x64, rng):
    params, x, y = example(rng, "coupled", 150)
    gram = np.exp(orbits.log_kernel(params, x, x))
    assert_allclose(gram, gram.T, atol=1e-13)
    assert np.linalg.eigvalsh(gram).min() > 0
    truth.assert_derivative(
        lambda p: orbits.log_kernel(p[0], x, p[1], bandwidth=p[2]), (params, y, 0.8), rng
    )
    truth.assert_derivative(lambda p: orbits.distance(*p), (params, x, y), rng)


@pytest.mark.parametrize("kind", ["uncoupled", "coupled"])
@pytest.mark.parametrize("data", ["random", "equal lengths", "duplicates", "far from the origin"])
def test_nearest_is_exhaustive_search(kind, data, rng, monkeypatch):
    monkeypatch.setattr(neighbours, "_DATABASE_ROWS", 400)
    monkeypatch.setattr(neighbours, "_BOUNDS", 400 * 16)
    params, database, _ = example(rng, kind, 1000)
    if data == "equal lengths":
        database = truth.turn(
            params.basis, rng.normal(size=(1000, 5)) * [0, 9, 9, 9, 9], database[0]
        )
    elif data == "duplicates":
        database = database[rng.integers(7, size=1000)]
    elif data == "far from the origin":
        database += 1000
    queries = database[:21] + 0.3 * rng.normal(size=(21, 11)) * (np.arange(21)[:, None] % 2)
    everything = np.asarray(orbits.distance(params, queries[:, None], database))
    tolerance = 1e-6 * np.linalg.norm(database[0])
    for k in 1, 7, 1000:
        distances, indices = orbits.nearest(params, queries, database, k=k)
        assert_allclose(distances, np.sort(everything, axis=1)[:, :k], atol=tolerance)
        assert_allclose(np.take_along_axis(everything, indices, 1), distances, atol=tolerance)
        assert (np.diff(np.sort(indices)) > 0).all()
        assert_array_equal(np.lexsort((indices, distances)), np.tile(np.arange(k), (21, 1)))


def test_bad_searches_are_named(rng):
    params, x, y = example(rng, "coupled", 5)
    assert orbits.nearest(params, x[:0], y, k=2)[1].shape == (0, 2)
    with pytest.raises(ValueError, match="k=6"):
        orbits.nearest(params, x, y, k=6)
    with pytest.raises(ValueError, match="queries must"):
        orbits.nearest(params, x[0], y, k=1)
    y[3, 0] = np.nan
    with pytest.raises(ValueError, match=r"database has a non-finite .* row 3"):
        orbits.nearest(params, x, y, k=1)


@pytest.mark.parametrize("kind", ["uncoupled", "coupled"])
@pytest.mark.slow
def test_a_narrow_kernel_does_not_cancel(kind):
    fields = np.eye(2), 1.0, np.zeros((1, 2))
    params = uncoupled.Params(*fields) if kind == "uncoupled" else tsa.coupled.Params(*fields, (1,))

    def kernel(bandwidth):
        return orbits.log_kernel(params, [[3.0, 4.0]], [[3.0, 4.0]], bandwidth=bandwidth)[0, 0]

    value, slope = jax.value_and_grad(kernel)(1e-3)
    assert_allclose(value, np.log(i0e(2.5e7)), rtol=1e-6)
    assert_allclose(slope, 1e3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["uncoupled", "coupled"])
def test_nearest_is_right_among_rows_of_every_size(kind, rng):
    params, x, y = example(rng, kind, 200)
    sizes = 10.0 ** rng.choice([-25, 0, 20, 30], (200, 1))
    squares = squares_on_grid(params, (x * sizes)[:9], y * sizes, 1024).min(-1).sum(-1)
    distances, _ = orbits.nearest(params, (x * sizes)[:9], y * sizes, k=3)
    assert_allclose(distances, np.sqrt(np.sort(squares)[:, :3]), rtol=1e-3)
