"""File access for local paths, gs:// and s3:// URLs. Writes are atomic, and every I/O failure raises an `OSError`.

Pass a user's location through `resolve_url` first. The other functions select a `Backend` by the scheme of its result.
"""

from __future__ import annotations

import importlib
import io
import os
import sys
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, BinaryIO, cast
from urllib.parse import unquote

from pipeline.core.errors import GlassworkError
from pipeline.storage import local
from pipeline.storage.backend import Backend
from pipeline.storage.info import ABSENT_GENERATION, FileInfo, Generation
from pipeline.storage.temporary import PARTIAL_SUFFIX

if TYPE_CHECKING:
    from pipeline.storage import gcs, s3

    _TYPE_CHECKED_BACKENDS: tuple[Backend, ...] = (local, gcs, s3)

Location = str | os.PathLike[str]  # a local path or a file://, gs:// or s3:// URL, as the user passes it
# Bucket backends are imported on first use: a client library takes up to a second to load, and boto3 is optional.
_BACKEND_MODULE_BY_SCHEME = {"": "local", "gs": "gcs", "s3": "s3"}


def get_scheme(url: str) -> str:
    """Return the scheme of `url` in lower case and without `://`, or an empty string for a path."""
    scheme, separator, _ = url.partition("://")
    return scheme.lower() if separator else ""


def is_remote(url: str) -> bool:
    """Return whether `url` is a URL other than file://."""
    return get_scheme(url) not in ("", "file")


def resolve_url(url: Location) -> str:
    """Return `url` as an absolute path or a bucket URL without a trailing slash, which is valid in any process.

    Raises:
        GlassworkError: If `url` has an unsupported scheme, lacks a bucket, or is a file:// URL with a host.
    """
    location = os.fspath(url)
    if "://" not in location:
        return os.path.abspath(os.path.expanduser(location))
    scheme = get_scheme(location)
    authority, slash, path = location.partition("://")[2].partition("/")
    if scheme == "file":
        if authority.lower() not in ("", "localhost") or not slash:
            raise GlassworkError(f"{location}: expected an absolute path after file://, as in file:///data/photos")
        return os.path.abspath("/" + unquote(path, errors="surrogateescape").lstrip("/"))
    if not scheme or scheme not in _BACKEND_MODULE_BY_SCHEME:
        raise GlassworkError(f"{location}: unsupported URL scheme; expected a local path, file://, gs:// or s3://")
    if not authority:
        raise GlassworkError(f"{location}: expected a bucket name, as in {scheme}://BUCKET/PREFIX")
    return f"{scheme}://{authority}/{path}".rstrip("/")


def resolve_output_file(url: str, suffix: str) -> str:
    """Resolve the URL of an output file and check its suffix, so that a mistyped argument cannot overwrite a photo.

    Raises:
        GlassworkError: If `url` does not end in `suffix`, ignoring case.
    """
    if not url.lower().endswith(suffix):
        raise GlassworkError(f"{url}: the output file name must end in {suffix}")
    return resolve_url(url)


def join_url(url: str, *names: str) -> str:
    """Append the path components `names` to `url`, separated by forward slashes."""
    return "/".join([url.rstrip("/"), *names])


def get_file_info(url: str) -> FileInfo | None:
    """Return the metadata of the file at `url`, or None if it does not exist or is a directory."""
    return _get_backend(url).get_file_info(url)


def file_exists(url: str) -> bool:
    """Return whether `url` is an existing file. A directory does not count."""
    return get_file_info(url) is not None


def list_files(directory: str) -> list[FileInfo]:
    """List the files under `directory` recursively, sorted by relative path.

    Symbolic links are followed. A directory that does not exist is treated as empty.
    """
    return sorted(_get_backend(directory).list_files(directory), key=lambda info: info.name)


def list_directory(directory: str) -> tuple[list[FileInfo], list[str]]:
    """Return the files directly in `directory` and the names of its subdirectories, both sorted by name."""
    files, subdirectories = _get_backend(directory).list_directory(directory)
    return sorted(files, key=lambda info: info.name), sorted(subdirectories)


def lists_checksums(url: str) -> bool:
    """Return whether `FileInfo.crc32c` is set for the files under `url`, so that verifying them needs no download."""
    return _get_backend(url).LISTS_CHECKSUMS


def read(url: str, start: int = 0, length: int | None = None) -> bytes:
    """Read up to `length` bytes from byte offset `start`, or to the end of the file if `length` is None."""
    return _get_backend(url).read(url, start, length)


def read_if_present(url: str, start: int = 0, length: int | None = None) -> bytes | None:
    """Read bytes like `read`, but return None if the file does not exist."""
    try:
        return read(url, start, length)
    except FileNotFoundError:
        return None


def compute_crc32c(url: str) -> int:
    """Return the CRC32C of a file: from its metadata if that has one, otherwise by reading the file."""
    from pipeline.core.hashing import (
        compute_buffer_crc32c,  # imported lazily: it loads NumPy, which `--help` does not need
    )

    info = get_file_info(url)
    if info and info.crc32c is not None:
        return info.crc32c
    running_crc = 0
    with open_read(url) as file:
        while chunk := file.read(1 << 20):
            running_crc = compute_buffer_crc32c(chunk, running_crc)
    return running_crc


def open_read(url: str) -> BinaryIO:
    """Open a file for sequential reading. In a bucket, the stream prefetches chunks and retries those that fail."""
    return _get_backend(url).open_read(url)


def get_generation(url: str) -> Generation | None:
    """Return the current generation of an object, to pass to `open_write` or `write` as a precondition.

    Returns:
        `ABSENT_GENERATION` if nothing exists at `url`, and None for a local file, which has no generations.
    """
    info = get_file_info(url)
    return info.generation if info else ABSENT_GENERATION


def open_write(url: str, generation: Generation | None = None) -> AbstractContextManager[BinaryIO]:
    """Open a file for atomic writing: it appears at `url` only if the `with` block exits without an exception.

    Raises:
        FileExistsError: In a bucket, if `generation` is set and differs from the object's. Local writes ignore it.
    """
    return _get_backend(url).open_write(url, generation)


def open_unsynced_write(url: str) -> AbstractContextManager[BinaryIO]:
    """Open a file like `open_write`, but do not wait for a local disk to store it.

    After a power failure the file can be truncated or contain other bytes, so its readers must verify a checksum.
    """
    return open_write(url) if is_remote(url) else local.open_write(url, None, False)


def write_unsynced(url: str, data: bytes) -> None:
    """Write `data` to `url` with the guarantees of `open_unsynced_write`."""
    if is_remote(url):
        write(url, data)  # one request, where a stream can take several
    else:
        with open_unsynced_write(url) as file:
            file.write(data)


def release_page_cache(file: BinaryIO) -> None:
    """Start writeback of a local stream from `open_write`, and evict its clean pages from the page cache.

    Otherwise terabytes of shards evict the sources from the page cache, and every write goes to a cold page.
    """
    if isinstance(file, io.BufferedWriter) and isinstance(file.raw, io.FileIO) and sys.platform == "linux":
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write(url: str, data: bytes, generation: Generation | None = None) -> None:
    """Write `data` to `url` atomically.

    `generation` is a precondition as in `open_write`, except that it is ignored if the object already equals `data`.
    """
    try:
        _get_backend(url).write(url, data, generation)
    except FileExistsError:
        # If the response to a successful write is lost, the retry fails the precondition.
        if not file_exists(url) or read_if_present(url) != data:
            raise


def delete_file(url: str) -> None:
    """Delete the file at `url` if it exists."""
    with suppress(FileNotFoundError):
        _get_backend(url).delete_file(url)


def is_partial(name: str) -> bool:
    """Return whether `name` is the temporary file of an unfinished local write."""
    return name.endswith(PARTIAL_SUFFIX)


def remove_partial_files(directory: str) -> None:
    """Discard the unfinished writes that killed processes left under `directory`, and keep those of live processes."""
    _get_backend(directory).remove_partial_files(directory)


def get_free_bytes(url: str) -> int | None:
    """Return the free bytes on the file system of `url`, which need not exist yet, or None in a bucket (no limit)."""
    return _get_backend(url).get_free_bytes(url)


def _get_backend(url: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{_BACKEND_MODULE_BY_SCHEME[get_scheme(url)]}"))
