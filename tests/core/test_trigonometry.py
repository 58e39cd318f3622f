import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from tests import truth
from tsa_jax.core import trigonometry


def test_chords_are_right_to_rounding_at_every_scale(dtype, rng):
    angle = (rng.choice([-1, 1], 100_000) * 10 ** rng.uniform(-15, 15, 100_000)).astype(dtype)
    versine, sine = np.asarray(trigonometry.chord(trigonometry.tamed(jnp.asarray(angle))))
    exact, eps = angle.astype(np.longdouble), np.finfo(dtype).eps
    scale = np.minimum(np.abs(exact), 1)
    assert (np.abs(sine - np.sin(exact)) <= 4 * eps * scale).all()
    assert (
        np.abs(versine + 2 * np.sin(exact / 2) ** 2) <= 6 * eps * scale * np.minimum(scale, 1)
    ).all()
    assert np.isnan(trigonometry.chord(np.array([np.nan, np.inf], dtype))).all()


def test_arctan2(dtype, rng):
    y, x = (rng.normal(size=(2, 100_000)) * 10 ** rng.uniform(-8, 8, (2, 100_000))).astype(dtype)
    assert_allclose(trigonometry.arctan2(y, x), np.arctan2(y, x), rtol=3 * np.finfo(dtype).eps)
    y, x = np.array([[0, 1, 0, -1, np.nan], [1, 0, -1, 0, 1]], dtype)
    assert_array_equal(trigonometry.arctan2(y, x), np.arctan2(y, x))


def test_second_derivatives(x64, rng):
    def function(p):
        return trigonometry.arctan2(p[0], p[1]) * sum(trigonometry.chord(p[2]))

    truth.assert_derivative(jax.jit(jax.grad(function)), rng.normal(size=3), rng)


def test_wrap_is_exact_next_to_the_seam(dtype, rng):
    angle = (np.pi * (2 * rng.integers(-3000, 3000, 10_000) + 1)).astype(dtype)
    wrapped = np.asarray(trigonometry.wrap(angle))
    assert (np.abs(wrapped) <= dtype(np.pi)).all()
    assert_allclose(
        np.sin(wrapped), np.sin(angle.astype(np.longdouble)), atol=4 * np.finfo(dtype).eps
    )
