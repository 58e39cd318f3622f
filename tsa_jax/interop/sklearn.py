"""A scikit-learn transformer."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from tsa_jax.analysis import invariants
from tsa_jax.core.blocks import map_blocks
from tsa_jax.core.extras import needs_extra
from tsa_jax.core.gate import admit_params, on_host, standard_promotion
from tsa_jax.learning.fit import fit_by_name
from tsa_jax.learning.report import Report
from tsa_jax.models import Params, model_of, planes

with needs_extra("sklearn"):
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils import Tags, check_random_state
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.validation import check_is_fitted, validate_data

_FLOATS = [np.float64, np.float32]


class InvariantFeatures(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Learn a group, and map each row to `invariants.features`.

    In a pipeline y holds labels, so the group comes from `pairs`, or is a fitted model given as
    `params`. With neither, `fit(X, y)` takes y as the transformed X, and `score` is the mean
    log p(y | X).

    A fit sets `params_`, the model, and `report_`, its `Report` or None if `params` was given.

    Args:
        planes: The number J of planes to learn, from 1 to D // 2. None takes all that turn.
        pairs: Arrays (x, y) as `fit_coupled` takes them, or a function from the training X to
            such arrays. None takes them from `fit(X, y)`.
        params: The `Params` of a fitted model, which is used as it is, even if `pairs` is
            given. None learns one.
        model: The kind to learn: "coupled", "uncoupled" or "multiparameter". None is "coupled",
            or "multiparameter" if `parameters` is given.
        parameters: The number of angles, from 1 to 3. None is 2 for "multiparameter".
        phases: Whether to append the phases between frequencies, as in `invariants.features`.
        random_state: An integer seed, a `numpy.random.RandomState`, or None for NumPy's global
            state.
    """

    report_: Report | None

    def __init__(
        self,
        planes: int | None = 8,
        *,
        pairs: Sequence[ArrayLike] | Callable[[np.ndarray], Sequence[ArrayLike]] | None = None,
        params: Params | None = None,
        model: str | None = None,
        parameters: int | None = None,
        phases: bool = False,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.planes = planes
        self.pairs = pairs
        self.params = params
        self.model = model
        self.parameters = parameters
        self.phases = phases
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> "InvariantFeatures":
        """Learn the group, or adopt `params`, and set `params_` and `report_`.

        Args:
            X: Flat examples, (N, D), with D at least 2.
            y: The transformed X, (N, D), if neither `pairs` nor `params` was given. Otherwise
                it is ignored.

        Returns:
            This transformer.
        """
        rows = self._checked(X, ensure_min_features=2)
        params, self.report_ = self._learn(rows, y) if self.params is None else (self.params, None)
        params = admit_params(Params, params)
        planes.check_orthonormal(params)
        if len(params.basis) != (size := rows.shape[1]):
            raise ValueError(f"X has {size} features, but the group acts on {len(params.basis)}")
        self.params_ = jax.device_get(params)
        self._n_features_out = jax.eval_shape(self._features, rows[0]).shape[0]
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Map each row to `invariants.features` of the fitted model.

        Args:
            X: Flat examples, (N, D).

        Returns:
            A NumPy array, (N, F), in the units of `X`: float32 for float32 input, and otherwise
            float64.
        """
        check_is_fitted(self)
        rows = self._checked(X, reset=False)
        with jax.enable_x64(rows.dtype == np.float64):
            return np.asarray(map_blocks(self._features, rows, dtype=rows.dtype))

    @available_if(lambda self: self.pairs is None)
    def score(self, X: ArrayLike, y: ArrayLike) -> float:
        """The mean log p(y | X) under the fitted model. It exists only if `pairs` is None.

        Args:
            X: Flat examples, (N, D).
            y: The transformed examples, (N, D).

        Returns:
            The mean log-likelihood, in nats per pair. Higher is better.
        """
        check_is_fitted(self)
        pairs = [self._checked(data, reset=False) for data in (X, y)]
        likelihood = functools.partial(jax.jit(model_of(self.params_).log_marginal), self.params_)
        with jax.enable_x64(pairs[0].dtype == np.float64), standard_promotion():
            return float(map_blocks(likelihood, *pairs, dtype=pairs[0].dtype).mean(dtype=float))

    def _checked(self, X: ArrayLike, **options: int) -> np.ndarray:
        # scikit-learn would drop a mask without a word.
        rows = on_host("X", X) if np.ma.isMaskedArray(X) else X
        return validate_data(self, rows, dtype=_FLOATS, **options)

    def _learn(self, X: np.ndarray, y: ArrayLike | None) -> tuple[Params, Report]:
        if self.pairs is None and (shape := np.asarray(y).shape) != X.shape:
            raise ValueError(
                "give pairs= or params=, or else pass the transformed X as y: "
                f"X has shape {X.shape} and y has shape {shape}"
            )
        pairs = (
            self.pairs(X) if callable(self.pairs) else (X, y) if self.pairs is None else self.pairs
        )
        key = jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))
        fit = fit_by_name(self.model, self.parameters)
        return fit(key, *pairs[:2], planes=self.planes, progress=False)

    def _features(self, x: np.ndarray) -> jax.Array:
        return invariants.features(self.params_, x, phases=self.phases)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
