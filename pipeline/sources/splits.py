"""Mapping a group name or a position to a split (5.1), and finding the connected components of links."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from pipeline.config.settings import DEFAULT_SPLIT_WEIGHTS
from pipeline.core.hashing import hash_to_fraction
from pipeline.shards.manifest import SPLITS

Node = TypeVar("Node", str, int)


def get_group_split(group: str, fractions: Sequence[float] = DEFAULT_SPLIT_WEIGHTS) -> str:
    """Return the split of the group named `group`, given the relative sizes of train, val and test.

    The result does not depend on the seed, so that datasets with different seeds can be combined.
    """
    return get_split_at_position(hash_to_fraction("split", group), fractions)


def get_split_at_position(position: float, fractions: Sequence[float]) -> str:
    """Return the split whose interval contains `position`, when [0, 1) is divided in proportion to `fractions`."""
    bounds = [bound / sum(fractions) for bound in itertools.accumulate(fractions)]
    return SPLITS[bisect.bisect_right(bounds[:-1], position)]


def select_held_out_split(splits: Iterable[str | None]) -> str | None:
    """Return the first of test, val and train that is in `splits`, or None if there is none."""
    return max(filter(None, splits), key=SPLITS.index, default=None)


class DisjointSet(Generic[Node]):
    """A union-find structure in which each node starts as its own component. SciPy's takes 0.2 s to import."""

    def __init__(self) -> None:
        self.parents: dict[Node, Node] = {}

    def find_root(self, node: Node) -> Node:
        """Return the smallest node of the component of `node`."""
        parents = self.parents
        while parents.setdefault(node, node) != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    def merge_components(self, first: Node, second: Node) -> None:
        """Merge the components of the nodes `first` and `second`."""
        min_root, max_root = sorted((self.find_root(first), self.find_root(second)))
        self.parents[max_root] = min_root


def find_component_roots(links: Iterable[tuple[Node, Node]]) -> dict[Node, Node]:
    """Map each node of `links` to the smallest node of its connected component."""
    components: DisjointSet[Node] = DisjointSet()
    for first, second in links:
        components.merge_components(first, second)
    return {node: components.find_root(node) for node in list(components.parents)}
