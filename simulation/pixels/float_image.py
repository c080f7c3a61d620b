"""Single-pass operations on HxWx3 float32 images, for which NumPy and OpenCV need several passes or scalar loops."""

from __future__ import annotations

import math

import numpy as np
from numpy import float32

from colorproc.jit import compile_inline, compile_kernel
from simulation.pixels.float16 import decode_float16

BLOCK_SIZE = 768  # the values of a whole number of pixels, few enough for several buffers to stay in the L1 cache


def flatten_image(image: np.ndarray) -> np.ndarray:
    """Return the values of `image` as a flat, writable float32 array, so that a kernel needs only one signature."""
    values = np.ascontiguousarray(image, float32).reshape(-1)
    return values if values.flags.writeable else values.copy()


def copy_as_float32(image: np.ndarray) -> np.ndarray:
    """Return a contiguous float32 copy of `image`. NumPy's own conversion from float16 is not vectorised."""
    if image.dtype != np.float16:
        return np.array(image, float32, order="C")
    result = np.empty(image.shape, float32)
    bits = image.ravel().view(np.uint16)
    bits.flags.writeable = False  # as in a shard's layers, so that the kernel needs only one signature
    _decode_values(bits, result.reshape(-1))
    return result


def compute_clipped_mean(image: np.ndarray, max_value: float = math.inf) -> float:
    """Return the mean of the values of `image`, each limited to `max_value`."""
    return _sum_clipped_values(flatten_image(image), float32(max_value)) / image.size


def downsample_rows(image: np.ndarray, row_count: int) -> np.ndarray:
    """Return `image` reduced to `row_count` rows by area averaging. Its width is unchanged."""
    result = np.zeros((row_count, *image.shape[1:]), float32)
    _add_row_areas(flatten_image(image).reshape(len(image), -1), result.reshape(row_count, -1))
    return result


def add_layer(base: np.ndarray, gains: np.ndarray, layer: np.ndarray, matrix: np.ndarray) -> None:
    """Set `layer` to max(`matrix` @ `layer`, 0), and then `base` to `gains` * `base` + `layer`, for each pixel.

    Both images must be contiguous float32. `gains` has one value for each channel, and `matrix` is 3x3.
    """
    _add_layer_values(base.reshape(-1), gains.astype(float32), layer.reshape(-1), matrix.astype(float32))


@compile_inline
def transform_pixels(values: np.ndarray, matrix: np.ndarray, output: np.ndarray) -> None:
    """Write the 3x3 `matrix` times each pixel of `values` to `output`. Both are flat, with interleaved channels."""
    m00, m01, m02 = matrix[0, 0], matrix[0, 1], matrix[0, 2]
    m10, m11, m12 = matrix[1, 0], matrix[1, 1], matrix[1, 2]
    m20, m21, m22 = matrix[2, 0], matrix[2, 1], matrix[2, 2]
    for x in range(len(values) // 3):
        red, green, blue = values[3 * x], values[3 * x + 1], values[3 * x + 2]
        output[3 * x] = m00 * red + m01 * green + m02 * blue
        output[3 * x + 1] = m10 * red + m11 * green + m12 * blue
        output[3 * x + 2] = m20 * red + m21 * green + m22 * blue


@compile_kernel
def _decode_values(bits: np.ndarray, output: np.ndarray) -> None:
    for i in range(len(bits)):
        output[i] = decode_float16(bits[i])


@compile_kernel
def _sum_clipped_values(values: np.ndarray, max_value: float32) -> float:
    total = 0.0
    for start in range(0, len(values), BLOCK_SIZE):
        block, block_sum = values[start : start + BLOCK_SIZE], float32(0)
        for i in range(len(block)):
            block_sum += block[i] if block[i] < max_value else max_value
        total += np.float64(block_sum)
    return total


@compile_kernel
def _add_row_areas(rows: np.ndarray, output: np.ndarray) -> None:
    """Add to each row of `output` the mean of the `rows` that it covers. Both are [row count, values per row]."""
    step = len(rows) / len(output)
    for y in range(len(output)):
        top, bottom, output_row = y * step, (y + 1) * step, output[y]
        for source_y in range(int(top), min(math.ceil(bottom), len(rows))):
            weight, row = float32((min(source_y + 1, bottom) - max(source_y, top)) / step), rows[source_y]
            for i in range(len(row)):
                output_row[i] += weight * row[i]


@compile_kernel
def _add_layer_values(base: np.ndarray, gains: np.ndarray, layer: np.ndarray, matrix: np.ndarray) -> None:
    """`base` and `layer` are flat, with interleaved channels."""
    block_gains, transformed = np.empty(BLOCK_SIZE, float32), np.empty(BLOCK_SIZE, float32)
    for i in range(BLOCK_SIZE):
        block_gains[i] = gains[i % 3]
    for start in range(0, len(base), BLOCK_SIZE):
        base_block, layer_block = base[start : start + BLOCK_SIZE], layer[start : start + BLOCK_SIZE]
        transform_pixels(layer_block, matrix, transformed)
        for i in range(len(base_block)):
            value = transformed[i] if transformed[i] > float32(0) else float32(0)
            layer_block[i], base_block[i] = value, block_gains[i] * base_block[i] + value
