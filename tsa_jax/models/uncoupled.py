"""The uncoupled model: y = W R(phi) W^T x + noise, with an independent angle in each plane."""

import dataclasses

from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray

from tsa_jax.core.gate import gated
from tsa_jax.core.pytrees import register
from tsa_jax.models import independent, protocol
from tsa_jax.models.protocol import Examples

__all__ = ["Params", "log_marginal", "map_estimate", "posterior", "sample", "transform"]
__dir__ = __all__.copy


@dataclasses.dataclass(frozen=True)
class Params(protocol.Params):
    """An orthonormal basis, the noise level, and a von Mises prior on each plane's angle.

    The model is y = W R(phi) W^T x + noise, with an independent angle phi_j in each plane.

    Args:
        basis: W, (D, 2J), with orthonormal columns. Columns 2j and 2j + 1 span plane j.
        sigma: The standard deviation of the noise inside the planes, a positive scalar in the
            units of the data.
        prior: The natural parameters of each plane's angle, (J, 2), as in `tsa.von_mises`.
            Zeros make it flat.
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
    prior: Float[Array, "J 2"]
    sigma_outside: Float[Array, ""] | float | None = None

    def check(self, *, planes: int) -> None:
        """Raise ValueError unless the prior fits this many planes."""
        if self.prior.shape != (planes, 2):
            raise ValueError(f"prior must have shape ({planes}, 2), got {self.prior.shape}")


register(Params, name="uncoupled")


@gated()
def posterior(params: Params, x: Examples, y: Examples) -> Float[Array, "... J 2"]:
    """The von Mises parameters of each angle given the pair: prior_j + conj(u_j) v_j / sigma^2.

    Here u_j and v_j are the coordinates of x and y in plane j, as complex numbers.

    Args:
        params: The model, an `uncoupled.Params`.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.
        y: The transformed examples, (..., D). Batch axes broadcast with those of `x`.

    Returns:
        Natural parameters, (..., J, 2), for the functions of `tsa.von_mises`.

    Examples:
        >>> params = Params([[1.0, 0.0], [0.0, 1.0]], 0.5, [[0.0, 0.0]])
        >>> print(posterior(params, [1.0, 0.0], [0.0, 1.0]))
        [[0. 4.]]
    """
    return independent.posterior(params, x, y)


@gated()
def log_marginal(params: Params, x: Examples, y: Examples) -> Float[Array, "..."]:
    """log p(y | x), with the angles integrated out.

    Args:
        params: The model, an `uncoupled.Params`.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.
        y: The transformed examples, (..., D). Batch axes broadcast with those of `x`.

    Returns:
        The log density of each y, (...), in nats.
    """
    return independent.log_marginal(params, x, y)


@gated()
def map_estimate(params: Params, x: Examples, y: Examples) -> Float[Array, "... J"]:
    """The most probable angle of each plane.

    Args:
        params: The model, an `uncoupled.Params`.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.
        y: The transformed examples, (..., D). Batch axes broadcast with those of `x`.

    Returns:
        The angles that take x to y, (..., J), in radians in [-pi, pi).
    """
    return independent.map_estimate(params, x, y)


@gated()
def transform(
    params: Params, angle: Float[ArrayLike, "... J"], x: Examples
) -> Float[Array, "... D"]:
    """W R(angle) W^T x. Whatever lies outside the planes and lines is dropped.

    Args:
        params: The model, an `uncoupled.Params`.
        angle: The angle of each plane, (..., J), in radians. Batch axes broadcast with those of
            `x`.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.

    Returns:
        The transformed examples without noise, in the shape and units of `x`.
    """
    return independent.transform(params, angle, x)


@gated()
def sample(
    key: PRNGKeyArray, params: Params, x: Examples
) -> tuple[Float[Array, "... D"], Float[Array, "... J"]]:
    """Draw (y, angle) for each x, with the angles from the prior.

    The gradient of a draw is right only for functions that are continuous on the circle, such as
    cos s, and not for s itself, which jumps at pi.

    Args:
        key: A JAX random key.
        params: The model, an `uncoupled.Params`.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.

    Returns:
        (y, angle): the transformed examples with noise, shaped as x is, and their angles, (..., J),
        in radians in [-pi, pi).
    """
    return independent.sample(key, params, x)
