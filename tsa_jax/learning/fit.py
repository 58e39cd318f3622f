"""The fit functions for pairs. They run on the host, and raise on bad input."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import optax
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import PRNGKeyArray

from tsa_jax.core.arrays import check_count
from tsa_jax.core.gate import admit_params
from tsa_jax.core.integers import integer_table
from tsa_jax.io.files import PathLike
from tsa_jax.learning.assembly.model import Request
from tsa_jax.learning.given import given
from tsa_jax.learning.report import Report
from tsa_jax.learning.run import Run
from tsa_jax.learning.runtime.pairs import Pairs, load_pairs
from tsa_jax.models import Params, coupled, frequency_table, multiparameter, uncoupled
from tsa_jax.special.quadrature import MAX_PARAMETERS
from tsa_jax.training.sharding import use_default_jax_config


@use_default_jax_config()
def fit_coupled(
    key: PRNGKeyArray,
    x: ArrayLike,
    y: ArrayLike,
    *,
    planes: int | None = None,
    frequencies: Sequence[int] | None = None,
    angles: ArrayLike | None = None,
    start: coupled.Params | None = None,
    learn_prior: bool = False,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: float = 30,
    progress: bool = True,
) -> tuple[coupled.Params, Report]:
    """Learn the basis, integer frequencies and noise levels of a one-parameter group from pairs.

    The model is y = W R(omega s) W^T x + noise. Each pair has its own angle s, and plane j of
    the orthonormal basis W turns by omega_j s. The fit searches for planes and frequencies,
    and refines them by EM. Where held-out pairs call for it, it adds a centre, a metric, lines,
    noise for each plane, or a share of unrelated pairs. It runs on the host, not under `jit`.

    Planes come sorted by frequency, none negative, and by strength among equals. Pairs alone
    cannot tell s from -s; the sign chosen is a fixed function of the planes. Nor can they show
    a common factor of the frequencies, and a narrow range of angles fixes only their ratios.
    Give what you know as `frequencies`, `angles` or `start`.

    It needs at least max(50, 2J + 16) pairs, and good results take tens of pairs per dimension.
    A tenth of the pairs, from 16 to 4,096 and evenly spaced, are held out for the report.

    Pass the result to `coupled.map_estimate` or `coupled.posterior` for angles,
    `coupled.transform` to apply one, `invariants.features` or `orbits.distance` to compare data
    regardless of the angle, and `save` to keep it.

    Args:
        key: A JAX random key, which fixes the search and the batches.
        x: N examples, (N, D), (N, H, W) or (N, H, W, C), of any real type and scale. Each is
            flattened to D values. They may be memory-mapped. They need no centring or whitening.
            Work is in float32, unless x or y is float64 and JAX's 64-bit mode is on.
        y: The transformed examples, in the shape and units of `x`: y[i] is x[i] after some
            transformation.
        planes: The number J of planes, from 1 to D // 2. The strongest are taken, and spare ones
            get a gain of 0. None takes all that turn, up to 256.
        frequencies: J known integer frequencies, which come back in the order given. None finds
            them from the pairs. It cannot be combined with `start`.
        angles: Each pair's known angle, (N,), in radians from -2 pi to 2 pi. Their direction and
            unit are kept. None infers them.
        start: A `coupled.Params` with J planes, which is only refined: there is no search, and
            its frequencies are kept. None searches.
        learn_prior: Whether to learn the prior on s too. By default it stays flat, or as it is
            in `start`.
        dtype: The precision to work in. None follows the data. float64 needs JAX's 64-bit mode.
        mesh: A `jax.sharding.Mesh` among whose devices each training batch is divided, whatever
            its axes. If they belong to several processes, each calls the fit with the same key
            and its own part of the pairs, and gets the same result. None uses one device.
        checkpoint: A file that is written when the search ends, every `checkpoint_every`
            seconds of training, and at the end. The same call resumes from it, and on the same
            CPU ends as if it had never stopped. `load` opens it too. None writes nothing.
        checkpoint_every: Seconds of training between writes of `checkpoint`.
        progress: Whether to show progress on standard error.

    Returns:
        (params, report). `params` is a `coupled.Params` with a (D, 2J) basis and noise levels
        in the units of the data.

        `report` is a `Report`; print it for a summary. Trust the model only if
        `report.structured` is True; if not, the fit warns and says why. A plane
        is clean if its `report.coherence` is at least 0.9. If `report.parameters_needed` is
        "more", one angle is not enough: use `fit_multiparameter`.

    Raises:
        ValueError: If the pairs are too few, not finite, constant, identical or unequal in
            shape; if another argument is invalid; or if `checkpoint` was made with another key,
            other settings or other data.

    Examples:
        >>> import jax, tsa_jax as tsa  # doctest: +SKIP
        >>> key = jax.random.key(0)  # doctest: +SKIP
        >>> x, y, _ = tsa.datasets.rotated_noise(key, count=20_000, size=8)  # doctest: +SKIP
        >>> params, report = tsa.fit_coupled(key, x, y, planes=10)  # doctest: +SKIP
        >>> assert report.structured  # doctest: +SKIP
        >>> angle = tsa.coupled.map_estimate(params, x, y)  # doctest: +SKIP
    """
    known = None
    if frequencies is not None:
        known = integer_table("frequencies", frequencies, ndim=1)[:, None]
        if start is not None:
            raise ValueError("give frequencies or start, not both: start has its own frequencies")
        if len(known) != (planes := len(known) if planes is None else planes):
            raise ValueError(f"frequencies must have planes={planes} entries, got {frequencies!r}")
    pairs = load_pairs(x, y, planes=planes, angles=angles, mesh=mesh, dtype=dtype)
    run = Run(key, pairs, learn_prior, checkpoint, checkpoint_every, progress)
    return run.search(_starting(Request(coupled.Params, planes, 1, known), start, pairs))


@use_default_jax_config()
def fit_multiparameter(
    key: PRNGKeyArray,
    x: ArrayLike,
    y: ArrayLike,
    *,
    planes: int | None = None,
    parameters: int,
    angles: ArrayLike | None = None,
    start: multiparameter.Params | None = None,
    learn_prior: bool = False,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: float = 30,
    progress: bool = True,
) -> tuple[multiparameter.Params, Report]:
    """Learn the basis, frequency lattice and noise levels of a group with 1 to 3 angles.

    Pairs alone fix the angles only up to an invertible integer matrix. The one chosen makes the
    frequencies shortest, and planes come sorted by that length.

    It runs on the host, not under `jit`, and needs at least max(50, 2J + 16) pairs. A tenth of
    them, from 16 to 4,096, are held out for the report.

    Args:
        key: A JAX random key.
        x: N examples, (N, D), (N, H, W) or (N, H, W, C), of any real type and scale. They may
            be memory-mapped.
        y: The same examples after their transformations, in the shape and units of `x`.
        planes: The number J of planes, from 1 to D // 2. None takes all that turn, up to 256.
        parameters: The number R of angles: 1, 2 or 3. Spare ones get frequencies of zero.
        angles: Each pair's known angles, (N, R), in radians from -2 pi to 2 pi. Their order,
            direction and unit are kept. None infers them.
        start: A `multiparameter.Params` with J planes and R angles, which is only refined. None
            searches.
        learn_prior: Whether to learn the prior too. By default it stays flat, or as it is in
            `start`.
        dtype: The precision to work in. None follows the data. float64 needs JAX's 64-bit mode.
        mesh: A `jax.sharding.Mesh` among whose devices each batch is divided, as in
            `fit_coupled`. None uses one device.
        checkpoint: A file to write during training. The same call resumes from it. None writes
            nothing.
        checkpoint_every: Seconds of training between writes of `checkpoint`.
        progress: Whether to show progress on standard error.

    Returns:
        (params, report): a `multiparameter.Params` with a (D, 2J) basis and noise levels in the
        units of the data, and a `Report`. The fit warns unless `report.structured`.
        `report.parameters_needed` says if the data calls for "more" or "fewer" parameters.

    Raises:
        ValueError: If the data or an argument is invalid, or `checkpoint` is from another fit.
    """
    check_count("parameters", parameters, minimum=1)
    if parameters > MAX_PARAMETERS:
        raise ValueError(f"parameters must be at most {MAX_PARAMETERS}, got {parameters}")
    pairs = load_pairs(
        x, y, planes=planes, angles=angles, parameters=parameters, mesh=mesh, dtype=dtype
    )
    run = Run(key, pairs, learn_prior, checkpoint, checkpoint_every, progress)
    return run.search(_starting(Request(multiparameter.Params, planes, parameters), start, pairs))


@use_default_jax_config()
def fit_uncoupled(
    key: PRNGKeyArray,
    x: ArrayLike,
    y: ArrayLike,
    *,
    planes: int | None = None,
    start: uncoupled.Params | None = None,
    steps: int | None = None,
    batch_size: int = 256,
    learn_prior: bool = False,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: float = 30,
    progress: bool = True,
) -> tuple[uncoupled.Params, Report]:
    """Learn planes that turn independently, by the search and EM of `fit_coupled`.

    If a few angles drive all the planes, `fit_coupled` or `fit_multiparameter` says more.

    It runs on the host, not under `jit`, and needs at least max(50, 2J + 16) pairs. A tenth of
    them, from 16 to 4,096, are held out for the report.

    Args:
        key: A JAX random key.
        x: N examples, (N, D), (N, H, W) or (N, H, W, C), of any real type and scale. They may
            be memory-mapped.
        y: The same examples after their transformations, in the shape and units of `x`.
        planes: The number J of planes, from 1 to D // 2. None takes all that turn, up to 256.
        start: An `uncoupled.Params` with J planes, which is only refined. None searches.
        steps: The number of Adam's steps on the basis after EM, which can use pairs beyond the
            sample that EM reads. None takes none.
        batch_size: The number of pairs in each step, over all devices.
        learn_prior: Whether to learn the prior too. By default it stays flat.
        dtype: The precision to work in. None follows the data. float64 needs JAX's 64-bit mode.
        mesh: A `jax.sharding.Mesh` among whose devices each batch is divided, as in
            `fit_coupled`. None uses one device.
        checkpoint: A file to write during training. The same call resumes from it. None writes
            nothing.
        checkpoint_every: Seconds of training between writes of `checkpoint`.
        progress: Whether to show progress on standard error.

    Returns:
        (params, report): an `uncoupled.Params` with a (D, 2J) basis and noise levels in the
        units of the data, and a `Report`. The fit warns unless `report.structured`.

    Raises:
        ValueError: If the data or an argument is invalid, or `checkpoint` is from another fit.
    """
    pairs = load_pairs(x, y, planes=planes, mesh=mesh, dtype=dtype)
    run = Run(key, pairs, learn_prior, checkpoint, checkpoint_every, progress)
    return run.search(_starting(Request(uncoupled.Params, planes), start, pairs), steps, batch_size)


@use_default_jax_config()
def fit_params[P: Params](
    key: PRNGKeyArray,
    params: P,
    x: ArrayLike,
    y: ArrayLike,
    *,
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 1000,
    batch_size: int = 256,
    learn_prior: bool = False,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: float = 30,
    progress: bool = True,
) -> tuple[P, Report]:
    """Train any model from the starting point `params`, by gradient ascent on its likelihood.

    It learns the basis, and the prior if asked. Noise levels are solved for, whatever they start
    at. Frequencies and further parts are kept, and a `sigma_outside` of None stays None.

    It runs on the host, not under `jit`, and needs at least max(50, 2J + 16) pairs. A tenth of
    them, from 16 to 4,096, are held out for the report.

    Args:
        key: A JAX random key.
        params: The `Params` of any model, with an orthonormal (D, 2J) basis. Its noise levels
            may be any positive numbers.
        x: N examples, (N, D), (N, H, W) or (N, H, W, C), of any real type and scale. They may
            be memory-mapped.
        y: The same examples after their transformations, in the shape and units of `x`.
        optimizer: A plain optax optimiser, which is constrained here to keep the basis
            orthonormal. None is Adam with a cosine decay.
        steps: The number of gradient steps.
        batch_size: The number of pairs in each step, over all devices.
        learn_prior: Whether to learn the prior too. By default it stays as it is in `params`.
        dtype: The precision to work in. None follows the data. float64 needs JAX's 64-bit mode.
        mesh: A `jax.sharding.Mesh` among whose devices each batch is divided, as in
            `fit_coupled`. None uses one device.
        checkpoint: A file to write during training. The same call resumes from it. None writes
            nothing.
        checkpoint_every: Seconds of training between writes of `checkpoint`.
        progress: Whether to show progress on standard error.

    Returns:
        (params, report): the trained model, of the type given, and a `Report`. The fit warns
        unless `report.structured`.

    Raises:
        ValueError: If the data or an argument is invalid, or `checkpoint` is from another fit.
        FloatingPointError: If the objective stops being finite.
    """
    params = admit_params(cast(type[P], Params), params)
    pairs = load_pairs(x, y, planes=max(np.shape(params.basis)[-1] // 2, 1), mesh=mesh, dtype=dtype)
    run = Run(key, pairs, learn_prior, checkpoint, checkpoint_every, progress)
    return run.train(given(params, pairs), params, optimizer, steps, batch_size)


def _starting[P: Params](request: Request[P], start: P | None, pairs: Pairs) -> Request[P]:
    """The request with a user's `start`, whose planes and frequencies it then keeps."""
    if start is None:
        return request
    if isinstance(start, request.kind):
        table = frequency_table(start := given(start, pairs))
        shape = request.planes or len(table), request.parameters if request.tied else len(table)
        if table.shape == shape:
            known = table if request.tied else None
            return dataclasses.replace(request, planes=len(table), known=known, start=start)
    raise ValueError(
        f"start must be a {request.name}.Params with planes={request.planes}"
        + f" and parameters={request.parameters}" * request.tied
    )


def fit_by_name(model: str | None, parameters: int | None) -> Callable[..., tuple[Params, Report]]:
    """The fit for a model named in text. With no name, `parameters` decides."""
    fits: dict[str, Callable[..., tuple[Params, Report]]] = {
        "coupled": fit_coupled,
        "uncoupled": fit_uncoupled,
        "multiparameter": functools.partial(
            fit_multiparameter, parameters=2 if parameters is None else parameters
        ),
    }
    model = model or ("coupled" if parameters is None else "multiparameter")
    if model not in fits:
        raise ValueError(f"model must be one of {list(fits)}, got {model!r}")
    if (
        model != "multiparameter"
        and parameters is not None
        and (model, parameters) != ("coupled", 1)
    ):
        raise ValueError(f"parameters={parameters} does not apply to the {model} model")
    return fits[model]
