"""A large library has tiles for a balanced subset of the pairs of blocks, and a v4 dataset keeps all of them."""

import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from pipeline.config.versions import PREVIOUS_SEARCH_AND_RENDER, VERSIONS
from pipeline.kinds.reflection import KIND
from pipeline.planning import sample_order
from pipeline.planning.configure import build_settings
from pipeline.planning.job_loader import load_job
from pipeline.search.replay import RecipeLookup
from pipeline.shards.manifest import Dataset
from pipeline.sources import candidate_space
from pipeline.sources.candidate_space import CandidateSpace, get_block_bytes
from pipeline.sources.source import Source
from pipeline.storage import serialization
from tests.pipeline.commands import hash_dataset_files, run_generate, run_glasswork

SETTINGS = build_settings({}, ["splits.uniform=true"])


def create_sources(count, get_group=str):
    return [
        Source(
            path=str(i),
            sha256=str(i),
            group=get_group(i),
            split="train",
            scene=("indoor", "outdoor")[i % 3 == 0],
            weight=(1, 5.5)[i % 2],
            width=600,
            height=400,
        )
        for i in range(count)
    ]


def compute_source_weights(space):
    """Return the expected weight of the candidates for each (pair kind, index within a candidate, path)."""
    weights = Counter()
    for tile, tile_weight in zip(space.tiles, space.weights, strict=True):
        for index, (block, other_block) in enumerate((tile.blocks, tile.blocks[::-1])):
            pair_weights = block.compute_pair_weights(other_block)
            for source, weight in zip(block.sources, pair_weights / pair_weights.sum(), strict=True):
                weights[tile.pair, index, source.path] += tile_weight * weight
    return weights


def list_tile_paths(space):
    return [[block.sources[0].path for block in tile.blocks] for tile in space.tiles]


@pytest.mark.parametrize(
    ("get_group", "max_tile_count"),
    [(str, 120), (lambda i: str(i // 3), 240), (lambda i: str(max(i, 200)), 400)],
    ids=["no groups", "small groups", "one large group"],
)
def test_subset_of_block_pairs_keeps_the_share_of_each_source_and_pair_kind(get_group, max_tile_count, monkeypatch):
    sources = create_sources(450, get_group)
    monkeypatch.setattr(candidate_space, "BLOCK_BYTES", (1 << 40, 1 << 40))
    expected_weights = compute_source_weights(CandidateSpace.from_sources(sources, KIND.pairings, SETTINGS))
    monkeypatch.setattr(candidate_space, "BLOCK_BYTES", (12 << 20, 12 << 20))  # 20 indoor blocks
    monkeypatch.setattr(candidate_space, "MATCHING_COUNT", 3)
    space = CandidateSpace.from_sources(sources, KIND.pairings, SETTINGS)
    weights = compute_source_weights(space)
    assert weights == pytest.approx(expected_weights, rel=0.15)
    for pair in KIND.pair_descriptions:
        assert sum(weight for key, weight in weights.items() if key[0] == pair) == pytest.approx(
            sum(weight for key, weight in expected_weights.items() if key[0] == pair)
        )
    assert sum(tile.pair == "indoor_indoor" for tile in space.tiles) <= max_tile_count


def test_subset_depends_on_the_seed_and_not_on_the_order_of_sources(monkeypatch):
    monkeypatch.setattr(candidate_space, "BLOCK_BYTES", (4 << 20, 4 << 20))
    monkeypatch.setattr(candidate_space, "MATCHING_COUNT", 2)
    sources, other_settings = create_sources(120), SETTINGS.model_copy(update={"seed": 1})
    tile_paths = list_tile_paths(CandidateSpace.from_sources(sources, KIND.pairings, SETTINGS))
    assert tile_paths == list_tile_paths(CandidateSpace.from_sources(sources[::-1], KIND.pairings, SETTINGS))
    assert tile_paths != list_tile_paths(CandidateSpace.from_sources(sources, KIND.pairings, other_settings))


def test_library_of_a_few_thousand_photos_has_every_tile():
    space, dense_space = (
        CandidateSpace.from_sources(create_sources(3000), KIND.pairings, SETTINGS, flag) for flag in (False, True)
    )
    assert list_tile_paths(space) == list_tile_paths(dense_space) and np.array_equal(space.weights, dense_space.weights)


def test_block_bytes_are_those_of_released_datasets():
    panorama = Source(path="", width=7768, height=3884, is_panorama=True)
    small_picture = Source(path="", width=500, height=375, approximate=True, as_picture=True)
    sources = [panorama, replace(panorama, view_turn=4096), replace(panorama, view_turn=7768)]
    sources += [replace(panorama, width=1024, height=511, view_turn=1024), *create_sources(1), small_picture]
    assert list(map(get_block_bytes, sources)) == [12_595_200, 62_926_848, 193_620_672, 3_151_872, 795_672, 1_928_184]


def test_v4_dataset_is_appended_to_replayed_rendered_and_repaired_with_its_own_tiles(
    corpus, cache, tmp_path, monkeypatch
):
    options = ["--cache", cache, "--sizes", 16, "--set", "splits.sources=1,0,0", "--samples", 4]
    run_generate(corpus, tmp_path / "dense", *options, "--candidates", 40)  # so few sources have every tile
    directory = shutil.copytree(tmp_path / "dense", tmp_path / "v4", ignore=shutil.ignore_patterns("work"))
    run_generate(corpus, tmp_path / "dense", *options, "--candidates", 60)
    manifest = directory / "dataset.json"
    manifest.write_text(
        manifest.read_text().replace(f'"{VERSIONS.search_and_render}"', f'"{PREVIOUS_SEARCH_AND_RENDER}"')
    )
    monkeypatch.setattr(candidate_space, "is_sparse_pairing", lambda *_: pytest.fail("expected v4's tiles"))
    monkeypatch.setattr(sample_order, "compute_lane_count", lambda *_: pytest.fail("expected v4's sample order"))

    run_generate(corpus, directory, *options, "--candidates", 60)
    assert hash_dataset_files(directory) == hash_dataset_files(tmp_path / "dense")
    max((directory / "recipes").iterdir(), key=lambda path: path.stat().st_size).unlink()
    run_glasswork("verify", directory, "--repair", "--workers", 1)
    assert hash_dataset_files(directory) == hash_dataset_files(tmp_path / "dense")

    run_glasswork("render", directory, "--out", tmp_path / "rendered", "--workers", 1)
    rendered = Dataset.open(tmp_path / "rendered")
    key = serialization.read_table(rendered.get_url("index/16-train-0000.parquet"))["key"][0].as_py()
    assert rendered.provenance["code"]["search_and_render"] == PREVIOUS_SEARCH_AND_RENDER
    assert RecipeLookup(load_job(rendered)).load_candidate(key).kept
