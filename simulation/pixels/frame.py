"""Conversion of 8-bit code values to a `HalfImage`, and the frame of a small picture, which is cropped on demand."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy import float32

from colorproc.coded_picture import CodedPicture, allocate_planes, convert_row
from colorproc.jit import compile_kernel
from simulation.pixels.crops import get_half_slices
from simulation.pixels.float16 import encode_float16
from simulation.pixels.half_image import MARGIN, HalfImage, allocate_texels


@dataclass(frozen=True)
class Frame:
    """All pixels of a small picture."""

    pixels: CodedPicture | HalfImage
    height: int
    width: int
    scales: tuple[float, ...]  # the `HalfImage.scale` that codes are converted with: for each half, then for the frame

    @property
    def byte_count(self) -> int:
        """The memory that the pixels take."""
        return (self.pixels.texels if isinstance(self.pixels, HalfImage) else self.pixels.codes).nbytes

    def to_half_image(self) -> HalfImage:
        """Return the full frame."""
        if isinstance(self.pixels, HalfImage):
            return self.pixels
        return convert_codes(self.pixels, slice(0, self.height), slice(0, self.width), self.scales[2])

    def crop_half(self, half: int) -> HalfImage:
        """Return half 0 or 1 at full size."""
        rows, columns = get_half_slices(self.height, self.width)[half]
        if isinstance(self.pixels, HalfImage):
            return self.pixels.crop_square(rows.start, columns.start, rows.stop - rows.start)
        return convert_codes(self.pixels, rows, columns, self.scales[half])

    def crop_square(self, top: int, left: int, side_length: int) -> HalfImage:
        """Return the same bits as `to_half_image().crop_square`, converting only that square."""
        if isinstance(self.pixels, HalfImage):
            return self.pixels.crop_square(top, left, side_length)
        rows, columns = slice(top, top + side_length), slice(left, left + side_length)
        return convert_codes(self.pixels, rows, columns, self.scales[2])


def convert_codes(
    picture: CodedPicture, rows: slice, columns: slice, scale: float, valid_rows: range | None = None
) -> HalfImage:
    """Return `rows` and `columns` of `picture`. If `valid_rows` is given, only those rows of the result are set."""
    codes, width = picture.codes[rows], columns.stop - columns.start
    texels, valid_rows = allocate_texels(len(codes), width), valid_rows or range(len(codes))
    _convert_rows(
        codes[valid_rows.start : valid_rows.stop],
        columns.start,
        picture.table,
        float32(1 / scale),
        allocate_planes(width),
        texels[valid_rows.start :],
    )
    return HalfImage(texels, scale)


@compile_kernel
def _convert_rows(
    codes: np.ndarray, left: int, table: np.ndarray, gain: float32, planes: np.ndarray, texels: np.ndarray
) -> None:
    """Write the XYZ values of `codes`, from column `left` on, times `gain` to `texels`, a `HalfImage.texels`."""
    width = texels.shape[1] // 3 - MARGIN
    x_plane, y_plane, z_plane = planes[0, 0], planes[0, 1], planes[0, 2]
    for y in range(len(codes)):
        convert_row(codes[y, 3 * left : 3 * (left + width)], table, planes)
        row = texels[y]
        for x in range(width):
            row[3 * x], row[3 * x + 1], row[3 * x + 2] = (
                encode_float16(gain * x_plane[x]),
                encode_float16(gain * y_plane[x]),
                encode_float16(gain * z_plane[x]),
            )
