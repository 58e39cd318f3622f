"""Planted pairs as the learner sees them, with the true planes beside."""

import numpy as np

from tests import truth
from tsa_jax.learning.em import filters, loop
from tsa_jax.learning.em.beliefs import Links
from tsa_jax.learning.em.sample import Sample
from tsa_jax.learning.runtime.pairs import load_pairs


class Planted:
    def __init__(self, rng, frequencies, *, dimension=12, count=3000, reach=np.pi, **options):
        self.table = np.reshape(frequencies, (len(frequencies), -1))
        angles = rng.uniform(-reach, reach, (count, *np.shape(frequencies)[1:]))
        self.true, x, y, _ = truth.planted(
            rng, frequencies, dimension=dimension, count=count, angles=angles, **options
        )
        self.sample = Sample.of(rng, load_pairs(x, y, planes=1))

    def filters(self, mix=None):
        """The true ones, with their planes mixed if asked."""
        basis = filters.as_complex(self.true.basis)
        basis, frame = filters.as_real(basis if mix is None else basis @ mix), self.sample.frame
        return filters.as_complex(frame.filters_in(basis, frame.mean @ basis))

    def tied(self, table=None, mix=None):
        table = self.table if table is None else np.reshape(table, (len(table), -1))
        planes = self.filters(mix)[:, : len(table)]
        return loop.started(self.sample, planes, Links(table, np.zeros(len(table), bool)))

    def free(self):
        return loop.started(
            self.sample, self.filters(), Links(None, np.zeros(len(self.table), bool))
        )

    def shares(self, planes):
        """(filters, true planes): how much of each filter lies in each plane."""
        raw = filters.as_complex(self.sample.frame.filters_out(filters.as_real(planes))[0])
        inside = np.abs(raw.T @ self.true.basis) ** 2 / (np.abs(raw) ** 2).sum(axis=0)[:, None]
        return inside.reshape(len(inside), -1, 2).sum(axis=2)
