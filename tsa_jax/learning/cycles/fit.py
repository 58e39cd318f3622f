"""`fit_cycle`: from samples alone to a model, an angle for each sample, and a verdict."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from tsa_jax.core.arrays import check_count, host_rng
from tsa_jax.core.labels import Label
from tsa_jax.learning.cycles import refine, report, results, stages, verdict
from tsa_jax.learning.cycles.components import highest_order
from tsa_jax.learning.cycles.report import CycleReport
from tsa_jax.learning.cycles.samples import Samples, load_samples
from tsa_jax.models import cycle
from tsa_jax.training.sharding import use_default_jax_config

_MOST_READ, _MOST_ELEMENTS = 20_000, 2**26  # samples, and values, held in memory


@use_default_jax_config()
def fit_cycle(
    key: PRNGKeyArray,
    y: ArrayLike,
    *,
    counts: bool = False,
    groups: Sequence[Label] | np.ndarray | None = None,
    angles: ArrayLike | None = None,
    sequence: bool = False,
    order: int | None = None,
    progress: bool = True,
) -> tuple[cycle.Params, CycleReport]:
    """Find the cycle that samples lie round, and an angle for each, with no labels.

    The order of the curve, its noise and its start are all chosen by left-out likelihood. The zero
    and direction of the angle are arbitrary unless `angles` fixes them. It runs on the host.

    Args:
        key: A JAX random key, which fixes the starts and the surrogates.
        y: At least 16 samples, (N, D) or images (N, H, W, ...), of any real type and scale. They
            may be memory-mapped, or a SciPy sparse matrix. Take logs of positive, skewed data.
        counts: Whether y holds counts, for the Poisson model. Otherwise noise is Gaussian.
        groups: N labels, such as organs or batches. Each group gets its own mean.
        angles: N angles in radians, NaN where unknown. A few fix the zero, and two that are not
            opposite fix the direction. From 16 on they also shape the curve.
        sequence: Whether the rows are evenly spaced in time. The motion is then learned too.
        order: The highest harmonic of the curve, from 1 to 16. None chooses it.
        progress: Whether to show progress on standard error.

    Returns:
        (params, report): a `cycle.Params` for new samples, and a `CycleReport`. Use
        `report.angles` for these samples, and only if `report.structured`; the fit warns if not.

    Raises:
        ValueError: If y is too small, not finite, or not counts where it should be; or if the
            labels or angles do not go with it.

    Examples:
        >>> params, report = tsa.fit_cycle(jax.random.key(0), y)  # doctest: +SKIP
        >>> new_angles = tsa.cycle.map_estimate(params, new_y)  # doctest: +SKIP
    """
    samples = load_samples(y, counts=counts, groups=groups, angles=angles)
    with tqdm(desc="finding the cycle", unit=" steps", disable=not progress, leave=False) as bar:
        params, found = learn(host_rng(key), samples, sequence, order, bar.update)
    if found.failed:
        warnings.warn(
            f"no cycle found, so do not trust it: {verdict.REASONS[found.failed]}", stacklevel=3
        )
    return params, found


def learn(
    rng: np.random.Generator,
    samples: Samples,
    sequence: bool,
    order: int | None,
    tick: Callable[[], object],
) -> tuple[cycle.Params, CycleReport]:
    rows = _rows_to_read(rng, samples, sequence)
    if order is not None:
        check_count("order", order, minimum=1)
        most = highest_order(len(rows), max(len(samples.labels), 1), refine.MOST_ORDER)
        if order > most:
            raise ValueError(
                f"order must be at most {most} for {len(samples)} samples, got {order}"
            )
    task = stages.Task(rng, samples, rows, sequence, order, tick)
    found, mixed_units = task.find(standardise=False)
    if mixed_units and found.evidence.failed not in (None, "ambiguous"):
        second, _ = task.find(standardise=True)
        found = found if second.evidence.failed else second
    params, estimates, posterior = results.finish(samples, found, tick)
    strength, peak = report.feature_rhythms(samples, estimates, len(params.curve))
    occupancy = 2 * np.pi * np.histogram(estimates, report.BINS, (-np.pi, np.pi), density=True)[0]
    figures = estimates, posterior, strength, peak, occupancy, len(params.curve)
    return params, CycleReport(not found.evidence.failed, *figures, **vars(found.evidence))


def _rows_to_read(rng: np.random.Generator, samples: Samples, sequence: bool) -> np.ndarray:
    most = int(np.clip(_MOST_ELEMENTS // samples.size, stages.MOST_SEARCHED, _MOST_READ))
    if not sequence:
        return stages.some_rows(rng, samples.group, samples.known, most)
    if len(np.unique(samples.group[:most])) < len(samples.labels):
        raise ValueError(
            f"a sequence is learned from its first {most} steps, which must hold every group"
        )
    return np.arange(min(most, len(samples)))
