"""The one figure that says whether to believe a cycle."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from tsa_jax.analysis import cycle_angles
from tsa_jax.core.arrays import flattened, updated
from tsa_jax.core.extras import needs_extra
from tsa_jax.core.gate import admit_params, on_host
from tsa_jax.core.labels import Label
from tsa_jax.learning.cycles.report import CycleReport
from tsa_jax.models import cycle as model

with needs_extra("plot"):
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure

QUARTER_NAMES = "−π", "−π/2", "0", "π/2", "π"
_NODES, _FEATURES = 240, 4
_MOST_POINTS, _MOST_VALUES, _MOST_BARS, _MOST_STEPS = 2000, 2**23, 120, 400


class _Scale(NamedTuple):
    """The unit of the angle axes."""

    period: float | None

    def __call__(self, angles: np.ndarray) -> np.ndarray:
        return cycle_angles.in_unit(angles, self.period) if self.period else angles

    @property
    def turn(self) -> float:
        return self.period or math.tau

    @property
    def start(self) -> float:
        return 0 if self.period else -math.pi

    def label(self, ax: Axes, axis: str) -> None:
        ticks = self.start + np.linspace(0, self.turn, 5)
        names = [f"{t:g}" for t in ticks] if self.period else QUARTER_NAMES
        title = f"angle, in a period of {self.period:g}" if self.period else "angle"
        settings = {"ticks": ticks, "ticklabels": names, "lim": ticks[::4], "label": title}
        ax.set(**{axis + name: value for name, value in settings.items()})


def cycle(
    params: model.Params,
    y: ArrayLike | None = None,
    *,
    report: CycleReport | None = None,
    groups: Sequence[Label] | np.ndarray | None = None,
    names: Sequence[str] | None = None,
    period: float | None = None,
) -> Figure:
    """The samples round the curve, each one's doubt, the strongest features, and any track.

    Of many samples it draws 2,000 that are evenly spaced, and the first 400 steps of a sequence.

    Args:
        params: The model, a `cycle.Params`.
        y: Samples, as the fit took them. None draws samples from the model in their place.
        report: That of the fit, if `y` is what was fitted. It gives the verdict, and angles that
            are not flattered.
        groups: Each sample's label, if the model has groups.
        names: The name of each feature. None numbers them.
        period: The length of a turn on the axes, such as 24. None means radians.

    Returns:
        A new Matplotlib figure.
    """
    params, scale = admit_params(model.Params, params), _Scale(period)
    title = "Samples under a fitted cycle" if y is not None else "Samples drawn from the model"
    if y is None:
        params = updated(params, motion=None)
        groups = np.resize(np.array(params.groups, object), 200) if params.groups else None
        y = model.sample(jax.random.key(0), params, (200,), groups=groups)[0]
    y = flattened(y.tocsr() if hasattr(y, "tocsr") else on_host("y", y), params.shape)
    if y.ndim != 2:
        raise ValueError(f"y must have a row for each sample, got shape {y.shape}")
    if report is not None and len(report.angles) != y.shape[0]:
        raise ValueError(f"report is of {len(report.angles)} samples, but y has {y.shape[0]}")
    angles, posterior = (
        cycle_angles.locate(params, y, groups)[:2]
        if report is None
        else (report.angles, report.posterior)
    )
    if not len(good := np.flatnonzero(np.isfinite(angles))):
        raise ValueError("y has no sample that is finite")
    rows = _spaced(good, min(_MOST_POINTS, max(_MOST_VALUES // y.shape[1], _MOST_BARS)))
    shown = y[rows].toarray() if hasattr(y, "toarray") else np.asarray(y[rows])
    own = None if groups is None else np.asarray(groups, object)[rows]

    panels = ["rd01", "rd23", *["tttt"] * (params.motion is not None)]
    figure, axes = plt.subplot_mosaic(
        ";".join(panels),
        layout="constrained",
        figsize=(13, 2.2 * len(panels) + 0.5),
        width_ratios=[2, 1.5, 1, 1],
    )
    head(figure, title if report is None else _verdict(report), report is None or report.structured)
    grid = np.linspace(-np.pi, np.pi, _NODES + 1)
    path, samples, expected = _on_one_level(params, grid, shown, angles[rows], own)
    _ring(axes["r"], params, grid, path, samples, angles[rows])
    ranked = _spaced(good[np.argsort(scale(angles[good]))], _MOST_BARS)
    steps = np.arange(min(len(angles), _MOST_STEPS) * (params.motion is not None))
    low, high = cycle_angles.arcs(posterior[np.r_[ranked, steps]])
    _doubt(axes["d"], scale, angles[ranked], low[: len(ranked)], high[: len(ranked)])
    if len(steps):
        _bars(axes["t"], scale, steps, angles[steps], low[len(ranked) :], high[len(ranked) :])
        axes["t"].set(xlabel="step", title="The track, with 90% arcs", xmargin=0)
    with np.errstate(all="ignore"):
        shares = np.nan_to_num(1 - (samples - expected).var(axis=0) / samples.var(axis=0), neginf=0)
    strongest, order = np.argsort(-shares)[:_FEATURES], np.argsort(scale(grid[:-1]))
    for number in range(_FEATURES):
        (ax := axes[str(number)]).set_visible(number < len(strongest))
        for d in strongest[number : number + 1].tolist():
            ax.plot(scale(angles[rows]), samples[:, d], ".", color="0.45", ms=_dot(len(rows)))
            ax.plot(scale(grid[order]), path[order, d], color="C0")
            name = names[d] if names is not None else _place(d, params.shape)
            ax.set_title(f"{str(name)[:22]}: {shares[d]:.0%}", size=10, parse_math=False)
            scale.label(ax, "x")
            ax.set_xlabel("")
    return figure


def _verdict(report: CycleReport) -> str:
    verdict = str(report).splitlines()[0]
    chance = f" (p ≤ {report.p_value:.2g})" if report.structured else ""
    return verdict[0].upper() + verdict[1:] + chance


def head(figure: Figure, title: str, trusted: bool) -> None:
    figure.suptitle(title, x=0.01, ha="left", weight="bold", color="black" if trusted else "red")


def _spaced(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int)]


def _dot(count: int) -> float:
    return float(np.clip(50 / math.sqrt(count), 1.5, 6))


def _place(feature: int, shape: tuple[int, ...]) -> str:
    index = np.unravel_index(feature, shape) if shape else (feature,)
    return ("pixel " if shape else "feature ") + ", ".join(map(str, index))


def _on_one_level(
    params: model.Params,
    grid: np.ndarray,
    y: np.ndarray,
    angles: np.ndarray,
    groups: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The curve; the samples, moved from their groups' means to its own; and their places on it."""
    path, expected, own = (
        np.asarray(model.predict(params, s, groups=labels), float).reshape(len(s), -1)
        for s, labels in ((grid, None), (angles, None), (angles, groups))
    )
    return path, y + (expected - own), expected


def _ring(
    ax: Axes,
    params: model.Params,
    grid: np.ndarray,
    path: np.ndarray,
    samples: np.ndarray,
    angles: np.ndarray,
) -> None:
    """In the linear view, through the model's own filters, that comes nearest to a circle."""
    rows, order = np.r_[path, samples], len(params.curve)
    if params.noise is None:
        filtered = rows @ np.reshape(params.curve, (2 * order, -1)).T
    else:
        mean = np.reshape(params.mean, (-1, rows.shape[1])).mean(axis=0)
        evidence = model.posterior(updated(params, mean=mean, groups=()), rows)
        filtered = np.asarray(evidence, float)[:, :order].reshape(len(rows), -1)
    filtered -= filtered.mean(axis=0)
    circle = np.exp(1j * np.r_[grid, angles])[:, None].view(float)
    seen = filtered @ np.linalg.lstsq(filtered, circle, rcond=1e-5)[0]
    curve, points = np.split(seen, [len(path)])
    if len(points) <= 2 * _MOST_BARS:
        feet = np.stack([np.interp(angles, grid, axis) for axis in curve.T], axis=1)
        ax.add_collection(
            LineCollection([*np.stack([points, feet], 1)], color="0.7", linewidth=0.6)
        )
    ax.plot(*curve.T, color="black", linewidth=1)
    colours = plt.colormaps["hsv"](angles / math.tau % 1)
    ax.scatter(points[:, 0], points[:, 1], _dot(len(points)) ** 2, colours, zorder=2)
    ax.set(title="Samples round the curve", xticks=[], yticks=[], xlabel="coloured by angle")
    ax.set_aspect("equal", "datalim")


def _doubt(ax: Axes, scale: _Scale, angles: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    _bars(ax, scale, np.arange(len(angles)), angles, low, high)
    typical = np.median((high - low) % math.tau) * (scale.period or 360) / math.tau
    unit = "" if scale.period else "°"
    ax.set(title=f"90% arcs, typically {typical:.3g}{unit} long", xticks=[])
    ax.set_xlabel("samples, in order of angle")


def _bars(
    ax: Axes, scale: _Scale, x: np.ndarray, angles: np.ndarray, low: np.ndarray, high: np.ndarray
) -> None:
    start, length = scale(low), (high - low) % math.tau * scale.turn / math.tau
    for turn in 0, scale.turn:  # an arc that leaves by the top comes back from below
        ax.vlines(x, start - turn, start + length - turn, color="C0", alpha=0.5)
    ax.plot(x, scale(angles), ".", color="black", ms=2.5)
    scale.label(ax, "y")
