"""An image's keypoints: local features that a mirrored, cropped, bordered or slightly rotated copy shares with it.

A keypoint is a scale-space maximum of the determinant of the Hessian (Lindeberg 1998). Its code is the signs of the
low DCT coefficients of the surrounding patch. OpenCV's SIFT and ORB descriptors are not invariant to mirroring, and
are 16 and 4 times as large.
"""

from __future__ import annotations

import base64
from dataclasses import dataclass

import cv2
import numpy as np
from scipy import fft

from pipeline.sources.near_duplicates.signature import FINE_GRID_SIZE

CODE_BITS = 63  # the 8 x 8 lowest DCT coefficients, without the mean
_KEYPOINT_DTYPE = np.dtype([("code", "<u8"), ("position", "u1", 2)])  # the code's highest bit is `is_mirrored`
_ASPECT_RATIO_DTYPE = np.dtype("<f4")
_MAX_KEYPOINT_COUNT = 64
_MEAN_SIDE_LENGTH = 112  # the geometric mean of the width and height, in pixels, at which keypoints are detected
_MIN_SIDE_LENGTH = 16
_GAMMA = 1 / 3  # unlike a logarithm with a floor, a power needs no reference level, which a crop would change
_SIGMAS = 1.2 * 2 ** (np.arange(6) / 3)  # in pixels
_MIN_RESPONSE = 1e-6  # for an image with a mean of 1; weaker maxima are quantization noise
_NORMALIZATION_SIDE_LENGTH = 33  # in pixels
_PATCH_SIZE = 16
_PATCH_RADIUS = 5.0  # in units of the keypoint's sigma
_PATCH_OFFSETS = np.linspace(-1, 1, _PATCH_SIZE, dtype=np.float32)
_DCT_BASIS = fft.dct(np.eye(_PATCH_SIZE, dtype=np.float32), axis=0)[:8]


@dataclass(frozen=True)
class Keypoints:
    """The n keypoints of one image."""

    codes: np.ndarray  # [n] uint64, invariant to horizontal mirroring
    is_mirrored: np.ndarray  # [n] bool: whether the patch was mirrored to compute its code
    positions: np.ndarray  # [n, 2] x and y, from the top left corner of the frame
    frame_size: np.ndarray  # the width and height of the frame, whose area is 1

    @classmethod
    def from_base64(cls, text: str) -> Keypoints:
        """Parse the output of `compute_keypoints`."""
        data = base64.b64decode(text)
        frame_size = np.frombuffer(data, _ASPECT_RATIO_DTYPE, 1) ** np.array([0.5, -0.5], np.float32)
        records = np.frombuffer(data, _KEYPOINT_DTYPE, offset=_ASPECT_RATIO_DTYPE.itemsize)
        positions = records["position"] * (frame_size / 255)
        return cls(records["code"] % 2**CODE_BITS, records["code"] >= 2**CODE_BITS, positions, frame_size)


def compute_keypoints(luminance: np.ndarray, aspect_ratio: float) -> str | None:
    """Return an image's keypoints as at most 860 characters of base64, or None if it has none.

    Args:
        luminance: The [H, W] linear luminance, which may have been resized to any shape.
        aspect_ratio: The width of the original image divided by its height.
    """
    width, height = (round(_MEAN_SIDE_LENGTH * aspect_ratio**exponent) for exponent in (0.5, -0.5))
    if min(height, width) < _MIN_SIDE_LENGTH:
        return None
    fine_grid = cv2.resize(luminance, (FINE_GRID_SIZE, FINE_GRID_SIZE), interpolation=cv2.INTER_AREA).clip(0)
    image = cv2.resize(fine_grid, (width, height), interpolation=cv2.INTER_LINEAR) ** np.float32(_GAMMA)
    if not image.any():
        return None
    image /= image.mean()
    levels = [cv2.GaussianBlur(image, (0, 0), sigma) for sigma in _SIGMAS]
    level, y, x = _detect_maxima(levels)
    if not len(level):
        return None
    records = np.empty(len(level), _KEYPOINT_DTYPE)
    records["code"] = _compute_codes(levels, level, y, x)
    records["position"] = np.rint(255 * np.column_stack([(x + 0.5) / width, (y + 0.5) / height]))
    return base64.b64encode(np.array(aspect_ratio, _ASPECT_RATIO_DTYPE).tobytes() + records.tobytes()).decode()


def _detect_maxima(levels: list[np.ndarray]) -> np.ndarray:
    """Return the [3, n] fractional level, y and x of the strongest maxima in the scale space `levels`."""
    responses = np.stack([_compute_hessian_determinant(*pair) for pair in zip(levels, _SIGMAS.tolist(), strict=True)])
    scale_maxima = np.maximum(np.maximum(responses[:-2], responses[2:]), responses[1:-1])
    # The levels are dilated as one image. That mixes their first and last rows, where no keypoint is accepted.
    dilated = cv2.dilate(scale_maxima.reshape(-1, responses.shape[2]), np.ones((3, 3), np.uint8))
    is_maximum = (responses[1:-1] >= dilated.reshape(scale_maxima.shape).clip(_MIN_RESPONSE))[:, 2:-2, 2:-2]
    indices = np.array(np.unravel_index(np.flatnonzero(is_maximum), is_maximum.shape)) + np.array([[1], [2], [2]])
    # Ranking relative to the surroundings spreads the keypoints over the frame, so that every crop contains some.
    local_response = cv2.blur(np.abs(responses[2]), (_NORMALIZATION_SIDE_LENGTH,) * 2).clip(_MIN_RESPONSE)
    scores = responses[tuple(indices)] / local_response[tuple(indices[1:])] ** 0.75
    indices = indices[:, np.argsort(-scores, kind="stable")[:_MAX_KEYPOINT_COUNT]]
    steps = np.eye(3, dtype=int)[:, :, None]
    before, after = (np.array([responses[tuple(indices + sign * step)] for step in steps]) for sign in (-1, 1))
    curvatures = np.maximum(2 * responses[tuple(indices)] - before - after, 1e-12)
    return indices + ((after - before) / (2 * curvatures)).clip(-0.5, 0.5)  # the vertex of a parabola on each axis


def _compute_hessian_determinant(level: np.ndarray, sigma: float) -> np.ndarray:
    """Return the scale-normalized determinant of the Hessian of `level`, an image blurred by `sigma` pixels."""
    xx, yy, xy = (cv2.Sobel(level, -1, *orders, scale=sigma**2 / 4) for orders in ((2, 0), (0, 2), (1, 1)))
    return xx * yy - xy * xy


def _compute_codes(levels: list[np.ndarray], level: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return the uint64 code of each keypoint. Its highest bit is set if the patch was mirrored."""
    height, width = levels[0].shape
    offsets = _PATCH_RADIUS * np.interp(level, range(len(_SIGMAS)), _SIGMAS)[:, None] * _PATCH_OFFSETS
    # The levels are stacked vertically, so that one call samples every patch from the level below its keypoint's.
    rows = (y[:, None] + offsets).clip(0, height - 1) + height * np.rint(level - 1).clip(0)[:, None]
    columns = (x[:, None] + offsets).clip(0, width - 1)
    maps = np.broadcast_arrays(columns[:, None, :], rows[:, :, None])
    map_x, map_y = (values.astype(np.float32).reshape(len(level), -1) for values in maps)
    patches = cv2.remap(np.vstack(levels), map_x, map_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    patches = patches.reshape(-1, _PATCH_SIZE, _PATCH_SIZE)
    signs = _DCT_BASIS @ patches @ _DCT_BASIS.T > 0
    # Mirroring negates the odd horizontal frequencies, so each patch is mirrored until the first of them is negative.
    is_mirrored = signs[:, 0, 1].copy()
    signs[:, :, 1::2] ^= is_mirrored[:, None, None]
    bits = np.column_stack([signs.reshape(len(level), -1)[:, 1:], is_mirrored])
    return np.packbits(bits, axis=1, bitorder="little").view("<u8")[:, 0]
