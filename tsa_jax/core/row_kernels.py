"""Functions of rows that loop on their data, made safe for every JAX transformation."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from tsa_jax.core.arrays import Arrays
from tsa_jax.core.gate import standard_promotion
from tsa_jax.core.platforms import written_for

Axes = Sequence[int | None]  # where `vmap` put its axis in each array, if anywhere
Rule = Callable[..., tuple[Arrays, Arrays]]


class Kernel:
    """Wrap a function from (rows, ...) arrays to a tuple of them as a JAX primitive.

    Axes that `vmap` adds join the rows, so loops with traced trip counts are never batched, and
    derivatives come from `defjvp`, so autodiff never enters a loop. The function is traced for the
    platform that it is lowered to, and may ask `platforms` which kind that is.
    """

    def __init__(self, function: Callable[..., tuple[Array, ...]]) -> None:
        @functools.cache
        def compiled(**static: object) -> Callable[..., Arrays]:
            return jax.jit(standard_promotion()(functools.partial(function, **static)))

        def evaluate(accelerator: bool, *rows: Array, **static: object) -> list[Array]:
            with written_for(accelerator=accelerator):
                return list(compiled(**static)(*rows))

        def evaluate_here(*rows: Array, **static: object) -> list[Array]:
            return evaluate(jax.default_backend() != "cpu", *rows, **static)

        def shapes(*rows: object, **static: object) -> Sequence[object]:
            return jax.make_jaxpr(functools.partial(evaluate_here, **static))(*rows).out_avals

        self._primitive = primitive = Primitive(f"tsa{function.__name__}")
        primitive.multiple_results = True
        primitive.def_impl(evaluate_here)
        primitive.def_abstract_eval(shapes)
        for platform, accelerator in ("cpu", False), (None, True):
            rule = mlir.lower_fun(functools.partial(evaluate, accelerator))
            mlir.register_lowering(primitive, rule, platform)
        batching.fancy_primitive_batchers[primitive] = self._batched

    def __call__(self, *arrays: Array, batch_ndim: int = 1, **static: object) -> tuple[Array, ...]:
        """Apply the function over the first `batch_ndim` axes, which the arrays share."""
        batch = arrays[0].shape[:batch_ndim]
        if any((sharding := jax.typeof(arrays[0]).sharding).spec):
            # The batch is split over explicit mesh axes, so each device loops over its own rows.
            rows_only = sharding.update(spec=PartitionSpec(*sharding.spec[:batch_ndim]))
            own = functools.partial(self, batch_ndim=batch_ndim, **static)
            spread = jax.shard_map(own, mesh=sharding.mesh, out_specs=rows_only.spec)
            return spread(*(jax.sharding.reshard(array, rows_only) for array in arrays))
        rows = [array.reshape(math.prod(batch), *array.shape[batch_ndim:]) for array in arrays]
        results = self._primitive.bind(*rows, **static)
        return tuple(result.reshape(batch + result.shape[1:]) for result in results)

    def defjvp(self, rule: Rule) -> Rule:
        """Register `rule(primals, tangents, **static) -> (results, their tangents)`."""

        @standard_promotion()
        def with_dense_zeros(
            primals: Arrays, changes: Arrays, **static: object
        ) -> tuple[Arrays, ...]:
            results, changes = rule(primals, [ad.instantiate_zeros(t) for t in changes], **static)
            return list(results), list(changes)

        ad.primitive_jvps[self._primitive] = with_dense_zeros
        return rule

    def _batched(self, _: object, arrays: Arrays, axes: Axes, **static: int) -> tuple[Arrays, Axes]:
        if all(axis is None for axis in axes):
            return (results := self(*arrays, **static)), [None] * len(results)
        return self._merge_into_rows(arrays, axes, **static)

    def _merge_into_rows(self, arrays: Arrays, axes: Axes, **static: int) -> tuple[Arrays, Axes]:
        in_front = jax.vmap(lambda *same: same, tuple(axes))(*arrays)
        results = self(*in_front, batch_ndim=2, **static)
        return results, [0] * len(results)


class QueryKernel(Kernel):
    """A kernel whose second array is queries, (rows, S), and whose results start with those axes.

    Where `vmap` maps the queries alone, they join those of their row and share its work.
    """

    def _merge_into_rows(self, arrays: Arrays, axes: Axes, **static: int) -> tuple[Arrays, Axes]:
        if axes[1] is None or sum(axis is not None for axis in axes) > 1:
            return super()._merge_into_rows(arrays, axes, **static)
        queries = jnp.moveaxis(arrays[1], axes[1], 1)
        results = self(arrays[0], lax.collapse(queries, 1, 3), *arrays[2:], **static)
        return [r.reshape(queries.shape + r.shape[2:]) for r in results], [1] * len(results)
