"""The render stage: streams each shard's samples from recipes and the cache into a tar file, then writes the index."""

from __future__ import annotations

import bisect
import functools
import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pipeline import storage
from pipeline.config.job import Job
from pipeline.config.settings import Settings
from pipeline.core.environment import deduplicate_environments, get_environment
from pipeline.core.errors import DiskFullError
from pipeline.core.prefetch import map_with_prefetch
from pipeline.planning import diagnostics, disk_space, sample_order
from pipeline.search.worker_context import get_worker_context
from pipeline.shards.codec import Sample
from pipeline.shards.index import build_index_table, get_index_path
from pipeline.shards.manifest import MAX_FILES_PER_DIRECTORY, Shard, get_shard_path
from pipeline.shards.tar import Span, TarWriter
from pipeline.sources.retained_parts import RetainedParts, use_retained_parts
from pipeline.sources.source import Source
from pipeline.stages.phases import IndexSummary, Phase, PipelineState, SelectionPlan
from pipeline.stages.select import read_selected_recipes
from pipeline.storage import serialization
from simulation.pixels.crops import SEARCH_SIZE


@dataclass(frozen=True)
class ShardPlan:
    """The path of one shard, and the ranges of selected recipes that it contains."""

    split: str
    size: int
    path: str
    row_ranges: tuple[tuple[int, int, int], ...]  # (bucket, start, stop), among the rows of this split and size
    task_index: int  # the shards of one split and size that have the same value are written together

    @property
    def sample_count(self) -> int:
        return sum(stop - start for _, start, stop in self.row_ranges)


@dataclass(frozen=True)
class RenderedShard:
    """A shard's manifest entry and sample offsets. It is stored as JSON in the shard's completion marker."""

    shard: Shard
    spans: list[Span]
    made_with: dict[str, str] = field(default_factory=dict)  # the worker's CPU and library versions


def generate_shard_plans(
    settings: Settings, plan: SelectionPlan, existing_shards: Sequence[Shard] = ()
) -> Iterator[ShardPlan]:
    """Yield the shards that hold the recipes of `plan`, numbered after `existing_shards`.

    Within a split and size, their sample counts differ by at most one.
    """
    for size in reversed(settings.sizes):
        max_samples = disk_space.compute_shard_capacity(settings, size)
        shards_by_split = {
            split: list(_split_into_shards(plan.buckets, counts[size], max_samples))
            for split, counts in plan.counts.items()
        }
        existing_counts = Counter(shard.split for shard in existing_shards if shard.size == size)
        is_nested = existing_counts.total() + sum(map(len, shards_by_split.values())) > MAX_FILES_PER_DIRECTORY
        for split, shards in shards_by_split.items():
            for shard_index, (row_ranges, task_index) in enumerate(shards, existing_counts[split]):
                path = get_shard_path(split, size, shard_index, is_nested)
                yield ShardPlan(split, size, path, row_ranges, task_index)


def _split_into_shards(
    buckets: Sequence[int], counts: Sequence[int], max_samples: int
) -> Iterator[tuple[tuple[tuple[int, int, int], ...], int]]:
    """Yield the `row_ranges` and `task_index` of each shard. `counts` is as in `SelectionPlan`."""
    if not (total := sum(counts)):
        return
    lane_sizes = np.reshape(counts, (-1, len(buckets)))
    # A segment is the part of one lane that is in one bucket.
    first_rows, offsets = (lane_sizes.cumsum(0) - lane_sizes).ravel().tolist(), np.cumsum([0, *counts]).tolist()
    lane_count = len(lane_sizes)
    shard_count = sample_order.count_shards(total, max_samples, lane_count)
    tasks_per_position = sample_order.compute_tasks_per_position(shard_count, lane_count)
    for i in range(shard_count):
        start, stop = total * i // shard_count, total * (i + 1) // shard_count
        row_ranges = tuple(
            (
                buckets[segment % len(buckets)],
                first_rows[segment] + max(start - offsets[segment], 0),
                first_rows[segment] + min(stop - offsets[segment], counts[segment]),
            )
            for segment in range(bisect.bisect_right(offsets, start) - 1, bisect.bisect_left(offsets, stop))
            if counts[segment]
        )
        lane, position = divmod(i, math.ceil(shard_count / lane_count))
        yield row_ranges, position * tasks_per_position + lane * tasks_per_position // lane_count


def group_into_tasks(shard_plans: Iterable[ShardPlan]) -> list[list[ShardPlan]]:
    """Return the shards of each render task."""
    plans_by_task = defaultdict(list)
    for plan in shard_plans:
        plans_by_task[plan.size, plan.split, plan.task_index].append(plan)
    return list(plans_by_task.values())


def plan_shards(job: Job, state: PipelineState) -> list[list[ShardPlan]]:
    """Return the shards of each task, or abort the job if it has no renderable sample or too little disk space."""
    existing_shards = job.open_previous_dataset().all_shards
    shard_plans = list(generate_shard_plans(job.settings, state.plan, existing_shards))
    if not shard_plans and not existing_shards and job.settings.sample_count != 0:
        reason = diagnostics.explain_unrendered_size(job.settings, job.settings.sizes[0])
        diagnostics.abort_job(
            job, f"No sample can be rendered: {reason}, or add {SEARCH_SIZE} to --sizes.", state.search_counts
        )
    missing_counts = Counter[int]()
    for shard in shard_plans:
        if storage.is_remote(job.directory) or not storage.file_exists(job.get_url(shard.path)):
            missing_counts[shard.size] += shard.sample_count
    if message := disk_space.get_disk_space_error(job, missing_counts):
        diagnostics.abort_job(job, message, state.search_counts, DiskFullError)
    for size in job.settings.sizes:
        job.emit_event(
            "planned", f"render {size}²", sum(shard.sample_count for shard in shard_plans if shard.size == size)
        )
    return group_into_tasks(shard_plans)


def render_shards(job: Job, plans: Sequence[ShardPlan]) -> list[tuple[str, RenderedShard]]:
    """Write the shards of one task together, except those that exist and match their completion markers.

    Returns:
        For each shard, the path of the index file that covers it, and the shard.
    """
    rendered_shards: list[RenderedShard] = []
    generations = {}
    for plan in plans:
        file_info = storage.get_file_info(job.get_url(plan.path))
        marker_url = get_completion_marker_url(job, plan.path)
        rendered_shard = serialization.read_record(RenderedShard, marker_url) if file_info else None
        if (
            file_info
            and rendered_shard
            and file_info.size == rendered_shard.shard.bytes
            and file_info.crc32c in (None, rendered_shard.shard.crc32c)
        ):
            job.emit_event("done", f"render {plan.size}²", plan.sample_count)
            rendered_shards.append(rendered_shard)
        else:
            generations[plan] = file_info.generation if file_info else storage.ABSENT_GENERATION
    try:
        with ExitStack() as stack:
            entries = read_task_recipes(job, list(generations))
            writers = [
                stack.enter_context(_open_shard(job, plan, generation, rendered_shards))
                for plan, generation in generations.items()
            ]
            samples = render_samples(job, [recipe for _, recipe in entries], plans[0].size) if entries else ()
            for (plan_index, _), sample in zip(entries, samples, strict=True):
                writers[plan_index].add_sample(sample)
    except FileExistsError:
        if not storage.is_remote(job.directory):
            raise
        return render_shards(job, plans)  # a runner may start a task twice, and the first to finish a shard is used
    return [(get_index_path(rendered.shard), rendered) for rendered in rendered_shards]


@contextmanager
def _open_shard(
    job: Job, plan: ShardPlan, generation: storage.Generation | None, rendered_shards: list[RenderedShard]
) -> Iterator[TarWriter]:
    """Yield a writer for the shard of `plan`. Then publish it with its marker, and append it to `rendered_shards`."""
    empty_shard = Shard(plan.path, plan.split, plan.size, 0, 0, "", growth=job.append_index)
    with storage.open_write(job.get_url(plan.path), generation) as file:
        writer = TarWriter(file, get_worker_context(job).dataset, empty_shard)
        yield writer
        rendered_shard = RenderedShard(*writer.finish_archive(), get_environment())
    storage.write(get_completion_marker_url(job, plan.path), serialization.to_json(rendered_shard))
    rendered_shards.append(rendered_shard)


def write_index(job: Job, group: tuple[str, Iterable[RenderedShard]]) -> IndexSummary:
    """Write one index file. `group` is its relative path and the shards that it covers."""
    path, rendered_shards = group[0], sorted(group[1], key=lambda rendered: rendered.shard.path)
    rows = build_index_table((rendered.shard, rendered.spans) for rendered in rendered_shards)
    serialization.write_table(job.get_url(path), rows)
    return IndexSummary(
        [rendered.shard for rendered in rendered_shards],
        len(rows["key"].unique()),
        deduplicate_environments(rendered.made_with for rendered in rendered_shards),
    )


def add_indexes(job: Job, indexes: Sequence[IndexSummary], state: PipelineState) -> PipelineState:
    """Return `state` with the summaries of the index files."""
    return replace(state, indexes=tuple(indexes))


def get_completion_marker_url(job: Job, path: str) -> str:
    """Return the URL of the `RenderedShard` record that is written once the shard at `path` is complete."""
    return job.get_work_url("written", f"{path}.json")


def read_task_recipes(job: Job, plans: Sequence[ShardPlan]) -> list[tuple[int, Any]]:
    """Return (index in `plans`, recipe) for each sample of a task, by run. Each shard keeps its order."""
    read_bucket = functools.cache(functools.partial(read_selected_recipes, job))

    def iterate_entries(plan_index: int, plan: ShardPlan) -> Iterator[tuple[tuple[int, float], int, Any]]:
        for bucket, start, stop in plan.row_ranges:
            table = read_bucket(bucket, plan.split, plan.size)[start:stop]
            recipes = serialization.from_table(get_worker_context(job).kind.recipe, table)
            for rank, recipe in zip(table["rank"].to_pylist(), recipes, strict=True):
                yield (bucket, rank), plan_index, recipe

    entries = heapq.merge(*itertools.starmap(iterate_entries, enumerate(plans)), key=lambda entry: entry[0])
    return [(plan_index, recipe) for _, plan_index, recipe in entries]


def render_samples(job: Job, recipes: Sequence[Any], size: int) -> Iterator[Sample]:
    """Yield the sample of each of `recipes` at `size` x `size` pixels, in order.

    Consecutive recipes with the same primary source form a run, which reads each part of that source once.
    """
    context = get_worker_context(job)
    source_cache = context.simulator.source_cache  # initialize it before the prefetch threads start
    if size > SEARCH_SIZE:
        source_cache.release_memory()
    is_remote = storage.is_remote(job.spec.cache_directory) or storage.is_remote(job.directory)

    def get_primary_source(recipe: Any) -> Source:
        sources = context.get_recipe_sources(recipe)
        return sources[sample_order.get_primary_index(sources)]

    def iterate_entries() -> Iterator[tuple[Any, RetainedParts | None]]:
        for source, group in itertools.groupby(recipes, get_primary_source):
            run = list(group)
            yield from zip(run, itertools.repeat(RetainedParts(source) if len(run) > 1 else None))

    def render_sample(entry: tuple[Any, RetainedParts | None]) -> Sample:
        recipe, retained_parts = entry
        with use_retained_parts(retained_parts):
            return Sample(recipe.key, context.simulator.render(recipe, size), serialization.to_dict(recipe))

    # Prefetching overlaps the reads of the next samples with the upload of the current one.
    for sample in map_with_prefetch(render_sample, iterate_entries(), is_remote * (2 if size > SEARCH_SIZE else 16)):
        yield sample
        job.emit_event("done", f"render {size}²", 1)


PHASES = (Phase(plan_shards, render_shards, add_indexes, merge_group=write_index),)
