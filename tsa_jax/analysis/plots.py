"""Pictures of models and posteriors. All but `cycle` draw on `ax`, or new axes, and return them."""

import math

import jax
import numpy as np
from jax.typing import ArrayLike

from tsa_jax.analysis.cycle_figure import QUARTER_NAMES, cycle
from tsa_jax.core.arrays import check_count
from tsa_jax.core.extras import needs_extra
from tsa_jax.core.gate import admit, on_host, standard_promotion
from tsa_jax.core.integers import Table, as_vectors, shortest_first
from tsa_jax.distributions import torus
from tsa_jax.learning.report import Report
from tsa_jax.models import Params, TiedParams, frequency_table, model_of, uncoupled
from tsa_jax.special.quadrature import checked_harmonics

with needs_extra("plot"):
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator

__all__ = ["cycle", "filters", "frequencies", "orbit", "posterior", "training_curve"]
__dir__ = __all__.copy


_QUARTERS = np.pi * np.linspace(-1, 1, 5), QUARTER_NAMES


def filters(
    params: Params, *, shape: tuple[int, ...] | None = None, ax: Axes | None = None
) -> Axes:
    """Each plane's two filters side by side, sorted and labelled by |frequency| if there is one.

    Args:
        params: The `Params` of any model.
        shape: The shape of one example: (D,), (H, W) or (H, W, C). None means `params.shape`, or
            else a square image if D is a square, and otherwise a signal.
        ax: Matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes drawn on.
    """
    basis = np.asarray(params.basis)
    shape = shape or params.shape or None
    images = _as_images(basis.T if params.metric is None else basis.T @ params.metric, shape)
    images = images / np.abs(images).max(axis=(1, 2), keepdims=True)
    tiles = np.concatenate([images[0::2], images[1::2]], axis=2)
    if not isinstance(params, TiedParams):
        return _mosaic(tiles, [""] * len(tiles), ax)
    order = shortest_first(frequency_table(params))
    return _mosaic(tiles[order], [f"ω = {params.frequencies[j]}" for j in order], ax)


def frequencies(params: Params, *, ax: Axes | None = None) -> Axes:
    """The number of planes at each |frequency|; with more parameters, the lattice of k and -k.

    A third parameter is shown by colour, and by a small diagonal offset.

    Args:
        params: A `coupled.Params` or `multiparameter.Params`.
        ax: Matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes drawn on.

    Raises:
        ValueError: For an uncoupled model, which has no frequencies.
    """
    if not isinstance(params, TiedParams):
        raise ValueError("an uncoupled model has no frequencies")
    table, ax = frequency_table(params), ax or plt.subplots()[1]
    if table.shape[1] == 1:
        ax.bar(*np.unique(np.abs(table), return_counts=True))
        ax.set(xlabel="|ω|", ylabel="planes")
    else:
        points, counts = np.unique(np.concatenate([table, -table]), axis=0, return_counts=True)
        third = points[:, 2:].sum(axis=1)
        down, across = points.T[:2] + 0.35 * third / max(third.max(), 1)
        dots = ax.scatter(across, down, s=20 * counts, c=third if third.any() else None)
        if third.any():
            ax.figure.colorbar(dots, ax=ax, label="ω₃", ticks=MaxNLocator(integer=True))
        ax.set(xlabel="ω₂", ylabel="ω₁", aspect="equal")
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True))
    return ax


def posterior(
    eta: ArrayLike,
    *,
    harmonics: Table | None = None,
    truth: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The density of one posterior, with the true angle marked if given.

    Two angles give an image, and three the image of the first two with the third summed out.

    Args:
        eta: Finite natural parameters: (2,) for a von Mises, (K, 2) for a generalized von
            Mises, or (M, 2) to go with `harmonics`.
        harmonics: A model's `harmonics`, (M, R). None means one angle, with harmonics 1 to K.
        truth: The true angle in radians, a scalar or (R,). None marks nothing.
        ax: Matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes drawn on.
    """
    eta = np.atleast_2d(on_host("eta", eta))
    truth = None if truth is None else np.angle(np.exp(1j * on_host("truth", truth)))
    if eta.ndim != 2 or not np.isfinite(eta).all():
        raise ValueError(f"eta must be one finite posterior of shape (K, 2), got shape {eta.shape}")
    ax = ax or plt.subplots()[1]
    if harmonics is not None and len(harmonics[0]) > 1:
        return _torus_density(eta, harmonics, truth, ax)
    harmonics = checked_harmonics(
        np.arange(1, len(eta) + 1)[:, None] if harmonics is None else harmonics
    )
    # Draws put points on every peak, however sharp.
    on_peaks = torus.sample(jax.random.key(0), eta, (4096,), harmonics=harmonics)
    angles = np.sort(np.append(np.linspace(-np.pi, np.pi, 2049), on_peaks))
    density = np.exp(torus.log_prob(eta, angles[:, None], harmonics=harmonics))
    ax.fill_between(angles, density, alpha=0.3)
    ax.plot(angles, density, linewidth=1)
    if truth is not None:
        ax.axvline(
            np.asarray(truth).item(), color="black", linestyle=":", linewidth=1, label="true angle"
        )
    ax.set_xticks(*_QUARTERS)
    ax.set(xlim=(-np.pi, np.pi), ylim=(0, None), xlabel="s", ylabel="density")
    return ax


@standard_promotion()
def orbit(
    params: Params,
    x: ArrayLike,
    *,
    steps: int = 8,
    shape: tuple[int, ...] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One example at `steps` angles round a turn, in a row for each parameter.

    An uncoupled model turns all its planes together.

    Args:
        params: The `Params` of any model.
        x: One example of D values, flat or as an image.
        steps: The number of evenly spaced angles, starting from 0.
        shape: The shape to draw: (D,), (H, W) or (H, W, C). None means that of `x`; a flat `x`
            is drawn as `filters` would draw it.
        ax: Matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes drawn on.
    """
    check_count("steps", steps, minimum=1)
    x, size = on_host("x", x), frequency_table(params).shape[1]
    axes = np.ones((1, size)) if isinstance(params, uncoupled.Params) else np.eye(size)
    angles = (axes[:, None] * np.arange(steps)[:, None] * 2 * np.pi / steps).reshape(-1, size)
    turned = np.asarray(model_of(params).transform(params, angles, admit("x", x.ravel())))
    images = _as_images(turned, shape or (x.shape if x.ndim > 1 else params.shape or None))
    images = 2 * (images - images.min()) / (np.ptp(images) or 1) - 1
    labels = [f"{np.degrees(angle.max()):.0f}°" for angle in angles]
    return _mosaic(images, labels, ax, columns=steps)


def training_curve(report: Report, *, ax: Axes | None = None) -> Axes:
    """A fit's `report.curve`, in nats per pair.

    After gradient steps it is each batch's log-likelihood, drawn against the final held-out one.
    After a search alone it is the criterion of each candidate that EM evaluated.

    Args:
        report: The `Report` of a fit.
        ax: Matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes drawn on.
    """
    ax = ax or plt.subplots()[1]
    if report.curve_kind == "training":
        ax.plot(report.curve, linewidth=1, label="training batches")
        ax.axhline(
            report.log_likelihood, color="black", linestyle=":", label="held out, at the end"
        )
        ax.set(xlabel="gradient step", ylabel="log-likelihood per pair")
    else:
        label = "candidates of the search" if report.curve_kind == "search" else "stored curve"
        ax.plot(report.curve, ".", markersize=3, label=label)
        ax.set(xlabel="step", ylabel="criterion per pair")
    ax.legend()
    return ax


def _torus_density(eta: np.ndarray, harmonics: Table, truth: ArrayLike | None, ax: Axes) -> Axes:
    # The grid passes through the mode, so that a peak sharper than a pixel still shows.
    table = np.array(checked_harmonics(harmonics))
    mode = np.asarray(torus.mode(eta, harmonics=as_vectors(table)), np.float64)
    nodes = {2: 192, 3: 96}[len(mode)]
    step = 2 * np.pi / nodes
    first = (mode + np.pi) % step - np.pi
    terms = np.zeros((nodes,) * len(mode), complex)
    np.add.at(terms, tuple(table.T % nodes), eta @ [1, -1j] * np.exp(1j * table @ first))
    f = np.fft.ifftn(terms, norm="forward").real
    weights = np.exp(f - f.max()).reshape(nodes, nodes, -1).sum(axis=2)
    down, across = first[:2] - step / 2
    extent = across, across + 2 * np.pi, down + 2 * np.pi, down
    ax.imshow(weights / (weights.sum() * step**2), extent=extent, cmap="Blues", vmin=0)
    if truth is not None:
        down, across = np.ravel(truth)[:2]
        ax.scatter(across, down, s=200, facecolor="none", color="black", label="true angles")
    ax.set_xticks(*_QUARTERS)
    ax.set_yticks(*_QUARTERS)
    ax.set(xlabel="s₂", ylabel="s₁")
    return ax


def _as_images(rows: np.ndarray, shape: tuple[int, ...] | None) -> np.ndarray:
    """Flat examples as 2-D pictures: a signal is one line, and channels lie side by side."""
    dimension = rows.shape[1]
    if shape is None:
        side = math.isqrt(dimension)
        shape = (side, side) if side * side == dimension else (dimension,)
    if math.prod(shape) != dimension or len(shape) > 3:
        raise ValueError(f"shape {shape} is not that of a signal or image with {dimension} values")
    if len(shape) == 1:
        return rows[:, None, :].repeat(max(dimension // 6, 1), axis=1)
    channels = rows.reshape(len(rows), *shape[:2], -1).transpose(0, 1, 3, 2)
    return channels.reshape(len(rows), shape[0], -1)


def _mosaic(
    tiles: np.ndarray, labels: list[str], ax: Axes | None, columns: int | None = None
) -> Axes:
    """Tiles with values in [-1, 1] on a grid, each under its label."""
    count, height, width = tiles.shape
    top, side = max(height // 3, width // 8, 1), max(width // 10, 1)
    columns = columns or min(count, math.ceil(math.sqrt(1.6 * count * (height + top) / width)))
    canvas = np.full((-(-count // columns) * (height + top), columns * (width + side)), np.nan)
    ax = ax or plt.subplots(figsize=(11, 7))[1]
    for number, (tile, label) in enumerate(zip(tiles, labels, strict=True)):
        down, across = number // columns * (height + top) + top, number % columns * (width + side)
        canvas[down : down + height, across : across + width] = tile
        ax.text(across - 0.5, down - 0.5, label, fontsize=7, va="bottom")
    ax.imshow(canvas, cmap="gray", vmin=-1, vmax=1, interpolation="nearest")
    ax.set_axis_off()
    return ax
