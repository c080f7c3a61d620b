"""Orders the samples of a large dataset, so that a render task reads a source once for several samples.

A sample's primary source is its largest. Samples with the same primary source and nearby crops form runs, the runs are
shuffled, and their samples are distributed round-robin over lanes. A split's index order is the concatenation of its
lanes, and each shard is a part of one lane. A shard therefore has at most one sample of each run, while the shards at
the same position of all lanes share their runs. One task writes those shards together.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from pipeline.config.settings import Settings
from pipeline.core.hashing import hash_to_fraction
from pipeline.kinds import get_kind
from pipeline.planning.disk_space import compute_shard_capacity
from pipeline.sources.source import Source

MAX_LANE_COUNT = 16  # in a bucket, each shard that a task writes holds an upload buffer
MIN_SHARDS_PER_LANE = 16  # so that the shards which a loader reads concurrently rarely share their runs
MIN_TASK_COUNT = 64  # a split has at least this many tasks for each size, if it has that many shards
WINDOW_ROWS = 400_000  # runs are formed among this many recipes, which take about 200 MB
_MIN_SHARD_COUNT, _MIN_SAMPLES_PER_SHARD = 16, 8


def compute_lane_count(settings: Settings, sample_count: float) -> int:
    """Return the number of lanes, which is also the maximum run length, of a split with `sample_count` samples."""
    size = settings.sizes[0]  # it has the fewest shards
    shard_count = settings.apply_size_limit(size, sample_count) / compute_shard_capacity(settings, size)
    return int(np.clip(shard_count // MIN_SHARDS_PER_LANE, 1, MAX_LANE_COUNT))


def count_shards(sample_count: int, max_samples: int, lane_count: int) -> int:
    """Return the number of shards for the `sample_count` samples of one split and size: equally many in each lane."""
    shard_count = max(
        math.ceil(sample_count / max_samples), min(_MIN_SHARD_COUNT, sample_count // _MIN_SAMPLES_PER_SHARD)
    )
    return min(math.ceil(shard_count / lane_count) * lane_count, sample_count)


def compute_tasks_per_position(shard_count: int, lane_count: int) -> int:
    """Return the number of tasks that divide the `lane_count` shards at one position, of `shard_count` in all."""
    return min(math.ceil(MIN_TASK_COUNT * lane_count / shard_count), lane_count)


def get_primary_index(sources: Sequence[Source]) -> int:
    """Return the index of the largest of a sample's `sources`. The last wins a tie: it also supplies the context."""
    return max(range(len(sources)), key=lambda index: (sources[index].width * sources[index].height, index))


def assign_lanes(
    tables: Iterable[pa.Table], settings: Settings, sources: Sequence[Source], lane_counts: Mapping[str, int]
) -> Iterator[pa.Table]:
    """Yield the recipes of `tables` with the runs adjacent, a new `rank` that follows that order, and a `lane` column.

    Args:
        tables: Selected recipes in rank order, with a boolean column `at_SIZE` for each size.
        lane_counts: The number of lanes of each split. If all are 1, the tables keep their rows and ranks.
    """
    if max(lane_counts.values()) == 1:
        yield from (table.append_column("lane", pa.array(np.zeros(len(table), np.int64))) for table in tables)
        return
    sources_by_path = {source.path: source for source in sources}
    # A golden-ratio order spreads the lanes that have one more sample, which keeps shard boundaries aligned.
    lane_orders = {
        split: np.argsort(np.argsort(np.arange(count) * (5**0.5 - 1) / 2 % 1)) for split, count in lane_counts.items()
    }
    # Samples that are stored at different sizes are distributed separately, so that the lanes align at every size.
    assigned_counts = Counter[tuple[str, tuple[bool, ...]]]()
    for window in _concatenate_windows(tables):
        rows, lanes = [], []
        for split, size_flags, run_rows in _list_runs(window, settings, sources_by_path, lane_counts):
            start = assigned_counts[split, size_flags]
            assigned_counts[split, size_flags] += len(run_rows)
            rows += run_rows
            lanes += lane_orders[split][np.arange(start, start + len(run_rows)) % lane_counts[split]].tolist()
        ordered = window.drop_columns("rank").take(pa.array(rows, pa.int64()))
        ordered = ordered.append_column("rank", pa.array(np.arange(len(rows), dtype=float)))
        yield ordered.append_column("lane", pa.array(lanes, pa.int64()))


def _concatenate_windows(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield concatenations of consecutive `tables`. Each but the last has at least `WINDOW_ROWS` rows."""
    pending: list[pa.Table] = []
    for table in tables:
        pending.append(table)
        if sum(map(len, pending)) >= WINDOW_ROWS:
            window, pending = pa.concat_tables(pending).combine_chunks(), []
            yield window
    if pending:
        yield pa.concat_tables(pending)


def _list_runs(
    recipes: pa.Table, settings: Settings, sources_by_path: Mapping[str, Source], lane_counts: Mapping[str, int]
) -> list[tuple[str, tuple[bool, ...], list[int]]]:
    """Return the split, the `at_SIZE` flags and the row indices of each run of `recipes`, in pseudorandom order."""
    kind, columns = get_kind(settings.kind), recipes.flatten()
    crop_positions = [np.sum([columns[name].to_numpy() for name in names], axis=0) for names in kind.crop_columns]
    path_rows = zip(*(columns[name].to_pylist() for name in kind.schema.source_columns), strict=True)
    flag_rows = zip(*(columns[f"at_{size}"].to_pylist() for size in settings.sizes), strict=True)
    entries_by_group = defaultdict(list)
    for row, (paths, size_flags) in enumerate(zip(path_rows, flag_rows, strict=True)):
        index = get_primary_index([sources_by_path[path] for path in paths])
        entries_by_group[paths[index], size_flags].append((crop_positions[index][row] if crop_positions else 0, row))
    runs = []
    for (_, size_flags), entries in entries_by_group.items():
        rows = np.array([row for _, row in sorted(entries)])
        split = columns["split"][rows[0]].as_py()
        for run_rows in np.array_split(rows, math.ceil(len(rows) / lane_counts[split])):
            runs.append((split, size_flags, run_rows.tolist()))
    return sorted(runs, key=lambda run: hash_to_fraction("run", columns["key"][run[2][0]].as_py()))
