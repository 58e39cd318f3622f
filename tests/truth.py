"""Independent answers, by brute force in NumPy, and the inputs that go with them."""

import contextlib
import itertools
import json
import pathlib

import jax
import numpy as np
from scipy.special import logsumexp

import tsa_jax as tsa

ROOT = pathlib.Path(__file__).parent.parent


@contextlib.contextmanager
def strict():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_key_reuse(True),
    ):
        yield


def references(name):
    return json.loads((ROOT / "tests" / "references" / f"{name}.json").read_text())


def grid(nodes):
    return np.arange(nodes) * 2 * np.pi / nodes - np.pi


def f(eta, s):
    """The exponent of rows (..., K, 2) at angles (S,), as (..., S)."""
    eta = np.asarray(eta, float)
    angles = np.outer(np.arange(1, eta.shape[-2] + 1), s)
    return eta[..., 0] @ np.cos(angles) + eta[..., 1] @ np.sin(angles)


def f_by_row(eta, s):
    angles = np.asarray(s, float)[..., None] * np.arange(1, eta.shape[-2] + 1)
    return (eta[..., 0] * np.cos(angles) + eta[..., 1] * np.sin(angles)).sum(-1)


def torus_f(eta, harmonics, nodes):
    """The exponent of one row (M, 2), on a grid that runs from 0 to 2 pi along each axis."""
    terms = np.zeros((nodes,) * len(harmonics[0]), complex)
    np.add.at(terms, tuple(np.transpose(harmonics)), np.asarray(eta, float) @ [1, -1j])
    return np.fft.ifftn(terms, norm="forward").real


def log_normalizer(eta, nodes=2**14):
    return logsumexp(f(eta, grid(nodes)), axis=-1) + np.log(2 * np.pi / nodes)


def expectation(eta, values):
    """The mean of values, (nodes, ...), given on `grid`."""
    exponent = f(eta, grid(len(values)))
    return np.tensordot(np.exp(exponent - logsumexp(exponent, -1, keepdims=True)), values, 1)


def statistics(harmonics, nodes=2**14):
    angles = np.outer(grid(nodes), np.arange(1, harmonics + 1))
    return np.stack([np.cos(angles), np.sin(angles)], axis=-1)


def cdf(eta, s, nodes=2**20):
    edges = np.linspace(-np.pi, np.pi, nodes + 1)
    exponent = f(eta, (edges[1:] + edges[:-1]) / 2)
    total = np.cumsum(np.exp(exponent - exponent.max()))
    return np.interp(s, edges, np.r_[0, total / total[-1]])


def bound(eta, dtype):
    """The documented accuracy: 16 eps (4 + total concentration)."""
    return 16 * np.finfo(dtype).eps * (4 + np.linalg.norm(np.asarray(eta, float), axis=-1).sum(-1))


def apart(first, second):
    return np.abs(np.angle(np.exp(1j * (np.asarray(first, float) - second))))


def orthonormal(rng, dimension, planes):
    return np.linalg.qr(rng.normal(size=(dimension, 2 * planes)))[0]


def turn(basis, phi, x):
    """W R(phi) W^T x, with R built from 2 by 2 blocks."""
    u = x @ basis
    a, b, cos, sin = u[..., 0::2], u[..., 1::2], np.cos(phi), np.sin(phi)
    return (cos * a - sin * b) @ basis[:, 0::2].T + (sin * a + cos * b) @ basis[:, 1::2].T


def log_gaussian(params, phi, x, y):
    """log N(y; W R(phi) W^T x, covariance), with the covariance written out."""
    basis = np.asarray(params.basis, float)
    outside = params.sigma if params.sigma_outside is None else params.sigma_outside
    inside = basis @ basis.T
    covariance = params.sigma**2 * inside + outside**2 * (np.eye(len(basis)) - inside)
    miss = y - turn(basis, phi, x)
    squares = ((miss @ np.linalg.inv(covariance)) * miss).sum(-1)
    return -(squares + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2


def planted(rng, frequencies, *, dimension, count, sigma=0.2, angles=None, outside=None):
    """(params, x, y, angle) drawn from a coupled or multiparameter model with a random basis."""
    basis = orthonormal(rng, dimension, len(frequencies))
    x, noise = rng.normal(size=(2, count, dimension))
    if angles is None:
        angles = rng.uniform(-np.pi, np.pi, (count, *np.shape(frequencies)[1:]))
    inside = noise @ basis @ basis.T
    y = turn(
        basis, angles.reshape(count, -1) @ np.reshape(frequencies, (len(frequencies), -1)).T, x
    )
    y += sigma * inside + (outside or sigma) * (noise - inside)
    if np.ndim(frequencies) == 2:
        prior = np.zeros((len(tsa.multiparameter.harmonics_of(frequencies)), 2))
        return tsa.multiparameter.Params(basis, sigma, prior, frequencies, outside), x, y, angles
    prior = np.zeros((max(1, *np.abs(frequencies)), 2))
    return tsa.coupled.Params(basis, sigma, prior, frequencies, outside), x, y, angles


MODEL_KINDS = {
    "coupled": (tsa.coupled, np.array([[1], [-3]]), [(1, -3)], 3),
    "multiparameter": (tsa.multiparameter, np.array([[1, 0], [1, 2]]), [((1, 0), (1, 2))], 2),
    "uncoupled": (tsa.uncoupled, np.eye(2), [], 2),
}


def build_full_model(rng, kind="coupled"):
    """Two planes and a line in seven dimensions, with every optional parameter."""
    module, _, frequencies, terms = MODEL_KINDS[kind]
    columns = orthonormal(rng, 7, 3)
    return module.Params(
        columns[:, :4],
        0.5,
        np.zeros((terms, 2)),
        *frequencies,
        1.3,
        centre=rng.normal(size=7),
        metric=np.eye(7) + 0.2 * rng.normal(size=(7, 7)),
        lines=columns[:, 4:5],
        gains=np.array([0.9, 0.6, 0.8]),
        levels=np.array([1.0, 1.5, 0.7]),
        unrelated=0.2,
        unrelated_moments=np.stack([rng.normal(size=5), rng.uniform(1, 2, 5)]),
    )


def cast(tree, dtype):
    return jax.tree.map(lambda leaf: np.asarray(leaf, dtype), tree)


def assert_derivative(function, point, rng, *, step=1e-6, tolerance=1e-6, reverse=True):
    """Forward and reverse mode both match a central difference along a random direction.

    Reverse mode transposes the same rules, and over a gradient it is very slow to compile.
    """
    point = cast(point, float)
    direction = jax.tree.map(lambda leaf: np.asarray(rng.normal(size=leaf.shape)), point)
    # One compiled program gives the values and the slope.
    (ahead, _), (behind, _), (_, slope) = (
        jax.jvp(function, (cast(moved, float),), (direction,))
        for h in (step, -step, 0)
        for moved in [jax.tree.map(lambda p, d, h=h: p + h * d, point, direction)]
    )
    difference = (np.asarray(ahead) - np.asarray(behind)) / (2 * step)
    limit = tolerance * (1 + np.abs(difference).max())
    np.testing.assert_allclose(slope, difference, atol=limit)
    if not reverse:
        return
    weights = rng.normal(size=difference.shape)
    gradient = jax.grad(lambda point: (function(point) * weights).sum())(point)
    along = sum(map(np.vdot, jax.tree.leaves(gradient), jax.tree.leaves(direction)))
    np.testing.assert_allclose(along, (difference * weights).sum(), atol=limit * weights.size**0.5)


def waves(*reach):
    """The Fourier lattice that reaches this far on each axis."""
    return tsa.multiparameter.harmonics_of(
        list(itertools.product(*(range(-n, n + 1) for n in reach)))
    )
