"""A model's noise, measured on pairs that its planes were not fitted to."""

import math

import numpy as np

from tsa_jax.core.arrays import updated
from tsa_jax.learning.em import beliefs
from tsa_jax.learning.em.beliefs import Belief, Links, Noise
from tsa_jax.learning.em.filters import as_complex, product
from tsa_jax.learning.em.sample import Part
from tsa_jax.learning.runtime.noise import LEAST_SIGMA, framed, mean_squares, sigma_floor
from tsa_jax.models import Params, TiedParams, frequency_table
from tsa_jax.models.planes import power

_SURE = 3.0  # standard errors by which a part must gain, or a plane carry something over
_SETTLED = 1e-5  # nats a pair and plane, which leaves a level within 1% of where EM would end


def linked(params: Params) -> tuple[np.ndarray, Links]:
    """The planes and then the lines, as complex columns."""
    basis = as_complex(np.asarray(params.basis))
    columns = basis if params.lines is None else np.hstack([basis, np.asarray(params.lines)])
    real = np.arange(columns.shape[1]) >= basis.shape[1]
    table = np.pad(frequency_table(params), ((0, real.sum()), (0, 0)))
    return columns, Links(table if isinstance(params, TiedParams) else None, real)


def coordinates(params: Params, rows: np.ndarray) -> np.ndarray:
    return product(framed(params, rows), linked(params)[0]).astype(np.complex64)


def calibrated[P: Params](params: P, part: Part, unrelated: float | None = None) -> P:
    """With only the parts of the noise that clearly gain more than so many numbers would anyway."""
    columns, links = linked(params)
    y = framed(params, part.y)
    u, v = coordinates(params, part.x), product(y, columns).astype(np.complex64)
    full = beliefs.from_scratch(u, v, links, part.angles)

    def settled(apart: bool, share: float | None) -> tuple[Noise, Belief]:
        def shaped(belief: Belief, links: Links) -> Noise:
            noise = beliefs.remeasure(belief, links, alike=not apart)
            return noise if share is None else noise._replace(unrelated=share)

        first = shaped(full[1], links)
        return beliefs.settle(u, v, links, first, part.angles, measured=shaped, enough=_SETTLED)

    best, lead = None, 0.0
    for apart in False, True:
        for share in [unrelated] if unrelated else [0.0, None]:
            noise, belief = settled(apart, share)
            logs = belief.log - (2 * apart + 4 * (share != 0)) * u.shape[1] / len(u)
            if best is None or beliefs.clearly_positive(logs - lead, _SURE):
                best, lead = (noise, apart), logs
    assert best is not None
    room = len(columns) - links.columns.sum()
    level = max(math.sqrt(mean_squares(params, y)[1]), LEAST_SIGMA)
    fields = _fields(u, v, links, *best) | {"sigma_outside": level if room else None}
    dtype = part.x.dtype
    return updated(
        params, **{n: a if a is None else np.asarray(a, dtype) for n, a in fields.items()}
    )


def _fields(
    u: np.ndarray, v: np.ndarray, links: Links, noise: Noise, apart: bool
) -> dict[str, np.ndarray | float | None]:
    deviations = np.sqrt(noise.variances)
    carried = noise.gains * np.sqrt(power(u).sum(axis=0)) > _SURE * deviations
    sigma = float(np.median(deviations[carried] if carried.any() else deviations))
    levels = deviations / sigma
    floor = sigma_floor(float((power(v) @ (carried * ~links.still / levels**2)).max()))
    mean, variance = noise.moments[:, links.used]
    return {
        "sigma": max(sigma, floor),
        "gains": noise.gains * carried if apart else None,
        "levels": np.maximum(deviations, floor * levels * carried) / max(sigma, floor)
        if apart
        else None,
        "unrelated": noise.unrelated or None,
        "unrelated_moments": np.stack([mean, np.sqrt(variance)]) if noise.unrelated else None,
    }
