"""8-bit pictures as their code values, and the compiled conversion of those values to scene XYZ."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy import float32, int32

from colorproc.jit import compile_inline, compile_kernel

_CODE_COUNT = 256
_MATRIX_IN, _MATRIX_OUT, _SHOULDER_COLUMN, TABLE_COLUMNS = (
    _CODE_COUNT,
    _CODE_COUNT + 3,
    _CODE_COUNT + 6,
    _CODE_COUNT + 7,
)
_ROW_ALIGNMENT = 64  # pixels; a loop over a multiple of this has no scalar remainder, which might round differently
_INVERSE_CUBE_ROOT_BITS = 0x54A2FA8C  # minus a third of the bits of x, this gives the bits of x^(-1/3) to within 4%


@dataclass(frozen=True, eq=False)
class CodedPicture:
    """An 8-bit picture with the parameters of `display_to_scene_xyz`, in a quarter of the memory of its XYZ values."""

    codes: np.ndarray
    """uint8 [height, 3 * width], C-contiguous and read-only."""
    table: np.ndarray
    """float32 [3, TABLE_COLUMNS], read-only. A row has one channel's linear value for each code, its rows of the
    matrices to and from the tone curve's primaries, and the tone curve's shoulder."""

    def __post_init__(self) -> None:
        self.codes.flags.writeable = self.table.flags.writeable = False  # numba compiles separately for writable arrays

    @classmethod
    def from_codes(
        cls, codes: np.ndarray, curves: np.ndarray, to_curve_rgb: np.ndarray, to_xyz: np.ndarray, shoulder: float
    ) -> CodedPicture:
        """Create a picture from HxWx3 `codes`, their linear values `curves`, [3, 256], and the rest of `table`."""
        table = np.column_stack([curves, to_curve_rgb, to_xyz, [shoulder] * 3])
        return cls(np.ascontiguousarray(codes).reshape(len(codes), -1), np.ascontiguousarray(table, float32))

    def to_xyz(self) -> np.ndarray:
        """Return the scene XYZ values as HxWx3 float32."""
        xyz = np.empty(self.codes.shape, float32)
        _convert_rows(self.codes, self.table, allocate_planes(self.codes.shape[1] // 3), xyz)
        return xyz.reshape(len(xyz), -1, 3)


def allocate_planes(width: int) -> np.ndarray:
    """Return the buffer that `convert_row` needs for rows of `width` pixels."""
    return np.zeros((2, 3, -(-width // _ROW_ALIGNMENT) * _ROW_ALIGNMENT), float32)


@compile_inline
def convert_row(codes: np.ndarray, table: np.ndarray, planes: np.ndarray) -> None:
    """Write the XYZ values of the interleaved `codes` to `planes[0]`. They do not depend on a pixel's position."""
    red, green, blue = planes[0, 0], planes[0, 1], planes[0, 2]
    red_curve, green_curve, blue_curve = table[0], table[1], table[2]
    for x in range(len(codes) // 3):
        red[x], green[x], blue[x] = red_curve[codes[3 * x]], green_curve[codes[3 * x + 1]], blue_curve[codes[3 * x + 2]]
    _apply_matrix(planes[0], table, _MATRIX_IN, planes[1])
    for channel in range(3):
        _invert_tone_curve(planes[1, channel], table[channel, _SHOULDER_COLUMN])
    _apply_matrix(planes[1], table, _MATRIX_OUT, planes[0])


@compile_inline
def _apply_matrix(planes: np.ndarray, table: np.ndarray, column: int, output: np.ndarray) -> None:
    first, second, third = planes[0], planes[1], planes[2]
    for channel in range(3):
        a, b, c = table[channel, column], table[channel, column + 1], table[channel, column + 2]
        values = output[channel]
        for i in range(len(values)):
            values[i] = a * first[i] + b * second[i] + c * third[i]


@compile_inline
def _invert_tone_curve(values: np.ndarray, shoulder: float32) -> None:
    """Apply `invert_tone_curve` in place. Its power of 2/3 is computed by iteration, since `pow` does not vectorise."""
    zero, one, third = float32(0), float32(1), float32(1 / 3)
    for i in range(len(values)):
        display = values[i] if values[i] > zero else zero
        display = display if display < one else one
        values[i] = shoulder * display / (one + shoulder - display)
    for i in range(len(values)):
        base = float32(values[i] + float32(1e-20))
        root = int32(float32(_INVERSE_CUBE_ROOT_BITS) - third * float32(base.view(int32))).view(float32)
        error = one - base * root * root * root
        root += root * error * (third + error * (float32(2 / 9) + error * float32(14 / 81)))
        root += root * (one - base * root * root * root) * third
        values[i] *= root


@compile_kernel
def _convert_rows(codes: np.ndarray, table: np.ndarray, planes: np.ndarray, xyz: np.ndarray) -> None:
    """Write the XYZ values of `codes` to `xyz`. Both are [height, 3 * width]."""
    x_plane, y_plane, z_plane = planes[0, 0], planes[0, 1], planes[0, 2]
    for y in range(len(codes)):
        convert_row(codes[y], table, planes)
        row = xyz[y]
        for x in range(len(row) // 3):
            row[3 * x], row[3 * x + 1], row[3 * x + 2] = x_plane[x], y_plane[x], z_plane[x]
