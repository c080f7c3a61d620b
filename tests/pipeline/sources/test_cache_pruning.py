"""`glasswork cache prune` bounds a cache, and by default leaves every dataset readable."""

import os
import shutil
from collections import Counter
from pathlib import Path

import pytest

from pipeline import storage
from pipeline.config.versions import PREVIOUS_INGEST, VERSIONS
from pipeline.core.errors import GlassworkError
from pipeline.planning.lock import hold_output_lock
from pipeline.sources.cache_pruning import prune_cache
from tests.pipeline.commands import SMALL_JOB_OPTIONS, hash_dataset_files, run_generate, run_glasswork_json
from tests.pipeline.sources.synthetic_images import create_scene, write_image
from tests.pipeline.sources.test_cache import read_crops, run_ingest

DIGEST = "0123456789abcdef" * 4


@pytest.fixture
def photo_directory(tmp_path):
    for seed, name in enumerate(["a.dng", "B.DNG"]):
        write_image(tmp_path / "indoor" / "new.dng", create_scene(seed)).rename(tmp_path / "indoor" / name)
    return tmp_path / "indoor"


def run_prune(cache, *options):
    """Prune `cache`, and return the numbers of removed and of kept entries, by reason."""
    result = run_glasswork_json("cache", "prune", cache, *options)
    assert result["bytes"] == sum(file.size for file in storage.list_files(str(cache)) if "user" not in file.name)
    return tuple({reason: count["entries"] for reason, count in result[key].items()} for key in ("removed", "kept"))


def list_cached_digests(cache):
    return {file.name[:64] for file in storage.list_files(f"{cache}/{VERSIONS.ingest}")}


def test_pruned_entries_are_decoded_again_to_the_same_pixels(photo_directory, storage_directory):
    job, sources = run_ingest(photo_directory, cache=(cache := f"{storage_directory}/cache"))
    expected = read_crops(job, sources)
    assert run_prune(cache) == ({}, {"within_limit": 2})
    for _ in range(2):  # restored entries can be pruned again
        assert run_prune(cache, "--max-gb", 0) == ({"least_recently_used": 2}, {})
        assert not list_cached_digests(cache) and (read_crops(job, sources) == expected).all()


def test_entries_of_the_least_recent_job_are_removed_first_and_only_as_needed(photo_directory, tmp_path):
    cache = tmp_path / "cache"
    _, sources = run_ingest(photo_directory)
    for path in cache.rglob("*"):
        os.utime(path, (0, 0))
    for source in sources:
        cache_copy = shutil.copytree(cache, tmp_path / source.sha256)
        run_ingest(tmp_path / source.path, f"out-{source.sha256}", str(cache_copy))
        max_gb = (sum(file.size for file in storage.list_files(str(cache_copy))) - 1) / 1e9
        assert run_prune(cache_copy, "--max-gb", max_gb) == ({"least_recently_used": 1}, {"within_limit": 1})
        assert list_cached_digests(cache_copy) == {source.sha256}


@pytest.mark.parametrize("change", ["deleted", "edited", "copied, then deleted"])
def test_entry_whose_original_is_gone_is_kept_unless_forced(photo_directory, tmp_path, change):
    job, sources = run_ingest(photo_directory)
    expected, original = read_crops(job, sources), photo_directory / "a.dng"
    if change == "copied, then deleted":  # the first dataset does not know the copy's location
        run_ingest(shutil.copytree(photo_directory, tmp_path / "outdoor"), "second")
    original.write_bytes(original.read_bytes()[:-1] + b"?") if change == "edited" else original.unlink()
    (photo_directory / "B.DNG").touch()
    assert run_prune(tmp_path / "cache", "--max-gb", 0) == ({"least_recently_used": 1}, {"source_missing": 1})
    assert (read_crops(job, sources) == expected).all()
    assert run_prune(tmp_path / "cache", "--max-gb", 0, "--force")[1] == {}
    with pytest.raises(GlassworkError, match="the cache has no valid entry"):
        read_crops(job, sources)


def test_other_versions_and_unrecorded_entries_are_protected_and_user_files_are_ignored(tmp_path):
    for version in ("v1", PREVIOUS_INGEST, "v3", VERSIONS.ingest, "v10"):
        for suffix in ("json", "pixels"):
            storage.write(f"{tmp_path}/{version}/{DIGEST}.dng.{suffix}", b"entry")
    user_names = ["user.dng", "v1/user.pixels", f"v1/user/{DIGEST}.json", f"v3/{DIGEST}.dng.json.user", "usage/user"]
    for name in user_names:
        storage.write(f"{tmp_path}/{name}", b"user data")
    assert run_prune(tmp_path) == ({"obsolete": 2}, {"within_limit": 3})
    protected_counts = {"previous_version": 1, "source_unknown": 1}
    assert run_prune(tmp_path, "--max-gb", 0) == ({}, protected_counts | {"newer_version": 1})
    assert not run_glasswork_json("cache", "prune", tmp_path, "--max-gb", 0)["within_limit"]
    assert run_prune(tmp_path, "--max-gb", 0, "--force") == (protected_counts, {"newer_version": 1})
    assert all((tmp_path / name).read_bytes() == b"user data" for name in user_names)


def test_entries_of_a_running_job_are_kept_even_if_forced(photo_directory, tmp_path):
    job, _ = run_ingest(photo_directory)
    with hold_output_lock(job, None):
        assert run_prune(tmp_path / "cache", "--max-gb", 0, "--force") == ({}, {"in_use": 2})


def test_own_cache_is_pruned_only_once_its_dataset_records_its_sources(dataset, tmp_path):
    directory = shutil.copytree(dataset.url, tmp_path / "out", ignore=shutil.ignore_patterns("usage", "dataset.json"))
    entry_count = len(list_cached_digests(directory / "cache"))
    assert not run_prune(directory / "cache", "--max-gb", 0)[0]
    shutil.copy(dataset.get_url("dataset.json"), directory)
    removed_counts, kept_counts = run_prune(directory / "cache", "--max-gb", 0)
    assert removed_counts == {"least_recently_used": 17} and sum(kept_counts.values()) == entry_count - 17


def test_job_that_prune_does_not_detect_still_writes_identical_bytes(dataset, corpus, cache, tmp_path, monkeypatch):
    """This is the case of a job on another host whose lock is not visible."""
    cache_copy = str(shutil.copytree(cache, tmp_path / "cache", ignore=shutil.ignore_patterns("usage")))
    read, read_counts, removed_counts = storage.read_if_present, Counter(), []

    def prune_then_read(url, *byte_range):
        if url.startswith(f"{cache_copy}/{VERSIONS.ingest}/"):
            read_counts[suffix := Path(url).suffix] += 1
            if (suffix, read_counts[suffix]) in ((".json", 3), (".pixels", 3)):  # during ingest, and during the search
                removed_counts.append(len(prune_cache(cache_copy, 0, True, lambda _: False).removed))
        return read(url, *byte_range)

    monkeypatch.setattr(storage, "read_if_present", prune_then_read)
    run_generate(corpus, tmp_path / "out", "--cache", cache_copy, *SMALL_JOB_OPTIONS)
    assert len(removed_counts) == 2 and all(removed_counts)
    assert hash_dataset_files(tmp_path / "out") == hash_dataset_files(dataset.url)


@pytest.mark.parametrize(
    "name", ["indoor/a.dng", f"v1/{DIGEST}.json", f"cache/v3/{DIGEST}.dng.pixels", f"{DIGEST}.tar"]
)
def test_directory_that_is_not_a_cache_is_refused(tmp_path, name):
    storage.write(f"{tmp_path}/{name}", b"user data")
    for directory in (tmp_path, tmp_path / "missing", tmp_path / name):
        with pytest.raises(GlassworkError, match="is not a Glasswork cache"):
            run_prune(directory, "--max-gb", 0, "--force")
    assert [file.name for file in storage.list_files(str(tmp_path))] == [name]


def test_corrupt_usage_record_stops_pruning_before_any_deletion(photo_directory, tmp_path):
    job, _ = run_ingest(photo_directory)
    (record,) = Path(job.spec.cache_directory, "usage").iterdir()
    record.write_bytes(record.read_bytes()[:-9])
    with pytest.raises(GlassworkError, match=f"{record.name}: is corrupt"):
        run_prune(job.spec.cache_directory, "--max-gb", 0)
    assert len(list_cached_digests(job.spec.cache_directory)) == 2


def test_force_without_a_limit_is_refused(tmp_path):
    with pytest.raises(GlassworkError, match="--max-gb"):
        run_prune(tmp_path, "--force")
