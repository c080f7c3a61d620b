"""Cached links are reused only for identical inputs, are verified on reading, and can be pruned."""

import ast
import importlib.util
from dataclasses import fields, replace
from pathlib import Path
from unittest.mock import Mock

import pytest

import pipeline
from pipeline.sources.groups import link_cache, links
from pipeline.sources.groups.link_cache import LINK_DIRECTORY, load_scene_links
from pipeline.sources.groups.links import SceneRecord
from tests.pipeline.commands import run_glasswork_json
from tests.pipeline.sources.synthetic_images import create_scene, write_image
from tests.pipeline.sources.test_cache import run_ingest

RECORDS = [SceneRecord(path=f"{index}.dng", taken_at=time) for index, time in enumerate([0.0, 100.0, 105.0])]


@pytest.fixture(autouse=True)
def find_scene_links(monkeypatch):
    monkeypatch.setattr(link_cache, "_MIN_RECORD_COUNT", 2)
    monkeypatch.setattr(link_cache, "find_scene_links", spy := Mock(wraps=links.find_scene_links))
    return spy


@pytest.mark.parametrize("burst_seconds", [1, 10])
def test_identical_inputs_are_matched_once(tmp_path, find_scene_links, burst_seconds):
    for _ in range(2):
        assert load_scene_links(str(tmp_path), RECORDS, burst_seconds) == links.find_scene_links(RECORDS, burst_seconds)
    assert find_scene_links.call_count == 1


def test_key_depends_on_every_input(monkeypatch):
    first, *others = RECORDS
    record_lists = [[replace(first, **{field.name: "other"}), *others] for field in fields(SceneRecord)]
    keys = [link_cache._compute_key(records, 10, None) for records in (RECORDS, RECORDS[::-1], others, *record_lists)]
    keys += [link_cache._compute_key(RECORDS, 11, None), link_cache._compute_key(RECORDS, 10, [True, True, False])]
    for name, value in (("_CODE_PATTERNS", ()), ("get_environment", dict)):
        monkeypatch.setattr(link_cache, name, value)
        keys.append(link_cache._compute_key(RECORDS, 10, None))
    assert len(set(keys)) == len(keys)


def test_key_covers_every_module_that_matching_imports():
    package_directory = Path(pipeline.__file__).parent
    hashed_paths = {path for pattern in link_cache._CODE_PATTERNS for path in package_directory.glob(pattern)}
    for path in (Path(links.__file__), *package_directory.glob("sources/near_duplicates/*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("pipeline"):
                assert Path(importlib.util.find_spec(node.module).origin) in hashed_paths


@pytest.mark.parametrize("damage", ["empty", "truncated", "modified", "swapped"])
def test_damaged_file_is_computed_again(tmp_path, damage):
    expected_links = load_scene_links(str(tmp_path), RECORDS, 10)
    (path,) = (tmp_path / LINK_DIRECTORY).iterdir()
    load_scene_links(str(tmp_path / "other"), RECORDS, 1)
    (other_path,) = (tmp_path / "other" / LINK_DIRECTORY).iterdir()
    data = path.read_bytes()
    damaged_data = {"empty": b"", "truncated": data[:-8], "modified": data[:-1] + b"x"}
    path.write_bytes(damaged_data.get(damage, other_path.read_bytes()))
    assert load_scene_links(str(tmp_path), RECORDS, 10) == expected_links
    assert path.read_bytes() == data


def test_jobs_share_links_until_they_are_pruned(tmp_path, find_scene_links):
    for name in ("a.dng", "b.dng"):
        write_image(tmp_path / "indoor" / name, create_scene(0) * (0.5 if name == "a.dng" else 1))
    first_sources, second_sources = (run_ingest(tmp_path / "indoor", name)[1] for name in ("first", "second"))
    assert first_sources == second_sources and len({source.group for source in second_sources}) == 1
    assert find_scene_links.call_count == 1
    cache_bytes = sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*") if path.is_file())
    assert run_glasswork_json("cache", "prune", tmp_path / "cache")["bytes"] == cache_bytes
    result = run_glasswork_json("cache", "prune", tmp_path / "cache", "--max-gb", (cache_bytes - 1) / 1e9)
    assert list(result["removed"]) == ["links"] and not list((tmp_path / "cache" / LINK_DIRECTORY).iterdir())
