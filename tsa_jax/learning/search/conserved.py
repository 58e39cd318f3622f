"""Quadratic forms that every pair conserves: x^T Q x = y^T Q y.

Such forms commute with the group, so the eigenvectors of a generic one come in pairs that span its
planes. Finding Q is a linear problem, with no local optima, for any spread of angles.
"""

import math

import numpy as np

from tsa_jax.learning.em.sample import ROUNDING, leading
from tsa_jax.models.planes import power

_WIDEST = 40  # filters in a cheap search, whose cost grows with the square
_MOST_STEPS = 160  # of Lanczos. White data needs 24, and data close to one orbit most of these
_SETTLED = 0.97  # of the forms' leaks eight steps before
_PAIRS_PER_FORM = 8  # from which no form seems conserved by chance


def width_for(pairs: int) -> int:
    """Among how many filters this many pairs can show a form."""
    return int(np.clip(math.sqrt(2 * pairs / _PAIRS_PER_FORM), 4, _WIDEST))


def narrowed(rng: np.random.Generator, y: np.ndarray, span: np.ndarray, width: int) -> np.ndarray:
    """The `width` mixes of some filters in which y varies most, and then the constant."""
    inside = y @ span
    variances, axes = leading(rng, inside - inside.mean(axis=0), span.shape[1])
    axes = axes[:, variances > ROUNDING * variances[0]][:, :width]
    mixes = span @ axes / np.sqrt(variances[: axes.shape[1]])
    return np.concatenate([mixes, np.eye(len(span), 1, 1 - len(span))], axis=1, dtype=np.float32)


def conserved_forms(
    rng: np.random.Generator, x: np.ndarray, y: np.ndarray, count: int
) -> np.ndarray:
    """The `count` best forms, (count, P, P), for rows whose last entry is a constant."""
    change, level = y - x, y + x
    # Every multiple of a pair conserves the same forms, so the loud ones need not count for more.
    energy = np.einsum("np,np->n", level, level) + np.einsum("np,np->n", change, change)
    weights = (1 + energy / np.median(energy))[:, None] ** -0.5
    change, level = weights * change, weights * level
    before, after = ((a.T @ a).astype(float) / len(a) for a in (change, level))
    sizes, axes = np.linalg.eigh(before + after)
    white = axes[:, sizes > ROUNDING * sizes[-1]] / np.sqrt(sizes[sizes > ROUNDING * sizes[-1]])
    motion, axes = np.linalg.eigh(white.T @ before @ white)
    axes = (white @ axes).astype(np.float32)
    change, level = change @ axes, level @ axes
    # In units of what Gaussian pairs would gain, a form that is not conserved has eigenvalue 1.
    chance = np.outer(motion, 1 - motion)
    chance = (chance + chance.T) / 2
    units = (chance > ROUNDING) / np.sqrt(np.maximum(chance, ROUNDING)).astype(np.float32)
    unknowns = int(np.count_nonzero(np.triu(units)))
    span, last = np.zeros((max(min(_MOST_STEPS, unknowns), 1), units.size), np.float32), np.inf
    images, form = (
        np.zeros(span.shape, np.float32),
        rng.standard_normal(units.shape, np.float32) * (units > 0),
    )
    for n in range(len(span)):
        for _ in range(2):  # a skew part, which rounding brings, would seem conserved
            form = form + form.T
            form -= (span[:n] @ form.ravel() @ span[:n]).reshape(units.shape)
        span[n] = (form + form.T).ravel() / (2 * np.linalg.norm(form) + 1e-30)
        gains = np.einsum("np,np->n", change @ (units * span[n].reshape(units.shape)), level)
        form = units * (((gains - gains.mean())[:, None] * change).T @ level) / len(x)
        images[n] = form.ravel()
        if n % 8 == 7 or n + 1 == len(span):
            leaks, mixes = np.linalg.eigh(span[: n + 1] @ images[: n + 1].T)
            if leaks[:count].sum() > _SETTLED * last:
                break
            last = leaks[:count].sum()
    lowest = mixes[:, :count].T @ span[: len(mixes)]
    return axes @ (units * lowest.reshape(-1, *units.shape)) @ axes.T


def leak(form: np.ndarray, x: np.ndarray, y: np.ndarray) -> float:
    """The variance of what pairs gain under a form, over that for Gaussian pairs.

    For the length of a plane this is its noise as a share of its variance, when angles are wide.
    """
    change, level = y - x, y + x
    gains = np.einsum("np,np->n", change @ form, level)
    chance = np.sum((form @ (change.T @ change)) * ((level.T @ level) @ form)) / len(x) ** 2
    # Far from its centre, any cloud keeps its length.
    spread = sum(np.einsum("np,np->n", rows @ form, rows).var() for rows in (x, y))
    return float(gains.var() / min(chance, spread)) if min(chance, spread) > 0 else np.inf


def plane_leaks(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """The `leak` of the length of each plane, or its noise as a share of its variance if more."""
    change, level = v - u, v + u
    chance = power(change).mean(axis=0) * power(level).mean(axis=0)
    chance += ((change**2).mean(axis=0) * (level**2).mean(axis=0).conj()).real
    leaks = (2 * (power(v) - power(u)).var(axis=0) + 1e-30) / (chance + 1e-30)
    return np.maximum(leaks, (np.abs(v) - np.abs(u)).var(axis=0) / (v.var(axis=0) + 1e-30))


def planes_of(forms: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Complex filters from neighbouring eigenvectors, in the metric that whitens `rows`."""
    sizes, axes = np.linalg.eigh(np.cov(rows[:, :-1].T))
    roots = np.sqrt(np.maximum(sizes, ROUNDING * sizes[-1] + 1e-30))
    patterns = axes * roots
    values, vectors = np.linalg.eigh(patterns.T @ forms[:, :-1, :-1] @ patterns)
    offsets = forms[:, -1:, :-1] @ patterns @ vectors / np.where(values == 0, 1, values)[:, None]
    lines = np.concatenate([axes / roots @ vectors, offsets], axis=1)
    return np.hstack(lines[..., :-1] + 1j * lines[..., 1:], dtype=np.complex64)
