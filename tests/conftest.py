import contextlib
import os
import pathlib
import tempfile

import jax
import numpy as np
import pytest

from tsa_jax.core.platforms import written_for


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Each precision, in the JAX mode that its users run."""
    with jax.enable_x64(request.param == np.float64):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def _kernels(request):
    forced = request.config.getoption("accelerated")
    with written_for(accelerator=True) if forced else contextlib.nullcontext():
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(20140621)


def pytest_addoption(parser):
    parser.addoption("--optimised", action="store_true", help="compile as XLA does for users")
    parser.addoption("--accelerated", action="store_true", help="run an accelerator's kernels")


def pytest_configure(config):
    if not config.getoption("optimised"):
        # The suite is nearly all compilation, of programs that then run once.
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    if not hasattr(config, "workerinput"):
        # Workers and scripts share what they compile. By default that lasts for this run alone.
        config.add_cleanup((cache := tempfile.TemporaryDirectory()).cleanup)
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache.name)
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
        os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
    elif hasattr(os, "sched_setaffinity"):
        # Threads that compete with the other workers only waste time.
        cores, count = sorted(os.sched_getaffinity(0)), config.workerinput["workercount"]
        own = int(config.workerinput["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[own::count] or cores)
    # The workers already fill the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # They share one GPU, if there is one.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_itemcollected(item):
    """The kernels in both precisions, and the layers above in the one with less to spare."""
    layer, single = item.path.parent.name, "float32" in item.name
    if layer in ("core", "special") or (
        layer in ("distributions", "models", "analysis") and single
    ):
        item.add_marker("accuracy")


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    """Compiled kernels take several memory mappings each, and Linux allows a process 65,530."""
    yield
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def _forget_optimised_code(request):
    """One optimised test can take a large share of those mappings."""
    yield
    if request.config.getoption("optimised"):
        jax.clear_caches()
