"""The commands and their options."""

import math
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction

_PURPOSE = "Toroidal Subgroup Analysis: find the angle that is hidden in samples, or in pairs."
_FILES = """Data is a .csv or .tsv table, a folder of pictures, an .npy file, or a member of an .npz
or .mat file written as FILE:NAME. It holds one sample to a row: (N, D), (N, H, W) or (N, H, W, C).
In pairs, row i of Y is row i of X, transformed."""
_SUMMARIES = {
    "cycle": "find the cycle that samples lie round, and print each one's angle",
    "fit": "learn a model from pairs",
    "infer": "give the angle and log-likelihood of each new sample or pair",
    "features": "give each example's invariant vector",
    "info": "describe a model",
    "plot": "draw a model; needs the extra 'plot'",
}


def parser() -> ArgumentParser:
    whole = ArgumentParser(prog="tsa", description=_PURPOSE, epilog=_FILES)
    commands = whole.add_subparsers(dest="command", required=True, metavar="COMMAND")
    own = {
        name: commands.add_parser(name, help=summary, description=summary, epilog=_FILES)
        for name, summary in _SUMMARIES.items()
    }
    for name in "infer", "features", "info", "plot":
        own[name].add_argument("model", metavar="MODEL")
    for name, add_options in _OPTIONS.items():
        add_options(own[name])
        _reading(own[name])
    for name, command in own.items():
        if name != "plot":
            command.add_argument("--json", action="store_true", help="print JSON")
        if name not in ("plot", "info"):
            command.add_argument("--float64", action="store_true", help="use double precision")
        if name in ("cycle", "fit"):
            command.add_argument("--seed", type=int, default=0)
    return whole


def _cycle(command: ArgumentParser) -> None:
    add = command.add_argument
    add("x", metavar="DATA")
    add("-o", "--output", metavar="FILE", help=".npz for the model; .csv, .tsv or .json for angles")
    add("--plot", metavar="FILE", help="draw the figure; needs the extra 'plot'")
    add("--log", action="store_true", help="take logs of positive, skewed data")
    add("--counts", action="store_true", help="the values are counts")
    add("--sequence", action="store_true", help="the samples are evenly spaced in time")
    add("--groups", metavar="COLUMN", help="labels, or an array of them: each gets its own mean")
    add("--angles", metavar="COLUMN", help="known angles, or a file of them; gaps are allowed")
    add("--period", type=_positive, metavar="P", help="the unit of a turn, such as 24 or 360")
    add("--order", type=int, metavar="K", help="the curve's highest harmonic (default: chosen)")


def _fit(command: ArgumentParser) -> None:
    add = command.add_argument
    add("x", metavar="X")
    add("y", metavar="Y")
    add("--planes", type=int, metavar="J", help="at most D / 2 (default: all that turn)")
    add("-o", "--output", required=True, metavar="MODEL.npz")
    add(
        "--model",
        dest="kind",
        choices=("coupled", "uncoupled", "multiparameter"),
        help="one angle (the default), one for each plane, or --parameters of them",
    )
    add("--parameters", type=int, metavar="R", help="1 to 3; implies multiparameter")
    add("--angles", metavar="FILE", help="each pair's true angles, in radians")
    add("--steps", type=int, help="training steps of the uncoupled model")
    add("--learn-prior", action="store_true", help="learn how the angles are spread")
    add("--checkpoint", metavar="FILE", help="save progress here, and resume from it")


def _infer(command: ArgumentParser) -> None:
    add = command.add_argument
    add("x", metavar="X")
    add("y", nargs="?", metavar="Y", help="for a model of pairs")
    add("-o", "--output", metavar="FILE", help=".csv, .tsv, .json, or .npz with the posteriors")
    _for_a_cycle(command)


def _features(command: ArgumentParser) -> None:
    add = command.add_argument
    add("x", metavar="X")
    add("-o", "--output", metavar="FILE", help=".npy, .npz, .csv, .tsv or .json")
    add("--phases", action="store_true", help="add phases between frequencies")


def _plot(command: ArgumentParser) -> None:
    add = command.add_argument
    add("x", nargs="?", metavar="X", help="a cycle's samples; or for an orbit or a posterior")
    add("y", nargs="?", metavar="Y", help="for a posterior")
    add("-o", "--output", required=True, metavar="FILE.png")
    add(
        "--kind",
        choices=("filters", "frequencies", "curve", "orbit", "posterior"),
        help="by default filters; orbit if given X; posterior if given X and Y",
    )
    add("--row", type=int, default=0, help="the example or pair to draw")
    _for_a_cycle(command)


_OPTIONS = {"cycle": _cycle, "fit": _fit, "infer": _infer, "features": _features, "plot": _plot}


def _for_a_cycle(command: ArgumentParser) -> None:
    add = command.add_argument_group("for a cycle model (default: as in its fit)").add_argument
    add("--log", action="store_true", default=None, help="take logs")
    add("--sequence", action=BooleanOptionalAction, help="whether to smooth the samples in time")
    add("--groups", metavar="COLUMN", help="labels, or an array of them")
    add("--period", type=_positive, metavar="P", help="add the answers in this unit of a turn")


def _reading(command: ArgumentParser) -> None:
    add = command.add_argument_group("reading data").add_argument
    add("--samples-in-columns", action="store_true", help="samples lie along the last axis")
    add("--ignore", action="append", default=[], metavar="NAME", help="leave out a row or column")
    add("--header", action=BooleanOptionalAction, help="whether a table has one (default: judged)")
    add("--decimal", choices=(".", ","), help="a table's decimal mark (default: judged)")
    add("--quiet", action="store_true", help="show no progress")


def _positive(text: str) -> float:
    try:
        if 0 < (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise ArgumentTypeError(f"must be a positive number, got {text!r}")
