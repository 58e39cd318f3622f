"""One process of a shared fit: RANK PROCESSES DEVICES PORT FOLDER."""

import functools
import pathlib
import re
import sys

import jax
import numpy as np
import optax

import tsa_jax as tsa
from tsa_jax.training import loop


def fits(x, y, **options):
    key = jax.random.key(0)
    options |= {"planes": 3, "progress": False}
    return {
        "uncoupled": tsa.fit_uncoupled(key, x, y, steps=40, batch_size=101, **options),
        "coupled": tsa.fit_coupled(key, x, y, **options),
    }


def check_sharded_train_step(params, x, y, mesh):
    optimizer = optax.sgd(1e-3)
    step = functools.partial(tsa.training.train_step, optimizer=optimizer)
    state = jax.device_get(tsa.training.init_state(params, optimizer))
    expected = step(state, x, y)
    with jax.set_mesh(mesh):
        arguments = state, *jax.device_put((x, y), jax.P("devices"))
        compiled = jax.jit(step).lower(*arguments).compile()
        assert "all-gather" not in compiled.as_text()
        result = compiled(*arguments)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), result, expected)


def main(rank, processes, devices, port, folder):
    jax.config.update("jax_num_cpu_devices", devices)
    if processes > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            processes,
            rank,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    mesh = jax.make_mesh((processes, devices), ("hosts", "devices"))
    with np.load(folder / f"part_{rank}.npz") as part:
        x, y = part["x"], part["y"]
    run_chunk, collectives = loop.run_training_chunk, {}

    def record_collectives(step_fn, state, batches, count):
        if step_fn.func not in collectives:
            text = run_chunk.lower(step_fn, state, batches, count).compile().as_text()
            collectives[step_fn.func] = re.findall(r" (all-\w+|collective-\w+)[-\w]*\(", text)
            assert batches[0].addressable_shards[0].data.size < batches[0].size
        return run_chunk(step_fn, state, batches, count)

    loop.run_training_chunk = record_collectives
    with jax.set_mesh(mesh):
        results = fits(x, y, mesh=mesh)
    for name, (params, report) in results.items():
        notes = {"likelihood": report.log_likelihood, "explained": report.explained_variance}
        tsa.save(folder / f"{name}_{rank}.npz", params, notes=notes)
    assert [set(found) for found in collectives.values()] == [{"all-reduce"}], collectives

    if processes == 1:
        rows = jax.device_put(y[:64], jax.NamedSharding(mesh, jax.P("devices")))
        compiled = tsa.coupled.log_marginal.lower(params, rows, rows).compile()
        assert "all-gather" not in compiled.as_text()
        expected = tsa.coupled.log_marginal(params, y[:64], y[:64])
        bound = 256 * 3 * np.finfo(np.float32).eps  # as documented, for three planes
        np.testing.assert_allclose(compiled(params, rows, rows), expected, rtol=1e-5, atol=bound)
        check_sharded_train_step(params, x[:64], y[:64], mesh)

    x[0, 0] = np.nan if rank == processes - 1 else x[0, 0]
    try:
        fits(x, y, mesh=mesh)
    except ValueError as error:
        print(error)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:5]), pathlib.Path(sys.argv[5]))
