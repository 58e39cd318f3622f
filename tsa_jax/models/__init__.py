"""The models: a group of plane rotations, a prior on it, and Gaussian noise."""

from typing import cast

import numpy as np

from tsa_jax.core.integers import leading_sign
from tsa_jax.models import coupled, independent, multiparameter, tied, uncoupled
from tsa_jax.models import cycle as cycle
from tsa_jax.models import groups as groups
from tsa_jax.models import sequences as sequences
from tsa_jax.models.protocol import Model, Params, TiedParams

PARAMS: dict[str, type[Params]] = {
    "uncoupled": uncoupled.Params,
    "coupled": coupled.Params,
    "multiparameter": multiparameter.Params,
}
_TIED: Model[TiedParams] = tied


def model_of[P: Params](params: P) -> Model[P]:
    """The functions that take these parameters."""
    if type(params) not in (*PARAMS.values(), tied.Trainable):
        raise ValueError(f"params must be the Params of a model, got {type(params).__name__}")
    return cast(Model[P], _TIED) if isinstance(params, TiedParams) else independent


def name_of(params: Params) -> str:
    model_of(params)
    return next(name for name, kind in PARAMS.items() if type(params) is kind)


def frequency_table(params: Params) -> np.ndarray:
    """How fast each plane turns with each angle, as (J, angles)."""
    planes = np.shape(params.basis)[1] // 2
    if not isinstance(params, TiedParams):
        return np.eye(planes, dtype=int)
    return np.array(params.frequencies, int).reshape(planes, -1)


def frequency_groups(params: Params) -> tuple[dict[tuple[int, ...], np.ndarray], np.ndarray]:
    """The planes of each non-zero frequency, with -k read as k; and each one's 1, -1 or 0.

    Any lines come last, as planes that stand still.
    """
    lines = 0 if params.lines is None else np.shape(params.lines)[1]
    table = np.pad(frequency_table(params), ((0, lines), (0, 0)))
    signs = leading_sign(table) * table.any(axis=1)
    members: dict[tuple[int, ...], list[int]] = {}
    for plane in np.flatnonzero(signs).tolist():
        members.setdefault(tuple((signs[plane] * table[plane]).tolist()), []).append(plane)
    return {k: np.array(members[k]) for k in sorted(members)}, signs
