"""One order and orientation for planes, so that two fits of one group can be compared."""

import collections

import numpy as np

from tsa_jax.core.integers import as_vectors, leading_sign, shortest_first
from tsa_jax.learning.assembly.geometry import polar
from tsa_jax.learning.em.filters import as_complex, as_real, forwards


def canonical(
    basis: np.ndarray, frequencies: np.ndarray, *, free_angles: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Sort planes by frequency, keeping their order among equals, and make each frequency positive.

    With `free_angles`, nothing outside fixes the unit or direction of the angle. Frequencies then
    lose any common factor, and the slowest planes set the direction and order of the axes.
    """
    filters = as_complex(basis)
    if free_angles:
        frequencies = frequencies // np.maximum(np.gcd.reduce(frequencies, axis=0), 1)
        # Any fixed, generic skew form tells the two directions apart.
        p, q = np.sin(np.arange(1, len(basis) + 1) ** np.array([[1.3], [1.7]])) @ filters
        weights = (p.conj() * q).imag / np.maximum((frequencies**2).sum(axis=1), 1) ** 2
        leaning = weights @ frequencies
        axes = np.lexsort([-np.abs(leaning), -(frequencies**2).sum(axis=0)])
        frequencies = (frequencies * np.where(leaning < 0, -1, 1))[:, axes]
    filters, frequencies = forwards(filters, frequencies)
    order = shortest_first(frequencies)
    return as_real(filters[:, order]), frequencies[order]


def as_given(basis: np.ndarray, frequencies: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Rearrange a basis to go with `given`, which holds its `frequencies` in any order and signs.

    Its last planes have no frequency, and take the places that are left.
    """
    signs, waiting = leading_sign(given), collections.defaultdict(list)
    for plane, frequency in enumerate(as_vectors(frequencies)):
        waiting[frequency].append(plane)
    spare = list(range(len(frequencies), len(given)))
    filters = as_complex(basis)[
        :, [(waiting[k] or spare).pop(0) for k in as_vectors(given * signs[:, None])]
    ]
    return as_real(np.where(signs < 0, filters.conj(), filters))


def aligned_to(basis: np.ndarray, other: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """The same group, with the planes of each frequency mixed to lie closest to `other`."""
    basis = basis.copy()
    for frequency in np.unique(frequencies, axis=0):
        group = (frequencies == frequency).all(axis=1).repeat(2)
        own, goal = (
            as_complex(a[:, group]) if frequency.any() else a[:, group] for a in (basis, other)
        )
        basis[:, group] = as_real(own @ polar(own.conj().T @ goal))
    return basis


def align_phases(basis: np.ndarray) -> np.ndarray:
    """Turn each plane within itself until its largest entry lies along its first axis, positive."""
    filters = as_complex(basis)
    largest = np.take_along_axis(filters, np.abs(filters).argmax(axis=0)[None], axis=0)
    return as_real(filters * largest.conj() / np.abs(largest))
