"""Adapters to other libraries. Each needs the extra of its name, and is imported on first use."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"numpyro": ["GeneralizedVonMises"], "sklearn": ["InvariantFeatures"]}
)
