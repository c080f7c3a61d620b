"""Func. 1 on two arrays, using the same kernels and checks as dataset generation."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TypedDict

import cv2
import numpy as np

from colorproc.colour import D50_XY, D65_XY, XY, xyz_to_srgb
from colorproc.picture import Picture
from colorproc.profile import GENERIC_PROFILE
from colorproc.readers.display_referred import display_to_scene_xyz
from colorproc.white_balance import WhiteBalance, WhiteBalancer, read_packaged_weights
from cull.geometry import create_ray_check
from cull.mixtures import MixtureFilter, compute_capture_matrix
from pipeline.core.errors import GlassworkError
from pipeline.core.hashing import draw_uniforms
from pipeline.kinds.reflection.cameras import get_fixed_balance
from pipeline.kinds.reflection.candidates import sample_picture_gain
from pipeline.kinds.reflection.settings import ReflectionSettings
from simulation.glass import Glass, Pane
from simulation.glass_sampling import DRAWS, sample_glass, scale_to_span
from simulation.mixture import Mixture, MixtureSource, as_image, render_layers
from simulation.pixels.crops import SEARCH_SIZE, FlatCrop
from simulation.pixels.half_image import HalfImage, allocate_texels

_BAND_PIXELS = 1 << 16  # few enough for a band's temporary arrays to stay in the CPU cache
_GLASS_ATTEMPT_COUNT = 64
_MIN_MEAN_LUMINANCE = 1e-6  # keeps the gain of a black image finite


class SimulationResult(TypedDict):
    """The layers and measurements that `glasswork.simulate` returns."""

    m: np.ndarray
    t: np.ndarray
    r: np.ndarray
    kept: bool
    verdict: str  # "kept", or the reason for which dataset generation would reject the sample
    ssim_mean: float
    ssim_std: float
    reflection_share: float


def simulate_layers(
    behind: np.ndarray, facing: np.ndarray, seed: int, settings: ReflectionSettings
) -> SimulationResult:
    """Return the linear layers of `glasswork.simulate` as float16. The images are HxWx3: linear float32 or sRGB uint8.

    A uint8 image is treated as dataset generation treats a picture without exposure tags.

    Raises:
        GlassworkError: If no sampled pane fills the view.
    """
    height, width = behind.shape[:2]
    white_xy = D65_XY if settings.physics.white_balance else D50_XY
    scenes = [_to_scene(image, white_xy) for image in (behind, _crop_to_aspect_ratio(facing, height, width))]
    images = [scene.resize_to(height, width) for scene, _ in scenes]
    uniform = dict(zip(DRAWS, draw_uniforms(seed, 0, 0, _GLASS_ATTEMPT_COUNT, len(DRAWS)), strict=True))
    glass = _sample_valid_glass(uniform, settings)
    keeps_exposure = behind.dtype == np.uint8
    if keeps_exposure or facing.dtype == np.uint8:
        mean = np.maximum([luminance for _, luminance in scenes], _MIN_MEAN_LUMINANCE)
        gain = float(sample_picture_gain(settings, uniform["r_level"], 1.0, mean)[0])
        images[1] = replace(images[1], scale=images[1].scale * gain)

    # The checks run at 256², as they do in dataset generation.
    t_source, r_source = (
        MixtureSource(FlatCrop(image.resize_to(SEARCH_SIZE, SEARCH_SIZE)), 1.0, False) for image in images
    )
    pane = Pane.from_glass(glass, is_uniform=not settings.physics.fresnel)
    mixture = Mixture(
        t_source, r_source, pane, glass.blur, xyz_to_srgb(white_xy), settings.exposure, settings.physics, keeps_exposure
    )
    white_balance = (
        _estimate_white_balance(mixture.get_xyz_planes())
        if settings.physics.white_balance and not keeps_exposure
        else get_fixed_balance(white_xy)
    )
    result = MixtureFilter.from_moments(settings.cull, []).evaluate_candidate(mixture, white_xy, white_balance)

    # The kernels require square images, so a rectangle is mirror-padded to a square and cropped afterwards.
    side_length = max(height, width)
    top = (side_length - height) // 2
    left = (side_length - width) // 2
    t_square, r_square = (_pad_to_square(image, top, left, side_length) for image in images)
    to_srgb_matrix = compute_capture_matrix(result.exposure, result.white_balance.xyz_to_xyz_d50)
    layer_bits = render_layers(t_square, r_square, glass, to_srgb_matrix, settings.physics, range(top, top + height))
    m, t, r = (as_image(layer)[:, left : left + width] for layer in layer_bits)
    return SimulationResult(
        m=m,
        t=t,
        r=r,
        kept=result.rejection is None,
        verdict=result.rejection.reason if result.rejection else "kept",
        ssim_mean=result.ssim_mean,
        ssim_std=result.ssim_std,
        reflection_share=result.reflection_share,
    )


def _to_scene(image: np.ndarray, white_xy: XY) -> tuple[HalfImage, float]:
    """Return `image` as scene XYZ, and its mean luminance."""
    if image.dtype == np.uint8:
        xyz, row_count = np.empty(image.shape, np.float32), _BAND_PIXELS // image.shape[1]
        for top in range(0, len(image), row_count):
            rows = slice(top, top + row_count)
            xyz[rows] = display_to_scene_xyz(Picture(image).to_linear(rows), white_xy)
    else:
        xyz = image @ np.linalg.inv(xyz_to_srgb(white_xy)).astype(np.float32).T
    return HalfImage.from_float(xyz), cv2.mean(xyz)[1]


def _crop_to_aspect_ratio(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the largest centred crop of `image` that has the aspect ratio of `height` x `width`."""
    scale = min(image.shape[0] / height, image.shape[1] / width)
    crop_height = max(round(height * scale), 1)
    crop_width = max(round(width * scale), 1)
    top = (image.shape[0] - crop_height) // 2
    left = (image.shape[1] - crop_width) // 2
    return image[top : top + crop_height, left : left + crop_width]


def _pad_to_square(image: HalfImage, top: int, left: int, side_length: int) -> HalfImage:
    """Return `image` mirror-padded to a square, in which its top-left pixel is at (`top`, `left`)."""
    if image.height == image.width:
        return image
    pixels = image.texels[:-1, : 3 * image.width].reshape(image.height, image.width, 3)
    bottom, right = side_length - image.height - top, side_length - image.width - left
    padded = cv2.copyMakeBorder(pixels, top, bottom, left, right, cv2.BORDER_REFLECT | cv2.BORDER_ISOLATED)
    texels = allocate_texels(side_length, side_length)
    texels[:-1, : 3 * side_length] = padded.reshape(side_length, -1)
    return HalfImage(texels, image.scale)


def _sample_valid_glass(uniform: dict[str, np.ndarray], settings: ReflectionSettings) -> Glass:
    """Return the first pane that fills the view, of those that the variates `uniform` describe."""
    pitch_deg = scale_to_span(settings.glass.panorama_pitch_deg, uniform["t_pitch"])
    glass_batch = sample_glass(settings.glass, uniform, pitch_deg, np.ones(_GLASS_ATTEMPT_COUNT), settings.physics.blur)
    valid_indices = np.flatnonzero(create_ray_check(settings.cull, glass_batch).passed)
    if not len(valid_indices):
        raise GlassworkError(
            f"None of {_GLASS_ATTEMPT_COUNT} panes fills the view. Narrow glass.azimuth_deg or glass.fov_deg."
        )
    return glass_batch[valid_indices[0]]


def _estimate_white_balance(xyz: np.ndarray) -> WhiteBalance:
    """Run C5 on `xyz` with the generic camera profile, and with `xyz` itself as the only context image."""
    balancer = _load_packaged_balancer()
    return balancer.estimate_white_balance(
        xyz, balancer.create_camera_context(GENERIC_PROFILE, [(xyz, D65_XY)]), D65_XY
    )


@functools.cache
def _load_packaged_balancer() -> WhiteBalancer:
    return WhiteBalancer(read_packaged_weights())
