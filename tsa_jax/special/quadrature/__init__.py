"""The one engine for exp f, where f is a trigonometric polynomial with coefficients eta.

Other layers import from here alone. `over(harmonics)` serves any harmonics, on the circle or on a
torus; the rest takes harmonics 1 to K of one angle, as (..., K, 2).

Every entry point chooses its resolution from the values of eta, in loops with traced trip counts,
and has a derivative rule that calls itself at a higher order, so autodiff never sees a loop.
"""

from .circle_arcs import shortest_arc
from .circle_density import (
    angle_at_mass,
    centred_on_peak,
    draw,
    log_density,
    mass_below,
    reparameterize,
)
from .circle_integrals import integrate
from .circle_peak import argmax
from .domains import MAX_PARAMETERS, checked_harmonics, over
from .resolution import MAX_CONCENTRATION, depth, gauss_legendre, nodes_needed, within_limit
from .spectra import fft_size, spectrum, two_sided
from .terms import LOG_TURN, multiples, phases, turn
