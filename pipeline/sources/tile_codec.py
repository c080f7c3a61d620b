"""Lossless compression of the cache's tiles, which decodes several times faster than a general-purpose compressor.

A tile is a rectangle of a three-channel image of uint8 or uint16 values. The residual of a value is its difference from
the value above it, and the residual of the middle channel is subtracted from those of the other two. Each row's
residuals are zigzag-encoded, arranged by byte and then by channel, and divided into blocks of 64 bytes. A block is
stored as bit planes of 64 bits, without the high planes that are all zero.

An encoded tile consists of the plane count of every block (one byte each), the planes, and one block of padding.
"""

from __future__ import annotations

import numpy as np
from numpy import uint64

from colorproc.jit import compile_inline, compile_kernel

_BLOCK_BYTES = 64
_BLOCK_WORDS = 8


def encode_tile(image: np.ndarray, rows: range, columns: range) -> np.ndarray:
    """Return the pixels in `rows` and `columns` of `image`, [height, 3 * width], encoded as an array of bytes."""
    image = np.ascontiguousarray(image).view()
    image.flags.writeable = False  # numba would compile the kernel again for a writable array
    return _pack_rows(image[rows.start : rows.stop], columns.start, len(columns)).view(np.uint8)


def decode_tile(data: np.ndarray, image: np.ndarray, rows: range, columns: range) -> None:
    """Write the tile that the bytes `data` encode to `rows` and `columns` of the C-contiguous `image`.

    `data` is not validated. It must be a result of `encode_tile` for a tile of this shape and the dtype of `image`.
    """
    words = data.view(uint64)
    words.flags.writeable = False
    _unpack_rows(words, image[rows.start : rows.stop], columns.start, len(columns))


@compile_inline
def _swap_bits(low: uint64, high: uint64, shift: int, mask: int) -> tuple[uint64, uint64]:
    difference = ((low >> uint64(shift)) ^ high) & uint64(mask)
    return low ^ (difference << uint64(shift)), high ^ difference


@compile_inline
def _transpose_block(words: np.ndarray, start: uint64, word_count: uint64, output: np.ndarray, offset: uint64) -> None:
    """Convert a block from bytes to bit planes or back: exchange bit i of word j with bit j of word i, in each byte.

    The input is `word_count` of the eight words at `start`, followed by zeros. It is written to `output` at `offset`.
    """
    a, b, c, d, e, f, g, h = (
        _load_word(words, start, 0, word_count),
        _load_word(words, start, 1, word_count),
        _load_word(words, start, 2, word_count),
        _load_word(words, start, 3, word_count),
        _load_word(words, start, 4, word_count),
        _load_word(words, start, 5, word_count),
        _load_word(words, start, 6, word_count),
        _load_word(words, start, 7, word_count),
    )
    nibbles, pairs, bits = 0x0F0F0F0F0F0F0F0F, 0x3333333333333333, 0x5555555555555555
    (a, e), (b, f) = _swap_bits(a, e, 4, nibbles), _swap_bits(b, f, 4, nibbles)
    (c, g), (d, h) = _swap_bits(c, g, 4, nibbles), _swap_bits(d, h, 4, nibbles)
    (a, c), (b, d) = _swap_bits(a, c, 2, pairs), _swap_bits(b, d, 2, pairs)
    (e, g), (f, h) = _swap_bits(e, g, 2, pairs), _swap_bits(f, h, 2, pairs)
    output[offset], output[offset + uint64(1)] = _swap_bits(a, b, 1, bits)
    output[offset + uint64(2)], output[offset + uint64(3)] = _swap_bits(c, d, 1, bits)
    output[offset + uint64(4)], output[offset + uint64(5)] = _swap_bits(e, f, 1, bits)
    output[offset + uint64(6)], output[offset + uint64(7)] = _swap_bits(g, h, 1, bits)


@compile_inline
def _load_word(words: np.ndarray, start: uint64, index: int, word_count: uint64) -> uint64:
    """Return word `index` of a block, or 0 from `word_count` on. A branch on `word_count` would be mispredicted."""
    return words[start + uint64(index)] & uint64((index - np.int64(word_count)) >> 63)


@compile_kernel
def _pack_rows(image: np.ndarray, left: int, width: int) -> np.ndarray:
    """Return the uint64 words that encode `width` pixels from column `left` of `image`, [height, 3 * image width]."""
    plane_bytes = -(-3 * width // _BLOCK_BYTES) * _BLOCK_BYTES
    block_count = image.itemsize * plane_bytes // _BLOCK_BYTES
    offset = uint64(-(-len(image) * block_count // 8))
    words = np.empty(np.int64(offset) + (len(image) * block_count + 1) * _BLOCK_WORDS, uint64)
    words[:offset] = 0
    plane_counts, blocks = words.view(np.uint8), np.zeros(2 * plane_bytes // 8, uint64)
    low_bytes, high_bytes = blocks.view(np.uint8)[:plane_bytes], blocks.view(np.uint8)[plane_bytes:]
    residuals, above = np.zeros(3 * width, image.dtype), np.zeros(3 * width, image.dtype)
    first, middle, last = residuals[:width], residuals[width : 2 * width], residuals[2 * width :]
    for y in range(len(image)):
        row = image[y, 3 * left :]
        for x in range(width):
            residual = row[3 * x + 1] - above[3 * x + 1]
            first[x] = row[3 * x] - above[3 * x] - residual
            middle[x] = residual
            last[x] = row[3 * x + 2] - above[3 * x + 2] - residual
        for i in range(len(residuals)):
            value = np.int16(residuals[i]) if image.itemsize == 2 else np.int8(residuals[i])
            zigzag = (value << 1) ^ (value >> 15)
            low_bytes[i], high_bytes[i], above[i] = zigzag, zigzag >> 8, row[i]
        for block in range(block_count):
            _transpose_block(blocks, uint64(block * _BLOCK_WORDS), uint64(_BLOCK_WORDS), words, offset)
            plane_count = 0
            for plane in range(_BLOCK_WORDS):
                plane_count = plane + 1 if words[offset + uint64(plane)] else plane_count
            plane_counts[y * block_count + block] = plane_count
            offset += uint64(plane_count)
    end = np.int64(offset) + _BLOCK_WORDS
    words[offset:end] = 0
    return words[:end].copy()


@compile_kernel
def _unpack_rows(words: np.ndarray, image: np.ndarray, left: int, width: int) -> None:
    """Decode `words` into `width` pixels from column `left` of `image`, [height, 3 * image width]."""
    plane_bytes = -(-3 * width // _BLOCK_BYTES) * _BLOCK_BYTES
    block_count = image.itemsize * plane_bytes // _BLOCK_BYTES
    offset = uint64(-(-len(image) * block_count // 8))
    plane_counts, blocks = words.view(np.uint8), np.zeros(2 * plane_bytes // 8, uint64)
    low_bytes, high_bytes = blocks.view(np.uint8)[:plane_bytes], blocks.view(np.uint8)[plane_bytes:]
    sums = np.zeros(3 * width, image.dtype)  # of the residuals in each column
    first, middle, last = sums[:width], sums[width : 2 * width], sums[2 * width :]
    for y in range(len(image)):
        for block in range(block_count):
            plane_count = uint64(plane_counts[uint64(y * block_count + block)])
            _transpose_block(words, offset, plane_count, blocks, uint64(block * _BLOCK_WORDS))
            offset += plane_count
        for i in range(len(sums)):
            zigzag = np.uint16(low_bytes[i] | high_bytes[i] << 8) if image.itemsize == 2 else low_bytes[i]
            sums[i] += (zigzag >> 1) ^ -(zigzag & 1)
        row = image[y, 3 * left :]
        for x in range(width):
            value = middle[x]
            row[3 * x], row[3 * x + 1], row[3 * x + 2] = first[x] + value, value, last[x] + value
