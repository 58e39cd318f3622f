"""What a stored model says of itself. Its notes are anyone's, so none is taken on trust."""

import math
from typing import NamedTuple

import numpy as np

from tsa_jax.cli import outputs
from tsa_jax.io.stored import Notes
from tsa_jax.learning.cycles.report import CycleReport
from tsa_jax.learning.cycles.verdict import REASONS
from tsa_jax.learning.report import Report
from tsa_jax.models import Params, TiedParams, cycle, name_of
from tsa_jax.models.protocol import parts_of


def example_shape(params: Params, notes: Notes) -> tuple[int, ...]:
    """The model's own, or that in the notes if it fits; or else flat."""
    shape, size = list(params.shape) or notes.get("shape"), len(params.basis)
    sides = (
        shape if isinstance(shape, list) and all(type(n) is int and n > 0 for n in shape) else []
    )
    return tuple(sides) if math.prod(sides) == size else (size,)


def feature_names(notes: Notes, size: int) -> list[str] | None:
    names = notes.get("features")
    fits = isinstance(names, list) and len(names) == size and all(type(n) is str for n in names)
    return names if fits else None


class CycleNotes(NamedTuple):
    """How `tsa cycle` read its samples, and what it made of them."""

    features: list[str] | None
    log: bool
    period: float | None
    groups: str | None  # the column that held them
    failed: str | None

    @classmethod
    def of(cls, params: cycle.Params, notes: Notes) -> "CycleNotes":
        period, groups, failed = (notes.get(name) for name in ("period", "groups", "failed"))
        return cls(
            feature_names(notes, params.curve.shape[-1]),
            notes.get("log") is True,
            period if isinstance(period, int | float) and 0 < period < math.inf else None,
            groups if type(groups) is str and params.groups else None,
            failed if type(failed) is str and failed in REASONS else None,
        )

    def with_report(self, report: CycleReport) -> Notes:
        figures = {n: v for n, v in vars(report).items() if not isinstance(v, np.ndarray)}
        figures = {name: np.asarray(value).tolist() for name, value in figures.items()}
        return self._asdict() | {"report": figures, "summary": str(report)}


def stored_report(notes: Notes) -> Report | None:
    """The report that `tsa fit` stored, if the notes hold one."""
    try:
        figures = notes["report"]
        arrays = {name: np.array(figures[name], float).ravel() for name in ("coherence", "curve")}
        report = Report(**figures | arrays | {"held_out": int(figures["held_out"])})
        return report if len(report.coherence) and str(report) else None
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None


def describe_pairs(params: Params, notes: Notes, as_json: bool) -> None:
    facts = {
        "model": name_of(params),
        "shape": list(example_shape(params, notes)),
        "planes": params.basis.shape[1] // 2,
        "frequencies": params.frequencies if isinstance(params, TiedParams) else None,
        "sigma": float(params.sigma),
        "sigma_outside": None if params.sigma_outside is None else float(params.sigma_outside),
        "parts": list(parts_of(params)) or None,
        "flat_prior": not np.any(params.prior),
        "precision": str(params.basis.dtype),
    }
    _show(facts, notes, str(stored_report(notes) or ""), as_json)


def describe_cycle(params: cycle.Params, notes: Notes, as_json: bool) -> None:
    own, motion = CycleNotes.of(params, notes), params.motion
    facts = {
        "model": "cycle",
        "shape": list(params.shape or params.curve.shape[-1:]),
        "order": len(params.curve),
        "noise": "Poisson" if params.noise is None else "Gaussian",
        "log": own.log,
        "period": own.period,
        "groups": list(params.groups) or None,
        "spread": motion and float(np.asarray(motion.spread)),
        "drift": motion and float(np.asarray(motion.drift)),
        "precision": str(params.curve.dtype),
    }
    summary = summary if type(summary := notes.get("summary")) is str else ""
    _show(facts, notes, summary * all(map(str.isprintable, summary.split("\n"))), as_json)


def _show(facts: dict, notes: Notes, summary: str, as_json: bool) -> None:
    if as_json:
        print(outputs.json_text(facts | {"report": notes.get("report")}))
        return
    for name, value in facts.items():
        if value is not None:
            print(f"{name.replace('_', ' '):20}{f'{value:.4g}' if type(value) is float else value}")
    if summary:
        print(summary)
