"""Vectors that stay the same when the group acts on the data."""

import collections
import functools
import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from tsa_jax.core.arrays import matmul, safe_sqrt, updated
from tsa_jax.core.gate import gated
from tsa_jax.core.scaling import inverse_scale, magnitude, times
from tsa_jax.models import Params, frequency_groups, planes, uncoupled
from tsa_jax.models.protocol import Examples

__all__ = ["features", "stabilizer"]
__dir__ = __all__.copy


_MAX_PHASE_FEATURES = 200_000

_Frequency = tuple[int, ...]
_Relation = dict[_Frequency, int]  # powers whose weighted frequencies sum to zero


@gated()
def stabilizer(params: Params, x: Examples) -> Float[Array, "... J"]:
    """The paper's invariant, kappa-hat_j = |u_j|^2 / sigma^2: the posterior from x to itself.

    Here u_j is the complex coordinate of x in plane j. The result depends on the choice of
    basis among planes of equal frequency; `features` does not.

    Args:
        params: The `Params` of any model.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.

    Returns:
        The concentration in each plane, (..., J), which has no units.
    """
    params, (x,) = planes.prepare(params, x=x)
    u = planes.coordinates(params, x)[..., : params.basis.shape[1] // 2]
    return planes.power(times(u, 1 / params.sigma))


@gated(phases=None)
def features(params: Params, x: Examples, *, phases: bool = False) -> Float[Array, "... F"]:
    """An invariant vector in the units of x, whose Euclidean distances ignore the choice of basis.

    It holds the coordinates of frequency 0, and for each other frequency the Gram matrix of its
    planes' coordinates divided by their norm. For the uncoupled model that is just each |u_j|,
    the length of x in plane j. Gram matrices lose the phases between frequencies. The coordinates
    along any lines come last.

    Args:
        params: The `Params` of any model.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.
        phases: Whether to append products such as u_a u_b conj(u_(a+b)) that carry those
            phases, scaled to fade with their weakest factor. More than 200,000 of these
            features raise ValueError. The uncoupled model ignores it. Static.

    Returns:
        Real vectors, (..., F), in the units of `x`. F depends on the frequencies and `phases`,
        and is J + L for the uncoupled model.
    """
    params, (x,) = planes.prepare(params, x=x)
    u = planes.coordinates(params, x)
    scale = inverse_scale(magnitude(u))
    return _features(params, times(u, scale), phases) * (1 / scale)


def _features(params: Params, u: Array, phases: bool) -> Array:
    u, lines = jnp.split(u, [params.basis.shape[1] // 2], axis=-1)
    if isinstance(params, uncoupled.Params):
        return jnp.concatenate([safe_sqrt(planes.power(u)), lines.real], axis=-1)
    groups, signs = frequency_groups(updated(params, lines=None))
    u = jnp.where(signs < 0, u.conj(), u)
    members = list(groups.values())
    # One product and a few gathers serve every frequency, however many there are.
    owner = np.zeros((len(signs), len(groups)), lines.real.dtype)
    for column, own in enumerate(members):
        owner[own, column] = 1
    norms = safe_sqrt(matmul(planes.power(u), owner))
    units = times(u, matmul(1 / jnp.where(norms == 0, 1, norms), owner.T))
    pairs = [pair for own in members for pair in itertools.combinations(own, 2)]
    rows, columns = np.array(pairs, np.int32).reshape(-1, 2).T
    in_order = np.fromiter(itertools.chain(*members), np.int32)
    real = (u.real * units.real + u.imag * units.imag)[..., in_order]
    complex_parts = [u[..., signs == 0], math.sqrt(2) * u[..., rows] * units[..., columns].conj()]
    if phases:
        blocks = {k: units[..., own] for k, own in groups.items()}
        for relation in _relations({k: len(own) for k, own in groups.items()}):
            involved = np.flatnonzero([k in relation for k in groups])
            weakest = norms[..., involved].min(axis=-1, keepdims=True)
            complex_parts.append(weakest / math.sqrt(len(groups)) * _product(blocks, relation))
    joined = jnp.concatenate(complex_parts, axis=-1)
    return jnp.concatenate([real, joined.real, joined.imag, lines.real], axis=-1)


def _relations(sizes: dict[_Frequency, int]) -> list[_Relation]:
    """Every a + b = c; and, for one parameter, every pair's own relation if those are too few."""
    relations = [
        {**collections.Counter([a, b]), c: -1}
        for a, b in itertools.combinations_with_replacement(sizes, 2)
        if (c := tuple(np.add(a, b).tolist())) in sizes
    ]
    table = np.array([[relation.get(k, 0) for k in sizes] for relation in [*relations, {}]])
    if len(sizes) > 1 and np.linalg.matrix_rank(table) < len(sizes) - 1 and len(min(sizes)) == 1:
        relations += [
            {(a,): b // math.gcd(a, b), (b,): -a // math.gcd(a, b)}
            for (a,), (b,) in itertools.combinations(sizes, 2)
        ]
    count = 2 * sum(
        math.prod(math.comb(sizes[k] + abs(power) - 1, abs(power)) for k, power in relation.items())
        for relation in relations
    )
    if count > _MAX_PHASE_FEATURES:
        raise ValueError(f"phases=True needs {count} features: the limit is {_MAX_PHASE_FEATURES}")
    return relations


def _product(units: dict[_Frequency, Array], relation: _Relation) -> Array:
    """The tensor product of unit vectors, each to its power and conjugated if that is negative."""
    factors = []
    for k, power in relation.items():
        # A power of one vector is symmetric, so each distinct entry stands once, with a weight.
        picks = list(itertools.combinations_with_replacement(range(units[k].shape[-1]), abs(power)))
        repeats = [
            math.prod(map(math.factorial, collections.Counter(pick).values())) for pick in picks
        ]
        weights = np.sqrt([math.factorial(abs(power)) / count for count in repeats])
        entries = functools.reduce(
            jnp.multiply, (units[k][..., column] for column in np.array(picks).T)
        )
        factors.append(
            weights.astype(entries.real.dtype) * (entries if power > 0 else entries.conj())
        )
    return functools.reduce(jnp.vectorize(jnp.kron, signature="(a),(b)->(c)"), factors)
