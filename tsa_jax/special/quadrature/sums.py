"""Sums over nodes of exp(f - top), alone and times each chord."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


def kahan(total: Array, gain: Array) -> tuple[Array, Array]:
    """Their sum, and what rounding dropped from it, which the next gain should include."""
    after = total + gain
    return after, gain - (after - total)


class Sums(NamedTuple):
    top: Array
    mass: Array
    chords: Array  # (rows, 2 order)

    def with_rows(self, rows: Array, sums: "Sums") -> "Sums":
        """Return a copy with `sums` at the indices `rows`. Indices out of range are dropped."""
        return Sums(*(whole.at[rows].set(part) for whole, part in zip(self, sums, strict=True)))


class RunningSums(NamedTuple):
    """`Sums` that grow a chunk at a time, and keep what rounding drops, however many come."""

    top: Array
    totals: Array  # the mass, then the chords
    dropped: Array

    @classmethod
    def empty(cls, like: Array, order: int) -> "RunningSums":
        zeros = jnp.zeros_like(like, shape=(len(like), 1 + 2 * order))
        return cls(jnp.full_like(like, jnp.finfo(like.dtype).min), zeros, zeros)

    def raised_to(self, top: Array) -> "RunningSums":
        scale = jnp.exp(self.top - top)[:, None]
        return RunningSums(top, self.totals * scale, self.dropped * scale)

    def added(self, row: Array, mass: Array, chords: Array) -> "RunningSums":
        gain = self.dropped.at[row].add(jnp.concatenate([mass[:, None], chords], axis=1))
        return RunningSums(self.top, *kahan(self.totals, gain))

    def finished(self) -> Sums:
        return Sums(self.top, self.totals[:, 0], self.totals[:, 1:])
