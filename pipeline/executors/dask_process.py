"""The subprocesses in which a Dask worker runs Glasswork's tasks: one for each of its busy threads.

A task cannot run in the worker's own thread. It would share one interpreter lock and one source cache with the other
threads, its native libraries would ignore the thread limits, and nothing could cancel it.
"""

from __future__ import annotations

import functools
import importlib.metadata
import pickle
import subprocess
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.config.versions import VERSIONS
from pipeline.core import events
from pipeline.core.errors import GlassworkError, create_error
from pipeline.core.worker_process import WorkerProcess, WorkerTimeoutError
from pipeline.storage.temporary import TemporaryDirectory

_POLL_SECONDS = 0.25
_EXIT_TIMEOUT_SECONDS = 5


@functools.cache
def get_version() -> str:
    """Return the package version and the result versions, all of which a launcher and its workers must share."""
    return f"{importlib.metadata.version('glasswork')} (results {VERSIONS.ingest}, {VERSIONS.search_and_render})"


def check_version(launcher_version: str) -> None:
    """Raise `GlassworkError` unless `launcher_version` is this process's. Other versions call this by its name."""
    if get_version() != launcher_version:
        raise GlassworkError(
            f"has Glasswork {get_version()}, but the launcher has {launcher_version}; install the same version on "
            "both, and restart the worker"
        )


def create_check_error(worker_name: str, error: BaseException) -> GlassworkError:
    """Return the error for a worker that raised `error` while it imported Glasswork or ran a check."""
    if isinstance(error, GlassworkError):
        return create_error(error.error_type, f"{worker_name} {error}")
    return GlassworkError(
        f"{worker_name} cannot run Glasswork ({type(error).__name__}: {error}); install Glasswork {get_version()} in "
        "its environment, and restart it in a directory that has no other module named `pipeline`"
    )


class TaskProcess:
    """A subprocess that calls pickled functions. Their results stay pickled, so the worker imports no stage."""

    def __init__(self) -> None:
        self.environment_by_check: dict[bytes, dict[str, str]] = {}  # the result of each worker check that it passed
        self._directory = TemporaryDirectory("dask")
        self._events_path = str(Path(self._directory.path, "events"))
        self._events_file = open(self._events_path, "w+b")  # noqa: SIM115 (`stop_process` closes it)
        self._worker_process = WorkerProcess(__name__, lease_path=self._events_path)

    def call_function(self, pickled_function: bytes, on_poll: Callable[[], None]) -> tuple[bool, bytes | Exception]:
        """Call a function without arguments. While it runs, call `on_poll` every `_POLL_SECONDS`.

        Returns:
            `(False, pickled result)`, or `(True, exception)` if the function raised one.

        Raises:
            WorkerExitError: If the process exits before it returns a result.
        """
        with suppress(WorkerTimeoutError):
            return self._worker_process.call_function(
                _call_pickled, pickled_function, self._events_path, timeout=_POLL_SECONDS
            )
        while True:
            on_poll()
            with suppress(WorkerTimeoutError):
                return self._worker_process.receive_result(_POLL_SECONDS)

    def read_done_counts(self) -> Counter[str]:
        """Return the number of items that were completed since the previous read, by stage."""
        done_counts = Counter[str]()
        for event, stage, value in events.read_new_events(self._events_file):
            if event == "done":
                done_counts[stage] += value
        return done_counts

    def is_running(self) -> bool:
        """Return whether the process has not exited."""
        return self._worker_process.process.poll() is None

    def stop_process(self) -> None:
        """End the process, which first deletes its partially written files."""
        self._events_file.close()
        self._directory.remove()
        with suppress(subprocess.TimeoutExpired):
            self._worker_process.process.wait(_EXIT_TIMEOUT_SECONDS)
        self._worker_process.kill_process()


class TaskProcessPool:
    """Reuses processes, and so their source caches. One that is idle for `idle_timeout` seconds is stopped.

    A worker outlives its jobs, and a launcher that is killed cannot request it to free their memory.
    """

    def __init__(self, idle_timeout: float) -> None:
        self.idle_timeout = idle_timeout
        self._timer_by_idle_process: dict[TaskProcess, threading.Timer] = {}
        self._lock = threading.Lock()

    @contextmanager
    def acquire_process(self) -> Iterator[TaskProcess]:
        """Yield an idle or new process. It is stopped if the `with` block raises, since its call may still run."""
        process = self._pop_idle_process() or TaskProcess()
        try:
            yield process
        except BaseException:
            process.stop_process()
            raise
        with self._lock:
            timer = threading.Timer(self.idle_timeout, self._stop_if_idle, [process])
            timer.daemon = True
            timer.start()
            self._timer_by_idle_process[process] = timer

    def _pop_idle_process(self) -> TaskProcess | None:
        with self._lock:
            while self._timer_by_idle_process:
                process, timer = self._timer_by_idle_process.popitem()
                timer.cancel()
                if process.is_running():
                    return process
                process.stop_process()
        return None

    def _stop_if_idle(self, process: TaskProcess) -> None:
        with self._lock:
            was_idle = self._timer_by_idle_process.pop(process, None) is not None
        if was_idle:
            process.stop_process()


def _call_pickled(pickled_function: bytes, events_path: str) -> bytes:
    events.redirect_events(events_path)
    return pickle.dumps(pickle.loads(pickled_function)())
