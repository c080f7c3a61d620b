"""A subprocess that runs function calls for its parent, and exits when the parent does."""

from __future__ import annotations

import importlib
import os
import pickle
import socket
import struct
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import numpy as np

from pipeline.core.process import (
    SINGLE_THREAD_ENVIRONMENT,
    configure_allocator,
    configure_garbage_collector,
    exit_with_parent,
)


class WorkerExitError(Exception):
    """The worker process exited before it returned a result."""


class WorkerTimeoutError(Exception):
    """The worker process did not return a result within the timeout, and is still running."""


class WorkerProcess:
    """A new Python interpreter that runs one function call at a time.

    It is not forked, because a forked process can deadlock in OpenMP. It does not use `multiprocessing`, which would
    import the parent's main module.
    """

    def __init__(self, module_name: str, lease_path: str = os.sep) -> None:
        """Start the process.

        Args:
            module_name: A module that the process imports before its first call.
            lease_path: If this file is deleted, the process deletes its partially written files and exits.
        """
        self._connection, child_connection = socket.socketpair()
        with child_connection:
            command = [
                sys.executable,
                "-P",
                "-m",
                __name__,
                str(child_connection.fileno()),
                str(os.getpid()),
                lease_path,
                module_name,
            ]
            environment = (
                os.environ | SINGLE_THREAD_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
            )
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                pass_fds=[child_connection.fileno()],
                env=environment,
                start_new_session=True,
            )

    def call_function(
        self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None
    ) -> tuple[bool, Any]:
        """Call `function(*arguments)` in the worker process. The function and its arguments must be picklable.

        Returns:
            `(False, result)`, or `(True, exception)` if the function raised one.

        Raises:
            WorkerTimeoutError: If there is no result after `timeout` seconds.
            WorkerExitError: If the process exits before it returns a result.
        """
        try:
            _send_message(self._connection, (function, arguments))
        except ConnectionError:
            raise WorkerExitError from None
        return self.receive_result(timeout)

    def receive_result(self, timeout: float | None) -> tuple[bool, Any]:
        """Wait for the current call's result, and return or raise as `call_function` does, even after a timeout."""
        try:
            if timeout is not None and not wait([self._connection], timeout):
                raise WorkerTimeoutError
            return _receive_message(self._connection)
        except (EOFError, ConnectionError):
            raise WorkerExitError from None

    def kill_process(self) -> None:
        """Kill the process, wait for it to exit, and close the connection."""
        self.process.kill()
        self.process.wait()
        self._connection.close()


def _send_message(connection: socket.socket, message: Any) -> None:
    """Send the buffer count, the buffer lengths, the pickle, and then its arrays out of band to avoid copying them."""
    arrays: list[pickle.PickleBuffer] = []
    buffers = [memoryview(pickle.dumps(message, 5, buffer_callback=arrays.append)), *(array.raw() for array in arrays)]
    connection.sendall(struct.pack(f"{len(buffers) + 1}q", len(buffers), *map(len, buffers)))
    for buffer in buffers:
        connection.sendall(buffer)


def _receive_message(connection: socket.socket) -> Any:
    """Receive one message from `_send_message`. Raise `EOFError` if the connection closes first."""

    def receive_bytes(byte_count: int) -> memoryview:
        buffer = unfilled_view = np.empty(byte_count, np.uint8).data
        while unfilled_view:
            if not (received_count := connection.recv_into(unfilled_view, 0, socket.MSG_WAITALL)):
                raise EOFError
            unfilled_view = unfilled_view[received_count:]
        return buffer

    (buffer_count,) = struct.unpack("q", receive_bytes(8))
    message, *arrays = map(receive_bytes, struct.unpack(f"{buffer_count}q", receive_bytes(8 * buffer_count)))
    return pickle.loads(message, buffers=arrays)


def _serve_calls(connection: socket.socket) -> None:
    """Run each call from the parent and send back its result or exception, until the connection closes."""
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments = _receive_message(connection)
            try:
                _send_message(connection, (False, function(*arguments)))
            except Exception as error:
                error.add_note(traceback.format_exc())
                _send_message(connection, (True, error))


if __name__ == "__main__":
    descriptor, parent_pid, lease_path, module_name = sys.argv[1:]
    configure_garbage_collector()
    configure_allocator()
    exit_with_parent(int(parent_pid), lease_path)
    importlib.import_module(module_name)
    _serve_calls(socket.socket(fileno=int(descriptor)))
