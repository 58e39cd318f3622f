"""The commands, for a hidden cycle."""

import math
import os
import sys
import warnings
from argparse import Namespace

import jax
import numpy as np
from jax import Array

from tsa_jax.analysis import cycle_angles
from tsa_jax.cli import inputs, outputs
from tsa_jax.cli.descriptions import CycleNotes, describe_cycle
from tsa_jax.cli.inputs import Data
from tsa_jax.core.arrays import updated
from tsa_jax.core.blocks import blocks_of
from tsa_jax.core.labels import as_label
from tsa_jax.io import stored
from tsa_jax.io.stored import Notes
from tsa_jax.learning.cycles.fit import fit_cycle
from tsa_jax.learning.cycles.verdict import REASONS
from tsa_jax.models.cycle import Params


def fit(key: Array, arguments: Namespace) -> bool:
    """Returns whether a cycle was found."""
    if arguments.log and arguments.counts:
        raise ValueError("--counts takes the counts themselves, so leave out --log")
    if arguments.plot:
        from tsa_jax.analysis import cycle_figure
    apart = [name for name in (arguments.groups, arguments.angles) if name]
    data = inputs.read(arguments.x, arguments, apart=apart)
    groups, known = _groups(arguments.groups, arguments, data), _known_angles(arguments, data)
    y = _prepared(data, arguments.log, arguments.counts)
    options = {"counts": arguments.counts, "sequence": arguments.sequence, "order": arguments.order}
    with inputs.naming_faults(data):
        params, report = fit_cycle(
            key, y, groups=groups, angles=known, progress=not arguments.quiet, **options
        )
    print(f"{len(y)} samples of {y[0].size} features: {report}", file=sys.stderr)
    column = arguments.groups if _column(arguments.groups, data) is not None else None
    notes = CycleNotes(data.features, bool(arguments.log), arguments.period, column, report.failed)
    table = arguments.output if outputs.is_text(arguments.output or "") else None
    if arguments.output and not table:
        stored.save(arguments.output, params, notes=notes.with_report(report))
    if arguments.plot:
        figure = cycle_figure.cycle(
            params, y, report=report, groups=groups, names=data.features, period=notes.period
        )
        outputs.save_picture(figure.savefig, arguments.plot)
    _deliver(report.angles, report.posterior, {}, data, notes.period, table, arguments)
    return report.structured


def info(params: Params, notes: Notes, arguments: Namespace) -> None:
    describe_cycle(params, notes, arguments.json)


def infer(params: Params, notes: Notes, arguments: Namespace) -> None:
    params, own, data, groups = _for_model(params, notes, arguments)
    found = cycle_angles.locate(
        params, data.values, groups, progress=not arguments.quiet, likelihood=True
    )
    more = {"log_likelihood": found.log_likelihood, "posterior": found.posterior}
    _deliver(found.angles, found.posterior, more, data, own.period, arguments.output, arguments)


def features(params: Params, notes: Notes, arguments: Namespace) -> None:
    raise ValueError(f"{arguments.model} holds a cycle, and features needs a model of pairs")


def plot(params: Params, notes: Notes, arguments: Namespace) -> None:
    from tsa_jax.analysis import cycle_figure

    if arguments.kind:
        raise ValueError("--kind does not apply to a cycle, which has one figure")
    own, y, groups = CycleNotes.of(params, notes), None, None
    if arguments.x:
        params, own, data, groups = _for_model(params, notes, arguments)
        y = data.values
    period = arguments.period or own.period
    figure = cycle_figure.cycle(params, y, groups=groups, names=own.features, period=period)
    if own.failed:
        cycle_figure.head(figure, f"NO CYCLE FOUND: {REASONS[own.failed]}", trusted=False)
    outputs.save_picture(figure.savefig, arguments.output)


COMMANDS = {command.__name__: command for command in (info, infer, features, plot)}


def _for_model(
    params: Params, notes: Notes, arguments: Namespace
) -> tuple[Params, CycleNotes, Data, np.ndarray | None]:
    """New samples, read as those of the fit were unless the options say otherwise."""
    if arguments.y:
        raise ValueError(f"{arguments.model} holds a cycle, so it takes one file of samples")
    if arguments.sequence and params.motion is None:
        raise ValueError(f"{arguments.model} was not fitted with --sequence, so it has no motion")
    if arguments.groups and not params.groups:
        raise ValueError(f"{arguments.model} was not fitted with --groups")
    own = CycleNotes.of(params, notes)
    own = own._replace(log=own.log or arguments.log, period=arguments.period or own.period)
    if own.failed:
        warnings.warn(
            f"the fit found no cycle, so do not trust it: {REASONS[own.failed]}", stacklevel=1
        )
    if not (source := arguments.groups or own.groups) and params.groups:
        raise ValueError(f"{arguments.model} has groups, so give --groups")
    data = inputs.read(
        arguments.x, arguments, features=own.features, apart=[source] if source else []
    )
    data = inputs.fitting(data, params.shape or params.curve.shape[-1:])
    groups = _groups(source, arguments, data)
    if groups is not None and (unknown := sorted({*groups} - {*params.groups}, key=str)):
        raise ValueError(f"the model has no group {unknown[0]!r}, only {list(params.groups)}")
    params = updated(params, motion=None) if arguments.sequence is False else params
    values = _prepared(data, own.log, counts=params.noise is None)
    return params, own, data._replace(values=values), groups


def _prepared(data: Data, log: bool, counts: bool) -> np.ndarray:
    if counts:
        data.require(lambda v: (v >= 0) & (v == np.rint(v)), "counts are whole and not negative")
    if not log:
        return data.values
    data.require(lambda values: values > 0, "--log needs values that are positive")
    logs = np.empty(data.values.shape, jax.dtypes.canonicalize_dtype(float))
    for start, block in blocks_of(data.values):
        with np.errstate(invalid="ignore"):
            logs[start : start + len(block)] = np.log2(block, dtype=float)
    return logs


def _column(name: str | None, data: Data) -> int | None:
    """The place of a column of this name; or None if it is a file, or was not asked for."""
    titles = (data.whole.columns.names if data.whole else None) or []
    if name is None or (name not in titles and os.path.exists(inputs.split(name)[0])):
        return None
    if titles.count(name) != 1:
        listed = f", whose first are {titles[:6]}" * bool(titles)
        raise ValueError(f"{name!r} is neither a file nor one column of {data.source}{listed}")
    return titles.index(name)


def _groups(name: str | None, arguments: Namespace, data: Data) -> np.ndarray | None:
    """As objects, or numbers among text would turn into text."""
    if (column := _column(name, data)) is not None and data.whole:
        return np.array(data.whole.labels(column), object)
    if name is None:
        return None
    if inputs.is_table(name):
        raise ValueError(f"--groups takes a column of {data.source}, or an array, but not a table")
    labels = inputs.read_array(name, arguments)[0].ravel()
    if len(labels) != len(data.values) or (labels != labels).any():
        raise ValueError(f"{name} must hold a label for each of the {len(data.values)} samples")
    return np.array([*map(as_label, labels)], object)


def _known_angles(arguments: Namespace, data: Data) -> np.ndarray | None:
    if arguments.angles is None:
        return None
    if (column := _column(arguments.angles, data)) is not None and data.whole:
        known = data.whole.with_columns([column]).numbers(missing=True)[:, 0]
    else:
        known = inputs.read_angles(arguments.angles, arguments, data)
    if arguments.period:
        return known % arguments.period * (math.tau / arguments.period)
    if (farthest := np.nanmax(np.abs(known), initial=0)) > 1.001 * math.tau:
        raise ValueError(
            f"the known angles reach {farthest:g}, so they are not radians: give their --period, "
            "such as 24 or 360"
        )
    return known


def _deliver(
    angles: np.ndarray,
    posterior: np.ndarray,
    more: outputs.Columns,
    data: Data,
    period: float | None,
    path: str | None,
    arguments: Namespace,
) -> None:
    low, high = cycle_angles.arcs(posterior, progress=not arguments.quiet)
    columns = {"angle": angles, "low": low, "high": high}
    if period:
        columns |= {f"{n}_in_period": cycle_angles.in_unit(v, period) for n, v in columns.items()}
    names = data.samples or range(len(angles))
    outputs.deliver([columns | more], len(angles), names, path, arguments)
