import dataclasses

import jax
import numpy as np
import pytest
import scipy.ndimage
from numpy.testing import assert_allclose

import tsa_jax as tsa
from tests import truth


@pytest.mark.parametrize(("size", "planes"), [(4, None), (11, None), (16, None), (40, 30)])
def test_rotations_are_orthonormal_and_exact_for_a_quarter_turn(size, planes, dtype, rng):
    params = tsa.groups.rotations(size, planes=planes)
    basis = np.hstack([params.basis, params.lines])
    assert_allclose(basis.T @ basis, np.eye(basis.shape[1]), atol=1e3 * np.finfo(dtype).eps)
    x = (basis @ rng.normal(size=basis.shape[1])).reshape(size, size)
    turned = truth.turn(
        np.asarray(params.basis), np.pi / 2 * np.array(params.frequencies), x.ravel()
    )
    still = params.lines @ (x.ravel() @ params.lines)
    assert_allclose(turned + still, np.rot90(x).ravel(), atol=1e3 * np.finfo(dtype).eps)
    assert len(params.frequencies) == (planes or len(params.frequencies))


def test_rotations_find_angles_on_a_bright_background(rng):
    x = 100 + scipy.ndimage.gaussian_filter(rng.normal(size=(32, 20, 20)), (0, 1, 1))
    degrees = rng.uniform(-180, 180, 32)
    y = [
        scipy.ndimage.rotate(a, s, reshape=False, mode="nearest")
        for a, s in zip(x, degrees, strict=True)
    ]
    found = tsa.coupled.map_estimate(tsa.groups.rotations(20), x, np.array(y))
    assert np.degrees(truth.apart(found, np.radians(degrees))).max() < 0.5


@pytest.mark.parametrize("shape", [(7,), (3, 5), (3, 1, 5)])
def test_shifts_of_odd_sides_are_exact(shape, dtype, rng):
    x, steps = rng.normal(size=(2, *shape)).astype(dtype), np.arange(1, len(shape) + 1)
    moved = tsa.multiparameter.transform(tsa.groups.shifts(shape), 2 * np.pi * steps / shape, x)
    assert_allclose(moved, np.roll(x, steps, steps), atol=100 * np.finfo(dtype).eps)


@pytest.mark.slow
def test_shifts_of_even_sides_are_found_between_pixels():
    x, y, angle = tsa.datasets.shifted_noise(jax.random.key(0), count=5, shape=(6, 8), sigma=0)
    found = tsa.multiparameter.map_estimate(tsa.groups.shifts((6, 8)), x, y)
    assert truth.apart(found, angle).max() < 1e-4


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: tsa.groups.rotations(3), "size"),
        (lambda: tsa.groups.rotations(1000), "planes=8 or fewer"),
        (lambda: tsa.groups.rotations(8, planes=99), "at most"),
        (lambda: tsa.groups.shifts((2, 2)), "shape"),
        (lambda: tsa.groups.shifts(5, sigma=0), "sigma"),
    ],
)
def test_bad_requests_are_named(call, named):
    with pytest.raises(ValueError, match=named):
        call()


def test_examples_may_come_in_their_own_shape(tmp_path, rng):
    flat = tsa.uncoupled.Params(truth.orthonormal(rng, 12, 2), 0.5, np.zeros((2, 2)))
    tsa.save(tmp_path / "model", dataclasses.replace(flat, shape=(4, 3)))
    params, (x, y) = tsa.load(tmp_path / "model"), rng.normal(size=(2, 5, 4, 3))
    for function in tsa.uncoupled.posterior, tsa.orbits.distance, tsa.orbits.log_kernel:
        expected = function(flat, x.reshape(5, 12), y.reshape(5, 12))
        assert_allclose(function(params, x, y.reshape(5, 12)), expected, 1e-4, 1e-5)
    assert tsa.orbits.distance(params, x[0], y[0]).shape == ()
    assert jax.eval_shape(tsa.uncoupled.sample, jax.random.key(0), params, x)[0].shape == x.shape
    for wrong in x.mT, x[0, :3]:
        with pytest.raises(ValueError, match=r"or end in \(4, 3\)"):
            tsa.orbits.distance(params, wrong, wrong)
