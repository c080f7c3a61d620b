"""Divides directories of real pairs into benchmarks, which are scored separately."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.core.log import logger
from pipeline.dataset.pairs.layout import Pair, PairLayout
from pipeline.dataset.pairs.reader import PairReader
from pipeline.dataset.samples import EmptySplitError

REFLECTION_TITLE = "Pairs: whole pictures in 8-bit sRGB"


class Benchmark(NamedTuple):
    """One set of real pairs."""

    name: str
    title_suffix: str  # of its table: its name if there are several benchmarks, and its split, each after a comma
    pairs: PairReader


def open_benchmarks(urls: Sequence[str], split: str, layout: PairLayout) -> list[Benchmark]:
    """Return a benchmark for each of the directories `urls`, or for each set inside one, such as Real20 and Nature.

    A directory without splits is used whole. One that has only other splits is skipped with a warning.

    Raises:
        GlassworkError: If no directory has pairs in `split`, or if a pair is incomplete or ambiguous.
    """
    paths = [posixpath.join("/", url) for url in urls]  # absolute, even for a bucket
    common_parent = posixpath.commonpath([posixpath.dirname(path) for path in paths])
    readers, errors = {}, []
    for url, path in zip(urls, paths, strict=True):
        try:
            other_urls = [other_url for other_url in urls if other_url != url]
            reader = PairReader.from_directories([url], split, layout, other_urls=other_urls)
        except EmptySplitError as error:
            errors.append(error)
            continue
        pairs_by_subset: dict[tuple[str, ...], list[Pair]] = defaultdict(list)
        for pair in reader.pairs:
            pairs_by_subset[layout.get_subset_path(pair)].append(pair)
        for subset_path, pairs in sorted(pairs_by_subset.items()):
            readers[posixpath.relpath(posixpath.join(path, *subset_path), common_parent)] = reader.select_pairs(pairs)
    if not readers:
        raise errors[0]
    for skip_reason in errors:
        logger.warning(f"Skipped {skip_reason}")
    return [
        Benchmark(name, f", {name}" * (len(readers) > 1) + f", {split} split" * bool(reader.split), reader)
        for name, reader in readers.items()
    ]
