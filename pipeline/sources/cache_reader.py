"""Readers of the pixels in a cache entry, which fetch and decode only the tiles that are needed."""

from __future__ import annotations

import base64
import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from colorproc.coded_picture import TABLE_COLUMNS, CodedPicture
from pipeline import storage
from pipeline.core.hashing import compute_buffer_crc32c
from pipeline.sources.cache import TEXEL_BYTES, CacheEntry, CorruptCacheError, DecodeResult
from pipeline.sources.cache_layout import FULL_HALF_IMAGE, count_part_pixels, list_grids, list_previous_grids
from pipeline.sources.retained_parts import get_retained_parts
from pipeline.sources.source import ImageMetadata
from pipeline.sources.tile_codec import decode_tile
from simulation.pixels.crops import SEARCH_SIZE
from simulation.pixels.frame import Frame, convert_codes
from simulation.pixels.half_image import HalfImage, allocate_texels
from simulation.pixels.panorama import Panorama, View


class Pixels(ABC):
    """A reader of one usable source's decoded pixels."""

    def __init__(self, metadata: ImageMetadata, decoded: DecodeResult) -> None:
        self.metadata = metadata
        self._scales = decoded.scales
        self._code_table = _parse_code_table(decoded.code_table) if decoded.code_table else None
        self._has_previous_layout = not decoded.part_sizes
        self._grids = list_previous_grids(metadata) if self._has_previous_layout else list_grids(metadata)

    @property
    def has_only_frame(self) -> bool:
        """Whether the entry has no halves, so that they must be cropped from `read_frame`."""
        return self.metadata.is_small_picture and not self._has_previous_layout

    def read_search_halves(self) -> list[HalfImage]:
        """Return the two halves of a photo at 256 x 256 pixels. `has_only_frame` must be false."""
        halves = []
        for half, data in enumerate(self._read_parts(0, FULL_HALF_IMAGE)):
            texels = allocate_texels(SEARCH_SIZE, SEARCH_SIZE)
            self._decode_part(data, texels, *self._grids[half].get_tile(half))
            halves.append(HalfImage(texels, self._scales[half]))
        return halves

    def read_frame(self) -> Frame:
        """Return the full frame of a small picture."""
        height, width = self.metadata.height, self.metadata.width
        values = self._read_rows(-1, height, width, range(height))
        pixels = (
            HalfImage(values, self._scales[-1]) if self._code_table is None else CodedPicture(values, self._code_table)
        )
        return Frame(pixels, height, width, self._scales)

    def read_full_half(self, half: int, rows: range) -> HalfImage:
        """Return half 0 or 1 of a photo at full size. Rows outside `rows` may be uninitialized."""
        if self.has_only_frame:
            return self.read_frame().crop_half(half)
        side_length = self.metadata.crop_side
        rows = range(rows.start, min(rows.stop + 1, side_length))  # bilinear interpolation reads one more row
        values = self._read_rows(FULL_HALF_IMAGE + half, side_length, side_length, rows)
        if self._code_table is None:
            return HalfImage(values, self._scales[half])
        extent = slice(0, side_length)
        return convert_codes(CodedPicture(values, self._code_table), extent, extent, self._scales[half], rows)

    def read_panorama(self, level: int, view: View | None = None) -> Panorama:
        """Return one mip level of a panorama.

        Args:
            level: An index into `get_panorama_level_shapes`; a negative index counts from the end.
            view: If given, only the region that this view covers is guaranteed to be read.
        """
        grid = self._grids[level]
        edges, strips = grid.column_edges, grid.list_view_strips(view)
        first_column, width = edges[strips[0]], sum(edges[strip + 1] - edges[strip] for strip in strips)
        texels = allocate_texels(grid.row_edges[-1], width + 1)
        for parts in grid.list_view_parts(view):
            for part, data in zip(parts, self._read_parts(parts.start, parts.stop), strict=True):
                rows, columns = grid.get_tile(part)
                left = (columns.start - first_column) % edges[-1]
                self._decode_part(data, texels, rows, range(left, left + len(columns)))
        return Panorama.from_texels(texels, self._scales[0], edges[-1], first_column)

    def read_last_part(self) -> np.ndarray:
        """Return the last part. A successful read shows that the entry exists and is not truncated."""
        part_count = self._grids[-1].parts.stop
        return self._read_parts(part_count - 1, part_count)[0]

    def _read_rows(self, image_index: int, height: int, width: int, rows: range) -> np.ndarray:
        """Return a photo's full-size image as codes or as `HalfImage.texels`, of which at least `rows` are set."""
        grid = self._grids[image_index]
        values = allocate_texels(height, width) if self._code_table is None else np.empty((height, 3 * width), np.uint8)
        parts = grid.get_row_parts(rows)
        for part, data in zip(parts, self._read_parts(parts.start, parts.stop), strict=True):
            self._decode_part(data, values, *grid.get_tile(part))
        return values

    def _decode_part(self, data: np.ndarray, image: np.ndarray, rows: range, columns: range) -> None:
        if self._has_previous_layout:
            tile = data.view(np.uint16).reshape(len(rows), 3 * len(columns))
            image[rows.start : rows.stop, 3 * columns.start : 3 * columns.stop] = tile
        else:
            decode_tile(data, image, rows, columns)

    @abstractmethod
    def _read_parts(self, begin: int, end: int) -> Sequence[np.ndarray]:
        """Return the stored bytes of each part with an index in [`begin`, `end`), as a uint8 array."""


class StoredPixels(Pixels):
    """A reader of a cache entry. Every read is verified, and raises `CorruptCacheError` if verification fails."""

    def __init__(self, entry: CacheEntry, metadata: ImageMetadata, decoded: DecodeResult) -> None:
        super().__init__(metadata, decoded)
        self._url = f"{entry.url}.pixels"
        # These are arrays because a worker keeps thousands of readers.
        self._offsets = np.cumsum([0, *(decoded.part_sizes or TEXEL_BYTES * count_part_pixels(self._grids))])
        self._checksums = np.array(decoded.checksums, np.uint32)

    def is_truncated(self) -> bool:
        """Return whether the pixel file is missing, or ends before its last part does."""
        file_info = storage.get_file_info(self._url)
        return file_info is None or file_info.size < int(self._offsets[-1])

    def _read_parts(self, begin: int, end: int) -> list[np.ndarray]:
        if retained_parts := get_retained_parts(self.metadata):
            return retained_parts.read_parts(self._url, begin, end, self._read_stored_parts)
        return self._read_stored_parts(begin, end)

    def _read_stored_parts(self, begin: int, end: int) -> list[np.ndarray]:
        offsets = self._offsets[begin : end + 1].tolist()
        start, byte_count = offsets[0], offsets[-1] - offsets[0]
        data = storage.read_if_present(self._url, start, byte_count)
        if data is None or len(data) != byte_count:
            raise CorruptCacheError(self._url)
        values = np.frombuffer(data, np.uint8)
        parts = [values[offsets[i] - start : offsets[i + 1] - start] for i in range(end - begin)]
        if list(map(compute_buffer_crc32c, parts)) != self._checksums[begin:end].tolist():
            raise CorruptCacheError(self._url)
        return parts


class InMemoryPixels(Pixels):
    """A reader of newly decoded parts that are in memory."""

    def __init__(self, metadata: ImageMetadata, decoded: DecodeResult, parts: Sequence[np.ndarray]) -> None:
        super().__init__(metadata, decoded)
        self._parts = parts

    def _read_parts(self, begin: int, end: int) -> Sequence[np.ndarray]:
        return self._parts[begin:end]


@functools.lru_cache(64)  # pictures in one colour space share their table
def _parse_code_table(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), np.float32).reshape(3, TABLE_COLUMNS)
