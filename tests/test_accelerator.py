"""The kernels that are written for accelerators, at batch sizes that reach them.

`pytest --accelerated` also runs any other test on them.
"""

import re

import api
import baselines
import cases
import control_flow
import gbf
import jax
import numpy as np
import pytest

from tests import truth
from tsa_jax import gvm, torus
from tsa_jax.core.platforms import written_for

pytestmark = pytest.mark.slow


def test_a_large_batch_of_every_sharpness_is_right(dtype):
    eta = (
        gbf.random_eta(8000, 5, 1, dtype)
        * np.geomspace(1e-2, 1e6, 8000, dtype=dtype)[:, None, None]
    )
    with written_for(accelerator=True):
        found = np.asarray(gvm.log_normalizer(eta))
    errors = np.abs(found[::40] - baselines.exact_log_normalizer(eta[::40]))
    assert (errors < truth.bound(eta[::40], dtype)).all()


@pytest.mark.parametrize("name", ["gvm.log_normalizer, sharp", "torus.log_normalizer"])
def test_few_conditions_are_tested(name):
    assert 0 < control_flow.count_host_syncs(control_flow.build_jobs(8000)[name]) < 20


@pytest.mark.parametrize(
    "function",
    [
        gvm.log_normalizer,
        gvm.entropy,
        lambda eta: gvm.cdf(eta, 0.5),
        lambda eta: torus.log_normalizer(eta, harmonics=((1, 0), (0, 500), (500, 1))),
        lambda eta: torus.mode(eta, harmonics=cases.PLANE[:3]),
    ],
)
def test_millions_of_rows_lower_in_float32(function):
    eta = jax.ShapeDtypeStruct((3_000_000, 3, 2), np.float32)
    traced = jax.jit(api.with_gradient(function)).trace(eta)
    text = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert not re.search(r"f64>|bf16>|callback", text)
    sizes = (
        np.prod([*map(int, s[:-1].split("x"))]) for s in re.findall(r"tensor<((?:\d+x)+)", text)
    )
    assert max(sizes) < 2**29  # which bounds the memory, and keeps indices in 32 bits
