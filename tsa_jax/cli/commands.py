"""What every command shares: its outputs are checked first, and its model says who runs it."""

import os
from argparse import Namespace

import jax

from tsa_jax.cli import cycles, inputs, outputs, pairs
from tsa_jax.io import files, stored
from tsa_jax.models import cycle

NO_STRUCTURE = 3  # the exit status of a fit that found nothing


def run(arguments: Namespace) -> int:
    """Returns the exit status."""
    _check_outputs(arguments)
    with jax.enable_x64(getattr(arguments, "float64", False)):
        if fit := {"fit": pairs.fit, "cycle": cycles.fit}.get(arguments.command):
            if not 0 <= arguments.seed < 2**32:
                raise ValueError(f"--seed must be from 0 to {2**32 - 1}, got {arguments.seed}")
            return 0 if fit(jax.random.key(arguments.seed), arguments) else NO_STRUCTURE
        params, notes, _ = stored.read(arguments.model)
        if isinstance(params, cycle.Params):
            cycles.COMMANDS[arguments.command](params, notes, arguments)
        else:
            pairs.COMMANDS[arguments.command](params, notes, arguments)
    return 0


def _check_outputs(arguments: Namespace) -> None:
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    read = "model", "x", "y", "angles", "groups"
    used = [os.path.realpath(inputs.split(given[name])[0]) for name in read if name in given]
    rows = "infer" if outputs.is_text(given.get("output", "")) else "model"
    own = {"fit": "model", "cycle": rows, "plot": "picture"}.get(
        command := given["command"], command
    )
    for name, kind in {"checkpoint": "model", "output": own, "plot": "picture"}.items():
        if name in given:
            if (target := os.path.realpath(path := given[name])) in used:
                raise ValueError(f"cannot write {path}: this command also uses that file")
            if kind == "picture" and os.path.dirname(target) in used:
                raise ValueError(f"cannot write {path}: it would pass for a sample in that folder")
            outputs.check_format(kind, path)
            files.check_writable(path)
            used.append(target)
