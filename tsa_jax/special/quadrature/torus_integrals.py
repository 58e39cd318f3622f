"""The integral, the maximum and random draws of exp f on a 2- or 3-torus.

Here f(s) = sum_m eta[m, 0] cos(k_m . s) + eta[m, 1] sin(k_m . s), for static harmonics k, (M, R),
of rank R. As on the circle, f is measured from s = 0, and moments are those of exp(ik . s) - 1.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import Arrays, einsum, matmul, to_complex, to_pairs
from tsa_jax.core.integers import Vectors, as_vectors, distinct_directions
from tsa_jax.core.linear import damped_solve
from tsa_jax.core.platforms import repeat
from tsa_jax.core.row_kernels import Kernel
from tsa_jax.core.tiling import map_tiles
from tsa_jax.core.trigonometry import chord_of_turns

from . import torus_pruning as pruning
from .circle_integrals import Integrals
from .resolution import MAX_CONCENTRATION, depth, is_computable, node_count
from .sums import RunningSums
from .terms import phases, turn_chord_sums
from .torus_pruning import Boxes, BoxTree, Plan

_MOST_STEPS = 40


def integrate(eta: Array, harmonics: Vectors, moments: Vectors = ()) -> Integrals:
    """The log of the mean of exp(f - f(0)), and the mean chords of the harmonics `moments`."""
    return Integrals(
        *_integrate(eta, batch_ndim=eta.ndim - 2, harmonics=harmonics, moments=moments)
    )


def argmax(eta: Array, harmonics: Vectors) -> Array:
    """The point, (..., R), at which f is highest; 0 where f is constant. It is not wrapped."""
    return _argmax(eta, batch_ndim=eta.ndim - 2, harmonics=harmonics)[0]


def draw_node(seeds: Array, eta: Array, harmonics: Vectors) -> Array:
    """A node of the grid on which `integrate` sums, drawn in proportion to exp f.

    `seeds`, (..., 2), are random words. The sum is the same however the grid is shifted, so a
    caller who shifts f uniformly first gets an exact draw from the density.
    """
    return _draw_node(eta, seeds, batch_ndim=eta.ndim - 2, harmonics=harmonics)[0]


def _over_tiles[Tree](function: Callable[..., Tree], harmonics: np.ndarray, *arrays: Array) -> Tree:
    def with_parts_first(eta: Array, *others: Array) -> Tree:
        return function(jnp.moveaxis(eta, -1, 0), *others, harmonics=harmonics)

    # The root boxes of a whole tile are numbered in 32 bits.
    most_rows = (2**31 - 1) // BoxTree(harmonics, 0).most_roots
    row_size = max(1024, 8 * len(harmonics))
    return map_tiles(with_parts_first, *arrays, row_size=row_size, most_rows=most_rows)


@Kernel
def _integrate(eta: Array, *, harmonics: Vectors, moments: Vectors) -> Integrals:
    table = np.array(harmonics)
    wanted = np.array(moments, int).reshape(-1, table.shape[1])
    return _over_tiles(functools.partial(_integrate_rows, moments=wanted), table, eta)


@_integrate.defjvp
def _integrate_jvp(
    primals: Arrays, tangents: Arrays, *, harmonics: Vectors, moments: Vectors
) -> tuple[Integrals, Integrals]:
    (eta,), (change,) = primals, tangents
    if not moments:
        log_mean, chords = integrate(eta, harmonics, harmonics)
        none = chords[:, :0]
        return Integrals(log_mean, none), Integrals(jnp.sum(chords * change, axis=(1, 2)), none * 0)
    kept, signed = np.array(moments), np.concatenate([harmonics, np.negative(harmonics)])
    tables = kept, signed, (kept[:, None] + signed).reshape(-1, kept.shape[1])
    further = distinct_directions(np.concatenate(tables))
    log_mean, chords = integrate(eta, harmonics, as_vectors(further))
    values = to_complex(chords)
    values = jnp.concatenate([values, values.conj(), jnp.zeros_like(values[:, :1])], axis=1)
    place = {k: n for n, k in enumerate(as_vectors(np.concatenate([further, -further])))}
    own, terms, sums = (
        values[:, np.array([place.get(k, len(place)) for k in as_vectors(vectors)], np.int32)]
        for vectors in tables
    )
    weights = jnp.concatenate([to_complex(change).conj(), to_complex(change)], axis=1) / 2
    mean_change = jnp.sum(terms * weights, axis=1, keepdims=True).real
    # (e_j - 1)(e_k - 1) = (e_(j+k) - 1) - (e_j - 1) - (e_k - 1), with e_k = exp(ik . s).
    products = einsum("njk,nk->nj", sums.reshape(*own.shape, terms.shape[1]), weights)
    products -= own * weights.sum(axis=1, keepdims=True) + mean_change
    covariance = to_pairs(products - own * mean_change)
    return Integrals(log_mean, to_pairs(own)), Integrals(mean_change[:, 0], covariance)


def _resolve(eta: Array, harmonics: np.ndarray, moments: np.ndarray) -> tuple[Plan, Array]:
    """Plans under which the trapezoid rule is right, and their costs, as (head starts, rows)."""
    tree = BoxTree(harmonics, 0)
    total, bend = pruning.curvature(eta, harmonics)
    orders = np.abs(moments).max(axis=0, initial=0)
    axes = enumerate(np.c_[tree.reach, orders, tree.first_nodes].tolist())
    shortfall = [node_count(k, order, bend[:, r, r] / k**2) / n for r, (k, order, n) in axes]
    most = math.sqrt(2 * depth(eta.dtype) * MAX_CONCENTRATION) / 2 + orders.max()
    tree = tree._replace(levels=math.ceil(math.log(most, tree.split)) + 1)
    gains = (2.0 ** np.arange((tree.levels - 1) * tree.halvings)).astype(eta.dtype)
    needed = (functools.reduce(jnp.maximum, shortfall)[:, None] > gains).sum(1, dtype=jnp.int32)
    # The cut is deeper than on the circle, as more volume lies at each depth.
    cut = depth(eta.dtype) + 2 * (size := harmonics.shape[1])
    # A level is several halvings. A finer start costs more roots, but can save overshooting.
    starts = np.arange(tree.halvings, dtype=np.int32)[:, None]
    levels = -(jnp.minimum(starts - needed, 0) // tree.halvings)
    roots, leaves = tree.first_nodes.prod().item(), 6 * (0.45 * cut) ** size
    excess = (levels * tree.halvings + starts - needed).astype(eta.dtype)
    nodes = jnp.minimum(roots * 2.0 ** (size * needed.astype(eta.dtype)), leaves)
    nodes *= 2 ** (size * excess)
    costs = nodes + (levels > 0) * (roots * 2 ** (size * starts)).astype(eta.dtype)
    return Plan(tree, levels, is_computable(total), cut), costs


def _starting_at(plans: Plan, head_start: Array) -> Plan:
    return plans._replace(last_level=plans.last_level[head_start], head_start=head_start)


def _integrate_rows(eta: Array, harmonics: np.ndarray, moments: np.ndarray) -> Integrals:
    plans, costs = _resolve(eta, harmonics, moments)
    plan = _starting_at(plans, costs.sum(axis=1).argmin().astype(jnp.int32))
    tables = plan.tree.chord_tables(moments, eta.dtype)

    def add_boxes(sums: RunningSums, live: Boxes) -> RunningSums:
        sums = sums.raised_to(sums.top.at[live.row].max(live.values.max(axis=1)))
        weights = jnp.exp(live.values - sums.top.at[live.row].get(mode="clip")[:, None])
        mass = weights.sum(axis=1)
        a, b = jnp.split(matmul(weights, tables[live.halved]), 2, axis=1)
        centre = chord_of_turns(phases(live.centre, moments))
        chords = jnp.concatenate(turn_chord_sums(mass, a, b, *centre), axis=1)
        return sums.added(live.row, mass, chords)

    empty = RunningSums.empty(eta[0, :, 0], len(moments))
    sums, known = pruning.fold_live_boxes(add_boxes, empty, eta, plan, plan.computable)
    top, mass, chords = sums.finished()
    mass = jnp.where(known, mass, jnp.nan)
    halved = plan.last_level * plan.tree.halvings + plan.head_start
    nodes = jnp.ldexp(eta.dtype.type(plan.tree.first_nodes.prod()), harmonics.shape[1] * halved)
    chords = jnp.stack(jnp.split(chords / mass[:, None], 2, axis=1), axis=-1)
    return Integrals(top + jnp.log(mass / nodes), chords)


@Kernel
def _draw_node(eta: Array, seeds: Array, *, harmonics: Vectors) -> tuple[Array]:
    return (_over_tiles(_draw_rows, np.array(harmonics), eta, seeds),)


@_draw_node.defjvp
def _draw_node_jvp(primals: Arrays, tangents: Arrays, **static: object) -> tuple[Arrays, Arrays]:
    raise ValueError(
        "draws of two or three angles have no gradient in eta or in a model's prior: "
        "hold that fixed with jax.lax.stop_gradient, or use the score function of torus.log_prob"
    )


def _draw_rows(eta: Array, seeds: Array, harmonics: np.ndarray) -> Array:
    plans, costs = _resolve(eta, harmonics, harmonics[:0])

    def uniforms(seed: Array, centre: Array) -> Array:
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        key = functools.reduce(jax.random.fold_in, (centre * 2**30).astype(jnp.int32), key)
        return jax.random.uniform(key, (2,), eta.dtype, jnp.finfo(eta.dtype).tiny)

    def perturbed(live: Boxes) -> tuple[Array, Array]:
        """A node drawn from each box, and the log of the box's mass with Gumbel noise."""
        share, noise = jax.vmap(uniforms)(seeds.at[live.row].get(mode="clip"), live.centre).T
        top = live.values.max(axis=1)
        weights = jnp.exp(live.values - top[:, None])
        running = matmul(weights, np.tri(pruning.NODES, dtype=top.dtype).T)
        node = (running[:, :-1] < (share * running[:, -1])[:, None]).sum(axis=1)
        return _position(plans.tree, live, node), top + jnp.log(running[:, -1] / -jnp.log(noise))

    def draw_some(head_start: Array, draws: Array) -> Array:
        # A draw depends on its grid, so each row takes its own best start, whatever others do.
        own = costs.argmin(axis=0) == head_start
        plan = _starting_at(plans, head_start)._replace(computable=plans.computable & own)
        return jnp.where(own[:, None], _highest(perturbed, eta, plan), draws)

    none = jnp.zeros_like(eta, shape=(eta.shape[1], harmonics.shape[1]))
    return lax.fori_loop(jnp.int32(0), jnp.int32(len(costs)), draw_some, none)


@Kernel
def _argmax(eta: Array, *, harmonics: Vectors) -> tuple[Array]:
    return (_over_tiles(_argmax_rows, np.array(harmonics), eta),)


@_argmax.defjvp
def _argmax_jvp(
    primals: Arrays, tangents: Arrays, *, harmonics: Vectors
) -> tuple[tuple[Array], tuple[Array]]:
    (eta,), (change,) = primals, tangents
    point, k = argmax(eta, harmonics), np.array(harmonics, eta.dtype)
    cos, sin = (part(phases(point, k)) for part in (jnp.cos, jnp.sin))
    bend = einsum("nm,mr,ms->nrs", eta[..., 0] * cos + eta[..., 1] * sin, k, k)
    slope_change = matmul(change[..., 1] * cos - change[..., 0] * sin, k)
    # Along a ridge the maximum has no derivative, and gets 0.
    inverse = jnp.linalg.pinv(bend, rtol=32 * jnp.finfo(eta.dtype).eps, hermitian=True)
    return (point,), (einsum("nrs,ns->nr", inverse, slope_change),)


def _argmax_rows(eta: Array, harmonics: np.ndarray) -> Array:
    # The maximum does not depend on scale, so there is no limit on concentration here.
    scale = jnp.abs(eta).max(axis=(0, 2))
    eta = eta / jnp.where(scale > 0, scale, 1)[:, None]
    # Each climb starts in a box no wider than 1/24 of the shortest period.
    tree = BoxTree(harmonics, harmonics.shape[1] + 1)
    level = jnp.full_like(scale, tree.levels - 1, jnp.int32)

    def climbed(live: Boxes) -> tuple[Array, Array]:
        return _climb(eta, harmonics, live.row, _position(tree, live, live.values.argmax(axis=1)))

    return _highest(climbed, eta, Plan(tree, level, jnp.isfinite(eta).all(axis=(0, 2)), 0))


def _position(tree: BoxTree, live: Boxes, node: Array) -> Array:
    return live.centre + jnp.asarray(tree.offsets, live.centre.dtype)[live.halved, node]


def _highest(offer: Callable[[Boxes], tuple[Array, Array]], eta: Array, plan: Plan) -> Array:
    """In radians, the best of the (position, value) that live boxes offer; 0 where f is flat."""

    def keep_best(best: tuple[Array, Array], live: Boxes) -> tuple[Array, Array]:
        position, value = offer(live)
        top = best[0].at[live.row].max(value)
        items = jnp.where(value == top[live.row], jnp.arange(len(value), dtype=jnp.int32), -1)
        winner = jnp.full_like(plan.last_level, -1).at[live.row].max(items)
        return top, jnp.where(winner[:, None] < 0, best[1], position[winner])

    zeros = jnp.zeros_like(eta[0, :, 0])
    start = zeros - np.inf, zeros[:, None].repeat(len(plan.tree.reach), axis=1)
    wanted = plan.computable & eta.any(axis=(0, 2))
    (_, position), known = pruning.fold_live_boxes(keep_best, start, eta, plan, wanted)
    return jnp.where(known[:, None], 2 * math.pi * position, jnp.nan)


def _climb(eta: Array, harmonics: np.ndarray, row: Array, start: Array) -> tuple[Array, Array]:
    """The nearest peak and its height, by Newton's method, damped to be safe on ridges."""
    size, eps = harmonics.shape[1], float(jnp.finfo(eta.dtype).eps)
    reach = np.abs(harmonics).max(axis=0)
    k = (harmonics / reach).astype(eta.dtype)  # in these units every axis turns at rate 1 at most
    outer = (k[:, :, None] * k[:, None, :]).reshape(len(k), -1)
    rounding = eps * jnp.abs(eta).sum(axis=(0, 2)).at[row].get(mode="clip")

    def newton(state: tuple[Array, ...]) -> tuple[Array, ...]:
        position, height, moving, steps = state
        turned = pruning.turned(eta, harmonics, row, position)
        change, a, b = jax.lax.optimization_barrier(turned)
        slope, bend = matmul(k.T, b.T), matmul(outer.T, a.T).reshape(size, size, -1)
        step = damped_solve(bend, slope, 4 * jnp.abs(slope).max(axis=0) + 4 * rounding)
        step /= jnp.maximum(4 * jnp.abs(step).max(axis=0), 1)
        gain = (slope * step).sum(axis=0)
        moved = position + step.T / (2 * math.pi * reach).astype(eta.dtype)
        position = jnp.where(moving[:, None], moved, position)
        height = jnp.where(moving, change.sum(axis=1), height)
        return position, height, moving & (gain > rounding / 16), steps + 1

    state: tuple[Array, ...] = start, jnp.zeros_like(rounding), row < eta.shape[1], jnp.int32(0)
    state = repeat(lambda s: s[2].any() & (s[3] < _MOST_STEPS), newton, state, stride=3)
    return state[0], state[1]
