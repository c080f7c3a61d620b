"""Fingerprints the inputs that determine a dataset, and compares a job with the contents of its output directory."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline import storage
from pipeline.config.job import Job
from pipeline.config.settings import RENDER_SETTINGS
from pipeline.config.versions import Versions
from pipeline.core.prefetch import map_with_prefetch
from pipeline.planning.configure import flatten_settings
from pipeline.shards.layout import SOURCES
from pipeline.shards.manifest import Dataset
from pipeline.sources.cache_loader import has_changed
from pipeline.sources.catalogue import read_catalogue
from pipeline.sources.listing import released_rules
from pipeline.sources.listing.listed_file import ListedFile
from pipeline.sources.thumbnails import get_thumbnail_reason
from pipeline.storage import serialization

SIZE_SETTINGS = ("samples", "candidates", "candidates_per_sample")  # the settings that an append may change
_NEWER_SETTINGS = ("sources.pictures_as_raw", "sources.infer_scenes", "pictures.")
_LISTING_KEY, _CHANGE_TOKENS_KEY, _SPLITS_KEY = "listing", "stamps", "splits"  # keys of `JobSpec.digests`


def compute_digests(files: Sequence[ListedFile], inputs: Mapping[str, bytes]) -> dict[str, str]:
    """Return the value of `JobSpec.digests` for the listed `files` and the auxiliary `inputs`.

    Change tokens have a separate digest, because a file with a new token may only have been moved or touched.
    So do the requested splits, because a dataset that predates them has no such digest and is not compared on them.
    """
    files = [file for file in files if not file.passed_over]
    # `has_empty_scene` is written only where it is set, so that a dataset that predates the field keeps its digest.
    listing = b"".join(
        serialization.to_json(
            replace(file, stamp=""), {"split"} if file.has_empty_scene else {"split", "has_empty_scene"}
        )
        for file in files
    )
    change_tokens = "\n".join(file.stamp for file in files).encode()
    splits = "\n".join(file.split or "" for file in files).encode()
    data_by_name = {**inputs, _LISTING_KEY: listing, _CHANGE_TOKENS_KEY: change_tokens, _SPLITS_KEY: splits}
    return {name: hashlib.sha256(data).hexdigest()[:12] for name, data in data_by_name.items()}


@dataclass(frozen=True)
class JobFingerprint:
    """The values that each stage's results depend on, other than the sources' content. It is stored as JSON."""

    ingest: dict[str, Any]
    search: dict[str, Any]
    render: dict[str, Any]
    listing: str = ""  # a digest of the sources' names and labels
    stamps: str = ""  # a digest of the sources' change tokens
    splits: str = ""  # a digest of the sources' requested splits; empty in a dataset that predates them

    @classmethod
    def from_job(cls, job: Job) -> JobFingerprint:
        """Return the fingerprint of `job`."""
        return cls._from_values(
            job.settings.model_dump(mode="json"), job.spec.digests, job.spec.c5.sha256, job.spec.result_versions
        )

    @classmethod
    def from_dataset(cls, dataset: Dataset, job: Job) -> JobFingerprint:
        """Return the fingerprint of a complete `dataset`, with its `SIZE_SETTINGS` replaced by those of `job`."""
        provenance = dataset.provenance
        settings = dataset.settings | job.settings.model_dump(mode="json", include=set(SIZE_SETTINGS))
        # Its catalogue is final, and each source is compared with that when it is read, so `ingest` may differ.
        versions = replace(Versions(**provenance["code"]), ingest=job.spec.versions.ingest)
        return cls._from_values(settings, provenance["digests"], provenance["c5"]["sha256"], versions)

    @classmethod
    def _from_values(
        cls, nested_settings: Mapping[str, Any], digests: Mapping[str, str], c5_sha256: str, versions: Versions
    ) -> JobFingerprint:
        settings = dict(flatten_settings(nested_settings))
        del settings["splits.pinned"]  # the file's content is in `digests`, and its path is irrelevant
        search_prefixes = ("balance.shares", "balance.even") if settings["candidates"] else ("samples", "balance")
        render_names = [
            name for name in settings if name.startswith(RENDER_SETTINGS) and not name.startswith(search_prefixes)
        ]
        render = {name: settings.pop(name) for name in render_names}
        search = settings | dict(digests) | {"the C5 weights": c5_sha256[:12]}
        search["Glasswork's code"] = versions.search_and_render
        listing = search.pop(_LISTING_KEY)
        change_tokens = search.pop(_CHANGE_TOKENS_KEY)
        splits = search.pop(_SPLITS_KEY, "")
        return cls({"the decoding code": versions.ingest}, search, render, listing, change_tokens, splits)


@dataclass(frozen=True)
class FingerprintDiff:
    """Descriptions of the differences between two fingerprints, grouped by what they invalidate."""

    search: list[str]  # changes to what the recipes depend on, other than the sources
    sources: list[str]
    render: list[str]

    @classmethod
    def from_comparison(cls, existing: JobFingerprint, job: Job, files: Sequence[ListedFile]) -> FingerprintDiff:
        """Compare the `existing` fingerprint with `job`, whose listed sources are `files`."""
        requested = JobFingerprint.from_job(job)
        # A dataset that predates these settings has its behaviour recorded for each source, in `sources.parquet`.
        comparable_values = {
            name: value
            for name, value in requested.search.items()
            if name in existing.search or not name.startswith(_NEWER_SETTINGS)
        }
        search_changes = list(
            _describe_changes(existing.ingest | existing.search, requested.ingest | comparable_values)
        )
        search_changes = search_changes or _describe_thumbnail_changes(existing.render["sizes"], job)
        source_changes = []
        # In a bucket, a change token depends on the content, so equal digests prove that no source has changed.
        are_sources_unchanged = (existing.listing, existing.stamps) == (requested.listing, requested.stamps)
        are_splits_unchanged = existing.splits in ("", requested.splits)
        are_sources_unchanged &= are_splits_unchanged and all(map(storage.is_remote, job.spec.roots.values()))
        if (
            not search_changes
            and not are_sources_unchanged
            and not job.spec.recipe_dataset
            and storage.file_exists(job.get_url(SOURCES))
        ):
            source_changes = _describe_source_changes(job, files, existing.listing != requested.listing)
            if not source_changes and not are_splits_unchanged:
                source_changes = ["a source's requested split changed"]
        return cls(search_changes, source_changes, list(_describe_changes(existing.render, requested.render)))

    @property
    def affects_search(self) -> bool:
        """Whether the differences invalidate the search results."""
        return bool(self.search or self.sources)

    def __bool__(self) -> bool:
        return self.affects_search or bool(self.render)

    def __str__(self) -> str:
        return "; ".join([*self.search, *self.sources, *self.render][:3])


def _describe_changes(existing: Mapping[str, Any], requested: Mapping[str, Any]) -> Iterator[str]:
    for name in sorted(existing.keys() | requested.keys()):
        if existing.get(name) != requested.get(name):
            yield f"{name} was {existing.get(name, 'unset')} and is now {requested.get(name, 'unset')}"


def _describe_thumbnail_changes(existing_sizes: Sequence[int], job: Job) -> list[str]:
    """Describe a change of `sizes` if the catalogue, which skips thumbnails according to `sizes`, depends on it."""
    sizes = list(job.settings.sizes)
    if max(existing_sizes) == max(sizes) or job.spec.recipe_dataset or not storage.file_exists(job.get_url(SOURCES)):
        return []
    is_affected = any(
        bool(get_thumbnail_reason(source, existing_sizes)) != bool(get_thumbnail_reason(source, sizes))
        for source in read_catalogue(job.directory)
    )
    return ["the new sizes change which pictures are skipped as thumbnails"] if is_affected else []


def _describe_source_changes(job: Job, files: Sequence[ListedFile], is_listing_changed: bool) -> list[str]:
    """Describe how `files` differ from the catalogue. Contents are compared only if all paths and labels match."""
    table = serialization.read_table(job.get_url(SOURCES))
    rows = table.select([name for name in ("path", "sha256", "scene", "scene_from") if name in table.column_names])
    previous_rows = {row["path"]: row | {"scene": None} if row.get("scene_from") else row for row in rows.to_pylist()}
    is_released = released_rules.has_released_rules(table.column_names)
    ignored_paths = released_rules.find_reclassified_paths(files, previous_rows) if is_released else set()
    files = [file for file in files if not file.passed_over and file.path not in ignored_paths]
    current_files = {file.path: file for file in files}
    hashed_rows = {path: row for path, row in previous_rows.items() if row["sha256"] and path not in ignored_paths}
    changes = [f"{path} is new" for path in sorted(current_files.keys() - previous_rows.keys())]
    changes += [f"{path} was removed" for path in sorted(hashed_rows.keys() - current_files.keys())]
    common_files = [file for file in files if file.path in previous_rows]
    changes += [
        f"{file.path} has a different scene label"
        for file in common_files
        if file.scene != previous_rows[file.path]["scene"]
    ]
    if changes:
        return changes
    hashed_files = [file for file in common_files if file.path in hashed_rows]
    change_flags = map_with_prefetch(
        lambda file: file.problem or has_changed(job, file, hashed_rows[file.path]["sha256"]), hashed_files, 8
    )
    changes = [
        f"{file.path} changed" for file, is_changed in zip(hashed_files, change_flags, strict=True) if is_changed
    ]
    if changes or not is_listing_changed:
        return changes
    if is_released:
        return list(released_rules.describe_annotation_changes(files, read_catalogue(job.directory)))
    return ["a source's group or pose, or a skipped file, changed"]
