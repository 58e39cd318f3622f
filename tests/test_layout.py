import ast
import subprocess
import sys

from tests import truth

LAYERS = """core special distributions models io training learning/runtime learning/em
learning/search learning/assembly learning/cycles learning analysis interop cli"""
PACKAGE = truth.ROOT / "tsa_jax"


def layer(name):
    path = name.removeprefix("tsa_jax.").replace(".", "/") + "/"
    return next(n for n, folder in enumerate(LAYERS.split()) if path.startswith(f"{folder}/"))


def imports():
    """(importing module, imported name), but for those among siblings."""
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = ".".join(path.relative_to(truth.ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert node.level < 2, own
                if not node.level and node.module.startswith("tsa_jax"):
                    yield from ((own, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_point_only_upwards():
    assert [pair for pair in imports() if layer(pair[1]) > layer(pair[0])] == []


def test_the_quadrature_is_reached_through_its_front():
    inner = [name for _, name in imports() if name.startswith("tsa_jax.special.quadrature.")]
    assert inner
    assert [name for name in inner if name.count(".") > 3] == []


def test_importing_changes_no_jax_setting():
    program = (
        "import jax; before = dict(jax.config.values); from tsa_jax import *;"
        "assert all(jax.config.values[name] == value for name, value in before.items())"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
