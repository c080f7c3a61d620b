"""Finding similar signatures in subquadratic time, with locality-sensitive hashing (LSH)."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from pipeline.core.hashing import draw_uniforms
from pipeline.sources.near_duplicates.matching import (
    compute_complexity,
    compute_descriptors,
    compute_max_correlations,
    compute_zoomed_correlation,
)
from pipeline.sources.near_duplicates.signature import decode_signatures
from pipeline.sources.splits import find_component_roots, get_split_at_position

# The minimum correlation of near-duplicates, interpolated by the higher of their complexities. Simple images, such as
# photos of the moon, resemble each other, so they must be almost identical. benchmarks/scenes.py measures the result.
_COMPLEXITY_KNOTS, _MIN_CORRELATIONS = (13, 17, 26), (0.995, 0.94, 0.78)
_MIN_PANORAMA_CORRELATION = 0.85  # empty rooms of the same shape look similar from their centres
_MIN_ZOOMED_CORRELATION = 0.68
_MIN_DESCRIPTOR_SIMILARITY = 0.45  # the cosine similarity below which a pair is not compared

_HASH_ROUND_COUNT = 32
_CODE_BITS = 20
_BLOCK_SIZE = 256
_NEIGHBOUR_COUNT = 8
_BATCH_SIZE = 1024
# With this scale, the projections of different images spread over about one unit. That makes them uniform modulo 1,
# while those of near-duplicates remain close.
_POSITION_SCALE = 0.6
_POSITION_TOLERANCE = 1e-4  # much larger than the rounding differences between batch sizes


class SignatureIndex:
    """An index of image signatures, each identified by its index in `signatures`."""

    def __init__(self, signatures: Sequence[str], is_panorama: Sequence[bool]) -> None:
        self._grids = decode_signatures(signatures)
        self._is_panorama = np.array(is_panorama)
        self._descriptors = _apply_in_batches(compute_descriptors, self._grids)
        self._complexities = _apply_in_batches(compute_complexity, self._grids)

    def find_near_duplicates(self) -> list[tuple[int, int]]:
        """Return enough pairs of indices to connect all near-duplicates of each image."""
        duplicate_pairs: list[tuple[int, int]] = []
        members = np.arange(len(self._grids))
        while True:
            pairs = self._verify_pairs(members[_find_neighbour_pairs(self._descriptors[members])])
            duplicate_pairs += pairs
            roots = find_component_roots(pairs)
            if max(Counter(roots.values()).values(), default=0) <= _NEIGHBOUR_COUNT:
                return duplicate_pairs
            # A large cluster fills its members' neighbour lists, so repeat with one representative per cluster.
            members = np.array([member for member in members.tolist() if roots.get(member, member) == member])

    def is_reframed_view(self, a: int, b: int) -> bool:
        """Return whether either of the images `a` and `b` is a zoomed or shifted view of the other.

        The test is slow and permissive, so it is suitable only for consecutive shots.
        """
        if min(self._complexities[[a, b]]) < _COMPLEXITY_KNOTS[-1]:  # a simple image matches at any offset
            return False
        orderings = ((a, b), (b, a))
        return any(
            compute_zoomed_correlation(*self._grids[[wide, zoomed]]) >= _MIN_ZOOMED_CORRELATION
            for wide, zoomed in orderings
        )

    def _verify_pairs(self, pairs: np.ndarray) -> list[tuple[int, int]]:
        """Return those of the [n, 2] candidate `pairs` whose correlation reaches the threshold."""

        def is_above_threshold(batch: np.ndarray) -> np.ndarray:
            scores = np.zeros(len(batch))
            has_panorama = self._is_panorama[batch].any(1)
            for any_yaw in np.unique(has_panorama):
                is_selected = has_panorama == any_yaw
                scores[is_selected] = compute_max_correlations(self._grids, batch[is_selected], any_yaw)
            thresholds = np.interp(self._complexities[batch].max(1), _COMPLEXITY_KNOTS, _MIN_CORRELATIONS)
            return scores >= np.maximum(thresholds, has_panorama * _MIN_PANORAMA_CORRELATION)

        pairs = pairs[np.argsort(pairs[:, 1], kind="stable")]
        return [(a, b) for a, b in pairs[_apply_in_batches(is_above_threshold, pairs)].tolist()] if len(pairs) else []


def compute_signature_splits(signatures: Sequence[str], fractions: Sequence[float]) -> list[str]:
    """Return the split that each of `signatures` hashes to, given the relative sizes of train, val and test.

    Near-duplicates usually get the same split. The split of a signature does not depend on the other signatures.
    """
    grids = decode_signatures(signatures)
    positions = _apply_in_batches(_compute_hash_positions, grids)
    # Rounding depends on the batch, so a position that is close to a boundary between splits is computed alone.
    boundaries = np.cumsum([0, *fractions]) / sum(fractions)
    for index in np.flatnonzero(np.abs(positions[:, None] - boundaries).min(1) < _POSITION_TOLERANCE):
        (positions[index],) = _compute_hash_positions(grids[index : index + 1])
    return [get_split_at_position(position, fractions) for position in positions.tolist()]


def _compute_hash_positions(grids: np.ndarray) -> np.ndarray:
    """Return a value in [0, 1) per grid that is uniform over different images and nearly equal for near-duplicates."""
    descriptors = _POSITION_SCALE * compute_descriptors(grids)
    return np.vecdot(descriptors, _get_projection_matrix(0, descriptors.shape[1])[:, 0]) % 1


def _find_neighbour_pairs(vectors: np.ndarray) -> np.ndarray:
    """Return [n, 2] index pairs that join each of `vectors` to its approximate nearest neighbours.

    Sorting by the signs of random projections tends to put similar vectors in the same block, and only vectors within a
    block are compared.
    """
    vector_count = len(vectors)
    neighbours = np.zeros((vector_count, _NEIGHBOUR_COUNT), np.int64)
    similarities = np.zeros((vector_count, _NEIGHBOUR_COUNT), np.float32)
    for round_index in range(_HASH_ROUND_COUNT if vector_count > _BLOCK_SIZE else 1):
        signs = vectors @ _get_projection_matrix(1 + round_index, vectors.shape[1]) > 0
        order = np.argsort(signs @ 2 ** np.arange(_CODE_BITS), kind="stable")
        shift = round_index * _BLOCK_SIZE // _HASH_ROUND_COUNT  # moves the block boundaries in each round
        order = np.roll(order, shift)
        block_indices = np.empty_like(order)
        block_indices[order] = np.arange(vector_count) // _BLOCK_SIZE
        for block in np.split(order, range(_BLOCK_SIZE, vector_count, _BLOCK_SIZE)):
            products = vectors[block] @ vectors[block].T
            np.fill_diagonal(products, 0)
            rows = np.flatnonzero(products.max(1) >= np.maximum(similarities[block].min(1), _MIN_DESCRIPTOR_SIMILARITY))
            query_indices = block[rows]
            is_in_block = block_indices[neighbours[query_indices]] == block_indices[block[0]]
            candidates = np.hstack([neighbours[query_indices], np.broadcast_to(block, (len(rows), len(block)))])
            scores = np.hstack([np.where(is_in_block, 0, similarities[query_indices]), products[rows]])
            top_indices = np.argpartition(scores, -_NEIGHBOUR_COUNT, axis=1)[:, -_NEIGHBOUR_COUNT:]
            neighbours[query_indices] = np.take_along_axis(candidates, top_indices, 1)
            similarities[query_indices] = np.take_along_axis(scores, top_indices, 1)
    vector_indices, ranks = np.nonzero(similarities >= _MIN_DESCRIPTOR_SIMILARITY)
    return np.unique(np.sort(np.column_stack([vector_indices, neighbours[vector_indices, ranks]])), axis=0)


@functools.cache
def _get_projection_matrix(stream: int, dimension_count: int) -> np.ndarray:
    """Return a pseudorandom [dimension_count, _CODE_BITS] matrix of 1 and -1, independent of the NumPy version."""
    return np.where(draw_uniforms(0, stream, 0, _CODE_BITS, dimension_count) < 0.5, np.float32(-1), np.float32(1))


def _apply_in_batches(function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    return np.concatenate([function(rows[start : start + _BATCH_SIZE]) for start in range(0, len(rows), _BATCH_SIZE)])
