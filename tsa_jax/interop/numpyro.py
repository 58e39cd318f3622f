"""The generalized von Mises distribution for NumPyro."""

from typing import ClassVar

from jax import Array
from jax.typing import ArrayLike

from tsa_jax.core.extras import needs_extra
from tsa_jax.core.gate import admit, standard_promotion
from tsa_jax.distributions import gvm
from tsa_jax.distributions.conventions import checked

with needs_extra("numpyro"):
    from numpyro.distributions import Distribution, constraints, kl_divergence


class GeneralizedVonMises(Distribution):
    """An angle with density proportional to exp sum_k eta[k-1] . (cos ks, sin ks).

    As with NumPyro's own `VonMises`, give a latent site `CircularReparam`, so that NUTS can
    cross from pi to -pi. Angles are in radians, and `mean` and `variance` are the circular
    ones.

    Args:
        eta: Natural parameters, (..., K, 2), as in `tsa.gvm`. The leading axes are the batch
            shape.
        validate_args: Whether NumPyro checks `eta` and the values given to `log_prob`. None
            follows its global setting.
    """

    arg_constraints: ClassVar = {"eta": constraints.real_matrix}
    reparametrized_params: ClassVar = ["eta"]
    support = constraints.circular

    def __init__(self, eta: ArrayLike, *, validate_args: bool | None = None) -> None:
        (self.eta,) = standard_promotion()(checked)(("K", 2), eta=admit("eta", eta))
        super().__init__(batch_shape=self.eta.shape[:-2], validate_args=validate_args)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return gvm.sample(key, self.eta, tuple(sample_shape))

    def log_prob(self, value: ArrayLike) -> Array:
        """Periodic, so an angle outside [-pi, pi] is as good as any."""
        return gvm.log_prob(self.eta, value)

    def cdf(self, value: ArrayLike) -> Array:
        return gvm.cdf(self.eta, value)

    def icdf(self, q: ArrayLike) -> Array:
        return gvm.quantile(self.eta, q)

    def entropy(self) -> Array:
        return gvm.entropy(self.eta)

    @property
    def mode(self) -> Array:
        return gvm.mode(self.eta)

    @property
    def mean(self) -> Array:
        return gvm.mean(self.eta)

    @property
    def variance(self) -> Array:
        return gvm.variance(self.eta)


kl_divergence.register(GeneralizedVonMises, GeneralizedVonMises)(
    lambda p, q: gvm.kl_divergence(p.eta, q.eta)
)
