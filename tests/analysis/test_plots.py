import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tsa_jax as tsa
from tests import truth


@pytest.fixture
def ax():
    yield plt.subplots()[1]
    plt.close("all")


@pytest.mark.slow
def test_a_sharp_posterior_is_drawn_whole(ax):
    assert tsa.plots.posterior([[0.0, 1e6]], truth=1.0, ax=ax) is ax
    angles, density = ax.lines[0].get_data()
    assert_allclose(np.trapezoid(density, angles), 1, atol=0.01)


def test_a_torus_posterior_peaks_at_its_mode(ax):
    tsa.plots.posterior([[0.0, 1e5], [1e5, 0.0]], harmonics=[(1, 0), (0, 1)], ax=ax)
    image, (left, right, bottom, top) = ax.images[0].get_array(), ax.images[0].get_extent()
    place = (np.array(np.unravel_index(image.argmax(), image.shape)) + 0.5) / image.shape
    assert_allclose([top, left] + place * [bottom - top, right - left], [np.pi / 2, 0], atol=1e-4)


def test_frequencies_filters_and_orbits(ax, rng):
    line = truth.planted(rng, (2, -2, 0), dimension=9, count=1)[0]
    assert [bar.get_height() for bar in tsa.plots.frequencies(line, ax=ax).patches] == [1, 2]
    plane, x, *_ = truth.planted(rng, ((2, -1), (0, 1)), dimension=9, count=1)
    dots = tsa.plots.frequencies(plane).collections[0].get_offsets()
    assert_array_equal(dots, [[1, -2], [-1, 0], [1, 0], [-1, 2]])
    assert [t.get_text() for t in tsa.plots.filters(plane).texts] == ["ω = (0, 1)", "ω = (2, -1)"]
    assert [t.get_text() for t in tsa.plots.orbit(plane, x[0], steps=2).texts] == ["0°", "180°"] * 2


@pytest.mark.parametrize(
    ("module", "missing", "extra"),
    [
        ("analysis.plots", "matplotlib", "plot"),
        ("interop.sklearn", "sklearn", "sklearn"),
        ("interop.numpyro", "numpyro", "numpyro"),
    ],
)
def test_a_missing_extra_gives_the_install_command(module, missing, extra, monkeypatch):
    monkeypatch.delitem(sys.modules, f"tsa_jax.{module}", raising=False)
    for name in [missing, *(name for name in sys.modules if name.startswith(f"{missing}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'tsa-jax\[{extra}\]'"):
        __import__(f"tsa_jax.{module}")


@pytest.mark.parametrize(
    ("kind", "label"), [("training", "training batches"), ("search", "candidates of the search")]
)
def test_a_curve_is_labelled_by_its_kind(kind, label, ax):
    curve = np.array([-3.0, -1.0, -2.0])
    report = tsa.Report(True, -1.5, 1.0, 0.9, 0.9, np.ones(2), 16, curve, curve_kind=kind)
    line = tsa.plots.training_curve(report, ax=ax).lines[0]
    assert line.get_label() == label
    assert_array_equal(line.get_ydata(), curve)
