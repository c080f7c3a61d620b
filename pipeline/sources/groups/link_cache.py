"""Stores the links of a large set of sources in the cache, so that later datasets of those sources skip matching.

A stale result could put one scene in two splits. A file is therefore named by a hash of every input of
`find_scene_links`, of its source code and of the numerical libraries, and begins with a checksum that covers that name.
"""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np

from pipeline import storage
from pipeline.core.environment import get_environment
from pipeline.sources.cache_loader import suppress_read_only_errors
from pipeline.sources.groups.links import Link, SceneRecord, find_scene_links

LINK_DIRECTORY = "links"
_MIN_RECORD_COUNT = 1000  # fewer records are matched in under half a second
_CODE_PATTERNS = ("sources/groups/*.py", "sources/near_duplicates/*.py", "sources/splits.py", "core/hashing.py")
_INDEX_DTYPE = np.dtype("<u4")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def load_scene_links(
    cache_directory: str | None,
    records: Sequence[SceneRecord],
    burst_seconds: float,
    partitions: Sequence[Hashable] | None = None,
) -> list[Link]:
    """Return the result of `find_scene_links`, from `cache_directory` if it has a valid file for these arguments."""
    if cache_directory is None or len(records) < _MIN_RECORD_COUNT:
        return find_scene_links(records, burst_seconds, partitions)
    key = _compute_key(records, burst_seconds, partitions)
    url = storage.join_url(cache_directory, LINK_DIRECTORY, key)
    data = storage.read_if_present(url) or b""
    if data == _add_checksum(key, payload := data[_CHECKSUM_BYTES:]):
        return [(first, second) for first, second in np.frombuffer(payload, _INDEX_DTYPE).reshape(-1, 2).tolist()]
    scene_links = find_scene_links(records, burst_seconds, partitions)
    with suppress_read_only_errors():
        storage.write(url, _add_checksum(key, np.array(scene_links, _INDEX_DTYPE).tobytes()))
    return scene_links


def _compute_key(records: Sequence[SceneRecord], burst_seconds: float, partitions: Sequence[Hashable] | None) -> str:
    digest = hashlib.sha256(repr((get_environment(), burst_seconds, partitions)).encode())
    package_directory = Path(__file__).parents[2]
    for path in sorted(path for pattern in _CODE_PATTERNS for path in package_directory.glob(pattern)):
        digest.update(path.read_bytes())
    for record in records:
        digest.update(repr(record).encode())
    return digest.hexdigest()


def _add_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest() + payload
