import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import tsa_jax as tsa
from tests import truth
from tsa_jax.interop import InvariantFeatures


class WithFixedGroup(InvariantFeatures):
    """The checks fit dozens of tiny arrays of every width, which is no test of the learning."""

    def _learn(self, X, y):
        return tsa.coupled.Params(np.eye(X.shape[1], 2), 1.0, np.zeros((1, 2)), (1,)), None


def test_estimator_checks():
    results = check_estimator(WithFixedGroup(pairs=np.roll), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.slow
def test_a_grid_search_over_a_pipeline_classifies_orbits(rng):
    true, x, y, _ = truth.planted(rng, (1, 2, 4), dimension=13, count=20_000)
    labels = rng.integers(8, size=200)
    turns = np.outer(rng.uniform(-3, 3, 200), true.frequencies)
    examples = truth.turn(true.basis, turns, x[labels]) + 0.05 * rng.normal(size=(200, 13))
    pipeline = make_pipeline(InvariantFeatures(3, pairs=(x, y)), KNeighborsClassifier(1))
    search = GridSearchCV(pipeline, {"invariantfeatures__phases": [False, True]}, cv=2)
    assert search.fit(examples, labels).best_score_ > 0.97
    revived = pickle.loads(pickle.dumps(search.best_estimator_))
    assert_array_equal(
        revived[0].transform(examples), search.best_estimator_[0].transform(examples)
    )

    on_pairs = InvariantFeatures(3).fit(x, y)
    assert on_pairs.params_.frequencies == (1, 2, 4)
    assert on_pairs.score(x[:99], y[:99]) > on_pairs.score(x[:99], y[1:100]) + 10
    with pytest.raises(ValueError, match="give pairs="):
        InvariantFeatures(3).fit(examples, labels)


def test_no_argument_is_ignored(rng, monkeypatch):
    true, x, y, _ = truth.planted(rng, (1, 2), dimension=4, count=99)
    monkeypatch.setattr(
        "tsa_jax.learning.fit.fit_multiparameter", lambda *_, parameters, **__: (true, parameters)
    )
    assert InvariantFeatures(2, parameters=3).fit(x, y).report_ == 3
    with pytest.raises(ValueError, match="does not apply"):
        InvariantFeatures(2, model="coupled", parameters=3).fit(x, y)
    with pytest.raises(ValueError, match="as many rows"):
        InvariantFeatures(params=true).fit(x).score(x[:2], y)
