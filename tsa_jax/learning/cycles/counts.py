"""Fit the Poisson model by EM, from angles that the square roots of the counts gave.

Each sample is judged by the curves that the other folds give.
"""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from tsa_jax.learning.cycles import curves, motion, refine, warps
from tsa_jax.learning.cycles.motion import Steps
from tsa_jax.learning.cycles.refine import Settled

_FOLDS = 5
_ORDERS = 1, 2, 3, 4, 5, 6, 8
_STIFF_STEPS, _MOST_STEPS = 20, 32  # the first are at order 2, which cannot hold a kink in place
_TRIALS, _TRIAL_STEPS, _TRIAL_FEATURES = 12, 12, 64  # together about a second
_PSEUDOCOUNT = 0.5  # keeps the rate of a silent feature above 0


class _Tuning(NamedTuple):
    mean: np.ndarray  # (groups, D) log rates
    curve: np.ndarray  # (2K, D)

    def logs(self, y: np.ndarray, member: np.ndarray) -> np.ndarray:
        """log p(y | s) at the nodes, but for the factorials."""
        basis = curves.basis(motion.NODES, len(self.curve) // 2)
        own = (y @ np.r_[self.curve, self.mean].T.astype(y.dtype)).astype(float)
        totals = np.exp(self.mean) @ np.exp(basis @ self.curve).T
        level = (own[:, len(self.curve) :] * member).sum(axis=1, keepdims=True)
        return own[:, : len(self.curve)] @ basis.T + level - member @ totals


class _Sums(NamedTuple):
    """All that an M-step needs of some samples."""

    counts: np.ndarray  # (groups, D)
    moments: np.ndarray  # (2K, D): counts times harmonics
    occupancy: np.ndarray  # (groups, nodes)

    @classmethod
    def of(cls, y: np.ndarray, member: np.ndarray, weights: np.ndarray, order: int) -> "_Sums":
        regressors = np.c_[member, weights @ curves.basis(motion.NODES, order)]
        products = (regressors.T.astype(y.dtype) @ y).astype(float)
        counts, moments = np.split(products, [member.shape[1]])
        return cls(counts, moments, np.maximum(member.T @ weights, 0) + 1e-9)

    def improve(
        self, curve: np.ndarray, ridge: np.ndarray, steps: int
    ) -> tuple[_Tuning, np.ndarray]:
        """Newton's steps for each feature, with the means solved for; and the curve's variances."""
        basis = curves.basis(motion.NODES, len(curve) // 2)
        outer, counts = (basis[:, :, None] * basis[:, None]), self.counts + _PSEUDOCOUNT
        shares = self.occupancy / self.occupancy.sum(axis=1, keepdims=True)
        moments = self.moments + _PSEUDOCOUNT * (shares.sum(axis=0) @ basis)[:, None]
        for _ in range(steps):
            shapes = np.exp(basis @ curve)
            expected = shapes * (self.occupancy.T @ (counts / (self.occupancy @ shapes)))
            first = expected.T @ basis
            bend = np.tensordot(expected, outer, (0, 0)) + np.diag(ridge)
            bend -= first[:, :, None] * (first / counts.sum(axis=0)[:, None])[:, None]
            inverse = np.linalg.inv(bend)
            step = np.einsum("dij,jd->id", inverse, moments - first.T - ridge[:, None] * curve)
            curve = curve + step / np.maximum(np.abs(basis @ step).max(axis=0), 1)
        mean = np.log(counts / (self.occupancy @ np.exp(basis @ curve)))
        return _Tuning(mean, curve), np.diagonal(inverse, 0, 1, 2).T


class _Fit(NamedTuple):
    tuning: _Tuning
    ridge: np.ndarray
    logs: np.ndarray  # (N, nodes), each from the other folds


def _fit(
    y: np.ndarray, member: np.ndarray, weights: np.ndarray, order: int, last: _Fit | None
) -> _Fit:
    """An M-step, for all the samples and without each fold."""
    folds = [np.s_[fold::_FOLDS] for fold in range(_FOLDS)]
    parts = [_Sums.of(y[fold], member[fold], weights[fold], order) for fold in folds]
    whole = _Sums(*(np.sum(field, axis=0) for field in zip(*parts, strict=True)))
    curve, ridge = np.zeros((2 * order, y.shape[1])), np.ones(2 * order)
    if last is not None:
        shared = min(2 * order, len(last.ridge))
        curve[:shared], ridge[:shared] = last.tuning.curve[:shared], last.ridge[:shared]
    for _ in range(1 if last and len(last.ridge) == 2 * order else 4):
        tuning, variances = whole.improve(curve, ridge, steps=2)
        curve = tuning.curve
        # MacKay's rule gives each harmonic the prior variance that the features share.
        learned = (1 - ridge[:, None] * variances).reshape(order, -1).sum(axis=1)
        sizes = (curve**2).reshape(order, -1).sum(axis=1)
        ridge = np.clip(learned / (sizes + 1e-12), 0.1, 1e6).repeat(2)
    logs = np.empty((len(y), motion.NODES))
    for fold, part in zip(folds, parts, strict=True):
        others = _Sums(*(np.subtract(*pair) for pair in zip(whole, part, strict=True)))
        logs[fold] = others.improve(curve, ridge, steps=1)[0].logs(y[fold], member[fold])
    return _Fit(tuning, ridge, logs)


def untangled(
    rng: np.random.Generator, y: np.ndarray, member: np.ndarray, angles: np.ndarray
) -> np.ndarray:
    """Weights for a few hundred samples, from these `angles` or from the best curve of order 1.

    Square roots of sparse counts are far from Gaussian, and can leave the search's curve folded.
    One harmonic cannot hold a fold, and its best fit is found from about every other random start.
    """

    def settled(y: np.ndarray, weights: np.ndarray, order: int) -> tuple[float, np.ndarray]:
        fit = None
        for _ in range(_TRIAL_STEPS):
            fit = _fit(y, member, weights, order, fit)
            weights, marginals = curves.normalised_weights(fit.logs)
        return marginals.sum(), weights

    lively = y[:, np.argsort(-np.sqrt(y).var(axis=0))[:_TRIAL_FEATURES]]
    guesses = np.r_[[angles], rng.uniform(-np.pi, np.pi, (_TRIALS, len(y)))]
    starts = [curves.weights_at(guess, motion.NODES) for guess in guesses]
    ring = max((settled(lively, start, 1) for start in starts), key=itemgetter(0))[1]
    return max((settled(y, start, 2) for start in (starts[0], ring)), key=itemgetter(0))[1]


def poisson_model(
    y: np.ndarray,
    member: np.ndarray,
    weights: np.ndarray,
    steps: Steps | None,
    order: int | None,
    known: np.ndarray,
) -> tuple[Settled, np.ndarray, Steps | None]:
    """From `weights` on the grid. With `steps`, the samples are a sequence."""
    fit: _Fit | None = None
    free = np.isnan(known).all()
    for number in range(_MOST_STEPS):
        if number == _STIFF_STEPS:
            fit = _best_order(y, member, weights, _ORDERS if order is None else (order,), fit)
        fit, before = _fit(y, member, weights, len(fit.ridge) // 2 if fit else 2, fit), weights
        bumps = 0 if steps else warps.prior_order(weights)
        prior = warps.learned_prior(weights, bumps)
        if steps:
            logs = fit.logs - fit.logs.max(axis=1, keepdims=True)
            posterior, _, steps = steps.follow(logs, jumps=number > _STIFF_STEPS)
        else:
            posterior = curves.normalised_weights(fit.logs + prior)[0]
        weights = refine.hold_known(posterior, known)
        basis = curves.basis(motion.NODES, len(fit.ridge) // 2)
        rates = np.exp(basis @ fit.tuning.curve) * (member.mean(axis=0) @ np.exp(fit.tuning.mean))
        warp = warps.measure(weights.sum(axis=0), fit.tuning.curve, rates, fit.ridge, bumps)
        if free:
            weights = curves.turned(weights, warp.leap(before, weights))
        if number > _STIFF_STEPS and warp.unrest(curves.moves(before, weights), posterior) < 1e-4:
            break
    assert fit is not None
    fields = {"mean": fit.tuning.mean, "curve": fit.tuning.curve.reshape(-1, 2, y.shape[1])}
    fields |= {"prior": curves.to_harmonics(prior, bumps)} if bumps else {}
    logs = fit.logs * warp.tempering(posterior)[:, None] + prior
    settled = Settled(fields, curves.to_harmonics(logs, motion.NODES // 2 - 1))
    return settled, curves.angles_of(posterior), steps


def _best_order(
    y: np.ndarray, member: np.ndarray, weights: np.ndarray, orders: Sequence[int], last: _Fit | None
) -> _Fit:
    """The lowest whose left-out likelihood, at these angles, the next one does not clearly beat."""
    best, merit = None, -np.inf
    for order in orders:
        last = _fit(y, member, weights, order, last)
        found = (weights * last.logs).sum()
        if best is not None and found < merit + math.log(len(y)):
            break
        best, merit = last, found
    assert best is not None
    return best
