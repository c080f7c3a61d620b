"""A pool of decoder subprocesses. Decoders run native code on untrusted files; a crash or hang affects one file."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from pipeline.core.worker_process import WorkerExitError, WorkerProcess, WorkerTimeoutError


class DecoderCrashError(Exception):
    """The subprocess exited or timed out. The message completes the sentence "the decoder ..."."""


class DecoderPool:
    """Runs functions in long-lived subprocesses: one per concurrent call, replaced after a crash or timeout."""

    def __init__(self) -> None:
        self._idle_workers: list[WorkerProcess] = []
        # Responses would be interleaved if a forked process shared a worker's pipe with its parent.
        os.register_at_fork(after_in_child=self._idle_workers.clear)

    def run_function(self, timeout_seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, computed in a subprocess, or re-raise its exception.

        Raises:
            DecoderCrashError: If the call exceeds `timeout_seconds`, or the subprocess exits on both of two attempts.
        """
        for _ in range(2):  # retry once: the cause may be external, such as an out-of-memory kill
            try:
                has_raised, result = self._call_worker(timeout_seconds, function, arguments)
            except WorkerExitError:
                continue
            except WorkerTimeoutError:
                raise DecoderCrashError(f"timed out after {timeout_seconds:g} s") from None
            if has_raised:
                raise result
            return result
        raise DecoderCrashError("crashed")

    def shutdown(self) -> None:
        """Kill the idle subprocesses."""
        while self._idle_workers:
            self._idle_workers.pop().kill_process()

    def _call_worker(
        self, timeout_seconds: float, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> tuple[bool, Any]:
        """Return whether the call raised, and its exception or result."""
        try:
            worker = self._idle_workers.pop()
        except IndexError:
            worker = _start_worker(function)
        try:
            response = worker.call_function(function, *arguments, timeout=timeout_seconds)
        except BaseException:
            worker.kill_process()
            raise
        self._idle_workers.append(worker)
        return response


def _start_worker(function: Callable[..., Any]) -> WorkerProcess:
    """Start a subprocess and import the module of `function`, so that an import error is not attributed to a file."""
    worker = WorkerProcess(function.__module__)
    try:
        worker.call_function(callable, function)
    except WorkerExitError:
        raise RuntimeError("the decoder subprocess exited during startup; its error is printed above") from None
    return worker
