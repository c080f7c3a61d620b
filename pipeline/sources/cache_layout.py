"""The order of the parts of a cache entry. A part is one tile of an image, and adjacent parts are read in one request.

A photo's images are its two halves at 256 x 256 pixels, then both halves at full size, which are divided into bands of
rows. A small picture has one image, its full frame. An 8-bit picture's full-size images are code values, and all other
images are float16.

A panorama's images are its mip levels, smallest first. Each is divided into zones of latitude, and each zone into
vertical strips, so that a view reads one range of parts for each zone that it covers.

The layout of `PREVIOUS_INGEST` has uncompressed float16 tiles. A photo's tiles include the padding of `HalfImage`, a
small picture has a frame after its halves, and a panorama has one zone.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.sources.cache import TEXEL_BYTES, get_panorama_level_shapes
from pipeline.sources.source import ImageMetadata
from simulation.pixels.crops import SEARCH_SIZE, VIEW_PANORAMA_WIDTH
from simulation.pixels.half_image import MARGIN
from simulation.pixels.panorama import View

FULL_HALF_IMAGE = 2  # the index of a photo's first full-size half among its images
_STRIP_COUNT = _BAND_COUNT = 32
_STRIP_ALIGNMENT = 64  # pixels; such rows fill the blocks of `tile_codec`
# In sixteenths of the height. A request costs as much as several megabytes, so one zone contains most views: to 45° of
# latitude, or to 34° in a level so wide that another request is cheaper than the rows that it saves.
_ZONE_EDGES = (0, 3, 4, 12, 13, 16)
_WIDE_ZONE_EDGES = (0, 3, 4, 5, 11, 12, 13, 16)
# Typical stored bytes for each pixel; `benchmarks.ingest` measures them.
_FLOAT16_PIXEL_BYTES, _CODED_PIXEL_BYTES = 0.6 * TEXEL_BYTES, 1.6
Edges = tuple[int, ...]


@dataclass(frozen=True)
class TileGrid:
    """The tiles of one image, which are consecutive parts in row-major order."""

    first_part: int
    row_edges: Edges
    column_edges: Edges

    @property
    def parts(self) -> range:
        """The indices of all tiles."""
        return self.get_row_parts(range(self.row_edges[-1]))

    def get_tile(self, part: int) -> tuple[range, range]:
        """Return the rows and the columns of the tile with the index `part`."""
        y, x = divmod(part - self.first_part, len(self.column_edges) - 1)
        return range(*self.row_edges[y : y + 2]), range(*self.column_edges[x : x + 2])

    def get_row_parts(self, rows: range) -> range:
        """Return the indices of the tiles that overlap `rows`."""
        strip_count = len(self.column_edges) - 1
        first_band = bisect.bisect_right(self.row_edges, rows.start) - 1 if rows.start else 0
        end_band = min(bisect.bisect_left(self.row_edges, rows.stop), len(self.row_edges) - 1)
        return range(self.first_part + first_band * strip_count, self.first_part + end_band * strip_count)

    def list_view_strips(self, view: View | None) -> list[int]:
        """Return the strips of a panorama level that `view` covers, from left to right, or all if it is None."""
        level_width, strip_count = self.column_edges[-1], len(self.column_edges) - 1
        if view is None or len(columns := view.get_column_range(level_width)) >= level_width - 2 * self.column_edges[1]:
            return list(range(strip_count))
        first, last = (bisect.bisect_right(self.column_edges, x % level_width) - 1 for x in (columns[0], columns[-1]))
        return [(first + i) % strip_count for i in range((last - first) % strip_count + 1)]

    def list_view_parts(self, view: View | None) -> list[range]:
        """Return the fewest ranges of tiles that contain what `view` covers of a panorama level."""
        if view is None:
            return [self.parts]
        strips = sorted(self.list_view_strips(view))
        zone_starts = self.get_row_parts(view.get_row_range(self.row_edges[-1]))[:: len(self.column_edges) - 1]
        ranges: list[range] = []
        for part in (start + strip for start in zone_starts for strip in strips):
            ranges.append(range(ranges.pop().start if ranges and ranges[-1].stop == part else part, part + 1))
        return ranges


def list_grids(metadata: ImageMetadata) -> tuple[TileGrid, ...]:
    """Return the grid of each image of a source, in storage order."""
    if metadata.is_panorama:
        return _create_grids(tuple(itertools.starmap(_divide_level, get_panorama_level_shapes(metadata))))
    if metadata.is_small_picture:
        return _create_grids((((0, metadata.height), (0, metadata.width)),))
    search_half = (0, SEARCH_SIZE), (0, SEARCH_SIZE)
    full_half = tuple(dict.fromkeys(_divide_evenly(metadata.crop_side, _BAND_COUNT))), (0, metadata.crop_side)
    return _create_grids((search_half, search_half, full_half, full_half))


def list_previous_grids(metadata: ImageMetadata) -> tuple[TileGrid, ...]:
    """Return the grid of each image of a source in the layout of `PREVIOUS_INGEST`."""
    if metadata.is_panorama:
        shapes = get_panorama_level_shapes(metadata)
        return _create_grids(tuple(((0, height), _divide_evenly(width, _STRIP_COUNT)) for height, width in shapes))
    search_half = (0, SEARCH_SIZE + 1), (0, SEARCH_SIZE + MARGIN)
    full_half = _divide_evenly(metadata.crop_side + 1, _BAND_COUNT), (0, metadata.crop_side + MARGIN)
    frames = [((0, metadata.height + 1), (0, metadata.width + MARGIN))] * metadata.is_small_picture
    return _create_grids((search_half, search_half, full_half, full_half, *frames))


def count_part_pixels(grids: Sequence[TileGrid]) -> np.ndarray:
    """Return the number of pixels in each part of `grids`."""
    return np.concatenate([np.outer(np.diff(grid.row_edges), np.diff(grid.column_edges)).ravel() for grid in grids])


def list_view_parts(metadata: ImageMetadata, level: int, view: View | None = None) -> list[range]:
    """Return the parts of each request that reads `view` from a panorama's mip `level`, or the full level."""
    return list_grids(metadata)[level].list_view_parts(view)


def list_half_parts(metadata: ImageMetadata, half: int) -> range:
    """Return the parts that are read for half 0 or 1 of a photo at full size."""
    return list_grids(metadata)[0 if metadata.is_small_picture else FULL_HALF_IMAGE + half].parts


def list_search_parts(metadata: ImageMetadata) -> range:
    """Return the parts that are read for both halves of a photo at 256 x 256 pixels."""
    return range(1 if metadata.is_small_picture else FULL_HALF_IMAGE)


def estimate_part_bytes(metadata: ImageMetadata) -> np.ndarray:
    """Return the typical stored size of each part. A picture is assumed to have 8 bits."""
    pixel_counts = count_part_pixels(list_grids(metadata))
    byte_counts = pixel_counts * _FLOAT16_PIXEL_BYTES
    if metadata.approximate and not metadata.is_panorama:
        first_coded_part = list_half_parts(metadata, 0).start
        byte_counts[first_coded_part:] = pixel_counts[first_coded_part:] * _CODED_PIXEL_BYTES
    return byte_counts


def estimate_cached_bytes(metadata: ImageMetadata) -> int:
    """Return the typical size of the pixel file of an image with `metadata`."""
    return round(estimate_part_bytes(metadata).sum())


@functools.lru_cache(256)  # sources of one size share their grids
def _create_grids(image_edges: tuple[tuple[Edges, Edges], ...]) -> tuple[TileGrid, ...]:
    grids: list[TileGrid] = []
    for row_edges, column_edges in image_edges:
        grids.append(TileGrid(grids[-1].parts.stop if grids else 0, row_edges, column_edges))
    return tuple(grids)


def _divide_level(height: int, width: int) -> tuple[Edges, Edges]:
    """Return the edges of the zones and of the strips of a panorama level."""
    zone_edges = _WIDE_ZONE_EDGES if width > VIEW_PANORAMA_WIDTH else _ZONE_EDGES
    strip_width = -(-width // (_STRIP_COUNT * _STRIP_ALIGNMENT)) * _STRIP_ALIGNMENT
    return tuple(edge * height // zone_edges[-1] for edge in zone_edges), (*range(0, width, strip_width), width)


def _divide_evenly(length: int, count: int) -> Edges:
    return tuple(i * length // count for i in range(count + 1))
