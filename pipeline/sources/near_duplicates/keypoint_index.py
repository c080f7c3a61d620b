"""Finding overlapping images in subquadratic time, by locality-sensitive hashing (LSH) of their keypoint codes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pipeline.core.hashing import draw_uniforms
from pipeline.sources.near_duplicates.keypoints import CODE_BITS, Keypoints
from pipeline.sources.near_duplicates.overlap import is_overlapping
from pipeline.sources.near_duplicates.signature import decode_signatures
from pipeline.sources.splits import DisjointSet

_HASH_ROUND_COUNT = 24
_WINDOW_SIZE = 3  # each code is compared with this many successors in the sorted order
_MAX_HAMMING_DISTANCE = 11
_MIN_MATCH_COUNT = 3


def find_overlapping_pairs(
    encoded_keypoints: Sequence[str], signatures: Sequence[str], roots: Sequence[int]
) -> list[tuple[int, int]]:
    """Return enough pairs of indices to connect all images that overlap.

    Args:
        encoded_keypoints: The output of `compute_keypoints` for each image.
        signatures: The signature of each image.
        roots: A component label per image. Images with equal labels are already connected, and are not compared.
    """
    if len(set(roots)) < 2:
        return []
    keypoints = [Keypoints.from_base64(text) for text in encoded_keypoints]
    grids = decode_signatures(signatures)
    components: DisjointSet[int] = DisjointSet()
    pairs = []
    for a, b in _find_candidate_pairs([image_keypoints.codes for image_keypoints in keypoints]).tolist():
        if components.find_root(roots[a]) != components.find_root(roots[b]) and is_overlapping(
            keypoints[a], keypoints[b], grids[a], grids[b]
        ):
            components.merge_components(roots[a], roots[b])
            pairs.append((a, b))
    return pairs


def _find_candidate_pairs(codes_by_image: Sequence[np.ndarray]) -> np.ndarray:
    """Return the [n, 2] pairs of indices into `codes_by_image` that have several similar codes, most similar first."""
    codes = np.concatenate(codes_by_image)
    image_count = len(codes_by_image)
    image_indices = np.repeat(np.arange(image_count), [len(image_codes) for image_codes in codes_by_image])
    first, second = image_indices[np.array(_find_similar_codes(codes))]
    pair_keys, match_counts = np.unique((first * image_count + second)[first != second], return_counts=True)
    order = np.argsort(-match_counts, kind="stable")[: np.count_nonzero(match_counts >= _MIN_MATCH_COUNT)]
    return np.column_stack(np.divmod(pair_keys[order], image_count))


def _find_similar_codes(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and the higher index of each distinct pair of similar `codes` that is found.

    Each round sorts the codes by a random permutation of their bits, which tends to make similar codes adjacent. The
    cost is therefore independent of how many codes are equal.
    """
    index_mask = np.uint64(2 ** len(codes).bit_length() - 1)
    indices = np.arange(len(codes), dtype=np.uint64)
    words = codes.astype("<u8").view("<u2").reshape(-1, 4).T.copy()
    byte_bits = (np.arange(256, dtype=np.uint64)[:, None] >> np.arange(8, dtype=np.uint64)) & 1
    pair_keys = []
    for round_index in range(_HASH_ROUND_COUNT):
        # Codes are permuted through one lookup table per 16-bit word. The lowest bits of a key hold the code's index.
        bit_positions = np.argsort(draw_uniforms(1, round_index, 0, 1, CODE_BITS + 1).ravel()).astype(np.uint64)
        keys = np.zeros_like(indices)
        byte_tables = (1 << bit_positions).reshape(4, 2, 8) @ byte_bits.T
        for word, (low_table, high_table) in zip(words, byte_tables, strict=True):
            keys |= (high_table[:, None] | low_table).take(word)
        keys &= ~index_mask
        keys |= indices
        keys.sort()
        order = (keys & index_mask).view(np.int64)
        sorted_codes = codes.take(order)
        for offset in range(1, _WINDOW_SIZE + 1):
            distances = np.bitwise_count(sorted_codes[:-offset] ^ sorted_codes[offset:])
            ranks = np.flatnonzero(distances <= _MAX_HAMMING_DISTANCE)
            first, second = order[ranks], order[ranks + offset]
            pair_keys.append(np.minimum(first, second) * len(codes) + np.maximum(first, second))
    sorted_keys = np.sort(np.concatenate(pair_keys))  # np.unique is several times slower, because it hashes
    return np.divmod(sorted_keys[np.diff(sorted_keys, prepend=-1) > 0], len(codes))
