import dataclasses
import itertools
import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tsa_jax as tsa
from tests import truth
from tsa_jax import bessel, coupled, multiparameter, uncoupled, von_mises

U = uncoupled.Params(np.eye(2), 1.0, np.zeros((1, 2)))
C = coupled.Params(np.eye(2), 1.0, np.zeros((1, 2)), (1,))
M = multiparameter.Params(np.eye(2), 1.0, np.zeros((1, 2)), ((1, 1),))
MASKED = np.ma.masked_equal(np.r_[-999.0, np.arange(119)].reshape(60, 2), -999)


@pytest.mark.parametrize(
    "call",
    [
        lambda a: von_mises.fit(a),
        lambda a: von_mises.fit(a.data, weights=a),
        lambda a: von_mises.fit(list(a)),
        lambda a: uncoupled.posterior(U, a.data, y=a),
        lambda a: uncoupled.posterior(dataclasses.replace(U, prior=a[:1]), a.data, a.data),
        lambda a: tsa.stiefel.retract(a),
        lambda a: tsa.orbits.nearest(U, a, a.data, k=1),
        lambda a: tsa.datasets.shift(a, np.ones((60, 1))),
        lambda a: tsa.interop.GeneralizedVonMises(a[:, None]),
        lambda a: tsa.interop.InvariantFeatures(params=U).fit(a),
    ],
)
def test_a_mask_is_refused_even_once_the_call_is_compiled(call):
    call(np.ma.array(MASKED.data % 3))
    with pytest.raises(ValueError, match="masked"):
        call(MASKED)


def test_fits_refuse_a_mask():
    with pytest.raises(ValueError, match="y has masked"):
        tsa.fit_coupled(jax.random.key(0), MASKED.data, MASKED, planes=1)


@pytest.mark.parametrize(
    "x",
    [
        5 * 10**9,
        [5 * 10**9],
        np.array(5 * 10**9),
        np.uint64(5 * 10**9),
        np.array([5e9], ">f8"),
        np.longdouble(5e9),
        [10**30],
    ],
)
def test_wide_and_foreign_numbers_keep_their_value(x, dtype):
    exact = np.array(x, float)
    expected = exact - np.log(2 * np.pi * exact) / 2
    assert_allclose(bessel.log_i0(x), expected, rtol=max(np.finfo(dtype).eps, 1e-14))


def test_wide_integers_inside_a_model_keep_their_value():
    params = dataclasses.replace(U, sigma=2**33, prior=np.array([[2**33, 0]]))
    assert_allclose(uncoupled.posterior(params, [2**33, 0], [0, 2**33]), [[2**33, 1]], rtol=1e-6)


@pytest.mark.parametrize("name", ["posterior", "log_marginal", "map_estimate", "transform"])
def test_another_models_params_are_refused(name):
    own = {uncoupled: U, coupled: C, multiparameter: M}
    for module, other in itertools.permutations(own, 2):
        with pytest.raises(ValueError, match=f"got {other.__name__.rpartition('.')[2]}.Params"):
            getattr(module, name)(own[other], np.ones(2), np.ones(2))
    with pytest.raises(ValueError, match="a model's Params, got dict"):
        tsa.invariants.features({}, np.ones(2))


@pytest.mark.parametrize(
    ("given", "named"), [("1", "real numbers"), ([[1], [1, 2]], "not an array")]
)
def test_what_is_no_array_is_named(given, named):
    with pytest.raises(ValueError, match=f"x .*{named}"):
        bessel.log_i0(given)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (uncoupled.posterior, (U, np.ones(2), np.ones(2))),
        (coupled.posterior, (C, np.ones(2), np.ones(2))),
        (multiparameter.posterior, (M, np.ones(2), np.ones(2))),
        (von_mises.fit, (np.arange(3.0),)),
    ],
)
def test_functions_survive_export(function, arguments):
    arguments = truth.cast(arguments, np.float32)
    revived = jax.export.deserialize(jax.export.export(function)(*arguments).serialize())
    jax.tree.map(assert_allclose, revived.call(*arguments), function(*arguments))


@pytest.mark.parametrize("function", [tsa.von_mises.log_normalizer, tsa.gvm.log_normalizer])
def test_staging_a_transformed_function_keeps_the_transformation(function):
    eta = np.ones((2,) if function is tsa.von_mises.log_normalizer else (3, 2), np.float32)
    assert jax.jit(jax.grad(function)).eval_shape(eta).shape == eta.shape
    assert jax.jit(jax.grad(function)).lower(eta).out_info.shape == eta.shape
    assert function.lower(eta).out_info.shape == ()
    assert pickle.loads(pickle.dumps(function)) is function
