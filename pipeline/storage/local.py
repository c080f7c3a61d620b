"""The backend of `storage` for local and mounted file systems. It ignores generations, because files have none."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pipeline.storage.info import FileInfo, Generation
from pipeline.storage.temporary import PARTIAL_SUFFIX, open_partial_file, remove_abandoned_files

LISTS_CHECKSUMS = False


def get_file_info(url: str) -> FileInfo | None:
    """Return the metadata of the regular file at `url`, or None if there is none."""
    with suppress(FileNotFoundError):
        return _stat_file(url, os.path.basename(url)) if os.path.isfile(url) else None
    return None


def list_files(directory: str) -> Iterator[FileInfo]:
    """Yield the files under `directory` recursively, following symbolic links."""
    return _walk_directory(directory, "", frozenset())


def list_directory(directory: str) -> tuple[list[FileInfo], list[str]]:
    """Return the files directly in `directory` and the names of its subdirectories."""
    entries = list(os.scandir(directory)) if os.path.isdir(directory) else []
    return list(_iterate_file_infos(entries, "")), [entry.name for entry in entries if entry.is_dir()]


def read(url: str, start: int, length: int | None) -> bytes:
    """Read up to `length` bytes from byte offset `start`, or to the end of the file if `length` is None."""
    with open(url, "rb") as file:
        file.seek(start)
        return file.read(-1 if length is None else length)


def open_read(url: str) -> BinaryIO:
    """Open the file at `url` for reading."""
    return open(url, "rb")


def write(url: str, data: bytes, generation: Generation | None) -> None:
    """Replace the file at `url` with `data`."""
    with open_write(url, generation) as file:
        file.write(data)


@contextmanager
def open_write(url: str, generation: Generation | None, should_sync: bool = True) -> Iterator[BinaryIO]:
    """Write to a temporary file beside `url`, and rename it to `url` unless the `with` block raises an exception."""
    path = Path(url)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open_partial_file(path.parent) as file:
            yield file
            file.flush()
            if should_sync:  # otherwise a power failure could leave an empty file at the final path
                os.fsync(file.fileno())
            os.replace(file.name, path)  # before closing, which releases the lock
    except OSError as error:
        if error.errno and (error.filename is None or str(error.filename).endswith(PARTIAL_SUFFIX)):
            error.filename = url
        raise


def delete_file(url: str) -> None:
    """Delete the file at `url`."""
    os.unlink(url)


def remove_partial_files(directory: str) -> None:
    """Delete the temporary files under `directory` whose writers have exited."""
    remove_abandoned_files(directory)


def get_free_bytes(url: str) -> int:
    """Return the free bytes on the file system of the nearest existing ancestor of `url`."""
    return shutil.disk_usage(next(path for path in (Path(url), *Path(url).parents) if path.exists())).free


def _stat_file(path: str, name: str) -> FileInfo:
    status = os.stat(path)
    # The ctime detects replacement by rename. The inode is omitted because FAT reassigns inode numbers at each mount.
    return FileInfo(name, status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}", status.st_mtime)


def _walk_directory(directory: str, prefix: str, ancestors: frozenset[str]) -> Iterator[FileInfo]:
    """Yield files recursively. `ancestors` holds the real paths of the parent directories, to detect link cycles."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors or not os.path.isdir(directory):
        return
    entries = list(os.scandir(directory))
    yield from _iterate_file_infos(entries, prefix)
    for entry in entries:
        if entry.is_dir():
            yield from _walk_directory(entry.path, f"{prefix}{entry.name}/", ancestors | {real_path})


def _iterate_file_infos(entries: list[os.DirEntry[str]], prefix: str) -> Iterator[FileInfo]:
    for entry in entries:
        if entry.is_file():
            with suppress(FileNotFoundError):  # another process renamed or deleted the file after the scan
                yield _stat_file(entry.path, prefix + entry.name)
