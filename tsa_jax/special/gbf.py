"""Generalized Bessel functions of many variables.

With tau_m = exp(i phase_m), the value of order n is the coefficient of t^n in

    G(t) = exp( sum_m x_m / 2 (tau_m t^m +- 1 / (tau_m t^m)) ),   + for kind I, - for kind J.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Complex, Float, Int

from tsa_jax.core.arrays import as_floats, batch_shape, check_count
from tsa_jax.core.gate import gated
from tsa_jax.core.trigonometry import cos_sin, principal
from tsa_jax.special import convolution, quadrature, tails

__all__ = ["Scaled", "all_orders", "by_convolution", "log_at_order"]
__dir__ = __all__.copy


_FEW = 96  # variables plus orders, up to which matrix products beat the FFT


class Scaled(NamedTuple):
    """Order n is `values[..., n + max_order] * exp(log_scale)`.

    Attributes:
        values: (..., 2 max_order + 1) complex, from order -max_order to max_order.
        log_scale: (...), the log of the factor that was taken out of each row.
    """

    values: Complex[Array, "... orders"]
    log_scale: Float[Array, "..."]


jax.export.register_namedtuple_serialization(Scaled, serialized_name="tsa_jax.Scaled")


@gated(max_order=None, kinds=None)
def all_orders(
    x: Float[ArrayLike, "... M"],
    phase: Float[ArrayLike, "... M"] | None = None,
    *,
    max_order: int,
    kinds: str = "I",
) -> Scaled:
    """Orders -max_order to max_order, accurate relative to the peak of |G| on the unit circle.

    With tau_m = exp(i phase_m), order n is the coefficient of t^n in

        G(t) = exp(sum_m x_m / 2 (tau_m t^m +- 1 / (tau_m t^m))),

    with + for kind I and - for kind J.

    Args:
        x: The real arguments x_1 to x_M, (..., M).
        phase: The phase of each variable, (..., M), in radians. Batch axes broadcast with those
            of `x`. None means zeros.
        max_order: The highest order, at least 0. Static.
        kinds: "I", "J", or a string with one of those letters per variable. Static.

    Returns:
        A named tuple (values, log_scale). `values` is complex, (..., 2 max_order + 1), and
        order n is `values[..., n + max_order] * exp(log_scale)`. `log_scale`, (...), is the log
        of the mean of |G| on the unit circle: for kind I the log of order 0, and for kind J
        zero.

    Examples:
        >>> values, log_scale = all_orders([50.0, -50.0], max_order=1)
        >>> print(f"{log_scale:.3f} {values[2].real:.4f}")
        53.411 0.2514
    """
    check_count("max_order", max_order, minimum=0)
    x, phase, is_i = _arguments(x, phase, kinds)
    cos, sin = jax.lax.optimization_barrier([x * part for part in cos_sin(phase)])
    # On t = exp(is), a variable adds x cos(ms + phase) to log G, or i x sin(ms + phase).
    real = jnp.stack([cos * is_i, -sin * is_i], axis=-1) if is_i.any() else None
    imaginary = None if is_i.all() else jnp.stack([sin * ~is_i, cos * ~is_i], axis=-1)
    if real is not None and imaginary is None and len(is_i) + max_order <= _FEW:
        log_mean, chords = quadrature.integrate(real, int(max_order), from_zero=False)
        positive = jax.lax.complex(1 + chords[..., 0], -chords[..., 1])
        centre = jnp.where(jnp.isnan(log_mean), jnp.nan, 1)[..., None]
        return Scaled(quadrature.two_sided(positive, centre=centre), log_mean)
    return Scaled(*quadrature.spectrum(real, imaginary, int(max_order)))


@gated(kinds=None)
def log_at_order(
    order: Int[ArrayLike, "..."],
    x: Float[ArrayLike, "... M"],
    phase: Float[ArrayLike, "... M"] | None = None,
    *,
    kinds: str = "I",
) -> Complex[Array, "..."]:
    """The complex logarithm of one order, accurate relative to the value however small that is.

    With tau_m = exp(i phase_m), order n is the coefficient of t^n in

        G(t) = exp(sum_m x_m / 2 (tau_m t^m +- 1 / (tau_m t^m))),

    with + for kind I and - for kind J.

    Args:
        order: Integer orders n of any sign, (...), which broadcast with the batch. Any other
            value gives NaN.
        x: The real arguments x_1 to x_M, (..., M).
        phase: The phase of each variable, (..., M), in radians. Batch axes broadcast with those
            of `x`. None means zeros.
        kinds: "I", "J", or a string with one of those letters per variable. Static.

    Returns:
        Complex logarithms, (...): the log of the modulus, plus i times the argument in radians.
        An exact zero gives -inf. It is NaN where its error would pass both what rounding the
        input causes, and 1e-8 of the value (1e-2 in float32).

    Examples:
        >>> print(f"{log_at_order(1000, [1000.0, -250.0], kinds='J').real / np.log(10):.2f}")
        -41.53
    """
    x, phase, is_i = _arguments(x, phase, kinds)
    order = jnp.asarray(order)
    shape = batch_shape(order=order.shape, x=x.shape[:-1])
    order = jnp.broadcast_to(jnp.where(order % 1 == 0, order.astype(x.dtype), jnp.nan), shape)
    x, phase = (jnp.broadcast_to(array, (*shape, len(is_i))) for array in (x, phase))
    return tails.log_coefficient(jax.lax.stop_gradient(order), x, phase, is_i)


@gated(max_order=None)
def by_convolution(
    x: Float[ArrayLike, "... M"], phase: Float[ArrayLike, "... M"] | None = None, *, max_order: int
) -> Scaled:
    """Kind I by the supplement's section 5, which convolves truncated tables of Bessel functions.

    This is for study and comparison with `all_orders`: it loses a factor exp(sum |x| - max f)
    of accuracy, where f is log G on the unit circle. A row is NaN where that, or cutting the
    tables near order max_order + 512 + 32 M, leaves its largest entry fewer than three digits.

    Args:
        x: The real arguments x_1 to x_M, (..., M).
        phase: The phase of each variable, (..., M), in radians. Batch axes broadcast with those
            of `x`. None means zeros.
        max_order: The highest order, at least 0. Static.

    Returns:
        A named tuple (values, log_scale). `values` is complex, (..., 2 max_order + 1), and
        order n is `values[..., n + max_order] * exp(log_scale)`. `log_scale`, (...), is sum
        |x|.

    Examples:
        >>> print(by_convolution([50.0, -50.0], max_order=0).values.real)
        [nan]
    """
    check_count("max_order", max_order, minimum=0)
    x, phase, _ = _arguments(x, phase, "I")
    return Scaled(*convolution.convolve_tables(x, phase, int(max_order)))


def _arguments(
    x: ArrayLike, phase: ArrayLike | None, kinds: str
) -> tuple[Array, Array, np.ndarray]:
    """x and phase broadcast together, and which variables are of kind I."""
    x, phase = as_floats(x=x, phase=0.0 if phase is None else phase)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have shape (..., M) with M >= 1, got {x.shape}")
    variables = x.shape[-1]
    if phase.ndim and phase.shape[-1] != variables:
        raise ValueError(f"phase must have shape (..., {variables}) like x, got {phase.shape}")
    if not isinstance(kinds, str) or set(kinds) - {"I", "J"} or len(kinds) not in (1, variables):
        raise ValueError(f"kinds must be 'I', 'J' or {variables} of those letters, got {kinds!r}")
    shape = (*batch_shape(x=x.shape[:-1], phase=phase.shape[:-1]), variables)
    is_i = np.broadcast_to([kind == "I" for kind in kinds], variables)
    return jnp.broadcast_to(x, shape), jnp.broadcast_to(principal(phase), shape), is_i
