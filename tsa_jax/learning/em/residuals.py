"""The M-step: filters that leave less of a residual v - exp(i phi) u.

In any metric, the likelihood of filters F is log det cov(y F) / 2 less the sum of the logs of their
residuals. So each filter lowers its own residual, while its product with its own pattern stays 1.
The patterns, which are the regression of y on all the v, keep two filters from becoming one.
"""

from collections.abc import Callable

import numpy as np

from tsa_jax.learning.em.angles import outer
from tsa_jax.learning.em.beliefs import Belief, Links
from tsa_jax.learning.em.filters import alike, as_complex, as_real, coordinates, product
from tsa_jax.learning.em.sample import Part
from tsa_jax.models.planes import power

Map = Callable[[np.ndarray], np.ndarray]

# Conjugate gradients stop after so many steps, or at one that gains this share of the residual.
ROUGH = 4, 3e-2  # wide angles need three, and the next M-step goes on
FINE = 12, 3e-3
_STIFF = 48, 1e-7  # where the angles follow, which makes some directions 200 times softer
_LEAST_WEIGHT = 0.05  # or filters could grow wild on rare examples, and call their pairs unrelated
_DISTINCT = 0.01  # by which two planes must suit their own turns better, to be told apart


def lowered(
    part: Part,
    filters: np.ndarray,
    belief: Belief,
    projections: tuple[Map, Map],
    *,
    effort: tuple[int, float] = FINE,
    precisions: np.ndarray | None = None,
    follow: Map | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Filters of least expected residual, and their u and v, by projected conjugate gradients.

    `projections` give the allowed part of a change, and of a slope. With the `precisions` of their
    noise, the planes move as one, as they must if a projection or `follow` links them.
    """
    u, v, weights = belief.u, belief.v, np.maximum(belief.related, _LEAST_WEIGHT)[:, None]
    # The group keeps lengths. A learned gain would trade against the centre, and slow EM down.
    back = (ahead := weights * belief.posterior.turns).conj()

    def pulls(u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        on_x, on_y = weights * u - back * v, weights * v - ahead * u
        if follow is None:
            return on_x, on_y
        taken_up = follow(v - belief.posterior.best * u)
        return on_x + back * taken_up, on_y - weights * taken_up

    def slope(on_x: np.ndarray, on_y: np.ndarray) -> np.ndarray:
        return product(part.x.T, on_x) + product(part.y.T, on_y)

    def dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        each = np.einsum("nj,nj->j", as_real(first), as_real(second)).reshape(-1, 2).sum(axis=1)
        return each if precisions is None else each[None] @ precisions

    on_x, on_y = pulls(u, v)
    residual, left = np.abs(dot(u, on_x) + dot(v, on_y)), projections[1](-slope(on_x, on_y))
    direction, size = left, dot(left, left)
    steps, enough = _STIFF if follow else effort
    for done in range(1, steps + 1):
        du, dv = coordinates(part, change := projections[0](direction))
        on_x, on_y = pulls(du, dv)
        curvature = dot(du, on_x) + dot(dv, on_y)
        step = np.divide(size, curvature, out=np.zeros_like(size), where=curvature > 0)
        filters, u, v = filters + step * change, u + step * du, v + step * dv
        if done == steps or np.mean(step * size / (residual + 1e-30)) <= enough:
            break
        # Rounding that escaped the projection could never be lowered, and would blow the steps up.
        left = projections[1](left - step * slope(on_x, on_y))
        last, size = size, dot(left, left)
        direction = left + size / (last + 1e-30) * direction
    return filters, u, v


def keeping_patterns(filters: np.ndarray, patterns: np.ndarray, links: Links) -> tuple[Map, Map]:
    """No filter changes its product with the pattern of a plane that turns as it does."""
    duals, together = patterns / links.columns, alike(links)

    def without(along: np.ndarray, against: np.ndarray, change: np.ndarray) -> np.ndarray:
        change = np.where(links.real, change.real, change)
        return change - along @ (together * (against.conj().T @ change))

    return lambda a: without(filters, duals, a), lambda a: without(duals, filters, a)


def keeping_orthonormal(
    basis: np.ndarray, precisions: np.ndarray, free_rows: np.ndarray | bool = True
) -> tuple[Map, Map]:
    """To first order, with noisy planes giving way. Only `free_rows` may leave its span."""
    columns, ease = as_real(basis), 1 / precisions.repeat(2)

    def tangent(change: np.ndarray) -> np.ndarray:
        overlap = columns.T @ (real := as_real(change) * columns.any(axis=0))
        real = np.where(np.reshape(free_rows, (-1, 1)), real, columns @ overlap)
        return as_complex(real - columns @ ((overlap + overlap.T) * ease / (ease + ease[:, None])))

    return tangent, tangent


def follower(belief: Belief, links: Links, precisions: np.ndarray) -> Map:
    """From residuals to the part of them that a change of the angles would take up.

    Foreseeing that makes a step of EM one of Gauss and Newton's, which can be far longer.
    """
    assert links.frequencies is not None
    tangents, table = 1j * belief.posterior.best * belief.u, links.frequencies.astype(np.float32)
    size = table.shape[1]
    stiffness = ((power(tangents) * precisions) @ outer(table)).reshape(-1, size, size)
    # A little is held back, so that the step stays bounded.
    give = 0.995 * np.linalg.inv(stiffness + np.eye(size, dtype=np.float32))

    def follow(residuals: np.ndarray) -> np.ndarray:
        push = ((tangents.conj() * residuals).real * precisions) @ table
        return tangents * (np.einsum("nrs,ns->nr", give, push) @ table.T)

    return follow


def unmixing(u: np.ndarray, v: np.ndarray, links: Links, belief: Belief) -> np.ndarray:
    """The (J, J) mix that is Newton's step for each two planes, as in Pham's joint diagonalisation.

    `lowered` moves one filter at a time, which is slow for two planes that turn almost alike.
    """
    root, turns = np.sqrt(belief.related[:, None]), belief.posterior.turns
    u, v = root * u, root * v
    before, after = power(u).sum(axis=0), power(v).sum(axis=0)
    # In row k and column j: what plane k leaves when it is turned as plane j is.
    residuals = (before + after)[:, None] - 2 * ((v.conj() * u).T @ turns).real
    slopes = v.conj().T @ (v - turns * u) + u.conj().T @ (u - turns.conj() * v)
    own = np.maximum(residuals.diagonal(), 1e-5 * after) + 1e-30
    ratios, slopes = residuals / own, slopes / own
    determinants = ratios * ratios.T - 1
    usable = (determinants > _DISTINCT) & ~alike(links) & np.outer(~links.real, ~links.real)
    steps = usable * (slopes.conj().T - ratios.T * slopes) / np.where(usable, determinants, 1)
    sizes = np.linalg.norm(steps * np.sqrt(after[:, None] / (after + 1e-30)), axis=0)
    return np.eye(len(own), dtype=np.complex64) + steps / np.maximum(2 * sizes, 1)
