"""Each step of the search, from true input."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import truth
from tests.learning.planted import Planted
from tsa_jax.core.integers import shortening
from tsa_jax.learning.em import angles, filters, loop
from tsa_jax.learning.em.beliefs import Links
from tsa_jax.learning.search import (
    closing,
    conserved,
    discovery,
    following,
    generator,
    growth,
    labels,
    laps,
    lattice,
    offers,
    relations,
    seeds,
    starts,
    untying,
)
from tsa_jax.learning.search.growth import Wanted


def evidence(rng, table, reach=np.pi, sigma=0.2, count=2000):
    table = np.reshape(table, (len(table), -1))
    u, noise = filters.as_complex(rng.normal(size=(2, count, 2 * len(table))))
    turns = np.exp(1j * rng.uniform(-reach, reach, (count, table.shape[1])) @ table.T)
    return (u.conj() * (turns * u + sigma * noise) / sigma**2).astype(np.complex64)


def sizes(table):
    return sorted(np.abs(table @ shortening(table)).sum(axis=1).tolist())


def test_starts_find_the_still_pixels_and_the_long_waves(rng):
    x = rng.normal(size=(500, 6))
    chosen = starts.steadiest(x, np.c_[rng.permutation(x[:, :4]), x[:, 4:]], 2)
    assert_array_equal(chosen.sum(axis=1), [0, 0, 0, 0, 1, 1])
    waves = starts.smoothest((3, 41), 12).T.reshape(-1, 3, 41)
    shifted = np.roll(waves, (1, 7), axis=(1, 2)).reshape(12, -1).T
    inside = waves.reshape(12, -1).T @ np.linalg.lstsq(waves.reshape(12, -1).T, shifted)[0]
    assert_allclose(inside, shifted, atol=1e-4)


def test_conserved_forms_commute_with_the_group(rng):
    true, x, y, _ = truth.planted(rng, (1, 2, 5), dimension=9, count=4000, sigma=0.1)
    x, y = (np.c_[a, np.ones(len(a))].astype("f4") for a in (x, y))
    for form in conserved.conserved_forms(rng, x, y, 3):
        inside = true.basis.T @ form[:-1, :-1] @ true.basis / np.linalg.norm(form)
        assert_allclose(inside, np.diag(inside.diagonal()[::2].repeat(2)), atol=0.03)
        assert conserved.leak(form, x, y) < 0.03
    assert conserved.leak(np.eye(10, dtype="f4"), x, rng.permutation(y)) > 0.8


@pytest.mark.parametrize("reach", [np.pi, 0.5])
def test_seeds_are_true_planes_beside_those_known(reach, rng):
    data = Planted(rng, (1, 4, 9), reach=reach, count=6000)
    shares = data.shares(seeds.find_seeds(rng, data.sample, 8, None, thorough=False))
    assert sorted(shares.argmax(axis=1)) == [0, 1, 2]
    assert shares.max(axis=1).min() > 0.9
    beside = seeds.find_seeds(rng, data.sample, 8, data.tied((1, 4)), thorough=False)
    assert data.shares(beside)[:, 2] > 0.9


@pytest.mark.parametrize("table", [[[6], [10], [15]], [[1, 0], [0, 1], [1, 1], [2, -1]]])
def test_relations_give_the_lattice(table, rng):
    c = evidence(rng, table, sigma=0.1)
    turns = angles.free(c, np.ones(len(table), bool), np.zeros(1, complex)).turns
    found = relations.tables_of(list(relations.stages_of(turns)), len(table[0]), 16)[0]
    assert sizes(found) == sizes(np.array(table))


def test_a_finite_group_is_labelled_so_that_loud_planes_are_slow(rng):
    turns = angles.cis(rng.integers(7, size=(500, 1)) * [1, 2, 3] * 2 * np.pi / 7)
    stages = list(relations.stages_of(turns))
    for loudness, slowest in ([9, 1, 1], 0), ([1, 1, 9], 2):
        assert abs(relations.tables_of(stages, 1, 16, np.array(loudness))[0][slowest]) == 1


def test_following_reads_ratios_off_narrow_angles(rng):
    c = evidence(rng, (2, 3, 7), reach=0.3, sigma=0.1)
    slopes, reach = list(following.first_guesses(c, 1))[-1]
    assert sizes(following.close(following.follow(c, slopes, reach, 128), 128)) == [2, 3, 7]


def test_the_true_line_stands_out_among_laps(rng):
    c = evidence(rng, range(30, 38), sigma=0.3, count=4000)
    table, gain = laps.line_in(c, np.c_[np.ones(8, int), np.arange(8) - 3], 128)
    assert sizes(table) == list(range(30, 38))
    assert gain > 10
    flat = np.c_[np.ones(8, int), np.arange(8) - 3]
    assert laps.line_in(evidence(rng, flat, sigma=0.3), flat, 128)[1] < 3


@pytest.mark.parametrize(
    ("frequencies", "reach"), [((1, 2, 3, 100), np.pi), ((2, 3, 7), 0.2), (range(30, 36), np.pi)]
)
def test_the_lattice_of_true_planes(frequencies, reach, rng):
    data = Planted(rng, tuple(frequencies), reach=reach, sigma=0.1)
    found = lattice.find_lattice(data.sample, data.free(), 1)
    assert sizes(found.frequencies) == list(frequencies)
    assert not found.more


def test_wrong_ratios_are_closed_again(rng):
    data = Planted(rng, (6, 10, 15), reach=0.4)
    closed = closing.reclosed(data.sample, data.tied((1, 2, 3)), None)
    assert sizes(closed.links.frequencies) == [6, 10, 15]
    assert closing.reclosed(data.sample, right := data.tied(), None) is right


def test_a_junk_seed_is_kept_out_of_the_first_lattice(rng):
    data = Planted(rng, (2, 7, 3))
    planes = data.filters()
    planes[:, 2] += 0.2 * filters.as_complex(rng.normal(size=(len(planes), 2)))[:, 0]
    mixed = loop.started(data.sample, planes, Links(None, np.zeros(3, bool)))
    assert discovery.before_junk(data.sample, mixed).filters.shape[1] == 2
    assert discovery.before_junk(data.sample, data.free()).filters.shape[1] == 3


def test_labels_are_corrected_and_aliases_left_out(rng):
    data = Planted(rng, (1, 2, 3, 5))
    fit = labels.corrected(data.sample, data.tied((1, 2, 3, -1)), None)
    assert fit.links.frequencies.ravel().tolist() == [1, 2, 3, 5]
    on_grid = angles.Peak.at(rng.integers(9, size=(300, 1)) * 2 * np.pi / 9)
    assert sorted(labels.candidates(data.table, on_grid).ravel()) == [0, 1, 2, 3, 4]


def test_the_generator_makes_a_slow_plane_of_two_lines(rng):
    data = Planted(rng, (4, 1), reach=0.4, count=6000)
    fast, slow = data.filters().T
    planes = np.stack([fast, slow.real, slow.imag], axis=1)
    fit = loop.started(data.sample, planes, Links(np.array([[4], [0], [0]]), np.arange(3) > 0))
    fit = generator.regenerated(data.sample, fit)
    assert fit.links.frequencies.ravel().tolist() == [4, 1]
    assert data.shares(fit.filters)[1, 1] > 0.95


def test_offers_and_growth_find_the_other_planes(rng):
    data = Planted(rng, (1, 2, 2, 9), count=6000)
    found = offers.find_offers(rng, data.sample, data.tied((1, 2)), None)
    assert sorted(found.links.frequencies.ravel()) == [2, 9]
    grown = growth.grow(rng, data.sample, data.tied((1, 2)), Wanted(1, 12))
    assert sorted(grown.links.frequencies.ravel()) == [1, 2, 2, 9]
    assert data.shares(grown.filters).sum(axis=1).min() > 0.99


def test_discovery_says_when_one_angle_is_too_few(rng):
    data = Planted(rng, ((1, 0), (0, 1), (1, 1), (1, -1)))
    assert discovery.discover(rng, data.sample, Wanted(1, 8)).more
    found = discovery.discover(rng, data.sample, Wanted(2, 8))
    assert sizes(found.fit.links.frequencies) == [1, 1, 2, 2]
    assert not found.more


def test_planes_with_angles_of_their_own_are_all_found(rng):
    data = Planted(rng, np.eye(3, dtype=int).tolist(), dimension=9)
    shares = data.shares(untying.discover(rng, data.sample, Wanted(1, 8)).fit.filters)
    assert sorted(shares.argmax(axis=1)) == [0, 1, 2]
    assert shares.max(axis=1).min() > 0.98
