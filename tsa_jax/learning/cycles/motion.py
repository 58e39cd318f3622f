"""Learn how the angle moves in a sequence, by EM on a grid."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tsa_jax.learning.cycles import curves, refine, search, starts
from tsa_jax.learning.cycles.components import MOST_SIZE, Cloud
from tsa_jax.learning.cycles.search import Candidate
from tsa_jax.models import transitions

NODES = 256
_LEAST_SPREAD = 2 * np.pi / NODES / 2  # finer steps would stick to the grid
_LEAST_JUMP, _MOST_JUMP = 1e-4, 0.1
_STEPS = 8  # of EM between comparisons


class Steps(NamedTuple):
    """A `Motion` in training."""

    spread: float
    drift: float
    jump: float

    @classmethod
    def between(cls, weights: np.ndarray) -> "Steps":
        """A first guess, from neighbouring samples."""
        directions = curves.mean_direction(weights)
        products = directions[1:] * directions[:-1].conj()
        return cls.of(products.sum() / np.abs(products).sum(), 0)

    @classmethod
    def of(cls, mean_step: complex, jump: float) -> "Steps":
        spread = math.sqrt(max(-2 * math.log(abs(mean_step) + 1e-3 * (abs(mean_step) < 1e-3)), 0))
        jump = float(np.clip(jump, _LEAST_JUMP, _MOST_JUMP))
        return cls(max(spread, _LEAST_SPREAD), float(np.angle(mean_step)), jump)

    def follow(self, logs: np.ndarray, *, jumps: bool) -> tuple[np.ndarray, float, "Steps"]:
        """From each sample's log density at the nodes: weights, the likelihood, and new steps.

        Unless `jumps` are learned they stay rare, as they would let a wrong curve stand.
        """
        offsets = 2 * np.pi * (np.arange(NODES) / NODES + np.arange(-2, 2)[:, None]) - self.drift
        kernel = np.exp(-((offsets / self.spread) ** 2) / 2).sum(axis=0)
        given = logs, kernel / kernel.sum(), self.jump
        weights, marginals, moves = jax.device_get(
            _smooth(*(jnp.asarray(a, np.float32) for a in given))
        )
        mean_step = moves @ np.exp(2j * np.pi * np.arange(NODES) / NODES) / moves.sum()
        learned = self.of(mean_step, (1 - moves.sum()) * jumps)
        return weights, float(marginals.sum(dtype=float)), learned


def independent_rows(rng: np.random.Generator, cloud: Cloud, most: int) -> tuple[np.ndarray, float]:
    """Steps far enough apart to count as independent, and a width of blur that keeps the motion."""
    likeness = starts.autocorrelation(cloud.scores * cloud.spreads)
    # Lag 1 stands for lag 0, which holds the independent noise besides.
    memory = int(np.argmax(likeness[1:] < max(likeness[1], 0.1) / math.e)) + 1
    stride = max(memory, len(likeness) // most, 1)
    rows = np.arange(0, len(likeness) - stride + 1, stride)[:most]
    # An even stride could lock to the period.
    jitter = rng.integers(max(stride - memory + 1, 2 - (stride < 3)), size=len(rows))
    return rows + jitter, memory / 12


def track(
    cloud: Cloud, guesses: list[np.ndarray], order: int | None, known: np.ndarray, *, briefly: bool
) -> tuple[Candidate, Steps]:
    """The best Gaussian cycle from these weights; or `briefly`, just the best of them.

    They are compared at the highest order, as at a low one a curve does best by winding many times.
    But a high order also holds a kink in place, so the winner climbs again from a low one.
    """
    orders, size = cloud.orders(refine.MOST_ORDER, order), cloud.sizes[-1]

    def improve(
        start: Candidate, steps: Steps, count: int, jumps: bool = False
    ) -> tuple[Candidate, Steps]:
        weights, *fixed = search.padded(cloud, start, refine.MOST_ORDER)
        for _ in range(count):
            weights, logs, steps = steps.follow(search.left_out_logs(weights, *fixed), jumps=jumps)
            weights = refine.hold_known(weights, known)
        gain = search.gain(logs, cloud, size, 2 * start.order, MOST_SIZE - size)
        return start._replace(weights=weights, gain=gain), steps

    entries = [
        (Candidate(size, orders[-1], weights), Steps.between(weights)) for weights in guesses
    ]
    if briefly and len(entries) == 1:
        return entries[0]
    field = [improve(*entry, _STEPS) for entry in entries]
    winner = int(np.argmax([candidate.gain for candidate, _ in field]))
    rung, steps = entries[winner]
    if briefly:
        return rung, steps
    field = [field[winner]]
    for order in [order for order in orders if order in (2, 3, 5, 8)]:
        rung, steps = improve(rung._replace(order=order), steps, _STEPS * (1 + (order == 2)))
        field.append((rung, steps))
    return improve(*max(field, key=lambda entry: entry[0].merit), _STEPS, jumps=True)


@jax.jit
def _smooth(logs: np.ndarray, kernel: Array, jump: Array) -> tuple[Array, Array, Array]:
    """Weights, each step's log-likelihood, and the share of the steps that has each length."""
    weights, marginals = curves.normalised_weights(logs)
    evidence, first = NODES * jnp.asarray(weights)[:, None], jnp.ones((2, 1, NODES), logs.dtype)
    densities, likelihoods = transitions.pass_messages(evidence, first, jnp.fft.rfft(kernel), jump)
    before, after = (
        jump + (1 - jump) * jnp.maximum(side, 0)
        for side in (densities[:-1, 0, 0], densities[-2::-1, 1, 0])
    )
    leaving, arriving = weights * before, weights * after
    posterior = leaving * after
    totals = (arriving * before).sum(axis=1, keepdims=True)
    leaving /= leaving.sum(axis=1, keepdims=True)
    pairs = jnp.fft.rfft(leaving[:-1]).conj() * jnp.fft.rfft(arriving[1:] / totals[1:])
    moves = (1 - jump) * NODES * kernel * jnp.maximum(jnp.fft.irfft(pairs.mean(axis=0), NODES), 0)
    return posterior / totals, marginals + jnp.log(likelihoods[:, 0, 0]), moves
