"""An angle that moves in time: the exact filter and smoother, at any concentration.

The first angle is uniform. Each later one is the last plus `drift` plus normal noise, or with
probability `jump` a fresh uniform angle. Step t is seen through the evidence exp f_t(s), whose
coefficients are those of a `gvm` distribution.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from tsa_jax.core.arrays import as_floats, check_count
from tsa_jax.core.gate import gated, on_host
from tsa_jax.core.pytrees import register
from tsa_jax.core.trigonometry import arctan2, principal, wrap
from tsa_jax.distributions.conventions import checked
from tsa_jax.distributions.von_mises_density import direction
from tsa_jax.models import outliers, transitions
from tsa_jax.special import quadrature

__all__ = ["Motion", "Track", "filter", "forecast", "smooth"]
__dir__ = __all__.copy

_REACH = 9.0  # resolution times spread: what float64 needs, and a little to spare
_MOST_RESOLUTION = 4096
_MOST_REACH = 48  # nodes, up to which a step is quicker without an FFT


@dataclasses.dataclass(frozen=True)
class Motion:
    """How the angle moves in one step.

    Args:
        spread: The standard deviation of a step, in radians, from 0.0022 up.
        drift: The mean of a step, in radians.
        jump: The probability of a fresh uniform angle instead, below 1. It is what lets the filter
            recover from evidence that contradicts it. Without, such evidence gives NaN.
        resolution: The highest harmonic that survives a step, which sets the cost. Static. It is
            9 / spread unless given, as it must be if `spread` is traced. A spread that is too fine
            for it gives NaN.
    """

    spread: Float[ArrayLike, ""]
    drift: Float[ArrayLike, ""] = 0.0
    jump: Float[ArrayLike, ""] = 1e-4
    resolution: int = dataclasses.field(default=0, kw_only=True, metadata={"static": True})

    def __post_init__(self) -> None:
        if not self.resolution:
            if isinstance(self.spread, jax.core.Tracer):
                raise ValueError("a traced spread needs resolution=, about 9 over its least value")
            if (spread := on_host("spread", self.spread)).ndim or not spread > 0:
                raise ValueError(f"spread must be a positive number of radians, got {spread}")
            object.__setattr__(self, "resolution", math.ceil(min(_REACH / spread.item(), 1e9)) or 1)
        check_count("resolution", self.resolution, minimum=1)
        if self.resolution > _MOST_RESOLUTION:
            least = _REACH / _MOST_RESOLUTION
            raise ValueError(
                f"resolution is at most {_MOST_RESOLUTION}, for a spread of {least:.2g}"
            )


@dataclasses.dataclass(frozen=True)
class Track:
    """The angle at each step. It unpacks as (angle, moments, log_likelihood).

    Attributes:
        angle: (..., T), the direction of the first moment, in radians.
        moments: (..., T, K, 2), the posterior means of cos ks and sin ks. The length of the first
            is 1 for a certain angle and 0 for no idea.
        log_likelihood: (...), log E exp sum_t f_t(s_t), in nats.
        state: What `after=` and `forecast` go on from: the Fourier coefficients of the next angle.
    """

    angle: Float[Array, "... T"]
    moments: Float[Array, "... T K 2"]
    log_likelihood: Float[Array, "..."]
    state: Float[Array, "... resolution 2"]

    def __iter__(self) -> Iterator[Array]:
        return iter((self.angle, self.moments, self.log_likelihood))


register(Motion, name="Motion")
register(Track, name="Track")


@gated()
def filter(
    motion: Motion, evidence: Float[ArrayLike, "... T K 2"], *, after: Track | None = None
) -> Track:
    """Each angle, given the evidence up to and including its own step.

    Args:
        motion: How the angle moves.
        evidence: (..., T, K, 2), such as a model's `posterior` under a flat prior. Zeros are a
            missing step.
        after: The track of the steps just before these, under the same motion, to go on from.

    Returns:
        A `Track`. With `after`, its log-likelihood is that of the new steps given the earlier
        ones. A sequence is NaN from a step whose evidence is not finite or sums past 1e9.

    Examples:
        >>> track = filter(Motion(0.1, drift=0.5), [[[100.0, 0.0]], [[0.0, 0.0]]])
        >>> print(f"{track.angle[1]:.2f}")
        0.50
    """
    return _track(motion, evidence, after, both_ways=False)


@gated()
def smooth(
    motion: Motion, evidence: Float[ArrayLike, "... T K 2"], *, after: Track | None = None
) -> Track:
    """Each angle, given all the evidence.

    Args:
        motion: How the angle moves.
        evidence: (..., T, K, 2), such as a model's `posterior` under a flat prior. Zeros are a
            missing step.
        after: The track of the steps just before these, under the same motion, to go on from.

    Returns:
        A `Track`, with the log-likelihood of `filter`. A sequence is NaN if any of its evidence is
        not finite or sums past 1e9.
    """
    return _track(motion, evidence, after, both_ways=True)


@gated(steps=None)
def forecast(motion: Motion, track: Track, *, steps: int) -> Track:
    """The angles that come after a track.

    Args:
        motion: How the angle moves.
        track: The result of `filter` or `smooth` under that motion.
        steps: How many steps to look ahead. Static.

    Returns:
        A `Track` of that many steps, whose moments fade as doubt grows.
    """
    check_count("steps", steps, minimum=1)
    *batch, _, order, _ = track.moments.shape
    return filter(motion, jnp.zeros((*batch, steps, order, 2), track.moments.dtype), after=track)


def _track(motion: Motion, given: ArrayLike, after: Track | None, *, both_ways: bool) -> Track:
    (evidence,) = checked(("T", "K", 2), evidence=given)
    (*batch, count, order, _), dtype = evidence.shape, evidence.dtype
    spread, drift, jump = _checked_motion(motion, dtype)
    tail = math.sqrt(2 * quadrature.depth(dtype))  # deviations, past which a Gaussian is rounding
    kept = math.ceil(motion.resolution * tail / math.sqrt(2 * quadrature.depth(np.float64)))
    spread = jnp.where(kept * spread > 0.9 * tail, spread, jnp.nan)
    # Two messages that meet reach sqrt(2) times as far as one, and the moments go further yet.
    band = math.ceil(math.sqrt(2) * kept) + order
    nodes = quadrature.fft_size(2 * band + 2)
    evidence = jnp.moveaxis(evidence.reshape(math.prod(batch), count, order, 2), 1, 0)

    log_means, chords = quadrature.integrate(evidence, band, from_zero=False)
    weights = transitions.on_grid(chords + np.array([1, 0], dtype), nodes)
    first = flat = jnp.ones_like(weights[0])
    if after is not None:
        first = transitions.on_grid(_state(after, batch, kept, dtype), nodes)
    first = jnp.stack([first, flat][: 1 + both_ways])
    step = transitions.damping(spread, drift, nodes)
    widest = 1.1 * _REACH / motion.resolution
    reach = math.ceil(tail * widest * nodes / (2 * math.pi))
    passing = functools.partial(transitions.pass_messages, weights, first, step, jump)
    banded = functools.partial(passing, reach=reach if reach <= _MOST_REACH else None)
    messages = lax.cond(spread <= widest, banded, passing)
    densities, likelihoods = outliers.mended(messages, evidence, weights, step, jump)
    # With too little chance of a jump, a contradiction leaves nothing but rounding.
    sound = likelihoods > 4 * transitions.rounding(densities[:-1])
    lost = jnp.cumsum(~sound, axis=0, dtype=jnp.int32) > 0
    lost = lost[-1].any(axis=0) if both_ways else lost[:, 0]
    around = [densities[:-1, 0], densities[-2::-1, -1]][: 1 + both_ways]
    joint = outliers.posterior(evidence, weights, around, jump)
    moments = jnp.where(lost[..., None, None], jnp.nan, transitions.moments_of(joint, order))
    moments = jnp.moveaxis(moments, 0, 1).reshape(*batch, count, order, 2)
    total = (log_means + jnp.log(likelihoods[:, 0])).sum(axis=0)
    total = jnp.where(jnp.atleast_2d(lost)[-1], jnp.nan, total)
    cos, sin = direction(moments[..., 0, 0], moments[..., 0, 1])
    state = transitions.moments_of(densities[-1, 0], kept) + 0 * total[:, None, None]
    angle = wrap(arctan2(sin, cos))
    return Track(angle, moments, total.reshape(batch), state.reshape(*batch, kept, 2))


def _checked_motion(motion: Motion, dtype: np.dtype) -> list[Array]:
    spread, drift, jump = as_floats(spread=motion.spread, drift=motion.drift, jump=motion.jump)
    if spread.ndim or drift.ndim or jump.ndim:
        raise ValueError("spread, drift and jump must be scalars: use vmap for several motions")
    jump = jnp.where((jump >= 0) & (jump < 1), jump, jnp.nan)
    return [value.astype(dtype) for value in (spread, principal(drift), jump)]


def _state(after: Track, batch: list[int], kept: int, dtype: np.dtype) -> Array:
    if after.state.shape != (*batch, kept, 2):
        raise ValueError(
            "after must be a track of the same batch shape, precision and resolution: its state "
            f"has shape {after.state.shape}, where {(*batch, kept, 2)} is needed"
        )
    return after.state.astype(dtype).reshape(-1, kept, 2)
