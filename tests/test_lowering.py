"""What a run on one CPU cannot notice, for every function that can be jitted."""

import re

import api
import cases
import jax
import numpy as np
import pytest

import tsa_jax as tsa
from tests import truth

CASES = cases.build(np.float32, shrink=10_000)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_float32_lowers_for_accelerators_at_full_precision_under_strict_modes(name):
    case = CASES[name]
    function = jax.jit(api.with_gradient(case.call) if case.differentiable else case.call)
    with truth.strict():
        text = function.trace(*case.arrays).lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert not re.search(r"f64>|bf16>|callback", text)
    assert all("HIGHEST" in line for line in text.splitlines() if "dot_general" in line)


@pytest.mark.parametrize("name", CASES)
def test_float32_stays_float32_beside_float64(name, x64):
    results = jax.tree.leaves(jax.eval_shape(CASES[name].call, *CASES[name].arrays))
    assert {result.dtype.name for result in results} <= {"float32", "complex64"}


@pytest.mark.slow
def test_a_second_fit_compiles_nothing(rng, caplog):
    for seed, frequencies in enumerate([(1, 2, 4), (1, 3, 5)]):
        _, x, y, _ = truth.planted(rng, frequencies, dimension=13, count=20_000)
        with jax.log_compiles(seed == 1):
            tsa.fit_coupled(jax.random.key(seed), x, y, planes=3, progress=False)
    assert "Compiling" not in caplog.text
