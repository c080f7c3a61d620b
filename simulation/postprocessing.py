"""Looks, which turn a sample's linear layers into display-referred photos. They run on reading, so shards stay linear.

A look takes HxWx3 linear sRGB layers of any size and float type, and a random generator. It returns "m", "t" and "r",
and "c" if it was given one, as float32 sRGB-encoded images in [0, 1]. Equal generator states give the same look at
every size.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import cv2
import numpy as np
from numpy import float32

from colorproc.colour import encode_srgb
from colorproc.tone_curve import SRGB_TO_CURVE_RGB, apply_tone_curve
from simulation.defocus import apply_defocus
from simulation.pixels.curves import Curve, apply_curve
from simulation.pixels.float_image import add_layer, compute_clipped_mean, copy_as_float32, downsample_rows
from simulation.pixels.half_image import HalfImage

Look = Callable[[Mapping[str, np.ndarray], np.random.Generator], dict[str, np.ndarray]]

# The camera. A pair of numbers is a uniform range, and a name that ends in _STD is a normal distribution's deviation.
_SHOULDER = (0, 0.8)
_TOE_PROBABILITY = 0.5
_TOE = (1, 1.4)
_BLACK_LEVEL = (-0.04, 0.04)  # a negative draw means 0
_METERING_PROBABILITY = 0.3
_METERING_POWER = (0.3, 1)

# The subject behind the glass.
_CONTRAST = (0.75, 1.15)
_EXPOSURE_MEAN_STOPS = -0.1
_EXPOSURE_STD_STOPS = 0.5
_TRANSMITTANCE = (0.82, 1)
_GLASS_TINT_STD = 0.012
_CLEAN_PROBABILITY = 0.1

# The reflection.
_LOG_GAIN_MEAN = -0.2
_LOG_GAIN_STD = 0.85
_MAX_STRENGTH = 2.0  # mean(r) / mean(t)
_PEAK_OVER_MEAN = (6, 60)  # log-uniform
_MAX_CONTRAST = 2.2
_HIGHLIGHT_EXPANSION = (0, 0.9)
_DEFOCUS_PROBABILITY = 0.6  # in addition to the simulated lens's own defocus
_DEFOCUS_DIAMETER = (0.007, 0.08)  # log-uniform, as a fraction of the image's short side
_HAZE_PROBABILITY = 0.25
_HAZE = (0, 1.5)  # relative to the reflection's mean
_MASK_PROBABILITY = 0.4
_THUMBNAIL_SIDE = 64

# DSRNet's blend (Hu and Guo 2023), with CEILNet's rule (Fan et al. 2017) for the samples that it does not screen.
_BLEND_T_GAIN = (0.8, 1)
_BLEND_R_GAIN = (0.4, 1)
_BLEND_SIGMA = (1.3 / 224, 2.8 / 224)  # of the side: equivalent to their truncated kernels on their 224² crops
_BLEND_MEAN = 0.133  # the scene-linear mean that the second photo is exposed to
_SCREEN_PROBABILITY = 0.7
_OVERFLOW_GAIN = 1.3

_CURVE_RGB_TO_SRGB = np.linalg.inv(SRGB_TO_CURVE_RGB)


@dataclass(frozen=True)
class ColourJitter:
    """A distribution of colour matrices. Each field is a statistic of a natural logarithm."""

    warmth_mean: float  # of the gain on red, whose reciprocal is applied to blue
    warmth_std: float
    tint_std: float  # of an independent gain on each channel
    saturation_std: float

    def draw_matrix(self, rng: np.random.Generator) -> np.ndarray:
        """Return a 3x3 matrix for linear RGB."""
        warmth = rng.normal(self.warmth_mean, self.warmth_std)
        gains = np.exp(rng.normal(0, self.tint_std, 3) + np.array([warmth, 0, -warmth]))
        saturation = math.exp(rng.normal(0, self.saturation_std))
        return gains[:, None] * (saturation * np.eye(3) + (1 - saturation) / 3)


_SUBJECT_COLOUR = ColourJitter(warmth_mean=0, warmth_std=0.08, tint_std=0.03, saturation_std=0.15)
# Glass often reflects sky, which is bluer than most subjects.
_REFLECTION_COLOUR = ColourJitter(warmth_mean=-0.1, warmth_std=0.25, tint_std=0.06, saturation_std=0.3)


@dataclass(frozen=True)
class CameraResponse:
    """The response y = x^toe / (1 + shoulder x^toe), from the light x to the display-linear value y."""

    toe: float
    shoulder: float
    black_level: float  # the sRGB-encoded value of no light

    @classmethod
    def draw_random(cls, rng: np.random.Generator) -> CameraResponse:
        toe = rng.uniform(*_TOE) if rng.random() < _TOE_PROBABILITY else 1.0
        return cls(toe, rng.uniform(*_SHOULDER), max(rng.uniform(*_BLACK_LEVEL), 0))

    def invert_display(self, display: np.ndarray) -> np.ndarray:
        """Return the light that gives these display-linear values."""
        clipped = np.minimum(display, 1)
        return (clipped / (1 - self.shoulder * clipped)) ** (1 / self.toe)

    def encode_light(self, light: np.ndarray, gain: float = 1.0) -> np.ndarray:
        """Return the sRGB-encoded values, in [0, 1], that `gain` times this light gives."""
        powered = (gain * light) ** self.toe
        encoded = encode_srgb(powered / (1 + self.shoulder * powered))
        return np.minimum(self.black_level + (1 - self.black_level) * encoded, 1)


def apply_camera_look(layers: Mapping[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Photograph t and r with a random camera. The returned "t" is the view without the glass.

    t is first rendered by the tone curve that decoding a picture inverts, which gives a picture back. The random
    camera's response is then inverted, r is added as light, and the response is applied again. A sample without a
    reflection is therefore the photo itself, with small changes of exposure, contrast and colour.
    """
    response = CameraResponse.draw_random(rng)
    t, r = (copy_as_float32(layers[name]) for name in "tr")  # most steps overwrite these, so they stay in the CPU cache
    linear_strength = _compute_mean(r) / _compute_mean(t)
    subject = _draw_subject(t, response, rng)
    photos = {"t": apply_curve(subject, response.encode_light)}
    if rng.random() < _CLEAN_PROBABILITY:
        photos |= {"m": photos["t"].copy(), "r": np.zeros_like(subject)}
    else:
        subject_mean = _compute_mean(subject, max_value=2)
        strength = min(rng.lognormal(_LOG_GAIN_MEAN, _LOG_GAIN_STD) * linear_strength, _MAX_STRENGTH)
        reflection, reflection_matrix = _draw_reflection(r, strength * subject_mean, rng)
        transmittance = rng.uniform(*_TRANSMITTANCE) * np.exp(rng.normal(0, _GLASS_TINT_STD, 3))
        mixture = subject
        add_layer(mixture, transmittance, reflection, reflection_matrix)
        encode_light: Curve = response.encode_light
        if rng.random() < _METERING_PROBABILITY:  # auto-exposure compensates for part of the added light
            gain = (subject_mean / _compute_mean(mixture, max_value=2)) ** rng.uniform(*_METERING_POWER)
            encode_light = functools.partial(response.encode_light, gain=gain)
        for name, light in (("m", mixture), ("r", reflection)):
            photos[name] = apply_curve(light, encode_light, in_place=True)
    if "c" in layers:
        photos["c"] = _render_photo(layers["c"])
    return {name: photos[name] for name in "mtrc" if name in photos}


def apply_blend_look(layers: Mapping[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Mix two photos by their sRGB-encoded values, which is the baseline of the paper's Fig. 4.

    The second photo is the context, which shows the reflected scene, or r if there is no context.
    """
    t = _render_photo(layers["t"])
    reflected_scene = copy_as_float32(layers["c" if "c" in layers else "r"])
    second_photo = _render_photo(reflected_scene * float32(_BLEND_MEAN / _compute_mean(reflected_scene)))
    r = _resize_image(second_photo, t.shape[0], t.shape[1])
    r = cv2.GaussianBlur(r, (0, 0), rng.uniform(*_BLEND_SIGMA) * min(t.shape[:2]))
    r = r * float32(rng.uniform(*_BLEND_R_GAIN))
    dimmed_t = t * float32(rng.uniform(*_BLEND_T_GAIN))
    if rng.random() < _SCREEN_PROBABILITY:
        m = dimmed_t + r - dimmed_t * r
    else:
        r = _subtract_overflow(dimmed_t, r)
        m = dimmed_t + r
    photos = {"m": np.minimum(m, 1), "t": t, "r": np.minimum(r, 1)}
    if "c" in layers:
        photos["c"] = second_photo
    return photos


LOOKS: dict[str, Look] = {"camera": apply_camera_look, "blend": apply_blend_look}


def _render_display(scene: np.ndarray) -> np.ndarray:
    """Return the display-linear sRGB that a typical camera makes of scene-linear sRGB. `scene` is overwritten."""
    return apply_curve(scene, apply_tone_curve, SRGB_TO_CURVE_RGB, _CURVE_RGB_TO_SRGB, in_place=True)


def _render_photo(scene: np.ndarray) -> np.ndarray:
    return apply_curve(_render_display(copy_as_float32(scene)), _encode_display, in_place=True)


def _encode_display(display: np.ndarray) -> np.ndarray:
    return np.minimum(encode_srgb(display), 1)


def _draw_subject(t: np.ndarray, response: CameraResponse, rng: np.random.Generator) -> np.ndarray:
    """Return the light that `response` turns into the photo of t, with random contrast, colour and exposure.

    `t` is overwritten.
    """
    display = _render_display(t)
    contrast = rng.uniform(*_CONTRAST)
    mean = _compute_mean(apply_curve(_make_thumbnail(display), response.invert_display))
    exposure = 2 ** (rng.normal(_EXPOSURE_MEAN_STOPS, _EXPOSURE_STD_STOPS) / response.toe)
    return apply_curve(
        display,
        lambda values: mean * (response.invert_display(values) / mean) ** contrast,
        output_matrix=exposure * _SUBJECT_COLOUR.draw_matrix(rng),
        in_place=True,
    )


def _draw_reflection(r: np.ndarray, target_mean: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return r with random highlights, defocus, haze and coverage, and a random colour matrix.

    The matrix also scales the image to a mean of `target_mean`. `r` is overwritten.
    """
    height, width = r.shape[:2]
    light = _expand_highlights(r, rng)
    if rng.random() < _DEFOCUS_PROBABILITY:
        diameter = _draw_log_uniform(_DEFOCUS_DIAMETER, rng) * min(height, width)
        light = apply_defocus(HalfImage.from_float(light), diameter).to_float()
    if rng.random() < _HAZE_PROBABILITY:
        light += float32(rng.uniform(*_HAZE) * _compute_mean(light))
    if rng.random() < _MASK_PROBABILITY:
        knot_count = (2, 4)[rng.integers(2)]
        knots = rng.normal(0.4, rng.uniform(0.2, 1.5), (knot_count, knot_count)).astype(float32)
        mask = cv2.resize(knots, (width, height), interpolation=cv2.INTER_CUBIC).clip(0.01, 1)
        light *= cv2.cvtColor(mask, cv2.COLOR_GRAY2RGB)
    matrix = _REFLECTION_COLOUR.draw_matrix(rng)
    thumbnail = cv2.transform(_make_thumbnail(light), matrix)
    # A lamp saturates, so it should not count in full towards the strength.
    mean = _compute_mean(thumbnail, max_value=10 * _compute_mean(thumbnail))
    return light, matrix * (target_mean / mean)


def _expand_highlights(r: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Restore dynamic range that clipping or a tone curve removed from r, so that defocus gives bright discs.

    The result has an arbitrary scale. A reflection that already has a high range keeps its contrast. `r` is
    overwritten.
    """
    thumbnail = _make_thumbnail(r)
    mean = _compute_mean(thumbnail)
    peak = max(float(thumbnail.max()), 2 * mean)
    contrast = min(max(math.log(_draw_log_uniform(_PEAK_OVER_MEAN, rng)) / math.log(peak / mean), 1), _MAX_CONTRAST)
    expansion = rng.uniform(*_HIGHLIGHT_EXPANSION)

    def expand_values(values: np.ndarray) -> np.ndarray:
        relative = values / peak
        powered = np.minimum(relative, 1) ** contrast
        return np.maximum(relative, 1) * powered / (1 - expansion * powered)

    return apply_curve(r, expand_values, in_place=True)


def _subtract_overflow(t: np.ndarray, r: np.ndarray) -> np.ndarray:
    """Return r, lowered in each channel by slightly more than the mean excess of t + r over white."""
    excess = np.maximum(t + r - 1, 0).reshape(-1, 3)
    mean_excess = excess.sum(0) / np.maximum(np.count_nonzero(excess, axis=0), 1)
    return np.maximum(r - _OVERFLOW_GAIN * mean_excess, 0, dtype=float32)


def _draw_log_uniform(bounds: tuple[float, float], rng: np.random.Generator) -> float:
    return math.exp(rng.uniform(math.log(bounds[0]), math.log(bounds[1])))


def _compute_mean(image: np.ndarray, max_value: float = math.inf) -> float:
    """Return the mean of the values, each limited to `max_value`. It is at least 1e-6, so it can be a divisor."""
    return max(compute_clipped_mean(image, max_value), 1e-6)


def _make_thumbnail(image: np.ndarray) -> np.ndarray:
    if min(image.shape[:2]) > _THUMBNAIL_SIDE:  # OpenCV averages areas in a scalar loop, so it gets few rows
        rows = downsample_rows(image, _THUMBNAIL_SIDE)
        return cv2.resize(rows, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)
    return _resize_image(image, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE)


def _resize_image(image: np.ndarray, height: int, width: int) -> np.ndarray:
    interpolation = cv2.INTER_AREA if height < len(image) else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=interpolation)
