"""Gradient training of any model of pairs with any optax optimizer, as pure functions."""

from tsa_jax.training import stiefel as stiefel  # The package exports it as `tsa.stiefel`.
from tsa_jax.training.loss import compute_loss
from tsa_jax.training.step import TrainInfo, TrainState, init_state, train_step

__all__ = ["TrainInfo", "TrainState", "compute_loss", "init_state", "train_step"]
__dir__ = __all__.copy
