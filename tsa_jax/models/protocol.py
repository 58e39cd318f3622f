"""What a model is, and what its parameters are."""

import dataclasses
from typing import Protocol

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from tsa_jax.core.integers import Vectors, integer_table

Examples = Float[ArrayLike, "... D"]  # flat or of `Params.shape`, after any batch axes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parts:
    """What widens the paper's model for real pairs, each absent while None; and their shape."""

    centre: Float[Array, " D"] | None = None
    metric: Float[Array, "D D"] | None = None
    lines: Float[Array, "D L"] | None = None
    gains: Float[Array, " J_and_L"] | None = None
    levels: Float[Array, " J_and_L"] | None = None
    unrelated: Float[Array, ""] | float | None = None
    unrelated_moments: Float[Array, "2 two_J_and_L"] | None = None
    shape: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})

    def __post_init__(self) -> None:
        sides = integer_table("shape", self.shape, ndim=1).tolist() if np.size(self.shape) else []
        object.__setattr__(self, "shape", tuple(sides) if len(sides) > 1 else ())


PARTS = tuple(field.name for field in dataclasses.fields(Parts) if not field.metadata)


def parts_of(params: Parts) -> dict[str, Array]:
    return {name: part for name in PARTS if (part := getattr(params, name)) is not None}


class Params(Parts):
    """The base of every model's parameters, each of which is a frozen dataclass and a pytree."""

    basis: Array
    sigma: Array | float
    prior: Array
    sigma_outside: Array | float | None

    def check(self, *, planes: int) -> None:
        """Raise ValueError unless the fields that only this model has fit this many planes."""


class TiedParams(Params):
    """Parameters whose planes turn at integer frequencies of a few shared angles."""

    frequencies: tuple[int, ...] | Vectors | Array

    @property
    def harmonics(self) -> Vectors:
        """Those of the prior's terms. These are the coupled model's: 1 to K."""
        return tuple((k + 1,) for k in range(len(self.prior)))


class Model[P: Params](Protocol):
    """A module of pure functions. Angles lie on a last axis; u and v are x and y in the planes."""

    def posterior(self, params: P, x: ArrayLike, y: ArrayLike) -> Array:
        """The natural parameters of the angles."""

    def log_marginal(self, params: P, x: ArrayLike, y: ArrayLike) -> Array:
        """log p(y | x)."""

    def map_estimate(self, params: P, x: ArrayLike, y: ArrayLike) -> Array:
        """The posterior's global maximum."""

    def transform(self, params: P, angle: ArrayLike, x: ArrayLike) -> Array:
        """W R(angle) W^T x."""

    def sample(self, key: Array, params: P, x: ArrayLike) -> tuple[Array, Array]:
        """(y, angle)."""

    def explain(self, params: P, u: Array, v: Array) -> tuple[Array, Array]:
        """log p(v | u), and each plane's rotation at the MAP angles, for a `gaussian.Pair`."""

    def log_inside(self, params: P, u: Array, v: Array) -> Array:
        """log p(v | u) alone."""

    def best_rotation(self, params: P, u: Array, v: Array) -> Array:
        """The rotation of each plane, exp(i phi_j), that takes u closest to v."""

    def log_mean_kernel(self, params: P, u: Array, v: Array) -> Array:
        """The log of the mean over uniform angles of exp(-|v - R u|^2 / 2)."""
