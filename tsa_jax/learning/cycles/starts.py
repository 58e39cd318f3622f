"""Guesses at every sample's angle, from the leading components. No one kind suits all data."""

import math

import numpy as np

from tsa_jax.learning.cycles import curves


def rings(rng: np.random.Generator, scores: np.ndarray) -> np.ndarray:
    """Angles in the plane where whitened samples have the most constant length.

    These suit noisy data, whose first two components are often not the cycle.
    """
    count, size = scores.shape
    scores = scores.astype(np.float32)
    frames = rng.standard_normal((12, size, 2), np.float32)
    for _ in range(30):
        left, _, right = np.linalg.svd(frames, full_matrices=False)
        u = scores @ (frames := left @ right)
        squares = (u * u).sum(axis=-1, keepdims=True)
        # A Gaussian direction gives 4 here. A little more damps the iteration.
        frames = 5 * frames - scores.T @ (u * np.minimum(squares, 8)) / count
    best = u[(squares**2).mean(axis=(1, 2)).argmin()]
    return np.arctan2(best[:, 1], best[:, 0])


def distances(points: np.ndarray) -> np.ndarray:
    squares = (points * points).sum(axis=1)
    return np.sqrt(np.maximum(squares + squares[:, None] - 2 * points @ points.T, 0))


def tour(apart: np.ndarray) -> np.ndarray:
    """Even angles along a short closed tour. These suit few, clean samples."""
    count = len(apart)
    order, unvisited = [0], apart.copy()
    for _ in range(count - 1):
        unvisited[:, order[-1]] = np.inf
        order.append(int(unvisited[order[-1]].argmin()))
    path, apart = np.array(order), apart.astype(np.float32)
    for _ in range(count):
        # Reversing a stretch swaps two edges for two others. Stretches that lie apart go together.
        between = apart[np.ix_(*[np.r_[path, path[0]]] * 2)]
        edges = np.diagonal(between, 1)
        gains = np.triu(edges + edges[:, None] - between[:-1, :-1] - between[1:, 1:], 2)
        ends, best, free = gains.argmax(axis=1), gains.max(axis=1), np.ones(count, bool)
        if not (useful := np.flatnonzero(best > 1e-5 * edges.mean())).size:
            break
        for first in useful[np.argsort(-best[useful])]:
            if free[first : ends[first] + 1].all():
                free[first : ends[first] + 1] = False
                path[first + 1 : ends[first] + 1] = path[ends[first] : first : -1]
    return curves.grid(count)[np.argsort(path)]


def diffusion(apart: np.ndarray) -> np.ndarray:
    """Angles in the two slowest modes of diffusion between neighbours. These suit many samples."""
    reach = np.partition(apart, near := max(len(apart) // 20, 2), axis=1)[:, near] + 1e-9
    links = np.exp(-2 * apart**2 / np.outer(reach, reach))
    links /= np.outer(*[links.sum(axis=1)] * 2)  # so that crowded stretches count no more
    root = np.sqrt(links.sum(axis=1))
    modes = np.linalg.eigh(links / np.outer(root, root))[1]
    return np.arctan2(modes[:, -3], modes[:, -2])


def unwound(residuals: np.ndarray, angles: np.ndarray, order: int) -> np.ndarray:
    """Angles on a curve twice as long, for one whose two laps nearly coincide.

    A nearly symmetric object looks alike from opposite sides. What tells them apart is then in the
    residuals, as odd harmonics of half the angle, with a sign for each sample's lap.
    """
    odd = curves.waves(angles / 2, order)[:, np.arange(2 * order) // 2 % 2 == 0]
    links = (residuals @ residuals.T) * (odd @ odd.T)
    np.fill_diagonal(links, 0)
    laps = lap_signs(links, 4)
    return angles / 2 + np.pi * (laps[:, (laps * (links @ laps)).sum(axis=0).argmax()] < 0)


def lap_signs(links: np.ndarray, count: int) -> np.ndarray:
    """`count` guesses, as columns, at the signs that agree best with links of zero diagonal."""
    laps = np.sign(np.linalg.eigh(links)[1][:, -count:])
    for _ in range(10):
        laps = np.sign(links @ laps + 1e-9 * laps)
    return laps


def autocorrelation(series: np.ndarray) -> np.ndarray:
    """Of all the columns together, at each lag."""
    power = (np.abs(np.fft.rfft(series, 2 * len(series), axis=0)) ** 2).sum(axis=1)
    return (sums := np.fft.irfft(power)[: len(series)]) / sums[0]


def rhythms(series: np.ndarray) -> list[np.ndarray]:
    """The phases of the steadiest few oscillations of a whitened sequence, if it has any.

    Steadiness finds the fundamental even where a higher harmonic is far louder.
    """
    count = len(series)
    spectrum, rates = np.fft.rfft(series, 2 * count, axis=0), np.fft.rfftfreq(2 * count)
    centres = 0.4 / 1.1 ** np.arange(max(math.log(0.4 * count / 6, 1.1), 0))[::-1]
    signals, steadiness = [], [0.0]
    for centre in centres:
        near = np.flatnonzero(np.abs(rates / centre - 1) < 0.8)
        band = spectrum[near] * np.exp(-8 * (rates[near, None] / centre - 1) ** 2)
        whole = np.zeros(2 * count, complex)
        whole[near] = band @ np.linalg.eigh(band.conj().T @ band)[1][:, -1]
        signals.append(signal := np.fft.ifft(whole)[:count])
        # Gaussian noise gives pi / 4, give or take less with every lap.
        level = np.abs(signal).mean() ** 2 / (np.mean(np.abs(signal) ** 2) + 1e-300)
        steadiness.append(level * (level > max(np.pi / 4 + 0.5 / math.sqrt(centre * count), 0.85)))
    levels = np.r_[steadiness, 0]
    peaks = np.flatnonzero((levels[1:-1] > levels[:-2]) & (levels[1:-1] >= levels[2:]))
    phases: list[np.ndarray] = []
    for peak in peaks[np.argsort(-levels[1 + peaks])]:
        phase = np.angle(signals[peak])
        if len(phases) < 4 and all(curves.alignment(phase, other)[2] < 0.7 for other in phases):
            phases.append(phase)
    return phases


def blurred(series: np.ndarray, width: float) -> np.ndarray:
    """Each column, averaged over time with a Gaussian window of this standard deviation."""
    rates = 2 * np.pi * np.fft.rfftfreq(2 * len(series))[:, None]
    spectrum = np.fft.rfft(series, 2 * len(series), axis=0) * np.exp(-((rates * width) ** 2) / 2)
    return np.fft.irfft(spectrum, axis=0)[: len(series)]
