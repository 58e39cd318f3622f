import io
import json
import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import tsa_jax as tsa
from tests import truth
from tsa_jax.core import blocks


@pytest.fixture
def pairs(run, rng):
    """Small integers, which every type holds exactly."""
    params, x, y, _ = truth.planted(rng, (1, 2, 4), dimension=12, count=4000, sigma=0.1)
    x, y = (np.rint(20 * data).reshape(-1, 3, 4).astype("f4") for data in (x, y))
    np.save("x.npy", x)
    np.save("y.npy", y)
    tsa.save("true.npz", tsa.coupled.Params(params.basis, 2.0, params.prior, (1, 2, 4)))
    return x, y


@pytest.mark.slow
def test_from_pairs_to_angles_features_and_pictures(pairs, run):
    fitted = run("fit x.npy y.npy --planes 3 -o model.npz --json")
    assert json.loads(fitted.out)["frequencies"] == [1, 2, 4]
    assert "finding planes" in fitted.err
    assert run("info model.npz --json").out == fitted.out
    assert "group structure found" in run("info model.npz").out

    params, (x, y) = tsa.load("model.npz"), pairs
    answers = json.loads(run("infer model.npz x.npy y.npy --json").out)
    assert truth.apart(answers["angle"], tsa.coupled.map_estimate(params, x, y)).max() < 1e-5
    table = np.genfromtxt(
        io.StringIO(run("infer model.npz x.npy y.npy").out), delimiter=",", names=True
    )
    assert_allclose(table["log_likelihood"], answers["log_likelihood"], rtol=1e-8)
    assert run("infer model.npz x.npy y.npy -o out.npz --quiet") == ("", "")
    assert_allclose(np.load("out.npz")["posterior"], tsa.coupled.posterior(params, x, y), atol=1e-3)
    run("features model.npz x.npy -o out.npy")
    assert_allclose(np.load("out.npy"), tsa.invariants.features(params, x), rtol=1e-5)
    for options in "", "x.npy", "x.npy y.npy --row 7", "--kind curve", "--kind frequencies":
        run(f"plot model.npz {options} -o picture.png")
        with open("picture.png", "rb") as file:
            assert file.read(4) == b"\x89PNG"


@pytest.mark.slow
def test_files_as_numpy_users_save_them_give_one_model(pairs, run):
    run("fit x.npy y.npy --planes 3 -o clean.npz")
    variants = {
        "integers": lambda a: a.astype("i2"),
        "half": lambda a: a.astype("f2"),
        "big_endian_double": lambda a: a.astype(">f8"),
        "fortran": np.asfortranarray,
        "channels": lambda a: a.reshape(-1, 3, 2, 2),
    }
    for name, change in variants.items():
        np.savez_compressed("both.npz", before=change(pairs[0]), other=[1])
        np.save(name, change(pairs[1]))
        run(f"fit both.npz:before {name}.npy --planes 3 -o model.npz")
        assert_array_equal(tsa.load("model.npz").basis, tsa.load("clean.npz").basis)
        assert run(f"features model.npz {name}.npy").out == run("features clean.npz y.npy").out


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("fit gone.npy y.npy", "gone.npy: No such file"),
        ("fit empty.npy y.npy", "empty.npy is empty"),
        ("fit cut.npy y.npy", "cut.npy is truncated"),
        ("fit table.dat y.npy", "table.dat is not a NumPy"),
        ("fit objects.npy y.npy", "objects.npy holds Python objects"),
        ("fit words.npy y.npy", "words.npy must hold real numbers"),
        ("fit x.npy nan.npy", "nan.npy has a non-finite value (NaN or infinity) in row 17"),
        ("fit x.npy short.npy", "short.npy has shape (9, 3, 4)"),
        ("fit both.npz y.npy", "name one, as both.npz:NAME"),
        ("fit both.npz:z y.npy", "no member 'z'"),
        ("fit x.npy y.npy --steps 5", "--steps does not apply"),
        ("fit x.npy y.npy -o gone/model.npz", "cannot write gone/model.npz"),
        ("fit x.npy y.npy -o ./y.npy", "also uses that file"),
        ("infer x.npy x.npy y.npy", "x.npy is not a tsa_jax model"),
        ("infer true.npz x.npy short.npy", "short.npy has shape"),
        ("infer true.npz x.npy y.npy -o out.npy", "infer writes .npz, .csv, .tsv, .json"),
        ("fit x.npy y.npy -o model.csv", "a model is an .npz"),
        ("fit x.npy y.npy --angles degrees.npy", "Convert degrees"),
        ("plot true.npz nan.npy --row 17", "row 17 has a non-finite"),
        ("features true.npz both.npz:b", "examples of shape (12,)"),
        ("plot true.npz --kind curve", "no single curve"),
    ],
)
def test_a_fault_is_one_line_and_changes_no_file(line, named, pairs, run, tmp_path):
    x, y = pairs
    (tmp_path / "empty.npy").touch()
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-5])
    (tmp_path / "table.dat").write_text("1,2\n3,4\n")
    (tmp_path / "out").write_text("earlier work")
    np.savez("both.npz", a=x, b=y[:, :2])
    y[17, 1, 1] = np.nan
    arrays = {
        "objects": np.array([{}]),
        "words": [["a"]],
        "nan": y,
        "short": x[:9],
        "degrees": np.linspace(-180, 180, len(x)),
    }
    for name, array in arrays.items():
        np.save(name, array)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    line += " --planes 3" * line.startswith("fit") + " -o out" * (" -o " not in line)
    out, err = run(line + " --quiet" * line.startswith("infer"), status=1)
    assert out == ""
    assert err.count("\n") == 1
    assert named in err
    assert "training" not in err.replace("training pairs", "")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_help_imports_neither_jax_nor_numpy():
    command = [os.path.join(os.path.dirname(sys.executable), "tsa"), "--help"]
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    assert "features" in done.stdout
    assert not {"jax", "numpy"} & set(done.stderr.split())


def test_bad_rows_are_nan_and_counted(pairs, run):
    x, y = (data[:4].copy() for data in pairs)
    y[1, 0, 0], y[3] = np.nan, 1e20
    np.savez("few.npz", x=x, y=y)
    out, err = run("infer true.npz few.npz:x few.npz:y --quiet --json")
    assert "2 of 4 rows are NaN, from row 1" in err
    answers = json.loads(out, parse_constant=pytest.fail)
    assert answers["angle"][1::2] == answers["log_likelihood"][1::2] == [None, None]
    expected = tsa.coupled.map_estimate(tsa.load("true.npz"), x.reshape(4, 12), y.reshape(4, 12))
    assert_allclose(answers["angle"][::2], expected[::2], atol=1e-5)
    assert "1 of 4 rows" in run("features true.npz few.npz:y --quiet").err


def test_the_extension_decides_the_format(pairs, run, monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK", 12 * 1024)
    expected = tsa.invariants.features(tsa.load("true.npz"), pairs[0].reshape(-1, 12))
    for suffix, read in {
        "CSV": lambda path: np.loadtxt(path, delimiter=",", skiprows=1),
        "tsv": lambda path: np.loadtxt(path, delimiter="\t", skiprows=1),
        "npy": np.load,
        "json": lambda path: json.loads(pathlib.Path(path).read_text())["features"],
        "npz": lambda path: np.load(path)["features"],
    }.items():
        run(f"features true.npz x.npy -o out.{suffix}")
        assert_allclose(read(f"out.{suffix}"), expected, rtol=1e-5)


def test_tables_and_matlab_files_give_what_arrays_do(pairs, run):
    x, names = pairs[0].reshape(-1, 12), list("abcdefghijkl")
    tsa.save("named.npz", tsa.load("true.npz"), notes={"features": names})
    np.savetxt("x.tsv", x[:, ::-1], "%g", "\t", header="\t".join(names[::-1]), comments="")
    scipy.io.savemat(
        "x.mat", {"dense": pairs[0], "sparse": scipy.sparse.csc_array(x.astype(float))}
    )
    for source in "x.tsv", "x.mat:dense", "x.mat:sparse":
        assert run(f"features named.npz {source}").out == run("features true.npz x.npy").out


@pytest.mark.parametrize(
    "notes",
    [
        {"shape": 2},
        {"shape": [5, "a"], "report": []},
        {"shape": [-3, -4], "report": {"coherence": 1}},
        {"shape": [7], "report": {"coherence": [], "curve": {}, "held_out": 1e999}},
    ],
)
def test_anyones_notes_are_no_obstacle(notes, pairs, run):
    tsa.save("noted.npz", tsa.load("true.npz"), notes=notes)
    assert run("info noted.npz").out == run("info true.npz").out
    assert json.loads(run("info noted.npz --json").out, parse_constant=pytest.fail)["shape"] == [12]
    assert "no single curve" in run("plot noted.npz --kind curve -o out.png", status=1).err


@pytest.mark.slow
def test_no_group_is_status_3_and_float64_is_obeyed(pairs, run):
    np.save("reversed.npy", pairs[1][::-1])
    line = "fit x.npy reversed.npy --planes 2 --model uncoupled --steps 50 --float64 -o f.npz"
    assert "no group structure" in run(line, status=3).err
    assert tsa.load("f.npz").basis.dtype == np.float64


def test_an_interrupt_that_an_import_would_swallow_stops_the_command():
    program = """
import signal, sys
from tsa_jax.cli import main

class Swallowing:
    def find_spec(self, name, *_):
        if name == "jax":
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                pass

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Swallowing())
main(["info", "model.npz"])
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stderr) == (130, "tsa: error: interrupted\n")
