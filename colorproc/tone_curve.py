"""The tone curve of a typical camera. Decoding a picture inverts it, and the camera look applies it.

A camera displays the scene value x as y = (1 + k) x^a / (x^a + k). White stays white, and a scene value of 0.12 is
displayed as middle grey, 0.18.
"""

from __future__ import annotations

import numpy as np

from colorproc.primaries import REC709, REC2020, rgb_to_xyz

# a and k, fitted to the JPEG previews inside RAW files.
_CONTRAST = 1.5  # the kernel in `coded_picture` assumes this value
SHOULDER = 0.25

SRGB_TO_CURVE_RGB = np.linalg.inv(rgb_to_xyz(REC2020)) @ rgb_to_xyz(REC709)
"""The curve acts on each channel, so it is defined in one set of primaries that is wide enough for any picture."""


def apply_tone_curve(scene: np.ndarray) -> np.ndarray:
    """Map scene-linear values of at least 0 to display-linear values in [0, 1]."""
    powered = np.minimum(scene, 1) ** _CONTRAST
    return (1 + SHOULDER) * powered / (powered + SHOULDER)


def invert_tone_curve(display: np.ndarray) -> np.ndarray:
    """Map display-linear values, which are first clipped to [0, 1], to scene-linear values in [0, 1]."""
    powered = display.clip(0, 1)
    powered *= SHOULDER / (1 + SHOULDER - powered)
    return np.power(powered, 1 / _CONTRAST, out=powered)
