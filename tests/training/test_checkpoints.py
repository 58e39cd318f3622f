import functools
import itertools
import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tsa_jax as tsa
from tests import truth
from tsa_jax.learning.runtime.pairs import Pairs
from tsa_jax.training.checkpoint import Checkpoint
from tsa_jax.training.sharding import ProcessGroup

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("fit", "done"),
    [
        pytest.param(
            functools.partial(tsa.fit_coupled, learn_prior=True), 50, marks=pytest.mark.slow
        ),
        (functools.partial(tsa.fit_uncoupled, steps=300), 200),
    ],
    ids=["coupled", "uncoupled"],
)
@pytest.mark.slow
def test_a_killed_fit_resumes_to_the_same_bits(fit, done, tmp_path, monkeypatch, rng):
    _, x, y, _ = truth.planted(rng, (1, 2, 4), dimension=13, count=20_000)
    fit, path = functools.partial(fit, planes=3, progress=False), tmp_path / "run.npz"
    params, report = fit(KEY, x, y)

    with monkeypatch.context() as patch:
        patch.setattr(Pairs, "batches", dying_at(path, done))
        with pytest.raises(KeyboardInterrupt):
            fit(KEY, x, y, checkpoint=path, checkpoint_every=0)
    assert steps_in(path) == done
    assert tsa.load(path).basis.shape == (13, 6)
    monkeypatch.setattr("tsa_jax.learning.run.Learner", None)  # the search is not repeated
    for _ in range(2):
        resumed, second_report = fit(KEY, x, y, checkpoint=path)
        jax.tree.map(assert_array_equal, resumed, params)
        assert_array_equal(second_report.curve, report.curve)
        assert str(second_report) == str(report)
        jax.tree.map(assert_array_equal, tsa.load(path), params)

    kept = path.read_bytes()
    changed = y.copy()
    changed[1] = y[2]  # Row 1 is not held out.
    for other in (jax.random.key(1), x, y), (KEY, y, x), (KEY, x, changed):
        with pytest.raises(ValueError, match="not a checkpoint of this fit"):
            fit(*other, checkpoint=path)
    with pytest.raises(OSError, match="cannot write"):
        fit(KEY, x, y, checkpoint=tmp_path / "missing" / "run.npz")
    assert path.read_bytes() == kept


@pytest.mark.slow
def test_a_finished_search_is_not_repeated(tmp_path, monkeypatch, rng):
    _, x, y, _ = truth.planted(rng, (1, 2, 4), dimension=13, count=20_000)
    fit = functools.partial(tsa.fit_coupled, KEY, x + 3, y + 3, checkpoint=tmp_path / "run.npz")
    params, report = fit()
    monkeypatch.setattr("tsa_jax.learning.run.Learner", None)
    resumed, second_report = fit()
    jax.tree.map(assert_array_equal, resumed, params)
    jax.tree.map(assert_array_equal, vars(second_report), vars(report))


def dying_at(path, done, batches=Pairs.batches):
    def dying(*arguments):
        if path.exists() and steps_in(path) >= done:
            raise KeyboardInterrupt
        return batches(*arguments)

    return dying


def steps_in(path):
    return tsa.load_notes(path)["steps_done"]


START = tsa.coupled.Params(np.eye(5, 4), 0.5, np.zeros((2, 2)), (1, 2))
RELEASED = {
    "coupled": functools.partial(tsa.fit_coupled, KEY, planes=2),
    "multiparameter": functools.partial(tsa.fit_multiparameter, KEY, planes=2, parameters=1),
    "uncoupled": functools.partial(tsa.fit_uncoupled, KEY, planes=2, steps=200),
}


def stored_run(name, folder):
    """A copy of a checkpoint of version 1, which opens as a model, and the pairs that made it."""
    stored = truth.ROOT / "tests" / "references"
    path = pathlib.Path(shutil.copy(stored / f"{name}_checkpoint_v1.npz", folder))
    with np.load(stored / "checkpoint_pairs.npz") as pairs, np.load(path) as old:
        assert_array_equal(tsa.load(path).basis, old["basis"])
        return path, pairs["x"], pairs["y"]


@pytest.mark.slow
def test_fit_params_refuses_a_checkpoint_of_version_1_but_starts_from_it(tmp_path):
    path, x, y = stored_run("params", tmp_path)
    contents = path.read_bytes()
    with pytest.raises(ValueError, match="as the params of fit_params"):
        tsa.fit_params(KEY, START, x, y, steps=200, checkpoint=path, progress=False)
    assert path.read_bytes() == contents
    params, report = tsa.fit_params(KEY, tsa.load(path), x, y, steps=200, progress=False)
    assert_allclose(params.basis @ params.basis.T, np.diag([1, 1, 1, 1, 0]), atol=0.1)
    assert report.structured


def test_a_checkpoint_refuses_a_change_in_any_row(tmp_path, rng):
    data = list(rng.normal(size=(2, 60, 5)))

    def open_checkpoint(arrays):
        return Checkpoint(tmp_path / "run.npz", 0, ProcessGroup(), arrays, settings=())

    open_checkpoint(data).write(START)
    assert open_checkpoint([np.asfortranarray(array) for array in data]).model is not None
    for side, row in itertools.product(range(2), range(60)):
        changed = [array.copy() for array in data]
        changed[side][row, row % 5] *= 1 + 1e-15
        with pytest.raises(ValueError, match="not a checkpoint of this fit"):
            open_checkpoint(changed)


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASED)
def test_a_search_refuses_a_checkpoint_of_version_1_but_starts_from_it(name, tmp_path):
    path, x, y = stored_run(name, tmp_path)
    kept = path.read_bytes()
    with pytest.raises(ValueError, match="as start="):
        RELEASED[name](x, y, checkpoint=path)
    assert path.read_bytes() == kept
    params, report = RELEASED[name](x, y, start=tsa.load(path), progress=False)
    assert_allclose(params.basis @ params.basis.T, np.diag([1, 1, 1, 1, 0]), atol=0.1)
    assert report.structured


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.noisy_sgd(1e-4, eta=1e-6, key=0),
        optax.adam(0.01, mu_dtype=jnp.bfloat16),
    ],
    ids=["line search", "random key", "bfloat16"],
)
def test_any_optimiser_trains_and_resumes(optimizer, dtype, tmp_path, monkeypatch, rng):
    true, x, y, _ = truth.planted(rng, (1, 2), dimension=4, count=600)
    start, path = tsa.uncoupled.Params(true.basis, 1.0, np.zeros((2, 2))), tmp_path / "run.npz"
    fit = functools.partial(tsa.fit_params, KEY, start, x, y, optimizer=optimizer, steps=120)
    params, _ = fit()
    assert_allclose(params.sigma, 0.2, rtol=0.1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Pairs, "batches", dying_at(path, 50))
        fit(checkpoint=path, checkpoint_every=0)
    jax.tree.map(assert_array_equal, fit(checkpoint=path)[0], params)
