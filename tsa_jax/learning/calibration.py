"""Measure a model's noise afresh, and tell related pairs from unrelated ones."""

from typing import cast

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from tsa_jax.core.arrays import updated
from tsa_jax.core.buckets import bucketed
from tsa_jax.core.gate import admit_params, gated
from tsa_jax.learning.assembly.noise import calibrated
from tsa_jax.learning.em.sample import Part
from tsa_jax.learning.given import given
from tsa_jax.learning.runtime.noise import rescale
from tsa_jax.learning.runtime.pairs import load_pairs
from tsa_jax.models import Params, gaussian, model_of
from tsa_jax.models.protocol import Examples
from tsa_jax.training.sharding import use_default_jax_config

_MOST_PAIRS = 8192  # which fix each level to under 1%
_NOISE = "sigma", "sigma_outside", "gains", "levels", "unrelated", "unrelated_moments"


@use_default_jax_config()
def recalibrate[P: Params](
    params: P, x: ArrayLike, y: ArrayLike, *, unrelated: float | None = None
) -> P:
    """The same group, with its noise measured on these pairs. No angles are needed.

    Each plane gets its own gain and noise level, and a share of the pairs counts as unrelated,
    where that clearly raises the likelihood by more than their number would. So posteriors
    stay honest with noise in x, with spare planes, and with mismatched pairs. It runs on the host.

    Args:
        params: The `Params` of any model. Its noise is replaced, and all else is kept.
        x: At least max(50, 2J + 16) examples, (N, D) or images. Up to 8,192 are read.
        y: The transformed examples, in the shape and units of `x`.
        unrelated: The share of unrelated pairs to expect, between 0 and 1. None measures it.

    Returns:
        `params`, with new `sigma`, `sigma_outside`, `gains`, `levels`, `unrelated` and
        `unrelated_moments`. Those that the pairs do not call for are None.

    Raises:
        ValueError: If the pairs are too few, not finite or of the wrong shape.
    """
    if unrelated is not None and not 0 < unrelated < 1:
        raise ValueError(f"unrelated must be a share between 0 and 1, got {unrelated!r}")
    params = admit_params(cast(type[P], Params), params)
    pairs = load_pairs(x, y, planes=max(np.shape(params.basis)[-1] // 2, 1), judged=False)
    rows = np.delete(np.arange(len(pairs.x)), pairs.wild)
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:_MOST_PAIRS])
    noise = calibrated(given(params, pairs), Part(*pairs.read(rows)), unrelated)
    noise = rescale(noise, pairs.scale)
    new = {name: getattr(noise, name) for name in _NOISE}
    return updated(params, **jax.device_put(pairs.in_precision(new)))


@bucketed(x=1, y=1)
@gated()
def unrelated_probability(params: Params, x: Examples, y: Examples) -> Float[Array, "..."]:
    """The probability that y is no transformation of x, as for a mismatched pair.

    Args:
        params: The `Params` of any model. `recalibrate` gives it a share of unrelated pairs.
        x: Examples, (..., D) or of `params.shape`, in the units of the data.
        y: The examples that they are paired with, (..., D). Batch axes broadcast.

    Returns:
        Probabilities, (...). They are 0 if `params.unrelated` is None.
    """
    params, pair = gaussian.project_pair(params, x, y)
    inside = model_of(params).log_inside(params, pair.u, pair.v)
    related, *otherwise = gaussian.log_terms(params, pair, inside)
    return jax.nn.sigmoid(otherwise[0] - related) if otherwise else 0 * related
