"""Using a fitted model: invariants, orbits and pictures."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["invariants", "orbits", "plots"])
