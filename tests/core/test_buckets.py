import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tsa_jax import gvm
from tsa_jax.core.buckets import bucketed


@pytest.fixture
def scaled():
    @bucketed(x=1, factor=0)
    @jax.jit
    def function(x, factor):
        shapes.append(x.shape)
        return x.sum(axis=-1) * factor

    return function, (shapes := [])


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_near_sizes_share_a_program_and_keep_their_rows(place, scaled, rng):
    function, shapes = scaled
    for rows in 9, 13, 16:
        x, factor = rng.normal(size=(rows, 3)), rng.normal(size=rows)
        assert_allclose(function(place(x), factor=place(factor)), x.sum(1) * factor, 1e-4)
    assert shapes == [(16, 3)]


def test_traced_large_and_nested_batches_are_not_padded(scaled):
    function, shapes = scaled
    jax.jit(function)(np.ones((5, 3)), np.ones(5))
    function(np.ones((5000, 3)), np.ones(()))
    function(np.ones((5, 5, 3)), np.ones(5))
    assert function(np.ones((0, 3)), np.ones(0)).shape == (0,)
    assert shapes == [(5, 3), (5000, 3), (5, 5, 3), (0, 3)]


def test_an_error_names_the_shape_that_was_given():
    with pytest.raises(ValueError, match=r"got \(5, 3, 4\)"):
        gvm.log_normalizer(np.ones((5, 3, 4)))
