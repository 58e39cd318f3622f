"""Dataclasses that pass through `jit` and `jax.export`."""

import json

import jax


def register(kind: type, *, name: str) -> None:
    """Register a dataclass with JAX, and with `jax.export` under a lasting name."""

    def frozen(value: object) -> object:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    jax.export.register_pytree_node_serialization(
        jax.tree_util.register_dataclass(kind),
        serialized_name=f"tsa_jax.{name}",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=lambda text: frozen(json.loads(text)),
    )
