"""Assigning sources to groups, and each group to a split that is stable when sources are added.

A group takes the split of its name in a manifest, or else that of its original: the source that the others most
probably derive from. The choice of the original is independent of the sources' own splits, so groups of every size are
divided in the requested proportions. If several names disagree, the group is assigned to train, which cannot
contaminate an evaluation.

A split that the user requested for any source of a group takes precedence over all of this.
"""

from __future__ import annotations

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence

from pipeline.config.settings import Settings
from pipeline.sources.groups.link_cache import load_scene_links
from pipeline.sources.groups.links import Link, SceneRecord, find_components
from pipeline.sources.source import Source
from pipeline.sources.splits import get_group_split, select_held_out_split
from pipeline.storage.tree import get_normalized_stem

_SEPARATOR_PATTERN = re.compile(r"[\W_]")


def assign_splits(sources: Sequence[Source], settings: Settings, cache_directory: str | None = None) -> list[Source]:
    """Return `sources` with `group` and `split` set, and with `joins` set where there is a split conflict.

    On input, `group` is the group name from a manifest, or None. `cache_directory` is passed to `load_scene_links`.
    """
    records = [SceneRecord.from_source(source) for source in sources]
    scene_links = [
        *load_scene_links(cache_directory, records, settings.sources.burst_seconds),
        *_link_paired_jpegs(sources),
    ]
    roots = find_components(len(sources), scene_links)
    members_by_root = defaultdict(list)
    for root, source in zip(roots, sources, strict=True):
        members_by_root[root].append(source)
    group_names = {root: min(map(_get_group_name_key, members))[1] for root, members in members_by_root.items()}
    content_splits = _compute_content_splits(sources, settings)
    assignments = {
        root: _select_split(members, content_splits, settings, 2 * len(members) > len(sources))
        for root, members in members_by_root.items()
    }

    def assign_split(source: Source, root: int) -> Source:
        split, conflict = assignments[root]
        return source.replace_fields(
            group=group_names[root], split=split, joins=conflict if source.status == "used" else None
        )

    return list(map(assign_split, sources, roots))


def skip_reassigned_sources(sources: Sequence[Source], pinned_indices: Container[int]) -> list[Source]:
    """Return `sources`, with those skipped whose group is in a different split from the one requested for them.

    Moving them instead would add photos to the user's test set, or train on photos that the user held out.

    Args:
        pinned_indices: The sources that were in the dataset of `splits.pinned`, which stay in their pinned split.
    """
    path_by_request = {(source.group, source.requested_split): source.path for source in reversed(sources)}

    def skip_if_reassigned(index: int, source: Source) -> Source:
        if source.status == "skipped" or source.requested_split in (None, source.split) or index in pinned_indices:
            return source
        origin = path_by_request.get((source.group, source.split), "splits.pinned")
        reason = (
            f"it is assigned to {source.requested_split}, but {origin} has the same scene in {source.split}; "
            f"assign it to {source.split} to use it"
        )
        return source.replace_fields(status="skipped", reason=reason)

    return [skip_if_reassigned(index, source) for index, source in enumerate(sources)]


def format_split_conflict(paths_by_split: dict[str, str]) -> str:
    """Return a description such as "b.dng (test) and a.dng (val)"."""
    return " and ".join(f"{path} ({split})" for split, path in sorted(paths_by_split.items()))


def _get_group_name_key(source: Source) -> tuple[bool, str]:
    """Return a sort key that ends with the group name. Names from a manifest sort before file digests."""
    return source.group is None, source.group or str(source.sha256)


def _link_paired_jpegs(sources: Sequence[Source]) -> Iterator[Link]:
    """Link each RAW file to the pictures with the same stem. A camera's JPEG may be too cropped to match by content."""
    stems = [posixpath.splitext(source.path)[0].casefold() for source in sources]
    raw_index_by_stem = {stem: index for index, stem in enumerate(stems) if sources[index].is_raw}
    return (
        (raw_index_by_stem[stem], index)
        for index, stem in enumerate(stems)
        if stem in raw_index_by_stem and sources[index].approximate
    )


def _select_split(
    members: Sequence[Source], content_splits: Mapping[str, str], settings: Settings, is_majority: bool
) -> tuple[str, str | None]:
    """Return the split of the group that consists of `members`, and the description of its split conflict, if any.

    Args:
        content_splits: The result of `_compute_content_splits`.
        is_majority: Whether the group has most of the sources, so that holding it out would leave little to train on.
    """
    if requested_split := select_held_out_split(source.requested_split for source in members):
        return requested_split, None
    paths_by_split = {
        get_group_split(source.group, settings.splits.sources): source.path
        for source in reversed(members)
        if source.group
    }
    if len(paths_by_split) > 1:
        return "train", format_split_conflict(paths_by_split)
    if paths_by_split:
        return next(iter(paths_by_split)), None
    original = _select_original(members) if len(members) > 1 else members[0]
    peers = (source for source in members if _get_capture_rank(source) == _get_capture_rank(original))
    if is_majority and any(content_splits[source.path] == "train" for source in peers):
        return "train", None
    return content_splits[original.path], None


def _get_capture_rank(source: Source) -> tuple[bool, bool, float]:
    """Return a key that sorts linear and early shots first. A file that could not be decoded has a width of 0."""
    return not source.width, source.approximate, math.inf if source.taken_at is None else source.taken_at


def _select_original(members: Sequence[Source]) -> Source:
    """Return the source of a group that the others most probably derive from, so that adding those moves no split."""
    stems = {get_normalized_stem(posixpath.basename(source.path)) for source in members}

    def get_precedence_key(source: Source) -> tuple[bool, bool, float, bool, int, str]:
        return (
            *_get_capture_rank(source),
            _extends_another_stem(get_normalized_stem(posixpath.basename(source.path)), stems),
            -source.width * source.height,
            source.signature or str(source.sha256),  # unlike the digest, the signature survives rewritten tags
        )

    return min(members, key=get_precedence_key)


def _extends_another_stem(stem: str, stems: Container[str]) -> bool:
    """Return whether `stem` adds words to one of `stems`, as `img_1-edit` and `copy of img_1` do to `img_1`."""
    return any(
        stem[: separator.start()] in stems or stem[separator.end() :] in stems
        for separator in _SEPARATOR_PATTERN.finditer(stem)
    )


def _compute_content_splits(sources: Sequence[Source], settings: Settings) -> dict[str, str]:
    """Return, by path, the split that each source's signature hashes to, or its digest if it has no signature."""
    fractions = settings.splits.sources
    splits = {source.path: get_group_split(str(source.sha256), fractions) for source in sources if not source.signature}
    if signatures := {source.path: source.signature for source in sources if source.signature}:
        # Imported lazily, so that workers that only read the catalogue do not load SciPy.
        from pipeline.sources.near_duplicates.lsh_index import compute_signature_splits

        splits.update(zip(signatures, compute_signature_splits(list(signatures.values()), fractions), strict=True))
    return splits
