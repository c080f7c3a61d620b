"""Plan and price the paper's job by running the real planning code on a synthetic catalogue of the same size.

python -m benchmarks.plan
"""

from __future__ import annotations

import math
import time
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from rich.filesize import decimal

from benchmarks.measure import format_markdown_table
from pipeline.config.settings import Settings
from pipeline.core.hashing import apportion_counts
from pipeline.kinds.reflection import KIND
from pipeline.planning import disk_space, read_estimates
from pipeline.planning.configure import build_settings
from pipeline.planning.machines import DEFAULT_MACHINE
from pipeline.planning.prices import CloudCost, Prices
from pipeline.planning.sample_order import MAX_LANE_COUNT, WINDOW_ROWS, assign_lanes, compute_lane_count
from pipeline.search.rounds import ROUND_COUNT, plan_round
from pipeline.search.units import SearchCounts
from pipeline.sources.cache import DecodeResult, get_search_bytes
from pipeline.sources.cache_layout import estimate_cached_bytes
from pipeline.sources.cache_loader import IngestResult
from pipeline.sources.candidate_space import CandidateSpace
from pipeline.sources.catalogue import build_catalogue
from pipeline.sources.listing.listed_file import ListedFile
from pipeline.sources.source import ImageMetadata, Source
from pipeline.stages.phases import SelectionPlan
from pipeline.stages.render import generate_shard_plans, group_into_tasks
from pipeline.stages.select import BUCKET_ROWS, compute_quotas, compute_rank_cutoff
from simulation.pixels.crops import VIEW_PANORAMA_WIDTH

PHOTO = ImageMetadata(width=4288, height=2848, is_raw=True, camera="camera", exposure=1.0, median_y=0.1)
PANORAMA = ImageMetadata(width=7768, height=3884, is_panorama=True, median_y=0.1, view_turn=VIEW_PANORAMA_WIDTH)
CORPUS = [("outdoor", PHOTO)] * 10_547 + [("indoor", PHOTO)] * 2_256 + [("indoor", PANORAMA)] * 2_233
ACCEPTANCE_RATE, FRACTION_AT_2048 = 0.1, 0.87  # from section 5.1 of the paper
RECIPE_BYTES = 157  # in Parquet, measured on 4,044 recipes
# CPU times from benchmarks.speed and benchmarks.real_sizes. The search time is for "the paper's mix", which has a
# similar acceptance rate.
SECONDS_PER_CANDIDATE = 0.837e-3
INGEST_SECONDS_PER_MEGAPIXEL = {"photo": 1.43 / 24, "panorama": 2.69 / 30.2}
SECONDS_PER_2048_SAMPLE = {"npy": 0.196, "compact": 0.198}  # compact on Python 3.13
DECODE_SECONDS_PER_BYTE = 0.57e-9  # for each byte of the compressed cache, which the times above exclude
RAW_BYTES_PER_PIXEL, MACHINE_COUNT = 2, 20


class ResourceUsage(NamedTuple):
    """The CPU time and I/O of part of a job."""

    cpu_seconds: float
    bytes_read: float
    bytes_written: float
    request_count: float


def sample_source_pairs(space: CandidateSpace) -> list[list[Source]]:
    """Return the sources of `WINDOW_ROWS` random candidates, in random order."""
    pairs = [
        batch.get_sources(i)
        for tile, count in zip(space.tiles, apportion_counts(WINDOW_ROWS, space.weights).tolist(), strict=True)
        for batch in [tile.sample_candidates(0, 0, count)]
        for i in range(count)
    ]
    return [pairs[i] for i in np.random.default_rng(0).permutation(len(pairs))]


def measure_mixing(settings: Settings, sources: list[Source], source_pairs: list[list[Source]]) -> list[list[str]]:
    """Order one window of train samples, and return table rows that compare its shards with those of a shuffle."""
    paths = np.array([[int(source.path) for source in pair] for pair in source_pairs if pair[0].split == "train"])
    rng, row_indices = np.random.default_rng(0), np.arange(len(paths))
    columns = {"key": row_indices.astype(str), "split": ["train"] * len(paths), "rank": row_indices, "row": row_indices}
    columns |= {"at_256": row_indices >= 0, "at_2048": rng.random(len(paths)) < FRACTION_AT_2048}
    for index, (name, crop_names) in enumerate(zip(KIND.schema.source_columns, KIND.crop_columns, strict=True)):
        columns |= {name: paths[:, index].astype(str)} | dict.fromkeys(crop_names, rng.random(len(paths)))
    (table,) = assign_lanes([pa.table(columns)], settings, sources, {"train": MAX_LANE_COUNT})
    table, rows = table.sort_by("lane"), []
    for size in settings.sizes:
        capacity, repeat_counts = disk_space.compute_shard_capacity(settings, size), []
        for order in (table["row"].to_numpy(), row_indices):
            stored_paths = paths[order[columns[f"at_{size}"][order]]]
            shards = np.sort(stored_paths[: len(stored_paths) // capacity * capacity].reshape(-1, 2 * capacity))
            repeat_counts.append((np.diff(shards) == 0).sum(1).mean())
        rows.append([f"repeated sources in a {size}² shard", "{:.3g}; shuffled, {:.3g}".format(*repeat_counts)])
    distinct_fraction = len(np.unique(paths, axis=0)) / len(paths)
    return [*rows, [f"distinct pairs in {len(paths):,} train samples", f"{distinct_fraction:.0%}"]]


def format_reads(reads: np.ndarray) -> str:
    """Format an array of (bytes, requests)."""
    return f"{decimal(int(reads[0]))} in {reads[1] / 1e6:.1f} million requests"


def estimate_ingest_seconds(metadata: ImageMetadata) -> float:
    """Return the CPU seconds needed to ingest one source."""
    source_type = "panorama" if metadata.is_panorama else "photo"
    return metadata.width * metadata.height / 1e6 * INGEST_SECONDS_PER_MEGAPIXEL[source_type]


def format_price_table(
    settings: Settings,
    search_usage: ResourceUsage,
    sample_count_by_size: dict[int, int],
    sample_usage_by_size: dict[int, ResourceUsage],
) -> str:
    """Return a Markdown table of the job's I/O, core-hours and price with each codec, and with no rendering.

    `search_usage` covers every stage before rendering, and `sample_usage_by_size` the reads of one sample. A sample's
    render time is assumed to be proportional to its pixel count. Compact shards are assumed to have the same runs.
    """
    rows = []
    for label, codec in (("plain", "npy"), ("`--codec compact`", "compact"), ("recipes only, `--samples 0`", "")):
        usage = np.array(search_usage)
        for size, sample_count in sample_count_by_size.items() if codec else ():
            pixel_ratio = KIND.schema.count_pixels(size) / KIND.schema.count_pixels(2048)
            sample_bytes = disk_space.estimate_sample_bytes(settings.model_copy(update={"codec": codec}), size)
            request_count = read_estimates.REQUESTS_PER_SHARD * sample_bytes / (settings.shard_mb * 1e6)
            write_usage = ResourceUsage(SECONDS_PER_2048_SAMPLE[codec] * pixel_ratio, 0, sample_bytes, request_count)
            usage += sample_count * np.add(sample_usage_by_size[size], write_usage)
        cpu_seconds, bytes_read, bytes_written, request_count = map(round, usage)
        bill = CloudCost.from_usage(
            cpu_seconds / 3600, bytes_read, bytes_written, DEFAULT_MACHINE, Prices(), request_count
        )
        transfers = decimal(bytes_read), decimal(bytes_written), f"{request_count / 1e6:.1f} million"
        cloud_hours = f"{bill.core_hours:.0f}", f"{bill.core_hours / MACHINE_COUNT / DEFAULT_MACHINE.core_count:.1f}"
        dollars = (f"${amount:,.0f}" for amount in (bill.compute, bill.compute_flexrs, bill.storage_month))
        rows.append([label, *transfers, f"{cpu_seconds / 3600:.0f}", *cloud_hours, *dollars])
    wall_time_title = f"hours on {MACHINE_COUNT * DEFAULT_MACHINE.core_count} cores"
    time_titles = ["core-hours on local disks", "core-hours", wall_time_title]
    return format_markdown_table(
        ["job", "reads", "writes", "requests", *time_titles, "compute", "with FlexRS", "storage per month"], rows
    )


def main() -> None:
    """Plan the job, and print a table of its parts and a table of prices."""
    settings, start_time = build_settings({}, preset="paper"), time.process_time()
    files = [
        IngestResult(ListedFile(f"{i}", "", "", 0, "", scene), f"{i}", DecodeResult(metadata))
        for i, (scene, metadata) in enumerate(CORPUS)
    ]
    sources = build_catalogue(files, settings)
    space, unit_counts = CandidateSpace.from_sources(sources, KIND.pairings, settings), list[SearchCounts]()
    for round_index in range(ROUND_COUNT):
        for unit in plan_round(space, settings, round_index, list(unit_counts)):
            tile = space.tiles[unit.tile]
            accepted_count = round((unit.stop - unit.start) * ACCEPTANCE_RATE)
            unit_counts.append(SearchCounts(unit, tile.split, tile.pair, accepted_count, {}, {}, {}))
    sample_quotas = compute_quotas(settings, unit_counts)
    bucket_count = -(-sum(sample_quotas.values()) // BUCKET_ROWS)
    segment_sizes_by_split = {
        split: {
            size: apportion_counts(count, np.ones(bucket_count * compute_lane_count(settings, quota))).tolist()
            for size, count in ((256, quota), (2048, round(quota * FRACTION_AT_2048)))
        }
        for (split, _), quota in sample_quotas.items()
    }
    shards = list(generate_shard_plans(settings, SelectionPlan(list(range(bucket_count)), segment_sizes_by_split, {})))
    planning_seconds = time.process_time() - start_time

    large_units = [counts for counts in unit_counts if counts.unit.start or counts.candidates > 100]
    unit_sizes = np.array([counts.candidates for counts in large_units])
    estimator = read_estimates.ReadEstimator(settings, sources)
    search_reads = estimator.estimate_search_reads(settings.candidates, MACHINE_COUNT * DEFAULT_MACHINE.core_count)
    shuffled_count = sum(quota * compute_rank_cutoff(quota) for quota in sample_quotas.values())
    recipe_count, search_cache_bytes = sum(counts.kept for counts in unit_counts), sum(map(get_search_bytes, sources))
    cache_bytes, max_unit_recipes = sum(map(estimate_cached_bytes, sources)), max(counts.kept for counts in unit_counts)
    size_summary = (
        f"median {np.median(unit_sizes):,.0f} candidates, largest {unit_sizes.max() / unit_sizes.sum():.2%} of the job"
    )
    pair_count = sum(math.prod(len(block.sources) for block in tile.blocks) for tile in space.tiles)
    shuffled_size = decimal(int(RECIPE_BYTES * shuffled_count))
    rows = [
        ["planning", f"{planning_seconds:.0f} s of CPU"],
        ["cache", f"{decimal(cache_bytes)}, of which the search uses {decimal(search_cache_bytes)}"],
        ["search units", f"{len(large_units):,} in {len(space.tiles):,} tiles; {size_summary}"],
        ["pairs of sources in those tiles", f"{pair_count / 1e6:.1f} million"],
        ["read by the search", format_reads(search_reads)],
        ["recipes written", f"{recipe_count:,}, {decimal(RECIPE_BYTES * recipe_count)}"],
        ["recipes shuffled", f"{shuffled_count:,.0f}, {shuffled_size}, into {bucket_count} buckets"],
        ["maximum recipes in one worker", f"{max_unit_recipes:,} of a unit, or {WINDOW_ROWS:,} to order"],
    ]
    sample_count_by_size = {
        size: sum(shard.sample_count for shard in shards if shard.size == size) for size in settings.sizes
    }
    source_pairs, sample_usage_by_size = sample_source_pairs(space), {}
    for size, sample_count in sample_count_by_size.items():
        reads, unshared_reads = (
            estimator.estimate_sample_reads(source_pairs[::10], size, count) for count in (settings.samples, 1)
        )
        # Retained parts are decoded again for each sample.
        sample_usage_by_size[size] = ResourceUsage(unshared_reads[0] * DECODE_SECONDS_PER_BYTE, reads[0], 0, reads[1])
        read_summaries = [format_reads(sample_count * sample_reads) for sample_reads in (reads, unshared_reads)]
        rows.append([f"read to render {size}²", "; without runs, ".join(read_summaries)])
    for size in settings.sizes:
        shard_lengths = [shard.sample_count for shard in shards if shard.size == size]
        sample_sizes = (
            disk_space.estimate_sample_bytes(settings.model_copy(update={"codec": codec}), size)
            for codec in ("npy", "compact")
        )
        npy_size, compact_size = (decimal(int(sum(shard_lengths) * byte_count)) for byte_count in sample_sizes)
        task_count = len(group_into_tasks(shard for shard in shards if shard.size == size))
        shard_summary = f"{len(shard_lengths):,} of at most {max(shard_lengths)} samples, in {task_count:,} tasks"
        rows.append([f"{size}² shards", f"{shard_summary}; {npy_size}, or {compact_size} compact"])
    rows += measure_mixing(settings, sources, source_pairs)
    print(format_markdown_table(["the paper's job", "planned"], rows))

    pixel_count = sum(source.width * source.height for source in sources)
    search_seconds = settings.candidates * SECONDS_PER_CANDIDATE + search_reads[0] * DECODE_SECONDS_PER_BYTE
    search_usage = ResourceUsage(
        cpu_seconds=sum(map(estimate_ingest_seconds, sources)) + search_seconds,
        bytes_read=pixel_count * RAW_BYTES_PER_PIXEL + search_reads[0],
        bytes_written=cache_bytes + RECIPE_BYTES * recipe_count,
        request_count=read_estimates.REQUESTS_PER_SOURCE_FILE * len(sources) + search_reads[1],
    )
    print(f"\n{format_price_table(settings, search_usage, sample_count_by_size, sample_usage_by_size)}")


if __name__ == "__main__":
    main()
