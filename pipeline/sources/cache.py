"""The crop cache: each source file is decoded once, and its pixels are then read by byte range.

An entry consists of `<sha256><suffix>.pixels` and `<sha256><suffix>.json`, which is written second. The pixel file is a
sequence of parts, which `cache_layout` describes and `cache_reader` reads.

Each part has its own CRC32C, and the JSON file contains a CRC32C of itself, so every read is verified. The files are
therefore not synced: if a power failure leaves either one missing, truncated or with other bytes, it is decoded again.
"""

from __future__ import annotations

import math
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline import storage
from pipeline.core.hashing import compute_buffer_crc32c
from pipeline.sources.source import ImageMetadata, Source
from pipeline.storage import serialization
from simulation.pixels.crops import COARSE_PANORAMA_WIDTH, SEARCH_PANORAMA_WIDTH, SEARCH_SIZE, VIEW_PANORAMA_WIDTH
from simulation.pixels.half_image import MARGIN

TEXEL_BYTES = 6
# A pixel file is padded to a multiple of this prime, so that a directory listing reveals almost any truncation.
_FILE_SIZE_DIVISOR = 251
_MAX_VIEW_LEVEL_WIDTH = 8192  # such a level takes 200 MB, so a worker can keep a few in memory
COARSE_LEVEL, PREFILTER_LEVEL, FULL_LEVEL = 0, 1, -1  # indices into `get_panorama_level_shapes`
_CHECKSUMMED_JSON = b'{"crc32c":"%08x","entry":%b}'
_CHECKSUM_PREFIX_BYTES = len(_CHECKSUMMED_JSON % (0, b"")) - 1  # the bytes that precede the record


class CorruptCacheError(Exception):
    """A cache entry's pixel file is missing, is truncated or fails its checksum."""


@dataclass(frozen=True)
class DecodeResult:
    """The result of decoding a file: its metadata (`facts`), or the reason for skipping it (`reason`).

    A black frame has both, because a dataset of format 1 may have used it.
    """

    facts: ImageMetadata | None = None
    reason: str | None = None
    scales: tuple[float, ...] = ()  # the scale factor of each stored image's texels
    code_table: str = ""  # for an 8-bit picture, `CodedPicture.table` in base64
    part_sizes: tuple[int, ...] = ()  # in bytes; empty in `PREVIOUS_INGEST`, whose parts are not compressed
    checksums: tuple[int, ...] = ()  # the CRC32C of each part; empty until the pixels are stored
    library_versions: str = ""  # of the decoders that failed, if `facts` is None; other versions may succeed
    is_pose_optional: bool = False  # see `decoding.decode`
    is_pose_omitted: bool = False

    @property
    def file_size(self) -> int:
        """The size in bytes of the pixel file."""
        return -(-sum(self.part_sizes) // _FILE_SIZE_DIVISOR) * _FILE_SIZE_DIVISOR


@dataclass(frozen=True)
class CacheEntry:
    """The pair of files that caches one decoded source."""

    url: str  # without the suffix .json or .pixels

    @classmethod
    def from_digest(cls, directory: str, sha256: str, path: str) -> CacheEntry:
        """Return the entry in `directory` for the file with the digest `sha256` and the suffix of `path`."""
        return cls(storage.join_url(directory, get_entry_name(sha256, path)))

    def read_decode_result(self) -> DecodeResult | None:
        """Return the stored decode result, or None if the JSON file is missing or fails its checksum."""
        data = storage.read_if_present(f"{self.url}.json") or b""
        record = data[_CHECKSUM_PREFIX_BYTES:-1]
        return serialization.from_json(DecodeResult, record) if data == self._add_checksum(record) else None

    def has_pixels(self, decoded: DecodeResult) -> bool:
        """Return whether the pixel file exists and has the size that the stored result `decoded` records."""
        file_info = storage.get_file_info(f"{self.url}.pixels") if decoded.checksums else None
        return file_info is not None and file_info.size == decoded.file_size

    def is_listed(self, size_by_url: Mapping[str, int]) -> bool:
        """Return whether a directory listing contains the JSON file and a pixel file of a valid size."""
        json_size, pixel_size = (size_by_url.get(f"{self.url}.{suffix}", 0) for suffix in ("json", "pixels"))
        return json_size > 0 and pixel_size > 0 and pixel_size % _FILE_SIZE_DIVISOR == 0

    def write_files(self, decoded: DecodeResult, parts: Sequence[np.ndarray]) -> DecodeResult:
        """Write the uint8 arrays `parts`, then the JSON file, and return `decoded` with the checksums of `parts`."""
        if parts:
            with storage.open_unsynced_write(f"{self.url}.pixels") as file:
                for part in parts:
                    file.write(part.data)
                file.write(bytes(decoded.file_size - sum(decoded.part_sizes)))
        stored_result = replace(decoded, checksums=tuple(map(compute_buffer_crc32c, parts)))
        storage.write_unsynced(f"{self.url}.json", self._add_checksum(serialization.to_json(stored_result)))
        return stored_result

    def _add_checksum(self, record: bytes) -> bytes:
        """Wrap `record` with a CRC32C. It also covers the entry's name, which detects a misnamed entry."""
        return _CHECKSUMMED_JSON % (compute_buffer_crc32c(posixpath.basename(self.url).encode() + record), record)


def get_entry_name(sha256: str, path: str) -> str:
    """Return the name of the entry for the file with the digest `sha256` and the suffix of `path`."""
    return sha256 + posixpath.splitext(path)[1].lower()


def get_panorama_level_shapes(metadata: ImageMetadata) -> list[tuple[int, int]]:
    """Return the (height, width) of each mip level of a panorama.

    The order is the coarse level, the prefilter level, its successive doublings, and the full-size image.
    """
    level_widths = [COARSE_PANORAMA_WIDTH]
    level_width = SEARCH_PANORAMA_WIDTH
    while level_width < metadata.width and level_width <= _MAX_VIEW_LEVEL_WIDTH:
        level_widths.append(level_width)
        level_width *= 2
    return [*((level_width // 2, level_width) for level_width in level_widths), (metadata.height, metadata.width)]


def list_viewable_levels(metadata: ImageMetadata) -> list[int]:
    """Return the indices of the mip levels from which 256 x 256 views may be sampled."""
    level_widths = [level_width for _, level_width in get_panorama_level_shapes(metadata)]
    min_width = min(metadata.width, VIEW_PANORAMA_WIDTH)
    return [
        level
        for level in range(PREFILTER_LEVEL, len(level_widths))
        if min_width <= level_widths[level] <= _MAX_VIEW_LEVEL_WIDTH
    ]


def get_view_level(metadata: ImageMetadata) -> int:
    """Return the index of the mip level from which 256 x 256 views are sampled: the prefilter level in format 1."""
    level_shapes = get_panorama_level_shapes(metadata)
    return next(
        (level for level in list_viewable_levels(metadata) if level_shapes[level][1] == metadata.view_turn),
        PREFILTER_LEVEL,
    )


def get_search_bytes(source: Source, include_view_level: bool = True) -> int:
    """Return the bytes that the search keeps in memory for `source`.

    If `include_view_level` is False, a panorama's view level counts only if it is the prefilter level.
    """
    if source.is_panorama:
        level_shapes = get_panorama_level_shapes(source)
        loaded_levels = {
            COARSE_LEVEL,
            PREFILTER_LEVEL,
            get_view_level(source) if include_view_level else PREFILTER_LEVEL,
        }
        return sum(TEXEL_BYTES * math.prod(level_shapes[level]) for level in loaded_levels)
    frame_bytes = 2 * _count_image_values(source.height, source.width) if source.uses_full_frame else 0
    return 4 * _count_image_values(SEARCH_SIZE, SEARCH_SIZE) + frame_bytes


def _count_image_values(height: int, width: int) -> int:
    """Return the number of float16 values in a `HalfImage` of this size, including its padding."""
    return (height + 1) * 3 * (width + MARGIN)
