"""A worker's access to source pixels: prefetching from the crop cache, and an LRU cache of search-size images."""

from __future__ import annotations

import functools
import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from colorproc.colour import D50_XY, compute_bradford_matrix, xyz_to_srgb
from pipeline import storage
from pipeline.config.job import Job
from pipeline.core.prefetch import map_with_prefetch
from pipeline.shards.schema import Window
from pipeline.sources.cache import (
    COARSE_LEVEL,
    FULL_LEVEL,
    PREFILTER_LEVEL,
    CorruptCacheError,
    get_search_bytes,
    get_view_level,
)
from pipeline.sources.cache_loader import read_pixels
from pipeline.sources.cache_reader import InMemoryPixels, Pixels
from pipeline.sources.retained_parts import get_retained_parts
from pipeline.sources.source import Source
from simulation.pixels.crops import SEARCH_SIZE, Crop, FlatCrop, ViewCrop, render_search_view
from simulation.pixels.frame import Frame
from simulation.pixels.half_image import HalfImage, get_source_rows
from simulation.pixels.panorama import Panorama, View, render_view

MEMORY_BUDGET_BYTES = 800 << 20
_MAX_PREFETCH_COUNT = 16
_MAX_PREFETCH_BYTES = 200 << 20  # more would evict a tile's first block
_MAX_UNCACHED_SOURCES = 3
_FULL_READ_VIEW_COUNT = 5  # reading the strips of this many views costs as much as reading the full level
PREFILTER_PASS_RATE = 0.2  # the typical fraction of candidates that need a view
FULL_READ_CANDIDATE_COUNT = _FULL_READ_VIEW_COUNT / PREFILTER_PASS_RATE
R = TypeVar("R")

get_as_shot_matrix = functools.lru_cache(4096)(xyz_to_srgb)
"""Return the 3 x 3 matrix from XYZ to linear sRGB for a source's as-shot white point."""


@dataclass(frozen=True)
class _SearchPhoto:
    crops: tuple[FlatCrop, ...]
    full_frame: HalfImage | None

    def get_crop(self, half: int, camera_view: View) -> Crop:
        """Return the half with the index `half`. `camera_view` is ignored."""
        return self.crops[half]


class _SearchPicture:
    """A small picture, whose halves and full frame are converted when they are first used."""

    def __init__(self, frame: Frame, balance_image: Callable[[HalfImage], HalfImage]) -> None:
        self.frame = frame
        self._balance_image = balance_image
        self._crops: dict[int, FlatCrop] = {}

    @functools.cached_property
    def full_frame(self) -> HalfImage:
        return self._balance_image(self.frame.to_half_image())

    def get_crop(self, half: int, camera_view: View) -> Crop:
        """Return the half with the index `half`. `camera_view` is ignored."""
        if half not in self._crops:
            self._crops[half] = FlatCrop(self._balance_image(_crop_search_half(self.frame, half)))
        return self._crops[half]


@dataclass(frozen=True)
class _SearchPanorama:
    coarse_level: Panorama
    prefilter_level: Panorama
    get_view_level: Callable[[View], Panorama]

    def get_crop(self, half: int, camera_view: View) -> Crop:
        """Return the perspective crop for `camera_view`. `half` is ignored."""
        return ViewCrop(self.coarse_level, self.prefilter_level, self.get_view_level, camera_view)


LoadedSource = _SearchPhoto | _SearchPicture | _SearchPanorama  # a source loaded at the search's resolution


class SourceCache:
    """Reads crops of sources, and keeps their search-size pixels in a thread-safe LRU cache.

    A crop is identified by a half index and a camera view. A photo uses only the half, and a panorama only the view.
    """

    def __init__(self, job: Job, sources: Sequence[Source], white_balance_sources: bool = False) -> None:
        """Create an empty cache for `sources`.

        Args:
            white_balance_sources: Whether to white-balance each source to D50 before mixing, as one ablation does.
        """
        self._job = job
        self._should_white_balance = white_balance_sources
        self._bytes_by_path = {
            source.path: {
                load_view_level: get_search_bytes(source, load_view_level) for load_view_level in (False, True)
            }
            for source in sources
        }
        search_bytes = sum(byte_counts[True] for byte_counts in self._bytes_by_path.values())
        self._all_sources_fit = search_bytes <= MEMORY_BUDGET_BYTES / 2
        self._keeps_converted_pictures = white_balance_sources or search_bytes <= MEMORY_BUDGET_BYTES * 3 / 4
        self._lru_entries: OrderedDict[str, tuple[LoadedSource, int]] = OrderedDict()
        self._total_bytes = 0
        self._view_miss_count = 0  # views of panoramas that were not in memory
        self._recent_misses: dict[str, deque[int]] = {}
        self._readers: dict[str, Pixels] = {}
        self._uncached_paths: list[str] = []
        self._lock = threading.Lock()

    def load_source(self, source: Source, load_view_level: bool = True) -> LoadedSource:
        """Return `source` at the search's resolution, from memory if possible.

        Args:
            load_view_level: If False, a wide panorama's view level is not loaded; each view reads its own strips.
        """
        byte_count = self._bytes_by_path[source.path][load_view_level]
        with self._lock:
            if self._get_loaded_bytes(source) >= byte_count:
                self._lru_entries.move_to_end(source.path)
                return self._lru_entries[source.path][0]
        pixels = self._read_with_repair(
            source, lambda reader: self._load_search_pixels(source, reader, load_view_level)
        )
        self._store_source(source, pixels, byte_count)
        return pixels

    def load_sources(self, source_lists: Sequence[Sequence[Source]]) -> Iterator[list[LoadedSource]]:
        """Yield the loaded sources of each list in `source_lists`, prefetching each shortly before its first use."""
        use_counts = Counter(source.path for sources in source_lists for source in sources)

        def load_for_batch(source: Source) -> LoadedSource:
            fits_budget = self._total_bytes + self._bytes_by_path[source.path][True] <= MEMORY_BUDGET_BYTES
            return self.load_source(source, fits_budget or use_counts[source.path] >= FULL_READ_CANDIDATE_COUNT)

        pending_sources = {source.path: source for sources in source_lists for source in sources}
        max_bytes = max((self._bytes_by_path[path][True] for path in pending_sources), default=1)
        prefetch_count = self.get_prefetch_count(min(_MAX_PREFETCH_COUNT, max(_MAX_PREFETCH_BYTES // max_bytes, 1)))
        loads = map_with_prefetch(load_for_batch, list(pending_sources.values()), prefetch_count)
        for sources in source_lists:
            for source in sources:
                if pending_sources.pop(source.path, None):
                    next(loads)
            yield [self.load_source(source, load_view_level=False) for source in sources]

    def read_crop(
        self, source: Source, half: int, camera_view: View, size: int, rows: range | None = None
    ) -> HalfImage:
        """Return a crop at `size` x `size` pixels, reading only the necessary parts of a large source.

        If `rows` is given, the other rows may be uninitialized.
        """
        if size <= SEARCH_SIZE and (frame := self._load_frame(source)):
            return _crop_search_half(frame, half).resize_to(size, size)
        if size <= SEARCH_SIZE and (not source.is_panorama or self._should_keep_in_memory(source)):
            return self.load_source(source).get_crop(half, camera_view).flat_crop.image.resize_to(size, size)
        requested_rows = rows if rows and size > SEARCH_SIZE else range(size)
        return self._read_with_repair(
            source, lambda pixels: self._extract_crop(source, pixels, half, camera_view, size, requested_rows)
        )

    def read_square(self, source: Source, square: Window, size: int) -> HalfImage:
        """Return `square` of a source that `uses_full_frame`, resized to `size` x `size` pixels."""
        frame: Frame | HalfImage | None = self._load_frame(source)
        if frame is None:
            photo = self.load_source(source)
            assert not isinstance(photo, _SearchPanorama) and photo.full_frame
            frame = photo.full_frame
        return frame.crop_square(square.top, square.left, square.height).resize_to(size, size)

    def read_coarse_crop(self, source: Source, half: int, camera_view: View) -> HalfImage:
        """Return a 256 x 256 crop that need not match a full-size render, so a panorama uses its prefilter level."""
        if not source.is_panorama:
            return self.read_crop(source, half, camera_view, SEARCH_SIZE)
        if (self._all_sources_fit or source.path in self._lru_entries) and isinstance(
            panorama := self.load_source(source, False), _SearchPanorama
        ):
            return render_search_view(panorama.prefilter_level, camera_view)
        return render_search_view(self._read_view_strips(source, PREFILTER_LEVEL, camera_view), camera_view)

    def get_prefetch_count(self, max_count: int) -> int:
        """Return `max_count` for a remote cache, and 0 for a local one, where threads cost more than they save."""
        return max_count if storage.is_remote(self._job.spec.cache_directory) else 0

    def release_memory(self) -> None:
        """Clear the LRU cache to free memory for large renders, unless all sources fit in half of the budget."""
        if not self._all_sources_fit:
            with self._lock:
                self._lru_entries.clear()
                self._total_bytes = 0

    def _store_source(self, source: Source, pixels: LoadedSource, byte_count: int) -> None:
        """Add `pixels` to the LRU cache. `byte_count` excludes a small picture's `frame`."""
        with self._lock:
            if previous_entry := self._lru_entries.pop(source.path, None):
                self._total_bytes -= _count_entry_bytes(*previous_entry)
            self._lru_entries[source.path] = pixels, byte_count
            self._total_bytes += _count_entry_bytes(pixels, byte_count)
            while self._total_bytes > MEMORY_BUDGET_BYTES:
                self._total_bytes -= _count_entry_bytes(*self._lru_entries.popitem(last=False)[1])

    def _load_frame(self, source: Source) -> Frame | None:
        """Return a small picture's frame to convert one crop from, or None if `load_source` should be used instead.

        Converted pixels take four times as much memory, so they are kept only if all sources fit, or for the search.
        """
        if self._keeps_converted_pictures or not source.is_small_picture:
            return None
        with self._lock:
            if source.path in self._lru_entries:
                self._lru_entries.move_to_end(source.path)
                picture, converted_bytes = self._lru_entries[source.path]
                return picture.frame if isinstance(picture, _SearchPicture) and not converted_bytes else None
        frame = self._read_with_repair(source, lambda pixels: pixels.read_frame() if pixels.has_only_frame else None)
        if frame:
            self._store_source(source, _SearchPicture(frame, functools.partial(self._balance_image, source)), 0)
        return frame

    def _get_loaded_bytes(self, source: Source) -> int:
        return self._lru_entries[source.path][1] if source.path in self._lru_entries else 0

    def _should_keep_in_memory(self, panorama: Source) -> bool:
        """Record a view of `panorama`, and return whether it is used often enough to remain in the LRU cache."""
        byte_count = self._bytes_by_path[panorama.path][True]
        with self._lock:
            if self._all_sources_fit or self._get_loaded_bytes(panorama) == byte_count:
                return True
            if get_retained_parts(panorama):  # a run's views overlap, so they need only a part of the level
                return False
            self._view_miss_count += 1
            miss_indices = self._recent_misses.setdefault(panorama.path, deque(maxlen=_FULL_READ_VIEW_COUNT))
            miss_indices.append(self._view_miss_count)
            return (
                len(miss_indices) == miss_indices.maxlen
                and miss_indices[-1] - miss_indices[0] < len(miss_indices) * MEMORY_BUDGET_BYTES / byte_count
            )

    def _read_with_repair(self, source: Source, read: Callable[[Pixels], R]) -> R:
        """Call `read` on the pixels of `source`, decoding it again if its cache entry is missing or corrupt."""
        if pixels := self._readers.get(source.path):
            with suppress(CorruptCacheError):
                return read(pixels)
        pixels, result = read_pixels(self._job, source, read)
        with self._lock:
            self._readers[source.path] = pixels
            if isinstance(pixels, InMemoryPixels):  # no cache directory is writable
                self._uncached_paths.append(source.path)
                if len(self._uncached_paths) > _MAX_UNCACHED_SOURCES:
                    self._readers.pop(self._uncached_paths.pop(0), None)
        return result

    def _extract_crop(
        self, source: Source, pixels: Pixels, half: int, camera_view: View, size: int, rows: range
    ) -> HalfImage:
        if not source.is_panorama:
            full_half = pixels.read_full_half(half, get_source_rows(source.crop_side, size, rows))
            return self._balance_image(source, full_half).resize_to(size, size, rows)
        if size <= SEARCH_SIZE:
            return render_search_view(
                self._read_panorama_level(source, pixels, get_view_level(source), camera_view), camera_view
            ).resize_to(size, size)
        return render_view(self._read_panorama_level(source, pixels, FULL_LEVEL, camera_view), camera_view, size, rows)

    def _load_search_pixels(self, source: Source, pixels: Pixels, load_view_level: bool) -> LoadedSource:
        if pixels.has_only_frame:
            return _SearchPicture(pixels.read_frame(), functools.partial(self._balance_image, source))
        if not source.is_panorama:
            halves = tuple(FlatCrop(self._balance_image(source, half)) for half in pixels.read_search_halves())
            return _SearchPhoto(
                halves,
                self._balance_image(source, pixels.read_frame().to_half_image()) if source.uses_full_frame else None,
            )
        coarse_level, prefilter_level = (
            self._read_panorama_level(source, pixels, level) for level in (COARSE_LEVEL, PREFILTER_LEVEL)
        )
        level = get_view_level(source)
        if level != PREFILTER_LEVEL and not load_view_level:
            return _SearchPanorama(
                coarse_level, prefilter_level, functools.partial(self._read_view_strips, source, level)
            )
        view_level = prefilter_level if level == PREFILTER_LEVEL else self._read_panorama_level(source, pixels, level)
        return _SearchPanorama(coarse_level, prefilter_level, lambda _: view_level)

    def _read_view_strips(self, source: Source, level: int, camera_view: View) -> Panorama:
        return self._read_with_repair(
            source, lambda pixels: self._read_panorama_level(source, pixels, level, camera_view)
        )

    def _read_panorama_level(
        self, source: Source, pixels: Pixels, level: int, camera_view: View | None = None
    ) -> Panorama:
        panorama = pixels.read_panorama(level, camera_view)
        return replace(panorama, image=self._balance_image(source, panorama.image))

    def _balance_image(self, source: Source, image: HalfImage) -> HalfImage:
        return (
            image.apply_matrix(compute_bradford_matrix(source.white_xy, D50_XY))
            if self._should_white_balance
            else image
        )


def _crop_search_half(frame: Frame, half: int) -> HalfImage:
    return frame.crop_half(half).resize_to(SEARCH_SIZE, SEARCH_SIZE)


def _count_entry_bytes(pixels: LoadedSource, byte_count: int) -> int:
    return byte_count + (pixels.frame.byte_count if isinstance(pixels, _SearchPicture) else 0)
