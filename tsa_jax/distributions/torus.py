"""The generalized von Mises distribution on a torus of R = 1, 2 or 3 angles.

Its density is exp f(s) / Z, with f(s) = sum_m eta[m, 0] cos(k_m . s) + eta[m, 1] sin(k_m . s). The
static argument `harmonics` lists the M integer vectors k_m. Rows of eta that are not finite, or
whose concentrations sum to more than 1e9, give NaN. So does a ridge too sharp to cover with 2^28
nodes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray

from tsa_jax.core.arrays import as_floats, batch_shape
from tsa_jax.core.buckets import bucketed
from tsa_jax.core.gate import gated
from tsa_jax.core.integers import Vectors, distinct_directions
from tsa_jax.core.trigonometry import principal, wrap
from tsa_jax.distributions import fitting
from tsa_jax.distributions.conventions import checked, sample_shape
from tsa_jax.special.quadrature import checked_harmonics, over, within_limit

__all__ = ["fit", "log_normalizer", "log_prob", "mode", "moments", "sample"]
__dir__ = __all__.copy


@bucketed(eta=2)
@gated(harmonics=checked_harmonics)
def log_normalizer(eta: Float[ArrayLike, "... M 2"], *, harmonics: Vectors) -> Float[Array, "..."]:
    """log Z, the log of the integral of exp f over the torus.

    Args:
        eta: Natural parameters, (..., M, 2), of the density exp f(s) / Z. Row m holds the
            coefficients of cos(k_m . s) and sin(k_m . s) in f.
        harmonics: The M non-zero integer vectors k_m, (M, R), with R from 1 to 3. Static.

    Returns:
        log Z, (...), in nats. NaN where `eta` is not finite, its concentrations sum to more
        than 1e9, or a ridge is too sharp to cover with 2^28 nodes.

    Examples:
        >>> print(f"{log_normalizer([[3.0, 0.0], [0.0, 4.0]], harmonics=((1, 0), (1, 1))):.4f}")
        7.6860
    """
    (eta,) = checked((len(harmonics), 2), eta=eta)
    return eta[..., 0].sum(axis=-1) + (over(harmonics).log_mean(eta) + over(harmonics).log_volume)


@bucketed(eta=2)
@gated(harmonics=checked_harmonics)
def moments(eta: Float[ArrayLike, "... M 2"], *, harmonics: Vectors) -> Float[Array, "... M 2"]:
    """(E cos k_m . s, E sin k_m . s), which is the gradient of `log_normalizer`.

    Args:
        eta: Natural parameters, (..., M, 2), of the density exp f(s) / Z. Row m holds the
            coefficients of cos(k_m . s) and sin(k_m . s) in f.
        harmonics: The M non-zero integer vectors k_m, (M, R), with R from 1 to 3. Static.

    Returns:
        The expected cosines and sines, (..., M, 2).
    """
    (eta,) = checked((len(harmonics), 2), eta=eta)
    return jax.grad(lambda eta: log_normalizer(eta, harmonics=harmonics).sum())(eta)


@bucketed(eta=2)
@gated(harmonics=checked_harmonics)
def mode(eta: Float[ArrayLike, "... M 2"], *, harmonics: Vectors) -> Float[Array, "... R"]:
    """The global maximum of the density: one of them in a tie, and 0 for the uniform density.

    Args:
        eta: Natural parameters, (..., M, 2), of the density exp f(s) / Z. Row m holds the
            coefficients of cos(k_m . s) and sin(k_m . s) in f.
        harmonics: The M non-zero integer vectors k_m, (M, R), with R from 1 to 3. Static.

    Returns:
        Angles, (..., R), in radians in [-pi, pi).
    """
    (eta,) = checked((len(harmonics), 2), eta=eta)
    return jnp.where(within_limit(eta)[..., None], over(harmonics).argmax(eta), jnp.nan)


@bucketed(eta=2, s=1)
@gated(harmonics=checked_harmonics)
def log_prob(
    eta: Float[ArrayLike, "... M 2"], s: Float[ArrayLike, "... R"], *, harmonics: Vectors
) -> Float[Array, "..."]:
    """f(s) - log Z, measured from the mode so that high concentrations do not cancel.

    Args:
        eta: Natural parameters, (..., M, 2), of the density exp f(s) / Z. Row m holds the
            coefficients of cos(k_m . s) and sin(k_m . s) in f.
        s: Angles in radians, (..., R). Batch axes broadcast with those of `eta`.
        harmonics: The M non-zero integer vectors k_m, (M, R), with R from 1 to 3. Static.

    Returns:
        The log of the density per radian^R, (...), in nats.
    """
    eta, s = as_floats(eta=eta, s=s)
    checked((len(harmonics), 2), eta=eta)
    if s.shape[-1:] != (len(harmonics[0]),):
        raise ValueError(f"s must have shape (..., {len(harmonics[0])}), got {s.shape}")
    batch_shape(eta=eta.shape[:-2], s=s.shape[:-1])
    peak = (domain := over(harmonics)).centre(eta)
    return domain.log_prob_from_zero(domain.turn(eta, peak), wrap(principal(s) - peak))


@gated(shape=sample_shape, harmonics=checked_harmonics)
def sample(
    key: PRNGKeyArray,
    eta: Float[ArrayLike, "... M 2"],
    shape: tuple[int, ...] = (),
    *,
    harmonics: Vectors,
) -> Float[Array, "... R"]:
    """Exact, independent draws, of shape `shape` + batch shape + (R,).

    They have reparameterised gradients in eta if the harmonics lie on one line. Otherwise,
    asking for one raises ValueError.

    The gradient of a draw is right only for functions that are continuous on the circle, such as
    cos s, and not for s itself, which jumps at pi.

    Args:
        key: A JAX random key.
        eta: Natural parameters, (..., M, 2), of the density exp f(s) / Z. Row m holds the
            coefficients of cos(k_m . s) and sin(k_m . s) in f.
        shape: The leading axes of the draws. The default gives one draw for each distribution.
            Static.
        harmonics: The M non-zero integer vectors k_m, (M, R), with R from 1 to 3. Static.

    Returns:
        Angles in radians in [-pi, pi), of shape `shape` + the batch shape of `eta` + (R,).
    """
    (eta,) = checked((len(harmonics), 2), eta=eta)
    return over(harmonics).draw(key, eta, shape)


@gated(harmonics=checked_harmonics)
def fit(
    angles: Float[ArrayLike, "... N R"],
    *,
    harmonics: Vectors,
    weights: Float[ArrayLike, "... N"] | None = None,
) -> fitting.Fit:
    """The maximum-likelihood distribution with these harmonics, for each sample of points.

    Too few distinct points, or points on a ridge, have no optimum. Then, and where the sample's
    moments cannot be matched in this precision, `converged` is False and `eta` is NaN.

    Args:
        angles: N points for each fit, (..., N, R), in radians.
        harmonics: The M distinct non-zero integer vectors k_m, (M, R), counting k and -k as one,
            with R from 1 to 3. Static.
        weights: Non-negative weights, (..., N), of any total, which broadcast with the points.
            None weighs all alike.

    Returns:
        A result that unpacks as (eta, converged): natural parameters, (..., M, 2), and booleans,
        (...). It also has `log_likelihood`, (...), and the `covariance` of the flat eta,
        (..., 2M, 2M). For these two a weight is a count.
    """
    if len(distinct_directions(np.array(harmonics))) < len(harmonics):
        raise ValueError(f"harmonics must be distinct, counting k and -k as one: {harmonics}")
    angles, size = jnp.asarray(angles), len(harmonics[0])
    if angles.ndim < 2 or angles.shape[-1] != size or angles.shape[-2] == 0:
        raise ValueError(f"angles must have shape (..., N, {size}) with N >= 1, got {angles.shape}")
    return fitting.fit(angles, weights, harmonics)
