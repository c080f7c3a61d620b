"""What the cache stores and reads: lossless tiles, the code values of 8-bit pictures, and the previous layout."""

import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from colorproc.codecs.space import SRGB, create_adobe_rgb_space
from colorproc.colour import D65_XY
from colorproc.develop import develop
from colorproc.picture import read_picture
from colorproc.readers.display_referred import create_coded_picture, display_to_scene_xyz
from pipeline import storage
from pipeline.config.versions import PREVIOUS_INGEST, VERSIONS
from pipeline.shards.schema import Window
from pipeline.sources import memory_cache
from pipeline.sources.cache import CacheEntry, DecodeResult, get_panorama_level_shapes
from pipeline.sources.cache_layout import estimate_part_bytes, list_view_parts
from pipeline.sources.cache_reader import StoredPixels
from pipeline.sources.decoding import encode_images
from pipeline.sources.memory_cache import SourceCache
from pipeline.sources.near_duplicates.signature import compute_median
from pipeline.sources.source import ImageMetadata
from pipeline.sources.tile_codec import decode_tile, encode_tile
from simulation.pixels.crops import get_half_slices
from simulation.pixels.half_image import HalfImage
from simulation.pixels.panorama import Panorama, View, render_view
from tests.pipeline.sources.synthetic_images import create_scene, write_image
from tests.pipeline.sources.test_cache import run_ingest

PICTURES = ["sources.pictures=true"]
LEVEL_VIEW = View(0, 0, 60)
SQUARE = Window(3, 17, 101, 101)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_tile_round_trips_and_leaves_its_surroundings_unchanged(dtype):
    rng = np.random.default_rng(0)
    for bit_count in range(8 * np.dtype(dtype).itemsize + 1):
        height, width, top, left = rng.integers(1, 150, 4).tolist()
        image = rng.integers(0, 2**bit_count, (top + height + 1, 3 * (left + width + 1))).astype(dtype)
        rows, columns = range(top, top + height), range(left, left + width)
        output = image.copy()
        output[top:-1, 3 * left : -3] = 7
        decode_tile(encode_tile(image, rows, columns), output, rows, columns)
        np.testing.assert_array_equal(output, image)


@pytest.mark.parametrize("space", [SRGB, create_adobe_rgb_space()])
def test_compiled_conversion_matches_the_numpy_conversion(space):
    codes = np.random.default_rng(0).integers(0, 256, (64, 256, 3), np.uint8)
    codes[0] = np.arange(256)[:, None]
    xyz = create_coded_picture(codes, space).to_xyz()
    np.testing.assert_allclose(xyz, display_to_scene_xyz(space.to_linear_srgb(codes), D65_XY), rtol=1e-5)


@pytest.mark.parametrize("length", [1, 2, 1001, 4096])
def test_fast_median_equals_numpy(length):
    values = np.random.default_rng(0).random(length, np.float32)
    assert compute_median(values) == np.median(values)


def write_picture(path, height, width, bit_depth=8, icc=None):
    codes = create_scene(height, height, width).clip(0, 1) ** 0.45 * (2**bit_depth - 1)
    path.parent.mkdir(exist_ok=True)
    if bit_depth == 8:
        Image.fromarray(codes.astype(np.uint8)).save(path, icc_profile=icc)
    else:
        cv2.imwrite(str(path), codes.astype(np.uint16))
    return path


@pytest.mark.parametrize(
    ("height", "width", "bit_depth", "icc"),
    [(150, 221, 8, None), (221, 150, 8, create_adobe_rgb_space().icc), (150, 221, 16, None), (400, 790, 8, None)],
    ids=["small", "wide gamut", "16 bits", "large"],
)
def test_cached_picture_is_compact_and_keeps_float16_precision(tmp_path, height, width, bit_depth, icc):
    path = write_picture(tmp_path / "photos" / "a.png", height, width, bit_depth, icc)
    job, (source,) = run_ingest(path.parent, assignments=PICTURES)
    xyz = display_to_scene_xyz(read_picture(path.read_bytes()).to_linear(), D65_XY)
    shutil.rmtree(path.parent)
    cached_bytes = sum(file.size for file in storage.list_files(job.spec.cache_directory))
    assert cached_bytes < (2 if source.is_small_picture and bit_depth == 8 else 4) * height * width
    source_cache = SourceCache(job, [source])
    for half, crop in enumerate(get_half_slices(height, width)):
        for size, rows in ((256, range(256)), (300, range(120, 190))):
            actual = source_cache.read_crop(source, half, LEVEL_VIEW, size, rows).to_float()[rows]
            expected = HalfImage.from_float(xyz[crop]).resize_to(size, size).to_float()[rows]
            np.testing.assert_allclose(actual, expected, rtol=2e-3)
            assert bit_depth == 16 or np.isclose(actual, expected, rtol=1e-5, atol=0).mean() > 0.99


def read_texels(job, source):
    """Return the bytes and scales of a source's crops, from a new `SourceCache`."""
    source_cache = SourceCache(job, [source])
    views = View(0, 10, 70), View(200, -30, 50)
    images = [source_cache.read_crop(source, half, views[half], size) for half in (0, 1) for size in (256, 300)]
    images += [source_cache.read_square(source, SQUARE, 256)] if source.uses_full_frame else []
    return [(image.texels.tobytes(), image.scale) for image in images]


def test_crops_of_a_small_picture_do_not_depend_on_the_memory_budget(tmp_path, monkeypatch):
    path = write_picture(tmp_path / "photos" / "a.png", 150, 221)
    job, (source,) = run_ingest(path.parent, assignments=PICTURES)
    expected = read_texels(job, source)
    monkeypatch.setattr(memory_cache, "MEMORY_BUDGET_BYTES", 3 * 150 * 221)
    assert read_texels(job, source) == expected
    source_cache = SourceCache(job, [source])
    source_cache.read_square(source, SQUARE, 256)
    shutil.rmtree(job.spec.cache_directory)
    path.unlink()
    assert source_cache.read_square(source, SQUARE, 256).texels.tobytes() == expected[-1][0]  # its codes fit the budget


def write_previous_entry(cache_directory, source, xyz):
    """Write an entry as release 0.2.0 did: uncompressed strips, or padded halves, bands and frame."""
    if source.is_panorama:
        images = [HalfImage.from_float(xyz)]
        levels = [images[0].resize_to(*shape) for shape in get_panorama_level_shapes(source)]
        parts = [
            level.texels[:-1, 3 * (i * level.width // 32) : 3 * ((i + 1) * level.width // 32)]
            for level in levels
            for i in range(32)
        ]
    else:
        images = [HalfImage.from_float(xyz[crop]) for crop in get_half_slices(source.height, source.width)]
        edges = np.arange(1, 32) * (source.crop_side + 1) // 32
        parts = [half.resize_to(256, 256).texels for half in images]
        parts += [band for half in images for band in np.split(half.texels, edges)]
        if source.is_small_picture:
            images.append(HalfImage.from_float(xyz))
            parts.append(images[-1].texels)
    entry = CacheEntry.from_digest(f"{cache_directory}/{PREVIOUS_INGEST}", source.sha256, source.path)
    metadata = ImageMetadata(**{name: getattr(source, name) for name in vars(ImageMetadata())})
    decoded = DecodeResult(metadata, scales=tuple(image.scale for image in images))
    entry.write_files(decoded, [np.frombuffer(part.tobytes(), np.uint8) for part in parts])


@pytest.mark.parametrize(("name", "shape"), [("a.dng", (48, 60)), ("a.png", (150, 221)), ("a.exr", (128, 256))])
def test_previous_layout_gives_the_same_bits_without_the_original(tmp_path, name, shape):
    path = write_image(tmp_path / "photos" / name, create_scene(0, *shape))
    job, (source,) = run_ingest(path.parent, assignments=PICTURES)
    expected = read_texels(job, source)
    write_previous_entry(job.spec.cache_directory, source, develop(path.read_bytes(), name).xyz)
    shutil.rmtree(Path(job.spec.cache_directory, VERSIONS.ingest))
    path.unlink()
    assert read_texels(job, source) == expected


def test_partial_panorama_read_is_bit_identical_to_a_full_read(tmp_path):
    metadata, entry = ImageMetadata(width=2300, height=1150, is_panorama=True), CacheEntry(str(tmp_path / "p"))
    rng = np.random.default_rng(0)
    image = HalfImage.from_float(rng.random((1150, 2300, 3), np.float32))
    levels = [image.resize_to(*shape) for shape in get_panorama_level_shapes(metadata)]
    encoded = encode_images(DecodeResult(metadata, scales=(image.scale,)), [level.texels for level in levels])
    pixels = StoredPixels(entry, metadata, entry.write_files(*encoded))
    views = [View(yaw, 20, 80) for yaw in (0, 11.25, 100, 330, 359.99)]
    views += [View(*rng.uniform((0, -60, 5), (360, 60, 120))) for _ in range(10)]
    for level in (1, 2):
        full_panorama = Panorama.from_image(levels[level])
        np.testing.assert_array_equal(pixels.read_panorama(level).image.texels, full_panorama.image.texels)
        for view in views:
            partial_panorama = pixels.read_panorama(level, view)
            assert view.pitch_deg != 20 or partial_panorama.image.width < full_panorama.image.width / 2
            np.testing.assert_array_equal(
                render_view(partial_panorama, view, 256).texels, render_view(full_panorama, view, 256).texels
            )


def test_typical_view_reads_a_tenth_of_a_wide_panorama_in_one_request():
    metadata, view = ImageMetadata(width=7768, height=3884, is_panorama=True), View(100, 0, 65)
    part_bytes = estimate_part_bytes(metadata)
    (parts,), (all_parts,) = list_view_parts(metadata, -1, view), list_view_parts(metadata, -1)
    assert part_bytes[parts].sum() < 0.1 * part_bytes[all_parts].sum()
    assert len(list_view_parts(metadata, -1, replace(view, yaw_deg=0))) == 2
