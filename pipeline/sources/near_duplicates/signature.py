"""An image's signature: its local contrast on a small grid, robust to size, exposure, white point and tone curve."""

from __future__ import annotations

import base64
import functools
from collections.abc import Sequence

import cv2
import numpy as np

GRID_SIZE = 32
_SAMPLES_PER_CELL = 4  # the image is first downscaled to this many samples per cell side
FINE_GRID_SIZE = _SAMPLES_PER_CELL * GRID_SIZE
_SMOOTHING_SIGMA = 0.5  # in cells
_SURROUND_SIGMA = 1.5  # in cells; the neighbourhood for both the local mean and the local contrast
_LUMINANCE_FLOOR = 0.02  # relative to the median; keeps the logarithm from amplifying noise
_CONTRAST_FLOOR = 0.01  # in log luminance; weaker contrast, as in a clear sky, is not normalized to 1
_SHADING_DEGREE = 2
_CODES_PER_DEVIATION = 32


def compute_signature(luminance: np.ndarray, is_panorama: bool) -> str | None:
    """Return the signature of an [H, W] linear luminance image, or None if the image has no contrast.

    The signature is a [GRID_SIZE, GRID_SIZE] int8 array in base64. A panorama is filtered with horizontal wrapping.
    """
    fine_grid = cv2.resize(luminance, (FINE_GRID_SIZE, FINE_GRID_SIZE), interpolation=cv2.INTER_AREA).clip(0)
    if not fine_grid.any():
        return None
    log_luminance = np.log(fine_grid / compute_median(fine_grid[fine_grid > 0]) + _LUMINANCE_FLOOR)
    if not is_panorama:
        log_luminance -= _fit_shading(log_luminance)
    detail = _blur_grid(log_luminance, _SMOOTHING_SIGMA, is_panorama) - _blur_grid(
        log_luminance, _SURROUND_SIGMA, is_panorama
    )
    local_contrast = np.sqrt(_blur_grid(detail**2, _SURROUND_SIGMA, is_panorama) + _CONTRAST_FLOOR**2)
    cells = cv2.resize(detail / local_contrast, (GRID_SIZE, GRID_SIZE), interpolation=cv2.INTER_AREA)
    codes = np.rint(_CODES_PER_DEVIATION * cells).clip(-127, 127).astype(np.int8)
    return base64.b64encode(codes.tobytes()).decode() if codes.any() else None


def decode_signatures(signatures: Sequence[str]) -> np.ndarray:
    """Return `signatures` as an int8 array of shape [n, GRID_SIZE, GRID_SIZE]."""
    return np.frombuffer(b"".join(map(base64.b64decode, signatures)), np.int8).reshape(-1, GRID_SIZE, GRID_SIZE)


def compute_median(values: np.ndarray) -> np.floating:
    """Return `np.median` of the flat, finite `values`, several times faster: a partition at one index is vectorised."""
    middle = len(values) // 2
    partitioned = np.partition(values, middle)
    return partitioned[middle] if len(values) % 2 else (partitioned[:middle].max() + partitioned[middle]) / 2


@functools.cache
def _get_shading_basis() -> np.ndarray:
    return np.linalg.qr(np.vander(np.linspace(-1, 1, FINE_GRID_SIZE, dtype=np.float32), _SHADING_DEGREE + 1))[0]


def _fit_shading(fine_grid: np.ndarray) -> np.ndarray:
    """Return a low-order polynomial fit. Vignetting is common to all photos of a lens, and dominates in fog."""
    basis = _get_shading_basis()
    return basis @ (basis.T @ fine_grid @ basis) @ basis.T


def _blur_grid(fine_grid: np.ndarray, sigma_cells: float, wraps_horizontally: bool) -> np.ndarray:
    margin = fine_grid.shape[1] // 2 if wraps_horizontally else 0
    padded = np.pad(fine_grid, ((0, 0), (margin, margin)), mode="wrap") if margin else fine_grid
    blurred = cv2.GaussianBlur(padded, (0, 0), _SAMPLES_PER_CELL * sigma_cells, borderType=cv2.BORDER_REFLECT)
    return blurred[:, margin : margin + fine_grid.shape[1]]
