"""Modified Bessel functions of the first kind, in logarithms."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from tsa_jax.core.arrays import as_floats, batch_shape
from tsa_jax.core.gate import gated
from tsa_jax.special.bessel_series import factor, log_iv_less

__all__ = ["log_i0", "log_iv"]
__dir__ = __all__.copy


@gated()
def log_i0(x: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
    """log I_0(x), for any finite x.

    Args:
        x: Real arguments of any sign and shape.

    Returns:
        The natural logarithm, in the shape of `x`.

    Examples:
        >>> print(f"{log_i0(1e4):.2f}")
        9994.48
    """
    (x,) = as_floats(x=x)
    return _log_i0(x)


@jax.custom_jvp
def _log_i0(x: Array) -> Array:
    parts = factor(x * x, jnp.abs(x))
    return parts.lead + parts.log_rest


_log_i0.defjvps(lambda change, _, x: change * (x * factor(x * x, jnp.abs(x)).ratio_over_x))


@gated()
def log_iv(n: Int[ArrayLike, "..."], x: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
    """log I_n(x) for integer n and x >= 0, and NaN for anything else. Differentiable in x.

    Args:
        n: Integer orders of any sign and shape.
        x: Finite arguments, at least 0, which broadcast with `n`.

    Returns:
        The natural logarithm, in the broadcast shape of `n` and `x`.

    Examples:
        >>> print(f"{log_iv(200, 1.0):.2f}")
        -1001.86
    """
    (x,) = as_floats(x=x)
    n = jnp.asarray(n)
    batch_shape(n=n.shape, x=x.shape)
    return log_iv_less(n, x, scaled=False)
