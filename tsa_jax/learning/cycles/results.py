"""From a settled fit to the user's model, and to an exact posterior for every sample."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from tsa_jax.core.blocks import map_blocks
from tsa_jax.learning.cycles import curves
from tsa_jax.learning.cycles.motion import Steps
from tsa_jax.learning.cycles.samples import Samples
from tsa_jax.learning.cycles.stages import Found
from tsa_jax.learning.em.angles import with_mean
from tsa_jax.learning.em.filters import as_complex, as_real
from tsa_jax.models import cycle, sequences
from tsa_jax.special import quadrature

_FINE = 4096  # nodes on which the summed rates are measured


def finish(
    samples: Samples, found: Found, tick: Callable[[], object]
) -> tuple[cycle.Params, np.ndarray, np.ndarray]:
    """The model, and each sample's angle and posterior, with zero and direction as asked."""
    settled, rows, steps, _ = found
    params = _model(samples, settled.fields, steps)
    posterior = _posteriors(samples, params, settled.posterior, rows, tick)
    angles, posterior = angles_of(posterior, params.motion)
    sign, turn, labelled = -1 if steps and steps.drift < 0 else 1, 0.0, np.isfinite(samples.known)
    if labelled.any():
        other, turn, _ = curves.alignment(sign * angles[labelled], samples.known[labelled])
        sign *= other
    fields = settled.fields | {
        "curve": np.moveaxis(_moved(np.moveaxis(settled.fields["curve"], -1, 0), sign, turn), 0, -1)
    }
    fields |= {"prior": _moved(fields["prior"], sign, turn)} if "prior" in fields else {}
    params = _model(samples, fields, steps and steps._replace(drift=sign * steps.drift))
    angles = (sign * angles.astype(float) + turn + np.pi) % (2 * np.pi) - np.pi
    return params, angles.astype(samples.dtype), _moved(posterior, sign, turn).astype(samples.dtype)


def angles_of(
    evidence: np.ndarray, motion: sequences.Motion | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's angle and posterior. In a sequence, a row of NaN counts as a missing step."""
    if motion is None:
        return np.asarray(map_blocks(_mode, evidence, dtype=evidence.dtype)), evidence
    known = np.abs(evidence).sum(axis=(1, 2)) < quadrature.MAX_CONCENTRATION
    first = _smoothed(motion, evidence if known.all() else np.where(known, evidence.T, 0).T)
    first[~known] = np.nan
    posterior = as_real(with_mean(as_complex(first)))[:, None]
    return np.arctan2(first[:, 1], first[:, 0]), posterior


@jax.jit
def _mode(flat: Array) -> Array:
    return quadrature.argmax(flat.reshape(len(flat), -1, 2))


def _smoothed(motion: sequences.Motion, evidence: np.ndarray) -> np.ndarray:
    """The first moments. Long sequences go in overlapping pieces, to bound the memory."""
    piece = min(max(2**23 // motion.resolution, 4096), len(evidence))
    margin, first = piece // 8, np.empty((len(evidence), 2))
    for start in range(0, len(evidence), piece - 2 * margin if piece < len(evidence) else piece):
        low = min(max(start - margin, 0), len(evidence) - piece)
        moments = np.asarray(sequences.smooth(motion, evidence[low : low + piece]).moments)
        first[start : low + piece] = moments[start - low :, 0]
    return first


def _moved(eta: np.ndarray, sign: int, turn: float) -> np.ndarray:
    """The coefficients, (..., K, 2), of the same function of the angle sign * s + turn."""
    terms = (eta @ [1, 1j * sign]) * np.exp(1j * turn * np.arange(1, eta.shape[-2] + 1))
    return np.stack([terms.real, terms.imag], axis=-1)


def _model(samples: Samples, fields: dict[str, np.ndarray], steps: Steps | None) -> cycle.Params:
    fields = fields | {"mean": fields["mean"] if samples.labels else fields["mean"][0]}
    arrays = jax.device_put(
        {name: np.asarray(array, samples.dtype) for name, array in fields.items()}
    )
    return cycle.Params(
        **arrays,
        motion=steps and sequences.Motion(*steps),
        groups=samples.labels,
        shape=samples.source.shape[1:] if samples.source.ndim > 2 else (),
        resolution=_resolution(fields["mean"], fields["curve"]) if samples.counts else 0,
    )


def _resolution(mean: np.ndarray, curve: np.ndarray) -> int:
    """The order past which the summed rates are lost in the rounding of float64."""
    nodes, flat = curves.grid(_FINE), curve.reshape(-1, curve.shape[-1])
    basis, rates = curves.waves(nodes, len(curve)), np.exp(np.atleast_2d(mean))
    total = sum(
        np.exp(basis @ flat[:, n : n + 512]) @ rates[:, n : n + 512].T
        for n in range(0, flat.shape[1], 512)
    )
    sizes = np.abs(np.fft.rfft(total, axis=0))
    return max(int(np.flatnonzero((sizes > 2e-15 * sizes[0]).any(axis=1)).max()), len(curve))


def _posteriors(
    samples: Samples,
    params: cycle.Params,
    left_out: np.ndarray,
    rows: np.ndarray,
    tick: Callable[[], object],
) -> np.ndarray:
    """`left_out` for the `rows` that shaped the model, and the model's own for the others."""
    order = params.resolution or max(2 * len(params.curve), 2)
    posterior = np.zeros((len(samples), order, 2), samples.dtype)
    posterior[rows, : left_out.shape[1]] = left_out[:, :order]
    others, labels = np.delete(np.arange(len(samples)), rows), np.array(samples.labels, object)
    for place, block in samples.blocks(others):
        groups = labels[samples.group[others[place]]] if samples.labels else None
        posterior[others[place]] = cycle.posterior(
            params, block.astype(samples.dtype), groups=groups
        )
        tick()
    return posterior
