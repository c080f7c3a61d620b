"""The backend of `storage` for Google Cloud Storage."""

from __future__ import annotations

import base64
import errno
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, BinaryIO

from google.api_core.exceptions import (
    Forbidden,
    GoogleAPIError,
    NotFound,
    PreconditionFailed,
    RequestRangeNotSatisfiable,
    from_http_response,
)
from google.auth.exceptions import GoogleAuthError, TransportError
from google.cloud.storage import Blob, Client
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
from google.cloud.storage.retry import DEFAULT_RETRY

from pipeline.core.errors import StorageConfigurationError
from pipeline.core.hashing import compute_buffer_crc32c
from pipeline.storage import objects
from pipeline.storage.info import FileInfo, Generation

LISTS_CHECKSUMS = True
_RETRY = DEFAULT_RETRY.with_delay(objects.RETRY_INITIAL_DELAY_SECONDS, objects.RETRY_MAX_DELAY_SECONDS).with_timeout(
    objects.RETRY_TIMEOUT_SECONDS
)
_REQUEST_TIMEOUT_SECONDS = 60
_CONTENT_TYPE = "application/octet-stream"
_MAX_SINGLE_REQUEST_BYTES = 8 << 20  # above this, the client library would start its own resumable upload
# A client pools ten connections and uses one itself. Each further concurrent request opens and closes a connection.
_CONNECTIONS_PER_CLIENT = 9

# A client is listed once for each of its idle connections. The key is (process ID, endpoint), because a forked loader
# worker must not share its parent's connections.
_idle_clients: defaultdict[tuple[int, str | None], list[Client]] = defaultdict(list)


def get_file_info(url: str) -> FileInfo | None:
    """Return the metadata of the object at `url`, or None if it does not exist."""
    try:
        with _acquire_blob(url) as blob:
            if not blob.name:
                return None
            blob.reload(retry=_RETRY)
    except FileNotFoundError:
        return None
    return _to_file_info(blob, blob.name.rpartition("/")[2])


def list_files(directory: str) -> list[FileInfo]:
    """List all objects under the prefix `directory`, with names relative to it."""
    with _acquire_blob(directory.rstrip("/") + "/") as root:
        blobs = root.bucket.list_blobs(prefix=root.name, retry=_RETRY)
        return [_to_file_info(blob, blob.name[len(root.name) :]) for blob in blobs if not blob.name.endswith("/")]


def list_directory(directory: str) -> tuple[list[FileInfo], list[str]]:
    """Return the objects directly under the prefix `directory` and the names of its subdirectories."""
    with _acquire_blob(directory.rstrip("/") + "/") as root:
        blobs = root.bucket.list_blobs(prefix=root.name, delimiter="/", retry=_RETRY)
        files = [_to_file_info(blob, blob.name[len(root.name) :]) for blob in blobs if not blob.name.endswith("/")]
    return files, [prefix[len(root.name) : -1] for prefix in blobs.prefixes]


def delete_file(url: str) -> None:
    """Delete the object at `url`, or raise `FileNotFoundError` if it does not exist."""
    with _acquire_blob(url) as blob:
        blob.delete(retry=_RETRY)


def read(url: str, start: int, length: int | None) -> bytes:
    """Download up to `length` bytes from byte offset `start`, or to the end of the object if `length` is None.

    The download is single-shot because by default the client library reads a response in 8 kB chunks.
    """
    if length == 0:
        return b""
    # The service's checksums cover complete objects only, so a range cannot be validated.
    byte_range = {"start": start, "end": length and start + length - 1, "checksum": None} if start or length else {}
    with _acquire_blob(url) as blob:
        try:
            return blob.download_as_bytes(**byte_range, retry=_RETRY, single_shot_download=True)
        except RequestRangeNotSatisfiable:
            return b""


def open_read(url: str) -> BinaryIO:
    """Open the object at `url` for sequential reading, with prefetching."""
    return objects.open_download(url, get_file_info(url), read)


def write(url: str, data: bytes, generation: Generation | None) -> None:
    """Upload `data` to `url`."""
    if len(data) > _MAX_SINGLE_REQUEST_BYTES:
        with open_write(url, generation) as file:
            file.write(data)
    else:
        with _acquire_blob(url) as blob:
            blob.upload_from_string(data, _CONTENT_TYPE, if_generation_match=generation, retry=_RETRY)


@contextmanager
def open_write(url: str, generation: Generation | None) -> Iterator[BinaryIO]:
    """Start a resumable upload, which is cancelled if the `with` block raises an exception."""
    with _acquire_blob(url) as blob, _ResumableUpload(blob, generation).commit_on_success() as file:
        yield file


def remove_partial_files(directory: str) -> None:
    """Do nothing, because an unfinished resumable upload is not billed and expires after a week."""


def get_free_bytes(url: str) -> None:
    """Return None, because a bucket reports no capacity."""


class _ResumableUpload(objects.Upload):
    """An upload that continues from the offset that each response acknowledges.

    The service may store only part of a chunk. The client library's `BlobWriter` then raises `ValueError`, or, if the
    chunk is the last, returns without having published the object.
    """

    def __init__(self, blob: Blob, generation: Generation | None) -> None:
        super().__init__()
        self._blob, self._generation = blob, generation
        self._session_url: str | None = None
        self._crc32c = 0

    def write(self, data: Any) -> int:
        self._crc32c = compute_buffer_crc32c(data, self._crc32c)
        return super().write(data)

    def upload_chunk(self, chunk: bytes) -> int:
        return self._send_chunk(chunk, is_last=False)

    def commit_upload(self, last_chunk: bytes) -> None:
        while byte_count := self._send_chunk(last_chunk, is_last=True):
            self.uploaded_byte_count += byte_count
            last_chunk = last_chunk[byte_count:]

    def abort_upload(self) -> None:
        if self._session_url:
            self._blob.client._http.delete(self._session_url, timeout=_REQUEST_TIMEOUT_SECONDS)

    def _send_chunk(self, chunk: bytes, is_last: bool) -> int:
        """Return the positive number of bytes of `chunk` that were stored, or 0 if the object is now published."""
        self._session_url = self._session_url or self._blob.create_resumable_upload_session(
            _CONTENT_TYPE, checksum=None, if_generation_match=self._generation, retry=_RETRY
        )
        start, stop = self.uploaded_byte_count, self.uploaded_byte_count + len(chunk)
        checksum = base64.b64encode(self._crc32c.to_bytes(4)).decode()
        byte_range = f"{start}-{stop - 1}" if chunk else "*"
        headers = {"Content-Type": _CONTENT_TYPE, "Content-Range": f"bytes {byte_range}/{stop if is_last else '*'}"}
        if is_last:
            headers["X-Goog-Hash"] = f"crc32c={checksum}"

        def send_request() -> int:
            response = self._blob.client._http.put(
                self._session_url, chunk, headers=headers, timeout=_REQUEST_TIMEOUT_SECONDS
            )
            if response.status_code == HTTPStatus.PERMANENT_REDIRECT:
                stored_range = response.headers.get("Range")  # "bytes=0-LAST", or absent if nothing is stored
                stored_stop = int(stored_range.rpartition("-")[2]) + 1 if stored_range else 0
                if not start < stored_stop <= stop:
                    raise ConnectionError(f"sent bytes {byte_range}, but the service has stored {stored_stop} bytes")
                return stored_stop - start
            if not (response.ok and is_last):
                raise from_http_response(response)
            if (stored_checksum := response.json().get("crc32c")) != checksum:
                raise DataCorruption(response, f"the uploaded CRC32C is {stored_checksum}, expected {checksum}")
            return 0

        return _RETRY(send_request)()


def _to_file_info(blob: Blob, name: str) -> FileInfo:
    crc32c = int.from_bytes(base64.b64decode(blob.crc32c)) if blob.crc32c else None
    change_token = f"{blob.crc32c}{blob.md5_hash}"
    return FileInfo(name, blob.size, change_token, blob.updated.timestamp(), crc32c, blob.generation)


def _create_client() -> Client:
    """Create a client that reads its proxy and certificate settings from the environment once.

    By default, `requests` scans the environment twice for each request, which is about a third of its CPU time.
    """
    client = Client(project=None)
    session = client._http
    settings = session.merge_environment_settings(client.api_endpoint, {}, None, None, None)
    session.proxies, session.verify, session.trust_env = settings["proxies"], settings["verify"], False
    return client


@contextmanager
def _acquire_blob(url: str) -> Iterator[Blob]:
    """Yield the `Blob` for `url`, bound to a client that has an idle connection."""
    bucket, name = objects.split_url(url)
    clients = _idle_clients[os.getpid(), os.environ.get("STORAGE_EMULATOR_HOST")]
    with _translate_errors(url):
        try:
            client = clients.pop()
        except IndexError:
            client = _create_client()
            clients += [client] * (_CONNECTIONS_PER_CLIENT - 1)
        try:
            yield client.bucket(bucket).blob(name)
        finally:
            clients.append(client)


@contextmanager
def _translate_errors(url: str) -> Iterator[None]:
    """Re-raise the client library's exceptions as the corresponding subclasses of `OSError`."""
    try:
        yield
    except NotFound as error:
        raise FileNotFoundError(errno.ENOENT, "No such object or bucket", url) from error
    except Forbidden as error:
        raise PermissionError(errno.EACCES, f"Permission denied ({error.message})", url) from error
    except GoogleAuthError as error:
        error_class = OSError if isinstance(error, TransportError) or error.retryable else StorageConfigurationError
        message = f"{url}: authentication failed; run `gcloud auth application-default login` ({error})"
        raise error_class(message) from error
    except PreconditionFailed as error:
        raise objects.create_precondition_error(url) from error
    except (GoogleAPIError, DataCorruption, InvalidResponse) as error:
        raise OSError(f"{url}: {error}") from error
