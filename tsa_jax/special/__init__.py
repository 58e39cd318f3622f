"""Special functions, and the quadrature beneath them."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["bessel", "gbf"])
