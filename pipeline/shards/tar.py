"""Reading and writing of shards: WebDataset tar files whose bytes depend only on their samples."""

from __future__ import annotations

import hashlib
import io
import itertools
import tarfile
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np

from pipeline import storage
from pipeline.core.errors import CorruptShardError
from pipeline.core.hashing import compute_buffer_crc32c
from pipeline.shards.codec import Buffer, Member, Sample, decode_sample, encode_sample
from pipeline.shards.manifest import Dataset, Shard, get_shard_path

_BLOCK_BYTES = tarfile.BLOCKSIZE
_END_OF_ARCHIVE = bytes(2 * _BLOCK_BYTES)
_CHUNK_BYTES = 512 << 10  # small enough to stay in a core's cache while it is hashed twice and written
_PAGE_CACHE_BYTES = 32 * _CHUNK_BYTES  # the interval at which a shard's written pages are released
# NumPy parses an npy header as Python source, so a corrupt header can also raise syntax errors.
_DECODE_ERRORS = (ValueError, KeyError, RuntimeError, EOFError, TypeError, SyntaxError, tokenize.TokenError)


@dataclass(frozen=True)
class Span:
    """The byte range of a sample in its shard. The range can be read as a tar file on its own.

    Both checksums are running values from the start of the shard, so one pass checksums the samples and the shard.
    """

    key: str
    offset: int
    length: int
    crc32c_start: int | None = None  # the CRC32C of the shard's bytes before the sample; None in format 1
    crc32c_end: int | None = None  # the CRC32C of the shard's bytes up to the end of the sample; None in format 1


def write_shard(
    dataset: Dataset, split: str, size: int, shard_index: int, samples: Iterable[Sample]
) -> tuple[Shard, list[Span]]:
    """Write `samples` atomically to one shard of `dataset`, and return the same as `write_tar`."""
    empty_shard = Shard(get_shard_path(split, size, shard_index), split, size, 0, 0, "")
    with storage.open_write(dataset.get_url(empty_shard.path)) as file:
        return write_tar(file, dataset, empty_shard, samples)


def write_tar(file: BinaryIO, dataset: Dataset, shard: Shard, samples: Iterable[Sample]) -> tuple[Shard, list[Span]]:
    """Stream `samples` to `file` as a tar in the dataset's codec. Each is written before the next is requested.

    Returns:
        A copy of `shard` with its sample count, byte count and checksums set, and the span of each sample.
    """
    writer = TarWriter(file, dataset, shard)
    for sample in samples:
        writer.add_sample(sample)
    return writer.finish_archive()


def compute_spans(samples: Iterable[tuple[str, Mapping[str, memoryview]]]) -> list[Span]:
    """Compute the span of each of a shard's undecoded `samples`, as `read_members` yields them."""
    spans, offset, start_crc = [], 0, 0
    for key, members in samples:
        length, end_crc = 0, start_crc
        for buffer in _serialize_members(key, {suffix: [data] for suffix, data in members.items()}):
            length += len(buffer)
            end_crc = compute_buffer_crc32c(buffer, end_crc)
        spans.append(Span(key, offset, length, start_crc, end_crc))
        offset += length
        start_crc = end_crc
    return spans


def is_final_span(span: Span, shard: Shard) -> bool:
    """Return whether a tar that ends after `span` has the byte count and the CRC32C recorded in `shard`."""
    if span.offset + span.length + len(_END_OF_ARCHIVE) != shard.bytes:
        return False
    return span.crc32c_end is None or shard.crc32c in (None, compute_buffer_crc32c(_END_OF_ARCHIVE, span.crc32c_end))


class TarWriter:
    """A writer of one shard of `dataset` to `file`, which tracks the byte count and the checksums of its output."""

    def __init__(self, file: BinaryIO, dataset: Dataset, shard: Shard) -> None:
        self._file, self._dataset, self._shard = file, dataset, shard
        self._spans: list[Span] = []
        self._byte_count = 0
        self._sha256 = hashlib.sha256()
        self._crc32c = 0

    def add_sample(self, sample: Sample) -> None:
        """Encode `sample` in the dataset's codec, and write its members."""
        offset, start_crc = self._byte_count, self._crc32c
        members = encode_sample(sample, self._dataset.codec, self._dataset.schema)
        self._write_buffers(_serialize_members(sample.key, members))
        self._spans.append(Span(sample.key, offset, self._byte_count - offset, start_crc, self._crc32c))

    def finish_archive(self) -> tuple[Shard, list[Span]]:
        """Write the end of the tar, and return the same as `write_tar`."""
        self._write_buffers([_END_OF_ARCHIVE])
        shard = replace(self._shard, samples=len(self._spans), bytes=self._byte_count)
        return replace(shard, sha256=self._sha256.hexdigest(), crc32c=self._crc32c), self._spans

    def _write_buffers(self, buffers: Iterable[Buffer]) -> None:
        """Write `buffers` in chunks aligned to `_CHUNK_BYTES` in the file, which the kernel writes 20% faster."""
        for buffer in buffers:
            remainder = memoryview(buffer)
            while chunk := remainder[: _CHUNK_BYTES - self._byte_count % _CHUNK_BYTES]:
                self._sha256.update(chunk)
                self._crc32c = compute_buffer_crc32c(chunk, self._crc32c)
                self._file.write(chunk)
                self._byte_count += len(chunk)
                remainder = remainder[len(chunk) :]
                if self._byte_count % _PAGE_CACHE_BYTES == 0:
                    storage.release_page_cache(self._file)


def read_shard(dataset: Dataset, shard: Shard) -> Iterator[Sample]:
    """Yield the decoded samples of `shard` in order.

    Raises:
        CorruptShardError: If the shard is missing or corrupt. Its checksum is verified only after the last sample.
    """
    for key, members in read_members(dataset, shard):
        try:
            yield decode_sample(key, members, dataset.schema)
        except _DECODE_ERRORS as error:
            raise _create_shard_error(dataset, shard, f"sample {key} cannot be decoded ({error})") from error


def read_members(dataset: Dataset, shard: Shard) -> Iterator[tuple[str, dict[str, memoryview]]]:
    """Yield each sample's key and its undecoded members by suffix. The shard is verified as in `read_shard`."""
    info = storage.get_file_info(dataset.get_url(shard.path))
    if info is None or info.size != shard.bytes:
        raise _create_shard_error(
            dataset, shard, f"has {info.size} bytes, expected {shard.bytes}" if info else "is missing"
        )
    digest, sample_count = hashlib.sha256(), 0
    with storage.open_read(dataset.get_url(shard.path)) as file:
        try:
            for sample in _parse_samples(file, digest):
                sample_count += 1
                yield sample
        except (tarfile.HeaderError, ValueError) as error:
            raise _create_shard_error(dataset, shard, f"is not a valid tar file ({error})") from error
        digest.update(file.read())
    if digest.hexdigest() != shard.sha256:
        raise _create_shard_error(
            dataset, shard, f"does not match its checksum: SHA-256 is {digest.hexdigest()}, expected {shard.sha256}"
        )
    if sample_count != shard.samples:
        raise _create_shard_error(dataset, shard, f"has {sample_count} samples, expected {shard.samples}")


def read_sample(dataset: Dataset, shard: Shard, span: Span) -> Sample:
    """Read one sample with a single ranged read, and verify its checksum if `span` has one.

    Raises:
        CorruptShardError: If the shard is missing, or the sample fails its checksum or cannot be decoded.
    """
    data = storage.read_if_present(dataset.get_url(shard.path), span.offset, span.length)
    if data is None:
        raise _create_shard_error(dataset, shard, "is missing")
    if span.crc32c_start is not None and compute_buffer_crc32c(data, span.crc32c_start) != span.crc32c_end:
        raise _create_shard_error(dataset, shard, f"sample {span.key} does not match its checksum")
    try:
        ((key, members),) = _parse_samples(io.BytesIO(data))
        return decode_sample(key, members, dataset.schema)
    except (tarfile.HeaderError, *_DECODE_ERRORS) as error:
        raise _create_shard_error(dataset, shard, f"has no valid sample at byte offset {span.offset}") from error


def _serialize_members(key: str, members: Mapping[str, Member]) -> Iterator[Buffer]:
    """Yield the tar header, the content buffers and the block padding of each member."""
    for suffix, buffers in members.items():
        header = tarfile.TarInfo(f"{key}.{suffix}")
        header.size = sum(map(len, buffers))
        yield from (header.tobuf(tarfile.USTAR_FORMAT), *buffers, bytes(-header.size % _BLOCK_BYTES))


def _parse_samples(file: Any, digest: hashlib._Hash | None = None) -> Iterator[tuple[str, dict[str, memoryview]]]:
    """Yield each sample's key and members from a tar stream, and update `digest` with every byte read.

    `tarfile` parses only the headers, because its streaming reader would copy each member several times.
    """

    def read_bytes(byte_count: int) -> memoryview:
        data = np.empty(byte_count, np.uint8).data  # writable, so that the layers that are views of it are too
        data = data[: file.readinto(data)]
        if digest:
            digest.update(data)
        return data

    def iterate_members() -> Iterator[tuple[str, str, memoryview]]:
        while any(block := bytes(read_bytes(_BLOCK_BYTES))):
            header = tarfile.TarInfo.frombuf(block, "utf-8", "strict")
            key, _, suffix = header.name.partition(".")
            yield key, suffix, read_bytes(header.size)
            read_bytes(-header.size % _BLOCK_BYTES)

    for key, group in itertools.groupby(iterate_members(), lambda member: member[0]):
        yield key, {suffix: data for _, suffix, data in group}


def _create_shard_error(dataset: Dataset, shard: Shard, cause: str) -> CorruptShardError:
    return CorruptShardError(
        f"{dataset.get_url(shard.path)}: {cause}; run `glasswork verify --repair` to regenerate it"
    )
