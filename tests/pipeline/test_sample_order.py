"""A large dataset's render tasks write several shards that share sources, and each shard remains well mixed."""

import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from pipeline.planning import sample_order
from pipeline.planning.configure import build_settings
from pipeline.shards.manifest import Dataset
from pipeline.shards.random_access import StoredSamples
from pipeline.shards.tar import TarWriter
from pipeline.sources.source import Source
from pipeline.stages import render, select
from pipeline.stages.phases import SelectionPlan
from tests.pipeline.commands import hash_dataset_files, run_generate, run_glasswork

SAMPLE_COUNT, SOURCE_COUNT = 16_000, 200
OPTIONS = ["--candidates", 900, "--samples", 40, "--sizes", "16,32", "--set", "size_limits.32=28"]
OPTIONS += ["--set", "shard_mb=1.3", "--set", "splits.sources=1,0,0"]


def plan_synthetic_shards(lane_count, monkeypatch):
    """Order random recipes, and return for each size its shard plans and the recipe table of each plan."""
    settings, rng = build_settings({"sizes": (512, 1024)}, ["shard_mb=250"]), np.random.default_rng(0)
    sources = [Source(path=str(i), width=1000 + i % 2, height=1000) for i in range(SOURCE_COUNT)]
    columns = {"key": np.arange(SAMPLE_COUNT).astype(str), "split": ["train"] * SAMPLE_COUNT}
    columns |= {"rank": np.arange(SAMPLE_COUNT) / SAMPLE_COUNT, "at_512": [True] * SAMPLE_COUNT}
    columns["at_1024"] = rng.random(SAMPLE_COUNT) < 0.87
    for layer in "tr":
        columns[f"{layer}_source"] = rng.integers(SOURCE_COUNT, size=SAMPLE_COUNT).astype(str)
        columns[f"{layer}_framing.half"] = rng.integers(2, size=SAMPLE_COUNT)
        columns[f"{layer}_framing.yaw_deg"] = np.zeros(SAMPLE_COUNT)
    files, lane_counts = {}, {"train": lane_count, "val": 1, "test": 1}
    monkeypatch.setattr(sample_order, "WINDOW_ROWS", SAMPLE_COUNT // 2)
    monkeypatch.setattr(select, "BUCKET_ROWS", 3000)
    monkeypatch.setattr(select.serialization, "write_table", files.__setitem__)
    tables = [pa.table(columns).slice(start, 2000) for start in range(0, SAMPLE_COUNT, 2000)]
    job = SimpleNamespace(settings=settings, get_work_url=lambda _, name: int(name.removesuffix(".parquet")))
    ordered_tables = sample_order.assign_lanes(tables, settings, sources, lane_counts)
    plan = SelectionPlan(*select._write_selected_recipes(job, ordered_tables, lane_counts), {})
    rows = {
        (bucket, size): table.filter(table[f"at_{size}"]).select(["key", "t_source", "r_source"]).to_pylist()
        for bucket, table in files.items()
        for size in settings.sizes
    }
    return {
        shard: [row for bucket, start, stop in shard.row_ranges for row in rows[bucket, shard.size][start:stop]]
        for shard in render.generate_shard_plans(settings, plan)
    }


def count_repeats(rows):
    return 2 * len(rows) - len({row[column] for row in rows for column in ("t_source", "r_source")})


def get_primary_path(row):
    return row["t_source"] if int(row["t_source"]) % 2 > int(row["r_source"]) % 2 else row["r_source"]


def test_tasks_reuse_sources_and_shards_are_as_mixed_as_a_shuffle(monkeypatch):
    shuffled_shards, shards = (plan_synthetic_shards(lane_count, monkeypatch) for lane_count in (1, 16))
    keys = {}
    for size in (512, 1024):
        row_lists = [rows for shard, rows in shards.items() if shard.size == size]
        keys[size] = [row["key"] for rows in row_lists for row in rows]
        assert np.ptp(list(map(len, row_lists))) <= 1
        shuffled_count = sum(count_repeats(rows) for shard, rows in shuffled_shards.items() if shard.size == size)
        assert sum(map(count_repeats, row_lists)) < shuffled_count + 3 * shuffled_count**0.5
    large_keys = set(keys[1024])
    assert sorted(map(int, keys[512])) == list(range(SAMPLE_COUNT))
    assert keys[1024] == [key for key in keys[512] if key in large_keys]

    tasks = [task for task in render.group_into_tasks(shards) if task[0].size == 1024]
    load_count = sum(len({get_primary_path(row) for shard in task for row in shards[shard]}) for task in tasks)
    assert len(tasks) >= sample_order.MIN_TASK_COUNT and len(large_keys) / load_count > 10


@pytest.fixture(scope="module")
def generate_in_lanes(corpus, cache):
    """Return a function that generates a dataset with four lanes, in which each task writes four shards."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"MAX_LANE_COUNT": 4, "MIN_SHARDS_PER_LANE": 1, "MIN_TASK_COUNT": 1}.items():
            patch.setattr(sample_order, name, value)
        yield lambda directory: run_generate(corpus, directory, "--cache", cache, *OPTIONS)


@pytest.fixture(scope="module")
def lane_directory(generate_in_lanes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lanes")
    generate_in_lanes(directory)
    return directory


def test_index_order_is_equal_across_sizes(lane_directory):
    small_keys, large_keys = (
        StoredSamples(Dataset.open(lane_directory), "train", size).list_keys() for size in (16, 32)
    )
    assert len(set(small_keys)) == 40 and len(large_keys) == 28
    assert large_keys == [key for key in small_keys if key in large_keys]


def test_task_that_published_some_of_its_shards_resumes_to_the_same_bytes(
    lane_directory, generate_in_lanes, tmp_path, monkeypatch
):
    finish_archive, writers = TarWriter.finish_archive, []

    def fail_on_third_shard(writer):
        writers.append(writer)
        if len(writers) == 3:
            raise KeyError("interrupted")
        return finish_archive(writer)

    directory = shutil.copytree(lane_directory, tmp_path / "out", ignore=shutil.ignore_patterns("32", "dataset.json"))
    monkeypatch.setattr(TarWriter, "finish_archive", fail_on_third_shard)
    with pytest.raises(KeyError, match="interrupted"):
        generate_in_lanes(directory)
    assert sorted(path.name for path in (directory / "32").iterdir()) == ["train-000006.tar", "train-000009.tar"]
    generate_in_lanes(directory)
    assert hash_dataset_files(directory) == hash_dataset_files(lane_directory)


def test_one_shard_is_repaired_without_its_index(lane_directory, tmp_path):
    directory = shutil.copytree(lane_directory, tmp_path / "out", ignore=shutil.ignore_patterns("work"))
    (directory / "32/train-000004.tar").unlink()
    (directory / "index/32-train-0000.parquet").unlink()
    assert run_glasswork("verify", directory, "--repair", "--workers", 1).count("rendered again") == 1
    assert hash_dataset_files(directory) == hash_dataset_files(lane_directory)
