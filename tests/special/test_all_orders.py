import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

from tests import truth
from tsa_jax import gbf, gvm


def unscaled(x, phase=None, **options):
    values, log_scale = gbf.all_orders(x, phase, **options)
    return values * jnp.exp(log_scale)[..., None]


@pytest.mark.parametrize(("kind", "bessel"), [("I", scipy.special.ive), ("J", scipy.special.jv)])
def test_one_variable_is_a_bessel_function(kind, bessel, dtype):
    x, eps = np.array([0, 1e-3, -7, 300, 1e5], dtype)[:, None], np.finfo(dtype).eps
    values, log_scale = gbf.all_orders(x, max_order=3, kinds=kind)
    exact = bessel(np.arange(-3, 4), x.astype(float))
    scale = exact[:, 3:4] if kind == "I" else 1
    # Rounding in the winding phase averages out, and so stays far below the values at 1e5.
    tolerance = eps * (16 if kind == "I" else 64 + 4 * np.sqrt(np.abs(x)))
    assert (tolerance < 0.1 * np.abs(exact / scale).max(axis=1, keepdims=True)).all()
    assert (np.abs(values - exact / scale) <= tolerance).all()
    expected = np.log(scale) + np.abs(x.astype(float)) * (kind == "I")
    assert (np.abs(log_scale[:, None] - expected) <= 2 * eps * (4 + np.abs(x))).all()


def test_orders_are_the_moments_of_the_distribution(x64, rng):
    kappa, mu = rng.uniform(0, 30, 4), rng.uniform(-np.pi, np.pi, 4)
    eta = kappa[:, None] * np.c_[np.cos(mu), np.sin(mu)]
    values, log_scale = gbf.all_orders(kappa, -mu, max_order=4)
    assert_allclose(log_scale + np.log(2 * np.pi), gvm.log_normalizer(eta), atol=1e-12)
    moments = truth.expectation(eta, truth.statistics(4)) @ [1, 1j]
    assert_allclose(values[3::-1], moments, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("kinds", ["I", "J", "IJI"])
@pytest.mark.parametrize("scale", [0, 2])
def test_derivatives_match_finite_differences(kinds, scale, x64, rng):
    def outputs(arguments):
        values, log_scale = gbf.all_orders(*arguments, max_order=4, kinds=kinds)
        return jnp.concatenate([values.real, values.imag, log_scale[None]])

    def total(arguments):
        return jnp.abs(unscaled(*arguments, max_order=2, kinds=kinds) - 2).sum()

    point = rng.normal(size=3) * scale, rng.normal(size=3)
    truth.assert_derivative(outputs, point, rng)
    truth.assert_derivative(
        jax.jit(lambda p: jnp.concatenate(jax.grad(total)(p))), point, rng, reverse=kinds == "J"
    )


@pytest.mark.parametrize("kinds", ["I", "J", "JI"])
@pytest.mark.slow
def test_a_bad_row_is_nan_alone(kinds):
    x = np.array([[1, 2], [np.nan, 0], [0, np.inf], [1e12, 0], [0, 1e30]], "f4")
    evaluate = functools.partial(gbf.all_orders, max_order=2, kinds=kinds)
    values, log_scale = evaluate(x)
    assert np.isnan(values[1:]).all()
    assert np.isnan(log_scale[1:]).all()
    assert_allclose(values[0], evaluate(x[0]).values, atol=1e-6)
    assert_allclose(jax.vmap(evaluate)(x).values, values, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"x": 1.0}, "x must"),
        ({"phase": np.ones(3)}, "phase must"),
        ({"max_order": -1}, "max_order"),
        ({"max_order": 2.5}, "max_order"),
        ({"kinds": "IJI"}, "kinds"),
        ({"kinds": "K"}, "kinds"),
    ],
)
def test_bad_arguments_are_named(arguments, named):
    with pytest.raises(ValueError, match=named):
        gbf.all_orders(**{"x": np.ones(2), "max_order": 1} | arguments)
