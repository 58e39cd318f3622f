"""The simplest frame, with or without a centre and a metric, in which filters are orthonormal."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tsa_jax.learning.em import beliefs, filters, loop, residuals
from tsa_jax.learning.em.filters import as_complex, as_real
from tsa_jax.learning.em.loop import Fit
from tsa_jax.learning.em.sample import Part, Sample, Whitening, with_constant

# Nats a pair and plane that a part must gain. Doing without then adds at most 5% to the error in an
# angle, and leaves a model that is quicker to run and easier to read.
_PRICE = 0.1
_EXACT = 5e-5  # of the variance. Without a floor, rounding would decide for noiseless pairs
_WIDEST_METRIC = 4096  # beyond which its D^2 entries outweigh the data, and slow every call


class Geometry(NamedTuple):
    basis: np.ndarray  # (D, J), complex. A line has no imaginary part
    centre: np.ndarray | None = None
    metric: np.ndarray | None = None


def simplest(rng: np.random.Generator, sample: Sample, fit: Fit) -> Geometry:
    """The first whose criterion comes near that of the free filters."""
    frame, planes = sample.frame, fit.links.columns.sum() / 2
    free, offsets = frame.filters_out(as_real(fit.filters))
    patterns = frame.patterns_out(as_real(fit.patterns))
    raw = Part(*sample.pairs.read(sample.rows[0]))
    mean = raw.y.mean(axis=0, dtype=float)
    centre = mean - patterns @ ((mean - frame.mean) @ free + offsets)
    y, room = sample.raw.y, len(centre) - 2 * planes
    floor = _EXACT * y.var(axis=0).sum()
    least = _outside(y, centre, free, patterns) + floor

    def score(columns: np.ndarray, duals: np.ndarray, point: np.ndarray | None) -> float:
        origin = 0 * centre if point is None else point
        inside = as_complex(frame.filters_in(columns, (frame.mean - origin) @ columns))
        noise, (u, v, *_) = loop.checked(sample, inside, fit.links, fit.check)
        noise = noise._replace(variances=noise.variances + _EXACT * u.var(axis=0))
        check = beliefs.believe(u, v, fit.links, noise, sample.check.angles)
        value = loop.criterion(check, filters.product(sample.train.y, inside), fit.links)
        # The criterion takes the rest of y to be modelled at its best. Here it is plain noise.
        lost = room / 2 * np.log(max((_outside(y, origin, columns, duals) + floor) / least, 1))
        return value - lost

    goal = score(free, patterns, centre) - _PRICE * planes
    best, lead = Geometry(patterns), -np.inf
    points = [None] if score(free, patterns, None) >= goal else [None, centre]
    for point in points:
        for found in _orthogonal(sample, fit, raw, (patterns, free), point):
            basis = as_real(found.basis)
            if (value := score(basis, basis, found.centre)) > lead:
                best, lead = found, value
        if lead >= goal:
            break
    if lead >= goal or len(centre) > _WIDEST_METRIC:
        return best
    basis, metric = _metric(rng, sample, fit, free, patterns)
    return Geometry(basis, points[-1], metric)


def polar(columns: np.ndarray) -> np.ndarray:
    """The nearest orthonormal columns, for those that are not empty."""
    result = np.zeros(columns.shape, np.result_type(columns, float))
    used = columns.any(axis=0)
    left, _, right = np.linalg.svd(columns[:, used].astype(result.dtype), full_matrices=False)
    result[:, used] = left @ right
    return result


def _orthogonal(
    sample: Sample,
    fit: Fit,
    raw: Part,
    guesses: tuple[np.ndarray, np.ndarray],
    centre: np.ndarray | None,
) -> Iterator[Geometry]:
    """The basis nearest to the filters, and a better one from near the patterns.

    Filters suit data with loud directions outside the planes, and patterns suit quiet ones.
    """
    mix = loop.by_loudness(sample, fit)
    # Rough planes give way to clean ones.
    trust = 1 / np.clip(fit.unexplained @ np.abs(mix) ** 2 / (np.abs(mix) ** 2).sum(0), 1e-3, 1)

    def nearest(columns: np.ndarray) -> np.ndarray:
        return as_complex(polar(as_real(columns * trust / np.linalg.norm(columns, axis=0))))

    if not (sharp := loop.following(sample, fit)):
        # With a large mean the criterion would not see how far off this basis is.
        yield Geometry(nearest(as_complex(guesses[1]) @ mix), centre)
    basis = nearest(as_complex(guesses[0]) @ np.linalg.pinv(mix).conj().T)
    level, part = float(raw.y[:1024].std(axis=0).max()), raw.mapped(lambda a: np.asarray(a, "f4"))
    if centre is not None:
        origin = centre.astype(raw.y.dtype)
        part = raw.mapped(lambda rows: with_constant(rows - origin, level))
    # A large mean traces out the span precisely, and any way out of it would only turn that mean.
    free_rows = np.arange(part.x.shape[1]) >= len(basis) if sharp else True
    for _ in range(3 if sharp else 1):
        start = np.pad(basis, ((0, int(centre is not None)), (0, 0))).astype(np.complex64)
        u, v = filters.coordinates(part, start)
        belief = fit.train._replace(u=u, v=v)
        precisions = (trust / v.var(axis=0) * fit.links.columns).astype(np.float32)
        moved = residuals.lowered(
            part,
            start,
            belief,
            residuals.keeping_orthonormal(start, precisions, free_rows),
            effort=residuals.ROUGH,
            precisions=precisions,
            follow=sharp and residuals.follower(belief, fit.links, precisions),
        )[0]
        basis = as_complex(polar(as_real(moved[: len(basis)])))
    if centre is not None:
        centre = centre - as_real(basis) @ as_real(moved)[-1] * level
    yield Geometry(basis, centre)


def _outside(y: np.ndarray, origin: np.ndarray, free: np.ndarray, patterns: np.ndarray) -> float:
    """The mean square of what some filters and their patterns leave of y."""
    y = y - origin.astype(y.dtype)
    return float(np.square(y - y @ free.astype(y.dtype) @ patterns.T.astype(y.dtype)).sum(1).mean())


def _metric(
    rng: np.random.Generator, sample: Sample, fit: Fit, free: np.ndarray, patterns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """W and A, for which W^T A holds the filters and the rest of A y is white.

    Each coordinate is the length of its pattern in the units of the data.
    """
    frame, rows = sample.frame, sample.train.y[:8192, :-1]
    white = Whitening.of(rng, rows - rows.mean(axis=0), len(frame.whitening.factors))
    basis = polar(white.apply(as_real(fit.patterns)[:-1].T).T)
    metric = white.apply(frame.whitening.apply(np.eye(len(free), dtype=np.float32))).T
    metric = (metric - basis @ (basis.T @ metric)) / frame.ranges
    lengths = np.linalg.norm(as_complex(patterns), axis=0) / np.sqrt(fit.links.columns)
    return as_complex(basis), np.median(lengths) * metric + basis @ (free * lengths.repeat(2)).T
