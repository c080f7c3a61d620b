"""Detect black frames, such as lens cap photos and dark frames, without rejecting dark scenes."""

from __future__ import annotations

import cv2
import numpy as np

from colorproc.photo import UnusableImage

_SAMPLES_PER_SIDE = 256
_BLACK_THRESHOLD = 2**-10
_DARK_THRESHOLD = 2**-4
_PATCH_SAMPLES = 16
_HOT_PIXEL_DIAMETER = 5  # in pixels, after demosaicing
_MIN_CONTRAST_TO_NOISE = 2.0
_DIFFERENCE_QUANTILE = 0.9  # low enough to exclude edges and hot pixels, high enough for noise below one count
_DIFFERENCE_IN_SIGMAS = 2.33  # that quantile of the absolute difference between two Gaussian samples


def create_black_frame_error() -> UnusableImage:
    """Return the error for an image that contains no scene."""
    return UnusableImage("the picture is black (possibly a lens cap photo or a dark frame); exclude it")


def subsample_image(image: np.ndarray) -> np.ndarray:
    """Subsample `image` with a uniform stride, leaving at most about 512 pixels on its shorter side."""
    step = max(min(image.shape[:2]) // _SAMPLES_PER_SIDE, 1)
    return np.ascontiguousarray(image[::step, ::step])


def check_not_black(luminance: np.ndarray) -> None:
    """Raise `UnusableImage` if an image is black or contains only sensor noise.

    Args:
        luminance: Linear HxW values with white at 1, from `subsample_image`.
    """
    if np.quantile(cv2.blur(luminance, (3, 3)), 0.999) < _BLACK_THRESHOLD or _is_only_noise(luminance):
        raise create_black_frame_error()


def is_clearly_lit(luminance: np.ndarray) -> bool:
    """Return True only if `check_not_black`, which is slower, accepts every image at least as bright as `luminance`."""
    local_minima = cv2.erode(luminance, np.ones((_HOT_PIXEL_DIAMETER, _HOT_PIXEL_DIAMETER), np.uint8))
    is_lit = np.count_nonzero(local_minima > 2 * _BLACK_THRESHOLD) > 0.01 * luminance.size
    return bool(is_lit and _compute_patch_means(local_minima).max() >= _DARK_THRESHOLD)


def _compute_patch_means(luminance: np.ndarray) -> np.ndarray:
    grid_size = [max(side_length // _PATCH_SAMPLES, 2) for side_length in luminance.shape[::-1]]
    return cv2.resize(luminance, grid_size, interpolation=cv2.INTER_AREA)


def _is_only_noise(luminance: np.ndarray) -> bool:
    """Return whether the image is dark and its patch means vary too little, relative to the noise, to be a scene.

    Averaging over patches removes noise but preserves a scene, however dim it is.
    """
    patch_means = _compute_patch_means(cv2.medianBlur(luminance, _HOT_PIXEL_DIAMETER))
    differences = np.abs(luminance[:, 2:] - luminance[:, :-2])  # demosaicing correlates adjacent pixels
    noise_sigma = np.quantile(differences, _DIFFERENCE_QUANTILE) / _DIFFERENCE_IN_SIGMAS
    return bool(patch_means.max() < _DARK_THRESHOLD and np.ptp(patch_means) < _MIN_CONTRAST_TO_NOISE * noise_sigma)
