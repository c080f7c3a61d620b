"""Building and reading the catalogue, `sources.parquet`: duplicates, groups, splits and luminance calibration."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from pipeline import storage
from pipeline.config.settings import Settings
from pipeline.shards.layout import SOURCES
from pipeline.sources.cache_loader import IngestResult
from pipeline.sources.groups.pinned_splits import apply_pinned_splits, match_sources_to_pins
from pipeline.sources.groups.split_assignment import assign_splits, skip_reassigned_sources
from pipeline.sources.listing.listed_file import PICTURE_EXCLUDED
from pipeline.sources.luminance_calibration import calibrate_sources
from pipeline.sources.scene_inference import infer_scene
from pipeline.sources.source import ImageMetadata, Source
from pipeline.sources.splits import select_held_out_split
from pipeline.sources.thumbnails import get_thumbnail_reason
from pipeline.storage import serialization


def read_catalogue(directory: str, used_only: bool = False) -> list[Source]:
    """Return the sources of the dataset in `directory`; with `used_only`, only those that were not skipped.

    The `signature` and `keypoints` columns are omitted, because they would multiply each worker's memory use.
    """
    table = serialization.read_table(storage.join_url(directory, SOURCES), excluded_columns=("signature", "keypoints"))
    if used_only:
        table = table.filter(table["reason"].is_null())
    return serialization.from_table(Source, table)


def build_catalogue(
    files: Sequence[IngestResult],
    settings: Settings,
    pins: Sequence[Source] = (),
    needs_scenes: bool = False,
    cache_directory: str | None = None,
) -> list[Source]:
    """Return one `Source` per file, sorted by path, with its status, group, split, sampling weight and gain.

    Args:
        pins: The sources of a previous dataset, whose splits are preserved.
        needs_scenes: Whether to classify unlabelled sources as indoor or outdoor.
        cache_directory: The cache that stores the links between the sources, if any.
    """
    rows = [_to_source(file, settings) for file in sorted(files, key=lambda file: file.file.path)]
    rows = _skip_rare_cameras(_skip_duplicates(rows), settings.sources.photos_per_camera)
    # Skipped files also link groups, because they still show the same scene.
    assigned_sources = assign_splits([row for row in rows if row.sha256], settings, cache_directory)
    if pins:
        assigned_sources = apply_pinned_splits(assigned_sources, pins, settings.sources.burst_seconds, cache_directory)
    assigned_sources = skip_reassigned_sources(assigned_sources, match_sources_to_pins(assigned_sources, pins))
    source_by_path = {source.path: source for source in assigned_sources}

    def finalize_source(source: Source) -> Source:
        if source.status == "skipped":
            return source.replace_fields(group=None, split=None)
        if needs_scenes and source.scene is None:
            source = infer_scene(source, settings.sources)
        return source.replace_fields(weight=settings.sources.panorama_weight if source.is_panorama else 1.0)

    return calibrate_sources([finalize_source(source_by_path.get(row.path, row)) for row in rows], settings.sources)


def _to_source(ingested: IngestResult, settings: Settings) -> Source:
    """Convert `ingested` to a catalogue row. Its `group` is the group name from the manifest, if any."""
    file = ingested.file
    reason = ingested.decoded.reason
    metadata = ImageMetadata() if reason else ingested.decoded.facts or ImageMetadata()
    source = Source(
        **vars(metadata),
        path=file.path,
        scene=file.scene,
        model_labelled=file.model_labelled and file.scene is not None,
        as_picture=metadata.approximate and not metadata.is_panorama and not settings.sources.pictures_as_raw,
        sha256=ingested.sha256,
        bytes=file.size,
        group=file.group.casefold() if file.group else None,
        requested_split=file.split,
    )
    if metadata.approximate and not settings.sources.pictures:
        reason = PICTURE_EXCLUDED
    if reason := reason or get_thumbnail_reason(metadata, settings.sizes):
        return _mark_skipped(source, reason)
    if not source.is_panorama and (file.pitch, file.roll) != (None, None):
        pitch, roll = (
            (metadata.pitch if file.pitch is None else file.pitch),
            (metadata.roll if file.roll is None else file.roll),
        )
        return source.replace_fields(pitch=pitch, roll=roll, pose_from="manifest")
    return source.replace_fields(pose_from=None if source.pitch is None else "estimate")


def _mark_skipped(source: Source, reason: str) -> Source:
    return source.replace_fields(status="skipped", reason=reason)


def _skip_duplicates(sources: list[Source]) -> list[Source]:
    """Mark all but one of each set of identical files as skipped, and every copy whose label conflicts with another."""
    copies_by_sha256 = defaultdict(list)
    for source in sources:
        if source.status == "used":
            copies_by_sha256[source.sha256].append(source)

    def skip_if_duplicate(source: Source) -> Source:
        copies = copies_by_sha256[source.sha256]
        if len(copies) == 1:
            return source
        if conflicting_copy := next(
            (copy for copy in copies if source.scene and copy.scene not in (None, source.scene)), None
        ):
            return _mark_skipped(
                source,
                f"the same file as {conflicting_copy.path}, which is labelled {conflicting_copy.scene}; keep one label",
            )
        split = select_held_out_split(copy.requested_split for copy in copies)
        preferred_copy = min(
            copies, key=lambda copy: (copy.scene is None, copy.pose_from != "manifest", copy.requested_split != split)
        )
        return (
            source.replace_fields(requested_split=split)
            if source is preferred_copy
            else _mark_skipped(source, f"the same file as {preferred_copy.path}, so it counts once")
        )

    return [skip_if_duplicate(source) if source.status == "used" else source for source in sources]


def _skip_rare_cameras(sources: list[Source], min_photo_count: int) -> list[Source]:
    """Mark the RAW files of each camera with fewer than `min_photo_count` usable photos as skipped."""
    photo_counts = Counter(source.camera for source in sources if source.status == "used" and source.is_raw)
    reason = f"its camera has fewer than {min_photo_count} photos; lower sources.photos_per_camera to use it"
    return [
        _mark_skipped(source, reason)
        if source.status == "used" and source.is_raw and photo_counts[source.camera] < min_photo_count
        else source
        for source in sources
    ]
