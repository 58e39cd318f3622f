"""The multiparameter model: y = W R(omega . s) W^T x + noise, with R angles s.

Each plane has a vector omega of R integer frequencies. The coupled model is the case R = 1, and
runs on the functions here.
"""

import dataclasses

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray

from tsa_jax.core.buckets import bucketed
from tsa_jax.core.gate import gated
from tsa_jax.core.integers import Table, Vectors, as_vectors, distinct_directions, integer_table
from tsa_jax.core.pytrees import register
from tsa_jax.models import tied
from tsa_jax.models.protocol import Examples, TiedParams
from tsa_jax.special.quadrature import MAX_PARAMETERS, checked_harmonics

__all__ = [
    "Params",
    "harmonics_of",
    "log_marginal",
    "map_estimate",
    "posterior",
    "sample",
    "transform",
]
__dir__ = __all__.copy


@dataclasses.dataclass(frozen=True)
class Params(TiedParams):
    """An orthonormal basis, the noise level, a prior on the torus, and J tuples of R frequencies.

    The model is y = W R(omega . s) W^T x + noise: plane j turns by omega_j . s, for R = 1, 2 or
    3 angles s.

    Args:
        basis: W, (D, 2J), with orthonormal columns. Columns 2j and 2j + 1 span plane j.
        sigma: The standard deviation of the noise inside the planes, a positive scalar in the
            units of the data.
        prior: The natural parameters of s, (M, 2): one pair for each of `harmonics`, as in
            `tsa.torus`. Zeros make it flat.
        frequencies: The integer vector omega_j of each plane, (J, R). Static.
        sigma_outside: The same outside the planes. None means `sigma`.
        harmonics: M non-zero integer vectors, (M, R), that are distinct and cover the non-zero
            frequencies, counting k and -k as one. Empty means `harmonics_of(frequencies)`;
            others may be added to shape the prior. Static.
        centre: A point that the group fixes, (D,). This and the rest are keywords that widen the
            model, as docs/model.md explains, and are absent while None.
        metric: An invertible A, (D, D). The model then holds for A (x - centre).
        lines: Directions that the group fixes, (D, L), orthonormal and orthogonal to W.
        gains: How much of x carries over to y in each plane and then each line, (J + L,).
        levels: The noise in each of them as a multiple of `sigma`, (J + L,).
        unrelated: The share of pairs in which y has nothing to do with x, below 1.
        unrelated_moments: The mean and deviation of such a y along W and the lines, (2, 2J + L).
        shape: That of one example, such as (H, W), which may then stand for D. Static.
    """

    basis: Float[Array, "D two_J"]
    sigma: Float[Array, ""] | float
    prior: Float[Array, "M 2"]
    frequencies: Vectors = dataclasses.field(metadata={"static": True})
    sigma_outside: Float[Array, ""] | float | None = None
    harmonics: Vectors = dataclasses.field(default=(), metadata={"static": True})

    def __post_init__(self) -> None:
        super().__post_init__()
        table = integer_table("frequencies", self.frequencies, ndim=2)
        harmonics = self.harmonics if len(self.harmonics) else harmonics_of(table)
        object.__setattr__(self, "frequencies", as_vectors(table))
        object.__setattr__(self, "harmonics", checked_harmonics(harmonics))

    def check(self, *, planes: int) -> None:
        """Raise ValueError unless the frequencies and the prior fit this many planes."""
        tied.check_plane_count(self, planes)
        given = distinct_directions(np.array(self.harmonics))
        needed = distinct_directions(np.array(self.frequencies))
        if len(given) < len(self.harmonics):
            raise ValueError("harmonics must be distinct, counting k and -k as one")
        if missing := set(as_vectors(needed)) - set(as_vectors(given)):
            raise ValueError(f"harmonics must cover the frequencies, but lack {min(missing)}")
        if self.prior.shape != (len(given), 2):
            raise ValueError(f"prior must have shape ({len(given)}, 2), got {self.prior.shape}")


register(Params, name="multiparameter")


def harmonics_of(frequencies: Table) -> Vectors:
    """The distinct non-zero frequencies, shortest first, each with a positive leading entry.

    Args:
        frequencies: The integer vector of each plane, (J, R), with R from 1 to 3.

    Returns:
        M tuples of R integers, with k and -k counted as one. If every frequency is zero, the
        one harmonic is (1, 0, ...).

    Examples:
        >>> harmonics_of([(1, 1), (0, -1), (0, 0), (0, 1)])
        ((0, 1), (1, 1))
    """
    table = integer_table("frequencies", frequencies, ndim=2)
    if not 0 < table.shape[1] <= MAX_PARAMETERS:
        raise ValueError(
            f"frequencies must have 1 to {MAX_PARAMETERS} entries each, got {table.shape[1]}"
        )
    moving = table if table.any() else np.eye(1, table.shape[1], dtype=int)
    return as_vectors(distinct_directions(moving))


@gated()
def posterior(params: Params, x: Examples, y: Examples) -> Float[Array, "... M 2"]:
    """The parameters of s given the pair, for `tsa.torus` with `harmonics=params.harmonics`.

    Harmonic k gains conj(u_j) v_j / sigma^2 from each plane of frequency k, and the conjugate
    of that from each plane of frequency -k. Here u_j and v_j are the coordinates of x and y in
    plane j, as complex numbers.

    Args:
        params: The model, a `multiparameter.Params`.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.
        y: The transformed examples, (..., D). Batch axes broadcast with those of `x`.

    Returns:
        Natural parameters, (..., M, 2): one pair for each of `params.harmonics`.
    """
    return tied.posterior(params, x, y)


@bucketed(x=1, y=1)
@gated()
def log_marginal(params: Params, x: Examples, y: Examples) -> Float[Array, "..."]:
    """log p(y | x), with s integrated out.

    Args:
        params: The model, a `multiparameter.Params`.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.
        y: The transformed examples, (..., D). Batch axes broadcast with those of `x`.

    Returns:
        The log density of each y, (...), in nats.
    """
    return tied.log_marginal(params, x, y)


@bucketed(x=1, y=1)
@gated()
def map_estimate(params: Params, x: Examples, y: Examples) -> Float[Array, "... R"]:
    """The global maximum of the posterior over s.

    Args:
        params: The model, a `multiparameter.Params`.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.
        y: The transformed examples, (..., D). Batch axes broadcast with those of `x`.

    Returns:
        The angles that take x to y, (..., R), in radians in [-pi, pi).

    Examples:
        >>> import jax.numpy as jnp
        >>> params = Params(jnp.eye(6), 0.1, jnp.zeros((3, 2)), ((1, 0), (0, 1), (2, -3)))
        >>> y = transform(params, [2.5, -1.0], jnp.ones(6))
        >>> print(np.round(map_estimate(params, jnp.ones(6), y), 4))
        [ 2.5 -1. ]
    """
    return tied.map_estimate(params, x, y)


@gated()
def transform(
    params: Params, angle: Float[ArrayLike, "... R"], x: Examples
) -> Float[Array, "... D"]:
    """W R(omega . angle) W^T x. Whatever lies outside the planes and lines is dropped.

    Args:
        params: The model, a `multiparameter.Params`.
        angle: The angles s, (..., R), in radians. Batch axes broadcast with those of `x`.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.

    Returns:
        The transformed examples without noise, in the shape and units of `x`.
    """
    return tied.transform(params, angle, x)


@gated()
def sample(
    key: PRNGKeyArray, params: Params, x: Examples
) -> tuple[Float[Array, "... D"], Float[Array, "... R"]]:
    """Draw (y, angle) for each x, with the angles from the prior.

    The gradient of a draw is right only for functions that are continuous on the circle, such as
    cos s, and not for s itself, which jumps at pi.

    With two or three angles, a gradient in the prior raises ValueError: stop it first.

    Args:
        key: A JAX random key.
        params: The model, a `multiparameter.Params`.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.

    Returns:
        (y, angle): the transformed examples with noise, shaped as x is, and their angles, (..., R),
        in radians in [-pi, pi).
    """
    return tied.sample(key, params, x)
