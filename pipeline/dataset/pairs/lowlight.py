"""The layouts of low-light photos, each paired with a well-exposed photo of the same view."""

from __future__ import annotations

import re
from pathlib import PurePosixPath

from colorproc.photo import PICTURE_SUFFIXES, RAW_SUFFIXES
from pipeline.dataset.pairs.layout import FileRole, Pair, PairLayout
from pipeline.dataset.pairs.split_names import find_named_splits

_LAYER_BY_DIRECTORY = {"low": "low", "high": "high", "normal": "high"}
_LAYER_PREFIX_PATTERN = re.compile(r"^(low|normal)(?=\d+$)")  # LOL-v2 pairs low00001 with normal00001
_SPLIT_BY_DIRECTORY = {"our485": "train", "eval15": "test"}
_SYNTHETIC_DIRECTORIES = {"brighteningtrain", "syn", "synthetic"}  # names of LOL's 1,000 extra training pairs


def _classify_path(path: PurePosixPath) -> FileRole | None:
    if path.parent.name not in _LAYER_BY_DIRECTORY:
        return None
    directory = path.parent.parent
    if directory.name in _SYNTHETIC_DIRECTORIES and not find_named_splits(directory.parts, _SPLIT_BY_DIRECTORY):
        directory /= "train"
    return FileRole(directory / _LAYER_PREFIX_PATTERN.sub("*", path.name), _LAYER_BY_DIRECTORY[path.parent.name])


def _get_subset_path(pair: Pair) -> tuple[str, ...]:
    """Return the subdirectories above the pair's `low` directory. All pictures without targets form one set."""
    return PurePosixPath(pair.files["low"].name).parts[:-2] if "high" in pair.files else ()


LOWLIGHT_LAYOUT = PairLayout(
    {"low": "low", "high": "high"},
    _classify_path,
    _get_subset_path,
    splits=_SPLIT_BY_DIRECTORY,
    allows_unpaired=True,
    suffixes=PICTURE_SUFFIXES | RAW_SUFFIXES,
)
