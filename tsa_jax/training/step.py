"""One optimizer step that keeps a model valid. Every gradient-based fit is a loop on it."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PyTree

from tsa_jax.core.arrays import updated
from tsa_jax.core.gate import admit, admit_params, standard_promotion
from tsa_jax.models import Params, TiedParams, frequency_table, gaussian, plane_major, planes
from tsa_jax.models.protocol import Examples
from tsa_jax.special.quadrature import MAX_CONCENTRATION
from tsa_jax.training.loss import compute_loss
from tsa_jax.training.manifold import Manifold, in_coordinates

# Training keeps the posteriors of the pairs that it has seen this far below the quadrature's limit.
MAX_TRAINING_CONCENTRATION = MAX_CONCENTRATION / 20

# (gradients, optimizer state, parameters, **extra arguments) -> (updates, optimizer state)
UpdateFn = Callable[..., tuple[PyTree, optax.OptState]]


class TrainState(NamedTuple):
    """The state of training, a pytree.

    Attributes:
        params: The model, which is always valid.
        optimizer_state: The state of the optax optimizer.
        step: The number of calls of `train_step` so far.
    """

    params: Params
    optimizer_state: optax.OptState
    step: Int[Array, ""]


class TrainInfo(NamedTuple):
    """What one step observed.

    Attributes:
        loss: The batch's `compute_loss` before the step.
        is_finite: Whether the update was finite. If not, the model and the optimizer's state
            are unchanged.
    """

    loss: Float[Array, ""]
    is_finite: Bool[Array, ""]


def init_state(params: Params, optimizer: optax.GradientTransformation) -> TrainState:
    """The state from which `train_step` starts.

    Args:
        params: The `Params` of any model of pairs. Its basis and lines are replaced by the nearest
            orthonormal ones, and its fields by arrays of one precision.
        optimizer: Any optax optimizer. It needs no `stiefel.constrain`.

    Returns:
        A `TrainState` at step 0.

    Raises:
        ValueError: If a field has the wrong shape or, unless it is traced, an invalid value.
    """
    params = admit_params(Params, params)
    projected = _project_params(params)
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(projected)):
        planes.check_usable(params)
        if not np.isfinite(projected.basis).all():
            raise ValueError("the columns of basis and lines must be linearly independent")
    return TrainState(projected, init_on_manifold(optimizer, projected), jnp.zeros((), jnp.int32))


@jax.jit
@standard_promotion()
def _project_params(params: Params) -> Params:
    prepared, _ = planes.prepare(params)
    if params.sigma_outside is None:
        prepared = updated(prepared, sigma_outside=None)
    return Manifold.from_params(prepared).project()


def train_step(
    state: TrainState, x: Examples, y: Examples, *, optimizer: optax.GradientTransformation
) -> tuple[TrainState, TrainInfo]:
    """Take one step of `optimizer` on `compute_loss`, within the model's constraints.

    The optimizer sees a tree shaped like `state.params`, with the tangent-space gradient for the
    basis and lines, logarithms for the noise levels, and a logit for `unrelated`. It trains every
    field that is not None; freeze some with `optax.partition`. `sigma` stops falling where
    noiseless pairs would pass the quadrature's limit on concentration.

    Args:
        state: From `init_state`, or from the previous step.
        x: A batch of examples, (..., D) or of `params.shape`, in the units of the data.
        y: The transformed examples, (..., D). Batch axes broadcast with those of `x`.
        optimizer: The one given to `init_state`. Static.

    Returns:
        (state, info): the next `TrainState`, and a `TrainInfo`.

    Examples:
        >>> import tsa_jax as tsa
        >>> x = jax.random.normal(jax.random.key(0), (64, 4))
        >>> optimizer = optax.adam(0.1)
        >>> params = tsa.uncoupled.Params(jnp.eye(4, 2), 3.0, jnp.zeros((1, 2)))
        >>> state = init_state(params, optimizer)
        >>> state, first = train_step(state, x, -x, optimizer=optimizer)
        >>> state, second = train_step(state, x, -x, optimizer=optimizer)
        >>> bool(second.loss < first.loss)
        True
    """
    if not isinstance(state, TrainState):
        raise ValueError(f"state must be a TrainState from init_state, got {type(state).__name__}")
    return _train_step(state, admit("x", x), admit("y", y), optimizer)


@functools.partial(jax.jit, static_argnames="optimizer")
@standard_promotion()
def _train_step(
    state: TrainState, x: Array, y: Array, optimizer: optax.GradientTransformation
) -> tuple[TrainState, TrainInfo]:
    def loss_fn(params: Params) -> Array:
        # Data of a higher precision must not change the types of the state.
        return compute_loss(params, x, y).astype(params.basis.dtype)

    next_state, info = take_step(state, loss_fn, functools.partial(update_on_manifold, optimizer))
    if isinstance(state.params, TiedParams):
        min_sigma = _compute_min_sigma(lax.stop_gradient(state.params), x, y)
        sigma = jnp.fmax(next_state.params.sigma, jnp.minimum(min_sigma, state.params.sigma))
        next_state = next_state._replace(params=updated(next_state.params, sigma=sigma))
    return next_state, info


def _compute_min_sigma(params: Params, x: Array, y: Array) -> Array:
    """Return the `sigma` at which some pair could reach MAX_TRAINING_CONCENTRATION."""
    prepared, pair = gaussian.project_pair(params, x, y)
    is_moving = plane_major.expand_to(frequency_table(params).any(axis=1)[None], pair.v)
    energy = jnp.square(pair.v * (is_moving / prepared.sigma)).sum(axis=(0, 1)).max()
    return params.sigma * jnp.sqrt(energy / MAX_TRAINING_CONCENTRATION).astype(params.basis.dtype)


def take_step(
    state: TrainState, loss_fn: Callable[..., Array], update_fn: UpdateFn
) -> tuple[TrainState, TrainInfo]:
    """Apply the update for the gradient of `loss_fn(params)`, unless that update is not finite."""
    loss, gradients = jax.value_and_grad(loss_fn)(state.params)
    updates, optimizer_state = update_fn(
        gradients, state.optimizer_state, state.params, value=loss, grad=gradients, value_fn=loss_fn
    )
    updates, optimizer_state, is_finite = discard_if_not_finite(
        updates, optimizer_state, state.optimizer_state
    )
    params = optax.apply_updates(state.params, updates)
    return TrainState(params, optimizer_state, state.step + 1), TrainInfo(loss, is_finite)


@standard_promotion()
def init_on_manifold(
    optimizer: optax.GradientTransformation, params: PyTree, where: PyTree = None
) -> optax.OptState:
    coordinates = Manifold.from_params(params, where).get_coordinates()
    with in_coordinates(True):
        return optimizer.init(coordinates)


def update_on_manifold(
    optimizer: optax.GradientTransformation,
    gradients: PyTree,
    optimizer_state: optax.OptState,
    params: PyTree,
    where: PyTree = None,
    /,
    **extra: PyTree,
) -> tuple[PyTree, optax.OptState]:
    """Run `optimizer` in the `Manifold`'s coordinates, and return updates of the parameters."""
    manifold = Manifold.from_params(params, where)
    # A line search must see the values and gradients of the manifold, not of the space around it.
    if "grad" in extra:
        extra["grad"] = manifold.convert_gradients(extra["grad"])
    if "value_fn" in extra:
        value_fn = extra["value_fn"]

        @functools.wraps(value_fn)  # Line searches read its signature.
        def evaluate_trial(coordinates: PyTree, *args: PyTree, **kwargs: PyTree) -> Array:
            return value_fn(manifold.decode(coordinates), *args, **kwargs)

        extra["value_fn"] = evaluate_trial
    update = optax.with_extra_args_support(optimizer).update
    gradients, coordinates = manifold.convert_gradients(gradients), manifold.get_coordinates()
    with in_coordinates(True):
        steps, optimizer_state = update(gradients, optimizer_state, coordinates, **extra)
    return manifold.convert_steps(steps), optimizer_state


def discard_if_not_finite(
    updates: PyTree, optimizer_state: optax.OptState, previous_state: optax.OptState
) -> tuple[PyTree, optax.OptState, Array]:
    """Return the first two arguments and True; or zeros, `previous_state` and False."""
    flags = (jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(updates))
    is_finite = functools.reduce(operator.and_, flags)
    updates = jax.tree.map(lambda leaf: jnp.where(is_finite, leaf, 0), updates)
    return updates, optax.tree.where(is_finite, optimizer_state, previous_state), is_finite
