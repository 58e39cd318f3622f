"""Which pairs share an example, so that those held out are truly new."""

import numpy as np

from tsa_jax.core.blocks import blocks_of

_TOUCHED = 0.2, 0.4  # of the pairs: what holding out examples costs training, and may if few
_LEAST_APART = 16  # distinct pairs, below which holding out whole examples leaves too few


def signatures(array: np.ndarray) -> np.ndarray:
    """A number for each example, which only its copies share."""
    weights = np.random.default_rng(0).uniform(1, 2, array[0].size)
    # Unlike BLAS, einsum sums every row in the same order.
    sums = [np.einsum("nd,d->n", b.reshape(len(b), -1), weights) for _, b in blocks_of(array)]
    return np.concatenate(sums)


def split_apart(examples: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows to hold out, and further rows that share an example with them.

    `examples` has the (2, N) signatures of x and y. Those held out are the rows `wanted`, unless
    examples repeat. Then they are the distinct pairs among some of the examples of those rows.
    """
    ids = np.unique(examples, return_inverse=True)[1].reshape(2, -1)
    if ids.max() + 1 == ids.size:
        return wanted, wanted[:0]
    _, firsts, pair = np.unique(ids[0] * ids.size + ids[1], return_index=True, return_inverse=True)
    wanted = np.random.default_rng(0).permutation(wanted)
    # Where too few examples repeat too often, only the copies of a pair can be kept apart.
    for labels in ids, pair[None]:
        rank = np.full(ids.size, len(wanted))
        np.minimum.at(
            rank, labels[:, wanted], np.broadcast_to(range(len(wanted)), (len(labels), len(wanted)))
        )
        touched, whole = rank[labels].min(axis=0), rank[labels].max(axis=0)
        least, most = np.quantile(touched, _TOUCHED, method="lower")
        cut = np.clip(np.sort(whole[firsts])[: 2 * _LEAST_APART][-1] + 1, least, max(most, 1))
        held = np.sort(firsts[whole[firsts] < cut])
        held = held[np.linspace(0, len(held) - 1, min(len(held), len(wanted))).astype(int)]
        if len(held) >= min(_LEAST_APART, len(wanted)):
            break
    return held, np.setdiff1d(np.flatnonzero(touched < cut), held)
