"""The set of valid values of each field of a model of pairs, for validation and for training."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tsa_jax.models.protocol import Params

# Side by side, the columns of these fields are orthonormal.
ORTHONORMAL_FIELDS = "basis", "lines"


class Constraint(NamedTuple):
    """An elementwise constraint, with a smooth map between its interior and the real numbers."""

    description: str
    is_satisfied: Callable[[np.ndarray], np.ndarray]
    unconstrain: Callable[[Array], Array]
    constrain: Callable[[Array], Array]
    clip: Callable[[Array], Array]  # to the values that rounding keeps inside the interior


def _clip_positive(value: Array) -> Array:
    info = jnp.finfo(value.dtype)
    return jnp.clip(value, info.tiny / info.eps, info.max * info.eps)


def _clip_probability(value: Array) -> Array:
    eps = jnp.finfo(value.dtype).eps
    return jnp.clip(value, eps, 1 - eps)


def _apply_to_deviations(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda moments: moments.at[..., 1, :].set(function(moments[..., 1, :]))


_POSITIVE = Constraint("positive", lambda value: value > 0, jnp.log, jnp.exp, _clip_positive)
CONSTRAINTS = {
    "sigma": _POSITIVE,
    "sigma_outside": _POSITIVE,
    "levels": _POSITIVE,
    "unrelated": Constraint(
        "a probability in [0, 1)",
        lambda value: (value >= 0) & (value < 1),
        lambda value: jnp.log(value) - jnp.log1p(-value),
        jax.nn.sigmoid,
        _clip_probability,
    ),
    "unrelated_moments": Constraint(
        "positive in row 1, the deviations",
        lambda moments: moments > [[-np.inf], [0]],
        *map(_apply_to_deviations, (jnp.log, jnp.exp, _clip_positive)),
    ),
}


def validate_values(params: Params) -> None:
    """On the host: raise ValueError for a field that is not finite, or violates its constraint."""
    for path, leaf in jax.tree.leaves_with_path(params):
        name, value = path[0].name, np.asarray(leaf, float)
        _validate_field(name, value, np.isfinite(value), "finite")
        if constraint := CONSTRAINTS.get(name):
            _validate_field(name, value, constraint.is_satisfied(value), constraint.description)
    if params.metric is not None and np.linalg.slogdet(np.asarray(params.metric, float))[0] == 0:
        raise ValueError("metric must be invertible, got a determinant of 0")


def _validate_field(name: str, value: np.ndarray, is_valid: np.ndarray, description: str) -> None:
    if not is_valid.all():
        index = np.argwhere(~is_valid)[0].tolist()
        raise ValueError(f"{name} must be {description}, got {name}{index or ''}={value[*index]}")
