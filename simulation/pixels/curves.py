"""Applying a scalar function to an image through a lookup table, which is faster than evaluating powers per pixel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy import float32, int32, uint32, uint64

from colorproc.jit import compile_kernel
from simulation.pixels.float_image import BLOCK_SIZE, flatten_image, transform_pixels
from simulation.pixels.simd import intrinsic, load_vector, store_vector

Curve = Callable[[np.ndarray], np.ndarray]

# The table is indexed by the high bits of a float32, which gives 64 knots per octave from 2^-20 to 2^4.
_FRACTION_BITS = 17
_MIN_BITS = int(float32(2**-20).view(int32))
_MAX_BITS = int(float32(2**4).view(int32))
_KNOTS = np.arange(_MIN_BITS, _MAX_BITS + (2 << _FRACTION_BITS), 1 << _FRACTION_BITS, dtype=int32).view(float32)
_KNOTS[0] = 0  # so that black maps to exactly curve(0)
_NO_MATRIX = np.empty((0, 3), float32)
_LANE_COUNT = 8


def apply_curve(
    image: np.ndarray,
    curve: Curve,
    input_matrix: np.ndarray = _NO_MATRIX,
    output_matrix: np.ndarray = _NO_MATRIX,
    *,
    in_place: bool = False,
) -> np.ndarray:
    """Return `curve` of each value of `image` as float32, by linear interpolation. Its inputs are clipped to [0, 16].

    Args:
        image: An array of any shape, or HxWx3 if a matrix is passed.
        curve: A pure function, since its table is cached.
        input_matrix: A 3x3 matrix that is applied to each pixel before the curve, in the same pass.
        output_matrix: A 3x3 matrix that is applied after the curve.
        in_place: Overwrite and return `image`, which must be contiguous float32. That halves the memory traffic.
    """
    result = image if in_place else np.empty(image.shape, float32)
    input_matrix, output_matrix = (np.ascontiguousarray(matrix, float32) for matrix in (input_matrix, output_matrix))
    _map_pixels(flatten_image(image), _tabulate_curve(curve), input_matrix, output_matrix, result.reshape(-1))
    return result


@functools.lru_cache(16)
def _tabulate_curve(curve: Curve) -> np.ndarray:
    """Return each segment's first value and its slope: two float32 in one uint64, so that one load fetches both."""
    values = np.asarray(curve(_KNOTS), float32)
    segments = np.empty((len(values) - 1, 2), float32)
    segments[:, 0], segments[:, 1] = values[:-1], (values[1:] - values[:-1]) / (1 << _FRACTION_BITS)
    return segments.view(uint64).reshape(-1)


@intrinsic
def _interpolate_segments(typing_context: Any, segments: Any, indices: Any, start: Any, fractions: Any) -> Any:
    """Return value + slope * `fractions` for the `segments` at `indices[start : start + len(fractions)]`.

    It loads each segment straight into a register, which LLVM does not do for an equivalent loop.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        segment_data = context.make_array(segments)(context, builder, arguments[0]).data
        index_data = context.make_array(indices)(context, builder, arguments[1]).data
        lanes, lane_type = range(fractions.count), ir.IntType(32)
        pairs = ir.VectorType(ir.IntType(64), len(lanes))(None)
        for lane in lanes:
            index = builder.load(builder.gep(index_data, [builder.add(arguments[2], arguments[2].type(lane))]))
            segment = builder.load(builder.gep(segment_data, [builder.zext(index, ir.IntType(64))]))
            pairs = builder.insert_element(pairs, segment, lane_type(lane))
        floats = builder.bitcast(pairs, ir.VectorType(ir.FloatType(), 2 * len(lanes)))
        values, slopes = (
            builder.shuffle_vector(floats, floats, ir.VectorType(lane_type, len(lanes))([2 * i + field for i in lanes]))
            for field in (0, 1)
        )
        return builder.fadd(values, builder.fmul(slopes, arguments[3], flags=["contract"]), flags=["contract"])

    return fractions(segments, indices, types.intp, fractions), generate_code


@compile_kernel
def _map_pixels(
    values: np.ndarray, segments: np.ndarray, input_matrix: np.ndarray, output_matrix: np.ndarray, result: np.ndarray
) -> None:
    """`values` and `result` are flat, and may be the same array. An empty matrix is skipped."""
    buffer, fractions = np.empty(BLOCK_SIZE, float32), np.zeros(BLOCK_SIZE, float32)
    indices = np.zeros(BLOCK_SIZE, uint32)  # the last vector may extend past the last value
    value_bits, buffer_bits = values.view(int32), buffer.view(int32)  # a negative float32 is a negative int32 too
    for start in range(0, len(values), BLOCK_SIZE):
        count = min(BLOCK_SIZE, len(values) - start)
        bits, result_block = value_bits[start : start + count], result[start : start + count]
        if len(input_matrix):
            transform_pixels(values[start : start + count], input_matrix, buffer)
            bits = buffer_bits[:count]
        for i in range(count):
            offset = int32(min(max(bits[i], int32(_MIN_BITS)), int32(_MAX_BITS)) - int32(_MIN_BITS))
            indices[i] = offset >> _FRACTION_BITS
            fractions[i] = int32(offset & ((1 << _FRACTION_BITS) - 1))
        is_buffered = len(output_matrix) or count % _LANE_COUNT
        output = buffer if is_buffered else result_block
        for i in range(0, count, _LANE_COUNT):
            store_vector(output, i, _interpolate_segments(segments, indices, i, load_vector(fractions, i, _LANE_COUNT)))
        if len(output_matrix):
            transform_pixels(buffer[:count], output_matrix, result_block)
        elif is_buffered:
            for i in range(count):
                result_block[i] = buffer[i]
