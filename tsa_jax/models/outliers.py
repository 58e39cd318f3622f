"""Steps whose evidence contradicts the messages, where sums on the grid lose their digits.

Such a step is about as likely as a jump, or as two. The rounding of its weights, where the messages
are high, can outweigh that. So it is summed afresh, on a grid that resolves the evidence itself.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import Arrays, to_complex, with_value
from tsa_jax.core.bit_loops import fold_true
from tsa_jax.core.gate import standard_promotion
from tsa_jax.core.row_kernels import Kernel
from tsa_jax.core.trigonometry import phasor
from tsa_jax.models import transitions
from tsa_jax.models.transitions import Messages
from tsa_jax.special import quadrature

_BLOCK = 1024  # nodes summed at a time
_CHUNK = 2  # outliers worked out at a time
_Repair = tuple[Array, Array, Array, Messages]  # the step, which messages differ, they, and all


def mended(
    messages: Messages, evidence: Array, weights: Array, step: Array, jump: Array
) -> Messages:
    """`messages`, passed again with care where steps lost digits. They keep their derivatives."""
    rows = evidence.shape[1]
    by_row = [
        jnp.moveaxis(array, axis, 0)
        for array, axis in zip((*messages, evidence, weights), (2, 2, 1, 1), strict=True)
    ]
    by_row += [jnp.broadcast_to(array, (rows, array.size)) for array in (step, jump)]
    better = (jnp.moveaxis(array, 0, 2) for array in _pass_again(*lax.stop_gradient(by_row)))
    return Messages(*map(with_value, messages, better))


def posterior(evidence: Array, weights: Array, messages: list[Array], jump: Array) -> Array:
    """Each step's posterior on the grid, (..., nodes), up to a factor, given these messages."""
    around = functools.reduce(jnp.multiply, [jump + (1 - jump) * side for side in messages])
    plain = weights * around
    outlier = _lost_digits(plain.mean(axis=-1), around, jump)
    fixed = lax.stop_gradient((evidence, jnp.broadcast_to(jump, outlier.shape), *messages))
    (exact,) = _resolved(outlier, *fixed, batch_ndim=outlier.ndim)
    exact = _following(evidence, exact) * (1 + _relative_change(around))
    return jnp.where(outlier[..., None], exact, plain)


def _lost_digits(likelihood: Array, message: Array, jump: Array) -> Array:
    trusted = transitions.rounding(message) / jnp.finfo(message.dtype).eps ** 0.7
    return (likelihood < trusted) & (jump > 0)


@Kernel
def _pass_again(*by_row: Array) -> tuple[Array, ...]:
    """From each step that lost digits, until the new messages have rejoined the old."""
    old = Messages(*(jnp.moveaxis(array, 0, 2) for array in by_row[:2]))
    (evidence, weights), (step, jump) = (jnp.moveaxis(a, 0, 1) for a in by_row[2:4]), by_row[4:]
    count, sides, _ = old.likelihoods.shape
    steps = transitions.each_way(step, sides)
    lost = _lost_digits(old.likelihoods, old.densities[:-1], jump[:, 0])
    wanted = jnp.append(lost.any(axis=(1, 2)), True)
    next_lost = lax.cummin(jnp.where(wanted, np.arange(count + 1, dtype="i4"), count), reverse=True)

    def advance(state: _Repair) -> _Repair:
        t, apart, message, (densities, likelihoods) = state
        now = jnp.stack([t, count - 1 - t][:sides])
        joint, likelihood = transitions.update(message, weights[now], jump)
        outlier = _lost_digits(likelihood, message, jump[:, 0])
        given = outlier, evidence[now], jnp.broadcast_to(jump[:, 0], outlier.shape), message
        exact = lax.cond(outlier.any(), lambda: _resolved(*given, batch_ndim=2)[0], lambda: joint)
        after = transitions.stepped(jnp.where(outlier[..., None], exact, joint), steps)
        # Reading the arrays that are being written would make XLA copy them at every step.
        apart, before = apart | lost[t], old.densities[t + 1]
        after = jnp.where(apart[..., None], after, before)
        new = Messages(
            densities.at[t + 1].set(after),
            likelihoods.at[t].set(jnp.where(apart, likelihood, old.likelihoods[t])),
        )
        apart = jnp.abs(after - before).max(axis=-1) > 8 * transitions.rounding(after)
        t = jnp.where(apart.any(), t + 1, next_lost[t + 1])
        return t, apart, jnp.where(apart[..., None], after, old.densities[t]), new

    start = next_lost[0], jnp.zeros_like(lost[0]), old.densities[next_lost[0]], old
    better = lax.while_loop(lambda state: state[0] < count, advance, start)[-1]
    return tuple(jnp.moveaxis(array, 2, 0) for array in better)


def _relative_change(value: Array) -> Array:
    """0, with the derivative of the logarithm."""
    fixed = lax.stop_gradient(value)
    return (value - fixed) / jnp.maximum(fixed, jnp.finfo(value.dtype).eps ** 2)


@jax.custom_jvp
def _following(evidence: Array, posterior: Array) -> Array:
    """`posterior`, with the derivative that it has through the evidence."""
    return posterior


@_following.defjvp
@standard_promotion()
def _following_jvp(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    posterior = _following(*primals)
    return posterior, posterior * transitions.on_grid(tangents[0] / 2, posterior.shape[-1], mean=0)


@Kernel
def _resolved(wanted: Array, evidence: Array, jump: Array, *messages: Array) -> tuple[Array]:
    """The `wanted` posteriors, cut to the harmonics that the messages' grid holds."""
    (rows, nodes), order, form = messages[0].shape, evidence.shape[1], jnp.finfo(evidence.dtype)
    size = nodes * max(_BLOCK // nodes, 2)

    def fill(results: Array, row: Array) -> Array:
        eta = jnp.where(row[:, None, None] < rows, evidence[row], 0)
        spectra = [jnp.fft.rfft(message[row]) / nodes for message in messages]
        copies = jnp.ceil(quadrature.nodes_needed(eta, 2 * nodes).max() / size)

        def add_copy(copy: Array, sums: Arrays) -> Arrays:
            shift = 2 * math.pi / size * copy / copies
            turns = phasor(shift * np.arange(nodes // 2 + 1, dtype=eta.dtype))
            terms = jnp.pad(to_complex(eta).conj() / 2, ((0, 0), (1, 0))) * turns[: order + 1]
            f = size * jnp.fft.irfft(terms, size)
            top = jnp.maximum(sums[0], f.max(axis=1, keepdims=True))
            density = jnp.exp(f - top)
            for spectrum in spectra:
                message = size * jnp.fft.irfft(spectrum * turns, size)
                rounding = 2 * form.eps * jnp.abs(spectrum).sum(axis=1, keepdims=True)
                message = jnp.where(message > rounding, message, 0)
                density *= jump[row, None] + (1 - jump[row, None]) * message
            gain = jnp.fft.rfft(density)[:, : nodes // 2 + 1] * turns.conj()
            return top, sums[1] * jnp.exp(sums[0] - top) + gain

        start: Arrays = jnp.full_like(eta[:, :1, 0], form.min), 0 * spectra[0]
        total = lax.fori_loop(jnp.int32(0), copies.astype(jnp.int32), add_copy, start)[1]
        return results.at[row].set(nodes * jnp.fft.irfft(total / total[:, :1].real, nodes))

    return (fold_true(fill, jnp.zeros_like(messages[0]), wanted, min(_CHUNK, rows)),)
