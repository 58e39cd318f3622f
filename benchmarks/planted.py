"""Samples with and without a hidden cycle, and the score of recovered angles."""

import numpy as np
import scipy.ndimage

NULLS = "white", "factors", "heavy tails", "two clusters", "half a turn", "smooth in time"


def mean_error(found: np.ndarray, true: np.ndarray) -> float:
    """In degrees, under the best zero and direction."""
    offsets = (sign * np.asarray(found, float) - true for sign in (1, -1))
    return min(
        float(np.degrees(np.abs((offset + turn + np.pi) % (2 * np.pi) - np.pi).mean()))
        for offset in offsets
        for turn in np.linspace(-np.pi, np.pi, 721)
    )


def cycle(
    rng: np.random.Generator,
    angles: np.ndarray,
    size: int,
    *,
    order: int = 2,
    noise: float = 1,
    factors: int = 2,
) -> np.ndarray:
    """A random curve at these angles, with white noise and some that features share."""
    k = np.arange(1, order + 1)
    waves = np.c_[np.cos(np.outer(angles, k)) / k, np.sin(np.outer(angles, k)) / k]
    sources = np.c_[waves, rng.normal(size=(len(angles), factors))]
    y = sources @ rng.normal(size=(sources.shape[1], size))
    return y + noise * rng.normal(size=y.shape)


def null(rng: np.random.Generator, kind: str, count: int, size: int) -> np.ndarray:
    white = rng.normal(size=(count, size))
    shared = rng.normal(size=(count, 3)) @ rng.normal(size=(3, size))
    match kind:
        case "white":
            return white
        case "factors":
            return white + 2 * shared
        case "heavy tails":
            return (white + shared) / np.sqrt(rng.chisquare(3, (count, rng.choice([1, size]))) / 3)
        case "two clusters":
            apart = rng.choice([1, 3, 8]) * rng.normal(size=size)
            return white + np.outer(rng.permutation(count) % 2, apart)
        case "half a turn":
            angles, noise = rng.uniform(0, np.pi, count), rng.choice([1, 0.3, 0.1])
            order, factors = rng.integers(1, 4), rng.choice([0, 2])
            return cycle(rng, angles, size, order=order, noise=noise, factors=factors)
        case "smooth in time":
            width, long = rng.choice([2, 5, 15]), rng.normal(size=(count + 400, size))
            smooth = scipy.ndimage.gaussian_filter1d(long, width, axis=0)[200:-200]
            return smooth / smooth.std() + 0.1 * white
    raise ValueError(f"kind must be one of {NULLS}")
