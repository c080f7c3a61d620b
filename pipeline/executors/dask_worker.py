"""The function that a Dask worker's thread runs for each task. It supervises a subprocess, which does the work."""

from __future__ import annotations

import pickle
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from distributed import Reschedule, get_worker
from distributed.worker import WORKER_ANY_RUNNING

from pipeline.core.worker_process import WorkerExitError
from pipeline.executors.dask_process import TaskProcessPool, check_version, create_check_error

PROGRESS_TOPIC = "glasswork-progress"  # each event is a task's key and its `TaskReport.done_counts` so far
PROCESS_POOL = TaskProcessPool(idle_timeout=30)
_PROGRESS_INTERVAL_SECONDS = 1


@dataclass
class TaskReport:
    """The outcome of one attempt at a task."""

    worker_address: str
    environment: dict[str, str] = field(default_factory=dict)  # the worker's CPU and library versions
    done_counts: Counter[str] = field(default_factory=Counter)  # the number of completed items, by stage
    pickled_result: bytes = b""
    error: Exception | None = None


def run_task(launcher_version: str, pickled_check: bytes, pickled_function: bytes) -> TaskReport:
    """Call a function in a subprocess that has passed the job's worker check. Neither function takes arguments.

    The subprocess is stopped if the task is cancelled, which happens whenever the launcher disconnects.

    Raises:
        GlassworkError: If this worker has a version other than `launcher_version`.
    """
    check_version(launcher_version)
    worker = get_worker()
    key, report = worker.get_current_task(), TaskReport(worker.address)
    progress_time = time.monotonic()

    def supervise_task() -> None:
        nonlocal progress_time
        if worker.status not in WORKER_ANY_RUNNING or worker.state.tasks[key].state == "cancelled":
            raise Reschedule  # Dask ignores this for a cancelled task
        if time.monotonic() > progress_time + _PROGRESS_INTERVAL_SECONDS and (counts := process.read_done_counts()):
            report.done_counts += counts
            worker.log_event(PROGRESS_TOPIC, [key, dict(report.done_counts)])
            progress_time = time.monotonic()

    result: Any
    try:
        with PROCESS_POOL.acquire_process() as process:
            if pickled_check not in process.environment_by_check:
                has_failed, result = process.call_function(pickled_check, supervise_task)
                if has_failed:
                    return TaskReport(worker.address, error=create_check_error(f"Dask worker {worker.address}", result))
                process.environment_by_check[pickled_check] = pickle.loads(result)
            report.environment = process.environment_by_check[pickled_check]
            has_failed, result = process.call_function(pickled_function, supervise_task)
            report.done_counts += process.read_done_counts()
    except (WorkerExitError, OSError) as error:
        has_failed, result = True, error
    if has_failed:
        report.error = result
    else:
        report.pickled_result = result
    return report
