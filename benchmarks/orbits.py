"""Exact orbit search against rotating each query 96 times and taking one matrix product.

Set MNIST to a folder of its IDX files; otherwise they are downloaded.
"""

import os

import harness
import jax
import jax.numpy as jnp
import numpy as np

import tsa_jax as tsa

ROTATIONS = 96


@jax.jit
def by_rotating(params: tsa.coupled.Params, queries: jax.Array, database: jax.Array) -> jax.Array:
    """The approximate search, with its product taken in the planes' coordinates."""
    angles = jnp.arange(ROTATIONS) * (2 * np.pi / ROTATIONS)
    stored = jnp.matmul(database, params.basis, precision="highest")

    def one(query: jax.Array) -> jax.Array:
        turned = jnp.matmul(
            tsa.coupled.transform(params, angles, query), params.basis, precision="highest"
        )
        overlap = jnp.matmul(turned, stored.T, precision="highest").max(axis=0)
        return jnp.argmin((stored**2).sum(axis=1) - 2 * overlap)

    return jax.lax.map(one, queries, batch_size=4)


def digits(folder: str, split: str, seed: int) -> np.ndarray:
    rotated = tsa.datasets.rotated_pairs(
        jax.random.key(seed), tsa.datasets.read_mnist(folder, split=split)[0]
    ).y
    return tsa.datasets.resize(rotated, size=16).reshape(len(rotated), -1)


def search(report: harness.Report, quick: bool) -> None:
    folder = os.environ.get("MNIST") or str(tsa.datasets.fetch_mnist())
    database, queries = (
        digits(folder, "train", 0),
        digits(folder, "test", 1)[: 20 if quick else None],
    )
    x, y, _ = tsa.datasets.rotated_noise(jax.random.key(2), count=100_000)
    params, _ = tsa.fit_coupled(jax.random.key(3), x, y, planes=50, progress=False)
    few = queries[:200]  # the rival's cost per query does not depend on how many there are
    rival = harness.measure_jax(by_rotating, params, few, database)
    exhaustive = np.array(
        [np.sort(tsa.orbits.distance(params, query, database)) for query in few[:100]]
    )
    for k in 1, 10:
        _, first_seconds, megabytes = harness.timed(
            lambda k=k: tsa.orbits.nearest(params, queries, database, k=k)
        )
        (distances, indices), seconds, _ = harness.timed(
            lambda k=k: tsa.orbits.nearest(params, queries, database, k=k)
        )
        report.add(
            "nearest on rotated MNIST",
            k=k,
            queries=len(queries),
            seconds=seconds,
            first_call_s=first_seconds,
            MB=megabytes,
            vs_rotating=rival.seconds / len(few) / (seconds / len(queries)),
            error=harness.worst_error(distances[:100], exhaustive[:, :k]),
            rival_misses=float(np.mean(rival.result != indices[: len(few), 0])),
        )


if __name__ == "__main__":
    harness.run("orbits", __doc__, {"search": search})
