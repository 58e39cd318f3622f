import pytest

from tsa_jax.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """A command line, in a fresh working directory."""

    def run(line, status=0):
        assert main(line.split()) == status, capsys.readouterr().err
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return run
