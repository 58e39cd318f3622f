"""Whether a kernel is being written for a CPU or for an accelerator, and what follows from that.

An accelerator goes back to the host for each test of a condition. That takes as long as a
great deal of arithmetic, so there kernels do spare work in order to test less often.
"""

import contextlib
from collections.abc import Callable

import jax
from jax import Array, lax

FULL = 2**15  # items that an accelerator works through in about the time of one such test

_accelerated = jax.make_user_context(default_value=None)


def written_for(*, accelerator: bool) -> contextlib.AbstractContextManager:
    """Trace kernels for this kind of platform, unless a test has forced the choice already."""
    return _accelerated(accelerator if _accelerated.value is None else _accelerated.value)


def accelerated() -> bool:
    return bool(_accelerated.value)


def by_platform[Tree](*, cpu: Tree, accelerator: Tree) -> Tree:
    return accelerator if accelerated() else cpu


def repeat[Tree](
    going: Callable[[Tree], Array], step: Callable[[Tree], Tree], state: Tree, *, stride: int
) -> Tree:
    """A while loop whose spare steps do no harm. An accelerator takes `stride` to each test."""

    def steps(state: Tree) -> Tree:
        for _ in range(by_platform(cpu=1, accelerator=stride)):
            state = step(state)
        return state

    return lax.while_loop(going, steps, state)


def anywhere(mask: Array) -> Array:
    """`mask.any()`, also across `vmap`, under which `cond` would otherwise run both branches."""
    return _across_batches(mask.any())


@jax.custom_batching.custom_vmap
def _across_batches(flag: Array) -> Array:
    return flag


_across_batches.def_vmap(lambda _, __, flags: (anywhere(flags), False))


def skippable[Tree](needed: Array, work: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`work(state)`, which changes nothing unless it is `needed`. Only a CPU gains by asking."""
    return work(state) if accelerated() else lax.cond(needed, work, lambda same: same, state)
