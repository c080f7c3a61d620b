"""Chooses the executor from command-line arguments. Beam and Dask are imported only if a flag needs them."""

from __future__ import annotations

import argparse
import importlib.util
import pkgutil
from collections.abc import Collection, Sequence

from pipeline.core.errors import GlassworkError
from pipeline.core.options import create_conflict_error
from pipeline.executors.base import Executor
from pipeline.executors.local import LocalExecutor

# Beam's own DirectRunner would download Prism, and switch to another engine if that failed.
_DIRECT_RUNNER_NAMES = ("", "direct", "fnapi", "bundlebaseddirect", "switchingdirect")
_DEFAULT_BEAM_EXECUTOR = "pipeline.executors.beam:BeamExecutor"
_EXECUTORS_BY_RUNNER_NAME = {
    **dict.fromkeys(_DIRECT_RUNNER_NAMES, "pipeline.executors.beam_direct:BeamDirectExecutor"),
    "dataflow": "pipeline.executors.dataflow:DataflowExecutor",
}


def create_executor(
    arguments: Sequence[str], worker_count: int | None, command_options: Collection[str] = ()
) -> tuple[Executor, list[str]]:
    """Parse the Beam or Dask flags among `arguments`, and return their executor and the remaining arguments.

    Args:
        command_options: The command's own option names, which are suggested for a mistyped flag.

    Raises:
        GlassworkError: If a flag is unknown or repeated, or names an unsupported runner.
    """
    if not any(argument.startswith("-") for argument in arguments):
        return LocalExecutor(worker_count), list(arguments)
    runner_names, scheduler_addresses, remaining_arguments = _parse_dask_flags(arguments)
    if scheduler_addresses or "dask" in map(_normalize_runner_name, runner_names):
        executor = _create_dask_executor(runner_names, scheduler_addresses, worker_count)
        if flag := next((argument for argument in remaining_arguments if argument.startswith("-")), None):
            raise GlassworkError(f"{flag} is not a flag of this command, and --runner dask takes no Beam flags")
        return executor, remaining_arguments
    from pipeline.executors.beam_flags import split_arguments

    flags, options, remaining_arguments = split_arguments(arguments, command_options)
    runner_name = _normalize_runner_name(options["runner"] or "")
    executor_class = pkgutil.resolve_name(_EXECUTORS_BY_RUNNER_NAME.get(runner_name, _DEFAULT_BEAM_EXECUTOR))
    return executor_class(worker_count, flags, options), remaining_arguments


def _normalize_runner_name(name: str) -> str:
    return name.rpartition(".")[2].lower().removesuffix("runner")


def _parse_dask_flags(arguments: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """Return the values of `--runner`, the values of `--scheduler`, and the remaining arguments."""
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False, exit_on_error=False)
    for name in ("--runner", "--scheduler"):
        parser.add_argument(name, action="append", default=[])
    try:
        flags, remaining_arguments = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise GlassworkError(str(error)) from error
    return flags.runner, flags.scheduler, remaining_arguments


def _create_dask_executor(runner_names: Sequence[str], addresses: Sequence[str], worker_count: int | None) -> Executor:
    for name in runner_names:
        if _normalize_runner_name(name) != "dask":
            raise create_conflict_error(f"--runner {name}", "--scheduler" if addresses else "--runner dask")
        if name.lower() != "dask":
            raise GlassworkError(
                f"--runner {name}: Beam's DaskRunner runs tasks serially, and can drop parts of a graph without an "
                "error; use --runner dask --scheduler tcp://HOST:8786"
            )
    if not addresses or not addresses[0]:
        raise GlassworkError("--runner dask needs the address of a Dask scheduler; add --scheduler tcp://HOST:8786")
    if other_addresses := [address for address in addresses if address != addresses[0]]:
        raise create_conflict_error(f"--scheduler {addresses[0]}", f"--scheduler {other_addresses[0]}")
    if not importlib.util.find_spec("distributed"):
        raise GlassworkError(
            "--runner dask needs the `distributed` package; install Glasswork with its dask extra, "
            "`pip install -e '.[dask]'`, on this machine and on every worker"
        )
    from pipeline.executors.dask import DaskExecutor

    return DaskExecutor(worker_count, ("--runner", "dask", "--scheduler", addresses[0]), scheduler_address=addresses[0])
