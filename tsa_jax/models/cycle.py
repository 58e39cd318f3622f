"""A hidden cycle: each sample lies near a closed curve, at an angle of its own.

The curve is m(s) = mean + sum_k curve[k-1, 0] cos ks + curve[k-1, 1] sin ks. A sample is m(s) plus
Gaussian noise, or holds Poisson counts of rates exp m(s). Either way the posterior of s is a `gvm`.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, PRNGKeyArray

from tsa_jax.core.arrays import as_floats, batch_shape, check_count, flattened
from tsa_jax.core.gate import gated
from tsa_jax.core.integers import integer_table
from tsa_jax.core.labels import Label, as_label, code
from tsa_jax.core.pytrees import register
from tsa_jax.core.trigonometry import principal
from tsa_jax.distributions.conventions import sample_shape
from tsa_jax.models.emissions import Emission, Gaussian, Poisson, level_at, padded
from tsa_jax.models.sequences import Motion
from tsa_jax.special import quadrature

__all__ = ["Params", "log_marginal", "map_estimate", "posterior", "predict", "sample"]
__dir__ = __all__.copy

_MOST_CANCELLED = 64  # nats for each feature, which itself adds about one to a likelihood

_STATIC = {"static": True}
Labels = ArrayLike | Label | Sequence[Label] | None


@dataclasses.dataclass(frozen=True)
class Params:
    """A closed curve through D features, and the noise about it. `fit_cycle` learns one.

    Args:
        mean: (D,), or (G, D) with a row for each of `groups`. For counts, a log rate.
        curve: (K, 2, D), the coefficients of cos ks and sin ks, in the units of `mean`.
        noise: (D,) or a scalar, the standard deviation of independent noise. None means counts.
        axes: (D, d), orthonormal directions of y / noise along which noise is correlated, or None.
        spreads: (d,), the standard deviation along each axis, as a multiple of `noise`.
        prior: (P, 2), a `gvm` prior on the angle. None is flat.
        motion: How the angle moves from one sample to the next, after a sequence fit.
        groups: The G labels, integers or text, or () for no groups. Static.
        shape: That of one sample, or () for (D,). Static.
        resolution: For counts, the order of the posterior, which the summed rates must not pass.
            One that is too low gives NaN. It is 16 K + 16 unless given. Static.
    """

    mean: Float[Array, "*G D"]
    curve: Float[Array, "K 2 D"]
    noise: Float[Array, "*D"] | float | None = None
    axes: Float[Array, "D d"] | None = None
    spreads: Float[Array, " d"] | None = None
    prior: Float[Array, "P 2"] | None = None
    motion: Motion | None = None
    groups: tuple[Label, ...] = dataclasses.field(default=(), metadata=_STATIC)
    shape: tuple[int, ...] = dataclasses.field(default=(), metadata=_STATIC)
    resolution: int = dataclasses.field(default=0, metadata=_STATIC)

    def __post_init__(self) -> None:
        check_count("resolution", self.resolution, minimum=0)
        object.__setattr__(self, "groups", tuple(map(as_label, self.groups)))
        object.__setattr__(
            self, "shape", tuple(integer_table("shape", self.shape, ndim=1).tolist())
        )


register(Params, name="cycle")


@gated()
def posterior(params: Params, y: ArrayLike, *, groups: Labels = None) -> Float[Array, "... L 2"]:
    """The natural parameters of each sample's angle, for any `gvm` function.

    After a sequence fit the prior is flat, so this is also the evidence for `sequences`.

    Args:
        params: The model, a `cycle.Params`.
        y: Samples, (..., D) or in the shape that the fit took them, in the units of the data.
        groups: The label of each sample, (...), if the fit had groups. An unknown one gives NaN.

    Returns:
        (..., L, 2). L is 2K with Gaussian noise and `params.resolution` for counts, or the prior's
        order if that is higher. NaN for a sample that is not finite, or is no count.

    Examples:
        >>> ring = Params([0.0, 0.0], [[[1.0, 0.0], [0.0, 1.0]]], noise=0.5)
        >>> print(f"{posterior(ring, [0.0, 2.0])[0, 1]:.3f}")
        8.000
    """
    return _posterior(*_prepare(params, groups, y))


@gated()
def log_marginal(params: Params, y: ArrayLike, *, groups: Labels = None) -> Float[Array, "..."]:
    """log p(y), with the angle integrated out.

    Args:
        params: The model, a `cycle.Params`.
        y: Samples, (..., D) or in the shape that the fit took them, in the units of the data.
        groups: The label of each sample, (...), if the fit had groups. An unknown one gives NaN.

    Returns:
        The log density of each sample, or its log probability for counts, (...), in nats.
    """
    emission, prior, member, y = _prepare(params, groups, y)
    # Bayes' rule gives p(y) from any one angle. At the most probable, nothing large cancels.
    eta = _posterior(emission, prior, member, y)
    best, centred = quadrature.centred_on_peak(eta, small=64 + _MOST_CANCELLED * y.shape[-1])
    log_mean = quadrature.integrate(centred, 0, from_zero=True).log_mean
    log_joint = emission.log_density(y, level_at(emission, best, member))
    if prior is not None:
        log_joint += quadrature.log_density(prior, best) + quadrature.LOG_TURN
    return log_joint + log_mean


@gated()
def map_estimate(params: Params, y: ArrayLike, *, groups: Labels = None) -> Float[Array, "..."]:
    """The global maximum of each sample's posterior.

    Args:
        params: The model, a `cycle.Params`.
        y: Samples, (..., D) or in the shape that the fit took them, in the units of the data.
        groups: The label of each sample, (...), if the fit had groups. An unknown one gives NaN.

    Returns:
        Angles, (...), in radians in [-pi, pi).
    """
    return quadrature.argmax(_posterior(*_prepare(params, groups, y)))


@gated()
def predict(params: Params, angle: ArrayLike, *, groups: Labels = None) -> Array:
    """The expected sample at each angle: tuning curves, rhythms or views.

    Args:
        params: The model, a `cycle.Params`.
        angle: Angles, (...), in radians.
        groups: The label for each angle, (...). None is the average of the groups' means.

    Returns:
        (..., D), or in the shape that the fit took its samples, in the units of the data.
    """
    emission, _, member, angle = _prepare(params, groups, angle, name="angle")
    expected = emission.expected(level_at(emission, principal(angle), member))
    return expected.reshape(expected.shape[:-1] + (params.shape or expected.shape[-1:]))


@gated(shape=sample_shape)
def sample(
    key: PRNGKeyArray, params: Params, shape: tuple[int, ...] = (), *, groups: Labels = None
) -> tuple[Array, Float[Array, "..."]]:
    """Independent samples, with angles from the prior.

    The gradient of a draw is right only for functions that are continuous on the circle, such as
    cos s, and not for s itself, which jumps at pi. Counts have none, and asking raises ValueError.

    Args:
        key: A JAX random key.
        params: The model, a `cycle.Params`.
        shape: How many to draw. Static.
        groups: The label of each draw, which broadcasts to `shape`. None is the average of the
            groups' means.

    Returns:
        (y, angle): samples in the units of the data, and their angles in radians, of `shape`.
    """
    emission, prior, member, _ = _prepare(params, groups, 0.0, name="angle")
    angle_key, noise_key = jax.random.split(key)
    shape, dtype = batch_shape(shape=shape, groups=member.shape[:-1]), emission.mean.dtype
    if prior is None:
        angle = jax.random.uniform(angle_key, shape, dtype, -math.pi, math.pi)
    else:
        angle = quadrature.draw(angle_key, prior, shape)
    y = emission.draw(noise_key, level_at(emission, angle, member))
    return y.reshape(shape + (params.shape or y.shape[-1:])), angle


def _posterior(emission: Emission, prior: Array | None, member: Array, y: Array) -> Array:
    eta = emission.evidence(y, member)
    eta += 0 * eta.sum(axis=(-2, -1), keepdims=True)  # an infinite row must not pass for a value
    return eta if prior is None else padded(eta, len(prior)) + padded(prior, eta.shape[-2])


def _prepare(
    params: Params, groups: Labels, data: ArrayLike, name: str = "y"
) -> tuple[Emission, Array | None, Array, Array]:
    """Check shapes. Gives the emission, the prior, a weight for each group, and flat data."""
    names = "mean", "curve", "noise", "axes", "spreads", "prior"
    given = {field: value for field in names if (value := getattr(params, field)) is not None}
    *arrays, data = as_floats(**given, **{name: data})
    fields = dict(zip(given, arrays, strict=True))
    emission = _emission(params, fields)
    size, count = emission.mean.shape[-1], len(emission.mean)
    if name == "y":
        data = flattened(data, sides := params.shape)
        if data.shape[-1:] != (size,):
            raise ValueError(f"y must end in shape {sides or (size,)} or be flat, got {data.shape}")
    if (groups is not None and not params.groups) or (
        groups is None and params.groups and name == "y"
    ):
        raise ValueError(f"give groups= exactly when the model has them: it has {params.groups}")
    member = jnp.full(count, 1 / count, data.dtype)
    if groups is not None:
        same = jnp.asarray(groups)[..., None] == np.array([*map(code, params.groups)], np.int32)
        member = jnp.where(same.any(axis=-1, keepdims=True), same.astype(data.dtype), jnp.nan)
    batch_shape(**{name: data.shape[: data.ndim - (name == "y")]}, groups=member.shape[:-1])
    return emission, fields.get("prior"), member, data


def _emission(params: Params, fields: dict[str, Array]) -> Emission:
    curve = fields["curve"]
    if curve.ndim != 3 or curve.shape[1] != 2 or not curve.size:
        raise ValueError(f"curve must have shape (K, 2, D), got {curve.shape}")
    size, none = curve.shape[-1], jnp.zeros((curve.shape[-1], 0), curve.dtype)
    axes, spreads = fields.get("axes", none), fields.get("spreads", none[0])
    allowed: dict[str, list[tuple[int, ...]]] = {
        "mean": [(len(params.groups), size) if params.groups else (size,)],
        "noise": [(size,), ()],
        "axes": [(size, spreads.size)],
        "spreads": [axes.shape[1:]],
        "prior": [(max(fields.get("prior", none).size // 2, 1), 2)],
    }
    for name, shapes in allowed.items():
        if name in fields and fields[name].shape not in shapes:
            raise ValueError(f"{name} must have shape {shapes[0]}, got {fields[name].shape}")
    if math.prod(params.shape or (size,)) != size:
        raise ValueError(f"shape {params.shape} does not hold {size} features")
    mean = fields["mean"].reshape(-1, size)
    if "noise" not in fields:
        if spreads.size:
            raise ValueError("axes and spreads need noise: counts have none of the three")
        return Poisson(mean, curve, max(params.resolution or 16 * len(curve) + 16, len(curve)))
    noise, spreads = (jnp.where(level > 0, level, jnp.nan) for level in (fields["noise"], spreads))
    return Gaussian(mean, curve, jnp.broadcast_to(noise, size), axes, spreads)
