"""The space of candidates, which is sampled without building a list of source pairs.

The sources of one split and scene class are partitioned into blocks of bounded memory size. A tile consists of one
block for each source of a candidate, and indexes its candidates from 0. A candidate is a pure function of the seed, the
sources, its tile and its index.

A work unit reads both blocks of its tile, so tiles for all pairs of blocks would read a number of bytes that is
quadratic in the number of sources. If there are many blocks, only a seeded, balanced subset of the pairs has tiles.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.config.settings import Settings
from pipeline.core.errors import GlassworkError
from pipeline.core.hashing import draw_uniforms, hash_to_fraction
from pipeline.shards.manifest import SPLITS
from pipeline.sources.source import Source

# A worker keeps the first block in memory and streams the second, so the second can be larger.
BLOCK_BYTES = (512 << 20, 2048 << 20)
# A pair's second source is the reflected scene. A picture has lost that scene's highlights and the colour of its light,
# so RAW files and panoramas are preferred there.
_PICTURE_WEIGHTS = (1.0, 0.25)
# The number of matchings of first to second blocks. Both the bytes read and the distinct pairs are proportional to it.
MATCHING_COUNT = 6
_MAX_SHARE_ERROR = 0.1  # relative to a block's share of the candidates if all pairs of blocks had tiles
_UNIFORM_COUNT = 32
Pairing = tuple[str | None, ...]  # the scene class of each source of a candidate; None matches any class


def get_pairing_name(pairing: Pairing) -> str:
    """Return the name of `pairing`, such as "outdoor_indoor"."""
    return "_".join(scene or "any" for scene in pairing)


@dataclass(frozen=True, eq=False)
class Block:
    """A set of sources from one split, whose search-size pixels have a bounded total size."""

    sources: list[Source]  # the sources of one group are adjacent
    picture_weight: float  # a factor on the weight of each source that is simulated as a picture

    @cached_property
    def weights(self) -> np.ndarray:
        """The sampling weight of each source."""
        return np.array([source.weight * (self.picture_weight if source.as_picture else 1) for source in self.sources])

    @cached_property
    def cumulative_weights(self) -> np.ndarray:
        """The cumulative sum of `weights`, starting with 0."""
        return np.concatenate([[0], np.cumsum(self.weights)])

    @cached_property
    def group_ranges(self) -> dict[str | None, tuple[int, int]]:
        """The start index and the source count of each group."""
        source_counts = Counter(source.group for source in self.sources)
        starts = itertools.accumulate(source_counts.values(), initial=0)
        return {group: (start, count) for (group, count), start in zip(source_counts.items(), starts, strict=False)}

    @property
    def total_weight(self) -> float:
        """The sum of `weights`."""
        return float(self.cumulative_weights[-1])

    def compute_pair_weights(self, other_block: Block) -> np.ndarray:
        """Return the weight of each source, multiplied by the total weight of its valid partners in `other_block`."""
        start, count = other_block.get_excluded_ranges(self)
        cumulative_weights = other_block.cumulative_weights
        return self.weights * (cumulative_weights[start] + (cumulative_weights[-1] - cumulative_weights[start + count]))

    def get_excluded_ranges(self, other_block: Block) -> np.ndarray:
        """Return the start index and length, in this block, of the group of each source of `other_block`: [2, n]."""
        return np.array([self.group_ranges.get(source.group, (0, 0)) for source in other_block.sources]).T


@dataclass(frozen=True, eq=False)
class Tile:
    """The candidates that take one source from each of `blocks`."""

    index: int  # the index in `CandidateSpace.tiles`
    split: str
    pair: str
    blocks: tuple[Block, ...]

    def sample_candidates(self, seed: int, start: int, stop: int) -> CandidateBatch:
        """Return the candidates with indices in [`start`, `stop`). The sources of a candidate never share a group."""
        values = draw_uniforms(seed, self.index, start, stop, _UNIFORM_COUNT)
        cumulative_weights = np.cumsum(_compute_first_weights(self.blocks))
        source_indices = [np.searchsorted(cumulative_weights, values[0] * cumulative_weights[-1], side="right")]
        for second_block in self.blocks[1:]:  # sample the second source, excluding the first source's group
            begin, count = second_block.get_excluded_ranges(self.blocks[0])[:, source_indices[0]]
            weight_before_group, weight_through_group = (
                second_block.cumulative_weights[begin],
                second_block.cumulative_weights[begin + count],
            )
            positions = values[1] * (weight_before_group + (second_block.cumulative_weights[-1] - weight_through_group))
            positions = np.where(
                positions < weight_before_group, positions, positions - weight_before_group + weight_through_group
            )
            source_indices.append(np.searchsorted(second_block.cumulative_weights[1:-1], positions, side="right"))
        return CandidateBatch(self, seed, start, source_indices, values[2:])


@dataclass(frozen=True)
class CandidateBatch:
    """A batch of consecutive candidates of one tile, beginning at the index `start`."""

    tile: Tile
    seed: int
    start: int
    source_indices: list[np.ndarray]  # for each block, the index of each candidate's source in it
    values: np.ndarray  # shape [30, n], uniform in [0, 1); the dataset kind derives its parameters from them

    def __len__(self) -> int:
        return self.values.shape[1]

    def get_key(self, i: int) -> str:
        """Return the key of candidate `i` of this batch, in the form SEED-TILE-INDEX."""
        return f"{self.seed}-{self.tile.index:04d}-{self.start + i:08d}"

    def get_named_uniforms(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Return a uniform value in [0, 1) per candidate for each of `names`.

        The index of a name determines its values, so new names must be appended.
        """
        return dict(zip(names, self.values[: len(names)], strict=True))

    def get_sources(self, i: int) -> list[Source]:
        """Return the sources of candidate `i` of this batch, one per block."""
        return [block.sources[indices[i]] for block, indices in zip(self.tile.blocks, self.source_indices, strict=True)]

    def map_sources(self, get_value: Callable[[Source], Any]) -> np.ndarray:
        """Return `get_value` of every source of every candidate, with shape [block count, candidate count, ...]."""
        return np.stack(
            [np.array(list(map(get_value, sources)))[indices] for sources, indices in self._distinct_sources]
        )

    @cached_property
    def _distinct_sources(self) -> list[tuple[list[Source], np.ndarray]]:
        """For each block, the sources that this batch uses, and the index among those of each candidate's source."""
        unique_results = (np.unique(indices, return_inverse=True) for indices in self.source_indices)
        return [
            ([block.sources[index] for index in used_indices.tolist()], inverse)
            for block, (used_indices, inverse) in zip(self.tile.blocks, unique_results, strict=True)
        ]

    def get_load_order(self) -> list[int]:
        """Return the batch's indices sorted by the source from the last block, so that each is loaded only once."""
        return np.lexsort(self.source_indices).tolist()


def parse_key(key: str) -> tuple[int, int, int]:
    """Return the seed, the tile index and the candidate index that `key` encodes.

    Raises:
        GlassworkError: If `key` is not three decimal integers joined by hyphens.
    """
    parts = key.split("-")
    if len(parts) != 3 or not all(part.isdecimal() for part in parts):
        raise GlassworkError(f"{key} is not a valid key; expected SEED-TILE-INDEX, such as 0-0002-00000137")
    return int(parts[0]), int(parts[1]), int(parts[2])


@dataclass(frozen=True)
class CandidateSpace:
    """All tiles that contain a valid candidate, with their sampling weights."""

    tiles: list[Tile]
    weights: np.ndarray  # proportional to each tile's fraction of the candidates

    @classmethod
    def from_sources(
        cls, sources: Sequence[Source], pairings: Iterable[Pairing], settings: Settings, is_dense: bool = False
    ) -> CandidateSpace:
        """Build the tiles of every split and pairing.

        Unless `splits.uniform` is set, the weights are normalized to `splits.candidates` within each split, or within
        each split and pairing if the settings balance the pairings.

        Args:
            is_dense: Whether every pair of blocks has a tile however many there are, as in version v4 and earlier.
        """
        sorted_sources = sorted(
            sources, key=lambda source: (hash_to_fraction("block", str(source.group)), source.sha256)
        )
        tiles: list[Tile] = []
        weights = []
        for split, pairing in itertools.product(SPLITS, pairings):
            pools = (
                [source for source in sorted_sources if source.split == split and scene in (None, source.scene)]
                for scene in pairing
            )
            pair = get_pairing_name(pairing)
            block_lists = [list(blocks) for blocks in map(_partition_into_blocks, pools, BLOCK_BYTES, _PICTURE_WEIGHTS)]
            weight_by_blocks = None if is_dense else _select_block_pairs(block_lists, f"{settings.seed} {split} {pair}")
            if weight_by_blocks is None:
                weight_by_blocks = {
                    blocks: _compute_first_weights(blocks).sum() for blocks in itertools.product(*block_lists)
                }
            for blocks, weight in weight_by_blocks.items():
                if weight > 0:
                    tiles.append(Tile(len(tiles), split, pair, blocks))
                    weights.append(weight)
        tile_weights = np.array(weights)
        if not settings.splits.uniform:
            strata = [
                (tile.split, tile.pair if settings.balance.shares or settings.balance.even else None) for tile in tiles
            ]
            for stratum in set(strata):
                is_in_stratum = np.array([tile_stratum == stratum for tile_stratum in strata])
                tile_weights[is_in_stratum] *= (
                    settings.splits.candidates[SPLITS.index(stratum[0])] / tile_weights[is_in_stratum].sum()
                )
        return cls(tiles, tile_weights)


def get_block_bytes(source: Source) -> int:
    """Return the bytes that `source` counts towards `BLOCK_BYTES`: those of its search-size pixels as float16.

    Block boundaries determine what a key denotes, so this function must not follow changes to the cache's layout.
    """
    if source.is_panorama:
        prefilter_width = min(source.width, 2048)
        level_widths = {prefilter_width, source.view_turn or prefilter_width}
        level_pixels = (width * (source.height if width == source.width else width // 2) for width in level_widths)
        return 6 * (64 * 32 + sum(level_pixels))
    shapes = [(256, 256)] * 2 + [(source.height, source.width)] * source.uses_full_frame
    return 6 * sum((height + 1) * (width + 2) for height, width in shapes)


def is_sparse_pairing(first_count: float, second_count: float, matching_count: int) -> bool:
    """Return whether `matching_count` matchings of these numbers of blocks have fewer tiles than all pairs do."""
    return matching_count * (first_count + second_count) < first_count * second_count


def _compute_first_weights(blocks: Sequence[Block]) -> np.ndarray:
    """Return the sampling weight of each source of the first of a tile's `blocks`."""
    return blocks[0].compute_pair_weights(blocks[1]) if len(blocks) > 1 else blocks[0].weights


def _select_block_pairs(block_lists: Sequence[Sequence[Block]], name: str) -> dict[tuple[Block, ...], float] | None:
    """Return a subset of the pairs of blocks with their tile weights, or None if all pairs are needed.

    The weights have the same sum as those of all pairs. So have those of each block, except that a matching can pair
    a block with sources of its own groups. If large groups make that error too large, more matchings are added.

    Args:
        block_lists: The blocks from which each source of a candidate is taken.
        name: Seeds the subset.
    """
    if len(block_lists) == 1 or not is_sparse_pairing(len(block_lists[0]), len(block_lists[1]), MATCHING_COUNT):
        return None
    first_blocks, second_blocks = block_lists
    pools = [
        Block([source for block in blocks for source in block.sources], blocks[0].picture_weight)
        for blocks in block_lists
    ]
    expected_weights = [
        np.array([block.compute_pair_weights(other_pool).sum() for block in blocks])
        for blocks, other_pool in zip(block_lists, pools[::-1], strict=True)
    ]
    matching_count = MATCHING_COUNT
    while is_sparse_pairing(len(first_blocks), len(second_blocks), matching_count):
        shares: defaultdict[tuple[int, int], float] = defaultdict(float)
        for matching_index in range(matching_count):
            for i, j, share in _match_blocks(block_lists, f"{name} {matching_index}"):
                shares[i, j] += share
        index_pairs = sorted(shares)
        block_pairs: list[tuple[Block, ...]] = [(first_blocks[i], second_blocks[j]) for i, j in index_pairs]
        valid_fractions = [
            first.compute_pair_weights(second).sum() / (first.total_weight * second.total_weight)
            for first, second in block_pairs
        ]
        weights = np.array([shares[index_pair] for index_pair in index_pairs]) * valid_fractions
        weights *= expected_weights[0].sum() / (weights.sum() or 1)
        if all(
            np.allclose(np.bincount(indices, weights, len(expected)), expected, rtol=_MAX_SHARE_ERROR, atol=0)
            for indices, expected in zip(np.array(index_pairs).T, expected_weights, strict=True)
        ):
            return dict(zip(block_pairs, weights.tolist(), strict=True))
        matching_count *= 2
    return None


def _match_blocks(block_lists: Sequence[Sequence[Block]], name: str) -> Iterator[tuple[int, int, float]]:
    """Yield (first block index, second block index, share), where each block's shares sum to its share of the weight.

    Each list is shuffled and divides [0, 1] into intervals by weight. Two blocks match where their intervals overlap.
    """
    orders, interval_ends = [], []
    for list_index, blocks in enumerate(block_lists):
        order = np.argsort([hash_to_fraction("matching", f"{name} {list_index} {i}") for i in range(len(blocks))])
        cumulative_weights = np.cumsum([blocks[i].total_weight for i in order])
        orders.append(order)
        interval_ends.append(cumulative_weights / cumulative_weights[-1])
    overlap_ends = np.union1d(*interval_ends)
    first_indices, second_indices = (
        order[np.searchsorted(ends, overlap_ends)].tolist() for order, ends in zip(orders, interval_ends, strict=True)
    )
    return zip(first_indices, second_indices, np.diff(overlap_ends, prepend=0).tolist(), strict=True)


def _partition_into_blocks(sources: list[Source], max_bytes: int, picture_weight: float) -> Iterator[Block]:
    """Yield ceil(total bytes / `max_bytes`) blocks of nearly equal size in bytes."""
    cumulative_bytes = np.cumsum([get_block_bytes(source) for source in sources])
    block_indices = (
        (cumulative_bytes - 1) * -(-cumulative_bytes[-1] // max_bytes) // cumulative_bytes[-1] if sources else []
    )
    for _, block_entries in itertools.groupby(zip(block_indices, sources, strict=True), lambda entry: entry[0]):
        yield Block([source for _, source in block_entries], picture_weight)
