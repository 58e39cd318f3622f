import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tsa_jax as tsa
from tests import truth

KEY = jax.random.key(0)


def fit(x, y, planes, parameters, **options):
    return tsa.fit_multiparameter(
        KEY, x, y, planes=planes, parameters=parameters, progress=False, **options
    )


@pytest.mark.slow
def test_whole_shifts_give_the_fourier_lattice_and_known_angles_keep_their_axes():
    x, y, angles = tsa.datasets.shifted_noise(KEY, count=12_000, shape=(5, 7), whole_pixels=True)
    params, report = fit(x, y, 17, 2)
    assert params.frequencies == truth.waves(3, 2)
    assert report.parameters_needed == "as asked"
    assert report.explained_variance > 0.985
    assert_allclose(params.sigma, 0.1, rtol=0.05)
    params, _ = fit(x, y, 17, 2, angles=angles)
    assert params.frequencies == truth.waves(2, 3)
    predicted = tsa.multiparameter.transform(params, angles, x.reshape(-1, 35))
    assert np.std(predicted - y.reshape(-1, 35)) < 0.11


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:no group structure")
@pytest.mark.parametrize(
    ("frequencies", "parameters", "needed"),
    [(((1,), (2,), (5,)), 2, "fewer"), (((1, 0), (0, 1), (1, 1)), 1, "more")],
)
def test_the_report_says_when_the_count_of_parameters_is_wrong(
    frequencies, parameters, needed, rng
):
    _, x, y, _ = truth.planted(rng, frequencies, dimension=13, count=20_000)
    params, report = fit(x, y, 3, parameters)
    assert report.parameters_needed == needed
    assert report.structured == (needed != "more")
    assert f"needs {needed} parameters" in str(report)
    if needed == "fewer":
        assert params.frequencies == ((1, 0), (2, 0), (5, 0))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"parameters": 4}, "at most 3"),
        ({"parameters": 2.0}, "parameters must"),
        ({"angles": np.arange(200)}, r"angles must have shape \(200, 2\)"),
        ({"start": "model"}, "start must be a multiparameter.Params"),
    ],
)
def test_bad_input_is_named(change, named, rng):
    with pytest.raises(ValueError, match=named):
        fit(*rng.normal(size=(2, 200, 6)), **{"planes": 2, "parameters": 2} | change)
