"""Deletes cache entries until the cache fits a size limit.

Deletion needs no lock: a reader that finds an entry missing or incomplete decodes its original file again. An entry is
therefore safe to delete exactly if every dataset that uses it can still read that file, and decodes it as before.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum

from pipeline import storage
from pipeline.config.job import Job, JobSpec
from pipeline.config.settings import Settings
from pipeline.config.versions import PREVIOUS_INGEST, VERSIONS
from pipeline.core.errors import GlassworkError
from pipeline.core.prefetch import map_with_prefetch
from pipeline.shards.layout import CACHE
from pipeline.sources.cache import get_entry_name
from pipeline.sources.cache_loader import DIGEST_DIRECTORY, has_changed
from pipeline.sources.cache_usage import RECORD_NAME_PATTERN, USAGE_DIRECTORY, read_cache_usages
from pipeline.sources.groups.link_cache import LINK_DIRECTORY
from pipeline.sources.listing.listed_file import ListedFile

_VERSION_PATTERN = re.compile(r"v[1-9][0-9]*")
_ENTRY_FILE_PATTERN = re.compile(r"([0-9a-f]{64}(?:\.[^.]*)?)\.(?:json|pixels)")
_REMOTE_THREAD_COUNT = 16


class Reason(Enum):
    """Why an entry was removed or kept. The lower-case name is a JSON key, and the value is shown to the user."""

    OBSOLETE = "written by a decoder version that is no longer read"
    LINKS = "which sources show the same scene, which can be computed again"
    LEAST_RECENTLY_USED = "least recently used, and can be decoded again"
    WITHIN_LIMIT = "within the size limit"
    IN_USE = "used by a running job"
    NEWER_VERSION = "written by a newer Glasswork"
    PREVIOUS_VERSION = f"in {PREVIOUS_INGEST}/, whose pixels an older dataset may be unable to decode again"
    SOURCE_MISSING = "its original file is missing, changed or unreadable"
    SOURCE_UNKNOWN = "no job has recorded where its original file is"


FORCEABLE_REASONS = (Reason.SOURCE_UNKNOWN, Reason.PREVIOUS_VERSION, Reason.SOURCE_MISSING)  # in order of removal


@dataclass
class EntryCount:
    """A number of entries and their total size. The field names are keys in the JSON output."""

    entries: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class PruneResult:
    """The entries that were removed and kept, by reason."""

    removed: dict[Reason, EntryCount]
    kept: dict[Reason, EntryCount]
    remaining_bytes: int  # the kept entries, and the cache's records


@dataclass(slots=True)
class _Entry:
    version: str
    name: str
    file_names: list[str] = field(default_factory=list)
    byte_count: int = 0
    last_use_time: float = 0
    uses: Sequence[tuple[Job, str]] = ()  # each job that uses the entry, with the source's catalogue path
    reason: Reason = Reason.WITHIN_LIMIT
    is_removed: bool = False


def prune_cache(directory: str, max_bytes: float, force: bool, is_job_running: Callable[[str], bool]) -> PruneResult:
    """Delete obsolete entries, and then the least recently used ones until the cache takes at most `max_bytes`.

    Args:
        directory: The resolved URL of the cache.
        force: Whether to delete entries that may be irreplaceable, if deleting the others is not enough.
        is_job_running: Tells whether a job is writing to an output directory. That job's entries are kept.

    Raises:
        GlassworkError: If `directory` is not a cache. Nothing has then been deleted.
    """
    entries, record_bytes = _list_cache(directory)
    link_entries = _list_link_entries(directory)
    total_bytes = record_bytes + sum(entry.byte_count for entry in (*entries, *link_entries))
    for entry in entries:
        if entry.version != PREVIOUS_INGEST and _parse_version(entry.version) < _parse_version(VERSIONS.ingest):
            entry.reason, entry.is_removed = Reason.OBSOLETE, True
            total_bytes -= entry.byte_count
    if total_bytes > max_bytes:
        removable_entries = _iterate_removable_entries(directory, entries, force, is_job_running)
        for entry in itertools.chain(link_entries, removable_entries):
            entry.is_removed = True
            total_bytes -= entry.byte_count
            if total_bytes <= max_bytes:
                break
    entries += link_entries
    urls = (
        storage.join_url(directory, entry.version, name)
        for entry in entries
        if entry.is_removed
        for name in entry.file_names
    )
    for _ in map_with_prefetch(storage.delete_file, urls, _REMOTE_THREAD_COUNT * storage.is_remote(directory)):
        pass
    result = PruneResult({}, {}, total_bytes)
    for entry in entries:
        count = (result.removed if entry.is_removed else result.kept).setdefault(entry.reason, EntryCount())
        count.entries += 1
        count.bytes += entry.byte_count
    return result


def _parse_version(version: str) -> int:
    return int(version.removeprefix("v"))


def _list_cache(directory: str) -> tuple[list[_Entry], int]:
    """Return the entries of the cache in `directory`, and the size of its records. Other files are ignored."""
    subdirectories = storage.list_directory(directory)[1]
    entries: dict[tuple[str, str], _Entry] = {}
    for version in filter(_VERSION_PATTERN.fullmatch, subdirectories):
        for file in storage.list_directory(storage.join_url(directory, version))[0]:
            if match := _ENTRY_FILE_PATTERN.fullmatch(file.name):
                entry = entries.setdefault((version, match[1]), _Entry(version, match[1]))
                entry.file_names.append(file.name)
                entry.byte_count += file.size
                entry.last_use_time = max(entry.last_use_time, file.modified_time)
    record_sizes = [
        file.size
        for name in (DIGEST_DIRECTORY, USAGE_DIRECTORY)
        for file in storage.list_directory(storage.join_url(directory, name))[0]
        if RECORD_NAME_PATTERN.fullmatch(file.name)
    ]
    # JSON files that are named by a digest are not proof of a cache, since other programs write such files too.
    if not record_sizes and not any(
        name.endswith(".pixels") for entry in entries.values() for name in entry.file_names
    ):
        hint = f"; did you mean {storage.join_url(directory, CACHE)}?" if CACHE in subdirectories else ""
        raise GlassworkError(
            f"{directory}: is not a Glasswork cache, so nothing was deleted. Expected a --cache directory, with "
            f"decoded sources in {VERSIONS.ingest}/ or their digests in {DIGEST_DIRECTORY}/{hint}"
        )
    return list(entries.values()), sum(record_sizes)


def _list_link_entries(directory: str) -> list[_Entry]:
    """Return an entry for each file of `link_cache` in the cache in `directory`, oldest first."""
    files = storage.list_directory(storage.join_url(directory, LINK_DIRECTORY))[0]
    return [
        _Entry(LINK_DIRECTORY, file.name, [file.name], file.size, reason=Reason.LINKS)
        for file in sorted(files, key=lambda file: file.modified_time)
        if RECORD_NAME_PATTERN.fullmatch(file.name)
    ]


def _iterate_removable_entries(
    directory: str, entries: Sequence[_Entry], force: bool, is_job_running: Callable[[str], bool]
) -> Iterator[_Entry]:
    """Yield entries in their order of removal, and set the reason of each entry that is examined."""
    entries = [entry for entry in entries if not entry.is_removed]
    jobs = _attach_uses(directory, entries)
    entries.sort(key=lambda entry: entry.last_use_time)

    @functools.cache
    def is_in_use(output_directory: str) -> bool:
        try:
            return is_job_running(output_directory)
        except (GlassworkError, OSError):  # such as another user's directory, whose job may be running
            return True

    for entry in entries:
        if _parse_version(entry.version) > _parse_version(VERSIONS.ingest):
            entry.reason = Reason.NEWER_VERSION
        elif any(is_in_use(job.directory) for job, _ in entry.uses):
            entry.reason = Reason.IN_USE
        elif entry.version != VERSIONS.ingest:
            entry.reason = Reason.PREVIOUS_VERSION
        elif not entry.uses:
            entry.reason = Reason.SOURCE_UNKNOWN
    candidates = [entry for entry in entries if entry.reason is Reason.WITHIN_LIMIT]
    is_remote = any(storage.is_remote(url) for job in jobs for url in (directory, *job.spec.roots.values()))
    checks = map_with_prefetch(_has_originals, candidates, _REMOTE_THREAD_COUNT * is_remote)
    for entry, has_originals in zip(candidates, checks, strict=True):
        entry.reason = Reason.LEAST_RECENTLY_USED if has_originals else Reason.SOURCE_MISSING
        if has_originals:
            yield entry
    for reason in FORCEABLE_REASONS if force else ():
        yield from (entry for entry in entries if entry.reason is reason)


def _attach_uses(directory: str, entries: Sequence[_Entry]) -> list[Job]:
    """Set `uses` and `last_use_time` of each entry from the records of the cache, and return the recorded jobs."""
    jobs = []
    uses_by_name = defaultdict(list)
    time_by_name: dict[str, float] = {}
    for usage, use_time in sorted(read_cache_usages(directory), key=lambda pair: pair[1]):
        # `has_changed` reads only the directories of a job, so its settings are placeholders.
        jobs.append(Job(JobSpec(usage.output_directory, Settings(kind=""), usage.roots, directory)))
        for path, sha256 in usage.digests.items():
            uses_by_name[name := get_entry_name(sha256, path)].append((jobs[-1], path))
            time_by_name[name] = use_time
    for entry in entries:
        entry.uses = uses_by_name.get(entry.name, ())
        entry.last_use_time = max(entry.last_use_time, time_by_name.get(entry.name, 0))
    return jobs


def _has_originals(entry: _Entry) -> bool:
    """Return whether the original file of `entry` is unchanged at every location that a job has recorded for it."""
    checked_urls = set()
    for job, path in entry.uses:
        root, _, relative_path = path.partition("/")
        if root not in job.spec.roots:
            return False
        if (url := job.get_source_url(path)) in checked_urls:
            continue
        checked_urls.add(url)
        try:
            file_info = storage.get_file_info(url)
            if not file_info or has_changed(
                job, ListedFile(path, root, relative_path, file_info.size, file_info.change_token), entry.name[:64]
            ):
                return False
        except (GlassworkError, OSError):
            return False
    return True
