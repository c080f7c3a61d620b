"""The select stage: determines which accepted recipes are rendered, and in what order.

Each recipe gets a rank from a hash of its key, and rank order is the shuffle. Recipes are partitioned into buckets by
rank. One pass, with one bucket in memory at a time, selects those that the quotas and `balance.max_uses` allow. When
appending, the existing samples come first in that pass, so that they count towards every quota and limit.

In a large dataset, `sample_order` then rearranges the selected recipes into lanes, a window of buckets at a time.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline import storage
from pipeline.config.job import Job
from pipeline.config.settings import Settings
from pipeline.core.hashing import apportion_counts
from pipeline.kinds import get_kind
from pipeline.planning import diagnostics, sample_order
from pipeline.search.replay import group_keys_by_unit
from pipeline.search.rounds import (
    HELD_OUT_SPLITS,
    allocate_fairly,
    get_min_held_out_count,
    get_stratum,
    get_stratum_fractions,
    is_evenly_balanced,
)
from pipeline.search.units import SearchCounts, WorkUnit, compute_ranks, compute_renderable_mask, sum_search_counts
from pipeline.search.worker_context import get_worker_context
from pipeline.shards.index import group_by_index_file
from pipeline.shards.layout import PLAN, RECIPES
from pipeline.shards.manifest import SPLITS
from pipeline.stages.phases import Phase, PipelineState, SelectionPlan
from pipeline.storage import serialization

BUCKET_ROWS = 10_000
_EXISTING_BUCKET = -1  # holds the recipes that were rendered before this append
QuotaKey = tuple[str, str]  # a split and a stratum


@dataclass(frozen=True)
class PartitionTask:
    """The parameters for ranking one work unit's recipes and partitioning them into buckets."""

    unit: WorkUnit
    rank_scale: float  # maps each (split, stratum) quota to ranks below 1, which spreads it over all shards
    rank_cutoff: float  # recipes at or above this rank cannot be selected
    buckets_per_rank: float
    existing_keys: tuple[str, ...]  # the keys that are already rendered


def compute_quotas(settings: Settings, search_counts: Sequence[SearchCounts]) -> dict[QuotaKey, int]:
    """Return the number of samples to select for each (split, stratum). Zero quotas are omitted."""
    accepted_counts = _count_accepted_recipes(settings, search_counts)
    fractions = get_stratum_fractions(settings, (unit_counts.pair for unit_counts in search_counts))
    split_counts = {name: np.array([accepted_counts[split, name] for split in SPLITS]) for name in fractions}
    available_counts = np.array([counts.sum() for counts in split_counts.values()])
    quota_counts = Counter[QuotaKey]()
    for name, quota in zip(
        fractions, _compute_stratum_quotas(settings, np.array(list(fractions.values())), available_counts), strict=True
    ):
        counts = apportion_counts(min(quota, split_counts[name].sum()), split_counts[name])
        # Give every split with accepted recipes at least one sample, even in a small run.
        for split_index in np.flatnonzero((counts == 0) & (split_counts[name] > 0)):
            if counts.max() > 1:
                counts[counts.argmax()] -= 1
                counts[split_index] = 1
        quota_counts.update({(split, name): count for split, count in zip(SPLITS, counts.tolist(), strict=True)})
    for split in HELD_OUT_SPLITS:
        _transfer_train_quota(
            quota_counts, accepted_counts, split, get_min_held_out_count(settings, quota_counts.total())
        )
    return +quota_counts


def _transfer_train_quota(
    quota_counts: Counter[QuotaKey], accepted_counts: Counter[QuotaKey], split: str, min_count: int
) -> None:
    """Raise the total quota of `split` towards `min_count`, in place.

    Each sample is taken from the train quota of the same stratum, so the strata's totals do not change.
    """
    strata = sorted({name for _, name in quota_counts})
    for _ in range(min_count - sum(quota_counts[split, name] for name in strata)):
        eligible_strata = [
            name
            for name in strata
            if quota_counts[split, name] < accepted_counts[split, name] and quota_counts["train", name] > 1
        ]
        if not eligible_strata:
            break
        name = min(eligible_strata, key=lambda name: quota_counts[split, name])
        quota_counts["train", name] -= 1
        quota_counts[split, name] += 1


def _compute_stratum_quotas(settings: Settings, fractions: np.ndarray, available_counts: np.ndarray) -> list[int]:
    if is_evenly_balanced(settings):
        return (
            available_counts
            if settings.sample_count is None
            else allocate_fairly(available_counts, settings.sample_count)
        ).tolist()
    total = settings.sample_count
    if total is None:  # limited by the stratum with the fewest recipes for its fraction
        total = int(min((available_counts / fractions)[available_counts > 0], default=0))
    return apportion_counts(total, fractions).tolist()


def compute_rank_cutoff(quota: int) -> float:
    """Return a rank below which at least `quota` recipes fall, with a margin of seven standard deviations."""
    return 1 + 7 / math.sqrt(quota) + 30 / quota


def list_partitions(job: Job, state: PipelineState) -> list[PartitionTask]:
    """Return a task for each work unit with selectable or existing recipes, or none if the selection is stored.

    Raises:
        GlassworkError: If the search produced no sample.
    """
    settings, search_counts = job.settings, state.search_counts
    if storage.file_exists(job.get_work_url(PLAN)):
        return []
    quota_counts, accepted_counts = (
        compute_quotas(settings, search_counts),
        _count_accepted_recipes(settings, search_counts),
    )
    if not quota_counts and (settings.sample_count != 0 or not any(accepted_counts.values())):
        diagnostics.abort_job(
            job, diagnostics.format_no_samples_error(settings, sum_search_counts(search_counts)), search_counts
        )
    if (existing_keys := state.existing_keys) is None:
        paths = group_by_index_file(job.open_previous_dataset().all_shards)
        existing_keys = frozenset(
            key for path in paths for key in serialization.read_table(job.get_url(path), ["key"])["key"].to_pylist()
        )
    keys_by_unit = group_keys_by_unit(job, existing_keys, [unit_counts.unit for unit_counts in search_counts])
    buckets_per_rank = sum(quota_counts.values()) / BUCKET_ROWS
    tasks = []
    for unit_counts in search_counts:
        quota_key = unit_counts.split, get_stratum(settings, unit_counts.pair)
        keys = tuple(keys_by_unit.get(unit_counts.unit, ()))
        if unit_counts.kept and (quota := quota_counts.get(quota_key)):
            rank_cutoff = math.inf if settings.balance.max_uses else compute_rank_cutoff(quota)
            rank_scale = accepted_counts[quota_key] / quota
            tasks.append(PartitionTask(unit_counts.unit, rank_scale, rank_cutoff, buckets_per_rank, keys))
        elif keys:
            tasks.append(
                PartitionTask(unit_counts.unit, rank_scale=1, rank_cutoff=0, buckets_per_rank=0, existing_keys=keys)
            )
    return tasks


def partition_recipes(job: Job, task: PartitionTask) -> list[tuple[int, bytes]]:
    """Rank the recipes of the task's work unit, and return (bucket, Parquet bytes) pairs."""
    recipes = serialization.read_table(job.get_url(RECIPES, task.unit.name)).replace_schema_metadata()
    scaled_ranks = task.rank_scale * compute_ranks(recipes["key"].to_pylist())
    recipes = recipes.append_column("rank", pa.array(scaled_ranks))
    is_existing = pc.is_in(recipes["key"], pa.array(task.existing_keys, pa.string())).to_numpy()
    is_eligible = (scaled_ranks < task.rank_cutoff) & ~is_existing
    buckets = (scaled_ranks * task.buckets_per_rank).astype(np.int64)
    parts = {
        bucket: recipes.filter(is_eligible & (buckets == bucket)) for bucket in np.unique(buckets[is_eligible]).tolist()
    }
    if task.existing_keys:  # one worker receives all of these, so send only the columns that it counts
        parts[_EXISTING_BUCKET] = recipes.filter(is_existing).select(["key", "rank", *_get_quota_columns(job)])
    return [(bucket, serialization.to_parquet(part)) for bucket, part in parts.items()]


def sort_bucket(job: Job, group: tuple[int, Iterable[bytes]]) -> int:
    """Merge the Parquet parts of one bucket, write them in rank order, and return the bucket's index."""
    bucket, parts = group
    recipes = pa.concat_tables(map(serialization.from_parquet, parts))
    serialization.write_table(
        _get_bucket_url(job, "ranked", bucket), recipes.sort_by([("rank", "ascending"), ("key", "ascending")])
    )
    return bucket


def select_recipes(job: Job, buckets: Sequence[int], state: PipelineState) -> PipelineState:
    """Select recipes from the sorted `buckets`, write them, and add the plan to `state`. A stored plan is reused."""
    if plan := serialization.read_record(SelectionPlan, job.get_work_url(PLAN)):
        return replace(state, plan=plan)
    settings = job.settings
    existing_counts, use_counts, pair_counts = Counter[QuotaKey](), Counter[str](), Counter[str]()
    if _EXISTING_BUCKET in buckets:
        for split, pair, *paths in _iterate_quota_rows(
            job, serialization.read_table(_get_bucket_url(job, "ranked", _EXISTING_BUCKET))
        ):
            existing_counts[split, get_stratum(settings, pair)] += 1
            use_counts.update(paths)
            pair_counts[pair] += 1
    quotas = _compute_remaining_quotas(compute_quotas(settings, state.search_counts), existing_counts)
    lane_counts = dict.fromkeys(SPLITS, 1)
    for split in SPLITS if job.has_current_version else ():
        sample_count = sum(quota for (quota_split, _), quota in quotas.items() if quota_split == split)
        lane_counts[split] = sample_order.compute_lane_count(settings, sample_count)
    tables = _apply_quotas(job, sorted(set(buckets) - {_EXISTING_BUCKET}), quotas, use_counts, pair_counts)
    tables = sample_order.assign_lanes(tables, settings, get_worker_context(job).sources, lane_counts)
    plan = SelectionPlan(*_write_selected_recipes(job, tables, lane_counts), pair_counts)
    storage.write(job.get_work_url(PLAN), serialization.to_json(plan))
    return replace(state, plan=plan)


def _apply_quotas(
    job: Job, buckets: Sequence[int], quotas: Counter[QuotaKey], use_counts: Counter[str], pair_counts: Counter[str]
) -> Iterator[pa.Table]:
    """Yield the selected recipes of each of `buckets`, with an `at_SIZE` column for each size. Update the counters."""
    settings, previous_dataset = job.settings, job.open_previous_dataset()
    max_uses = settings.balance.max_uses or math.inf
    capacity = {
        size: settings.size_limits.get(size, math.inf) - previous_dataset.count(size=size) for size in settings.sizes
    }
    for bucket in buckets:
        if not quotas.total():
            break
        recipes = serialization.read_table(_get_bucket_url(job, "ranked", bucket))
        is_selected = np.zeros(len(recipes), bool)
        for i, (split, pair, *paths) in enumerate(_iterate_quota_rows(job, recipes)):
            if quotas[split, get_stratum(settings, pair)] and all(use_counts[path] < max_uses for path in paths):
                quotas[split, get_stratum(settings, pair)] -= 1
                use_counts.update(paths)
                pair_counts[pair] += 1
                is_selected[i] = True
        selected = recipes.filter(is_selected)
        for size in settings.sizes:
            is_renderable = compute_renderable_mask(selected, size, settings)
            is_renderable &= np.cumsum(is_renderable) <= capacity[size]
            capacity[size] -= is_renderable.sum()
            selected = selected.append_column(f"at_{size}", pa.array(is_renderable))
        yield selected


def _write_selected_recipes(
    job: Job, tables: Iterable[pa.Table], lane_counts: dict[str, int]
) -> tuple[list[int], dict[str, dict[int, list[int]]]]:
    """Write `tables` as buckets that are sorted by lane, and return the `buckets` and `counts` of a `SelectionPlan`."""
    buckets: list[int] = []
    lane_sizes: dict[str, dict[int, list[np.ndarray]]] = {
        split: {size: [] for size in job.settings.sizes} for split in SPLITS
    }
    for table in tables:
        for start in range(0, len(table), BUCKET_ROWS):
            selected = table.slice(start, BUCKET_ROWS).sort_by("lane")  # a stable sort
            for split, size in itertools.product(SPLITS, job.settings.sizes):
                lanes = _filter_recipes(selected, split, size)["lane"].to_numpy()
                lane_sizes[split][size].append(np.bincount(lanes, minlength=lane_counts[split]))
            buckets.append(len(buckets))
            serialization.write_table(_get_bucket_url(job, "chosen", buckets[-1]), selected)
    return buckets, {
        split: {size: np.transpose(counts).ravel().tolist() for size, counts in counts_by_size.items()}
        for split, counts_by_size in lane_sizes.items()
    }


def _compute_remaining_quotas(
    quota_counts: dict[QuotaKey, int], existing_counts: Counter[QuotaKey]
) -> Counter[QuotaKey]:
    """Return the number of samples to add for each (split, stratum).

    Existing samples may exceed a new quota. The excess is deducted from the others, first within the same stratum.
    """
    quota_keys = list(quota_counts)
    deficits = np.array(
        [max(quota_counts[quota_key] - existing_counts[quota_key], 0) for quota_key in quota_keys], np.int64
    )
    for name in {name for _, name in quota_keys}:
        is_in_stratum = np.array([quota_key[1] == name for quota_key in quota_keys])
        stratum_deficit = sum(quota_counts.get((split, name), 0) - existing_counts[split, name] for split in SPLITS)
        deficits[is_in_stratum] = apportion_counts(max(stratum_deficit, 0), deficits[is_in_stratum])
    counts = apportion_counts(max(sum(quota_counts.values()) - existing_counts.total(), 0), deficits)
    return Counter(dict(zip(quota_keys, counts.tolist(), strict=True)))


def _get_quota_columns(job: Job) -> list[str]:
    return ["split", "pair", *get_kind(job.settings.kind).schema.source_columns]


def _iterate_quota_rows(job: Job, recipes: pa.Table) -> Iterable[tuple[str, ...]]:
    """Return an iterator of (split, pair kind, *source paths), one for each row of `recipes`."""
    return zip(*recipes.select(_get_quota_columns(job)).to_pydict().values(), strict=True)


def read_selected_recipes(job: Job, bucket: int, split: str, size: int) -> pa.Table:
    """Return the selected recipes of `bucket` that belong to `split` and are rendered at `size`."""
    return _filter_recipes(serialization.read_table(_get_bucket_url(job, "chosen", bucket)), split, size)


def _filter_recipes(selected: pa.Table, split: str, size: int) -> pa.Table:
    return selected.filter(pc.and_(pc.equal(selected["split"], split), selected[f"at_{size}"]))


def _count_accepted_recipes(settings: Settings, search_counts: Sequence[SearchCounts]) -> Counter[QuotaKey]:
    accepted_counts = Counter[QuotaKey]()
    for unit_counts in search_counts:
        accepted_counts[unit_counts.split, get_stratum(settings, unit_counts.pair)] += unit_counts.kept
    return accepted_counts


def _get_bucket_url(job: Job, directory: str, bucket: int) -> str:
    return job.get_work_url(directory, f"{bucket:06d}.parquet")


PHASES = (Phase(list_partitions, partition_recipes, select_recipes, merge_group=sort_bucket),)
