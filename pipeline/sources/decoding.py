"""Decoding the bytes of one file into its metadata and the parts of its cache entry."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from colorproc.colour import encode_srgb, xyz_to_srgb
from colorproc.develop import develop
from colorproc.photo import MissingDecoderError, Photo, UnusableImage
from pipeline.sources.cache import DecodeResult, get_panorama_level_shapes, list_viewable_levels
from pipeline.sources.cache_layout import list_grids
from pipeline.sources.near_duplicates.keypoints import compute_keypoints
from pipeline.sources.near_duplicates.signature import FINE_GRID_SIZE, compute_median, compute_signature
from pipeline.sources.source import ImageMetadata
from pipeline.sources.tile_codec import encode_tile
from simulation.night_detection import NIGHT_PANORAMA_WIDTH, is_night
from simulation.pixels.crops import SEARCH_SIZE, get_half_slices
from simulation.pixels.frame import convert_codes
from simulation.pixels.half_image import HalfImage
from simulation.pixels.mip_selection import select_mip_level
from simulation.pose import POSE_SIDE, estimate_pose

_MAX_COPIED_VALUES = 1 << 24
_SAMPLE_GRID_SIZE = 256  # statistics are computed on a grid with this many rows and columns
_COARSE_GRID_SIZE = 48  # for the pixel moments of sources other than RAW files, which set no threshold


def decode(data: bytes, name: str, estimate_optional_pose: bool = False) -> tuple[DecodeResult, list[np.ndarray]]:
    """Return the decode result and the pixel parts of the file with the content `data` and the file name `name`.

    An unusable file has a skip reason and no parts. A black frame has a skip reason but is still decoded, because a
    dataset of format 1 may have used it.

    Args:
        estimate_optional_pose: Whether to estimate the pose of a small picture that has no focal length. This takes
            longer than everything else, and can only confirm a level pitch, which is assumed anyway.

    Raises:
        MissingDecoderError: If the library for the file's format is not installed.
    """
    try:
        return _decode_image(data, name, estimate_optional_pose, allow_black=False)
    except MissingDecoderError:
        raise
    except UnusableImage as error:
        reason = str(error)
    try:
        decoded, parts = _decode_image(data, name, estimate_optional_pose, allow_black=True)
    except UnusableImage:
        return DecodeResult(reason=reason), []
    return replace(decoded, reason=reason), parts


def decode_with_pose(data: bytes, name: str) -> tuple[DecodeResult, list[np.ndarray]]:
    """Decode a file like `decode`, and estimate its pose even if that is optional."""
    return decode(data, name, estimate_optional_pose=True)


def _decode_image(
    data: bytes, name: str, estimate_optional_pose: bool, allow_black: bool
) -> tuple[DecodeResult, list[np.ndarray]]:
    photo = develop(data, name, allow_black=allow_black)
    metadata = _extract_metadata(photo)
    if photo.is_panorama:
        image = HalfImage.from_float(photo.xyz)
        del photo  # the float32 image takes twice the memory of everything that follows
        return _build_panorama_entry(image, metadata)
    crops = get_half_slices(metadata.height, metadata.width)
    left_clipped_fraction, right_clipped_fraction = (
        0.0 if photo.clipped is None else np.count_nonzero(photo.clipped[crop]) / metadata.crop_side**2
        for crop in crops
    )
    metadata = replace(metadata, clipped=(float(left_clipped_fraction), float(right_clipped_fraction)))
    is_pose_optional = metadata.is_small_picture and not photo.focal_35mm
    is_pose_omitted = is_pose_optional and not estimate_optional_pose
    if not is_pose_omitted and (pose := estimate_pose(_downscale_for_pose(photo), photo.focal_35mm)):
        metadata = replace(metadata, pitch=float(pose.pitch_deg), roll=float(pose.roll_deg))
    decoded, parts = _build_photo_entry(photo, metadata)
    return replace(decoded, is_pose_optional=is_pose_optional, is_pose_omitted=is_pose_omitted), parts


def _build_photo_entry(photo: Photo, metadata: ImageMetadata) -> tuple[DecodeResult, list[np.ndarray]]:
    """Encode a small picture's frame, or any other photo's halves. An 8-bit picture keeps its code values."""
    crops, coded = get_half_slices(metadata.height, metadata.width), photo.coded
    if coded is None and metadata.is_small_picture:
        frame = HalfImage.from_float(photo.xyz)
        return encode_images(DecodeResult(metadata, scales=(frame.scale,)), [frame.texels])
    if coded is None:
        halves = [HalfImage.from_float(photo.xyz[crop]) for crop in crops]
        decoded = DecodeResult(metadata, scales=tuple(half.scale for half in halves))
        full_images = [half.texels for half in halves]
    else:
        scales = [_compute_scale(photo.xyz[crop]) for crop in crops]
        decoded = DecodeResult(metadata, scales=tuple(scales), code_table=base64.b64encode(coded.table.data).decode())
        if metadata.is_small_picture:
            return encode_images(replace(decoded, scales=(*scales, _compute_scale(photo.xyz))), [coded.codes])
        halves = [convert_codes(coded, *crop, scale) for crop, scale in zip(crops, scales, strict=True)]
        full_images = [coded.codes[rows, 3 * columns.start : 3 * columns.stop].copy() for rows, columns in crops]
    return encode_images(decoded, [*(half.resize_to(SEARCH_SIZE, SEARCH_SIZE).texels for half in halves), *full_images])


def _compute_scale(xyz: np.ndarray) -> float:
    """Return the scale of `HalfImage.from_float(xyz)` for non-negative values, without converting them."""
    return HalfImage.from_float(np.full((1, 1, 3), xyz.max())).scale


def encode_images(decoded: DecodeResult, images: Sequence[np.ndarray]) -> tuple[DecodeResult, list[np.ndarray]]:
    """Return `decoded` with its part sizes, and the parts that store `images`, one for each grid of `list_grids`."""
    assert decoded.facts
    parts = [
        encode_tile(image, *grid.get_tile(part))
        for image, grid in zip(images, list_grids(decoded.facts), strict=True)
        for part in grid.parts
    ]
    return replace(decoded, part_sizes=tuple(map(len, parts))), parts


def _build_panorama_entry(image: HalfImage, metadata: ImageMetadata) -> tuple[DecodeResult, list[np.ndarray]]:
    """Build the mip levels of a panorama, and add its night flag and view level to `metadata`."""
    downscaled = image.resize_to(NIGHT_PANORAMA_WIDTH // 2, NIGHT_PANORAMA_WIDTH).to_float()
    levels = [image.resize_to(height, width) for height, width in get_panorama_level_shapes(metadata)]
    viewable_images = [levels[level] for level in list_viewable_levels(metadata)]
    metadata = replace(
        metadata,
        looks_like_night=is_night(np.ascontiguousarray(downscaled[..., 1])),
        view_turn=select_mip_level(viewable_images, xyz_to_srgb(metadata.white_xy)).width,
    )
    return encode_images(DecodeResult(metadata, scales=(image.scale,)), [level.texels for level in levels])


def _extract_metadata(photo: Photo) -> ImageMetadata:
    """Return the metadata and pixel statistics of `photo`. Raise UnusableImage if it is black."""
    luminances = _sample_pixels(photo, photo.xyz[..., 1], _SAMPLE_GRID_SIZE)
    positive_luminances = luminances[luminances > 0]
    if not positive_luminances.size:
        raise UnusableImage("the picture is black (no sampled pixel has a positive luminance); exclude it")
    sampled_xyz = _sample_pixels(photo, photo.xyz, _SAMPLE_GRID_SIZE if photo.is_raw else _COARSE_GRID_SIZE)
    to_srgb = xyz_to_srgb(photo.white_xy)
    srgb = encode_srgb(np.clip(sampled_xyz.reshape(-1, 3) @ to_srgb.T * 2**photo.baseline_exposure, 0, 1))
    capture_fields = ("is_raw", "is_panorama", "camera", "serial", "taken_at", "exposure", "baseline_exposure", "iso")
    image_fields = ("noise_profile", "white_xy", "white_estimated", "latitudes_deg", "notes", "approximate")
    fine_grid = _downscale_for_signature(photo)
    return ImageMetadata(
        height=photo.xyz.shape[0],
        width=photo.xyz.shape[1],
        profile=photo.profile.to_json() if photo.profile else None,
        decoding_revision=photo.decoding_revision,
        signature=compute_signature(fine_grid, photo.is_panorama),
        keypoints=compute_keypoints(fine_grid, photo.xyz.shape[1] / photo.xyz.shape[0]),
        median_y=float(compute_median(positive_luminances)),
        mean_y=float(positive_luminances.mean()),
        pixel_moments=(float(srgb.mean()), float(np.square(srgb).mean())),
        **{name: getattr(photo, name) for name in capture_fields + image_fields},
    )


def _sample_pixels(photo: Photo, image: np.ndarray, grid_size: int) -> np.ndarray:
    """Sample `image`, some channels of `photo`, on a grid that is uniform in area, or in a panorama's solid angle."""
    height, width = photo.xyz.shape[:2]
    rows = columns = (np.arange(grid_size) + 0.5) / grid_size
    if photo.is_panorama:
        min_sine, max_sine = np.sin(np.radians(photo.latitudes_deg))
        rows = 0.5 - np.arcsin(min_sine + (max_sine - min_sine) * rows) / np.pi
    return image[(rows * height).astype(int)].take((columns * width).astype(int), axis=1)


def _downscale_for_signature(photo: Photo) -> np.ndarray:
    """Return the luminance of `photo` on the fine grid. Selecting that channel first would copy a large image."""
    size = FINE_GRID_SIZE, FINE_GRID_SIZE
    if photo.xyz.size <= _MAX_COPIED_VALUES:
        return cv2.resize(cv2.extractChannel(photo.xyz, 1), size, interpolation=cv2.INTER_AREA)
    return cv2.extractChannel(cv2.resize(photo.xyz, size, interpolation=cv2.INTER_AREA), 1)


def _downscale_for_pose(photo: Photo) -> np.ndarray:
    """Return the luminance of `photo`, downscaled so that its long side is at most `POSE_SIDE`."""
    height, width = photo.xyz.shape[:2]
    # Two input pixels per output pixel are enough to detect straight lines.
    step = max(max(height, width) // (2 * POSE_SIDE), 1)
    scale = min(POSE_SIDE / max(height, width), 1)
    image = HalfImage.from_float(photo.xyz[::step, ::step])
    return np.ascontiguousarray(image.resize_to(max(round(height * scale), 1), round(width * scale)).to_float()[..., 1])
