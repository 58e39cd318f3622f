"""The series behind the Bessel functions, in forms that the distributions can use directly."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_MAX_CHAIN_LENGTH = 15  # Coefficients of the longest polynomial that is evaluated sequentially.


class Factored(NamedTuple):
    """I_0(x) and A = I_1(x) / I_0(x), with the part that grows like x kept apart.

    Each field is smooth at x = 0, and none is a difference of large numbers.
    """

    lead: Array  # x where x is large, and 0 elsewhere
    log_rest: Array  # log I_0(x) - lead
    ratio_over_x: Array  # A / x
    shortfall: Array  # lead - x A
    scaled_i0: Array  # exp(log_rest), for callers that need it only to an absolute error

    @property
    def deficit(self) -> Array:
        """1 - A where x is large, and of no use elsewhere."""
        return self.shortfall / jnp.where(self.lead > 0, self.lead, 1)


def log_iv_less(n: Array, x: Array, *, scaled: bool) -> Array:
    """log I_n(x), less x if `scaled`: a power series near the origin, Debye's expansion beyond."""
    switch, powers, terms = (10, 18, 7) if x.dtype == np.float32 else (26, 42, 15)
    valid = (n % 1 == 0) & (x >= 0) & (x < jnp.inf)
    n = jax.lax.stop_gradient(jnp.abs(n.astype(x.dtype)))
    small = (n * n + x * x < switch**2) | (x == 0)

    near = jnp.where(small, x, 1)
    quarter, excess = near * near / 4, jnp.zeros_like(near)
    for k in range(powers, 0, -1):
        excess = (1 + excess) * (quarter / (k * (k + n)))
    leading = n * (jnp.log(jnp.where(n == 0, 1, near)) - math.log(2))
    series = leading - jnp.where(n < 2, 0, jax.lax.lgamma(n + 1)) + jnp.log1p(excess)

    far = jnp.where(small, switch, x)
    radius = jnp.hypot(n, far)
    tail = jnp.zeros_like(radius)
    for polynomial in reversed(_debye(terms)):
        tail = tail / radius + _horner(polynomial, (n / radius) ** 2)
    beyond = n * (n / (radius + far))  # radius - x
    # This is n asinh(n / x), in forms that neither cancel nor overflow.
    steep = far < 1
    gentle = jnp.log1p((n + beyond) / jnp.where(steep, 1, far))
    decay = n * jnp.where(steep, jnp.log(n + radius) - jnp.log(far), gentle)
    debye = beyond - decay + jnp.log(tail * jax.lax.rsqrt(radius) / math.sqrt(2 * math.pi))
    value = jnp.where(small, series - scaled * near, debye + (not scaled) * far)
    return value * jnp.where(valid, 1, jnp.nan)


def factor(square: Array, root: Array | None = None) -> Factored:
    """Evaluate at x = sqrt(square). Give `root` too where the square may have overflowed."""
    switch, powers, inverse_powers = (10, 17, 9) if square.dtype == np.float32 else (22, 38, 20)
    small = square < switch**2
    # Each branch gets a harmless argument where it is not used, to keep NaN out of gradients.
    quarter = jnp.where(small, square, 0) / 4
    x = jnp.sqrt(jnp.where(small, 1, square)) if root is None else jnp.where(small, 1, root)

    excess = quarter * _horner([1 / math.factorial(k) ** 2 for k in range(1, powers)], quarter)
    i1_over_x = _horner(
        [0.5 / math.factorial(k) / math.factorial(k + 1) for k in range(powers)], quarter
    )
    zeroth, first = _hankel(0, inverse_powers), _hankel(1, inverse_powers)
    tail = _horner(zeroth, 1 / x)
    shortfall = _horner((zeroth - first)[1:], 1 / x) / tail
    ratio_over_x = jnp.where(small, i1_over_x / (1 + excess), (1 - shortfall / x) / x)
    scaled_tail = tail * jax.lax.rsqrt(x) / math.sqrt(2 * math.pi)
    return Factored(
        lead=jnp.where(small, 0, x),
        log_rest=jnp.where(small, jnp.log1p(excess), jnp.log(scaled_tail)),
        ratio_over_x=ratio_over_x,
        shortfall=jnp.where(small, -4 * quarter * ratio_over_x, shortfall),
        scaled_i0=jnp.where(small, 1 + excess, scaled_tail),
    )


@functools.cache
def _hankel(order: int, terms: int) -> np.ndarray:
    """Coefficients in 1 / x of I_n(x) sqrt(2 pi x) exp(-x)."""
    return np.cumprod([1, *(((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, terms))])


@functools.cache
def _debye(terms: int) -> list[np.ndarray]:
    """Coefficients in p^2 of Debye's polynomials U_k(p) / p^k, from their recurrence."""
    p = np.polynomial.Polynomial([0, 1])
    polynomials = [p**0]
    for _ in range(terms - 1):
        last = polynomials[-1]
        polynomials.append(
            p**2 * (1 - p**2) * last.deriv() / 2 + ((1 - 5 * p**2) * last).integ() / 8
        )
    return [polynomial.coef[k::2] for k, polynomial in enumerate(polynomials)]


def _horner(coefficients: Sequence[float] | np.ndarray, x: Array) -> Array:
    """A polynomial whose derivative is another such, which compiles far faster than autodiff."""

    @jax.custom_jvp
    def evaluate(x: Array) -> Array:
        if len(coefficients) <= _MAX_CHAIN_LENGTH:
            return _evaluate_chain(coefficients, x)
        # Four interleaved chains run in parallel, where one would wait for each multiply-add.
        fourth_power = (x * x) * (x * x)
        chains = [_evaluate_chain(coefficients[start::4], fourth_power) for start in range(4)]
        return chains[0] + x * (chains[1] + x * (chains[2] + x * chains[3]))

    slopes = np.polynomial.polynomial.polyder(coefficients)
    evaluate.defjvps(lambda change, _, x: change * _horner(slopes, x))
    return evaluate(x)


def _evaluate_chain(coefficients: Sequence[float] | np.ndarray, x: Array) -> Array:
    """Evaluate a polynomial by Horner's rule."""
    value = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = value * x + float(coefficient)
    return value
