"""The `Params` that a user asked for, from a fit."""

import dataclasses
from collections.abc import Callable
from typing import cast

import numpy as np

from tsa_jax.core.arrays import updated
from tsa_jax.core.integers import as_vectors, leading_sign, shortening
from tsa_jax.learning.assembly import canonical, geometry, slots
from tsa_jax.learning.assembly.noise import calibrated
from tsa_jax.learning.em.filters import as_complex, as_real, through
from tsa_jax.learning.em.loop import Fit
from tsa_jax.learning.em.sample import Sample
from tsa_jax.learning.search.growth import Wanted
from tsa_jax.models import PARAMS, Params, coupled, frequency_table, multiparameter, uncoupled
from tsa_jax.models.protocol import PARTS

MOST_PLANES = 256  # when the user names no number


@dataclasses.dataclass(frozen=True)
class Request[P: Params]:
    kind: type[P]
    planes: int | None
    parameters: int = 1
    known: np.ndarray | None = None  # the user's frequencies, (J, R)
    start: P | None = None

    @property
    def name(self) -> str:
        return next(name for name, kind in PARAMS.items() if kind is self.kind)

    @property
    def tied(self) -> bool:
        return self.kind is not uncoupled.Params

    def factor(self, sample: Sample) -> np.ndarray | int:
        """That which the known frequencies share, where the pairs cannot show it."""
        if self.known is None or self.start is not None or sample.pairs.angles is not None:
            return 1
        return np.maximum(np.gcd.reduce(self.known), 1)

    def wanted(self, sample: Sample) -> Wanted:
        columns = 2 * (self.planes or min(MOST_PLANES, sample.pairs.dimension // 2))
        if self.known is None:
            return Wanted(self.parameters, columns)
        allowed = self.known * leading_sign(self.known)[:, None] // self.factor(sample)
        return Wanted(self.parameters, columns, allowed)


def assembled[P: Params](
    rng: np.random.Generator, sample: Sample, fit: Fit | None, request: Request[P]
) -> P:
    """With no fit, every plane is spare."""
    size, (_, columns, allowed) = sample.pairs.dimension, request.wanted(sample)
    basis, lines, parts = np.zeros((size, 0)), np.zeros((size, 0)), {}
    table = np.zeros((0, request.parameters), int)
    if fit is not None:
        found, parts["centre"], parts["metric"] = geometry.simplest(rng, sample, fit)
        worth = np.var(sample.raw.y @ as_complex(through(parts["metric"], as_real(found))), axis=0)
        worth = worth / fit.links.columns if request.start is None else -np.arange(len(worth))
        first, second = slots.paired(fit.links, worth, columns // 2, allowed).T
        basis = as_real(found[:, first] + 1j * found[:, second] * (first != second))
        lines = np.delete(found, [*first, *second], axis=1).real
        if fit.links.frequencies is not None:
            spare = request.parameters - fit.links.frequencies.shape[1]
            table = np.pad(fit.links.frequencies[first], ((0, 0), (0, spare)))
    count = request.planes or max(basis.shape[1] // 2, 1)
    lines = lines[:, : size - 2 * count]
    basis = np.hstack([basis, _beside(rng, np.hstack([basis, lines]), 2 * count - basis.shape[1])])
    if request.tied:
        basis, table = _arranged(sample, basis, table * request.factor(sample), request)
    parts |= {"lines": lines if lines.size else None}
    if (start := request.start) is None:
        params = _blank(request, canonical.align_phases(basis), table)
    else:
        basis = canonical.aligned_to(basis, np.asarray(start.basis), frequency_table(start))
        params = updated(start, basis=basis, **dict.fromkeys(PARTS))
    params = sample.pairs.in_precision(updated(params, **parts))
    return calibrated(params, sample.raw)


def _beside(rng: np.random.Generator, taken: np.ndarray, count: int) -> np.ndarray:
    """Orthonormal columns, orthogonal to those taken."""
    columns = rng.standard_normal((len(taken), count))
    return np.linalg.qr(columns - taken @ (taken.T @ columns))[0]


def _arranged[P: Params](
    sample: Sample, basis: np.ndarray, table: np.ndarray, request: Request[P]
) -> tuple[np.ndarray, np.ndarray]:
    """The planes in their final order, with frequencies for the spare ones at the end too."""
    if request.known is not None:
        return canonical.as_given(basis, table, request.known), request.known
    table = np.pad(table, ((0, basis.shape[1] // 2 - len(table)), (0, 0)))
    if free_angles := sample.pairs.angles is None:
        table = table @ shortening(table)
    return canonical.canonical(basis, table, free_angles=free_angles)


def _blank[P: Params](request: Request[P], basis: np.ndarray, table: np.ndarray) -> P:
    """A model with a flat prior, whose noise is still to be measured."""
    terms, labels = basis.shape[1] // 2, []
    if request.kind is coupled.Params:
        terms, labels = max(np.abs(table).max(), 1), [tuple(table[:, 0])]
    elif request.tied:
        terms, labels = len(multiparameter.harmonics_of(table)), [as_vectors(table)]
    return cast(Callable[..., P], request.kind)(basis, 1.0, np.zeros((terms, 2)), *labels)
