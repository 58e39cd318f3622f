"""All three ways to the GBF, against references, identities and one another."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

from tests import truth
from tsa_jax import gbf

CASES = truth.references("gbf")


def padded(case):
    """(x, phase, kinds), with pure kinds padded by zeros so that few shapes need compiling."""
    if len(set(case["kinds"])) > 1:
        return np.array(case["x"]), np.array(case["phase"]), case["kinds"]
    room = (0, next(size for size in (2, 8, 32) if size >= len(case["x"])) - len(case["x"]))
    return np.pad(case["x"], room), np.pad(case["phase"], room), case["kinds"][0]


def unscaled(scaled):
    return scaled.values * jnp.exp(scaled.log_scale)[..., None]


@pytest.mark.slow
def test_all_orders_references(dtype):
    for case in CASES:
        x, phase, kinds = padded(case)
        orders = np.array(case["orders"])
        top = 2**16 if len(set(case["kinds"])) == 1 else int(np.abs(orders).max())
        values, log_scale = gbf.all_orders(
            x.astype(dtype), phase.astype(dtype), max_order=top, kinds=kinds
        )
        kept = np.abs(orders) <= top
        ours = np.asarray(values)[orders[kept] + top] * np.exp(float(log_scale) - case["log_peak"])
        exact = [
            0 if size is None else np.exp(size - case["log_peak"] + 1j * angle)
            for size, angle in zip(case["log_abs"], case["arg"], strict=True)
        ]
        bound = 16 * np.finfo(dtype).eps * (4 + np.abs(x).sum())
        assert np.abs(ours - np.array(exact)[kept]).max() <= bound, case["name"]


@pytest.mark.slow
def test_log_at_order_references(x64):
    refused = 0
    for case in CASES:
        x, phase, kinds = padded(case)
        logs = np.asarray(gbf.log_at_order(np.resize(case["orders"], 24), x, phase, kinds=kinds))
        assert len(case["orders"]) <= len(logs)
        for log, size, angle in zip(logs, case["log_abs"], case["arg"], strict=False):
            if size is None:
                assert log.real == -np.inf, case["name"]
            elif np.isnan(log):
                assert len(kinds) > 1, case["name"]
                refused += 1
            else:
                assert abs(np.expm1(log - size - 1j * angle)) < 1e-8, case["name"]
    assert refused < 0.02 * sum(len(case["orders"]) for case in CASES)


def test_a_far_tail_of_kind_j(dtype):
    log = gbf.log_at_order(1000, np.array([1000, -250], dtype), kinds="J")
    assert_allclose(
        np.exp(complex(log)), 2.9185939076571946e-42, rtol=1e-9 if dtype == np.float64 else 1e-3
    )


def test_log_at_order_refuses_what_it_cannot_compute(x64):
    x = np.array([[1, 2], [np.nan, 2], [np.inf, 0], [1e12, 0], [1, 2], [1, 2], [1e-40, 5]])
    logs = gbf.log_at_order([3, 3, 3, 3, 10**9, 0.5, 1], x)
    assert np.isfinite(logs[0])
    assert np.isnan(logs[1:]).all()


@pytest.mark.slow
@pytest.mark.parametrize("kinds", ["I", "JIJ"])
def test_log_at_order_derivatives(kinds, x64, rng):
    def parts(point):
        logs = gbf.log_at_order(np.array([-60, 0, 3, 200]), *point, kinds=kinds)
        return jnp.concatenate([logs.real, jnp.sin(logs.imag)])

    point = rng.normal(size=3) * 4, rng.normal(size=3)
    truth.assert_derivative(parts, point, rng)
    truth.assert_derivative(
        jax.jit(lambda p: jax.grad(lambda p: parts(p).sum())(p)[0]), point, rng, reverse=False
    )


@pytest.mark.parametrize("kinds", ["III", "JJJ", "IJI"])
def test_the_nested_sum_and_the_recurrence(kinds, x64, rng):
    xs, phases = rng.uniform(-3, 3, (2, 5, 3))
    results = np.asarray(unscaled(gbf.all_orders(xs, phases, max_order=12, kinds=kinds)))
    bessel = {"I": scipy.special.iv, "J": scipy.special.jv}
    second, third = np.array(list(itertools.product(range(-22, 23), repeat=2))).T
    n = np.arange(-9, 10)
    for x, phase, values in zip(xs, phases, results, strict=True):
        indices = n[:, None] - 2 * second - 3 * third, second, third
        terms = [
            bessel[kinds[m]](i, x[m]) * np.exp(1j * i * phase[m]) for m, i in enumerate(indices)
        ]
        assert_allclose(values[n + 12], (terms[0] * terms[1] * terms[2]).sum(axis=1), atol=1e-11)
        recurrence = sum(
            m
            * x[m - 1]
            / 2
            * (tau * values[n + 12 - m] + (1 if kind == "J" else -1) * values[n + 12 + m] / tau)
            for m, kind, tau in zip((1, 2, 3), kinds, np.exp(1j * phase), strict=True)
        )
        assert_allclose(n * values[n + 12], recurrence, atol=1e-11)


def test_a_spectrum_of_256_tones_keeps_its_power(dtype, rng):
    x, phase = (rng.normal(size=(2, 3, 256)) / [[[20]], [[1]]]).astype(dtype)
    values, log_scale = gbf.all_orders(x, phase, max_order=4000, kinds="J")
    assert not log_scale.any()
    assert_allclose(np.sum(np.abs(values) ** 2, axis=-1), 1, atol=100 * np.finfo(dtype).eps)
    few = gbf.all_orders(x, phase, max_order=2, kinds="J").values
    assert_allclose(few, values[:, 3998:4003], atol=100 * np.finfo(dtype).eps)


@pytest.mark.slow
def test_by_convolution_is_right_to_three_digits_or_nan(dtype, rng):
    x = (rng.normal(size=(300, 3)) * np.geomspace(1e-3, 1e5, 300)[:, None]).astype(dtype)
    phase = rng.uniform(-3, 3, (300, 3)).astype(dtype)
    x[-50:] = np.geomspace(1e3, 1e6, 50)[:, None] * [
        1,
        0,
        0,
    ]  # nothing cancels in these, but their tables run out
    values, log_scale = jax.device_get(gbf.by_convolution(x, phase, max_order=6))
    with jax.enable_x64(True):
        exact, exact_scale = jax.device_get(gbf.all_orders(x.astype(float), phase, max_order=6))
    answered = np.isfinite(log_scale)
    assert answered[:100].all()
    assert not answered[-1]
    assert np.isnan(values[~answered]).all()
    shift = np.abs(x[answered].astype(float)).sum(axis=1) - exact_scale[answered]
    error = np.abs(values[answered] * np.exp(shift)[:, None] - exact[answered])
    assert error.max() < 1e-3
    assert error[:100].max() < 1000 * np.finfo(dtype).eps
    assert np.isnan(gbf.by_convolution(np.array([50, -50], dtype), max_order=6).values).all()


@pytest.mark.slow
def test_by_convolution_has_the_gradient_of_all_orders(x64):
    def gradient(method):
        return jax.grad(lambda x: unscaled(method(x, max_order=3)).real.sum())(
            np.array([1.5, 0, -1])
        )

    assert_allclose(gradient(gbf.by_convolution), gradient(gbf.all_orders), atol=1e-10)


@pytest.mark.slow
def test_kind_j_is_answered_next_to_its_zeros_and_far_out(dtype):
    x = np.r_[1:3000:29, 172, 1e5, 3e5, scipy.special.jn_zeros(0, 50)].astype(dtype)
    found, x = (
        np.exp(np.asarray(gbf.log_at_order(0, x[:, None], kinds="J"), complex)),
        x.astype(float),
    )
    by_rounding = np.finfo(dtype).eps * (1 + x) * np.hypot(scipy.special.j0(x), scipy.special.j1(x))
    assert (np.abs(found - scipy.special.jv(0, x)) < 8 * by_rounding).all()
