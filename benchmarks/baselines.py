"""The alternatives, each written as a skilled user would write it. None uses tsa_jax."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
import scipy.special


def nodes_needed(kappa: np.ndarray, eps: float, *, kind: str = "I") -> int:
    """The smallest grid that the aliasing bound allows for every row of kappa, (rows, K)."""
    k = np.arange(1, kappa.shape[1] + 1)
    a = np.geomspace(1e-6, 30 / len(k), 200)
    growth = np.cosh(np.outer(k, a)) - 1 if kind == "I" else np.sinh(np.outer(k, a))
    return int(((kappa @ growth - np.log(eps)) / a).min(axis=1).max()) + 1


def harmonic_table(harmonics: int, nodes: int) -> np.ndarray:
    """cos ks and sin ks on an even grid, laid out like a flattened eta: (2K, nodes)."""
    angles = np.outer(np.arange(1, harmonics + 1), np.arange(nodes) * 2 * np.pi / nodes)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1).reshape(2 * harmonics, nodes)


def presized_table(eta: np.ndarray, *, finer: int = 1) -> np.ndarray:
    """The grid that an oracle would choose for this batch, rounded up for vector instructions."""
    nodes = nodes_needed(
        np.linalg.norm(eta, axis=-1).reshape(-1, eta.shape[-2]), np.finfo(eta.dtype).eps
    )
    return harmonic_table(eta.shape[-2], -(-finer * nodes // 8) * 8).astype(eta.dtype)


def sequence_table(evidence: np.ndarray, spread: float) -> np.ndarray:
    """A grid that resolves the sharpest evidence met by messages from both sides."""
    kappa = np.linalg.norm(evidence, axis=-1).reshape(-1, evidence.shape[-2]).astype(float)
    kappa[:, 0] += 2 / spread**2
    nodes = scipy.fft.next_fast_len(nodes_needed(kappa, np.finfo(evidence.dtype).eps), real=True)
    return harmonic_table(evidence.shape[-2], nodes).astype(evidence.dtype)


def on_grid(eta: jax.Array, table: jax.Array) -> jax.Array:
    return jnp.matmul(eta.reshape(*eta.shape[:-2], -1), table, precision="highest")


def grid_log_normalizer(eta: jax.Array, table: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(on_grid(eta, table), axis=-1) + float(
        np.log(2 * np.pi / table.shape[1])
    )


def exact_log_normalizer(eta: np.ndarray) -> np.ndarray:
    """The reference: the trapezoid rule in float64, on twice the nodes that it needs."""
    eta = eta.astype(float)
    nodes = 2 * nodes_needed(np.linalg.norm(eta, axis=-1), 1e-17) + 2 * eta.shape[1]
    f = scipy.fft.irfft(np.pad(eta @ [1, -1j], ((0, 0), (1, 0))), nodes) * nodes / 2
    return scipy.special.logsumexp(f, axis=-1) + np.log(2 * np.pi / nodes)


def table_convolution(x: np.ndarray, phase: np.ndarray, max_order: int) -> np.ndarray:
    """The supplement's section 5 over a batch: orders of kind I, times exp(-sum |x|).

    Each table is cut where it falls below rounding, Bessel functions are evaluated for
    non-negative orders only, and all the convolutions share one inverse transform.
    """
    eps = np.finfo(x.dtype).eps
    size = scipy.fft.next_fast_len(max(nodes_needed(np.abs(x), eps) + max_order, 2 * max_order + 1))
    product = np.ones((len(x), size), x.dtype)
    for m in range(1, x.shape[1] + 1):
        orders = np.arange(min(nodes_needed(np.abs(x[:, m - 1 : m]), eps), (size - 1) // m + 1))
        table = scipy.special.ive(orders.astype(x.dtype), x[:, m - 1 : m])
        gapped = np.zeros((len(x), size), np.result_type(x, 1j))
        gapped[:, : m * len(orders) : m] = table * np.exp(1j * orders * phase[:, m - 1 : m])
        product *= 2 * scipy.fft.fft(gapped, overwrite_x=True).real - table[:, :1]
    return scipy.fft.ifft(product)[:, np.arange(-max_order, max_order + 1)]


def table_log_normalizer(eta: np.ndarray) -> np.ndarray:
    kappa, mu = np.linalg.norm(eta, axis=-1), np.arctan2(eta[..., 1], eta[..., 0])
    with np.errstate(all="ignore"):
        return np.log(2 * np.pi * table_convolution(kappa, -mu, 0)[:, 0].real) + kappa.sum(axis=-1)


def fft_all_orders(x: np.ndarray, phase: np.ndarray, max_order: int, kind: str = "I") -> np.ndarray:
    """A plain NumPy FFT of the generating function, on a grid sized for the batch.

    Kind I is divided by its order 0.
    """
    needed = nodes_needed(np.abs(x), np.finfo(x.dtype).eps, kind=kind) + max_order
    size = scipy.fft.next_fast_len(max(needed, 2 * max_order + 1, 2 * x.shape[1] + 2), real=True)
    terms = np.pad(x * np.exp(1j * phase), ((0, 0), (1, 0))) * (size / 2)
    if kind == "J":
        values = np.fft.fft(np.exp(1j * np.fft.irfft(-1j * terms, size)), norm="forward")
        return values[:, np.arange(-max_order, max_order + 1)]
    f = np.fft.irfft(terms, size)
    half = np.fft.rfft(np.exp(f - f.max(axis=1, keepdims=True)))[:, : max_order + 1]
    return np.concatenate([half[:, :0:-1].conj(), half], axis=1) / half[:, :1].real
