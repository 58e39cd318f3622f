"""How far a fitted model can be trusted, measured on pairs that it was not trained on."""

import dataclasses
import math
from collections.abc import Callable
from typing import cast

import jax
import numpy as np
from jax import Array

from tsa_jax.core.arrays import updated
from tsa_jax.core.scaling import times
from tsa_jax.learning.em.filters import as_real
from tsa_jax.learning.runtime.pairs import Pairs
from tsa_jax.learning.verdict import REASONS
from tsa_jax.models import Params, coupled, frequency_table, gaussian, model_of, parts, planes, tied

_ADVICE: dict[str | None, str] = {
    "more": "\nthe data needs more parameters",
    "fewer": "\nthe data needs fewer parameters: the spare ones have no effect",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Figures for a fit. All but `curve` come from held-out pairs, at their MAP angles.

    Print it for a summary.

    Attributes:
        structured: Whether this model explains what turns. If not, do not trust it.
        failed: None, or the name of the first test that failed, which the summary explains.
        log_likelihood: The mean log p(y | x), in nats per pair.
        gain_over_shuffled: How much lower that mean is with y shuffled, in nats per pair.
        explained_variance: The share of the variance of y that the turned x explains, at most
            1.
        explained_in_planes: The same, for the part of y that lies in the planes, but for spare
            ones. Add planes if only this one is high.
        coherence: For each plane, (J,), the correlation of y's coordinates with those of the
            turned x. From 0.9 a plane counts as clean, and a spare one has 0. With very few planes
            it flatters, as the angle is inferred from them.
        held_out: The number of pairs behind these figures.
        curve: One value for each step of the fit, (steps,), as `curve_kind` says.
        parameters_needed: "more" if some planes turn independently of the angles found, "fewer"
            if an angle is spare, or "as asked". None if there was no search, or nothing turns.
        curve_kind: "training" if `curve` is each gradient step's mean log-likelihood on its batch,
            in nats per pair. "search" if there were no such steps: it is then the criterion of the
            candidate at each step of EM, a held-out log-likelihood up to a constant.
    """

    structured: bool
    log_likelihood: float
    gain_over_shuffled: float
    explained_variance: float
    explained_in_planes: float
    coherence: np.ndarray
    held_out: int
    curve: np.ndarray
    parameters_needed: str | None = None
    failed: str | None = None
    curve_kind: str | None = None

    def __repr__(self) -> str:
        verdict = "group structure found" if self.structured else "NO GROUP STRUCTURE FOUND"
        advice = _ADVICE.get(self.parameters_needed, "")
        reason = f": {REASONS[self.failed]}" if self.failed else ""
        return (
            f"{verdict}, on {self.held_out} held-out pairs{reason}\n"
            f"log-likelihood      {self.log_likelihood:.4g} per pair, "
            f"{self.gain_over_shuffled:.3g} above shuffled pairs\n"
            f"explained variance  {self.explained_variance:.1%}, "
            f"or {self.explained_in_planes:.1%} within the planes\n"
            f"clean planes        {np.sum(self.coherence >= 0.9)} of {len(self.coherence)}, "
            f"mean coherence {self.coherence.mean():.3f}{advice}"
        )


def assess(
    params: Params,
    pairs: Pairs,
    curve: np.ndarray,
    curve_kind: str,
    failed: str | None,
    needed: str | None,
) -> Report:
    """The figures for `params`, which like `curve` is in units of `pairs.scale`."""
    x, y, *_ = pairs.read(pairs.own(pairs.held_out))
    both = np.stack([y, y[np.random.default_rng(0).permutation(len(y))]])
    (true, shuffled), *in_planes, predicted = jax.device_get(
        _explain(_shared_form(params), x, both)
    )
    gains = true.astype(float) - shuffled
    true, gains = np.concatenate(pairs.processes.all_gather(lambda: [true, gains]), axis=1)
    v, turned = (a[:, : params.basis.shape[1] // 2] for a in in_planes)
    products = (turned.conj() * v).real, planes.power(turned), planes.power(v)
    agreement, before, after = pairs.processes.all_reduce_sum(
        *(part.sum(axis=0) for part in products)
    )
    used = before > 0
    units = pairs.dimension * math.log(pairs.scale)
    return Report(
        structured=not failed,
        log_likelihood=float(true.mean(dtype=float)) - units,
        gain_over_shuffled=float(gains.mean()),
        explained_variance=_explained(pairs, y, predicted),
        explained_in_planes=_explained(pairs, as_real(v[:, used]), as_real(turned[:, used]))
        if used.any()
        else 0.0,
        coherence=agreement / np.maximum(np.sqrt(before * after), 1e-30),
        held_out=len(gains),
        curve=curve - units if curve_kind == "training" else curve,
        parameters_needed=needed,
        failed=failed,
        curve_kind=curve_kind,
    )


def _explained(pairs: Pairs, actual: np.ndarray, predicted: np.ndarray) -> float:
    mean = pairs.processes.all_reduce_sum(actual.sum(axis=0, dtype=float))[0] / len(pairs.held_out)
    squares = (np.square(actual - guess).sum(dtype=float) for guess in (predicted, mean))
    error, spread = pairs.processes.all_reduce_sum(*squares)
    return float(1 - error / max(spread, 1e-300))


def _shared_form(params: Params) -> Params:
    """The model in a form whose compiled code serves fits with slightly different frequencies."""
    if not isinstance(params, coupled.Params):
        return params
    prior = np.pad(params.prior, ((0, -len(params.prior) % 8), (0, 0)))
    fields = vars(params) | {
        "prior": prior,
        "harmonics": updated(params, prior=prior).harmonics,
    }
    fields |= {"frequencies": frequency_table(params).astype(prior.dtype)}
    return cast(Callable[..., Params], tied.Trainable)(**fields)


@jax.jit
def _explain(params: Params, x: Array, y: Array) -> tuple[Array, ...]:
    """log p(y | x) for each y. For the first: its coordinates, their MAP values, and its own."""
    params, pair = gaussian.project_pair(params, x, y)
    inside, rotation = model_of(params).explain(params, pair.u, pair.v)
    turned = planes.turned(rotation[0], planes.coordinates(params, x))
    turned = turned if params.gains is None else times(turned, params.gains)
    v = planes.along(params, parts.framed(params, y[0]))
    predicted = parts.unframed(params, planes.spanned(params, turned))
    return gaussian.log_total(params, pair, inside), v, turned, predicted
