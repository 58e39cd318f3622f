"""Distributions on the circle, in natural parameters."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["gvm", "torus", "von_mises"])
