"""Colour spaces of display-referred pictures: a transfer curve per channel, followed by a matrix to linear sRGB.

Little CMS is used to sample the curves and matrix of an ICC profile. Applying them as lookup tables is many times
faster than its own floating-point transform.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import imagecodecs
import numpy as np

from colorproc.colour import decode_srgb, xyz_to_srgb
from colorproc.primaries import REC709, REC2020, rgb_to_xyz

_NORMALISED_CODES = np.linspace(0, 1, 65536)
_SRGB_CURVE = decode_srgb(_NORMALISED_CODES)
_RELATIVE_COLORIMETRIC = 1
_ICC_DATE = slice(24, 36)
_ICC_TABLE_STEP = 15  # a divisor of 65535
_PROFILE_TOLERANCE = 2e-3  # profiles of one space differ by this much, due to rounding and their value of D50
_ADOBE_RGB = (0.64, 0.33, 0.21, 0.71, 0.15, 0.06, 0.3127, 0.3290)
# The code points of ITU-T H.273, which HEIF's nclx box and PNG's cICP chunk use.
H273_PRIMARIES = {
    5: (0.64, 0.33, 0.29, 0.60, 0.15, 0.06, 0.3127, 0.3290),
    6: (0.63, 0.34, 0.31, 0.595, 0.155, 0.07, 0.3127, 0.3290),
    9: REC2020,
    11: (0.68, 0.32, 0.265, 0.69, 0.15, 0.06, 0.314, 0.351),
    12: (0.68, 0.32, 0.265, 0.69, 0.15, 0.06, 0.3127, 0.3290),
}
_H273_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0}
_H273_PQ, _H273_HLG = 16, 18
_H273_REC2020, _H273_DISPLAY_P3 = 9, 12
# ITU-R BT.2408 puts diffuse white at 203 cd/m², which is 75% of the HLG signal.
_PQ_REFERENCE_WHITE = 203 / 10000
_HLG_REFERENCE_SIGNAL = 0.75
_HLG_SYSTEM_GAMMA = 1.2
_ICC_HEADER_BYTES = 128
_ICC_TAG_ENTRY = struct.Struct(">4sII")
_ICC_HDR_DESCRIPTION = re.compile(rb"(2020|2100|P3).*?(PQ|2084|HLG)")
_BLACK_POINT_COMPENSATION = 0x2000
_BLACK_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class ColourSpace:
    """An RGB colour space. The curves apply only to integer code values, since floats are already linear."""

    curves: np.ndarray
    """float32 3x65536: the linear value of each 16-bit code, for each channel."""
    to_srgb_matrix: np.ndarray
    icc: bytes | None
    """An equivalent RGB ICC profile. None if the file specifies no colour space, which implies sRGB."""
    hdr_curve: str | None = None
    """The name, "PQ" or "HLG", of the curve of an HDR space, which maps reference white to 1. It has no `icc`."""

    @classmethod
    def from_curves(cls, curves: np.ndarray, to_srgb_matrix: np.ndarray, icc: bytes | None) -> ColourSpace:
        """Create a colour space, snapping nearly sRGB or linear curves and a near-identity matrix to exact values."""
        for standard_curve in (_SRGB_CURVE, _NORMALISED_CODES):
            if np.allclose(curves, standard_curve, rtol=_PROFILE_TOLERANCE, atol=_PROFILE_TOLERANCE / 20):
                curves = standard_curve
        if np.allclose(to_srgb_matrix, np.eye(3), atol=_PROFILE_TOLERANCE):
            to_srgb_matrix = np.eye(3)
        return cls(
            np.broadcast_to(curves, (3, len(_NORMALISED_CODES))).astype(np.float32, order="C"), to_srgb_matrix, icc
        )

    @functools.cached_property
    def is_linear(self) -> bool:
        """Whether every transfer curve is the identity."""
        return bool((self.curves == _NORMALISED_CODES.astype(np.float32)).all())

    @functools.cached_property
    def is_srgb(self) -> bool:
        """Whether both the transfer curves and the primaries are those of sRGB."""
        return bool((self.curves == SRGB.curves).all()) and self._has_srgb_primaries

    def is_equivalent(self, other: ColourSpace) -> bool:
        """Return whether `other` has the same curves and primaries, apart from the rounding in a profile."""
        return np.allclose(self.curves, other.curves, atol=_PROFILE_TOLERANCE / 10) and np.allclose(
            self.to_srgb_matrix, other.to_srgb_matrix, atol=_PROFILE_TOLERANCE
        )

    @property
    def _has_srgb_primaries(self) -> bool:
        return np.array_equal(self.to_srgb_matrix, np.eye(3))

    def decode_curves(self, codes: np.ndarray) -> np.ndarray:
        """Convert HxWx3 code values to float32 linear RGB in this space's own primaries."""
        if codes.dtype.kind == "f":
            return codes.copy()
        if codes.dtype == np.uint8:
            return cv2.LUT(codes, np.ascontiguousarray(self.curves.T[None, ::257]))
        return _apply_channel_tables(self.curves, codes)

    def to_linear_srgb(self, codes: np.ndarray) -> np.ndarray:
        """Convert HxWx3 code values to float32 linear sRGB, without clipping."""
        linear = self.decode_curves(codes)
        return linear if self._has_srgb_primaries else cv2.transform(linear, self.to_srgb_matrix)

    def from_linear_srgb(self, linear: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Convert float32 HxWx3 linear sRGB to code values of `dtype`. Integers are clipped to the gamut."""
        native_rgb = linear if self._has_srgb_primaries else cv2.transform(linear, np.linalg.inv(self.to_srgb_matrix))
        if dtype.kind == "f":
            return native_rgb
        tables = _invert_curves(self, dtype)
        indices = np.sqrt(clip_to_unit_range(native_rgb))
        indices *= tables.shape[1] - 1
        if dtype == np.uint8:  # OpenCV's lookup is several times faster, but takes at most 16-bit indices
            return cv2.LUT(np.rint(indices, out=indices).astype(np.uint16), tables.T[None])
        return _apply_channel_tables(tables, np.rint(indices, out=indices).astype(np.int32))


SRGB = ColourSpace.from_curves(_SRGB_CURVE, np.eye(3), None)


def clip_to_unit_range(values: np.ndarray) -> np.ndarray:
    """Clip `values` to [0, 1], and replace NaN, which a float TIFF can contain, with 0."""
    clipped = values.clip(0, 1)
    clipped[np.isnan(clipped)] = 0
    return clipped


def create_rgb_space(chromaticities: Sequence[float], gamma: float | None) -> ColourSpace:
    """Create a colour space from its primaries and a power-law transfer curve.

    Args:
        chromaticities: Eight values: the x and y of red, green, blue and white.
        gamma: The decoding exponent, or None for the sRGB curve.
    """
    return _create_space_with_curve(chromaticities, _SRGB_CURVE if gamma is None else _NORMALISED_CODES**gamma)


def create_adobe_rgb_space() -> ColourSpace:
    """Create the Adobe RGB (1998) colour space."""
    return create_rgb_space(_ADOBE_RGB, 563 / 256)


def create_h273_space(primaries: int, transfer: int) -> ColourSpace:
    """Create the colour space for the ITU-T H.273 code points `primaries` and `transfer`."""
    return create_transfer_space(H273_PRIMARIES.get(primaries, REC709), transfer)


def create_transfer_space(chromaticities: Sequence[float], transfer: int) -> ColourSpace:
    """Create a colour space from its `chromaticities` and the ITU-T H.273 code point `transfer`.

    The video curves (BT.601, BT.709 and BT.2020) are treated as sRGB, which is how viewers display a still image.
    """
    if transfer == _H273_PQ:
        name, curve = "PQ", _decode_pq(_NORMALISED_CODES) / _PQ_REFERENCE_WHITE
    elif transfer == _H273_HLG:  # the system gamma is applied to each channel, which is exact for greys
        relative_light = _decode_hlg(_NORMALISED_CODES) / _decode_hlg(np.array(_HLG_REFERENCE_SIGNAL))
        name, curve = "HLG", relative_light**_HLG_SYSTEM_GAMMA
    else:
        return create_rgb_space(chromaticities, _H273_GAMMAS.get(transfer))
    return replace(ColourSpace.from_curves(curve, _compute_srgb_matrix(chromaticities), None), hdr_curve=name)


def detect_icc_hdr_space(icc: bytes) -> ColourSpace | None:
    """Return the PQ or HLG space that an ICC profile specifies by its cicp tag or else its description, or None.

    The curves and tables of such a profile are only a fallback for SDR displays, at an arbitrary scale.
    """
    if cicp := _read_icc_tag(icc, b"cicp")[8:10]:
        return create_h273_space(*cicp) if cicp[1:] and cicp[1] in (_H273_PQ, _H273_HLG) else None
    if match := _ICC_HDR_DESCRIPTION.search(_read_icc_tag(icc, b"desc")[:512].replace(b"\0", b"")):
        return create_h273_space(
            _H273_DISPLAY_P3 if match[1] == b"P3" else _H273_REC2020, _H273_HLG if match[2] == b"HLG" else _H273_PQ
        )
    return None


@functools.lru_cache(maxsize=8)
def has_raised_black(icc: bytes, model: str) -> bool:
    """Return whether black point compensation changes the darkest colour of a "gray", "rgb" or "cmyk" profile."""
    darkest = np.full({"gray": (1, 1), "rgb": (1, 1, 3), "cmyk": (1, 1, 4)}[model], 255 * (model == "cmyk"), np.uint8)
    plain, compensated = (_transform_colours(darkest, icc, model, flags) for flags in (0, _BLACK_POINT_COMPENSATION))
    return not np.allclose(plain, compensated, rtol=0, atol=_BLACK_TOLERANCE)


@functools.lru_cache(maxsize=8)
def create_icc_space(icc: bytes, model: str) -> ColourSpace | None:
    """Create a colour space from an ICC profile whose `model` is "gray" or "rgb".

    Returns:
        None if curves and a matrix cannot reproduce the profile, which is possible if it uses lookup tables.
    """
    ramp = _NORMALISED_CODES.astype(np.float32)[None]
    if model == "gray":
        return _create_space_with_curve(REC709, apply_icc(ramp, icc, model)[0, :, 1].clip(0, 1))
    to_srgb_matrix = apply_icc(np.eye(3, dtype=np.float32)[None], icc, model)[0].T.astype(float)
    greys = apply_icc(np.dstack([ramp] * 3), icc, model)[0]
    space = ColourSpace.from_curves(np.linalg.pinv(to_srgb_matrix) @ greys.T, to_srgb_matrix, icc)
    test_colours = np.random.default_rng(0).integers(0, 65536, (1, 64, 3), np.uint16)
    expected = apply_icc(test_colours / np.float32(65535), icc, model)
    return space if np.allclose(space.to_linear_srgb(test_colours), expected, atol=3 * _PROFILE_TOLERANCE) else None


def apply_icc(values: np.ndarray, icc: bytes, model: str) -> np.ndarray:
    """Convert "gray", "rgb" or "cmyk" `values` to unclipped float32 linear sRGB with the slow, general transform.

    The darkest colour of the device, such as ink on paper, is mapped to 0, as a viewer displays it.
    """
    return _transform_colours(values, icc, model, _BLACK_POINT_COMPENSATION if has_raised_black(icc, model) else 0)


def _transform_colours(values: np.ndarray, icc: bytes, model: str, flags: int) -> np.ndarray:
    linear_srgb_profile = _build_icc_profile(REC709, gamma=1.0)
    return imagecodecs.cms_transform(
        values,
        icc,
        linear_srgb_profile,
        colorspace=model,
        outcolorspace="rgb",
        outdtype=np.float32,
        intent=_RELATIVE_COLORIMETRIC,
        flags=flags,
    )


def _read_icc_tag(icc: bytes, signature: bytes) -> bytes:
    """Return the data of the tag `signature`, or b"" if the profile does not have it."""
    table_start = _ICC_HEADER_BYTES + 4
    tag_count = min(int.from_bytes(icc[_ICC_HEADER_BYTES:table_start]), (len(icc) - table_start) // _ICC_TAG_ENTRY.size)
    entries = (_ICC_TAG_ENTRY.unpack_from(icc, table_start + index * _ICC_TAG_ENTRY.size) for index in range(tag_count))
    return next((icc[offset : offset + size] for name, offset, size in entries if name == signature), b"")


def _decode_pq(signal: np.ndarray) -> np.ndarray:
    """Apply the PQ EOTF of ITU-R BT.2100. A result of 1 is 10,000 cd/m²."""
    powered = signal ** (32 / 2523)
    return (np.maximum(powered - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * powered)) ** (8192 / 1305)


def _decode_hlg(signal: np.ndarray) -> np.ndarray:
    """Apply the inverse HLG OETF of ITU-R BT.2100."""
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)


def _compute_srgb_matrix(chromaticities: Sequence[float]) -> np.ndarray:
    return xyz_to_srgb((chromaticities[6], chromaticities[7])) @ rgb_to_xyz(chromaticities)


def _create_space_with_curve(chromaticities: Sequence[float], curve: np.ndarray) -> ColourSpace:
    to_srgb_matrix = _compute_srgb_matrix(chromaticities)
    if np.allclose(curve, _NORMALISED_CODES, atol=1e-6):  # a tabulated curve would clip floats at 1
        return ColourSpace.from_curves(curve, to_srgb_matrix, _build_icc_profile(chromaticities, gamma=1.0))
    table = np.rint(curve[::_ICC_TABLE_STEP] * 65535).astype(np.uint16)
    return ColourSpace.from_curves(curve, to_srgb_matrix, _build_icc_profile(chromaticities, transferfunction=table))


def _build_icc_profile(chromaticities: Sequence[float], **curve_options: Any) -> bytes:
    *primaries, white = ((x, y, 1.0) for x, y in np.reshape(chromaticities, (4, 2)).tolist())
    profile = bytearray(imagecodecs.cms_profile("rgb", whitepoint=white, primaries=sum(primaries, ()), **curve_options))
    profile[_ICC_DATE] = np.array([2000, 1, 1, 0, 0, 0], ">u2").tobytes()  # a fixed date makes output reproducible
    return bytes(profile)


@functools.lru_cache(maxsize=2)
def _invert_curves(space: ColourSpace, dtype: np.dtype) -> np.ndarray:
    """Return a table per channel from the square root of a linear value to its code value.

    The tables are dense enough for every code value to round-trip.
    """
    max_code = np.iinfo(dtype).max
    linear = np.linspace(0, 1, 32 * (max_code + 1) if max_code > 255 else 65536) ** 2
    monotonic_curves = np.maximum.accumulate(space.curves, axis=1)
    tables = [np.rint(np.interp(linear, curve, _NORMALISED_CODES) * max_code) for curve in monotonic_curves]
    return np.array(tables, dtype, order="F" if dtype == np.uint8 else "C")  # OpenCV needs interleaved channels


def _apply_channel_tables(tables: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Look up each channel of the HxWx3 `indices` in the corresponding row of `tables`."""
    row_offsets = np.tile(np.arange(3) * tables.shape[1], (indices.shape[1], 1))
    return tables.take(indices + row_offsets)
