"""Differentiation rules for functions that compute their own gradients."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from tsa_jax.core.arrays import Arrays
from tsa_jax.core.gate import standard_promotion


def call_with_gradients(function: Callable[..., tuple[Array, Arrays]], *arrays: Array) -> Array:
    """Return the value of `function`, with a JVP rule built from the gradients that it returns.

    `function(*arrays, argnums=...)` returns (value, gradients), with one gradient for each index
    in `argnums`. A gradient has the shape of its argument's leading axes, then that of the value.
    The rule is linear, so reverse mode works. Higher derivatives differentiate the gradients.
    """

    @jax.custom_jvp
    @standard_promotion()
    def evaluate(*arrays: Array) -> Array:
        return function(*arrays, argnums=())[0]

    @functools.partial(evaluate.defjvp, symbolic_zeros=True)
    @standard_promotion()
    def compute_jvp(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
        argnums = tuple(n for n, t in enumerate(tangents) if not isinstance(t, SymbolicZero))
        value, gradients = function(*primals, argnums=argnums)
        terms = [
            jnp.sum(gradient * tangents[index], axis=range(gradient.ndim - value.ndim))
            for index, gradient in zip(argnums, gradients, strict=True)
        ]
        return value, sum(terms[1:], terms[0])

    return evaluate(*arrays)
