"""Approximate the scene-linear light of a display-referred picture or an output-referred DNG."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import cv2
import numpy as np

from colorproc.codecs.space import SRGB, ColourSpace
from colorproc.colour import D65_XY, XY, xyz_to_srgb
from colorproc.metadata.exif import read_shot
from colorproc.photo import Photo, check_size, detect_picture_format, get_full_scale
from colorproc.picture import Picture, read_picture
from colorproc.readers.black_frame import check_not_black, is_clearly_lit, subsample_image
from colorproc.readers.hdr import create_hdr_photo
from colorproc.readers.projection import is_spherical, is_tagged_panorama
from colorproc.tone_curve import SHOULDER, SRGB_TO_CURVE_RGB, invert_tone_curve

if TYPE_CHECKING:
    from colorproc.coded_picture import CodedPicture

_SRGB_TO_XYZ = np.linalg.inv(xyz_to_srgb(D65_XY))
_CURVE_RGB_TO_XYZ = np.linalg.inv(SRGB_TO_CURVE_RGB @ xyz_to_srgb(D65_XY))
_CLIPPING_THRESHOLD = 254 / 255  # JPEG rounding can leave saturated areas one code value below white
_BAND_ROWS = 16
_TONE_CURVE_NOTE = "a display-referred picture: a typical tone curve was inverted"
_UNTAGGED_TIFF_NOTE = "a 16-bit TIFF with no profile: sRGB was assumed; if it is linear, embed a linear profile"


def read_display_referred(data: bytes, allow_black: bool) -> Photo:
    """Develop a picture file. The result is approximate unless it has linear floats, or is a linear 16-bit TIFF.

    Raises:
        UnusableImage: If the file cannot be decoded, is too small, is a partial panorama, or is black and
            `allow_black` is false.
    """
    full_picture = read_picture(data, allow_hdr=True)
    check_size(*full_picture.codes.shape[:2])
    picture, notes = _crop_to_opaque(full_picture)
    shot = read_shot(picture.exif, sensor_width=0).scale_for_crop(
        max(picture.codes.shape[:2]) / max(full_picture.codes.shape[:2])
    )
    is_tagged = is_tagged_panorama(picture.xmp, picture.codes)
    is_opaque = full_picture.alpha is None
    if picture.codes.dtype.kind == "f":  # as in an .exr, the scale is arbitrary and nothing clips
        photo = create_hdr_photo(
            picture.codes,
            _SRGB_TO_XYZ @ picture.space.to_srgb_matrix,
            is_panorama=None if is_opaque and not is_tagged else is_tagged,
        )
    else:
        is_16_bit_tiff = detect_picture_format(data) == "TIFF" and picture.codes.dtype == np.uint16
        if is_16_bit_tiff and picture.space is SRGB and not picture.notes:
            notes.append(_UNTAGGED_TIFF_NOTE)
        if not allow_black:
            _check_picture_not_black(picture)
        photo = _create_photo_from_codes(picture, is_linear=is_16_bit_tiff and picture.space.is_linear)
        is_panorama = is_tagged or (is_opaque and is_spherical(photo.xyz))
        photo = replace(photo, is_panorama=is_panorama, exposure=shot.compute_exposure(0.0), iso=shot.iso)
    return replace(
        photo,
        camera=shot.camera,
        serial=shot.serial,
        taken_at=shot.taken_at,
        focal_35mm=shot.focal_35mm,
        notes=(*picture.notes, *notes, *photo.notes),
        decoding_revision=picture.decoding_revision,
    )


def restore_scene_light(photo: Photo) -> Photo:
    """Invert the tone curve of an output-referred DNG that was developed as a RAW. Modifies `photo.xyz` in place."""
    gain = 2**photo.baseline_exposure
    to_display = gain * xyz_to_srgb(photo.white_xy)
    for top in range(0, len(photo.xyz), _BAND_ROWS):
        band = photo.xyz[top : top + _BAND_ROWS]
        band[:] = display_to_scene_xyz(cv2.transform(band, to_display), photo.white_xy)
    return replace(
        photo,
        exposure=photo.exposure and photo.exposure * gain,
        baseline_exposure=0.0,
        profile=None,
        noise_profile=None,
        is_raw=False,
        approximate=True,
        notes=(*photo.notes, _TONE_CURVE_NOTE),
    )


def _check_picture_not_black(picture: Picture) -> None:
    codes = subsample_image(picture.codes)
    green_curve = picture.space.curves[1, :: 65535 // get_full_scale(codes.dtype)]
    if not is_clearly_lit(green_curve.take(codes[..., 1])):
        check_not_black(picture.space.decode_curves(codes).max(axis=2))


def create_coded_picture(codes: np.ndarray, space: ColourSpace) -> CodedPicture:
    """Return the HxWx3 uint8 `codes` of `space`, with the parameters that convert them to scene XYZ."""
    from colorproc.coded_picture import CodedPicture  # lazy: numba is slow to import

    to_curve_rgb = SRGB_TO_CURVE_RGB @ space.to_srgb_matrix
    return CodedPicture.from_codes(codes, space.curves[:, ::257], to_curve_rgb, _CURVE_RGB_TO_XYZ, SHOULDER)


def _create_photo_from_codes(picture: Picture, is_linear: bool) -> Photo:
    is_coded = picture.codes.dtype == np.uint8 and not picture.space.hdr_curve
    coded = create_coded_picture(picture.codes, picture.space) if is_coded else None
    max_unclipped_code = round(_CLIPPING_THRESHOLD * get_full_scale(picture.codes.dtype)) - 1
    return Photo(
        xyz=coded.to_xyz() if coded else _convert_to_xyz(picture, is_linear),
        coded=coded,
        clipped=cv2.inRange(picture.codes, np.zeros(3), np.full(3, float(max_unclipped_code))) == 0,
        white_xy=D65_XY,  # the picture is already white balanced, so its white point represents the illuminant
        white_estimated=True,
        approximate=not is_linear,
        notes=() if is_linear else (_TONE_CURVE_NOTE,),
    )


def _convert_to_xyz(picture: Picture, is_linear: bool) -> np.ndarray:
    xyz = np.empty(picture.codes.shape, np.float32)
    for top in range(0, len(xyz), _BAND_ROWS):
        display_rgb = picture.to_linear(slice(top, top + _BAND_ROWS))
        xyz[top : top + _BAND_ROWS] = (
            cv2.transform(display_rgb, _SRGB_TO_XYZ)
            if is_linear
            else display_to_scene_xyz(display_rgb, D65_XY, is_hdr=bool(picture.space.hdr_curve))
        )
    return xyz


def display_to_scene_xyz(display_rgb: np.ndarray, white_xy: XY, is_hdr: bool = False) -> np.ndarray:
    """Convert display-linear sRGB to scene XYZ. White is unchanged, and middle grey maps from 0.18 to 0.12.

    With `is_hdr`, values above white are also unchanged.
    """
    curve_rgb = cv2.transform(display_rgb, SRGB_TO_CURVE_RGB)
    scene = invert_tone_curve(curve_rgb)
    if is_hdr:
        scene = np.where(curve_rgb > 1, curve_rgb, scene)
    return cv2.transform(scene, np.linalg.inv(SRGB_TO_CURVE_RGB @ xyz_to_srgb(white_xy)))


def _crop_to_opaque(picture: Picture) -> tuple[Picture, list[str]]:
    if picture.alpha is None:
        return picture, []
    from colorproc.readers.alpha_crop import CROP_NOTE, find_largest_rectangle, is_opaque

    codes = np.ascontiguousarray(picture.codes[find_largest_rectangle(is_opaque(picture.alpha))])
    return replace(picture, codes=codes, alpha=None), [CROP_NOTE]
