import jax
import numpy as np
import numpyro
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import CircularReparam

import tsa_jax as tsa
from tests import truth
from tsa_jax.interop import GeneralizedVonMises

ETA = np.array([[-1.0, 0.4], [0.6, -0.5]], np.float32)  # its peak lies across the seam at pi


@pytest.mark.slow
def test_nuts_uses_it_as_prior_and_as_likelihood():
    angles = GeneralizedVonMises(ETA).sample(jax.random.key(0), (3000,))

    @numpyro.handlers.reparam(config={"s": CircularReparam()})
    def model():
        numpyro.sample("s", GeneralizedVonMises(ETA))
        eta = numpyro.sample("eta", numpyro.distributions.Normal(0, 10).expand([2, 2]).to_event())
        with numpyro.plate("data", len(angles)):
            numpyro.sample("angles", GeneralizedVonMises(eta), obs=angles)

    chain = MCMC(
        NUTS(model, max_tree_depth=5, adapt_mass_matrix=False),
        num_warmup=100,
        num_samples=1500,
        progress_bar=False,
    )
    chain.run(jax.random.key(1))
    draws = chain.get_samples()
    assert_allclose(draws["eta"].mean(axis=0), ETA, atol=0.12)
    assert scipy.stats.kstest(truth.cdf(ETA, draws["s"]), "uniform").statistic < 0.15


@pytest.mark.slow
def test_summaries_and_batches():
    batch = GeneralizedVonMises(np.stack([ETA, 2 * ETA]))
    cos, sin = truth.expectation(batch.eta, truth.statistics(1))[:, 0].T
    assert_allclose(batch.mean, np.arctan2(sin, cos), atol=1e-5)
    assert_allclose(batch.variance, 1 - np.hypot(sin, cos), atol=1e-5)
    expected = truth.f(batch.eta, [0.5])[:, 0] - truth.log_normalizer(batch.eta)
    assert_allclose(jax.vmap(lambda one: one.log_prob(0.5))(batch), expected, atol=1e-5)
    assert isinstance(batch, tsa.interop.GeneralizedVonMises)


def test_the_divergence_runs_from_the_first_to_the_second():
    s, both = truth.grid(2**14), np.stack([ETA, 3 * ETA])
    log_p, log_q = truth.f(both, s) - truth.log_normalizer(both)[:, None]
    found = numpyro.distributions.kl_divergence(*map(GeneralizedVonMises, both))
    assert_allclose(found, truth.expectation(ETA, log_p - log_q), rtol=1e-4)


@pytest.mark.slow
def test_a_sharp_variance_and_an_angle_past_the_seam():
    assert_allclose(GeneralizedVonMises([[[6e6, 8e6]], [[1e7, 0]]]).variance, 5e-8, rtol=1e-3)
    found = GeneralizedVonMises([[1.0, 0]], validate_args=True).log_prob(4.0)
    assert_allclose(found, scipy.stats.vonmises.logpdf(4.0, 1), rtol=1e-6)
