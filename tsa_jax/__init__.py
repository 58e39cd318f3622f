"""Toroidal Subgroup Analysis (Cohen & Welling, 2014) and generalized Bessel functions in JAX."""

import lazy_loader

# Names are listed in __init__.pyi and imported on first use, so `tsa --help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
# `import *` must work without the extras.
__all__ = [name for name in __all__ if name not in ("interop", "plots")]
