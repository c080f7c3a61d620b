"""The versions of Glasswork's results. Only these determine whether a cache or an interrupted run can be reused.

Increment a version whenever its results change. The golden tests pin each version's results, and fail until then.
"""

from __future__ import annotations

from dataclasses import dataclass

PREVIOUS_INGEST = "v2"
"""The last released ingest version. Its cache entries are still read, so that its datasets can render from them."""
PREVIOUS_SEARCH_AND_RENDER = "v4"
"""The version whose tiles and sample order are still implemented, so that its datasets can grow and be repaired."""


@dataclass(frozen=True)
class Versions:
    """The result version of each half of the pipeline."""

    ingest: str = "v4"
    """Covers decoding a file into its cache entry. It is also the name of the cache's subdirectory."""
    search_and_render: str = "v5"
    """Covers everything computed from the cache: the catalogue, the recipes, the shard boundaries and the pixels."""


VERSIONS = Versions()
