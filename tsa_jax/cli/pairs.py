"""The commands, for a model of pairs."""

import functools
from argparse import Namespace
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from tsa_jax.analysis import invariants
from tsa_jax.cli import inputs, outputs
from tsa_jax.cli.descriptions import describe_pairs, example_shape, feature_names, stored_report
from tsa_jax.cli.inputs import Data
from tsa_jax.core.blocks import stream_blocks
from tsa_jax.io import stored
from tsa_jax.io.stored import Notes
from tsa_jax.learning.fit import fit_by_name
from tsa_jax.models import Params, TiedParams, coupled, model_of, planes

_FIT_OPTIONS = "planes", "steps", "learn_prior", "checkpoint"
_FOR_CYCLES = "log", "groups", "period", "sequence"


def fit(key: Array, arguments: Namespace) -> bool:
    """Returns whether a group was found."""
    kind = arguments.kind or ("coupled" if arguments.parameters is None else "multiparameter")
    for option, wrong in {
        "parameters": kind != "multiparameter",
        "angles": kind == "uncoupled",
        "steps": kind != "uncoupled",
    }.items():
        if wrong and getattr(arguments, option) is not None:
            raise ValueError(f"--{option} does not apply to the {kind} model")
    x = inputs.read(arguments.x, arguments)
    # Two tables may name their columns apart, as x1 and y1.
    y = inputs.read(arguments.y, arguments, features=x.features, or_by_place=True)
    angles = arguments.angles and inputs.read_angles(arguments.angles, arguments, x)
    options = {name: getattr(arguments, name) for name in _FIT_OPTIONS}
    options |= {"angles": angles, "dtype": np.float64 if arguments.float64 else None}
    options = {name: value for name, value in options.items() if value is not None}
    learn = fit_by_name(kind, arguments.parameters)
    with inputs.naming_faults(x, y):
        inputs.check_paired(x, y)
        params, report = learn(key, x.values, y.values, progress=not arguments.quiet, **options)
    figures = {name: np.asarray(value).tolist() for name, value in vars(report).items()}
    notes = {"shape": list(x.values.shape[1:]), "features": x.features, "report": figures}
    stored.save(arguments.output, params, notes=notes)
    describe_pairs(params, notes, arguments.json)
    return report.structured


def info(params: Params, notes: Notes, arguments: Namespace) -> None:
    describe_pairs(params, notes, arguments.json)


def infer(params: Params, notes: Notes, arguments: Namespace) -> None:
    if arguments.y is None:
        raise ValueError(f"{arguments.model} is a model of pairs, so infer takes X and Y")
    model = model_of(params)

    def answers(params: Params, x: Array, y: Array) -> dict[str, Array]:
        angle = model.map_estimate(params, x, y)
        return {
            "angle": angle[:, 0] if isinstance(params, coupled.Params) else angle,
            "log_likelihood": model.log_marginal(params, x, y),
        } | ({"posterior": model.posterior(params, x, y)} if arguments.output else {})

    _answer(answers, params, arguments, _examples(params, notes, arguments))


def features(params: Params, notes: Notes, arguments: Namespace) -> None:
    def answers(params: Params, x: Array) -> dict[str, Array]:
        return {"features": invariants.features(params, x, phases=arguments.phases)}

    _answer(answers, params, arguments, _examples(params, notes, arguments))


def plot(params: Params, notes: Notes, arguments: Namespace) -> None:
    from tsa_jax.analysis import plots

    count, kinds = bool(arguments.x) + bool(arguments.y), ["orbit", "posterior"]
    kind = arguments.kind or ["filters", *kinds][count]
    if count != (wanted := kinds.index(kind) + 1 if kind in kinds else 0):
        raise ValueError(f"--kind {kind} takes {('no arrays', 'X', 'X and Y')[wanted]}")
    arrays = [data.values for data in _examples(params, notes, arguments)]
    if arrays and not 0 <= arguments.row < len(arrays[0]):
        raise ValueError(f"--row must be from 0 to {len(arrays[0]) - 1}, got {arguments.row}")
    rows = [np.asarray(array[arguments.row], np.float32).ravel() for array in arrays]
    if not np.isfinite(np.array(rows)).all():
        raise ValueError(f"row {arguments.row} has a non-finite value (NaN or infinity)")
    shape = sides if len(sides := example_shape(params, notes)) > 1 else None
    if kind == "filters":
        ax = plots.filters(params, shape=shape)
    elif kind == "frequencies":
        ax = plots.frequencies(params)
    elif kind == "orbit":
        ax = plots.orbit(params, *rows, shape=shape)
    elif kind == "curve" and (report := stored_report(notes)):
        ax = plots.training_curve(report)
    elif kind == "posterior" and isinstance(params, TiedParams):
        ax = plots.posterior(model_of(params).posterior(params, *rows), harmonics=params.harmonics)
    else:
        raise ValueError(f"{arguments.model} has no single {kind} to draw")
    outputs.save_picture(ax.figure.figure.savefig, arguments.output)


COMMANDS = {command.__name__: command for command in (info, infer, features, plot)}


def _examples(params: Params, notes: Notes, arguments: Namespace) -> list[Data]:
    for option in _FOR_CYCLES:
        if getattr(arguments, option, None) is not None:
            raise ValueError(f"--{option} applies only to a cycle model")
    planes.check_orthonormal(params)
    shape, names = example_shape(params, notes), feature_names(notes, len(params.basis))
    given: list[Data] = []
    for source in filter(None, (arguments.x, getattr(arguments, "y", None))):
        data = inputs.read(source, arguments, features=names, or_by_place=bool(given))
        given.append(inputs.fitting(data, shape))
        names = names or data.features
    if len({len(data.values) for data in given}) > 1:
        inputs.check_paired(*given)
    return given


def _answer(
    answers: Callable[..., dict], params: Params, arguments: Namespace, given: list[Data]
) -> None:
    dtype, compiled = np.dtype("f8" if arguments.float64 else "f4"), jax.jit(answers)
    # Only features can be far wider than an example, and they are quick to trace.
    one = np.zeros((1, len(params.basis)), dtype)
    width = jax.eval_shape(compiled, params, one)["features"].size if len(given) == 1 else 1
    blocks = stream_blocks(
        functools.partial(compiled, params),
        *(data.values for data in given),
        dtype=dtype,
        progress=not arguments.quiet,
        width=width,
    )
    outputs.deliver(blocks, len(given[0].values), given[0].samples, arguments.output, arguments)
