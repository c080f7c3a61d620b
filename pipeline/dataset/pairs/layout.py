"""Finds the image pairs of a directory, and their splits, from the names of its files."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from colorproc.photo import PICTURE_SUFFIXES
from pipeline import storage
from pipeline.core.errors import GlassworkError
from pipeline.core.log import logger
from pipeline.dataset.pairs.split_names import UNKNOWN_SPLIT, find_named_splits, parse_split_name
from pipeline.shards.layout import DATASET_FILE
from pipeline.shards.manifest import SPLITS
from pipeline.storage.info import FileInfo
from pipeline.storage.tree import find_photos, get_suffix, normalize_name

_LIST_SUFFIXES = {".txt", ".csv"}
_TARGET_DIRECTORY_PATTERN = re.compile(r"(?:.*[-_ ])?(gt|ground.?truth|target|label|reference|ref|high|normal)s?")


class FileRole(NamedTuple):
    """The pair that a file belongs to, and its layer in that pair."""

    pair_id: PurePosixPath  # shared by a pair's files; one of its directories may name the split
    layer: str
    may_be_unpaired: bool = False  # true in a published dataset that is known to have unpaired files


@dataclass(frozen=True)
class Pair:
    """The files of one image pair, relative to `directory`."""

    directory: str
    files: dict[str, FileInfo]  # by layer
    may_be_unpaired: bool = False

    def get_url(self, layer: str) -> str:
        """Return the URL of the file of `layer`."""
        return storage.join_url(self.directory, self.files[layer].name)

    @property
    def any_url(self) -> str:
        return self.get_url(next(iter(self.files)))


PairsById = dict[PurePosixPath, Pair]
PairsBySplit = dict[str | None, list[Pair]]  # None holds the pairs of a directory without splits


@dataclass(frozen=True)
class PairLayout:
    """The directory and file naming convention of one kind of image pair."""

    layers: Mapping[str, str]  # the default directory of each layer: the input, then the target
    classify_path: Callable[[PurePosixPath], FileRole | None]  # takes a lower-case path without its suffix
    get_subset_path: Callable[[Pair], tuple[str, ...]]  # returns the subdirectories that name a pair's benchmark
    optional_layers: tuple[str, ...] = ()  # read only if every pair has them
    splits: Mapping[str, str] = field(default_factory=dict)  # additional directory names for splits
    allows_unpaired: bool = False  # whether a directory without any targets may be evaluated
    suffixes: Collection[str] = PICTURE_SUFFIXES
    # Takes a directory, its images and text files, and the pairs that their names give. Returns the final pairs.
    apply_lists: Callable[[str, Sequence[FileInfo], PairsById], PairsById] | None = None

    @property
    def directory_hint(self) -> str:
        """The expected subdirectories, for error messages."""
        return " and ".join(f"{directory}/" for directory in self.layers.values())

    def is_used_in(self, url: str) -> bool:
        """Return whether the directory `url` contains a complete pair in this layout."""
        pairs_by_id = self._group_by_pair(url, self._list_files(url))
        return any(self.layers.keys() <= pair.files.keys() for pair in pairs_by_id.values())

    def find_pairs(self, urls: Sequence[str], other_urls: Sequence[str] = ()) -> list[PairsBySplit]:
        """Return the pairs of each of the directories `urls`, by split.

        The names of the directories themselves count only if they denote different splits, among `urls` and the
        user's other locations, `other_urls`.

        Raises:
            GlassworkError: If a directory has no pairs, or if its splits are ambiguous.
        """
        directories = [self._group_by_split(url) for url in urls]
        root_splits = [
            find_named_splits([normalize_name(PurePosixPath(url).name)], self.splits) & {*SPLITS}
            for url in (*urls, *other_urls)
        ]
        if len({min(splits) for splits in root_splits if len(splits) == 1}) > 1:
            for pairs_by_split, splits in zip(directories, root_splits, strict=False):
                if None in pairs_by_split and len(splits) == 1:
                    pairs_by_split[min(splits)] = pairs_by_split.pop(None)
        return directories

    def _list_files(self, url: str) -> list[FileInfo]:
        return find_photos(url, {*self.suffixes, *_LIST_SUFFIXES})

    def _group_by_pair(self, url: str, files: Sequence[FileInfo]) -> PairsById:
        """Group the images among `files` into pairs by name, ignoring case and suffix."""
        pairs_by_id: PairsById = {}
        for file in files:
            role = None if get_suffix(file.name) in _LIST_SUFFIXES else self.classify_path(_normalize_path(file))
            if role is None:
                continue
            pair_files = pairs_by_id.setdefault(role.pair_id, Pair(url, {}, role.may_be_unpaired)).files
            if role.layer in pair_files:
                raise GlassworkError(
                    f"{storage.join_url(url, file.name)}: has the same name as {pair_files[role.layer].name}; "
                    "remove one"
                )
            pair_files[role.layer] = file
        return self.apply_lists(url, files, pairs_by_id) if self.apply_lists else pairs_by_id

    def _group_by_split(self, url: str) -> PairsBySplit:
        files = self._list_files(url)
        images = [file for file in files if get_suffix(file.name) not in _LIST_SUFFIXES]
        pairs_by_id = self._group_by_pair(url, files)
        input_layer, target_layer = self.layers
        for pair_id, pair in list(pairs_by_id.items()):
            if pair.may_be_unpaired and not {input_layer, target_layer} <= pair.files.keys():
                logger.warning(f"{pair.any_url}: has no partner, so it is skipped")
                del pairs_by_id[pair_id]
        if self.allows_unpaired and not any(target_layer in pair.files for pair in pairs_by_id.values()):
            self._check_no_targets(url, images)
            named_pairs = [(_normalize_path(file), Pair(url, {input_layer: file})) for file in images]
        else:
            named_pairs = list(pairs_by_id.items())
        if not named_pairs:
            raise GlassworkError(
                f"{url}: has no {DATASET_FILE} and no {'pairs' if images else 'pictures'}; expected a complete "
                "`glasswork generate` dataset, or a directory with identically named images in "
                f"{self.directory_hint}"
            )
        pairs_by_split = self._assign_splits(named_pairs)
        if None in pairs_by_split:
            _check_no_splits_in_file_names(url, files)
        return pairs_by_split

    def _assign_splits(self, named_pairs: Sequence[tuple[PurePosixPath, Pair]]) -> PairsBySplit:
        """Group pairs by the split that the directories of their IDs name. Raises GlassworkError if it is ambiguous."""
        pairs_by_split: PairsBySplit = defaultdict(list)
        for pair_id, pair in named_pairs:
            splits = find_named_splits(pair_id.parent.parts, self.splits)
            if len(splits) > 1:
                raise GlassworkError(
                    f"{pair.any_url}: its split is ambiguous, since it is named as {' and '.join(sorted(splits))}; "
                    "put it in one split, or pass its directory separately"
                )
            pairs_by_split[min(splits, default=None)].append(pair)
        unassigned_pairs = pairs_by_split.get(UNKNOWN_SPLIT) or pairs_by_split.get(None)
        if unassigned_pairs and len(pairs_by_split) > 1:
            raise GlassworkError(
                f"{unassigned_pairs[0].any_url}: is in none of {', '.join([*SPLITS, *self.splits])}, "
                "unlike other pairs; move it, or pass its directory separately"
            )
        return {None: unassigned_pairs} if unassigned_pairs else dict(pairs_by_split)

    def _check_no_targets(self, url: str, images: Sequence[FileInfo]) -> None:
        """Raise GlassworkError if some of `images`, which would be scored as inputs, appear to be targets."""
        targets = [
            file for file in images if any(map(_TARGET_DIRECTORY_PATTERN.fullmatch, _normalize_path(file).parent.parts))
        ]
        if 0 < len(targets) < len(images):
            raise GlassworkError(
                f"{storage.join_url(url, targets[0].name)}: appears to be a reference, but has no input; put the "
                f"pairs directly in {self.directory_hint}, or pass the directory of the inputs alone"
            )


def _normalize_path(file: FileInfo) -> PurePosixPath:
    return PurePosixPath(normalize_name(file.name)).with_suffix("")


def _check_no_splits_in_file_names(url: str, files: Sequence[FileInfo]) -> None:
    """Raise GlassworkError if `files` are named for several splits, as train_01.png and test.txt are."""
    name_by_split = {split: file.name for file in files for split in parse_split_name(_normalize_path(file).name)}
    if len(name_by_split) > 1:
        raise GlassworkError(
            f"{url}: its splits are ambiguous, since it has {' and '.join(name_by_split.values())} but no directories "
            "for them; move the pairs into train/, val/ and test/"
        )
