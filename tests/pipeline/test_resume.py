"""A run resumes after an interruption at any point, and never mixes two datasets."""

import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from pipeline import storage
from pipeline.config.versions import VERSIONS
from pipeline.core.errors import GlassworkError
from pipeline.shards.layout import FINGERPRINT_FILE
from pipeline.shards.manifest import Dataset
from pipeline.sources import decoding
from tests.pipeline.commands import (
    GLASSWORK_COMMAND,
    SMALL_JOB_OPTIONS,
    hash_dataset_files,
    run_generate,
    run_glasswork,
    run_glasswork_subprocess,
)


def read_change_tokens(directory):
    return {file.name: file.change_token for file in storage.list_files(str(directory))}


@pytest.fixture
def dataset_copy(dataset, tmp_path):
    return Path(shutil.copytree(dataset.url, tmp_path / "out"))


@pytest.fixture
def photos(corpus, tmp_path):
    return Path(shutil.copytree(corpus, tmp_path / "moved" / corpus.name, copy_function=shutil.copy))


def test_complete_run_writes_nothing_even_if_its_sources_moved(photos, dataset_copy):
    change_tokens = read_change_tokens(dataset_copy)
    assert "kept" in run_generate(photos, dataset_copy, *SMALL_JOB_OPTIONS)
    assert read_change_tokens(dataset_copy) == change_tokens


def test_only_missing_files_are_rebuilt(dataset, corpus, dataset_copy):
    deleted_paths = ["dataset.json", "256/train-000001.tar", f"recipes/{min(os.listdir(dataset_copy / 'recipes'))}"]
    for name in deleted_paths:
        (dataset_copy / name).unlink()
    change_tokens = read_change_tokens(dataset_copy)
    run_generate(corpus, dataset_copy, *SMALL_JOB_OPTIONS)
    rewritten_paths = {
        name for name, token in read_change_tokens(dataset_copy).items() if token != change_tokens.get(name)
    }
    assert {name for name in rewritten_paths if name.startswith(("256/", "recipes/", "cache/", "sources"))} == set(
        deleted_paths[1:]
    )
    assert hash_dataset_files(dataset_copy) == hash_dataset_files(dataset.url)


def test_only_new_photos_are_decoded(photos, dataset_copy, tmp_path, monkeypatch):
    for i, path in enumerate(sorted(photos.glob("indoor/*.dng"))[:2]):
        path.with_name(f"new{i}.dng").write_bytes(path.read_bytes() + b"\0")
    decoded_names, decode = [], decoding.decode
    monkeypatch.setattr(
        decoding, "decode", lambda data, name: decoded_names.append(Path(name).name) or decode(data, name)
    )
    run_generate(photos, tmp_path / "more", "--cache", dataset_copy / "cache", "--candidates", 20, "--samples", 0)
    assert sorted(decoded_names) == ["new0.dng", "new1.dng"]


@pytest.mark.parametrize("is_complete", [True, False])
@pytest.mark.parametrize("change", ["setting", "codec", "content", "new file", "code"])
def test_different_dataset_is_rejected_and_unchanged(photos, dataset_copy, monkeypatch, change, is_complete):
    flags = {"setting": ["--seed", 1], "codec": ["--codec", "compact"]}.get(change, [])
    photo = next(photos.glob("indoor/*.dng"))
    if change == "content":
        photo.write_bytes(photo.read_bytes()[:-1] + b"?")
    elif change == "new file":
        photo.with_name("new.dng").write_bytes(b"")
    elif change == "code":
        for record in (dataset_copy / FINGERPRINT_FILE, dataset_copy / "dataset.json"):
            record.write_text(record.read_text().replace(f'"{VERSIONS.search_and_render}"', '"older"'))
    if is_complete:
        shutil.rmtree(dataset_copy / "work")
    else:
        (dataset_copy / "dataset.json").unlink()
    change_tokens = read_change_tokens(dataset_copy)
    cause = {"setting": "seed was 0", "content": f"{photo.name} changed", "new file": "new.dng is new"}.get(
        change, change
    )
    with pytest.raises(GlassworkError, match=f"different dataset.*{cause}"):
        run_generate(photos, dataset_copy, *SMALL_JOB_OPTIONS, *flags)
    assert read_change_tokens(dataset_copy) == change_tokens


@pytest.mark.parametrize("name", ["README.md", "work/notes.txt", "256/user.tar"])
def test_user_file_is_never_overwritten(corpus, tmp_path, name):
    storage.write(str(tmp_path / name), b"user data")
    with pytest.raises(GlassworkError, match="would overwrite it"):
        run_generate(corpus, tmp_path, *SMALL_JOB_OPTIONS)
    assert list(read_change_tokens(tmp_path)) == [name]


BEAM_FLAGS = ("--runner", "DirectRunner")
parametrize_executors = pytest.mark.parametrize("flags", [(), BEAM_FLAGS], ids=["local", "beam"])


def start_generate(corpus, output_directory, worker_count, flags=()):
    command = [
        *GLASSWORK_COMMAND,
        "generate",
        str(corpus),
        "--out",
        str(output_directory),
        *SMALL_JOB_OPTIONS,
        "--workers",
        str(worker_count),
        *flags,
    ]
    environment = os.environ | {"GLASSWORK_TEST_RUN": str(output_directory)}
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment, start_new_session=True
    )


def wait_for_files(process, output_directory, count):
    while process.poll() is None and sum(len(names) for _, _, names in os.walk(output_directory)) < count:
        time.sleep(0.005)


def find_surviving_processes(output_directory):
    """Return the IDs of the run's processes that are still running after a timeout of 20 s."""

    def iterate_process_ids():
        for path in Path("/proc").glob("[0-9]*/environ"):
            try:
                if f"GLASSWORK_TEST_RUN={output_directory}\0".encode() in path.read_bytes():
                    yield path.parent.name
            except OSError:
                continue

    deadline = time.monotonic() + 20
    while list(iterate_process_ids()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return list(iterate_process_ids())


def test_run_killed_at_random_points_resumes_to_identical_bytes(dataset, corpus, tmp_path):
    """The last run has two workers, so this also checks that the worker count does not affect the output."""
    kill_count, expected = int(os.environ.get("GLASSWORK_TEST_KILLS", 3)), hash_dataset_files(dataset.url)
    total_file_count = len(read_change_tokens(dataset.url))
    for i, file_count in enumerate(sorted(random.Random(0).sample(range(1, total_file_count - 4), kill_count))):
        process = start_generate(corpus, tmp_path, worker_count=1 + (i % 3 == 0))
        wait_for_files(process, tmp_path, file_count)
        process.kill()
        process.communicate()
        assert not find_surviving_processes(tmp_path)
        if list(tmp_path.glob("sources.parquet")):
            assert hash_dataset_files(tmp_path).items() <= expected.items()
    process = start_generate(corpus, tmp_path, worker_count=2)
    assert (process.communicate()[0].count("Traceback"), process.returncode) == (0, 0)
    assert hash_dataset_files(tmp_path) == expected and not find_surviving_processes(tmp_path)
    assert not any(map(storage.is_partial, read_change_tokens(tmp_path)))


def test_beam_workers_produce_identical_bytes_and_listen_only_on_loopback(dataset, corpus, tmp_path):
    process = start_generate(corpus, tmp_path, worker_count=2, flags=BEAM_FLAGS)
    wait_for_files(process, tmp_path, 12)
    sockets = {path.readlink().name for path in Path(f"/proc/{process.pid}/fd").iterdir() if path.exists()}
    rows = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()]
    listen_addresses = {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}
    assert listen_addresses and all(int(address, 16) for address in listen_addresses), (
        "a server listens on every interface"
    )
    assert (process.communicate()[0].count("Traceback"), process.returncode) == (0, 0)
    assert hash_dataset_files(tmp_path) == hash_dataset_files(dataset.url) and not find_surviving_processes(tmp_path)


@parametrize_executors
def test_sigint_exits_without_a_traceback_or_surviving_process(corpus, tmp_path, flags):
    process = start_generate(corpus, tmp_path, worker_count=2, flags=flags)
    wait_for_files(process, tmp_path, 12)
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate()[0]
    assert process.returncode == 130 and "same command" in output and "Traceback" not in output
    assert not find_surviving_processes(tmp_path) and not any(map(storage.is_partial, read_change_tokens(tmp_path)))


@parametrize_executors
def test_killed_worker_fails_the_run_with_a_hint(corpus, tmp_path, flags):
    process = start_generate(corpus, tmp_path, worker_count=2, flags=flags)
    wait_for_files(process, tmp_path, 12)
    worker_pids = subprocess.check_output(["pgrep", "-P", str(process.pid), "-f", "pipeline.executors"]).split()
    os.kill(int(worker_pids[0]), signal.SIGKILL)
    assert "A worker died" in process.communicate()[0] and process.returncode == 75
    assert not find_surviving_processes(tmp_path)


def test_full_disk_fails_cleanly_and_skips_no_photo(dataset, corpus, tmp_path, monkeypatch):
    rename, call_counter = os.replace, iter(range(10**6))

    def rename_or_fail(source, destination):
        if "/cache/" in str(destination) and next(call_counter) == 13:
            raise OSError(28, "No space left on device")
        rename(source, destination)

    monkeypatch.setattr(os, "replace", rename_or_fail)
    with pytest.raises(GlassworkError, match=r"cache/.*No space left on device; free some space"):
        run_generate(corpus, tmp_path, *SMALL_JOB_OPTIONS)
    assert not any(map(storage.is_partial, read_change_tokens(tmp_path)))
    run_generate(corpus, tmp_path, *SMALL_JOB_OPTIONS)
    assert hash_dataset_files(tmp_path) == hash_dataset_files(dataset.url)
    assert "no errors found" in run_glasswork("verify", tmp_path)


def test_user_error_prints_a_message_and_exits_with_status_1(tmp_path):
    result = run_glasswork_subprocess("generate", tmp_path / "nowhere", "--out", tmp_path / "out")
    assert result.returncode == 1 and "nowhere" in result.stderr and "Traceback" not in result.stderr
    with pytest.raises(GlassworkError):
        Dataset.open(str(tmp_path / "out"))
