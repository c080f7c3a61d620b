"""Decoding source files into the cache, and reading them back while repairing missing or corrupt entries.

If the shared cache is read-only, new entries are written to the dataset's own cache.
"""

from __future__ import annotations

import errno
import functools
import hashlib
import importlib.metadata
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from colorproc.photo import MissingDecoderError
from cull.settings import CullSettings
from pipeline import storage
from pipeline.config.job import Job
from pipeline.config.versions import PREVIOUS_INGEST
from pipeline.core.errors import GlassworkError
from pipeline.core.hashing import compute_buffer_crc32c
from pipeline.shards.layout import CACHE
from pipeline.sources.cache import CacheEntry, CorruptCacheError, DecodeResult
from pipeline.sources.cache_reader import InMemoryPixels, Pixels, StoredPixels
from pipeline.sources.decoder_pool import DecoderCrashError, DecoderPool
from pipeline.sources.listing.listed_file import ListedFile
from pipeline.sources.source import Source
from pipeline.storage import locks

DIGEST_DIRECTORY = "seen"  # in a cache: the SHA-256 of each source, in a file that is named by its change token
DECODER_POOL = DecoderPool()
_REDECODE_LOCK = threading.Lock()
_READ_ONLY_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS)
_SHA256_PATTERN = re.compile(rb"[0-9a-f]{64}")
_LOCK_POLL_SECONDS = 0.2
_PROBE_COUNT, _PROBE_BYTES = 5, 8 << 10
# Later versions of a decoder may change the mean luminance by this factor. Beyond it, the recorded gain is invalid.
_MAX_LUMINANCE_RATIO = 1.25
_DECODER_LIBRARIES = ("imagecodecs", "OpenEXR", "pillow", "pillow-heif", "rawpy", "tifffile")
R = TypeVar("R")


@dataclass(frozen=True)
class IngestResult:
    """A listed file with its SHA-256 (None if it was not read) and its decode result."""

    file: ListedFile
    sha256: str | None
    decoded: DecodeResult
    cached_bytes: int = 0  # the size of its pixel file


def ingest_file(job: Job, file: ListedFile, decode_lock: threading.Lock) -> IngestResult:
    """Return the decode result of `file`, decoding it into the cache unless its content is already cached.

    A storage error is raised instead of being recorded as a skip reason, because a skip would change the dataset.

    Args:
        decode_lock: Held while decoding, so that concurrent callers decode one file at a time.
    """
    change_token = _compute_change_token(job, file)
    if (recorded_sha256 := _read_recorded_digest(job, change_token)) and (
        decoded := _find_cached_result(job, recorded_sha256, file.path)
    ):
        return _create_ingest_result(job, file, recorded_sha256, decoded)
    data, sha256 = _read_and_record_digest(job, file, change_token)
    if decoded := _find_cached_result(job, sha256, file.path):
        return _create_ingest_result(job, file, sha256, decoded)
    try:
        decoded, parts = _run_decoder(job, data, file.path, decode_lock)
    except _TransientDecodeError as error:
        return IngestResult(file, sha256, DecodeResult(reason=str(error)))
    stored_result = decoded if decoded.facts else replace(decoded, library_versions=_get_library_versions())
    _write_first_writable_entry(
        _list_cache_entries(job, sha256, file.path), stored_result, parts if _should_cache_pixels(job, decoded) else []
    )
    return _create_ingest_result(job, file, sha256, decoded)


def _create_ingest_result(job: Job, file: ListedFile, sha256: str, decoded: DecodeResult) -> IngestResult:
    """Return what the catalogue needs of `decoded`, without an optional pose that only another job has requested."""
    metadata = decoded.facts
    if metadata and decoded.is_pose_optional and not _needs_optional_poses(job):
        metadata = replace(metadata, pitch=None, roll=None)
    return IngestResult(file, sha256, DecodeResult(metadata, decoded.reason), decoded.file_size)


def _needs_optional_poses(job: Job) -> bool:
    """Return whether `job` uses pictures, and rejects those whose pose is unknown."""
    cull = getattr(job.settings, "cull", None)  # not every kind has this table
    return isinstance(cull, CullSettings) and cull.unknown_pose and job.settings.sources.pictures


def has_changed(job: Job, file: ListedFile, sha256: str) -> bool:
    """Return whether the digest of `file` differs from `sha256`.

    The file is read in full only if `sha256` is not recorded for its current change token.
    """
    if _read_recorded_digest(job, _compute_change_token(job, file)) == sha256:
        return False
    return hashlib.sha256(storage.read(job.get_source_url(file.path))).hexdigest() != sha256


def find_uncached_sources(job: Job, sources: Sequence[Source]) -> list[Source]:
    """Return the sources whose cache entries are missing or truncated, from one listing of each cache directory.

    A source that has only an entry of `PREVIOUS_INGEST` is included, because only `read_pixels` can validate that.
    """
    directories = _list_entry_directories(job)
    size_by_url = {
        storage.join_url(directory, file.name): file.size
        for directory in directories
        for file in storage.list_files(directory)
    }
    return [
        source
        for source in sources
        if not any(entry.is_listed(size_by_url) for entry in _list_cache_entries(job, str(source.sha256), source.path))
    ]


def read_pixels(job: Job, source: Source, read: Callable[[Pixels], R]) -> tuple[Pixels, R]:
    """Return a reader of the pixels of `source`, and the result of calling `read` on it.

    A missing or corrupt entry is decoded again, by only one of the workers that need it. If no cache is writable, the
    reader keeps the pixels in memory.

    Raises:
        GlassworkError: If no valid entry exists and the original file is missing or changed, or if the source decodes
            differently than the catalogue records.
    """
    entries = _list_cache_entries(job, str(source.sha256), source.path)
    previous_entries = [
        CacheEntry.from_digest(storage.join_url(cache, PREVIOUS_INGEST), str(source.sha256), source.path)
        for cache in _list_cache_roots(job)
    ]
    if cached := _read_first_valid_entry([*entries, *previous_entries], source, read):
        return cached
    for entry in entries:
        with suppress_read_only_errors():
            return _repair_entry(job, source, entry, read)
    pixels = InMemoryPixels(source, *_redecode_source(job, source))
    return pixels, read(pixels)


def _repair_entry(job: Job, source: Source, entry: CacheEntry, read: Callable[[Pixels], R]) -> tuple[Pixels, R]:
    """Rewrite `entry` under its lock, or wait until the lock's owner has, and return the result of `read`."""
    while True:
        with suppress(locks.LockHeldError), locks.hold_lock(f"{entry.url}.lock"):
            if cached := _read_first_valid_entry([entry], source, read):
                return cached
            decoded, parts = _redecode_source(job, source)
            return StoredPixels(entry, source, entry.write_files(decoded, parts)), read(
                InMemoryPixels(source, decoded, parts)
            )
        time.sleep(_LOCK_POLL_SECONDS)
        if cached := _read_first_valid_entry([entry], source, read):  # waiters read without the lock, to avoid queueing
            return cached


def _read_first_valid_entry(
    entries: Sequence[CacheEntry], source: Source, read: Callable[[Pixels], R]
) -> tuple[Pixels, R] | None:
    for entry in entries:
        if (decoded := entry.read_decode_result()) and decoded.checksums and not _describe_mismatch(source, decoded):
            pixels = StoredPixels(entry, source, decoded)
            try:
                return pixels, read(pixels)
            except CorruptCacheError:
                continue
            except OSError:  # a missing or truncated pixel file is corruption, not a storage failure
                if not pixels.is_truncated():
                    raise
    return None


def _redecode_source(job: Job, source: Source) -> tuple[DecodeResult, list[np.ndarray]]:
    """Decode the original file of `source`, after verifying its SHA-256."""
    url = job.get_source_url(source.path)
    data = storage.read_if_present(url)
    if data is None or hashlib.sha256(data).hexdigest() != source.sha256:
        raise GlassworkError(
            f"{url}: {'missing' if data is None else 'changed since the dataset was made'}, and the cache has no valid "
            f"entry for it; pass the original files with --root {source.path.partition('/')[0]}=DIRECTORY, or their "
            "cache with --cache"
        )
    try:
        decoded, parts = _run_decoder(job, data, source.path, _REDECODE_LOCK)
    except _TransientDecodeError as error:
        raise GlassworkError(f"{url}: {error}") from error
    if cause := _describe_mismatch(source, decoded):
        raise GlassworkError(
            f"{source.path}: decodes differently than when the dataset was generated: {cause}. The existing shards can "
            "still be read; to render more samples, generate a new dataset"
        )
    return decoded, parts


def _describe_mismatch(source: Source, decoded: DecodeResult) -> str | None:
    """Return how `decoded` differs from the image that the catalogue row `source` records, or None if it matches."""
    metadata = decoded.facts
    if metadata is None:
        return decoded.reason
    if (metadata.width, metadata.height) != (source.width, source.height):
        return f"expected {source.width} x {source.height} pixels, found {metadata.width} x {metadata.height}"
    # These reveal changes that the luminance does not, such as a rotation by 180 degrees or other primaries.
    for name in ("is_panorama", "approximate", "decoding_revision"):
        if getattr(metadata, name) != getattr(source, name):
            return f"expected {name} = {getattr(source, name)}, found {getattr(metadata, name)}"
    if not 1 / _MAX_LUMINANCE_RATIO < metadata.mean_y / source.mean_y < _MAX_LUMINANCE_RATIO:
        return f"its mean luminance is {metadata.mean_y / source.mean_y:.3g} times the recorded value"
    return None


class _TransientDecodeError(Exception):
    """A failure that may depend on the machine, so is not cached: a missing library, a crash, a timeout, no memory."""


def _run_decoder(
    job: Job, data: bytes, path: str, decode_lock: threading.Lock
) -> tuple[DecodeResult, list[np.ndarray]]:
    """Decode `data` in a subprocess, or in this process if the job has no decode timeout."""
    from pipeline.sources.decoding import decode, decode_with_pose  # lazy: most workers never need the decoders

    try:
        with decode_lock:
            timeout = job.context.decode_timeout
            function = decode_with_pose if _needs_optional_poses(job) else decode
            return DECODER_POOL.run_function(timeout, function, data, path) if timeout else function(data, path)
    except DecoderCrashError as crash:
        raise _TransientDecodeError(f"the decoder {crash}; the file is probably corrupt, so copy it again") from crash
    except MissingDecoderError as error:
        raise _TransientDecodeError(str(error)) from error
    except MemoryError as error:
        message = "decoding it needs more memory than this machine has; use fewer workers or a smaller copy"
        raise _TransientDecodeError(message) from error


def _compute_change_token(job: Job, file: ListedFile) -> str:
    """Return a hash that changes when the content of `file` changes.

    An object's change token depends on its content. A FAT file system provides only a size and a modification time with
    a resolution of two seconds, which the frames of a burst share, so several byte ranges of a local file are hashed.
    """
    url = job.get_source_url(file.path)
    digest = hashlib.sha256(f"{url}\n{file.size}\n{file.stamp}".encode())
    if not storage.is_remote(url):
        with storage.open_read(url) as stream:
            for probe_index in range(_PROBE_COUNT):
                stream.seek(probe_index * file.size // _PROBE_COUNT)
                digest.update(stream.read(_PROBE_BYTES))
    return digest.hexdigest()


def _read_recorded_digest(job: Job, change_token: str) -> str | None:
    """Return the SHA-256 that was recorded for `change_token`, or None."""
    for cache in _list_cache_roots(job):
        record = storage.read_if_present(storage.join_url(cache, DIGEST_DIRECTORY, change_token)) or b""
        match = _SHA256_PATTERN.match(record)
        if match and record in (_format_digest_record(change_token, match[0]), match[0]):  # 0.2.0 wrote no checksum
            return match[0].decode()
    return None


def _format_digest_record(change_token: str, sha256: bytes) -> bytes:
    """Append a checksum. The record is not synced, so a power failure can leave another record's bytes in its file."""
    return b"%b %08x" % (sha256, compute_buffer_crc32c(change_token.encode() + sha256))


def _read_and_record_digest(job: Job, file: ListedFile, change_token: str) -> tuple[bytes, str]:
    """Return the content and SHA-256 of `file`, and record the digest in the first writable cache."""
    url = job.get_source_url(file.path)
    data = storage.read(url)
    if len(data) != file.size:
        raise GlassworkError(
            f"{url}: changed after it was listed: expected {file.size:,} bytes, read {len(data):,}. "
            "Run the command again when the file is completely written"
        )
    sha256 = hashlib.sha256(data).hexdigest()
    record = _format_digest_record(change_token, sha256.encode())
    for cache in _list_cache_roots(job):
        with suppress_read_only_errors():
            storage.write_unsynced(storage.join_url(cache, DIGEST_DIRECTORY, change_token), record)
            break
    return data, sha256


def _find_cached_result(job: Job, sha256: str, path: str) -> DecodeResult | None:
    """Return the cached decode result for `sha256`, or None if no entry has everything that `job` needs."""
    for entry in _list_cache_entries(job, sha256, path):
        decoded = entry.read_decode_result()
        if decoded and not decoded.facts:
            if decoded.library_versions == _get_library_versions():
                return DecodeResult(reason=decoded.reason)
        elif (
            decoded
            and not (decoded.is_pose_omitted and _needs_optional_poses(job))
            and (not _should_cache_pixels(job, decoded) or entry.has_pixels(decoded))
        ):
            return decoded
    return None


@functools.cache
def _get_library_versions() -> str:
    """Return the names and versions of the installed decoding libraries."""
    versions = []
    for name in _DECODER_LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name}=={importlib.metadata.version(name)}")
    return " ".join(versions)


def _should_cache_pixels(job: Job, decoded: DecodeResult) -> bool:
    """Return whether to store the pixels: not for a file that `job` skips, such as an unrequested 8-bit TIFF."""
    is_excluded = decoded.facts and decoded.facts.approximate and not job.settings.sources.pictures
    return job.context.cache_pixels and not decoded.reason and not is_excluded


def _write_first_writable_entry(
    entries: Sequence[CacheEntry], decoded: DecodeResult, parts: Sequence[np.ndarray]
) -> None:
    for shared_entry in entries[:-1]:
        with suppress_read_only_errors():
            shared_entry.write_files(decoded, parts)
            return
    entries[-1].write_files(decoded, parts)


def _list_cache_roots(job: Job) -> list[str]:
    return list(dict.fromkeys([job.spec.cache_directory, job.get_url(CACHE)]))


@functools.lru_cache(4)
def _list_entry_directories(job: Job) -> list[str]:
    return [storage.join_url(cache, job.spec.versions.ingest) for cache in _list_cache_roots(job)]


def _list_cache_entries(job: Job, sha256: str, path: str) -> list[CacheEntry]:
    return [CacheEntry.from_digest(directory, sha256, path) for directory in _list_entry_directories(job)]


@contextmanager
def suppress_read_only_errors() -> Iterator[None]:
    """Suppress the errors of writing to a cache that is read-only."""
    try:
        yield
    except OSError as error:
        if error.errno not in _READ_ONLY_ERRNOS:
            raise
