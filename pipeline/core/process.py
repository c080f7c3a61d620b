"""Process-wide configuration: thread limits, garbage collection, the allocator, and exiting with the parent."""

from __future__ import annotations

import atexit
import ctypes
import functools
import gc
import os
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

# One process runs on each core, so libraries must not start thread pools. They read these variables on import.
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")
_GC_THRESHOLD = 50_000  # allocations between garbage collections
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h
partial_files: set[Path] = set()  # temporary files of writes in progress, which `exit_immediately` deletes


def configure_garbage_collector() -> None:
    """Collect garbage less often, and not at exit. Call this only from a program's entry point.

    By default, Python spends about a second of start-up and shutdown scanning the objects of imported libraries.
    """
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)


def exit_immediately(status: int) -> NoReturn:
    """Delete partially written files and exit with `status`, from any thread and without joining the others."""
    for path in list(partial_files):
        path.unlink(missing_ok=True)
    os._exit(status)


@functools.cache
def retain_freed_memory() -> None:
    """Make glibc's allocator keep up to 256 MiB of freed memory for reuse. This has no effect outside Linux.

    By default it returns each image buffer to the kernel, so the next image incurs a page fault for every 4 kB.
    """
    # 64 MiB fits the sampled mip level of a wide panorama, but an older glibc rejects it and keeps 32 MiB.
    for option, value in ((_M_TRIM_THRESHOLD, 256 << 20), (_M_MMAP_THRESHOLD, 32 << 20), (_M_MMAP_THRESHOLD, 64 << 20)):
        _set_allocator_option(option, value)


@functools.cache
def configure_allocator() -> None:
    """Call `retain_freed_memory`, and make all threads share one heap. Call this only in Glasswork's own processes."""
    retain_freed_memory()
    _set_allocator_option(_M_ARENA_MAX, 1)


def _set_allocator_option(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(option, value)


def exit_with_parent(parent_pid: int, lease_path: str) -> None:
    """Start a thread that exits this process when `parent_pid` terminates or the file `lease_path` is deleted."""

    def watch_parent() -> None:
        while os.getppid() == parent_pid and os.path.exists(lease_path):
            time.sleep(0.2)
        exit_immediately(1)

    threading.Thread(target=watch_parent, daemon=True).start()


def get_core_count() -> int:
    """Return the number of CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
