"""The layouts of photos taken through glass, each paired with the same view without the glass."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np

from pipeline.dataset.pairs.layout import FileRole, Pair, PairLayout, PairsById
from pipeline.dataset.pairs.published_lists import assign_cdr_splits, read_rrw_pairs
from pipeline.storage.info import FileInfo
from pipeline.storage.tree import normalize_name

_LAYER_BY_DIRECTORY = {"blended": "m", "transmission_layer": "t", "reflection_layer": "r"}
_NATURE_DIRECTORIES = {
    "natural_i": ("train", "m"),
    "natural_t": ("train", "t"),
    "testb": ("test", "m"),
    "testa1": ("test", "t"),
}
_SIR2_NAME_PATTERN = re.compile(r"(?P<before>.+-)?(?P<letter>[mgr])(?P<after>-\d+)?")  # m.jpg, or ab-5-m-11.png
_SIR2_SUBSET_PATTERN = re.compile(r"postcard|solid.?object|wild")
_SIR2_LAYER_BY_LETTER = {"m": "m", "g": "t", "r": "r"}
_CDR_NAME_PATTERN = re.compile(r"(?P<scene>.*\d_\d+)_(?P<layer>[mtr])(?P<crop>[_\d].*)?")  # 7001_7000_m_0


def estimate_reflection(m: np.ndarray, t: np.ndarray) -> np.ndarray:
    """Return r for a pair that has no photo of it, from m and t in linear sRGB."""
    return np.maximum(m - t, 0)


def _get_subset_path(pair: Pair) -> tuple[str, ...]:
    """Return the subdirectories that name the set that `pair` belongs to.

    A set is the parent of a directory of inputs, or one of the three parts of SIR2, which has a directory per scene.
    """
    names = PurePosixPath(pair.files["m"].name).parent.parts
    if names and normalize_name(names[-1]) in {*_LAYER_BY_DIRECTORY, *_NATURE_DIRECTORIES}:
        depth = len(names) - 1
    else:
        depths = (index + 1 for index, name in enumerate(names) if _SIR2_SUBSET_PATTERN.search(normalize_name(name)))
        depth = next(depths, 0)
    return names[:depth]


def _classify_path(path: PurePosixPath) -> FileRole | None:
    """Classify `path` by the conventions of Real20, Nature, SIR2 or CDR. Return None if it follows none of them."""
    root = path.parent.parent
    if path.parent.name in _LAYER_BY_DIRECTORY:
        return FileRole(root / path.name, _LAYER_BY_DIRECTORY[path.parent.name])
    if path.parent.name in _NATURE_DIRECTORIES:
        split, layer = _NATURE_DIRECTORIES[path.parent.name]
        return FileRole(root / split / path.name, layer)
    if match := _SIR2_NAME_PATTERN.fullmatch(path.name):
        pair_id = path.parent / f"{match['before'] or ''}*{match['after'] or ''}"
        return FileRole(pair_id, _SIR2_LAYER_BY_LETTER[match["letter"]], may_be_unpaired=True)
    if match := _CDR_NAME_PATTERN.fullmatch(path.name):
        directory = root if path.parent.name == match["layer"] else path.parent  # its converter writes M/, T/ and R/
        return FileRole(directory / f"{match['scene']}_*{match['crop'] or ''}", match["layer"], may_be_unpaired=True)
    return None


def _apply_lists(url: str, files: Sequence[FileInfo], pairs_by_id: PairsById) -> PairsById:
    return assign_cdr_splits(url, files, pairs_by_id) | read_rrw_pairs(url, files)


REFLECTION_LAYOUT = PairLayout(
    {"m": "blended", "t": "transmission_layer"},
    _classify_path,
    _get_subset_path,
    optional_layers=("r",),
    apply_lists=_apply_lists,
)
