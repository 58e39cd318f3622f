"""The coupled model: y = W R(omega s) W^T x + noise, with one angle s and integer frequencies.

It is the multiparameter model with R = 1, whose angles lose their last axis.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray

from tsa_jax.core.buckets import bucketed
from tsa_jax.core.gate import gated
from tsa_jax.core.integers import integer_table
from tsa_jax.core.pytrees import register
from tsa_jax.models import tied
from tsa_jax.models.protocol import Examples, TiedParams

__all__ = ["Params", "log_marginal", "map_estimate", "posterior", "sample", "transform"]
__dir__ = __all__.copy


@dataclasses.dataclass(frozen=True)
class Params(TiedParams):
    """An orthonormal basis, the noise level, a generalized von Mises prior, and the frequencies.

    The model is y = W R(omega s) W^T x + noise: plane j turns by omega_j s, for one angle s.

    Args:
        basis: W, (D, 2J), with orthonormal columns. Columns 2j and 2j + 1 span plane j.
        sigma: The standard deviation of the noise inside the planes, a positive scalar in the
            units of the data.
        prior: The natural parameters of s, (K, 2), as in `tsa.gvm`. The order K is at least 1
            and at least every |frequency|. Zeros make it flat.
        frequencies: J integers omega_j, one for each plane, of any sign or zero. Static.
        sigma_outside: The same outside the planes. None means `sigma`, as in the paper.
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
    prior: Float[Array, "K 2"]
    frequencies: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    sigma_outside: Float[Array, ""] | float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        table = integer_table("frequencies", self.frequencies, ndim=1)
        object.__setattr__(self, "frequencies", tuple(table.tolist()))

    def check(self, *, planes: int) -> None:
        """Raise ValueError unless the frequencies and the prior fit this many planes."""
        tied.check_plane_count(self, planes)
        least = max(1, *map(abs, self.frequencies))
        if self.prior.ndim != 2 or self.prior.shape[1] != 2 or len(self.prior) < least:
            raise ValueError(f"prior must have shape (K, 2), K >= {least}, got {self.prior.shape}")


register(Params, name="coupled")


@gated()
def posterior(params: Params, x: Examples, y: Examples) -> Float[Array, "... K 2"]:
    """The generalized von Mises parameters of s given the pair.

    Harmonic k gains conj(u_j) v_j / sigma^2 from each plane of frequency k, and the conjugate
    of that from each plane of frequency -k. Here u_j and v_j are the coordinates of x and y in
    plane j, as complex numbers.

    Args:
        params: The model, a `coupled.Params`.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.
        y: The transformed examples, (..., D). Batch axes broadcast with those of `x`.

    Returns:
        Natural parameters, (..., K, 2), with the prior's order K, for the functions of
        `tsa.gvm`.
    """
    return tied.posterior(params, x, y)


@bucketed(x=1, y=1)
@gated()
def log_marginal(params: Params, x: Examples, y: Examples) -> Float[Array, "..."]:
    """log p(y | x), with s integrated out.

    Args:
        params: The model, a `coupled.Params`.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.
        y: The transformed examples, (..., D). Batch axes broadcast with those of `x`.

    Returns:
        The log density of each y, (...), in nats.
    """
    return tied.log_marginal(params, x, y)


@bucketed(x=1, y=1)
@gated()
def map_estimate(params: Params, x: Examples, y: Examples) -> Float[Array, "..."]:
    """The global maximum of the posterior over s.

    Args:
        params: The model, a `coupled.Params`.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.
        y: The transformed examples, (..., D). Batch axes broadcast with those of `x`.

    Returns:
        The angles that take x to y, (...), in radians in [-pi, pi).

    Examples:
        >>> params = Params(jnp.eye(4), 0.1, jnp.zeros((3, 2)), frequencies=(2, -3))
        >>> x = jnp.array([1.0, 0.0, 0.0, 1.0])
        >>> print(f"{map_estimate(params, x, transform(params, 2.5, x)):.4f}")
        2.5000
    """
    return tied.map_estimate(params, x, y)[..., 0]


@gated()
def transform(params: Params, angle: Float[ArrayLike, "..."], x: Examples) -> Float[Array, "... D"]:
    """W R(omega angle) W^T x. Whatever lies outside the planes and lines is dropped.

    Args:
        params: The model, a `coupled.Params`.
        angle: The angle s, (...), in radians. Batch axes broadcast with those of `x`.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.

    Returns:
        The transformed examples without noise, in the shape and units of `x`.
    """
    return tied.transform(params, jnp.asarray(angle)[..., None], x)


@gated()
def sample(
    key: PRNGKeyArray, params: Params, x: Examples
) -> tuple[Float[Array, "... D"], Float[Array, "..."]]:
    """Draw (y, angle) for each x, with the angle from the prior.

    The gradient of a draw is right only for functions that are continuous on the circle, such as
    cos s, and not for s itself, which jumps at pi.

    Args:
        key: A JAX random key.
        params: The model, a `coupled.Params`.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.

    Returns:
        (y, angle): the transformed examples with noise, shaped as x is, and their angles, (...), in
        radians in [-pi, pi).
    """
    y, angle = tied.sample(key, params, x)
    return y, angle[..., 0]
