"""The exact counts and the settings that both the report and the dataset card display."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from pipeline.config.job import Job
from pipeline.kinds import DEFAULT_KIND, Kind
from pipeline.planning.configure import build_settings, flatten_settings
from pipeline.search.worker_context import get_worker_context
from pipeline.shards.layout import SOURCES
from pipeline.shards.manifest import SPLITS, Dataset, FilterCounts
from pipeline.sources.source import Source
from pipeline.storage import serialization

DATASET_PLACEHOLDER = "DATASET"  # displayed instead of the dataset's location
_MAX_SKIP_REASONS, _MAX_PATHS_PER_REASON = 100, 10


@dataclass(frozen=True)
class CountRow:
    """A table row with one count for each of `SPLITS`."""

    label: str
    split_counts: list[int]

    @property
    def total(self) -> int:
        return sum(self.split_counts)


@dataclass(frozen=True)
class SizeRow(CountRow):
    """The sample counts of one image size, with the number and total size of its shards."""

    shard_count: int
    byte_count: int


@dataclass(frozen=True)
class SkipGroup:
    """The source files that were skipped for one reason."""

    reason: str
    count: int
    paths: list[str]  # at most `_MAX_PATHS_PER_REASON`


@dataclass(frozen=True)
class Overview:
    """The template variables that the report and the dataset card have in common."""

    dataset: Dataset
    kind: Kind
    sample_count: int
    size_rows: list[SizeRow]
    size_note: str | None  # says how many samples are not stored at the larger sizes
    rejections: list[tuple[str, int, str]]  # (reason, candidate count, description), in filter order
    used_sources: list[Source]
    source_type_rows: list[CountRow]  # by scene label, for photos and for panoramas
    assumptions: list[tuple[str, int, int]]  # (description, number of sources affected, number considered)
    skipped_count: int
    skip_groups: list[SkipGroup]  # in descending order of count
    c5: dict[str, str] | None  # the origin and SHA-256 of the C5 weights, if the kind uses them
    settings: dict[str, Any]
    changed_settings: dict[str, Any]  # those that differ from their defaults

    @classmethod
    def from_dataset(cls, job: Job, dataset: Dataset) -> Overview:
        """Compute the overview of `dataset` from its manifest and from the settings and sources of its `job`."""
        context = get_worker_context(job)
        provenance = dataset.provenance
        sample_count = sum(provenance["pairs"].values())
        settings = dict(flatten_settings(job.settings.model_dump(mode="json")))
        if settings["splits.pinned"]:  # the dataset's own source table records every pinned split that had an effect
            settings["splits.pinned"] = f"{DATASET_PLACEHOLDER}/sources.parquet"
        defaults = dict(flatten_settings(build_settings({"kind": dataset.kind}).model_dump(mode="json")))
        defaults["kind"] = DEFAULT_KIND
        skipped_table = serialization.read_table(job.get_url(SOURCES), ["path", "reason"]).drop_null()
        return cls(
            dataset=dataset,
            kind=context.kind,
            sample_count=sample_count,
            size_rows=[build_size_row(dataset, size) for size in job.settings.sizes] if sample_count else [],
            size_note=_format_size_note(job, dataset, sample_count),
            rejections=list_rejections(context.kind, dataset.funnel),
            used_sources=context.sources,
            source_type_rows=count_sources_by_split(context.sources, format_source_type),
            assumptions=_count_assumptions(context.sources),
            skipped_count=len(skipped_table),
            skip_groups=_group_skipped_sources(skipped_table),
            c5=provenance["c5"] if context.kind.uses_c5 else None,
            settings=settings,
            changed_settings={name: value for name, value in settings.items() if value != defaults.get(name)},
        )


def build_size_row(dataset: Dataset, size: int) -> SizeRow:
    """Return the sample counts, shard count and bytes of `dataset` at `size`."""
    shards = dataset.shards(size=size)
    split_counts = [dataset.count(split, size) for split in SPLITS]
    return SizeRow(f"{size}²", split_counts, len(shards), sum(shard.bytes for shard in shards))


def _format_size_note(job: Job, dataset: Dataset, sample_count: int) -> str | None:
    """Return a sentence that counts the samples stored at no size above the default, or None if none was requested.

    The samples of a larger size are a subset of those of a smaller one, unless `size_limits` truncates the smaller one.
    In that case the count is an upper bound.
    """
    base_size = dataset.default_size
    if not sample_count or base_size == job.settings.sizes[-1]:
        return None
    larger_counts = {size: dataset.count(size=size) for size in dataset.sizes if size > base_size}
    is_exact = len(larger_counts) < 2 or larger_counts[min(larger_counts)] != job.settings.size_limits.get(
        min(larger_counts)
    )
    subject = f"{sample_count - max(larger_counts.values(), default=0):,} of the {sample_count:,} samples"
    subject = subject if is_exact else f"At most {subject}"
    is_only_size = base_size == dataset.sizes[0] and dataset.count(size=base_size) == sample_count
    return (
        f"{subject} are stored only at {base_size}²."
        if is_only_size
        else f"{subject} are not stored at any size above {base_size}²."
    )


def count_sources_by_split(sources: Sequence[Source], get_label: Callable[[Source], str]) -> list[CountRow]:
    """Return a row of source counts for each value of `get_label`, sorted by label."""
    counts = Counter((get_label(source), source.split) for source in sources)
    return [
        CountRow(label, [counts[label, split] for split in SPLITS]) for label in sorted({label for label, _ in counts})
    ]


def format_source_type(source: Source) -> str:
    """Return the row label that counts `source`, such as "indoor photos"."""
    return f"{source.scene or 'unlabelled'} {'panoramas' if source.is_panorama else 'photos'}"


def list_rejections(kind: Kind, counts: FilterCounts) -> list[tuple[str, int, str]]:
    """Return (reason, candidate count, description) for each reason that rejected a candidate, in filter order."""
    return [
        (name, counts.culled[name], reason.description)
        for name, reason in kind.reasons.items()
        if name in counts.culled
    ]


def _count_assumptions(sources: Sequence[Source]) -> list[tuple[str, int, int]]:
    """Count the sources whose scene label, tone curve, pose, luminance or white point was estimated or assumed."""
    photos, gain_origins = (
        [source for source in sources if not source.is_panorama],
        Counter(source.gain_from for source in sources),
    )
    scene_origins = Counter(source.scene_from for source in sources)
    return [
        ("Model-labelled as indoor or outdoor", sum(source.model_labelled for source in sources), len(sources)),
        ("Indoor or outdoor inferred from exposure tags", scene_origins["exposure tags"], len(sources)),
        ("Indoor or outdoor drawn at random", scene_origins["random draw"], len(sources)),
        (
            "Processed images (such as JPEG) whose tone curve was guessed",
            sum(source.approximate for source in sources),
            len(sources),
        ),
        (
            "Photos with unknown camera pose, assumed to be level",
            sum(photo.pitch is None for photo in photos),
            len(photos),
        ),
        ("Photos with estimated camera pose", sum(photo.pose_from == "estimate" for photo in photos), len(photos)),
        ("Scene luminance computed from exposure tags", gain_origins["exposure tags"], len(sources)),
        (
            "Scene luminance calibrated to the median of the photos with exposure tags",
            gain_origins["corpus median"],
            len(sources),
        ),
        ("Scene luminance set to a typical value", gain_origins["typical level"], len(sources)),
        ("Scene luminance set to a typical night-time value", gain_origins["night level"], len(sources)),
        ("White point estimated from the pixels", sum(source.white_estimated for source in sources), len(sources)),
    ]


def _group_skipped_sources(skipped_table: pa.Table) -> list[SkipGroup]:
    paths_by_reason = defaultdict(list)
    for row in skipped_table.to_pylist():
        paths_by_reason[row["reason"]].append(row["path"])
    top_reasons = sorted(paths_by_reason, key=lambda reason: -len(paths_by_reason[reason]))[:_MAX_SKIP_REASONS]
    return [
        SkipGroup(reason, len(paths_by_reason[reason]), paths_by_reason[reason][:_MAX_PATHS_PER_REASON])
        for reason in top_reasons
    ]
