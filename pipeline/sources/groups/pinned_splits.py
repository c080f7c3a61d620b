"""The setting `splits.pinned`, which preserves the splits of a previous dataset.

A pin is a row of that dataset's catalogue.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

from pipeline.core.errors import GlassworkError
from pipeline.shards.layout import SOURCES
from pipeline.sources.groups.link_cache import load_scene_links
from pipeline.sources.groups.links import SceneRecord, find_components
from pipeline.sources.groups.split_assignment import format_split_conflict
from pipeline.sources.source import Source
from pipeline.storage import serialization

_LUMINANCE_TOLERANCE = 0.02  # the relative difference in mean luminance allowed between decoder versions
# The columns that format 2 added. Its release wrote them into the pins of a format 1 dataset too.
_FORMAT_2_COLUMNS = ("approximate", "signature", "looks_like_night", "view_turn", "model_labelled", "joins")


def read_pins(url: str) -> bytes:
    """Return, as Parquet bytes, the rows of the catalogue at `url` that have a split or a split conflict.

    Raises:
        GlassworkError: If the table lacks a required column.
    """
    table = serialization.read_table(url)
    if not {"path", "sha256", "group", "split"} <= set(table.column_names):
        raise GlassworkError(
            f"{url}: splits.pinned must be the {SOURCES} of a previous dataset; expected the columns path, sha256, "
            f"group and split, found {', '.join(table.column_names)}"
        )
    pins = (source for source in serialization.from_table(Source, table) if source.split or source.joins)
    pin_table = serialization.to_table(Source, pins)
    # These bytes are hashed into a dataset's fingerprint, so a column that is added to `Source` must not change them.
    column_names = [name for name in pin_table.column_names if name in (*table.column_names, *_FORMAT_2_COLUMNS)]
    return serialization.to_parquet(pin_table.select(column_names))


def apply_pinned_splits(
    sources: Sequence[Source], pins: Sequence[Source], burst_seconds: float, cache_directory: str | None
) -> list[Source]:
    """Return `sources`, each moved to the split that its scene had in the previous dataset.

    If a scene was in two splits, only its sources that were in train remain. The others are skipped, because evaluating
    or training on them would invalidate the previous dataset's scores.
    """
    pin_index_by_source = match_sources_to_pins(sources, pins)
    is_pin = [False] * len(sources) + [True] * len(pins)
    scene_links = load_scene_links(
        cache_directory, [SceneRecord.from_source(source) for source in (*sources, *pins)], burst_seconds, is_pin
    )
    scene_links += [(index, len(sources) + pin_index) for index, pin_index in pin_index_by_source.items()]
    roots = find_components(len(sources) + len(pins), scene_links)
    pinned_paths: dict[int, dict[str, str]] = defaultdict(dict)  # for each scene, the path of one pin per split
    conflicts: dict[int, str] = {}
    for root, pin in zip(roots[len(sources) :], pins, strict=True):
        if pin.split:
            pinned_paths[root].setdefault(pin.split, pin.path)
        elif pin.joins:
            conflicts[root] = pin.joins
    conflicts |= {root: format_split_conflict(paths) for root, paths in pinned_paths.items() if len(paths) > 1}

    def apply_pin(index: int, source: Source) -> Source:
        root = roots[index]
        if source.status == "skipped":
            return source
        if root not in conflicts:
            return (
                source.replace_fields(split=next(iter(pinned_paths[root])), joins=None)
                if pinned_paths[root]
                else source
            )
        if index in pin_index_by_source and pins[pin_index_by_source[index]].split == "train":
            return source.replace_fields(split="train", joins=conflicts[root])
        reason = f"its scene is in two splits of splits.pinned, as {conflicts[root]}, so it is kept out of all three"
        return source.replace_fields(status="skipped", reason=reason, joins=conflicts[root])

    return [apply_pin(index, source) for index, source in enumerate(sources)]


def match_sources_to_pins(sources: Sequence[Source], pins: Sequence[Source]) -> dict[int, int]:
    """Map the index of each source to the index of the pin for the same file, if there is one.

    Format 1 has no signatures, so a file with rewritten tags is matched by its size and luminance statistics.
    """
    pin_index_by_key = {key: index for index, pin in enumerate(pins) for key in _get_match_keys(pin)}
    pin_index_by_path = {pin.path: index for index, pin in enumerate(pins)}
    pin_index_by_source = {}
    for index, source in enumerate(sources):
        if matches := [pin_index_by_key[key] for key in _get_match_keys(source) if key in pin_index_by_key]:
            pin_index_by_source[index] = matches[0]
        elif source.path in pin_index_by_path and _has_same_size_and_luminance(
            source, pins[pin_index_by_path[source.path]]
        ):
            pin_index_by_source[index] = pin_index_by_path[source.path]
    return pin_index_by_source


def _get_match_keys(source: Source) -> list[Hashable]:
    pixel_statistics = (source.width, source.height, f"{source.median_y:.5g}", f"{source.mean_y:.5g}")
    return [source.sha256, pixel_statistics] if source.mean_y else [source.sha256]


def _has_same_size_and_luminance(source: Source, pin: Source) -> bool:
    has_same_size = sorted((source.width, source.height)) == sorted((pin.width, pin.height))
    return has_same_size and math.isclose(source.mean_y, pin.mean_y, rel_tol=_LUMINANCE_TOLERANCE)
