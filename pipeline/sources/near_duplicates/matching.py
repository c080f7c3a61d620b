"""Similarity measures between signatures. All functions take the grids of `decode_signatures`."""

from __future__ import annotations

import cv2
import numpy as np
from scipy import fft

from pipeline.sources.near_duplicates.signature import GRID_SIZE

_MAX_FREQUENCY = 11  # in cycles per image
_Y_FREQUENCIES, _X_FREQUENCIES = np.r_[0 : _MAX_FREQUENCY + 1, -_MAX_FREQUENCY:0], np.arange(_MAX_FREQUENCY + 1)
_RADIAL_FREQUENCIES = np.hypot(_Y_FREQUENCIES[:, None], _X_FREQUENCIES)
# High frequencies discriminate between scenes. The two axes have zero weight, because they encode horizons and wall
# edges, which many scenes share.
_FREQUENCY_WEIGHTS = (
    np.minimum(_RADIAL_FREQUENCIES, 7) * (_Y_FREQUENCIES[:, None] != 0) * (_X_FREQUENCIES != 0)
).astype(np.float32)
_SMALL_SHIFTS = np.arange(-2, 2.01, 1 / 3)  # in cells
_YAW_SHIFTS = np.arange(0, GRID_SIZE, 1 / 3)
_TEMPLATE_SIZES = range(GRID_SIZE // 2, GRID_SIZE + 1, 2)
_PADDING_CELLS = 4  # how far a zoomed shot may extend beyond the wide shot


def compute_spectra(grids: np.ndarray) -> np.ndarray:
    """Return the weighted spectrum of each grid, with unit norm, so that an inner product is a correlation."""
    weighted = fft.rfft2(grids.astype(np.float32))[:, _Y_FREQUENCIES, : _MAX_FREQUENCY + 1] * _FREQUENCY_WEIGHTS
    return weighted / np.maximum(np.linalg.norm(weighted, axis=(1, 2), keepdims=True), 1e-6)


def compute_max_correlations(grids: np.ndarray, pairs: np.ndarray, any_yaw: bool) -> np.ndarray:
    """Return the maximum correlation of each pair of grids over 90° rotations and shifts of up to two cells.

    Args:
        pairs: The [n, 2] indices into `grids`. Pairs with the same second index share most of their cost.
        any_yaw: Whether to test every cyclic horizontal shift.
    """
    y_phases = _compute_shift_phases(_Y_FREQUENCIES, _SMALL_SHIFTS).T
    x_phases = _compute_shift_phases(_X_FREQUENCIES, _YAW_SHIFTS if any_yaw else _SMALL_SHIFTS)
    first_conjugate = compute_spectra(grids[pairs[:, 0]]).conj()
    second_indices, inverse = np.unique(pairs[:, 1], return_inverse=True)
    rotated_grids = np.concatenate([np.rot90(grids[second_indices], count, (1, 2)) for count in range(4)])
    rotated_spectra = (spectra[inverse] for spectra in np.split(compute_spectra(rotated_grids), 4))
    return np.max(
        [(y_phases @ (first_conjugate * spectrum) @ x_phases).real.max((1, 2)) for spectrum in rotated_spectra], axis=0
    )


def compute_complexity(grids: np.ndarray) -> np.ndarray:
    """Return each image's effective number of cells or of frequencies, whichever is smaller.

    The value is low for a simple image, such as the moon or a tilted horizon.
    """
    weighted_spectra = compute_spectra(grids)
    full_spectra = np.zeros((len(grids), GRID_SIZE, GRID_SIZE // 2 + 1), np.complex64)
    full_spectra[:, _Y_FREQUENCIES, : _MAX_FREQUENCY + 1] = weighted_spectra
    return np.minimum(
        _compute_participation_ratio(fft.irfft2(full_spectra) ** 2) / 2,
        _compute_participation_ratio(np.abs(weighted_spectra) ** 2),
    )


def _compute_participation_ratio(energies: np.ndarray) -> np.ndarray:
    """Return (sum of e)² / (sum of e²) for each image: the effective number of its non-zero `energies`."""
    return energies.sum((1, 2)) ** 2 / np.maximum((energies**2).sum((1, 2)), 1e-20)


def compute_descriptors(grids: np.ndarray) -> np.ndarray:
    """Return a unit vector per grid that is invariant to shifts and 90° rotations.

    Its elements are spectral magnitudes minus the mean magnitude at the same radial frequency.
    """
    magnitudes = np.abs(compute_spectra(grids))
    first_quadrant = magnitudes[:, 1 : _MAX_FREQUENCY + 1, 1:]
    # A 90° rotation exchanges these two quadrants.
    second_quadrant = magnitudes[:, :_MAX_FREQUENCY:-1, 1:].transpose(0, 2, 1)
    rings = np.rint(_RADIAL_FREQUENCIES[1 : _MAX_FREQUENCY + 1, 1:] / 2).ravel()
    same_ring = (rings[:, None] == rings).astype(np.float32)
    parts = [
        part.reshape(len(grids), -1)
        for part in (first_quadrant + second_quadrant, np.abs(first_quadrant - second_quadrant))
    ]
    vectors = np.hstack([part - part @ (same_ring / same_ring.sum(0)) for part in parts])
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)


def compute_zoomed_correlation(wide_grid: np.ndarray, zoomed_grid: np.ndarray) -> float:
    """Return the maximum correlation of `zoomed_grid` with any region of `wide_grid` of at least half its width."""
    padded_edges = np.pad(_extract_edges(wide_grid.astype(np.float32)), _PADDING_CELLS)
    zoomed_grid = zoomed_grid.astype(np.float32)
    templates = (
        _extract_edges(cv2.resize(zoomed_grid, (size, size), interpolation=cv2.INTER_AREA)) for size in _TEMPLATE_SIZES
    )
    return max(float(cv2.matchTemplate(padded_edges, template, cv2.TM_CCORR_NORMED).max()) for template in templates)


def _extract_edges(grid: np.ndarray) -> np.ndarray:
    """Return the high frequencies of `grid`, without purely horizontal or vertical structure."""
    grid = grid - cv2.blur(grid, (7, 1))
    return cv2.GaussianBlur(grid - cv2.blur(grid, (1, 7)), (3, 3), 0.6)


def _compute_shift_phases(frequencies: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Return the [frequency, shift] phase factors that translate a spectrum by each of `shifts` cells."""
    return np.exp(2j * np.pi * np.outer(frequencies, shifts) / GRID_SIZE).astype(np.complex64)
