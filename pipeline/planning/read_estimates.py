"""Estimates the bytes and requests with which the search and render stages read the cache.

The estimates follow the cache's layout, the tiles of `candidate_space` and the runs of `sample_order`. They assume
typical views and typical compression. `benchmarks.reads` compares them with the counts of a real job.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.config.settings import Settings
from pipeline.kinds import get_kind
from pipeline.planning import sample_order
from pipeline.planning.disk_space import compute_shard_capacity
from pipeline.search import rounds
from pipeline.sources import cache_layout, candidate_space, memory_cache
from pipeline.sources.cache import COARSE_LEVEL, FULL_LEVEL, PREFILTER_LEVEL, get_search_bytes, get_view_level
from pipeline.sources.retained_parts import RetainedParts
from pipeline.sources.source import ImageMetadata, Source
from simulation.glass_sampling import scale_to_span
from simulation.pixels.crops import SEARCH_SIZE
from simulation.pixels.panorama import View
from simulation.settings import GlassSettings

# Besides reads of the cache's pixels, and the chunks of an upload, which are part of its cost for each byte.
REQUESTS_PER_SOURCE_FILE = 9  # to read it, and to look up and write its digest and its cache entry
REQUESTS_PER_SHARD = 4  # to look it up, read its recipes, start its upload and write its completion marker
_TRACED_CROP_COUNT = 128  # for each shape of source
_LAST_ROUND_FRACTION = 0.1  # of the candidates, in a search that is sized by `settings.samples`


@dataclass(frozen=True)
class ReadEstimator:
    """Estimates the reads of a job. Each estimate is an array of (bytes, requests)."""

    settings: Settings
    sources: Sequence[Source]  # the job's used sources, or a representative subset
    source_ratio: float = 1  # the job's source count divided by that of `sources`

    def estimate_search_reads(self, candidate_count: int, worker_count: int) -> np.ndarray:
        """Estimate the reads of a search of `candidate_count` candidates by `worker_count` processes.

        If the sources exceed a worker's memory budget, each work unit reads the sources that it uses again.
        """
        source_count = self.source_ratio * len(self.sources)
        reads = self.source_ratio * np.sum([_estimate_load_reads(_get_shape(source)) for source in self.sources], 0)
        if self._search_bytes <= memory_cache.MEMORY_BUDGET_BYTES:
            return reads + np.array([0, source_count])
        reads = np.zeros(2)
        for round_count in self._list_round_sizes(candidate_count):
            unit_size = rounds.compute_unit_size(round_count)
            for pools, pool_ratio, fraction in self._list_pairings():
                reads += _estimate_pairing_reads(pools, pool_ratio, fraction * round_count, unit_size)
        # Each worker also reads the JSON file of each source that it uses.
        return reads + np.array([0, min(worker_count * source_count, reads[1])])

    def estimate_sample_reads(self, samples: Sequence[Sequence[Source]], size: int, sample_count: float) -> np.ndarray:
        """Estimate the mean reads for one of `sample_count` samples at `size`, given the sources of some `samples`."""
        primary_indices = list(map(sample_order.get_primary_index, samples))
        primary_counts = Counter(sources[i].path for sources, i in zip(samples, primary_indices, strict=True))
        reads = np.zeros(2)
        for is_panorama in (False, True):
            entries = [
                (sources, i)
                for sources, i in zip(samples, primary_indices, strict=True)
                if sources[i].is_panorama == is_panorama
            ]
            shape_counts = Counter((tuple(map(_get_shape, sources)), i) for sources, i in entries)
            # The probability that another sample has the same primary source as one of these.
            match_count = sum(primary_counts[sources[i].path] - 1 for sources, i in entries)
            probability = match_count / max(len(entries) * (len(samples) - 1), 1) / self.source_ratio
            for _, fraction in self._list_split_fractions():
                use_count = 1 + probability * min(sample_count, sample_order.WINDOW_ROWS)
                run_shape = self._estimate_run_shape(size, fraction * sample_count, use_count)
                for (shapes, primary_index), count in shape_counts.items():
                    for i, shape in enumerate(shapes):
                        has_context = i > 0
                        crop_reads = _trace_runs(
                            shape, size > SEARCH_SIZE, has_context, *(run_shape if i == primary_index else (1, 1))
                        )
                        reads += fraction * count * (np.array([1, self._get_miss_rate(size)]) @ crop_reads)
        return reads / len(samples)

    @functools.cached_property
    def _search_bytes(self) -> float:
        return self.source_ratio * sum(map(get_search_bytes, self.sources))

    def _get_miss_rate(self, size: int) -> float:
        """Return the fraction of a render's search-size crops that are not in memory."""
        if self._search_bytes <= memory_cache.MEMORY_BUDGET_BYTES / 2:
            return 0
        return 1 if size > SEARCH_SIZE else max(1 - memory_cache.MEMORY_BUDGET_BYTES / self._search_bytes, 0)

    def _estimate_run_shape(self, size: int, sample_count: float, use_count: float) -> tuple[int, int]:
        """Return the samples of one run in a task, and the number of runs, of a source with `use_count` samples."""
        lane_count = sample_order.compute_lane_count(self.settings, sample_count)
        stored_count = max(round(self.settings.apply_size_limit(size, sample_count)), 1)
        use_count *= stored_count / max(sample_count, 1)
        shard_count = sample_order.count_shards(stored_count, compute_shard_capacity(self.settings, size), lane_count)
        tasks_per_position = sample_order.compute_tasks_per_position(shard_count, lane_count)
        run_count = max(use_count / lane_count + 0.5, 1)
        # A task's samples begin and end within runs, which adds one run to each task.
        runs_per_sample = (run_count / use_count + shard_count / stored_count / lane_count) * tasks_per_position
        return max(round(1 / runs_per_sample), 1), round(run_count)

    def _list_round_sizes(self, candidate_count: int) -> list[int]:
        """Return the typical number of candidates in each round that has any."""
        settings = self.settings
        pairs = get_kind(settings.kind).pair_descriptions
        stratum_count = len(rounds.get_stratum_fractions(settings, pairs))
        pilot_count = min(rounds.PILOT_CANDIDATES_PER_STRATUM * stratum_count, candidate_count)
        last_fraction = 0.5 * (stratum_count > 1) if settings.candidates else _LAST_ROUND_FRACTION
        last_count = round(last_fraction * (candidate_count - pilot_count))
        return [count for count in (pilot_count, candidate_count - pilot_count - last_count, last_count) if count]

    def _list_split_fractions(self) -> list[tuple[float, float]]:
        """Return the fraction of the sources and of the candidates in each split that has both."""
        splits = self.settings.splits
        source_fractions = np.array(splits.sources) / sum(splits.sources)
        source_count = len(get_kind(self.settings.kind).schema.source_columns)
        weights = source_fractions**source_count if splits.uniform else splits.candidates * (source_fractions > 0)
        return [(source_fractions[i], weights[i] / weights.sum()) for i in np.flatnonzero(weights)]

    def _list_pairings(self) -> Iterator[tuple[list[list[Source]], float, float]]:
        """Yield the pools, their ratio as in `source_ratio`, and the share of candidates of each split and pairing."""
        pools_by_pair = {
            candidate_space.get_pairing_name(pairing): pools
            for pairing in get_kind(self.settings.kind).pairings
            if all(pools := [[source for source in self.sources if scene in (None, source.scene)] for scene in pairing])
        }
        stratum_fractions = rounds.get_stratum_fractions(self.settings, pools_by_pair)
        weights = [
            math.prod(sum(source.weight for source in pool) for pool in pools)
            if rounds.get_stratum(self.settings, pair) != pair
            else stratum_fractions.get(pair, 0)
            for pair, pools in pools_by_pair.items()
        ]
        for source_fraction, candidate_fraction in self._list_split_fractions():
            for pools, weight in zip(pools_by_pair.values(), weights, strict=True):
                if weight:
                    yield pools, source_fraction * self.source_ratio, candidate_fraction * weight / sum(weights)


def _estimate_pairing_reads(
    pools: Sequence[Sequence[Source]], pool_ratio: float, candidate_count: float, max_unit_size: float
) -> np.ndarray:
    """Estimate the reads of one round for a pairing, which has `pool_ratio` times the sources in `pools`."""
    block_counts = [
        math.ceil(pool_ratio * sum(map(candidate_space.get_block_bytes, pool)) / max_bytes)
        for pool, max_bytes in zip(pools, candidate_space.BLOCK_BYTES, strict=False)
    ]
    tile_count, matching_count = float(math.prod(block_counts)), candidate_space.MATCHING_COUNT
    if len(pools) > 1 and candidate_space.is_sparse_pairing(block_counts[0], block_counts[1], matching_count):
        tile_count *= 1 - (1 - (sum(block_counts) - 1) / tile_count) ** matching_count  # matchings can share a tile
    unit_count = min(tile_count * math.ceil(candidate_count / tile_count / max_unit_size), candidate_count)
    reads = np.zeros(2)
    for pool, block_count in zip(pools, block_counts, strict=True):
        weight_counts = Counter((_get_shape(source), source.weight) for source in pool)
        block_weight = pool_ratio * sum(source.weight for source in pool) / block_count
        for (shape, weight), count in weight_counts.items():
            use_count = candidate_count / unit_count * weight / block_weight  # of one source, in one unit
            reads += unit_count * count * pool_ratio / block_count * _estimate_load_reads(shape, use_count)
    return reads


def _estimate_load_reads(shape: ImageMetadata, use_count: float = math.inf) -> np.ndarray:
    """Estimate the reads of a source of which a work unit has `use_count` candidates on average."""
    ranges, view_reads = [cache_layout.list_search_parts(shape)], np.zeros(2)
    if shape.is_panorama:
        levels = {COARSE_LEVEL, PREFILTER_LEVEL, get_view_level(shape)}
        if len(levels) == 3 and use_count < memory_cache.FULL_READ_CANDIDATE_COUNT:
            levels.remove(get_view_level(shape))
            view_reads = use_count * memory_cache.PREFILTER_PASS_RATE * _trace_runs(shape, False, False, 1, 1)[1]
        ranges = [parts for level in levels for parts in cache_layout.list_view_parts(shape, level)]
    part_bytes = cache_layout.estimate_part_bytes(shape)
    load_reads = np.array([sum(part_bytes[parts].sum() for parts in ranges), len(ranges)])
    return -math.expm1(-use_count) * load_reads + view_reads


def _get_shape(source: Source) -> ImageMetadata:
    """Return the metadata that determines the layout of the entry of `source`."""
    return _create_shape(source.width, source.height, source.is_panorama, source.approximate, source.view_turn)


@functools.lru_cache(1024)
def _create_shape(width: int, height: int, is_panorama: bool, approximate: bool, view_turn: int) -> ImageMetadata:
    return ImageMetadata(
        width=width, height=height, is_panorama=is_panorama, approximate=approximate, view_turn=view_turn
    )


@functools.lru_cache(1024)
def _trace_runs(shape: ImageMetadata, is_large: bool, has_context: bool, run_length: int, run_count: int) -> np.ndarray:
    """Return the mean reads for one sample of a source whose crops are sorted into `run_count` runs.

    Returns:
        [2, 2]: the (bytes, requests) of full-size crops, then those of search-size crops, which may be in memory.
    """
    part_bytes, reads, rng = cache_layout.estimate_part_bytes(shape), np.zeros((2, 2)), np.random.default_rng(0)

    def count_read(row: int, begin: int, end: int) -> list[np.ndarray]:
        reads[row] += part_bytes[begin:end].sum(), 1
        return [part_bytes[:0]] * (end - begin)

    traced_run_count = math.ceil(_TRACED_CROP_COUNT / run_length)
    for run_index in range(traced_run_count):
        retained_parts, first_position = RetainedParts(shape), run_index * run_count // traced_run_count
        for position in np.sort(first_position + rng.random(run_length)) / run_count:
            crop_ranges, context_ranges = _list_sample_parts(shape, is_large, position, rng)
            for row, ranges in ((int(not is_large), crop_ranges), (1, context_ranges * has_context)):
                for parts in ranges:
                    retained_parts.read_parts("", parts.start, parts.stop, functools.partial(count_read, row))
        if run_length == 1 and not shape.is_panorama:  # every crop of a photo has the same cost
            return reads
    return reads / (traced_run_count * run_length)


def _list_sample_parts(
    shape: ImageMetadata, is_large: bool, position: float, rng: np.random.Generator
) -> tuple[list[range], list[range]]:
    """Return the ranges of parts for a crop and for its context. `position` in [0, 1) selects the half or the yaw."""
    if not shape.is_panorama:
        search_parts = cache_layout.list_search_parts(shape)
        return [cache_layout.list_half_parts(shape, int(2 * position)) if is_large else search_parts], [search_parts]
    glass = GlassSettings()
    view = View(
        360 * position, *(scale_to_span(span, rng.random()) for span in (glass.panorama_pitch_deg, glass.fov_deg))
    )
    return (
        cache_layout.list_view_parts(shape, FULL_LEVEL if is_large else get_view_level(shape), view),
        cache_layout.list_view_parts(shape, PREFILTER_LEVEL, view.get_adjacent_view(to_right=rng.random() < 0.5)),
    )
