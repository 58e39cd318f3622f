"""Gradient ascent from a finished model: on more pairs than the search read, or for the prior."""

import math

import numpy as np
from jax import Array, lax

from tsa_jax.core.arrays import updated
from tsa_jax.learning.gradient_fit import TrainingCallbacks, train_params
from tsa_jax.learning.runtime.noise import NoiseSample, log_likelihood
from tsa_jax.learning.runtime.pairs import Pairs
from tsa_jax.models import Params, gaussian

STEPS, BATCH = 480, 512  # enough for a prior to reach a concentration of about 20


def polish[P: Params](
    rng: np.random.Generator,
    params: P,
    pairs: Pairs,
    *,
    fields: tuple[str, ...],
    step_count: int,
    batch_size: int,
    callbacks: TrainingCallbacks,
) -> tuple[P, np.ndarray]:
    inside, outside = NoiseSample(rng, pairs).loudness(params)
    # A step must not disturb the fit by more than the noise does, however large an offset is.
    share = params.basis.shape[1] / pairs.dimension
    noise_share = float(params.sigma) / math.sqrt(share * inside**2 + (1 - share) * outside**2)
    return train_params(
        rng,
        params,
        pairs,
        objective=_objective,
        constants=(np.asarray(max(outside / inside, 1), pairs.dtype),),
        learning_rate=min(0.1 * noise_share, 0.02) / math.sqrt(pairs.dimension),
        fields=fields,
        step_count=step_count,
        batch_size=batch_size,
        callbacks=callbacks,
    )


def _objective(params: Params, louder: Array, x: Array, y: Array, *angles: Array) -> Array:
    """The likelihood, with a gradient for the basis that puts explaining variance first.

    Under a noise level of their own, the planes would gain by fleeing to dead pixels. So the basis
    sees `sigma` outside too, or more if y is `louder` there than inside, which would lure it out.
    """
    shared = updated(params, sigma_outside=lax.stop_gradient(params.sigma * louder))
    value = log_likelihood(shared, x, y, *angles)
    # The value, though, is the likelihood at the real noise level outside.
    real, seen = (gaussian.project_pair(model, x, y)[1].rest for model in (params, shared))
    return value + lax.stop_gradient(real - seen)
