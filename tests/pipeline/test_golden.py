"""Each version in `pipeline/config/versions.py` identifies one set of results, which the files in golden/ pin.

If a test here fails after an intended change, increment that version and rerun the test to write the new golden file.
"""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import glasswork
from pipeline.config.versions import VERSIONS
from pipeline.kinds import get_kind, list_kind_names
from pipeline.planning.disk_space import estimate_sample_bytes
from pipeline.shards.tar import read_shard
from pipeline.sources.cache_layout import FULL_HALF_IMAGE, list_grids
from pipeline.sources.decoding import decode
from pipeline.sources.source import ImageMetadata
from pipeline.sources.tile_codec import decode_tile
from tests.pipeline.golden.figures import PHOTOS, compute_quadrant_means

DNG_DIRECTORY = Path(__file__).parents[1] / "colorproc" / "dng"
PICTURES = Path(__file__).with_name("format_2") / "pictures"
JOB_SETTINGS = {
    "reflection": {"samples": 24, "candidates": 300},
    "paper": {"preset": "paper", "samples": 4, "candidates": 60, "sources.photos_per_camera": 1},
    "compact": {"samples": 3, "candidates": 60, "codec": "compact", "sizes": 300, "max_enlargement": 32},
    "lowlight": {"kind": "lowlight", "samples": 4, "candidates": 40, "lowlight.max_noise": 1, "lowlight.min_detail": 0},
}


def flatten_values(value, prefix=""):
    """Flatten nested dicts, lists and tuples into a dict of leaf values, keyed by slash-separated path."""
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {prefix: value}
    return {
        key: leaf
        for child_name, child in value.items()
        for key, leaf in flatten_values(child, f"{prefix}/{child_name}").items()
    }


def assert_matches_golden(stage, case_name, results):
    """Compare `results` with the golden file of the current version of `stage`. If there is none, write it and fail."""
    path = PHOTOS.with_name(f"{stage}-{getattr(VERSIONS, stage)}") / f"{case_name}.json"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in results.items())
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        pytest.fail(f"{path} is new: commit it, and delete the previous version's directory")
    expected = {
        name: pytest.approx(value, rel=5e-4, abs=1e-5) if isinstance(value, float) else value
        for name, value in flatten_values(json.loads(path.read_text())).items()
    }
    assert flatten_values(results) == expected, (
        f"results differ from {stage} = {getattr(VERSIONS, stage)}; increment it in pipeline/config/versions.py"
    )


def create_wide_panorama():
    """Return a Radiance file that is wider than the mip level that the prefilters use."""
    rows, columns = np.indices((1040, 2080))
    pixels = np.stack([128 + rows % 97, 128 + columns % 113, 128 + (rows + columns) // 25, 128 + rows // 400], -1)
    pixels[:, -1] = pixels[:, 0]  # the edges of a panorama meet
    return b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n-Y 1040 +X 2080\n" + pixels.astype(np.uint8).tobytes()


def decode_stored_values(decoded, parts):
    """Return the values of every tile in storage order: code values, or float16 texels."""
    tiles = []
    for index, grid in enumerate(list_grids(decoded.facts)):
        has_codes = decoded.code_table and (decoded.facts.is_small_picture or index >= FULL_HALF_IMAGE)
        for part in grid.parts:
            height, width = map(len, grid.get_tile(part))
            tile = np.empty((height, 3 * width), np.uint8 if has_codes else np.uint16)
            decode_tile(parts[part], tile, range(height), range(width))
            tiles.append(tile.ravel() if has_codes else tile.ravel().view(np.float16))
    return np.concatenate(tiles)


def test_decoding_matches_golden_results():
    paths = [*sorted(PHOTOS.glob("*/*")), *sorted(DNG_DIRECTORY.glob("*.dng")), *sorted(PICTURES.glob("*/*"))]
    results = {}
    for name, data in ({path.name: path.read_bytes() for path in paths} | {"wide.hdr": create_wide_panorama()}).items():
        decoded, parts = decode(data, name)
        encoded_names = ("signature", "keypoints", "profile")
        field_names = [field.name for field in fields(ImageMetadata) if field.name not in encoded_names]
        results[name] = {"reason": decoded.reason, "scales": decoded.scales}
        if decoded.facts:
            values = decode_stored_values(decoded, parts)
            results[name] |= {field_name: getattr(decoded.facts, field_name) for field_name in field_names}
            results[name]["signature"] = len(decoded.facts.signature or "")
            results[name]["parts"] = [len(parts), str(len(values))]
            results[name]["pixels"] = [round(float(chunk.mean(dtype=float)), 2) for chunk in np.array_split(values, 7)]
    assert_matches_golden("ingest", "photos", results)


@pytest.mark.parametrize("name", JOB_SETTINGS)
def test_generated_dataset_matches_golden_results(name, tmp_path):
    settings = {"sizes": 32, "splits.sources": (1, 0, 0), "cull.unknown_pose": False} | JOB_SETTINGS[name]
    dataset = glasswork.generate(PHOTOS, tmp_path, preset=settings.pop("preset", None), settings=settings, workers=1)
    sources = pq.read_table(dataset.get_url("sources.parquet"), columns=["path", "group", "split", "gain", "weight"])
    results = {
        "sources": sources.to_pylist(),
        "kept": pq.read_table(dataset.get_url("recipes"))["key"].to_pylist(),
        "shards": [[shard.path, shard.samples] for shard in dataset.all_shards],
    }
    for shard in dataset.all_shards:
        for index, sample in enumerate(read_shard(dataset, shard)):
            means = {
                layer: np.round(compute_quadrant_means(values)[::4], 6).tolist()
                for layer, values in sample.layers.items()
            }
            results[f"{shard.path} {index}"] = [sample.key, means, sample.recipe if index == 0 else None]
    assert_matches_golden("search_and_render", name, results)


def test_sample_bytes_that_set_shard_boundaries_match_golden_results():
    """The values are strings, so that they are compared exactly."""
    results = {
        f"{kind} {codec} {size}": str(estimate_sample_bytes(get_kind(kind).settings(codec=codec), size))
        for kind in list_kind_names()
        for codec in ("npy", "compact")
        for size in (256, 2048)
    }
    assert_matches_golden("search_and_render", "sample_bytes", results)
