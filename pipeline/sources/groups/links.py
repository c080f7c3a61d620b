"""Finding links: pairs of sources that probably show the same scene."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline.sources.splits import find_component_roots

Link = tuple[int, int]  # two indices into a sequence of sources
_REFRAMING_SECONDS = 600  # consecutive shots within this interval are also matched under zoom and translation


@dataclass(frozen=True, kw_only=True)
class SceneRecord:
    """The columns of `sources.parquet` that identify the scene of a source."""

    path: str
    sha256: str | None = None
    group: str | None = None
    split: str | None = None
    camera: str = ""
    serial: str = ""
    taken_at: float | None = None
    is_panorama: bool = False
    approximate: bool = False
    signature: str | None = None
    keypoints: str | None = None

    @classmethod
    def from_source(cls, source: Any) -> SceneRecord:
        """Copy the fields of this class from the attributes of `source`."""
        return cls(**{name: getattr(source, name) for name in cls.__dataclass_fields__})


def find_scene_links(
    records: Sequence[SceneRecord], burst_seconds: float, partitions: Sequence[Hashable] | None = None
) -> list[Link]:
    """Return the pairs of indices into `records` that show the same scene.

    Two records are linked if they have the same digest or group name, are consecutive shots of a burst, are
    near-duplicate images, overlap (as an edited copy or a video frame does), or are consecutive shots of which one is a
    zoomed or shifted view of the other.

    Args:
        burst_seconds: The maximum interval between consecutive shots of a burst.
        partitions: A label per record. If given, the slow test for zoomed views runs only on pairs with different
            labels.
    """
    scene_links = find_exact_links(records)
    # A picture with a timestamp but no camera was probably dated by an export, which saves unrelated files in a row.
    shots = [
        replace(record, taken_at=None)
        if record.approximate and not record.camera and record.taken_at is not None
        else record
        for record in records
    ]
    # The second pass separates JPEGs from RAWs, so that adding paired JPEGs breaks no link between two RAWs.
    scene_links += _link_consecutive_shots(shots, burst_seconds, by_format=False)
    scene_links += _link_consecutive_shots(shots, burst_seconds, by_format=True)
    signed_indices = [index for index, record in enumerate(records) if record.signature]
    if len(signed_indices) < 2:
        return scene_links
    # Imported lazily, because format 1 has no signatures and so needs neither OpenCV nor SciPy.
    from pipeline.sources.near_duplicates.lsh_index import SignatureIndex

    signature_index = SignatureIndex(
        [str(records[i].signature) for i in signed_indices], [records[i].is_panorama for i in signed_indices]
    )
    scene_links += [(signed_indices[a], signed_indices[b]) for a, b in signature_index.find_near_duplicates()]
    scene_links += _link_overlapping_images(records, find_components(len(records), scene_links))
    roots = find_components(len(records), scene_links)
    for a, b in _link_consecutive_shots([records[i] for i in signed_indices], _REFRAMING_SECONDS, by_format=True):
        first, second = signed_indices[a], signed_indices[b]
        needs_comparison = roots[first] != roots[second] and (
            partitions is None or partitions[first] != partitions[second]
        )
        if needs_comparison and signature_index.is_reframed_view(a, b):
            scene_links.append((first, second))
    return scene_links


def find_exact_links(records: Sequence[SceneRecord]) -> list[Link]:
    """Return the links between records that have the same digest or the same group name."""
    return [
        *_link_equal_keys(record.sha256 for record in records),
        *_link_equal_keys(record.group for record in records),
    ]


def _link_overlapping_images(records: Sequence[SceneRecord], roots: Sequence[int]) -> list[Link]:
    """Link the images that overlap, unless `roots`, the component of each record, already connects them."""
    from pipeline.sources.near_duplicates.keypoint_index import find_overlapping_pairs  # loads OpenCV and SciPy

    indices = [index for index, record in enumerate(records) if record.signature and record.keypoints]
    pairs = find_overlapping_pairs(
        [str(records[i].keypoints) for i in indices],
        [str(records[i].signature) for i in indices],
        [roots[i] for i in indices],
    )
    return [(indices[a], indices[b]) for a, b in pairs]


def _link_equal_keys(keys: Iterable[Hashable | None]) -> Iterator[Link]:
    """Yield a link from the first occurrence of each key to each later occurrence. None is ignored."""
    first_index_by_key: dict[Hashable, int] = {}
    for index, key in enumerate(keys):
        if key is not None and first_index_by_key.setdefault(key, index) != index:
            yield first_index_by_key[key], index


def find_components(node_count: int, scene_links: Iterable[Link]) -> list[int]:
    """Return the smallest index in the connected component of each index in `range(node_count)`."""
    root_by_index = find_component_roots(scene_links)
    return [root_by_index.get(index, index) for index in range(node_count)]


def _link_consecutive_shots(records: Sequence[SceneRecord], max_interval_seconds: float, by_format: bool) -> list[Link]:
    """Link consecutive shots of one camera that are at most `max_interval_seconds` apart.

    With `by_format`, linear and display-referred files form separate sequences.
    """
    shots = sorted(
        ((record.camera, record.serial, by_format and record.approximate), record.taken_at, index)
        for index, record in enumerate(records)
        if record.taken_at is not None
    )
    return [
        (index, next_index)
        for (camera, time, index), (next_camera, next_time, next_index) in itertools.pairwise(shots)
        if camera == next_camera and next_time - time <= max_interval_seconds
    ]
