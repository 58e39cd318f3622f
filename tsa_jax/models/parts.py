"""The parts that widen the paper's model: their checks, and the frame that the group acts in."""

import jax.numpy as jnp
from jax import Array

from tsa_jax.core.arrays import matmul
from tsa_jax.models.protocol import Parts


def checked(given: dict[str, Array], dimension: int, columns: int) -> dict[str, Array]:
    """Raise ValueError for a wrong shape, and put NaN for a value that is out of range."""
    lines = min(given["lines"].size // dimension, dimension - columns) if "lines" in given else 0
    shapes = {
        "centre": (dimension,),
        "metric": (dimension, dimension),
        "lines": (dimension, lines),
        "gains": (columns // 2 + lines,),
        "levels": (columns // 2 + lines,),
        "unrelated": (),
        "unrelated_moments": (2, columns + lines),
    }
    for name, part in given.items():
        if part.shape != shapes[name]:
            raise ValueError(f"{name} must have shape {shapes[name]}, got {part.shape}")
    if ("unrelated" in given) != ("unrelated_moments" in given):
        raise ValueError("unrelated and unrelated_moments must be given together")
    if "levels" not in given:
        return given
    return given | {"levels": jnp.where(given["levels"] > 0, given["levels"], jnp.nan)}


def framed(parts: Parts, x: Array) -> Array:
    """A (x - centre)."""
    x = x if parts.centre is None else x - parts.centre
    return x if parts.metric is None else matmul(x, parts.metric.T)


def unframed(parts: Parts, x: Array) -> Array:
    x = x if parts.metric is None else matmul(x, jnp.linalg.inv(parts.metric).T)
    return x if parts.centre is None else x + parts.centre


def log_volume(parts: Parts) -> Array | float:
    """What the frame adds to a log density."""
    return 0.0 if parts.metric is None else jnp.linalg.slogdet(parts.metric)[1]
