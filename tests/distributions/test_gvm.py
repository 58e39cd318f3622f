import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

from tests import truth
from tsa_jax import gvm

CASES = sorted(truth.references("gvm"), key=lambda case: len(case["eta"]))
BY_ORDER = {k: list(group) for k, group in itertools.groupby(CASES, lambda case: len(case["eta"]))}


@pytest.mark.parametrize("order", BY_ORDER)
def test_references(order, dtype):
    everything = jax.jit(lambda eta: (gvm.log_normalizer(eta), gvm.moments(eta), gvm.mode(eta)))
    for case in BY_ORDER[order]:
        eta = np.array(case["eta"], dtype)
        log_z, moments, mode = everything(eta)
        bound = truth.bound(eta, dtype)
        assert log_z.dtype == moments.dtype == mode.dtype == dtype
        assert abs(float(log_z) - case["log_normalizer"]) <= bound, case["name"]
        assert np.abs(np.asarray(moments, float) - case["moments"]).max() <= bound, case["name"]
        assert truth.f_by_row(eta.astype(float), mode) >= case["max_f"] - bound, case["name"]
        if case["mode_curvature"]:
            assert truth.apart(mode, case["mode"]) < 100 * np.finfo(dtype).eps, case["name"]


def test_the_case_that_defeats_bessel_tables(x64):
    assert_allclose(gvm.log_normalizer([[50, 0], [-50, 0]]), 55.2484480164, atol=1e-10, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 13])
def test_batches_of_mixed_sharpness_match_brute_force(order, dtype, rng):
    scale = 10 ** rng.uniform(-2, 4, (300, 1, 1)) * (rng.random((300, order, 1)) < 0.7)
    eta = (rng.normal(size=(300, order, 2)) * scale).astype(dtype)
    bound, s = truth.bound(eta, dtype), rng.uniform(-4, 4, 300).astype(dtype)
    log_z = truth.log_normalizer(eta, 2**16)
    assert (np.abs(gvm.log_normalizer(eta) - log_z) <= bound).all()
    moments = truth.expectation(eta, truth.statistics(order, 2**16))
    assert (np.abs(gvm.moments(eta) - moments).max(axis=(1, 2)) <= bound).all()
    assert (np.abs(gvm.log_prob(eta, s) - (truth.f_by_row(eta, s) - log_z)) <= 2 * bound).all()


def test_a_batch_of_many_tiles_matches_its_rows(rng):
    rows = (rng.normal(size=(7, 3, 2)) * np.logspace(-1, 5, 7)[:, None, None]).astype("f4")
    picks = rng.integers(7, size=40_001)
    error = np.abs(gvm.log_normalizer(rows[picks]) - truth.log_normalizer(rows, 2**16)[picks])
    assert (error <= truth.bound(rows, np.float32)[picks]).all()


@pytest.mark.slow
def test_working_memory_does_not_grow_with_the_batch():
    def working_bytes(rows):
        lowered = gvm.log_normalizer.lower(jax.ShapeDtypeStruct((rows, 16, 2), np.float32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert working_bytes(4_000_000) - working_bytes(2_000_000) <= 16 * 2_000_000


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0, 2, 3000])
def test_derivatives_are_cumulants(scale, x64, rng):
    eta = rng.normal(size=(3, 2)) * scale
    statistics = truth.statistics(3).reshape(-1, 6)
    mean = truth.expectation(eta, statistics)
    centred = statistics - mean
    covariance = truth.expectation(eta, np.einsum("ni,nj->nij", centred, centred))
    for first in jax.jacfwd, jax.jacrev:
        assert_allclose(first(gvm.log_normalizer)(eta).ravel(), mean, atol=1e-11)
        for second in jax.jacfwd, jax.jacrev:
            hessian = jax.jit(second(first(gvm.log_normalizer)))(eta)
            assert_allclose(hessian.reshape(6, 6), covariance, atol=1e-11)
    skew = truth.expectation(eta, np.einsum("ni,nj,nk->nijk", *[centred] * 3))
    assert_allclose(jax.jit(jax.hessian(gvm.moments))(eta).reshape(6, 6, 6), skew, atol=1e-11)


@pytest.mark.parametrize("function", [gvm.mode, lambda eta: gvm.log_prob(eta, 0.4)])
@pytest.mark.slow
def test_gradients_match_finite_differences(function, x64, rng):
    truth.assert_derivative(function, rng.normal(size=(4, 3, 2)) * 3, rng)


@pytest.mark.slow
def test_derivatives_at_the_uniform_density(dtype):
    zero, tolerance = np.zeros((2, 2), dtype), 64 * np.finfo(dtype).eps
    hessian = jax.hessian(gvm.log_prob)(zero, 1.0).reshape(4, 4)
    assert_allclose(hessian, -np.eye(4) / 2, atol=tolerance)
    assert gvm.mode(zero) == 0
    assert not jax.grad(gvm.mode)(zero).any()


@pytest.mark.slow
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 2e9, 1e30])
def test_a_bad_row_is_nan_alone(bad, dtype, rng):
    eta = (rng.normal(size=(3, 5, 2)) * np.array([1, 1, 1e4])[:, None, None]).astype(dtype)
    spoiled = eta.copy()
    spoiled[1, 2, 1] = bad
    for function in (gvm.log_normalizer, gvm.moments, gvm.mode, _log_prob, _gradient):
        result = np.asarray(function(spoiled))
        assert np.isnan(result[1]).all()
        assert_allclose(result[::2], function(eta)[::2], rtol=1e-5, atol=1e-5)


def _log_prob(eta):
    return gvm.log_prob(eta, 0.3)


_gradient = jax.jit(jax.grad(lambda eta: gvm.log_normalizer(eta).sum()))


def test_the_limit_itself_is_computed(x64):
    eta = np.zeros((64, 2))
    eta[63, 0] = 1e9
    assert_allclose(gvm.log_normalizer(eta), 1e9 + np.log(2 * np.pi / 1e9) / 2, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("harmonics", [2, 5, 20])
def test_every_size_of_shared_grid_is_enough(harmonics, dtype, rng):
    for scale in np.geomspace(0.01, 1e4, 40):
        eta = scale * rng.normal(size=(1100, harmonics, 2))
        eta[::2, :-1] = 0  # the top harmonic alone is the worst case for aliasing
        eta[7] *= 30  # and one row is far sharper than the rest
        eta = eta.astype(dtype)
        picked = np.argsort(-np.linalg.norm(eta[:, -1], axis=-1))[:8]
        error = gvm.log_normalizer(eta)[picked] - truth.log_normalizer(
            eta[picked], 2**13 * (1 + int(scale**0.5 * harmonics) // 45)
        )
        assert (np.abs(error) < truth.bound(eta[picked], dtype) / 4).all()


@pytest.mark.slow
def test_vmap_and_scan(rng):
    eta = (rng.normal(size=(3, 4, 2, 2)) * np.logspace(0, 4, 4)[:, None, None]).astype("f4")
    expected, moments = gvm.log_normalizer(eta), gvm.moments(eta)
    assert_allclose(jax.vmap(jax.vmap(gvm.log_normalizer), 1, 1)(eta), expected, rtol=1e-5)
    assert_allclose(jax.vmap(jax.vmap(jax.grad(gvm.log_normalizer)))(eta), moments, atol=1e-4)

    def scanned(eta):
        return jax.lax.scan(
            lambda total, row: (total + gvm.log_normalizer(row).sum(), 0), 0.0, eta
        )[0]

    assert_allclose(jax.grad(scanned)(eta), moments, atol=1e-4)
    ones = np.ones_like(eta)
    second = jax.grad(lambda eta: jnp.vdot(jax.grad(scanned)(eta), ones))(eta)
    assert_allclose(second, jax.jvp(gvm.moments, (eta,), (ones,))[1], atol=1e-4)


@pytest.mark.slow
def test_shapes_and_types(x64):
    assert gvm.log_prob(np.ones((4, 1, 3, 2), "f4"), np.ones(5, "f4")).shape == (4, 5)
    assert gvm.log_prob(np.ones((3, 2), "f4"), 0.5).dtype == np.float32
    assert gvm.moments(np.ones((3, 2), "f2")).dtype == np.float32
    assert gvm.moments(np.zeros((0, 3, 2))).shape == (0, 3, 2)
    assert gvm.mode(np.zeros((0, 3, 2))).shape == (0,)
    assert gvm.mode([[-1, 0]]) == -np.pi


@pytest.mark.parametrize(
    "eta", [np.ones(2), np.ones((2, 3)), np.ones((0, 2)), np.ones((2, 2)) * 1j]
)
def test_bad_shapes_are_named(eta):
    with pytest.raises(ValueError, match="eta must"):
        gvm.log_normalizer(eta)


@pytest.mark.slow
def test_high_orders_are_right_in_little_memory(dtype, rng):
    eta = np.zeros((3, 2000, 2), dtype)
    eta[1], eta[2, [0, 1999]] = rng.normal(size=(2000, 2)) / 100, [[3000, 0], [0, 40]]
    f = np.fft.irfft(np.pad(eta @ [1, -1j], ((0, 0), (1, 0))), 2**20) * 2**19
    tracemalloc.start()
    log_z, mode = gvm.log_normalizer(eta), np.asarray(gvm.mode(eta))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e8  # a table of all cells and harmonics would take 5e8
    expected = scipy.special.logsumexp(f, axis=1) + np.log(2 * np.pi / 2**20)
    assert (np.abs(log_z - expected) < truth.bound(eta, dtype)).all()
    assert (truth.f_by_row(eta, mode) > f.max(axis=1) - truth.bound(eta, dtype)).all()


@pytest.mark.parametrize("function", [gvm.log_normalizer, gvm.mode, gvm.entropy])
def test_orders_past_the_limit_are_refused(function):
    with pytest.raises(ValueError, match="20000, and the limit is 4096"):
        function(np.zeros((20_000, 2)))


@pytest.mark.slow
@pytest.mark.parametrize("order", [3, 12])
def test_moments_of_mostly_unimodal_batches_match_brute_force(order, dtype, rng):
    """Such a batch is summed on short arcs, except for the rows with mass elsewhere."""
    k = np.arange(1, order + 1)
    for total in 150, 600, 3000:
        kappa = total * rng.dirichlet(np.full(order, 4), 400) * rng.uniform(0.5, 1, (400, 1))
        kappa[:12, ::2] *= np.geomspace(1e-4, 0.2, 12)[:, None]  # a second peak opposite the first
        kappa[12:18] *= np.geomspace(1e-4, 1e2, 6)[:, None]
        eta = kappa * np.exp(1j * (rng.uniform(-np.pi, np.pi, (400, 1)) * k))
        eta = (np.stack([eta.real, eta.imag], -1) + rng.normal(size=(400, order, 2))).astype(dtype)
        expected = truth.expectation(eta, truth.statistics(order, 2**15))
        log_z, gradient = jax.vmap(jax.value_and_grad(gvm.log_normalizer))(eta)
        assert (np.abs(log_z - truth.log_normalizer(eta, 2**15)) <= truth.bound(eta, dtype)).all()
        errors = np.abs(gradient - expected).max(axis=(1, 2))
        assert (errors <= truth.bound(eta, dtype)).all()
        if dtype == np.float32:  # In float64 the reference's own rounding is larger than this.
            assert np.median(errors) < 32 * np.finfo(dtype).eps
