"""Shared benchmark code: measured subprocesses, test corpora and the baseline implementation. Linux only.

`GLASSWORK_TEST_DATA` is the directory that contains the baseline, `make_views.py` and the panoramas.
"""

from __future__ import annotations

import argparse
import csv
import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import cv2

from pipeline.core.process import SINGLE_THREAD_ENVIRONMENT

_SET_CHILD_SUBREAPER = 36
ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class CommandResult:
    """The resource usage and the output of a command."""

    cpu_seconds: float  # summed over every process that the command started
    wall_seconds: float
    peak_mb: float  # peak resident memory of the largest of those processes
    output: str  # stdout and stderr


def get_test_data_directory() -> Path:
    """Return the directory that `GLASSWORK_TEST_DATA` specifies. Exit if the variable is not set."""
    if "GLASSWORK_TEST_DATA" not in os.environ:
        sys.exit("GLASSWORK_TEST_DATA is not set. Set it to the directory that contains baseline/, tools/ and corpus/")
    return Path(os.environ["GLASSWORK_TEST_DATA"]).resolve()


def run_python(*arguments: object) -> CommandResult:
    """Run Python with `arguments`, with numerical libraries limited to one thread. Exit if the command fails.

    This process becomes a subreaper, so that the CPU time of processes that outlive the command is counted too.
    """
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)
    command, start_time = [sys.executable, *map(str, arguments)], time.perf_counter()
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | SINGLE_THREAD_ENVIRONMENT
    )
    output = process.stdout.read() if process.stdout else ""
    _, status, usage = os.wait4(process.pid, 0)
    wall_seconds, usages = time.perf_counter() - start_time, [usage]
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{output}")
    time.sleep(0.3)
    with suppress(ChildProcessError):
        while (orphan := os.wait4(-1, os.WNOHANG))[0]:
            usages.append(orphan[2])
    return CommandResult(
        sum(usage.ru_utime + usage.ru_stime for usage in usages),
        wall_seconds,
        max(usage.ru_maxrss for usage in usages) / 1024,
        output,
    )


def call_in_subprocess(function: Callable[..., ResultT], *arguments: object) -> ResultT:
    """Call `function` in another process, so that this process stays small.

    A command inherits the peak memory of the process that starts it, which would distort `CommandResult.peak_mb`.
    """
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def run_glasswork(*arguments: object) -> CommandResult:
    """Run the `glasswork` command with `arguments`. Exit if it fails."""
    return run_python("-m", "pipeline", *arguments)


def run_time_sliced(commands: Sequence[Sequence[object]], slice_seconds: Sequence[float]) -> list[float]:
    """Run `glasswork` commands in round-robin time slices, and return the wall seconds that each one used.

    Variations in machine speed affect the commands equally only if they finish together, so a slower command needs a
    larger entry in `slice_seconds`.
    """
    processes, wall_seconds = {}, [0.0] * len(commands)
    for index, arguments in enumerate(commands):
        command = [sys.executable, "-m", "pipeline", *map(str, arguments)]
        processes[index] = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _signal_process_tree(processes[index].pid, signal.SIGSTOP)
    while processes:
        for index, process in list(processes.items()):
            start_time = time.perf_counter()
            _signal_process_tree(process.pid, signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                if process.wait(slice_seconds[index]):
                    sys.exit(f"{process.args!r} failed with exit status {process.returncode}")
                del processes[index]
            _signal_process_tree(process.pid, signal.SIGSTOP)
            wall_seconds[index] += time.perf_counter() - start_time
    return wall_seconds


def _signal_process_tree(pid: int, signal_number: int) -> None:
    """Send a signal to process `pid` and its descendants."""
    with suppress(ProcessLookupError, FileNotFoundError):
        os.kill(pid, signal_number)
        for children_path in Path(f"/proc/{pid}/task").glob("*/children"):
            for child_pid in children_path.read_text().split():
                _signal_process_tree(int(child_pid), signal_number)


def measure_baseline_ms(stage: str, size: int = 256) -> float:
    """Return the baseline's CPU milliseconds per item for `stage` ("search" or "render") at `size` pixels."""
    result = run_python(
        get_test_data_directory() / "baseline" / "plain.py", "--stage", stage, "--size", size, "--seconds", 4
    )
    return json.loads(result.output.splitlines()[-1])["cpu_ms_each"]


def generate_views(
    directory: Path, view_count: int = 6, width: int = 768, seed: int = 0, panorama_directory: Path | None = None
) -> Path:
    """Write `view_count` simulated DNGs of each panorama to `directory`, unless they already exist.

    Returns:
        The path of their manifest, which includes the ground-truth pose.
    """
    if not (directory / "truth.csv").exists():
        input_directory = panorama_directory or get_test_data_directory() / "corpus" / "panoramas"
        script = get_test_data_directory() / "tools" / "make_views.py"
        run_python(script, input_directory, directory, "--views", view_count, "--width", width, "--seed", seed)
    return directory / "truth.csv"


def write_mixed_manifest(view_manifest: Path, panorama_fraction: float) -> tuple[Path, float]:
    """Write a copy of `view_manifest` that also lists the indoor panoramas.

    The panoramas are upscaled to the mip level at which a large panorama is viewed, so that their search cost is equal.

    Returns:
        The new manifest, and the `sources.panorama_weight` that gives the panoramas `panorama_fraction` of the indoor
        draws.
    """
    with open(view_manifest, newline="") as file:
        rows = list(csv.DictReader(file))
    indoor_photo_count = sum(row["scene"] == "indoor" for row in rows)
    panorama_paths = sorted((get_test_data_directory() / "corpus" / "panoramas" / "indoor").glob("*.hdr"))
    for path in panorama_paths:
        upscaled = cv2.resize(cv2.imread(str(path), cv2.IMREAD_UNCHANGED), (4096, 2048))
        cv2.imwrite(str(view_manifest.with_name(path.name)), upscaled)
        rows.append({"path": path.name, "scene": "indoor", "group": path.stem})
    with open(mixed_manifest := view_manifest.with_name("with-panoramas.csv"), "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    weight = panorama_fraction / (1 - panorama_fraction) * indoor_photo_count / len(panorama_paths)
    return mixed_manifest, round(weight, 2)


def format_markdown_table(header: list[str], rows: list[list[str]]) -> str:
    """Format `header` and `rows` as a Markdown table."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def run_parts(
    benchmark_class: Callable[..., object],
    default_parts: str,
    header: list[str],
    parser: argparse.ArgumentParser | None = None,
) -> None:
    """Run the parts of a benchmark that `--only` selects, and print their rows as one table.

    Args:
        benchmark_class: Takes a scratch directory for reusable corpora and a temporary output directory. Its method
            `measure_PART` yields the table rows of PART.
        default_parts: All part names, separated by commas.
        header: The column titles.
        parser: Declares further options, which `benchmark_class` receives as keyword arguments.
    """
    parser = parser or argparse.ArgumentParser()
    parser.add_argument("--only", default=default_parts, help=f"a comma-separated subset of {default_parts}")
    parser.add_argument("--scratch", type=Path, help="a directory that keeps the generated corpora between runs")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory(dir=options.scratch) as output_directory:
        own_options = {name: value for name, value in vars(options).items() if name not in ("only", "scratch")}
        benchmark = benchmark_class(options.scratch or Path(output_directory), Path(output_directory), **own_options)
        for part in options.only.split(","):
            for row in getattr(benchmark, f"measure_{part}")():
                print(*row, sep=" | ", file=sys.stderr)
                rows.append(row)
    print(format_markdown_table(header, rows))
