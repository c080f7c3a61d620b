"""Keeps the stored parts of one source in memory while a run of samples is rendered from it.

The crops of a run overlap, so most parts are read once for the run instead of once for each sample.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from pipeline.sources.source import ImageMetadata

MAX_RETAINED_BYTES = 200 << 20
PartReader = Callable[[int, int], Sequence[np.ndarray]]  # returns the parts with indices in [begin, end)


class RetainedParts:
    """A thread-safe cache of the parts of `source`. It stops growing once it holds `MAX_RETAINED_BYTES`."""

    def __init__(self, source: ImageMetadata) -> None:
        self.source = source
        self._parts: dict[tuple[str, int], np.ndarray] = {}  # by the URL of the pixel file and the part's index
        self._byte_count = 0
        self._lock = threading.Lock()

    def read_parts(self, url: str, begin: int, end: int, read_stored_parts: PartReader) -> list[np.ndarray]:
        """Return the parts [`begin`, `end`) of `url`. Each range of missing parts is read with `read_stored_parts`."""
        parts: list[np.ndarray] = []
        with self._lock:  # held during reads, because concurrent samples of a run need the same parts
            for is_retained, group in itertools.groupby(range(begin, end), lambda index: (url, index) in self._parts):
                indices = list(group)
                if is_retained:
                    parts += [self._parts[url, index] for index in indices]
                    continue
                new_parts = read_stored_parts(indices[0], indices[-1] + 1)
                parts += new_parts
                if self._byte_count < MAX_RETAINED_BYTES:
                    self._parts |= {(url, index): part for index, part in zip(indices, new_parts, strict=True)}
                    self._byte_count += sum(part.nbytes for part in new_parts)
        return parts


_active_parts: ContextVar[RetainedParts | None] = ContextVar("active_parts", default=None)


@contextmanager
def use_retained_parts(parts: RetainedParts | None) -> Iterator[None]:
    """Route this thread's reads of `parts.source` through `parts` within the `with` block. None routes no reads."""
    token = _active_parts.set(parts)
    try:
        yield
    finally:
        _active_parts.reset(token)


def get_retained_parts(source: ImageMetadata) -> RetainedParts | None:
    """Return the cache through which this thread reads `source`, if there is one."""
    parts = _active_parts.get()
    return parts if parts and parts.source == source else None
