"""What `import tsa_jax as tsa` shows is what docs/api.md lists, and explains itself."""

import inspect
import re

import cases
import numpy as np
import pytest

import tsa_jax as tsa
from tests import truth


def documented():
    """The index of docs/api.md, as each module's set of names."""
    index = (truth.ROOT / "docs" / "api.md").read_text(encoding="utf-8").split("## Index")[1]
    rows = re.findall(r"^\| (`.*?) \| (.*) \|$", index, re.MULTILINE)
    quoted = re.compile(r"`(\w+)`").findall
    return {module: set(quoted(names)) for modules, names in rows for module in quoted(modules)}


INDEX = documented()
MODULES = {name: tsa if name == "tsa" else getattr(tsa, name) for name in INDEX}
PUBLIC = {f"{m}.{name}": getattr(MODULES[m], name) for m in INDEX for name in sorted(INDEX[m])}


@pytest.mark.parametrize("name", INDEX)
def test_a_module_shows_its_documented_names_alone(name):
    module, inside = MODULES[name], set(INDEX) - {"tsa"} if name == "tsa" else set()
    assert set(module.__all__) - inside == INDEX[name]
    assert set(dir(module)) == INDEX[name] | inside
    for key, value in vars(module).items():
        if getattr(value, "__module__", None) == module.__name__:
            assert key in INDEX[name] or key.startswith("_")


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_explains_each_argument_and_the_result(name):
    text, signature = inspect.getdoc(PUBLIC[name]), inspect.signature(PUBLIC[name])
    assert set(signature.parameters) <= set(re.findall(r"^    (\w+):", text, re.MULTILINE))
    if not inspect.isclass(PUBLIC[name]) and signature.return_annotation is not None:
        assert "Returns:" in text


def test_every_compiled_function_has_a_benchmark_case():
    compiled = {name for name, value in PUBLIC.items() if hasattr(value, "lower")}
    have = set(cases.build(np.float32, shrink=10_000))
    assert len(compiled) > 50
    assert {name.removeprefix("tsa.") for name in compiled} <= have
