"""Where f lives. `over(harmonics)` picks the circle or the torus, and both answer alike."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import matmul
from tsa_jax.core.integers import Vectors, as_vectors, integer_table, leading_sign, shortening
from tsa_jax.core.trigonometry import wrap

from . import circle_density, circle_integrals, circle_peak, torus_integrals, torus_rejection
from .circle_integrals import Integrals
from .terms import LOG_TURN, phases, rise, turn

MAX_PARAMETERS = 3
MAX_FIRST_GRID = 2**18  # the product, over the axes, of the highest harmonic on each
# Aliasing error of the moments in a likelihood's gradient, in eps. The bound on moments is 64 eps
# or more.
_MOMENT_TOLERANCE = 16


class Domain(NamedTuple):
    """A torus of angles s, (..., R), for f(s) = sum_m eta[m] . (cos k_m . s, sin k_m . s).

    Work is done in angles t, with s = change @ t, in which harmonics are shortest and idle axes
    are last.
    """

    harmonics: np.ndarray  # (M, R)
    change: np.ndarray
    short: Vectors  # (M, rank): the harmonics in t

    @property
    def log_volume(self) -> float:
        return len(self.change) * LOG_TURN

    def turn(self, eta: Array, angle: Array) -> Array:
        """The coefficients of f(s + angle)."""
        return turn(eta, phases(angle, self.harmonics))

    def log_prob_from_zero(self, eta: Array, s: Array) -> Array:
        """The log density at s, which is free of cancellation when 0 is a mode."""
        return self.rise(eta, s) + (-self.log_mean(eta) - self.log_volume)

    def rise(self, eta: Array, s: Array) -> Array:
        """f(s) - f(0)."""
        return rise(eta, phases(s, self.harmonics))

    def integrate_with_prior(
        self, eta: Array, prior: Array, *, with_moments: bool
    ) -> tuple[Integrals, Integrals]:
        """`integrate` the rows of `eta`, and `prior`, which joins them to share one kernel."""
        integrate = functools.partial(self.integrate, with_moments=with_moments)
        # Under `vmap` each row would repeat the prior, and on a mesh it would belong to no device.
        if eta.ndim == 2 or any(jax.typeof(eta).sharding.spec):
            return integrate(eta), integrate(prior)
        joined = integrate(jnp.concatenate([eta.reshape(-1, *prior.shape), prior[None]]))
        rows = Integrals(*(part[:-1].reshape(eta.shape[:-2] + part.shape[1:]) for part in joined))
        return rows, Integrals(*(part[-1] for part in joined))

    def integrate(self, eta: Array, *, with_moments: bool) -> Integrals:
        """Return `log_mean` and, if `with_moments`, the mean chord of each harmonic."""
        return torus_integrals.integrate(eta, self.short, self.short if with_moments else ())

    def log_mean(self, eta: Array) -> Array:
        """The log of the mean of exp(f - f(0))."""
        return self.integrate(eta, with_moments=False).log_mean

    def cumulants(self, eta: Array) -> tuple[Array, Array, Array]:
        """For one flat eta, (2M,): `log_mean`, with its gradient and Hessian."""
        k = np.array(self.short)
        # Products of chords are sums of chords, at the sum and difference of their harmonics.
        wanted = np.stack([k[:, None] + sign * k for sign in (1, -1, 0)]).reshape(-1, k.shape[1])
        signs = leading_sign(wanted)
        distinct, index = np.unique(wanted * signs[:, None], axis=0, return_inverse=True)
        log_mean, chords = self._mean_chords(eta.reshape(-1, 2), distinct[1:])
        versine, sine = jnp.pad(chords, ((1, 0), (0, 0)))[index.ravel()].T
        c, s = (part.reshape(3, len(k), -1) for part in (versine, sine * signs.astype(eta.dtype)))
        cosines, sines = (c[0] + c[1]) / 2 - c[2] - c[2].T, (c[1] - c[0]) / 2
        mixed = (s[0] - s[1]) / 2 - s[2].T
        products = jnp.stack([jnp.stack([cosines, mixed], -1), jnp.stack([mixed.T, sines], -1)], 1)
        mean = jnp.stack([c[2, :, 0], s[2, :, 0]], axis=1).ravel()
        return log_mean, mean, products.reshape(len(eta), -1) - jnp.outer(mean, mean)

    def _mean_chords(self, eta: Array, moments: np.ndarray) -> tuple[Array, Array]:
        return torus_integrals.integrate(eta, self.short, as_vectors(moments))

    def argmax(self, eta: Array) -> Array:
        """Where f is highest, at any concentration; 0 where it is constant."""
        return self._to_angles(torus_integrals.argmax(eta, self.short))

    def centre(self, eta: Array) -> Array:
        """Angles, held constant, from which f can be measured without cancellation."""
        return self.argmax(lax.stop_gradient(eta))

    def draw(self, key: Array, eta: Array, shape: tuple[int, ...]) -> Array:
        """Exact draws from exp f, of shape `shape` + batch shape + (R,)."""
        size, rank = (*shape, *eta.shape[:-2], len(self.change)), len(self.short[0])
        shift_key, key = jax.random.split(key)
        shift = jax.random.uniform(shift_key, size, eta.dtype, -math.pi, math.pi)
        return self._to_angles(self._draw(key, eta, shift[..., :rank]), shift[..., rank:])

    def _draw(self, key: Array, eta: Array, shift: Array) -> Array:
        (key, quick_key), table = jax.random.split(key), np.array(self.short)
        draws, found = torus_rejection.try_draws(quick_key, eta, table, shift.shape)

        def search() -> Array:
            # It passes over rows that are flat.
            shifted = jnp.where(found, 0, 1)[..., None] * turn(eta, phases(shift, table))
            seeds = jax.random.bits(key, (*shift.shape[:-1], 2), jnp.uint32)
            nodes = torus_integrals.draw_node(seeds, shifted, self.short)
            return jnp.where(found, draws, shift + nodes)

        return lax.cond(found.all(), lambda: draws, search)

    def _to_angles(self, *parts: Array) -> Array:
        t = jnp.concatenate(parts, axis=-1)
        return wrap(matmul(t, self.change[:, : t.shape[-1]].T.astype(t.dtype)))


class _Circle(Domain):
    """The harmonics lie on one line, so f is a function of one angle."""

    def integrate(self, eta: Array, *, with_moments: bool) -> Integrals:
        dense = self._dense(eta)
        order = dense.shape[-2] if with_moments else 0
        integrals = circle_integrals.integrate(
            dense, order, from_zero=True, tolerance=_MOMENT_TOLERANCE
        )
        if dense is eta or not with_moments:
            return integrals
        indices, signs = self._index_harmonics(eta.dtype)
        return integrals._replace(chords=integrals.chords[..., indices, :] * signs)

    def _mean_chords(self, eta: Array, moments: np.ndarray) -> tuple[Array, Array]:
        found = circle_integrals.integrate(self._dense(eta), int(moments.max()), from_zero=True)
        return found.log_mean, found.chords[moments[:, 0].astype(np.int32) - 1]

    def argmax(self, eta: Array) -> Array:
        return self._to_angles(circle_peak.argmax(self._dense(eta))[..., None])

    def centre(self, eta: Array) -> Array:
        return self._to_angles(circle_peak.centre(self._dense(eta))[..., None])

    def _draw(self, key: Array, eta: Array, shift: Array) -> Array:
        return circle_density.draw(key, self._dense(eta), shift.shape[: 1 - eta.ndim])[..., None]

    def _dense(self, eta: Array) -> Array:
        """The same f, as coefficients of harmonics 1 to K."""
        indices, signs = self._index_harmonics(eta.dtype)
        if np.array_equal(np.ravel(self.short), np.arange(1, len(indices) + 1)):
            return eta
        dense = jnp.zeros_like(eta, shape=(*eta.shape[:-2], indices.max() + 1, 2))
        return dense.at[..., indices, :].add(eta * signs)

    def _index_harmonics(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """Return each harmonic's index among 1 to K, and the signs of its cosine and sine."""
        k = np.ravel(self.short)
        signs = np.stack([np.ones(len(k)), np.sign(k)], axis=1).astype(dtype)
        return np.abs(k).astype(np.int32) - 1, signs


@functools.cache
def over(harmonics: Vectors) -> Domain:
    change = shortening(table := np.array(harmonics))
    short = (table @ change)[:, (table @ change).any(axis=0)]
    if short.shape[1] > 1 and math.prod(reach := np.abs(short).max(0).tolist()) > MAX_FIRST_GRID:
        raise ValueError(f"harmonics reach {reach}: the limit on the product is {MAX_FIRST_GRID}")
    return (_Circle if short.shape[1] == 1 else Domain)(table, change, as_vectors(short))


def checked_harmonics(harmonics: object) -> Vectors:
    """`harmonics` as tuples, or a ValueError that says what is wrong with them."""
    table = integer_table("harmonics", harmonics, ndim=2)
    if not (len(table) and table.shape[1] <= MAX_PARAMETERS and table.any(axis=1).all()):
        raise ValueError(
            f"harmonics must be non-zero, of 1 to {MAX_PARAMETERS} integers: {harmonics!r}"
        )
    return as_vectors(table)
