"""Settle a Gaussian cycle on all the samples that the search left out, and give its parameters."""

import functools
import math
from typing import NamedTuple

import numpy as np

from tsa_jax.learning.cycles import curves, search, warps
from tsa_jax.learning.cycles.components import Cloud, Components
from tsa_jax.learning.cycles.curves import Curve, LeftOut
from tsa_jax.learning.cycles.search import Candidate
from tsa_jax.learning.cycles.warps import Warps

MOST_ORDER = 16
_MOST_STEPS = 30
_MOST_CELLS = 2**20  # samples times nodes


class Settled(NamedTuple):
    """A fitted model, as fields of `cycle.Params`, and what it says of the samples behind it."""

    fields: dict[str, np.ndarray]
    posterior: np.ndarray  # each sample's, with the sample left out


class _Step(NamedTuple):
    curve: Curve
    left_out: LeftOut
    freedom: int
    warps: Warps


def hold_known(weights: np.ndarray, known: np.ndarray) -> np.ndarray:
    weights, rows = weights.copy(), np.flatnonzero(np.isfinite(known))
    weights[rows] = curves.weights_at(known[rows], weights.shape[1])
    return weights


def _settle(
    cloud: Cloud, start: Candidate, known: np.ndarray, tested: np.ndarray, rough: bool
) -> Candidate:
    """EM to convergence, on a grid as fine as the posteriors need. `known` angles are held.

    A `rough` cycle gets one step alone, and none may stray from the order that was `tested`.
    """
    weights, free = start.weights.astype(float), np.isnan(known).all()
    for _ in range(_MOST_STEPS):
        bumps = warps.prior_order(weights)
        step = _step(cloud, start._replace(weights=weights), bumps)
        nodes = step.left_out.squares.shape[1]
        prior = _resampled(warps.learned_prior(weights, bumps), nodes)
        logs = curves.log_student(step.left_out, start.size, step.freedom) + prior
        before, (posterior, marginals) = weights, curves.normalised_weights(logs)
        weights = hold_known(posterior, known)
        moved = curves.moves(before, weights)
        if rough:
            break
        if free:
            weights = curves.turned(weights, leap := step.warps.leap(before, weights))
            moved += leap
        if step.warps.unrest(moved, posterior) < 1e-3:
            break
    if free and search.likeness(curves.angles_of(posterior), tested) < 0.9:
        return start._replace(gain=-np.inf)
    rows = np.flatnonzero(np.isfinite(known))
    at_known = (curves.weights_at(known[rows], nodes) * logs[rows]).sum(axis=1)
    total = np.delete(marginals, rows).sum() + at_known.sum() - bumps * math.log(len(weights))
    return start._replace(
        weights=hold_known(posterior, known),
        gain=search.gain(total, cloud, start.size, 2 * start.order),
    )


def gaussian_model(components: Components, cloud: Cloud, best: Candidate, *, flat: bool) -> Settled:
    """The model for new samples. `cloud` holds some rows of `components.cloud`, as they are."""
    size, order, groups = best.size, best.order, cloud.member.shape[1]
    bumps = 0 if flat else warps.prior_order(best.weights)
    curve, left_out, freedom, warp = _step(cloud, best, bumps)
    nodes = left_out.squares.shape[1]
    prior = curves.to_harmonics(warps.learned_prior(best.weights, bumps), max(bumps, 1))
    weights = curves.normalised_weights(curves.log_student(left_out, size, freedom))[0]
    # A Gaussian as wide as the Student t. Along the curve, the doubt in it is all in the warps.
    own = 1 + (left_out.squares / left_out.doubt).min(axis=1)
    power = warp.tempering(weights) * freedom / own
    posterior = curves.to_harmonics(
        -left_out.squares / 2 * power[:, None], min(2 * order, nodes // 2 - 1)
    )
    posterior[:, : len(prior)] += prior

    total, features = len(components.data), len(components.units)
    spreads = components.cloud.spreads[:size]
    left = max(components.variance - (spreads**2).sum(), 0)
    outside = left * total / ((total - size - groups) * max(features - size, 1))
    # Components are fitted to their samples' noise too, so new samples score less along them.
    spreads = spreads * np.maximum(1 - (features - size) * outside / total / spreads**2, 0.1)
    variances, turn = np.linalg.eigh(
        curve.scatter * np.outer(spreads, spreads) * np.mean(1 / power)
    )
    level = math.sqrt(max(outside, 1e-8 * variances.max()) if features > size else variances.min())
    axes = components.axes[:, :size]
    coefficients = curve.coefficients * spreads @ axes.T * components.units
    means = components.means.copy()
    means[:groups] += coefficients[:groups]
    fields = {
        "mean": means,
        "curve": coefficients[groups:].reshape(order, 2, features),
        "noise": level * components.units,
        "axes": axes @ turn,
        "spreads": np.sqrt(variances) / level,
    }
    return Settled(fields | ({"prior": prior} if bumps else {}), posterior)


def is_rough(cloud: Cloud, angles: np.ndarray) -> bool:
    """Whether neighbours share their residuals even at the highest order, as an object's views do.

    EM would then bunch the angles to spend harmonics on fine detail, which says nothing of them.
    """
    rank, order = np.argsort(angles), cloud.orders(MOST_ORDER, None)[-1]
    basis = np.linalg.qr(np.c_[cloud.member, curves.waves(angles, order)][rank])[0]
    residuals = (data := (cloud.scores * cloud.spreads)[rank]) - basis @ (basis.T @ data)
    products, freedom = residuals.T @ residuals, len(data) - basis.shape[1]
    expected = -np.trace(products) * (basis * np.roll(basis, 1, axis=0)).sum() / freedom
    found = (residuals * np.roll(residuals, 1, axis=0)).sum()
    return bool(found - expected > 4 * np.linalg.norm(products) / math.sqrt(freedom))


def _step(cloud: Cloud, best: Candidate, bumps: int) -> _Step:
    """An M-step, and each sample's distances on a grid that resolves the sharpest of them."""
    scores, order, count = cloud.scores[:, : best.size], best.order, len(cloud.scores)
    freedom = count - cloud.member.shape[1] - 1 - 2 * order
    basis, ridge = curves.basis(best.weights.shape[1], order), np.full(2 * order, 1e-9)
    for _ in range(2):
        curve = curves.regress(scores, cloud.member, best.weights, basis, ridge)
        white = curve.coefficients[-2 * order :] @ curves.whitening(curve.scatter / freedom)
        # Higher harmonics are shrunk as their own size suggests.
        energies = (white**2).reshape(order, -1).mean(axis=1).repeat(2)
        used, ridge = ridge, np.where(np.arange(2 * order) < 2, 1e-9, 1 / (energies + 1 / count))
    occupancy = np.maximum(best.weights.sum(axis=0), 0)
    warp = warps.measure(occupancy, white, 1.0, used, bumps)
    widths = 2 * np.pi * np.sqrt(np.median(warp.precision))  # of a posterior, in one turn
    needed = np.clip(1.3 * widths, 6 * order + 48, max(_MOST_CELLS // count, 256))
    nodes = min(32 * math.ceil(needed / 32), 8192)
    warp = warp._replace(precision=np.maximum(_resampled(warp.precision, nodes), 1e-9))
    return _Step(curve, curves.leave_out(scores, curve, curves.basis(nodes, order)), freedom, warp)


def _resampled(values: np.ndarray, nodes: int) -> np.ndarray:
    return np.fft.irfft(np.fft.rfft(values), nodes) * (nodes / len(values))


def _evened(weights: np.ndarray) -> np.ndarray:
    """Evenly spaced angles in the same order, if they are far more regular than chance.

    A curve cannot say how a rough cycle's angles are spaced, but a turntable's own steps can.
    """
    angles = curves.angles_of(weights)
    steps = np.diff(ordered := np.sort(angles), append=ordered[0] + 2 * np.pi)
    unevenness = np.mean(np.abs(steps - np.roll(steps, 1)) / (steps + np.roll(steps, 1) + 1e-12))
    if unevenness > 0.25:  # random angles give 0.5
        return weights
    return curves.weights_at(curves.evenly(angles + np.pi), 4 * len(angles))


def best_settled(
    cloud: Cloud, tested: Candidate, guesses: list[np.ndarray], order: int | None, known: np.ndarray
) -> Candidate:
    """Settle each guess at the size and order that the search chose, and climb from the best."""
    angles = curves.angles_of(guesses[0])
    if (rough := is_rough(cloud, angles)) and np.isnan(known).all():
        guesses = [_evened(guesses[0])]
    settle = functools.partial(_settle, known=known, tested=angles, rough=rough)
    field = (
        settle(cloud, Candidate(tested.size, order or tested.order, weights)) for weights in guesses
    )
    return search.climb(cloud, search.best_of(field), cloud.orders(MOST_ORDER, order), settle)
