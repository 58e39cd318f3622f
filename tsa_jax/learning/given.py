"""A user's own model, checked against the pairs."""

import numpy as np

from tsa_jax.core.arrays import updated
from tsa_jax.core.gate import admit_params
from tsa_jax.learning.runtime.noise import rescale
from tsa_jax.learning.runtime.pairs import Pairs
from tsa_jax.models import Params, planes


def given[P: Params](params: P, pairs: Pairs) -> P:
    """In the units and precision of the pairs; or a ValueError unless it is sound and fits them."""
    params = admit_params(type(params), params)
    ready, _ = planes.prepare(params, x=np.zeros(pairs.dimension, pairs.dtype))
    planes.check_usable(params)
    planes.check_usable(ready)  # A float64 value may be out of range in the working precision.
    planes.check_orthonormal(ready)
    if params.sigma_outside is None:
        ready = updated(ready, sigma_outside=None)
    return pairs.in_precision(rescale(ready, 1 / pairs.scale))
