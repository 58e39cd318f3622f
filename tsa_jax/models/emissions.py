"""How a sample depends on its angle in a hidden cycle: Gaussian noise, or Poisson counts.

Samples here are flat, and `mean` has a row for each group.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln
from jax.typing import ArrayLike

from tsa_jax.core.arrays import Arrays, einsum, matmul, stack_pairs, to_pairs
from tsa_jax.core.trigonometry import cos_sin
from tsa_jax.special import quadrature


class Gaussian(NamedTuple):
    """y ~ N(m(s), S (I + U (spreads^2 - 1) U^T) S), where S is diag(noise) and U is `axes`."""

    mean: Array
    curve: Array
    noise: Array
    axes: Array
    spreads: Array

    def expected(self, level: Array) -> Array:
        return level

    def evidence(self, y: Array, member: Array) -> Array:
        """log p(y | s), less a constant, as harmonics 1 to 2K."""
        order, pull = len(self.curve), self._stretch(self.curve / self.noise, self.spreads**-2)
        own = einsum("...d,kcd->...kc", (y - matmul(member, self.mean)) / self.noise, pull)
        nodes = 4 * order + 2
        basis = _waves(2 * np.pi / nodes * np.arange(nodes, dtype=y.dtype), order)
        gram = einsum("kcd,jbd->kcjb", pull, self.curve / self.noise)
        energy = jnp.fft.rfft(einsum("nkc,kcjb,njb->n", basis, gram, basis))[1 : 2 * order + 1]
        return padded(own, 2 * order) - to_pairs(energy.conj()) / nodes

    def log_density(self, y: Array, level: Array) -> Array:
        white = self._stretch((y - level) / self.noise, 1 / self.spreads)
        volume = jnp.log(self.noise).sum() + jnp.log(self.spreads).sum()
        return -((white * white).sum(axis=-1) + y.shape[-1] * quadrature.LOG_TURN) / 2 - volume

    def draw(self, key: Array, level: Array) -> Array:
        white = jax.random.normal(key, level.shape, level.dtype)
        return level + self.noise * self._stretch(white, self.spreads)

    def _stretch(self, rows: Array, factors: Array) -> Array:
        """Multiply by `factors` along the axes. The rest is cleaned twice, as it may be tiny."""
        along = matmul(rows, self.axes)
        rest = rows - matmul(along, self.axes.T)
        return rest + matmul(along * factors - matmul(rest, self.axes), self.axes.T)


class Poisson(NamedTuple):
    """y_d ~ Poisson(exp m_d(s))."""

    mean: Array
    curve: Array
    resolution: int

    def expected(self, level: Array) -> Array:
        return jnp.exp(level)

    def evidence(self, y: Array, member: Array) -> Array:
        """log p(y | s), less a constant; NaN if harmonics past the resolution matter."""
        total = _total_rate(self.mean, self.curve, self.resolution + len(self.curve))
        kept, beyond = total[:, 1 : self.resolution + 1], total[:, self.resolution + 1 :]
        enough = jnp.abs(beyond).max(axis=1) < 32 * jnp.finfo(y.dtype).eps * total[:, 0].real
        shared = to_pairs(2 * kept.conj()) * jnp.where(enough, 1, jnp.nan)[:, None, None]
        own = einsum("...d,kcd->...kc", _counts(y), self.curve)
        return padded(own, self.resolution) - einsum("...g,gkc->...kc", member, shared)

    def log_density(self, y: Array, level: Array) -> Array:
        return (_counts(y) * level - jnp.exp(level) - gammaln(y + 1)).sum(axis=-1)

    def draw(self, key: Array, level: Array) -> Array:
        return _draw_counts(key, level)


Emission = Gaussian | Poisson


def level_at(emission: Emission, angle: Array, member: Array) -> Array:
    """m(s), which is the mean, or the log of the rate."""
    curve = einsum("...kc,kcd->...d", _waves(angle, len(emission.curve)), emission.curve)
    return matmul(member, emission.mean) + curve


def _total_rate(mean: Array, curve: Array, order: int) -> Array:
    """Fourier coefficients 0 to `order` of each group's summed rates, which are GBF values."""
    values, log_means = quadrature.spectrum(jnp.moveaxis(curve, -1, 0), None, order)
    return matmul(jnp.exp(mean + log_means).astype(values.dtype), values[:, order:])


def padded(eta: Array, order: int) -> Array:
    return jnp.pad(eta, (*[(0, 0)] * (eta.ndim - 2), (0, max(order - eta.shape[-2], 0)), (0, 0)))


def _waves(angle: ArrayLike, order: int) -> Array:
    return stack_pairs(*cos_sin(quadrature.multiples(jnp.asarray(angle), order)))


@jax.custom_jvp
def _draw_counts(key: Array, level: Array) -> Array:
    rate = jnp.exp(level)
    return jnp.where(rate < 2**30, jax.random.poisson(key, rate).astype(rate.dtype), jnp.nan)


@_draw_counts.defjvp
def _draw_counts_jvp(primals: Arrays, tangents: Arrays) -> tuple[Array, Array]:
    raise ValueError("draws of counts have no gradient: use the score function of log_marginal")


def _counts(y: Array) -> Array:
    return y * jnp.where((y >= 0) & (y == jnp.rint(y)), 1, jnp.nan)
