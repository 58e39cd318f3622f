"""Each page's Python and `tsa` commands run in order, and print any output that the page shows."""

import re

import jax
import numpy as np
import pytest

from tests import truth
from tsa_jax import cli

PAGES = {
    page.name: blocks
    for page in [truth.ROOT / "README.md", *sorted((truth.ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"```(\w+)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jax.distributed, "initialize", lambda: None)  # a cluster of one
    names = {}
    for language, code in PAGES[page]:
        if language == "python":
            exec(code, names)
        elif language == "text":
            assert capsys.readouterr().out == code
        elif code.startswith("tsa "):
            for name in {*"xy"} & {*names}:
                np.save(name, names[name])
            for line in code.splitlines():
                assert cli.main(line.split()[1:]) == 0, capsys.readouterr().err
