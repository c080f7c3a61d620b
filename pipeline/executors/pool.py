"""A pool of local worker processes, each of which takes the next task when it is idle.

The calling process is also a worker. Its imports are already loaded, so a small job can finish before the others start.
"""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from typing import Any

from pipeline.core.errors import WorkerFailedError
from pipeline.core.worker_process import WorkerExitError, WorkerProcess
from pipeline.storage.temporary import TemporaryDirectory

WORKER_EXIT_MESSAGE = "A worker died, most likely because memory ran out; run again with fewer --workers to resume"
MapFunction = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]


@contextmanager
def open_process_pool(worker_count: int, preload_module: str, start_delay_seconds: float = 0) -> Iterator[MapFunction]:
    """Yield a function that maps over a sequence in `worker_count` processes, and returns the results in order.

    Subprocesses start on demand, import `preload_module`, and are killed when the context exits. If a task fails, the
    function raises its exception as soon as the calling process has finished its current task.

    Args:
        start_delay_seconds: No subprocess starts until one call of the function has run for this long.
    """
    if worker_count == 1:
        yield lambda function, items: list(map(function, items))
        return
    processes: dict[int, WorkerProcess] = {}  # by the ID of the thread that calls each
    failures: list[Exception] = []
    start_event = threading.Event()
    exit_event = threading.Event()

    def start_process() -> None:
        start_event.wait()
        if exit_event.is_set():
            return
        process = processes[threading.get_ident()] = WorkerProcess(preload_module, lease_file.name)
        with suppress(WorkerExitError):  # the first task reports the exit
            process.call_function(int)  # wait for the imports, so that tasks go to workers that are ready

    def call_in_worker(function: Callable[[Any], Any], item: Any) -> Any:
        if failures:
            raise failures[0]
        try:
            has_failed, result = processes[threading.get_ident()].call_function(function, item)
        except WorkerExitError:
            has_failed, result = True, WorkerFailedError(WORKER_EXIT_MESSAGE)
        if has_failed:
            failures.append(result)
            raise result
        return result

    def map_tasks(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        start_timer = threading.Timer(start_delay_seconds, start_event.set)
        start_timer.start()
        try:
            return run_tasks(function, items)
        finally:
            start_timer.cancel()

    def run_tasks(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        futures = {
            index: thread_pool.submit(call_in_worker, function, item) for index, item in enumerate(items) if index
        }
        index_by_future: dict[Future[Any], int] = {}
        results = {}
        for index, item in enumerate(items):
            if failures:
                raise failures[0]
            if index == 0 or futures[index].cancel():
                results[index] = function(item)
            else:
                index_by_future[futures[index]] = index
        for future in as_completed(index_by_future):
            results[index_by_future[future]] = future.result()
        return [results[index] for index in range(len(items))]

    thread_pool = ThreadPoolExecutor(worker_count - 1, initializer=start_process)
    try:
        with TemporaryDirectory("workers") as directory, tempfile.NamedTemporaryFile(dir=directory) as lease_file:
            yield map_tasks
    finally:
        exit_event.set()
        start_event.set()
        thread_pool.shutdown(cancel_futures=True)  # a busy worker exits, because `lease_file` has been deleted
        for process in processes.values():
            process.kill_process()
