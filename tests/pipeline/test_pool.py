"""The local process pool: result order, startup and failure handling."""

import os
import time
import uuid
from contextlib import suppress
from functools import partial

import pytest

from pipeline import storage
from pipeline.core.errors import GlassworkError
from pipeline.executors import pool
from pipeline.executors.pool import open_process_pool


def wait_for_concurrent_task(directory, index):
    """Wait up to 60 s for a second task to start, then return `index` and this process's ID."""
    (directory / str(index)).touch()
    deadline = time.monotonic() + 60
    while len(list(directory.iterdir())) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    return index, os.getpid()


def write_or_fail(directory, launcher_pid, failing_process, _):
    """Block one subprocess in a write. Once it has started, `failing_process` raises and the other continues."""
    (directory / "calls" / uuid.uuid4().hex).touch()
    is_launcher = os.getpid() == launcher_pid
    if not is_launcher:
        with suppress(FileExistsError):
            (directory / "writer").mkdir()
            with storage.open_write(str(directory / "out" / "shard.tar")):
                time.sleep(600)
    while not list((directory / "out").iterdir()):
        time.sleep(0.01)
    if is_launcher == (failing_process == "launcher"):
        raise GlassworkError("photo.dng: is corrupt")
    time.sleep(0.1)


def test_tasks_run_in_several_processes_and_results_are_ordered(tmp_path):
    with open_process_pool(2, __name__, start_delay_seconds=0.05) as map_tasks:
        indices, worker_pids = zip(*map_tasks(partial(wait_for_concurrent_task, tmp_path), range(9)), strict=True)
    assert indices == tuple(range(9))
    (subprocess_pid,) = set(worker_pids) - {os.getpid()}
    assert os.getpid() in worker_pids and not os.path.exists(f"/proc/{subprocess_pid}")


def test_no_subprocess_starts_for_tasks_that_finish_within_the_start_delay(monkeypatch):
    started_processes = []
    monkeypatch.setattr(pool, "WorkerProcess", lambda *arguments: started_processes.append(arguments))
    with open_process_pool(3, __name__, start_delay_seconds=600) as map_tasks:
        assert map_tasks(time.sleep, [0.01] * 5) == [None] * 5
    assert not started_processes


def test_short_tasks_do_not_wait_for_a_worker_that_is_still_importing(tmp_path, monkeypatch):
    (tmp_path / "slow_to_load.py").write_text("import time; time.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    with open_process_pool(3, "slow_to_load") as map_tasks:
        assert map_tasks(abs, range(-5, 0)) == [5, 4, 3, 2, 1]


@pytest.mark.parametrize("failing_process", ["launcher", "subprocess"])
def test_failure_stops_other_workers_and_leaves_no_partial_file(tmp_path, failing_process):
    for name in ("calls", "out"):
        (tmp_path / name).mkdir()
    with pytest.raises(GlassworkError, match="is corrupt"), open_process_pool(3, __name__) as map_tasks:
        map_tasks(partial(write_or_fail, tmp_path, os.getpid(), failing_process), range(1000))
    assert not list((tmp_path / "out").iterdir())
    assert len(list((tmp_path / "calls").iterdir())) < 1000
