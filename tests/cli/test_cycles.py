import csv
import io
import json
import sys

import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_allclose

import tsa_jax as tsa
from tests import truth

GENES = [f"g{n}" for n in range(12)]


def write(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def parsed(text):
    rows = list(csv.DictReader(io.StringIO(text)))
    names = [row.pop("sample") for row in rows]
    return names, {key: np.array([row[key] for row in rows], float) for key in rows[0]}


@pytest.fixture
def day(run, rng):
    """Levels in two organs round the day, of which a few samples have their hour."""
    hours, organs = rng.permutation(64) * 24 / 64, ["liver", 7] * 32
    logs = 2 * np.cos((hours[:, None] - 2 * np.arange(12)) * np.pi / 12)
    levels = np.exp(logs + rng.normal(0, 0.3, logs.shape) + np.tile([[0], [3]], (32, 1)))
    names = ["=1+1", 'a, "b"', *(f"s{n}" for n in range(62))]
    known = [*hours[:8], *["", "NA"] * 28]
    rows = [[*about, *row] for *about, row in zip(names, organs, known, levels, strict=True)]
    write("day.csv", table := [["id", "organ", "hour", *GENES], *rows])
    return table, hours, levels


@pytest.mark.slow
def test_from_a_table_to_hours_a_model_and_a_figure(day, run, tmp_path):
    table, hours, _ = day
    options = "--log --groups organ --angles hour --period 24"
    out, err = run(f"cycle day.csv {options} -o m.npz --plot f.svg")
    names, fitted = parsed(out)
    assert "cycle found" in err
    assert names[:3] == ["'=1+1", 'a, "b"', "s0"]
    assert truth.apart(fitted["angle_in_period"] * np.pi / 12, hours * np.pi / 12).mean() < 0.12
    inside = (fitted["angle"] - fitted["low"]) % (2 * np.pi) / (fitted["high"] - fitted["low"])
    assert_allclose(np.median(inside), 0.5, atol=0.05)
    assert "Cycle found" in (tmp_path / "f.svg").read_text()

    write("across.csv", zip(*table, strict=True))
    assert run(f"cycle across.csv --samples-in-columns {options}").out == out
    write("shuffled.csv", [[row[0], *row[:2:-1], row[1]] for row in table])
    inferred = run("infer m.npz day.csv").out
    assert run("infer m.npz shuffled.csv").out == run("infer m.npz across.csv").out == inferred
    assert truth.apart(parsed(inferred)[1]["angle"], fitted["angle"]).max() < 0.1
    assert json.loads(run("info m.npz --json").out)["groups"] == [7, "liver"]
    assert "cycle found" in run("info m.npz").out
    run("plot m.npz -o drawn.png")
    write("fewer.csv", [row[:-1] for row in table])
    assert "lacks 1 of the 12 features: 'g11'" in run("infer m.npz fewer.csv", 1).err


@pytest.mark.slow
def test_no_cycle_is_status_3(run, rng):
    scipy.io.savemat("noise.mat", {"y": rng.normal(size=(12, 64)), "other": 1})
    out, err = run("cycle noise.mat:y --samples-in-columns -o m.npz", status=3)
    assert "NO CYCLE FOUND" in err
    assert parsed(out)[0] == [str(n) for n in range(64)]
    assert "do not trust" in run("infer m.npz noise.mat:y --samples-in-columns").err


@pytest.mark.slow
def test_a_sequence_is_smoothed_across_a_bad_row(run, rng):
    angles = np.cumsum(rng.normal(0.2, 0.05, 64))
    y = np.c_[np.cos(angles), np.sin(angles)] + rng.normal(0, 0.4, (64, 2))
    y[5] = np.nan
    np.save("y.npy", y)
    motion = tsa.sequences.Motion(0.2, drift=0.2)
    tsa.save("m.npz", tsa.cycle.Params(np.zeros(2), np.eye(2)[None], 0.4, motion=motion))
    smooth, alone = (parsed(run(f"infer m.npz y.npy {o}").out)[1] for o in ("", "--no-sequence"))
    assert np.flatnonzero(np.isnan(smooth["angle"])).tolist() == [5]
    errors = [np.nanmean(truth.apart(found["angle"], angles)) for found in (smooth, alone)]
    assert errors[0] < 0.7 * errors[1]
    run("plot m.npz y.npy -o f.png")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("day.csv", "row 2 (=1+1), column 2 (organ) holds 'liver'"),
        ("day.csv --groups organ", "row 10 (s6), column 3 (hour) is empty"),
        ("day.csv --groups organ --angles hour", "give their --period"),
        ("day.csv --groups Organ", "has no column 'Organ'"),
        ("day.csv --ignore organ --ignore hour --counts", "column 4 (g0) holds"),
        ("zero.csv --log", "row 3, column 2 (b) holds 0, but --log needs"),
        ("zero.csv --log --samples-in-columns", "row 3, column 2 (b) holds 0"),
        ("zero.csv --plot out.csv", "plot writes .png"),
        ("zero.csv -o zero.csv", "also uses that file"),
        ("total.csv", "row 6 (Sum), column 2 (a) starts a line of totals"),
        ("total.csv --ignore Sum", "at least 16, got 4"),
        ("total.csv --ignore sum", "no row or column 'sum'"),
        ("two.mat", "name one, as two.mat:NAME"),
        ("two.mat:s", "is a struct"),
        ("cut.mat", "not a whole MATLAB file"),
        ("book.xlsx", "save its sheet as CSV"),
    ],
)
def test_a_fault_is_one_line(line, named, day, run, tmp_path):
    write("zero.csv", [["a", "b"], [1, 2], [3, 0]])
    write("total.csv", [["", "a", "b"], *[["s", 1, 2]] * 4, ["Sum", 4, 8]])
    scipy.io.savemat("two.mat", {"s": {"y": day[2]}, "y": day[2]})
    (tmp_path / "cut.mat").write_text("MATLAB")
    out, err = run(f"cycle {line} --quiet", status=1)
    assert (out, err.count("\n")) == ("", 1)
    assert named in err


def test_a_missing_extra_gives_the_install_command(day, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert "pip install 'tsa-jax[tables]'" in run("cycle day.csv", status=1).err
