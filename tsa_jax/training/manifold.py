"""The geometry of a tree of parameters: which leaves are constrained, and how they move.

An optimizer works in coordinates: the logarithm of a positive leaf, the logit of a probability,
and the tangent space at orthonormal columns. Other leaves are their own coordinates.
"""

import dataclasses
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from tsa_jax.core.arrays import matmul
from tsa_jax.models import Params
from tsa_jax.models.constraints import CONSTRAINTS, ORTHONORMAL_FIELDS, Constraint
from tsa_jax.training.polar import compute_polar_factor, validate_tall

# Largest change of a logarithm or logit in one step. An additive update cannot shrink a value by
# much more than exp(-5) without losing its digits.
_MAX_COORDINATE_STEP = 5.0

# True inside an optimizer that already works in coordinates. A `stiefel.constrain` nested in it
# must not take the logarithm of a logarithm.
in_coordinates = jax.make_user_context(default_value=False)


@dataclasses.dataclass(frozen=True)
class Manifold:
    """The constraints on the leaves of `params`, with `params` as the current point."""

    params: PyTree
    frames: list[list[int]]  # indices of leaves whose columns are jointly orthonormal
    constraints: dict[int, Constraint]
    has_model: bool

    @classmethod
    def from_params(cls, params: PyTree, where: PyTree = None) -> "Manifold":
        """Find the constrained leaves. `where` is that of `stiefel.constrain`."""
        nodes = jax.tree.leaves_with_path(params, is_leaf=lambda node: isinstance(node, Params))
        models = {path: node for path, node in nodes if isinstance(node, Params)}
        paths, leaves = zip(*jax.tree.leaves_with_path(params), strict=True)
        keys = [_split_path(path) for path in paths]
        basis_name, lines_name = ORTHONORMAL_FIELDS

        frames = {index: [index] for index in _find_bases(params, where, keys)}
        for index, frame in list(frames.items()):
            validate_tall(leaves[index])
            parent, name = keys[index]
            if name != basis_name:
                continue
            if (parent, lines_name) in keys:
                lines = keys.index((parent, lines_name))
                if jnp.shape(leaves[lines])[:-1] == leaves[index].shape[:-1]:
                    frame.append(lines)
                    frames.pop(lines, None)
            elif parent in models and models[parent].lines is not None:
                raise ValueError(
                    "lines is masked but basis is not, so they cannot be kept orthogonal: "
                    "put optax.partition inside stiefel.constrain"
                )
        constraints = {
            index: CONSTRAINTS[name]
            for index, (parent, name) in enumerate(keys)
            if parent in models and name in CONSTRAINTS and not in_coordinates.value
        }
        return cls(params, list(frames.values()), constraints, bool(models))

    def project(self) -> PyTree:
        """Return the valid parameters nearest to `params`."""
        return self._map(
            self.params,
            lambda basis, _: compute_polar_factor(basis),
            lambda constraint, value, _: constraint.clip(value),
        )

    def get_coordinates(self) -> PyTree:
        return self._map(self.params, lambda basis, _: basis, lambda c, value, _: _encode(c, value))

    def convert_gradients(self, gradients: PyTree) -> PyTree:
        """Convert gradients in the parameters to gradients in the coordinates."""

        def apply_chain_rule(constraint: Constraint, value: Array, gradient: Array) -> Array:
            return jax.jvp(constraint.constrain, (_encode(constraint, value),), (gradient,))[1]

        return self._map(gradients, _project_to_tangent, apply_chain_rule)

    def convert_steps(self, steps: PyTree) -> PyTree:
        """Convert steps in the coordinates to updates that lead to valid parameters."""

        def move_frame(basis: Array, step: Array) -> Array:
            update = compute_polar_factor(basis + _project_to_tangent(basis, step)) - basis
            return jnp.where(step.any(), update, 0)  # A frozen basis keeps every bit.

        return self._map(steps, move_frame, _compute_update)

    def decode(self, coordinates: PyTree) -> PyTree:
        """Return the parameters at a line search's trial `coordinates`."""

        def decode_frame(basis: Array, trial: Array) -> Array:
            fixed = lax.stop_gradient(trial)
            moved = compute_polar_factor(basis + _project_to_tangent(basis, fixed - basis))
            # The value is `moved`, and the derivative is the tangent projection there.
            return moved + _project_to_tangent(moved, trial - fixed)

        def decode_leaf(constraint: Constraint, value: Array, trial: Array) -> Array:
            return value + _compute_update(constraint, value, trial - _encode(constraint, value))

        return self._map(coordinates, decode_frame, decode_leaf)

    def _map(
        self,
        tree: PyTree,
        map_frame: Callable[[Array, Array], Array],
        map_leaf: Callable[[Constraint, Array, Array], Array],
    ) -> PyTree:
        """Transform the constrained leaves of `tree`, each given with its current value."""
        values, structure = jax.tree.flatten(self.params)
        leaves = jax.tree.leaves(tree)
        for frame in self.frames:
            joined = (jnp.concatenate([side[n] for n in frame], -1) for side in (values, leaves))
            ends = list(itertools.accumulate(values[index].shape[-1] for index in frame))
            columns = jnp.split(map_frame(*joined), ends[:-1], axis=-1)
            for index, leaf in zip(frame, columns, strict=True):
                leaves[index] = leaf
        for index, constraint in self.constraints.items():
            leaf = jnp.asarray(leaves[index])
            leaves[index] = map_leaf(constraint, jnp.asarray(values[index], leaf.dtype), leaf)
        return jax.tree.unflatten(structure, leaves)


def _encode(constraint: Constraint, value: Array) -> Array:
    return constraint.unconstrain(constraint.clip(value))


def _compute_update(constraint: Constraint, value: Array, step: Array) -> Array:
    """Return the change of `value` for a `step` of its coordinate. It is exactly 0 for no step."""
    coordinate = _encode(constraint, value)
    # A non-finite step must not pass for a large one.
    step = jnp.clip(step, -_MAX_COORDINATE_STEP, _MAX_COORDINATE_STEP) + 0 * step
    change = constraint.constrain(coordinate + step) - constraint.constrain(coordinate)
    return jnp.where(step == 0, change, constraint.clip(value + change) - value)


def _project_to_tangent(basis: Array, direction: Array) -> Array:
    """Return the component of `direction` that keeps `basis` orthonormal to first order."""
    overlap = matmul(basis.mT, direction)
    return direction - matmul(basis, (overlap + overlap.mT) / 2)


def _find_bases(params: PyTree, where: PyTree, keys: list[tuple[KeyPath, str]]) -> list[int]:
    """Return the indices of the leaves that have orthonormal columns."""
    if where is not None:
        mask = jax.tree.broadcast(where(params) if callable(where) else where, params)
        return [index for index, is_basis in enumerate(jax.tree.leaves(mask)) if is_basis]
    if named := [index for index, (_, name) in enumerate(keys) if name == ORTHONORMAL_FIELDS[0]]:
        return named
    matrices = [index for index, leaf in enumerate(jax.tree.leaves(params)) if jnp.ndim(leaf) >= 2]
    if len(matrices) != 1:
        raise ValueError(
            f"cannot tell which leaf is W among {len(matrices)} matrices: name it 'basis', "
            "or pass where= to stiefel.constrain"
        )
    return matrices


def _split_path(path: KeyPath) -> tuple[KeyPath, str]:
    """Return a leaf's parent and name, ignoring the `.value` by which Flax boxes parameters."""
    if path[-1:] == (jax.tree_util.GetAttrKey("value"),):
        path = path[:-1]
    return path[:-1], jax.tree_util.keystr(path[-1:], simple=True)
