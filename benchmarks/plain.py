"""The library's functions as a skilled user would write them in JAX. None uses tsa_jax.

Those that integrate take `table`, (2K, nodes), a grid that an oracle has sized for the batch.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from baselines import harmonic_table, on_grid
from jax import Array
from jax.scipy.special import i0e, i1e

LOG_TURN = math.log(2 * math.pi)
matmul = functools.partial(jnp.matmul, precision="highest")


def log_i0(x: Array) -> Array:
    return jnp.log(i0e(x)) + jnp.abs(x)


def length(eta: Array) -> Array:
    return jnp.sqrt(eta[..., 0] ** 2 + eta[..., 1] ** 2)


def direction(eta: Array) -> Array:
    return jnp.arctan2(eta[..., 1], eta[..., 0])


def polar(kappa: Array, mu: Array) -> Array:
    return jnp.stack([kappa * jnp.cos(mu), kappa * jnp.sin(mu)], axis=-1)


def vm_log_normalizer(eta: Array) -> Array:
    return log_i0(length(eta)) + LOG_TURN


def vm_moments(eta: Array) -> Array:
    kappa = length(eta)
    return eta * (i1e(kappa) / (i0e(kappa) * kappa))[..., None]


def vm_log_prob(eta: Array, s: Array) -> Array:
    return eta[..., 0] * jnp.cos(s) + eta[..., 1] * jnp.sin(s) - vm_log_normalizer(eta)


def vm_entropy(eta: Array) -> Array:
    kappa = length(eta)
    return LOG_TURN + jnp.log(i0e(kappa)) + kappa * (1 - i1e(kappa) / i0e(kappa))


def vm_kl_divergence(eta: Array, other: Array) -> Array:
    mean = vm_moments(eta)
    cross = mean[..., 0] * other[..., 0] + mean[..., 1] * other[..., 1]
    return vm_log_normalizer(other) - cross - vm_entropy(eta)


def vm_fit(angles: Array) -> Array:
    mean = jnp.stack([jnp.cos(angles).mean(-1), jnp.sin(angles).mean(-1)], axis=-1)
    r = length(mean)
    kappa = r * (2 - r**2) / (1 - r**2)
    for _ in range(4):
        ratio = i1e(kappa) / i0e(kappa)
        kappa -= (ratio - r) / (1 - ratio**2 - ratio / kappa)
    return mean * (kappa / r)[..., None]


def log_normalizer(eta: Array, table: Array, parameters: int = 1) -> Array:
    volume = parameters * LOG_TURN - math.log(table.shape[1])
    return jax.nn.logsumexp(on_grid(eta, table), axis=-1) + volume


def moments(eta: Array, table: Array) -> Array:
    return matmul(jax.nn.softmax(on_grid(eta, table)), table.T).reshape(eta.shape)


def first_moment(eta: Array, table: Array) -> Array:
    return matmul(jax.nn.softmax(on_grid(eta, table)), table[:2].T)


def exponent(eta: Array, s: Array, harmonics: Any = None) -> Array:
    if harmonics is None:
        phases = s[..., None] * jnp.arange(1, eta.shape[-2] + 1, dtype=s.dtype)
    else:
        phases = matmul(s, np.array(harmonics, s.dtype).T)
    return (eta[..., 0] * jnp.cos(phases) + eta[..., 1] * jnp.sin(phases)).sum(axis=-1)


def entropy(eta: Array, table: Array) -> Array:
    log_weights = jax.nn.log_softmax(on_grid(eta, table))
    return LOG_TURN - math.log(table.shape[1]) - (jnp.exp(log_weights) * log_weights).sum(axis=-1)


def kl_divergence(eta: Array, other: Array, table: Array) -> Array:
    p, q = (jax.nn.log_softmax(on_grid(e, table)) for e in (eta, other))
    return (jnp.exp(p) * (p - q)).sum(axis=-1)


def mode(eta: Array, table: Array, harmonics: Any = None) -> Array:
    """The best node, then Newton's method. Unlike the library, it can pick the wrong near tie."""
    k = np.arange(1, eta.shape[-2] + 1)[:, None] if harmonics is None else np.array(harmonics)
    k, nodes = k.astype(eta.dtype), round(table.shape[1] ** (1 / k.shape[1]))
    best = jnp.unravel_index(on_grid(eta, table).argmax(axis=-1), (nodes,) * k.shape[1])
    s = jnp.stack(best, axis=-1).astype(eta.dtype) * (2 * math.pi / nodes)
    for _ in range(2 if eta.dtype == np.float32 else 3):
        cos, sin = jnp.cos(matmul(s, k.T)), jnp.sin(matmul(s, k.T))
        slope = matmul(eta[..., 1] * cos - eta[..., 0] * sin, k)
        bend = jnp.einsum("...m,mr,ms->...rs", eta[..., 0] * cos + eta[..., 1] * sin, k, k)
        s += (
            slope / bend[..., 0]
            if k.shape[1] == 1
            else jnp.linalg.solve(bend, slope[..., None])[..., 0]
        )
    s = _wrapped(s)
    return s[..., 0] if harmonics is None else s


def _series(eta: Array, table: Array) -> Array:
    """The Fourier coefficients of the CDF's periodic part. They need a table twice as fine."""
    spectrum = jnp.fft.rfft(jax.nn.softmax(on_grid(eta, table)))[..., 1:-1]
    return spectrum / (1j * math.pi * jnp.arange(1, spectrum.shape[-1] + 1, dtype=eta.dtype))


def _cdf(series: Array, s: Array) -> Array:
    k = jnp.arange(1, series.shape[-1] + 1, dtype=s.dtype)
    waves = series.real * (jnp.cos(k * s[..., None]) - (-1) ** k) - series.imag * jnp.sin(
        k * s[..., None]
    )
    return (s + math.pi) / (2 * math.pi) + waves.sum(axis=-1)


def cdf(eta: Array, s: Array, table: Array) -> Array:
    return _cdf(_series(eta, table), s)


def quantile(eta: Array, q: Array, table: Array) -> Array:
    """The cell from a running sum, then Newton's method on the series."""
    series, nodes = _series(eta, table), table.shape[1]
    weights = jnp.fft.fftshift(jax.nn.softmax(on_grid(eta, table)), axes=-1)
    cell = (jnp.cumsum(weights, axis=-1) - weights[..., :1] / 2 < q[..., None]).sum(axis=-1)
    s, log_z = (2 * cell / nodes - 1).astype(q.dtype) * math.pi, log_normalizer(eta, table)
    for _ in range(4 if eta.dtype == np.float32 else 5):
        step = (_cdf(series, s) - q) * jnp.exp(log_z - exponent(eta, s))
        s -= jnp.clip(step, -math.pi / nodes, math.pi / nodes)
    return s


def vm_arc(eta: Array, table: Array) -> tuple[Array, Array]:
    centred = jnp.stack([length(eta), 0 * eta[..., 0]], axis=-1)[..., None, :]
    reach = quantile(centred, jnp.full(eta.shape[:-1], 0.95, eta.dtype), table)
    return _wrapped(direction(eta) - reach), _wrapped(direction(eta) + reach)


def arc(eta: Array, table: Array) -> tuple[Array, Array]:
    """The 90% arc from a running sum. Unlike the library's, it starts only at a node."""
    weights, step = jax.nn.softmax(on_grid(eta, table)), 2 * math.pi / table.shape[1]
    below = jnp.cumsum(weights, axis=-1) - weights / 2
    nodes = step * jnp.arange(2 * table.shape[1], dtype=eta.dtype)
    ends = jax.vmap(lambda own: jnp.interp(own + 0.9, jnp.append(own, own + 1), nodes))(below)
    best = (ends - nodes[: table.shape[1]]).argmin(axis=-1)
    return _wrapped(nodes[best]), _wrapped(jnp.take_along_axis(ends, best[:, None], 1)[:, 0])


def _wrapped(s: Array) -> Array:
    return (s + math.pi) % (2 * math.pi) - math.pi


def sample(key: Array, eta: Array, table: Array, harmonics: Any) -> Array:
    """A node of a randomly shifted grid, which is an exact draw."""
    k, (shift_key, node_key) = np.array(harmonics, eta.dtype), jax.random.split(key)
    nodes = round(table.shape[1] ** (1 / k.shape[1]))
    shift = jax.random.uniform(shift_key, (*eta.shape[:-2], k.shape[1]), eta.dtype) * (2 * math.pi)
    cos, sin, a, b = (
        jnp.cos(matmul(shift, k.T)),
        jnp.sin(matmul(shift, k.T)),
        eta[..., 0],
        eta[..., 1],
    )
    f = on_grid(jnp.stack([a * cos + b * sin, b * cos - a * sin], axis=-1), table)
    total = jnp.cumsum(jax.nn.softmax(f), axis=-1)
    node = (total < jax.random.uniform(node_key, (*f.shape[:-1], 1), eta.dtype)).sum(axis=-1)
    return shift + jnp.stack(jnp.unravel_index(node, (nodes,) * k.shape[1]), -1) * (
        2 * math.pi / nodes
    )


def fit(angles: Array, table: Array, harmonics: Any = None) -> Array:
    """Undamped Newton steps on the likelihood, which are enough for broad data."""
    if harmonics is None:
        phases = (
            angles[..., None, :] * np.arange(1, len(table) // 2 + 1, dtype=angles.dtype)[:, None]
        )
    else:
        phases = matmul(np.array(harmonics, angles.dtype), angles.mT)
    target = jnp.stack([jnp.cos(phases).mean(-1), jnp.sin(phases).mean(-1)], axis=-1)
    flat = target.reshape(*target.shape[:-2], -1)

    def step(_: int, eta: Array) -> Array:
        weights = jax.nn.softmax(matmul(eta, table))
        mean = matmul(weights, table.T)
        second = matmul(weights, (table[:, None] * table).reshape(-1, table.shape[1]).T)
        covariance = second.reshape(*mean.shape, -1) - mean[..., None] * mean[..., None, :]
        return eta + jnp.linalg.solve(covariance, (flat - mean)[..., None])[..., 0]

    return jax.lax.fori_loop(0, 8, step, 0 * flat).reshape(target.shape)


def coordinates(params: Any, x: Array) -> Array:
    u = matmul(x, params.basis)
    return jax.lax.complex(u[..., 0::2], u[..., 1::2])


def evidence(params: Any, u: Array, v: Array) -> Array:
    """For each plane of an uncoupled model, or else for each harmonic."""
    c = u.conj() * v / params.sigma**2
    if not hasattr(params, "frequencies"):
        return jnp.stack([c.real, c.imag], axis=-1)
    table = np.reshape(params.frequencies, (c.shape[-1], 1, -1))
    member = (table == np.array(params.harmonics)).all(axis=-1).astype(c.real.dtype)
    return jnp.stack([matmul(c.real, member), matmul(c.imag, member)], axis=-1)


def posterior(params: Any, x: Array, y: Array) -> Array:
    return params.prior + evidence(params, coordinates(params, x), coordinates(params, y))


def log_marginal(params: Any, x: Array, y: Array, log_z: Any) -> Array:
    u = coordinates(params, x)
    squares = (u.real**2 + u.imag**2).sum(axis=-1) + (y * y).sum(axis=-1)
    base = -squares / (2 * params.sigma**2) - y.shape[-1] * (jnp.log(params.sigma) + LOG_TURN / 2)
    return base + log_z(posterior(params, x, y)) - log_z(params.prior)


def transform(params: Any, angle: Array, x: Array) -> Array:
    if hasattr(params, "frequencies"):
        table = np.reshape(params.frequencies, (len(params.frequencies), -1)).astype(x.dtype)
        angle = matmul(angle.reshape(len(x), -1), table.T)
    turned = jax.lax.complex(jnp.cos(angle), jnp.sin(angle)) * coordinates(params, x)
    return matmul(turned.real, params.basis[:, 0::2].T) + matmul(
        turned.imag, params.basis[:, 1::2].T
    )


def add_noise(key: Array, params: Any, angle: Array, x: Array) -> Array:
    return transform(params, angle, x) + params.sigma * jax.random.normal(key, x.shape, x.dtype)


def features(params: Any, x: Array) -> Array:
    """Each frequency's Gram matrix over its norm, for frequencies that all repeat equally often."""
    blocks = coordinates(params, x).reshape(len(x), len(params.prior), -1)
    rows, columns = np.triu_indices(blocks.shape[-1], 1)
    power = blocks.real**2 + blocks.imag**2
    norm = jnp.sqrt(power.sum(axis=-1, keepdims=True))
    cross = math.sqrt(2) * blocks[..., rows] * blocks[..., columns].conj()
    return jnp.concatenate(
        [(p / norm).reshape(len(x), -1) for p in (power, cross.real, cross.imag)], 1
    )


def distance(params: Any, x: Array, y: Array, table: Array) -> Array:
    u, v = coordinates(params, x), coordinates(params, y)
    s = mode(evidence(params, u, v), table)
    return jnp.linalg.norm(
        v - jnp.exp(1j * s[:, None] * np.array(params.frequencies, s.dtype)) * u, axis=-1
    )


def log_kernel(params: Any, x: Array, y: Array, table: Array) -> Array:
    u, v = coordinates(params, x)[:, None], coordinates(params, y)
    squares = (jnp.abs(u) ** 2).sum(axis=-1) + (jnp.abs(v) ** 2).sum(axis=-1)
    return (
        log_normalizer(evidence(params, u, v), table) - LOG_TURN - squares / (2 * params.sigma**2)
    )


def coherence(params: Any, x: Array, y: Array, angle: Array) -> Array:
    u, v = coordinates(params, x), coordinates(params, y)
    waves = jnp.exp(-1j * jnp.arange(-64, 65, dtype=angle.dtype)[:, None] * angle)
    norms = jnp.linalg.norm(u, axis=0) * jnp.linalg.norm(v, axis=0)
    return matmul(waves, u.conj() * v).real.max(axis=0) / norms


def polar_factor(matrix: Array) -> Array:
    left, _, right = jnp.linalg.svd(matrix, full_matrices=False)
    return matmul(left, right)


def on_curve(params: Any, angle: Array) -> Array:
    phases = angle[..., None] * jnp.arange(1, len(params.curve) + 1)
    waves = polar(1.0, phases).reshape(*angle.shape, -1)
    return params.mean + matmul(waves, params.curve.reshape(waves.shape[-1], -1))


def _curve_energy(params: Any) -> tuple[np.ndarray, float]:
    """The coefficients, and the mean, of half the squared length of the curve."""
    order = len(params.curve)
    path = harmonic_table(order, 8 * order).T @ params.curve.reshape(2 * order, -1) / params.noise
    energy = (path**2).sum(axis=1) / 2
    terms = harmonic_table(2 * order, 8 * order) @ energy / (4 * order)
    return terms.reshape(-1, 2).astype(params.curve.dtype), float(energy.mean())


def cycle_posterior(params: Any, y: Array) -> Array:
    flat = params.curve.reshape(-1, y.shape[-1]) / params.noise**2
    linear = matmul(y - params.mean, flat.T).reshape(len(y), -1, 2)
    return jnp.concatenate([linear, 0 * linear], axis=1) - _curve_energy(params)[0]


def cycle_log_marginal(params: Any, y: Array, table: Array) -> Array:
    about_mean = jax.scipy.stats.norm.logpdf(y, params.mean, params.noise).sum(-1)
    log_mean = log_normalizer(cycle_posterior(params, y), table) - LOG_TURN
    return about_mean - _curve_energy(params)[1] + log_mean


def cycle_sample(key: Array, params: Any, shape: tuple[int, ...]) -> tuple[Array, Array]:
    first, second = jax.random.split(key)
    angle = jax.random.uniform(first, shape, params.mean.dtype, -math.pi, math.pi)
    level = on_curve(params, angle)
    return level + params.noise * jax.random.normal(second, level.shape, level.dtype), angle


def track(motion: Any, evidence: Array, table: Array, both_ways: bool) -> tuple[Array, Array]:
    """The moments and log-likelihood of one sequence, with each step taken by FFT on the grid."""
    logs, nodes = on_grid(evidence, table), table.shape[1]
    weights = jnp.exp(logs - (top := logs.max(axis=1, keepdims=True)))
    n = np.arange(nodes // 2 + 1)
    step = np.exp(-((n * motion.spread) ** 2) / 2 - 1j * n * motion.drift)
    steps = np.stack([step, step.conj()])[: 1 + both_ways].astype(np.result_type(logs.dtype, 1j))

    def advance(message: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
        mass = (joint := message * weight).mean(axis=-1, keepdims=True)
        moved = jnp.fft.irfft(jnp.fft.rfft(joint / mass) * steps, nodes)
        return motion.jump + (1 - motion.jump) * jnp.maximum(moved, 0), (message, mass[0, 0])

    sides = jnp.stack([weights, weights[::-1]][: 1 + both_ways], axis=1)
    _, (messages, masses) = jax.lax.scan(advance, jnp.ones_like(sides[0]), sides)
    joint = weights * messages[:, 0] * (messages[::-1, 1] if both_ways else 1)
    moments = matmul(joint, table.T) / joint.sum(axis=1, keepdims=True)
    return moments.reshape(evidence.shape), jnp.log(masses).sum() + top.sum()
