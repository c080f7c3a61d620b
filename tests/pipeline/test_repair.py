"""Missing and corrupt files are detected without reading pixels, and are rebuilt on any machine."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pipeline import storage
from pipeline.cli.verify import verify_dataset
from pipeline.core.errors import GlassworkError
from pipeline.core.prefetch import map_with_prefetch
from pipeline.kinds.reflection.simulator import ReflectionSimulator
from pipeline.shards.codec import Sample
from pipeline.shards.manifest import Dataset
from pipeline.shards.random_access import StoredSamples
from pipeline.storage import serialization
from tests import loopback
from tests.datasets import write_samples
from tests.pipeline.commands import SMALL_JOB_OPTIONS, hash_dataset_files, record_snapshots, run_generate, run_glasswork


@pytest.fixture
def dataset_copy(dataset, tmp_path):
    return Path(shutil.copytree(dataset.url, tmp_path / "out", ignore=shutil.ignore_patterns("work", "cache")))


def perturb_renders(monkeypatch, transform):
    render = ReflectionSimulator.render
    monkeypatch.setattr(ReflectionSimulator, "render", lambda *arguments: transform(render(*arguments)))


def flip_low_bits(layers):
    """Flip the least significant bit of some values, to imitate rounding on another CPU type."""
    for layer in layers.values():
        layer.view(np.uint16)[::7, ::5] ^= 1
    return layers


def test_generate_rebuilds_missing_shards_index_and_recipes(dataset, corpus, cache, dataset_copy):
    (dataset_copy / "256/train-000000.tar").unlink()
    (dataset_copy / "index/256-test-0000.parquet").unlink()
    for truncated_path in (
        dataset_copy / "256/val-000000.tar",
        max((dataset_copy / "recipes").iterdir(), key=lambda path: path.stat().st_size),
    ):
        truncated_path.write_bytes(truncated_path.read_bytes()[:1024])
    assert "4 missing or corrupt file(s)" in run_generate(corpus, dataset_copy, *SMALL_JOB_OPTIONS, "--cache", cache)
    assert hash_dataset_files(dataset_copy) == {
        name: digest for name, digest in hash_dataset_files(dataset.url).items() if not name.startswith("cache/")
    }
    assert replace(Dataset.open(dataset_copy), url=dataset.url) == dataset


def test_repair_on_another_cpu_is_resumable_from_every_step(
    dataset, corpus, cache, dataset_copy, tmp_path, monkeypatch
):
    perturb_renders(monkeypatch, flip_low_bits)
    (dataset_copy / "256/val-000000.tar").unlink()
    with record_snapshots(dataset_copy, tmp_path) as states:
        assert "no errors found" in run_glasswork("verify", dataset_copy, "--repair", "--cache", cache)
    repaired = Dataset.open(dataset_copy)
    assert [shard.path for shard in set(repaired.all_shards) - set(dataset.all_shards)] == ["256/val-000000.tar"]
    assert StoredSamples(repaired, "val", 256)[0].key == StoredSamples(dataset, "val", 256)[0].key
    assert len(states) >= 4
    for state in states:
        if verify_dataset(Dataset.open(state), quick=True):
            run_glasswork("verify", state, "--quick", "--repair", "--cache", cache)
        assert not verify_dataset(Dataset.open(state)) and hash_dataset_files(state) == hash_dataset_files(dataset_copy)


def test_render_with_mismatched_statistics_is_not_published(cache, dataset_copy, monkeypatch):
    perturb_renders(monkeypatch, lambda layers: layers | {"m": layers["m"] * np.float16(0.9)})
    (dataset_copy / "256/val-000000.tar").unlink()
    original_manifest = (dataset_copy / "dataset.json").read_bytes()
    with pytest.raises(GlassworkError, match="does not match the statistics in its recipe"):
        run_glasswork("verify", dataset_copy, "--repair", "--cache", cache)
    assert (
        not (dataset_copy / "256/val-000000.tar").exists()
        and (dataset_copy / "dataset.json").read_bytes() == original_manifest
    )


def test_format_1_index_is_rebuilt_without_changing_the_manifest(tmp_path):
    output_directory = shutil.copytree(Path(__file__).with_name("format_1") / "lowlight", tmp_path / "out")
    original_manifest = (output_directory / "dataset.json").read_bytes()
    shutil.rmtree(output_directory / "index")
    assert "no errors found" in run_glasswork("verify", output_directory, "--repair")
    assert (
        not verify_dataset(Dataset.open(output_directory))
        and (output_directory / "dataset.json").read_bytes() == original_manifest
    )


def test_quick_verify_finds_three_invalid_shards_among_hundreds_without_reading_any(
    dataset, gcs, gcs_port, tmp_path, monkeypatch
):
    layers = dict.fromkeys("mtrc", np.zeros((2, 2, 3), np.float16))
    write_samples(tmp_path, {("train", 2, i): [Sample(f"{i}", layers, {})] for i in range(250)})
    serialization.write_table(
        str(tmp_path / "sources.parquet"), serialization.read_table(dataset.get_url("sources.parquet"))
    )
    names = [file.name for file in storage.list_files(str(tmp_path))]
    list(map_with_prefetch(lambda name: storage.write(f"{gcs}/{name}", (tmp_path / name).read_bytes()), names, 3))
    requests = []
    with loopback.run_faulty_proxy(gcs_port, should_fail=lambda _, path: requests.append(path)) as port:
        with monkeypatch.context() as patch:
            patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
            assert "250 shards with 250 samples, no errors found in file sizes and checksums" in run_glasswork(
                "verify", gcs
            )
        corrupt_url, truncated_url, missing_url = (f"{gcs}/2/train-{index:06d}.tar" for index in (7, 125, 249))
        data = storage.read(corrupt_url)
        storage.write(corrupt_url, data[:600] + bytes([data[600] ^ 1]) + data[601:])
        storage.write(truncated_url, storage.read(truncated_url)[:-1024])
        storage.delete_file(missing_url)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        with pytest.raises(
            GlassworkError, match=r"(?s)3 error.*007.tar: does not match.*125.tar: has.*249.tar: is miss"
        ):
            run_glasswork("verify", gcs, "--quick")
    assert 0 < len(requests) < 40 and not any(".tar" in path for path in requests)
