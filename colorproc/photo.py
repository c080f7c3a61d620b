"""The `Photo` record that every reader returns, the supported file types, and the validation that readers share."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from colorproc.colour import XY
from colorproc.profile import CameraProfile

if TYPE_CHECKING:
    from colorproc.coded_picture import CodedPicture

RAW_SUFFIXES = frozenset({
    ".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".gpr", ".iiq", ".k25", ".kdc", ".mef",
    ".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw",
})  # fmt: skip
HDR_SUFFIXES = frozenset({".exr", ".hdr"})
PICTURE_FORMATS = {
    ".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".heic": "HEIC", ".heif": "HEIC", ".hif": "HEIC",
    ".tif": "TIFF", ".tiff": "TIFF", ".webp": "WebP", ".bmp": "BMP", ".jfif": "JPEG", ".jpe": "JPEG",
    ".mpo": "JPEG", ".avif": "AVIF", ".jxl": "JPEG XL",
}  # fmt: skip
PICTURE_SUFFIXES = frozenset(PICTURE_FORMATS)
WRITABLE_SUFFIXES = PICTURE_SUFFIXES - {".jxl"}  # imagecodecs cannot write a colour profile or Exif to a JPEG XL
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "AVIF": rb"....ftyp(avi[fs]|(mif1|msf1)(....){1,6}avi[fs])",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "HEIC": rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WebP": rb"RIFF....WEBP",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
}

# Large enough for a 24576 x 12288 panorama, a 200 MP phone photo and a 400 MP pixel-shift composite.
MAX_PIXELS = 500_000_000
MIN_SIDE = 22  # LibRaw's own lower limit


class UnusableImage(ValueError):
    """Raised for a file that cannot be decoded. The message gives the cause and remedy; callers add the file name."""


class MissingDecoderError(UnusableImage):
    """Raised if the library for a format is not installed. The cause is the installation, not the file."""


def create_truncated_error() -> UnusableImage:
    """Return the error for a file that ends before its pixel data does."""
    return UnusableImage("the file is truncated: its pixel data is incomplete; copy or download it again")


def create_corrupt_error(cause: str) -> UnusableImage:
    """Return the error for a file with invalid contents, which `cause` describes."""
    return UnusableImage(f"the file is corrupt or truncated: {cause}; copy or download it again")


def create_decode_error(cause: str) -> UnusableImage:
    """Return the error for a failure that either corruption or a valid file of an uncommon type can cause."""
    return UnusableImage(
        f"{cause}; if other programs open the file, convert it with Adobe DNG Converter, and otherwise copy it again"
    )


def create_unsupported_error(feature: str) -> UnusableImage:
    """Return the error for a valid file that uses `feature`, which the readers do not implement."""
    return UnusableImage(f"the file has {feature}; save it as a linear DNG with Adobe DNG Converter, or exclude it")


def detect_picture_format(data: bytes) -> str | None:
    """Return the format whose signature starts `data`, or None. Most RAW files have the TIFF signature too."""
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, data, re.DOTALL)), None)


def get_full_scale(dtype: np.dtype) -> int:
    """Return the value that represents white in `dtype`: 1 for floats, and the maximum for integers."""
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def check_not_empty(data: bytes) -> None:
    """Raise `UnusableImage` if `data` is empty or is a Git LFS pointer."""
    if not data:
        raise UnusableImage("the file is empty; copy or download it again")
    if data.startswith(b"version https://git-lfs"):
        raise UnusableImage("the file is a Git LFS pointer, not the picture; run `git lfs pull`")


def check_size(height: int, width: int) -> None:
    """Raise `UnusableImage` if a side is below `MIN_SIDE` or the area is above `MAX_PIXELS`.

    Readers call this with the size in a header, before they allocate the image.
    """
    if min(height, width) < MIN_SIDE:
        raise UnusableImage(
            f"the picture is only {width} x {height} pixels, and the minimum is {MIN_SIDE} per side; use the "
            "full-size original"
        )
    check_not_too_large(height, width)


def check_not_too_large(height: int, width: int) -> None:
    """Raise `UnusableImage` if `height` x `width` exceeds `MAX_PIXELS`."""
    if height * width > MAX_PIXELS:
        raise UnusableImage(
            f"the header specifies {width} x {height} pixels, over the limit of {MAX_PIXELS // 10**6} "
            "megapixels; if the file is not corrupt, save a smaller copy"
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Photo:
    """An image in linear XYZ that is not white balanced, with the capture metadata of its file."""

    xyz: np.ndarray
    """float32 HxWx3, upright and finite. In a RAW, the brightest grey that the sensor records has Y = 1."""
    clipped: np.ndarray | None = None
    """A bool HxW mask of saturated pixels. None for .exr, .hdr and float TIFFs, which never clip."""
    coded: CodedPicture | None = None
    """For an 8-bit picture, the code values that `xyz` was computed from."""
    white_xy: XY
    """The chromaticity of the scene illuminant."""
    white_estimated: bool = False
    """False only for a RAW that records an as-shot white."""
    exposure: float | None = None
    """Seconds x ISO / f-number² / 2^BaselineExposure, so `xyz / exposure` is scene luminance in one common unit."""
    profile: CameraProfile | None = None
    """A three-channel profile. None for four-colour sensors and for files that are not RAW."""
    camera: str = ""
    serial: str = ""
    taken_at: float | None = None
    """The capture time as a Unix timestamp, with the camera's clock interpreted as UTC."""
    focal_35mm: float | None = None
    iso: float | None = None
    noise_profile: tuple[tuple[float, float], ...] | None = None
    """(scale, offset) for each of three camera channels: a signal x in [0, 1] has variance scale * x + offset."""
    baseline_exposure: float = 0.0
    is_raw: bool = False
    approximate: bool = False
    """True for a display-referred picture, whose scene light is estimated by inverting a typical tone curve."""
    is_panorama: bool = False
    """True for a full equirectangular panorama; see `colorproc.readers.projection`."""
    latitudes_deg: tuple[float, float] = (-90.0, 90.0)
    """The minimum and maximum latitude of a panorama, excluding any hole at a pole."""
    notes: tuple[str, ...] = ()
    """User-facing descriptions of what the reader assumed or repaired."""
    decoding_revision: int = 0
    """Increases when a corrected reader gives other pixels for this file, however small the difference is.

    It is 1 if black point compensation, a PNG's cICP chunk or text Exif, or an ICC profile's HDR curve applied.
    """
