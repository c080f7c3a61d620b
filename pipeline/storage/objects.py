"""URL parsing, errors and streams that the object store backends, `gcs` and `s3`, have in common."""

from __future__ import annotations

import errno
import io
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, cast

from pipeline.storage.info import FileInfo

RETRY_INITIAL_DELAY_SECONDS = 0.2
RETRY_MAX_DELAY_SECONDS = 30.0
RETRY_TIMEOUT_SECONDS = 300.0
DOWNLOAD_CHUNK_BYTES = 16 << 20
UPLOAD_CHUNK_BYTES = 32 << 20  # gs:// needs a multiple of 256 KiB; s3:// needs at least 5 MiB, and allows 10,000 chunks
_PREFETCH_CHUNK_COUNT = 3


def split_url(url: str) -> tuple[str, str]:
    """Return the bucket and the object name of `url`. The name is empty for the root of the bucket."""
    bucket, _, name = url.partition("://")[2].partition("/")
    return bucket, name


def create_precondition_error(url: str) -> FileExistsError:
    """Return the error for a write whose `generation` differs from that of the object at `url`."""
    return FileExistsError(errno.EEXIST, "Another process wrote the object concurrently", url)


def open_download(url: str, info: FileInfo | None, read_range: Callable[[str, int, int], bytes]) -> BinaryIO:
    """Return a sequential stream over the object that `info` describes, which calls `read_range(url, start, length)`.

    Raises:
        FileNotFoundError: If `info` is None.
    """
    if info is None:
        raise FileNotFoundError(errno.ENOENT, "No such object", url)
    return io.BufferedReader(_PrefetchingReader(url, info.size, read_range), 1 << 20)


class _PrefetchingReader(io.RawIOBase):
    """A stream that downloads an object as consecutive byte ranges, with several requests in flight."""

    def __init__(self, url: str, size: int, read_range: Callable[[str, int, int], bytes]) -> None:
        self._pool = ThreadPoolExecutor(_PREFETCH_CHUNK_COUNT)
        self._requests = (
            self._pool.submit(read_range, url, offset, min(DOWNLOAD_CHUNK_BYTES, size - offset))
            for offset in range(0, size, DOWNLOAD_CHUNK_BYTES)
        )
        self._pending: deque[Future[bytes]] = deque()
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (byte_count := self._chunk.readinto(buffer)):
            while len(self._pending) < _PREFETCH_CHUNK_COUNT and (request := next(self._requests, None)):
                self._pending.append(request)
            if not self._pending:
                break
            self._chunk = io.BytesIO(self._pending.popleft().result())
        return byte_count

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        super().close()


class Upload(io.RawIOBase):
    """A stream that uploads an object in chunks of `UPLOAD_CHUNK_BYTES`. Closing it does not publish the object."""

    def __init__(self) -> None:
        # `getvalue` does not copy, and each chunk overwrites the previous one, so a byte is copied only once.
        self._buffer = io.BytesIO()
        self.uploaded_byte_count = 0

    def upload_chunk(self, chunk: bytes) -> int:
        """Send `chunk`, which starts at `uploaded_byte_count`, and return how many of its bytes the service stored."""
        raise NotImplementedError

    def commit_upload(self, last_chunk: bytes) -> None:
        """Send `last_chunk`, which may be empty, and publish the object."""
        raise NotImplementedError

    def abort_upload(self) -> None:
        """Discard the chunks that the service has stored."""
        raise NotImplementedError

    @contextmanager
    def commit_on_success(self) -> Iterator[BinaryIO]:
        """Yield this stream, and publish the object unless the `with` block raises an exception."""
        try:
            yield cast(BinaryIO, self)
            self._buffer.truncate()
            self.commit_upload(self._buffer.getvalue())
        except BaseException:
            with suppress(OSError):  # an upload that is left behind is never visible as an object
                self.abort_upload()
            raise
        finally:
            self._buffer.close()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.uploaded_byte_count + self._buffer.tell()

    def write(self, data: Any) -> int:
        remainder = view = memoryview(data).cast("B")
        while remainder:
            remainder = remainder[self._buffer.write(remainder[: UPLOAD_CHUNK_BYTES - self._buffer.tell()]) :]
            if self._buffer.tell() == UPLOAD_CHUNK_BYTES:
                byte_count = self.upload_chunk(self._buffer.getvalue())
                self.uploaded_byte_count += byte_count
                unstored_bytes = self._buffer.getvalue()[byte_count:]
                self._buffer.seek(0)
                self._buffer.write(unstored_bytes)
        return len(view)
