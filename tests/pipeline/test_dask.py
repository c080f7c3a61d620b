"""The Dask executor's options, worker checks and task queue, on a cluster inside the test process."""

import errno
import logging
import operator
import os
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from logging.handlers import BufferingHandler

import dask.config
import psutil
import pytest
from distributed import LocalCluster, SchedulerPlugin

import glasswork
from pipeline.config.job import Job, JobSpec
from pipeline.core import events
from pipeline.core.environment import get_environment
from pipeline.core.errors import DiskFullError, GlassworkError, UnavailableError, WorkerFailedError
from pipeline.core.log import logger
from pipeline.executors import dask_checks, dask_queue
from pipeline.executors.dask import connect_to_scheduler
from pipeline.executors.dask_queue import TaskQueue
from pipeline.executors.dask_worker import PROCESS_POOL
from pipeline.executors.factory import create_executor
from pipeline.executors.launch import create_source_request
from pipeline.planning.configure import build_settings
from pipeline.planning.tasks import Task, prepare_output_directory
from tests.dask_cluster import NO_MONITORING, wait_until
from tests.pipeline import dask_tasks
from tests.pipeline.commands import run_glasswork

ADDRESS = "tcp://127.0.0.1:8786"  # only parsed


@contextmanager
def run_local_cluster(worker_count):
    """Yield a loopback cluster in this process, whose workers have two threads each."""
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set(NO_MONITORING),
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=2,
            processes=False,
            protocol="tcp",
            memory_limit=0,
            scheduler_kwargs={"dashboard": False},
            **addresses,
        ) as cluster,
    ):
        yield cluster


@pytest.fixture(scope="module")
def cluster():
    with run_local_cluster(1) as cluster:
        yield cluster


@pytest.fixture
def open_queue(tmp_path_factory, monkeypatch):
    """A context manager that yields a `TaskQueue` for a cluster. `read_events` returns the progress so far."""
    monkeypatch.setattr(dask_queue, "RETRY_DELAYS_SECONDS", (0, 0))
    monkeypatch.setattr(dask_queue, "_POLL_SECONDS", 0.05)
    events_path = tmp_path_factory.mktemp("events") / "events"
    events_path.touch()
    job = Job(JobSpec("out", glasswork.Settings(), {}, "cache")).replace_context(events_path=str(events_path))

    @contextmanager
    def open_queue(cluster, check_worker=dict, max_task_count=None):
        with connect_to_scheduler(cluster.scheduler_address) as client:
            yield TaskQueue(client, job, check_worker, max_task_count)

    def read_events():
        with open(events_path, "rb") as file:
            return list(events.read_new_events(file))

    open_queue.read_events = read_events
    return open_queue


@pytest.fixture
def read_warnings(monkeypatch):
    """A function that returns the warnings that have been logged."""
    monkeypatch.setattr(logger, "handlers", [handler := BufferingHandler(1000)])
    return lambda: [record.getMessage() for record in handler.buffer if record.levelno == logging.WARNING]


@pytest.mark.parametrize(
    "flags", [["--runner", "dask", "--scheduler", ADDRESS], ["--runner=Dask", f"--scheduler={ADDRESS}"]]
)
def test_dask_flags_select_the_executor_and_leave_the_sources(flags):
    executor, sources = create_executor(["first", *flags, "indoor=second photos"], 3)
    assert (executor.scheduler_address, executor.worker_count) == (ADDRESS, 3)
    assert sources == ["first", "indoor=second photos"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--runner", "dask"], "add --scheduler"),
        (["--runner", "dask", "--scheduler="], "add --scheduler"),
        (["--runner", "DaskRunner"], "serially.*use --runner dask --scheduler"),
        (["--runner=apache_beam.runners.dask.dask_runner.DaskRunner", "--dask_client_address=x"], "use --runner dask"),
        (["--runner", "DataflowRunner", "--scheduler", ADDRESS], "conflict"),
        (["--runner=dask", "--scheduler", ADDRESS, "--region=us"], "--region=us is not a flag"),
        (["--runner=dask", "--scheduler=udp://127.0.0.1:1"], "expected an address such as"),
    ],
)
def test_invalid_dask_flags_are_rejected_before_anything_is_written(corpus, tmp_path, flags, message):
    with pytest.raises(GlassworkError, match=message):
        run_glasswork("generate", corpus, "--out", tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


def test_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(GlassworkError, match=r"pip install -e '\.\[dask\]'"):
        create_executor(["--runner=dask", f"--scheduler={ADDRESS}"], None)


def test_unreachable_scheduler_fails_before_anything_is_written(corpus, tmp_path):
    with socket.socket() as closed_socket, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        closed_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed_socket.getsockname()[1]}"
        with pytest.raises(UnavailableError, match=f"{address}: cannot connect"):
            glasswork.generate(corpus, tmp_path / "out", runner="dask", scheduler=address)
    assert not (tmp_path / "out").exists()


def test_worker_that_joins_late_is_checked_for_its_version(cluster, open_queue, monkeypatch):
    monkeypatch.setattr(dask_queue, "get_version", lambda: "0.0.1")
    with open_queue(cluster) as task_queue, pytest.raises(GlassworkError, match=r"the launcher has 0\.0\.1"):
        task_queue.map_tasks(abs, [1])


@pytest.fixture
def job(corpus, tmp_path):
    """A job whose output directory is prepared. Its sources, in `photos`, include a HEIC file."""
    photo_directory = shutil.copytree(corpus / "indoor", tmp_path / "photos")
    (photo_directory / "a.HEIC").write_bytes(b"not decoded")
    request = create_source_request([f"indoor={photo_directory}"], tmp_path / "out", build_settings({"pictures": True}))
    prepare_output_directory(Task(request.job), request)
    return request.job


def test_worker_check_passes_on_shared_storage_and_leaves_no_probe(job, tmp_path):
    expected_paths = set((tmp_path / "out").rglob("*"))
    with dask_checks.prepare_worker_check(job) as check_worker:
        assert check_worker() == get_environment()
    assert set((tmp_path / "out").rglob("*")) == expected_paths


def test_worker_check_rejects_missing_sources(job, tmp_path):
    with dask_checks.prepare_worker_check(job) as check_worker:
        shutil.rmtree(tmp_path / "photos")
        with pytest.raises(GlassworkError, match=f"cannot read the sources in {tmp_path}/photos"):
            check_worker()


def test_worker_check_rejects_a_copy_of_the_output_directory_at_the_same_path(job, tmp_path):
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    with dask_checks.prepare_worker_check(job) as check_worker:
        shutil.rmtree(tmp_path / "out")
        os.rename(tmp_path / "copy", tmp_path / "out")
        with pytest.raises(GlassworkError, match=f"cannot see the output directory {tmp_path}/out"):
            check_worker()


def test_worker_check_rejects_a_worker_that_would_skip_heic_sources(job, monkeypatch):
    with dask_checks.prepare_worker_check(job) as check_worker:
        monkeypatch.setitem(sys.modules, "pillow_heif", None)
        with pytest.raises(GlassworkError, match="would skip the HEIC sources"):
            check_worker()


def test_failed_worker_check_names_the_worker_and_runs_no_task(cluster, open_queue, tmp_path):
    check_worker = partial(dask_tasks.fail_first_attempts, tmp_path, 99, GlassworkError("cannot read the sources"))
    with open_queue(cluster, check_worker) as task_queue:
        for run in (task_queue.check_workers, partial(task_queue.map_tasks, os.mkdir, [tmp_path / "task"])):
            with pytest.raises(GlassworkError, match=r"Dask worker tcp://\S+ cannot read the sources"):
                run()
    assert not (tmp_path / "task").exists()


def test_other_cpu_type_is_reported_once(cluster, open_queue, read_warnings):
    with open_queue(cluster, partial(dict, get_environment() | {"cpu": "arm64 m9"})) as task_queue:
        task_queue.map_tasks(abs, range(5))
    (warning,) = read_warnings()
    assert f"(cpu arm64 m9 instead of {get_environment()['cpu']})" in warning


def test_each_worker_thread_reuses_its_own_single_threaded_process(cluster, open_queue, tmp_path):
    with open_queue(cluster) as task_queue:
        results = task_queue.map_tasks(partial(dask_tasks.describe_process, tmp_path), range(9))
    indices, pids, thread_limits = zip(*results, strict=True)
    assert indices == tuple(range(9)) and set(thread_limits) == {"1"}
    assert len(set(pids) - {os.getpid()}) == 2


@pytest.mark.parametrize(("max_task_count", "expected_limit"), [(None, 2 * 2 + 2 * 4), (1, 1)])
def test_scheduler_holds_a_bounded_window_of_tasks(cluster, open_queue, monkeypatch, max_task_count, expected_limit):
    monkeypatch.setattr(dask_queue, "BATCH_SIZE", 4)
    task_counts = []

    class TaskCounter(SchedulerPlugin):
        def update_graph(self, scheduler, **_):
            task_counts.append(sum(task.state != "memory" for task in scheduler.tasks.values()))

    wait_until(lambda: not cluster.scheduler.tasks)
    monkeypatch.setitem(cluster.scheduler.plugins, "counter", TaskCounter())
    with open_queue(cluster, max_task_count=max_task_count) as task_queue:
        assert task_queue.map_tasks(abs, range(0, -30, -1)) == list(range(30))
        wait_until(lambda: not cluster.scheduler.tasks)  # no result stays on the cluster
    assert max(task_counts) <= expected_limit


@pytest.mark.parametrize("error", [OSError(errno.ESTALE, "Stale file handle"), MemoryError(), None], ids=repr)
def test_transient_failure_is_retried_and_its_progress_counts_once(cluster, open_queue, read_warnings, tmp_path, error):
    with open_queue(cluster) as task_queue:
        assert task_queue.map_tasks(partial(dask_tasks.fail_first_attempts, tmp_path, 1), [error]) == ["result"]
    assert open_queue.read_events() == [("done", "search", 5)]
    assert ["Retrying" in warning for warning in read_warnings()] == [True]


@pytest.mark.parametrize(
    ("error", "expected_type", "message", "attempt_count"),
    [
        (GlassworkError("photo.dng: is corrupt"), GlassworkError, "photo.dng: is corrupt", 1),
        (ZeroDivisionError("a bug"), ZeroDivisionError, "a bug", 1),
        (OSError(errno.ENOSPC, "No space", "shard.tar"), DiskFullError, "Dask worker .* shard.tar: No space", 1),
        (OSError(errno.EIO, "I/O error", "shard.tar"), UnavailableError, "shard.tar: I/O error.*failed 3 times", 3),
        (MemoryError(), WorkerFailedError, "ran out of memory.*failed 3 times", 3),
    ],
)
def test_permanent_failure_stops_the_job(cluster, open_queue, tmp_path, error, expected_type, message, attempt_count):
    with open_queue(cluster) as task_queue, pytest.raises(expected_type, match=message):
        task_queue.map_tasks(partial(dask_tasks.fail_first_attempts, tmp_path, 99), [error])
    assert len(list(tmp_path.iterdir())) == attempt_count


def test_running_task_reports_progress_and_is_cancelled_when_the_launcher_leaves(cluster, open_queue, tmp_path):
    def fail_after_progress():
        try:
            return wait_until(open_queue.read_events)
        finally:
            (tmp_path / "fail").touch()

    with ThreadPoolExecutor(1) as thread_pool, open_queue(cluster) as task_queue:
        progress = thread_pool.submit(fail_after_progress)
        with pytest.raises(GlassworkError, match="is corrupt"):
            task_queue.map_tasks(partial(dask_tasks.write_or_fail, tmp_path), [None, GlassworkError("is corrupt")])
    assert progress.result() == [("done", "render", 3)]
    wait_until(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())))
    assert not list((tmp_path / "out").iterdir())


def test_job_waits_for_its_first_worker(open_queue, read_warnings):
    with run_local_cluster(0) as cluster, ThreadPoolExecutor(1) as thread_pool, open_queue(cluster) as task_queue:
        task_queue.check_workers()
        results = thread_pool.submit(task_queue.map_tasks, abs, [-1, -2])
        wait_until(lambda: len(cluster.scheduler.tasks) == 2)  # an adaptive cluster starts workers for these
        cluster.scale(1)
        assert results.result(120) == [1, 2]
    assert read_warnings() == ["The Dask cluster has no workers; waiting for one to connect."]


def test_lost_scheduler_stops_the_job(open_queue):
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "2s"}),
        run_local_cluster(0) as cluster,
        ThreadPoolExecutor(1) as thread_pool,
        open_queue(cluster) as task_queue,
    ):
        results = thread_pool.submit(task_queue.map_tasks, abs, [-1])
        wait_until(lambda: cluster.scheduler.tasks)
        cluster.close()
        with pytest.raises(UnavailableError, match="scheduler disconnected"):
            results.result(120)


def test_idle_process_exits_and_frees_its_memory(cluster, open_queue, monkeypatch):
    monkeypatch.setattr(PROCESS_POOL, "idle_timeout", 0.1)
    with open_queue(cluster) as task_queue:
        (pid,) = task_queue.map_tasks(operator.call, [os.getpid])
    assert pid != os.getpid()
    wait_until(lambda: not psutil.pid_exists(pid))
