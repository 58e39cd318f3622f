"""The one way in for users' arrays, which sees them before `jit` can narrow or unmask them."""

import contextlib
import dataclasses
import functools
import inspect
import numbers
import operator
import typing
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from tsa_jax.core.arrays import updated
from tsa_jax.core.labels import codes

_RECORDS = "params", "motion", "track", "after"  # arguments that are dataclasses of arrays
_STAGING_METHODS = "trace", "lower", "eval_shape"
_READY: set[type] = {float, type(None)}  # JAX's own array and tracer types join as they are met


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Strict modes are there to check the caller's code. Ours broadcasts on purpose."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


class PublicFunction:
    """A callable with the metadata of `function`, and the staging methods of `staged`.

    The methods are not in `__dict__`. JAX's transformations copy that to their results, so that
    `jit(grad(f)).lower` would lower f itself.
    """

    __slots__ = "__dict__", "__weakref__", "_call", "_staged"

    def __init__(self, function: Callable, call: Callable, staged: object) -> None:
        self._call, self._staged = call, staged
        functools.update_wrapper(self, function)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._call(*args, **kwargs)

    trace = property(lambda self: self._staged.trace)
    lower = property(lambda self: self._staged.lower)
    eval_shape = property(lambda self: self._staged.eval_shape)

    def __reduce__(self) -> str:
        return vars(self)["__qualname__"]  # It is pickled by name, like a function.

    def __repr__(self) -> str:
        return f"<function {self.__module__}.{self.__reduce__()}>"


def gated[Function: Callable](**static: Callable | None) -> Callable[[Function], Function]:
    """`jit` for a public function. Each `static` argument may have a function that tidies it."""

    def decorate(function: Function) -> Function:
        compiled = jax.jit(standard_promotion()(function), static_argnames=tuple(static))
        gates: dict[str, Callable] = {
            name: functools.partial(admit, name) for name in inspect.signature(function).parameters
        }
        for name, kind in function.__annotations__.items():
            if name in _RECORDS:
                gates[name] = functools.partial(admit_params, kind, name=name)
        gates |= {name: tidy or _same for name, tidy in static.items()}
        special: dict[str, Callable] = {"key": _same, "groups": codes}
        gates |= {name: own for name, own in special.items() if name in gates}
        in_order = tuple(gates.values())

        def through(method: Callable) -> Callable:
            def call(*given: object, **named: object) -> object:
                admitted = *map(operator.call, in_order, given), *given[len(in_order) :]
                return method(*admitted, **{n: gates.get(n, _same)(v) for n, v in named.items()})

            return call

        methods = {name: through(getattr(compiled, name)) for name in _STAGING_METHODS}
        return cast(
            Function, PublicFunction(function, through(compiled), SimpleNamespace(**methods))
        )

    return decorate


def admit(name: str, value: PyTree) -> PyTree:
    """`value` in a form that `jit` takes whole, or a ValueError that names it."""
    if type(value) in _READY:
        return value
    if isinstance(value, Array | jax.ShapeDtypeStruct):
        _READY.add(type(value))
        return value
    if dataclasses.is_dataclass(value):
        return admit_params(type(value), value)
    if type(value) is int:
        return float(value)
    if isinstance(value, list | tuple) and any(
        isinstance(v, Array) for v in jax.tree.leaves(value)
    ):
        return [admit(name, part) for part in value]
    array = on_host(name, value)
    if not array.dtype.isnative or array.dtype.itemsize > 8:
        array = array.astype(f"f{min(max(array.dtype.itemsize, 4), 8)}")
    if array.dtype.kind in "iu" and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array.astype(np.float32)  # JAX would wrap it round to 32 bits
    return array


def admit_params[Tree](kind: type[Tree], params: object, name: str = "params") -> Tree:
    """A model of this `kind`, with each of its arrays admitted."""
    if not isinstance(params, kind):
        raise ValueError(f"{name} must be {_title(kind)}, got {_title(type(params))}")
    if params is None:
        return cast(Tree, params)
    changed = {
        field: admitted
        for field, value in vars(params).items()
        if type(value) not in _READY
        and not params.__dataclass_fields__[field].metadata  # type: ignore[attr-defined]
        and (admitted := admit(field, value)) is not value
    }
    return updated(params, **changed) if changed else params


def on_host(name: str, value: object) -> np.ndarray:
    """`value` as a NumPy array of real numbers, with no copy where it is one already."""
    if type(value) is not np.ndarray:
        parts = jax.tree.leaves(value) if isinstance(value, list | tuple) else [value]
        if any(map(np.ma.is_masked, parts)):
            raise ValueError(
                f"{name} has masked entries, which would count as data: leave them out, "
                "as with .compressed(), or fill them, as with .filled(np.nan)"
            )
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is not an array: {error}") from None
    if value.dtype.kind == "O" and all(isinstance(v, numbers.Real) for v in value.flat):
        return value.astype(float)  # integers past 64 bits
    if value.dtype.kind not in "biuf" and not jnp.issubdtype(value.dtype, jnp.floating):
        raise ValueError(f"{name} must hold real numbers, got dtype {value.dtype}")
    return value


def _title(kind: type) -> str:
    kind = next(iter(typing.get_args(kind)), kind)
    module = kind.__module__.rpartition(".")[2]
    return {"builtins": "", "protocol": "a model's "}.get(module, f"{module}.") + kind.__name__


def _same[Tree](value: Tree) -> Tree:
    return value
