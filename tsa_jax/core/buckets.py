"""Plain calls on small batches of nearly the same size share one compiled program."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tsa_jax.core.gate import PublicFunction

_MOST_ROWS = 4096  # padding them costs a few milliseconds at most, and compiling a few seconds


def bucketed[Function: Callable](**own_axes: int) -> Callable[[Function], Function]:
    """Pad the batch to a power of two. These arguments have so many axes besides the batch's."""

    def decorate(function: Function) -> Function:
        order = list(inspect.signature(function).parameters)

        def call(*given: object, **named: object) -> object:
            arguments = dict(zip(order, given, strict=False)) | named
            batched = _batched(arguments, own_axes)
            rows = max(map(len, batched.values()), default=0)
            if rows & (rows - 1) and len(arguments) == len(given) + len(named):
                padded = arguments | {name: _padded(array) for name, array in batched.items()}
                # `jit` compiles anew for an argument that moves from a position to a keyword.
                by_position = [padded.pop(name) for name in order[: len(given)]]
                # An error should name the user's own shapes, so the call below raises it.
                with contextlib.suppress(ValueError):
                    return _first(function(*by_position, **padded), rows)
            return function(*given, **named)

        return cast(Function, PublicFunction(function, call, staged=function))

    return decorate


def _batched(arguments: dict[str, object], own_axes: dict[str, int]) -> dict[str, Array]:
    """The arrays with a batch axis, if they share one that is short, and nothing is traced."""
    batched, shape = {}, getattr(arguments.get("params"), "shape", ())
    for name, axes in own_axes.items():
        array = cast(Array, arguments.get(name))
        if isinstance(array, float):
            continue
        if isinstance(array, jax.core.Tracer) or not _is_plain(array):
            return {}
        # A picture of the wrong height must not be padded to the right one.
        axes = len(shape) if shape and array.shape[-1:] != (math.prod(shape),) else axes
        if array.ndim > axes + 1:
            return {}
        if array.ndim > axes:
            batched[name] = array
    if len(lengths := set(map(len, batched.values()))) != 1 or max(lengths) > _MOST_ROWS:
        return {}
    traced = any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves([*arguments.values()])
    )
    return {} if traced else batched


def _is_plain(array: object) -> bool:
    return type(array) is np.ndarray or (isinstance(array, Array) and len(array.devices()) == 1)


def _padded(array: Array) -> Array | np.ndarray:
    """With copies of the last row, which ask no more of a kernel than it does."""
    widths = [(0, (1 << len(array).bit_length()) - len(array))] + [(0, 0)] * (array.ndim - 1)
    return (jnp if isinstance(array, Array) else np).pad(array, widths, "edge")


@functools.partial(jax.jit, static_argnums=1)
def _first[Tree](result: Tree, rows: int) -> Tree:
    return jax.tree.map(lambda array: array[:rows], result)
