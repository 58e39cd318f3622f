import dataclasses
import os

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tsa_jax as tsa
from tests import truth

STORED = truth.ROOT / "tests" / "references"


def models(dtype):
    basis, prior = np.eye(5, 4, dtype=dtype)[::-1], np.arange(6, dtype=dtype).reshape(3, 2) / 7
    return {
        "uncoupled": tsa.uncoupled.Params(basis, 0.1, prior[:2]),
        "coupled": tsa.coupled.Params(basis, dtype(0.3), prior, (3, -1), dtype(1.5)),
        "multiparameter": tsa.multiparameter.Params(
            basis, 0.1, prior, ((1, 0), (2, -1)), harmonics=((0, 1), (1, 0), (2, -1))
        ),
    }


def assert_same(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    jax.tree.map(assert_array_equal, first, second)
    assert first.basis.dtype == second.basis.dtype


@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_every_digit_comes_back_in_either_mode(precision, dtype, tmp_path):
    for params in models(precision).values():
        tsa.save(tmp_path / "model", params, notes={"data": "digits\n\u00e9"})
        assert_same(tsa.load(tmp_path / "model"), params)
    assert tsa.load_notes(tmp_path / "model") == {"data": "digits\n\u00e9"}
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize("name", models(np.float32))
def test_version_1_still_opens(name):
    assert_same(tsa.load(STORED / f"{name}_v1.npz"), models(np.float32)[name])


def test_no_damage_passes_for_a_model(tmp_path, rng):
    whole, path = (STORED / "coupled_v1.npz").read_bytes(), tmp_path / "model.npz"
    for length in range(0, len(whole), 37):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"model.npz is (empty|truncated)"):
            tsa.load(path)
    for place in rng.choice(len(whole), 400, replace=False):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :])
        try:
            assert_same(tsa.load(path), models(np.float32)["coupled"])
        except ValueError as error:
            assert "model.npz" in str(error)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"tsa_jax": 3}, "version 3.*upgrade"),
        ({"tsa_jax": None}, "not a tsa_jax model"),
        ({"basis": None}, "not a valid.*basis"),
        ({"sigma": np.nan}, "not a valid.*finite"),
        ({"prior": np.array([{}])}, "Python objects"),
    ],
)
def test_foreign_and_newer_files_are_named(change, named, tmp_path):
    with np.load(STORED / "coupled_v1.npz") as archive:
        members = {name: a for name, a in (dict(archive) | change).items() if a is not None}
    np.savez(tmp_path / "model.npz", **members)
    with pytest.raises(ValueError, match=named):
        tsa.load(tmp_path / "model.npz")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path, params = tmp_path / "model.npz", models(np.float32)["coupled"]
    tsa.save(path, params)
    with pytest.raises(ValueError, match="finite"):
        tsa.save(path, dataclasses.replace(params, sigma=np.nan))
    with pytest.raises(OSError, match="not a regular file"):
        tsa.save(tmp_path, params)

    def disk_full(_):
        raise OSError("No space left")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        tsa.save(path, dataclasses.replace(params, sigma=9.0))
    assert_allclose(tsa.load(path).sigma, 0.3)
    assert os.listdir(tmp_path) == ["model.npz"]


def test_a_skewed_basis_is_not_saved_and_one_stored_earlier_opens_with_a_warning(tmp_path):
    params = models(np.float32)["coupled"]
    with pytest.raises(ValueError, match="orthonormal"):
        tsa.save(tmp_path / "model.npz", dataclasses.replace(params, basis=2 * params.basis))
    with np.load(STORED / "coupled_v1.npz") as archive:
        np.savez(tmp_path / "model.npz", **dict(archive) | {"basis": 2 * params.basis})
    with pytest.warns(UserWarning, match="wrong answers.*retract"):
        assert_array_equal(tsa.load(tmp_path / "model.npz").basis, 2 * params.basis)


@pytest.mark.parametrize("refused", ["chmod", "replace"])
def test_saving_over_a_file_needs_neither_modes_nor_renaming(refused, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Access is denied")

    tsa.save(path := tmp_path / "model.npz", models(np.float32)["coupled"])
    monkeypatch.setattr(os, refused, refuse)
    tsa.save(path, params := models(np.float32)["uncoupled"])
    assert_same(tsa.load(path), params)
    assert os.listdir(tmp_path) == ["model.npz"]
