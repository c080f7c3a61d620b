"""Perspective views of equirectangular panoramas (B.4)."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from simulation.pixels.half_image import MARGIN, HalfImage, allocate_texels, get_source_rows
from simulation.pixels.texture_sampler import Texture

MAX_SAMPLE_SPACING = 2.2  # in texels; at a wider spacing, bilinear sampling skips texels


@dataclass(frozen=True)
class View:
    """A square perspective view with no roll. Yaw 0 faces the panorama's left edge, and positive pitch looks up."""

    yaw_deg: float
    pitch_deg: float
    fov_deg: float

    @property
    def tan_half_fov(self) -> float:
        """The tangent of half the field of view."""
        return math.tan(math.radians(self.fov_deg / 2))

    @property
    def half_yaw_extent_deg(self) -> float:
        """The largest difference in yaw between the view's centre and its corners."""
        pitch = math.radians(self.pitch_deg)
        forward = math.cos(pitch) - self.tan_half_fov * abs(math.sin(pitch))
        return math.degrees(math.atan2(self.tan_half_fov, forward))

    def get_adjacent_view(self, to_right: bool) -> View:
        """Return the nearest view, to the right or the left, that does not overlap this one."""
        return replace(self, yaw_deg=(self.yaw_deg + (2 if to_right else -2) * self.half_yaw_extent_deg) % 360)

    def get_column_range(self, panorama_width: int) -> range:
        """Return the columns that the view reads. The range may extend past either edge of the panorama."""
        if abs(self.pitch_deg) + self.fov_deg / 2 >= 90:  # the view contains a pole
            return range(panorama_width)
        centre, half_width = self.yaw_deg / 360 * panorama_width, self.half_yaw_extent_deg / 360 * panorama_width
        return range(math.floor(centre - half_width) - 2, math.ceil(centre + half_width) + 2)

    def get_row_range(self, height: int) -> range:
        """Return a range that includes every row that the view reads from a panorama of `height` rows.

        The ends of the view's top and bottom edges curve towards the horizon, so their midpoints bound the range.
        """
        max_elevation_deg = max(self.pitch_deg + self.fov_deg / 2, 0)
        min_elevation_deg = min(self.pitch_deg - self.fov_deg / 2, 0)
        top, bottom = ((0.5 - elevation_deg / 180) * height for elevation_deg in (max_elevation_deg, min_elevation_deg))
        return range(max(math.floor(top) - 2, 0), min(math.ceil(bottom) + 2, height))

    def compute_native_size(self, panorama_width: int) -> float:
        """Return the output size at which a pixel at the view's centre covers exactly one texel of the panorama."""
        return self.tan_half_fov * panorama_width / math.pi


@dataclass(frozen=True)
class Panorama:
    """An equirectangular panorama, or the part of it that starts at `first_column`."""

    image: HalfImage
    panorama_width: int  # the number of columns in 360 degrees
    first_column: int = 0

    @classmethod
    def from_image(cls, image: HalfImage) -> Panorama:
        """Return the panorama whose full 360 degrees are `image`."""
        texels = allocate_texels(image.height, image.width + 1)
        texels[:, : 3 * image.width] = image.texels[:, : 3 * image.width]
        return cls.from_texels(texels, image.scale, image.width, 0)

    @classmethod
    def from_texels(cls, texels: np.ndarray, scale: float, panorama_width: int, first_column: int) -> Panorama:
        """Create a panorama from `texels`, a writable `HalfImage.texels` with one spare column at its right edge.

        That column becomes a copy of the first, so that sampling wraps around a full panorama.
        """
        texels[:, -3 * (MARGIN + 1) : -3 * MARGIN] = texels[:, :3]
        return cls(HalfImage(texels, scale), panorama_width, first_column)

    def get_texture(self, view: View, gain: float = 1.0) -> Texture:
        """Return a texture that samples `view` from this panorama, scaled by `gain`."""
        image, pitch, centre = self.image, math.radians(view.pitch_deg), view.yaw_deg / 360 * self.panorama_width - 0.5
        shape = float(self.panorama_width), float(image.height)
        return Texture(image.texels, image.scale * gain, *shape, view.tan_half_fov, pitch, centre, self.first_column)


def render_view(panorama: Panorama, camera_view: View, size: int, rows: range | None = None) -> HalfImage:
    """Render `camera_view` at `size` x `size` pixels, with supersampling if the panorama is much finer than that.

    If `rows` is given, only those rows of the result are initialised.
    """
    sample_size = compute_supersampled_size(panorama, camera_view, size)
    sample_rows = get_source_rows(sample_size, size, rows) if rows else range(sample_size)
    return panorama.get_texture(camera_view).rasterize_view(sample_size, sample_rows).resize_to(size, size, rows)


def compute_supersampled_size(
    panorama: Panorama, camera_view: View, size: int, max_spacing: float = MAX_SAMPLE_SPACING
) -> int:
    """Return the smallest multiple of `size` at which samples are at most `max_spacing` texels apart."""
    return size * math.ceil(camera_view.compute_native_size(panorama.panorama_width) / size / max_spacing)
