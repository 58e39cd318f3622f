import math

import numpy as np
from numpy.testing import assert_array_equal

from tsa_jax.core import integers


def test_shortening_reaches_the_successive_minima(rng):
    combinations = integers.box([np.arange(-3, 4)] * 3)
    for _ in range(200):
        table = rng.integers(-4, 5, (rng.integers(1, 7), 3))
        skewed = table @ (np.eye(3, dtype=int) + np.triu(rng.integers(-9, 10, (3, 3)), 1))
        change = integers.shortening(skewed)
        assert round(abs(np.linalg.det(change))) == 1
        short = skewed @ change
        assert short.any(axis=0).sum() == np.linalg.matrix_rank(table)
        for axis in range(3):
            rivals = combinations[combinations[:, : axis + 1].any(axis=1)] @ short.T
            assert (rivals**2).sum(axis=1).min() == (short[:, axis] ** 2).sum()


def test_a_quotient_has_the_order_of_the_determinant_and_obeys_its_relations(rng):
    for _ in range(200):
        relations = rng.integers(-5, 6, (3, 3))
        table, periods = np.eye(3, dtype=int), np.zeros(3, int)
        for relation in relations:
            table, periods = integers.quotient(table, periods, relation @ table)
        assert math.prod(periods) == round(abs(np.linalg.det(relations)))
        assert_array_equal(integers.centred(relations @ table, periods), 0)
