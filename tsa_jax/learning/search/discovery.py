"""From pairs to planes and frequencies: seeds, their lattice, growth, and a second look."""

from typing import NamedTuple

import numpy as np

from tsa_jax.core.integers import shortening
from tsa_jax.learning.em import filters, loop
from tsa_jax.learning.em.beliefs import Links
from tsa_jax.learning.em.loop import Fit
from tsa_jax.learning.em.sample import Sample
from tsa_jax.learning.search import labels, lattice
from tsa_jax.learning.search.closing import merit
from tsa_jax.learning.search.growth import Wanted, completed, grow
from tsa_jax.learning.search.seeds import CLEAN, find_seeds
from tsa_jax.models.planes import power

_LOOKS = 3  # each may show that the seeds before it shared a factor
_CHEAP = 2**21  # values, up to which a second look reads the whole sample
_GAP = 10  # in signal over noise. That of true planes falls off far more gently
_ASTRAY, _FAR = 2, 5  # times a seed's noise with its own angle: worth a look, and beyond doubt
_BENT = 0.01  # of its variance, by which interpolation alone puts a plane out of step
_FLIPPING = 0.9  # lines that flip give 1, and a turning plane at most about a half


class Discovery(NamedTuple):
    fit: Fit | None
    more: bool = False  # some planes plainly turn, but not with these angles


def discover(rng: np.random.Generator, whole: Sample, wanted: Wanted) -> Discovery:
    """The frequencies have fewer columns than `wanted.parameters` if the pairs need no more."""
    sample, best, more = whole.rough(), None, False
    if sample.train.angles is not None:
        return Discovery(completed(rng, whole, grow(rng, sample, None, wanted), wanted))
    count = 4 + 8 * wanted.parameters  # so many planes seldom miss part of the lattice
    if (seen := find_seeds(rng, whole, count, None, thorough=True)) is None:
        return Discovery(None)
    pool, strays = seen, seen
    for look in range(_LOOKS):
        free = _untied(sample, pool, count + 4)  # and room for a few strays
        free = free if look else before_junk(sample, free)
        found = lattice.find_lattice(sample, free, wanted.parameters, wanted.allowed)
        if best is not None and not strays.size and _agrees(best, free, found.frequencies):
            more = found.more
            break
        guide = lattice.judge(free, found.frequencies, None).belief
        first = labels.relabelled(sample, free.filters, guide, found.frequencies)
        if (fit := grow(rng, sample, first, wanted)) is not None and look:
            fit = loop.converge(sample, fit)
        if fit is None or (best is not None and merit(fit) <= merit(best)):
            break
        best, more = fit, found.more
        if (seeds := find_seeds(rng, sample, count, best, thorough=False)) is not None:
            seen = np.hstack([seen, seeds])
        strays, moving = _strays(sample, seen, best)[0], np.flatnonzero(~best.links.real)
        if not strays.size and (found.plain or (look and not more) or not moving.size):
            break
        # Grown planes are cleaner than seeds, so a second look may do better.
        if whole.train.x.size < _CHEAP:
            best = loop.converge(sample := whole, loop.started(whole, best.filters, best.links))
        pool = np.hstack([strays, best.filters[:, moving[np.argsort(best.unexplained[moving])]]])
    if best is None or (best := completed(rng, whole, best, wanted)) is None:
        return Discovery(None)
    return Discovery(best, more or _strays(best.within(whole), seen, best)[1])


def _agrees(fit: Fit, free: Fit, table: np.ndarray) -> bool:
    """Whether a table for some free planes is the one that `fit` gives them, but for its axes."""
    own = labels.kept_to(free.check.u, free.check.v, fit)[0]
    first, second = (np.sort(np.abs(each @ shortening(each)), axis=None) for each in (own, table))
    return np.array_equal(first, second)


def _untied(sample: Sample, planes: np.ndarray, most: int) -> Fit:
    """The first few of some planes that are independent, cleanest first, with an angle each."""
    planes = planes[:, filters.independent(filters.product(sample.train.y, planes))[:most]]
    fit = loop.started(sample, planes, Links(None, np.zeros(planes.shape[1], bool)))
    return loop.subset(sample, fit, np.argsort(fit.unexplained))


def before_junk(sample: Sample, seeds: Fit) -> Fit:
    """Those before the first that is rough, and far rougher than the last.

    Such a seed is often a mix, or has a wrong centre, and then keeps to a fraction of a frequency.
    """
    signal = 1 / seeds.unexplained - 1
    junk = (seeds.unexplained[1:] > CLEAN) & (_GAP * signal[1:] < signal[:-1])
    return loop.subset(sample, seeds, np.arange(1 + np.argmax([*junk, True])))


def _strays(sample: Sample, planes: np.ndarray, fit: Fit) -> tuple[np.ndarray, bool]:
    """The planes that keep to no frequency of the angles of `fit`, and whether any is clean."""
    rest = filters.as_complex(filters.outside(filters.as_real(planes), fit.filters, fit.patterns))
    u, v = filters.coordinates(sample.check, planes)
    # A mix of the fit's own planes keeps to no frequency either.
    new = filters.product(sample.check.y, rest).var(axis=0) > v.var(axis=0) / 2
    # Nor do two lines that flip signs. They keep their own squares, as a turning plane does not.
    squares = abs(np.mean((u.conj() * v) ** 2, axis=0)) + abs(np.mean((u * v) ** 2, axis=0))
    new &= squares < _FLIPPING * np.mean(power(u) * power(v), axis=0)
    planes, u, v = (columns.compress(new, axis=1) for columns in (planes, u, v))
    # With an angle of its own, a plane is left only the noise along its radius: half of it.
    weights = fit.check.related / fit.check.related.sum() / (v.var(axis=0)[:, None] + 1e-30)
    own = 2 * np.einsum("jn,nj->j", weights, (np.abs(v) - np.abs(u)) ** 2)
    correlations = labels.kept_to(u, v, fit)[1]
    tied = (1 - correlations**2) * np.einsum("jn,nj->j", weights, power(v))
    astray = (own < 1) & (tied > np.minimum(_ASTRAY * own + _BENT, (1 + own) / 2))
    return planes[:, astray], bool(np.any((own < CLEAN) & (tied > np.maximum(_FAR * own, CLEAN))))
