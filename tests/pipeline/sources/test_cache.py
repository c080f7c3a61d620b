"""The cache returns a source's correct pixels despite corrupt, missing or read-only entries."""

import errno
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pipeline import storage
from pipeline.config.versions import VERSIONS
from pipeline.core.errors import GlassworkError
from pipeline.executors import launch
from pipeline.planning.configure import build_settings
from pipeline.sources import decoding
from pipeline.sources.cache_loader import has_changed
from pipeline.sources.catalogue import read_catalogue
from pipeline.sources.memory_cache import SourceCache
from pipeline.stages import ingest
from pipeline.storage import local, locks
from simulation.pixels.panorama import View
from tests.pipeline.sources.synthetic_images import create_scene, write_image


@pytest.fixture
def photo_directory(tmp_path):
    for seed, name in enumerate(["a.dng", "b.dng"]):
        write_image(tmp_path / "indoor" / name, create_scene(seed))
    write_image(tmp_path / "indoor" / "c.exr", create_scene(2, 128, 256))
    return tmp_path / "indoor"


@pytest.fixture
def decoded_names(monkeypatch):
    """A list to which the name of each decoded file is appended."""
    names, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda data, name: names.append(name) or decode(data, name))
    return names


def run_ingest(photo_directory, output_name="out", cache=None, assignments=()):
    """Ingest `photo_directory` in this process, and return the job and its catalogue."""
    cache = cache or str(photo_directory.parent / "cache")
    request = launch.create_source_request(
        [str(photo_directory)], str(photo_directory.parent / output_name), build_settings({}, assignments), cache
    )
    job = request.job.replace_context(decode_timeout=None)
    ingest.write_catalogue(job, [ingest.ingest_batch(job, request.files)])
    return job, read_catalogue(job.directory)


def read_crops(job, sources):
    """Return subsampled crops that together read every part of each source's cache entry."""
    source_cache = SourceCache(job, sources)
    crop_specs = [(half, View(yaw, 0, 80)) for half, yaw in ((0, 0), (1, 90), (0, 180), (1, 270))]
    return np.array(
        [
            source_cache.read_crop(source, *crop_spec, size).to_float()[::8, ::8][:32, :32]
            for source in sources
            for crop_spec in crop_specs
            for size in (256, 264)
        ]
    )


def zero_bytes(data, position):
    """Return `data` with 64 bytes set to zero at the relative `position` in [0, 1]."""
    start = int(position * (len(data) - 64))
    return data[:start] + bytes(64) + data[start + 64 :]


@pytest.mark.parametrize(
    ("suffix", "corrupt"),
    [
        ("pixels", lambda data: zero_bytes(data, 0)),
        ("pixels", lambda data: zero_bytes(data, 0.99)),
        ("pixels", lambda data: data[:-100]),
        ("pixels", lambda data: bytes(len(data))),
        ("json", lambda data: b""),
        ("json", lambda data: data.replace(b'"scales":[', b'"scales":[1')),
    ],
)
def test_corrupt_entry_is_decoded_again(photo_directory, decoded_names, suffix, corrupt):
    job, sources = run_ingest(photo_directory)
    expected = read_crops(job, sources)
    for path in Path(job.spec.cache_directory, VERSIONS.ingest).glob(f"*.{suffix}"):
        path.write_bytes(corrupt(path.read_bytes()))
    decoded_names.clear()
    np.testing.assert_array_equal(read_crops(*run_ingest(photo_directory, "again")), expected)
    np.testing.assert_array_equal(read_crops(job, sources), expected)
    assert sorted(decoded_names) == [source.path for source in sources]


def test_ingest_does_not_sync_the_cache(photo_directory, monkeypatch):
    synced_inodes = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced_inodes.add(os.fstat(descriptor).st_ino))
    job, _ = run_ingest(photo_directory)
    paths = [path for name in (VERSIONS.ingest, "seen") for path in Path(job.spec.cache_directory, name).iterdir()]
    assert len(paths) == 9 and not synced_inodes & {path.stat().st_ino for path in paths}
    assert os.stat(job.get_url("sources.parquet")).st_ino in synced_inodes


@pytest.mark.parametrize("directory_name", [VERSIONS.ingest, "seen"])
def test_files_with_each_others_bytes_after_a_power_failure_are_detected(photo_directory, directory_name):
    job, sources = run_ingest(photo_directory)
    expected = read_crops(job, sources)
    paths = sorted(Path(job.spec.cache_directory, directory_name).iterdir(), key=lambda path: path.suffix)
    for path, data in zip(paths, [path.read_bytes() for path in (*paths[1:], paths[0])], strict=True):
        path.write_bytes(data)
    second_job, second_sources = run_ingest(photo_directory, "again")
    assert second_sources == sources
    np.testing.assert_array_equal(read_crops(second_job, sources), expected)


def test_optional_pose_depends_on_the_settings_and_not_on_the_cache(tmp_path):
    columns = np.where(np.arange(384) // 24 % 2, 0.5, 0.05).astype(np.float32)
    write_image(tmp_path / "photos" / "level.png", np.broadcast_to(columns[:, None], (288, 384, 3)))
    pitches = []
    for index, is_required in enumerate([False, True, False]):
        settings = ["sources.pictures=true", f"cull.unknown_pose={str(is_required).lower()}"]
        pitches.append(run_ingest(tmp_path / "photos", f"out {index}", assignments=settings)[1][0].pitch)
    assert pitches == [None, pytest.approx(0, abs=0.5), None]


def test_corrupt_entry_is_an_error_if_the_original_is_missing(photo_directory):
    job, sources = run_ingest(photo_directory)
    for path in Path(job.spec.cache_directory, VERSIONS.ingest).glob("*.pixels"):
        path.write_bytes(zero_bytes(path.read_bytes(), 0))
    shutil.rmtree(photo_directory)
    with pytest.raises(GlassworkError, match=r"a.dng: missing, and the cache has no valid entry.*--root"):
        read_crops(job, sources)


def test_black_frame_is_skipped_but_renders_for_a_dataset_that_used_it(photo_directory, tmp_path):
    write_image(photo_directory / "a.dng", create_scene(0) / 2000)
    job, (black_source, *_) = run_ingest(photo_directory)
    assert "black" in black_source.reason
    metadata = decoding.decode((photo_directory / "a.dng").read_bytes(), "a.dng")[0].facts
    format_1_source = replace(black_source, **vars(metadata), status="used", reason=None)
    job = job.replace_spec(cache_directory=str(tmp_path / "empty"))
    assert read_crops(job, [format_1_source]).mean() > 0
    assert run_ingest(photo_directory, "again", job.spec.cache_directory)[1][0] == black_source
    with pytest.raises(GlassworkError, match=r"decodes differently.*64 times the recorded value"):
        read_crops(job, [replace(format_1_source, mean_y=metadata.mean_y / 64)])


def make_read_only(monkeypatch, directory):
    """Make writes under `directory` raise EROFS. File modes would not work, because root ignores them."""

    def wrap_writer(original):
        def write_or_raise(url, *arguments):
            if url.startswith(str(directory)):
                raise OSError(errno.EROFS, "Read-only file system", url)
            return original(url, *arguments)

        return write_or_raise

    monkeypatch.setattr(local, "open_write", wrap_writer(local.open_write))
    monkeypatch.setattr(locks, "hold_lock", wrap_writer(locks.hold_lock))


def test_read_only_cache_falls_back_to_the_dataset_cache_then_to_memory(photo_directory, decoded_names, monkeypatch):
    first_job, sources = run_ingest(photo_directory)
    expected = read_crops(first_job, sources)
    next(Path(first_job.spec.cache_directory, VERSIONS.ingest).glob("*.exr.pixels")).unlink()
    for path in photo_directory.iterdir():
        path.touch()
    make_read_only(monkeypatch, first_job.spec.cache_directory)
    decoded_names.clear()
    np.testing.assert_array_equal(read_crops(*run_ingest(photo_directory, "again")), expected)
    assert decoded_names == ["indoor/c.exr"]
    make_read_only(monkeypatch, photo_directory.parent)
    np.testing.assert_array_equal(read_crops(first_job, sources), expected)
    assert decoded_names == ["indoor/c.exr"] * 2


def test_swapped_files_with_equal_size_and_mtime_are_distinguished_by_content(photo_directory, monkeypatch):
    original_list_directory = storage.list_directory

    def list_with_constant_change_token(url):
        files, subdirectories = original_list_directory(url)
        return [replace(file, change_token="noon") for file in files], subdirectories

    monkeypatch.setattr(storage, "list_directory", list_with_constant_change_token)
    job, (source_a, source_b, _) = run_ingest(photo_directory)
    assert source_a.bytes == source_b.bytes
    for old_stem, new_stem in (("a", "x"), ("b", "a"), ("x", "b")):
        os.rename(photo_directory / f"{old_stem}.dng", photo_directory / f"{new_stem}.dng")
    assert has_changed(
        job, launch.create_source_request([str(photo_directory)], job.directory, job.settings).files[0], source_a.sha256
    )
    assert [source.sha256 for source in run_ingest(photo_directory, "again")[1][:2]] == [
        source_b.sha256,
        source_a.sha256,
    ]


def test_unchanged_file_is_not_read_in_full_again(photo_directory, monkeypatch):
    run_ingest(photo_directory)
    fully_read_urls, original_read = [], storage.read

    def record_full_reads(url, start=0, length=None):
        fully_read_urls.extend([url] * (length is None and url.startswith(str(photo_directory))))
        return original_read(url, start, length)

    monkeypatch.setattr(storage, "read", record_full_reads)
    run_ingest(photo_directory, "again")
    assert not fully_read_urls


def test_resumed_run_restores_truncated_entries_during_ingest(photo_directory, decoded_names):
    job, sources = run_ingest(photo_directory)
    assert not ingest.list_batches(job)
    next(Path(job.spec.cache_directory, VERSIONS.ingest).glob("*.exr.pixels")).write_bytes(b"cut")
    (batch,) = ingest.list_batches(job)
    decoded_names.clear()
    assert not ingest.ingest_batch(job, batch) and decoded_names == ["indoor/c.exr"]
    read_crops(job, sources)
    assert decoded_names == ["indoor/c.exr"]


def test_concurrent_cache_misses_decode_once(photo_directory, decoded_names, storage_directory, monkeypatch):
    job, (source, *_) = run_ingest(photo_directory)
    job = job.replace_spec(cache_directory=f"{storage_directory}/empty")
    decoded_names.clear()
    decode = decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *arguments: time.sleep(0.2) or decode(*arguments))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: SourceCache(job, [source]).load_source(source), range(4)))
    assert decoded_names == [source.path]
