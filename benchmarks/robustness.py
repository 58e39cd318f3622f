"""`fit_coupled` on planted pairs with the troubles of real ones, against an oracle.

A run fails if its frequencies are wrong, its error is over 1.25 times the oracle's, or its 90% sets
do not hold 85 to 95% of the true angles; or if it is not called structured. A failure that is
called structured is counted apart.
"""

import dataclasses
import os
import time
import warnings

import harness
import jax
import numpy as np
import scipy.special

import tsa_jax as tsa

TESTED = 1000  # pairs, which fix a coverage to 1%
NODES = 2**14
TROUBLES = "noise in x", "background", "units", "mismatched", "fill value", "turning mean", "spare"
LOW = 1, 2, 3, 4, 5, 6, 7, 8
HIGH = 30, 31, 32, 33, 34, 35, 36, 37
FREQUENCIES = LOW, HIGH, (1, 2, 3), (1, 1, 2, 2, 5), (2, 3, 7), (6, 10, 15), (1, 2, 4, 8, 16, 32)


@dataclasses.dataclass(frozen=True)
class Trial:
    troubles: tuple[str, ...] = ()
    frequencies: tuple[int, ...] = LOW
    dimension: int = 24
    sigma: float = 0.3
    reach: float = np.pi  # of the angles, on each side of 0
    count: int = 10_000


ROWS = {
    "none": Trial(),
    "noise in x": Trial(("noise in x",), sigma=0.7),
    **{trouble: Trial((trouble,)) for trouble in TROUBLES[1:]},
    "turning mean, noise in x": Trial(("turning mean", "noise in x"), sigma=0.5),
    "frequencies 30 to 37": Trial(frequencies=HIGH, dimension=32),
    "frequencies 1 to 7 and 100": Trial(frequencies=(*LOW[:7], 100), sigma=0.1),
}


def plant(
    rng: np.random.Generator, trial: Trial
) -> tuple[tsa.coupled.Params, np.ndarray, np.ndarray, np.ndarray]:
    """The true model, x, y and the angles. The first TESTED pairs are related, and whole."""
    size, planes, has = trial.dimension, len(trial.frequencies), trial.troubles.__contains__
    basis = np.linalg.qr(rng.normal(size=(size, 2 * planes)))[0]
    x = rng.normal(size=(TESTED + trial.count, size)) + has("turning mean") * rng.normal(0, 5, size)
    angles = rng.uniform(-trial.reach, trial.reach, len(x))
    u = (x @ basis).view(complex)
    y = (u * np.exp(1j * np.outer(angles, trial.frequencies))).view(float) @ basis.T
    y += trial.sigma * rng.normal(size=y.shape)
    gain, sigma = 1.0, trial.sigma
    if has("noise in x"):
        x += trial.sigma * rng.normal(size=x.shape)
        power = np.mean(np.abs(u) ** 2) / 2
        gain = power / (power + trial.sigma**2)
        sigma *= np.sqrt(1 + gain)
    centre = has("background") * rng.normal(0, 2, size)
    units = 10 ** (has("units") * rng.uniform(-1, 1, size))
    x, y = ((data + centre) * units for data in (x, y))
    if has("mismatched"):
        y[-trial.count // 5 :] = rng.permutation(y[-trial.count // 5 :])
    if has("fill value"):
        (x, y)[rng.integers(2)][rng.integers(TESTED, len(x)), rng.integers(size)] = -9999
    prior = np.zeros((max(trial.frequencies), 2))
    parts = {"centre": centre * units, "metric": np.diag(1 / units), "gains": np.full(planes, gain)}
    return tsa.coupled.Params(basis, sigma, prior, trial.frequencies, **parts), x, y, angles


def score(eta: np.ndarray, angles: np.ndarray) -> tuple[float, float]:
    """The mean error of the mode, and the coverage of 90% sets, under the better direction."""
    terms = np.pad(np.asarray(eta, float) @ [1, -1j], ((0, 0), (1, 0)))
    f, orders = np.fft.irfft(terms / 2, NODES, norm="forward"), np.arange(terms.shape[1])

    def at(angles: np.ndarray, derivative: int = 0) -> np.ndarray:
        return (
            terms * (1j * orders) ** derivative * np.exp(1j * np.outer(angles, orders))
        ).real.sum(1)

    modes = f.argmax(axis=1) * 2 * np.pi / NODES
    curvature = np.maximum(-at(modes, 2), 1)
    modes += at(modes, 1) / curvature
    errors = {s: np.abs(np.angle(np.exp(1j * (modes - s * angles)))).mean() for s in (1, -1)}
    at_truth = at((sign := min(errors, key=errors.get)) * angles)
    weights = np.exp(f - f.max(axis=1, keepdims=True))
    denser = (weights * (f > at_truth[:, None])).sum(axis=1) / weights.sum(axis=1)
    # A peak that is too sharp for the grid is Gaussian.
    gaussian = scipy.special.erf(np.sqrt(np.maximum(at(modes) - at_truth, 0)))
    sharp = curvature > (NODES / 50) ** 2
    return float(errors[sign]), float(np.mean(np.where(sharp, gaussian, denser) < 0.9))


def run(report: harness.Report, table: str, name: str, trial: Trial, seed: int) -> None:
    true, x, y, angles = plant(np.random.default_rng(seed), trial)
    planes = len(trial.frequencies) + 3 * ("spare" in trial.troubles)
    started, training = time.perf_counter(), (x[TESTED:], y[TESTED:])
    params, found = tsa.fit_coupled(jax.random.key(seed), *training, planes=planes, progress=False)
    seconds = time.perf_counter() - started
    (oracle, _), (error, coverage) = (
        score(tsa.coupled.posterior(model, x[:TESTED], y[:TESTED]), angles[:TESTED])
        for model in (true, params)
    )
    strongest = np.argsort(-found.coherence)[: len(trial.frequencies)]
    exact = sorted(np.array(params.frequencies)[strongest]) == sorted(trial.frequencies)
    right = exact and error <= 1.25 * oracle and 0.85 <= coverage <= 0.95
    report.add(
        table,
        case=name,
        seed=seed,
        oracle_degrees=float(np.degrees(oracle)),
        exact=exact,
        error=error / oracle,
        coverage=coverage,
        structured=found.structured,
        failed=not (right and found.structured),
        seconds=seconds,
    )


def alone(report: harness.Report, quick: bool) -> None:
    for name in ["none"] if quick else ROWS:
        run(report, "alone", name, ROWS[name], seed=0)


def drawn(seed: int) -> Trial:
    rng = np.random.default_rng([1, seed])
    frequencies = FREQUENCIES[rng.integers(len(FREQUENCIES))]
    return Trial(
        tuple(trouble for trouble in TROUBLES if rng.random() < 0.25),
        frequencies,
        2 * len(frequencies) + int(rng.choice([6, 17, 48])),
        float(rng.choice([0.05, 0.2, 0.5])),
        float(rng.choice([np.pi, np.pi, 0.5])),
        int(rng.choice([2000, 10_000])),
    )


def mixed(report: harness.Report, quick: bool) -> None:
    """RUNS random trials. Those in which the oracle is over 10 degrees off do not count."""
    for seed in range(1 if quick else int(os.environ.get("RUNS", "500"))):
        trial = drawn(seed)
        run(report, "mixed", ", ".join(trial.troubles) or "none", trial, seed)
        jax.clear_caches()  # so many compiled shapes would exhaust the process's memory maps
    fair, failed, structured = (
        np.array(report.column("mixed", name))
        for name in ("oracle_degrees", "failed", "structured")
    )
    report.conclude("runs that count", float(np.sum(fair := fair < 10)))
    report.conclude("failed", float(np.sum(fair & failed)))
    report.conclude("failed yet structured", float(np.sum(fair & failed & structured)))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "no group structure|left out")
    harness.run("robustness", __doc__, {"alone": alone, "mixed": mixed})
