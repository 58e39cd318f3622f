import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tsa_jax as tsa
from tests import truth
from tests.training import fit_process


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cuts", "devices"), [([], 4), ([7001], 1)], ids=["4 devices", "2 processes"]
)
def test_a_shared_fit_matches_one_device(cuts, devices, tmp_path, rng):
    _, x, y, _ = truth.planted(rng, (1, 2, 4), dimension=13, count=20_000)
    for rank, part in enumerate(np.split(np.stack([x, y]), cuts, axis=1)):
        np.savez(tmp_path / f"part_{rank}", x=part[0], y=part[1])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    members = [
        subprocess.Popen(
            [
                sys.executable,
                fit_process.__file__,
                *map(str, (rank, len(cuts) + 1, devices, port, tmp_path)),
            ],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(len(cuts) + 1)
    ]
    try:
        alone = fit_process.fits(x, y)
        outputs = [member.communicate(timeout=240)[0] for member in members]
    finally:
        for member in members:
            member.kill()
    for member, output in zip(members, outputs, strict=True):
        assert member.returncode == 0, output
        assert "x has a non-finite value" in output  # in every process, so that none hangs

    for name, (expected, report) in alone.items():
        params = tsa.load(path := tmp_path / f"{name}_0.npz")
        jax.tree.map(assert_array_equal, params, tsa.load(tmp_path / f"{name}_{len(cuts)}.npz"))
        assert jax.tree.structure(params) == jax.tree.structure(expected)
        # Among processes, the search for a start sees only one part of the pairs.
        tolerance = 0.03 if cuts else 1e-4
        assert_allclose(*(m.basis @ m.basis.T for m in (params, expected)), atol=tolerance)
        assert_allclose(params.sigma, expected.sigma, atol=tolerance / 5)
        figures = [report.log_likelihood, report.explained_variance]
        assert_allclose(list(tsa.load_notes(path).values()), figures, atol=10 * tolerance)
