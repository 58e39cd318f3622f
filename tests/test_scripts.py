"""Scripts run at a small size, and write what they promise."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests import truth

pytestmark = pytest.mark.slow


def run(script, *arguments, **environment):
    command = [sys.executable, truth.ROOT / script, *map(str, arguments)]
    finished = subprocess.run(
        command, capture_output=True, text=True, check=False, env=os.environ | environment
    )
    assert finished.returncode == 0, finished.stderr


def test_rotated_patches_trains_on_a_mesh(tmp_path):
    options = "--pairs=8000", "--size=8", "--planes=8", "--method", "optax", "pairs", "paper"
    run("experiments/rotated_patches.py", *options, "--output", tmp_path, JAX_NUM_CPU_DEVICES="3")
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["held_out"]["optax"]["clean_planes"] == 8
    for figures in results["held_out"].values():
        assert figures["median_angle_error_degrees"] < 3
    for curve in results["training_curves"].values():
        assert min(curve[-10:]) > curve[0]
    names = {path.name for path in tmp_path.glob("*.png")}
    assert names == {"filters.png", "posteriors.png", "training.png"}


def test_gbf_benchmark(tmp_path):
    run(
        "benchmarks/gbf.py",
        "--quick",
        "--only",
        "concentration",
        "all_orders",
        "--output",
        tmp_path / "gbf.json",
    )
    tables = json.loads((tmp_path / "gbf.json").read_text())["tables"]
    for row in tables["log_normalizer by total concentration"]:
        assert max(row["error"], row["grid_error"]) < 1e-4


def test_translations(tmp_path):
    run("experiments/translations.py", "--pairs=8000", "--shape", 5, 7, "--output", tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["distinct_fourier_modes"] == 17
    assert results["least_share_in_one_fourier_mode"] > 0.99
    errors = [results[name]["rms_error_pixels"] for name in ("map_estimate", "phase_correlation")]
    assert errors[0] < errors[1]
    assert len(list(tmp_path.glob("*.png"))) == 4
    gain = np.diff([results[f"held_out_log_likelihood_after_{n}"] for n in ("search", "optax")])
    assert gain > -0.05


def test_api_benchmark(tmp_path):
    run(
        "benchmarks/api.py",
        "--quick",
        "--only",
        "functions",
        "cli",
        "--output",
        tmp_path / "api.json",
    )
    tables = json.loads((tmp_path / "api.json").read_text())["tables"]
    assert max(row["gap"] for row in tables["functions in float32"]) < 1e-5
    assert tables["command line"][0]["case"] == "tsa --help"


def test_map_inference(tmp_path):
    run(
        "experiments/map_inference.py",
        "--pairs=200",
        "--size=8",
        "--planes=8",
        "--output",
        tmp_path,
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["diagonal_form_error"] < 1e-5
    assert results["methods"]["map_estimate"]["success_rate"] > 0.99


def test_hidden_cycles(tmp_path):
    run("experiments/hidden_cycles.py", "--only", "made", "--output", tmp_path)
    (row,) = json.loads((tmp_path / "results.json").read_text()).values()
    assert row["verdicts"] == ["structured"]
    assert row["errors"][0] < min(row["pca"], row["isomap"], 1.5 * row["supervised"])


def test_robustness_benchmark(tmp_path):
    run("benchmarks/robustness.py", "--quick", "--only", "alone", "--output", tmp_path / "out.json")
    (row,) = json.loads((tmp_path / "out.json").read_text())["tables"]["alone"]
    assert row["structured"]
    assert not row["failed"]


def test_cycles_benchmark(tmp_path):
    run("benchmarks/cycles.py", "--quick", "--only", "smoother", "--output", tmp_path / "out.json")
    tables = json.loads((tmp_path / "out.json").read_text())["tables"]
    assert max(row["gap"] for row in tables["smoother"]) < 1e-3


def test_tables_benchmark(tmp_path):
    run("benchmarks/tables.py", "--quick", "--only", "reading", "--output", tmp_path / "out")
    assert json.loads((tmp_path / "out").read_text())["tables"]["reading"][0]["gap"] == 0


def test_accelerator_benchmark(tmp_path):
    run("benchmarks/accelerator.py", "--quick", "--output", tmp_path / "out")
    tables = json.loads((tmp_path / "out").read_text())["tables"]
    (errors,) = tables["errors against the references"]
    assert max(errors["log_normalizer"], errors["moments"]) < 16
    assert tables["gvm.log_normalizer"][0]["gap"] < 1e-5
    for name in "coupled", "uncoupled":
        (row,) = tables[f"{name}: compute_loss with its gradient"]
        assert max(row["gap"], row["gradient_gap"]) < 1e-3
    assert tables["the paper's task"][0]["clean_planes"] == 8
