"""Builds a `Request` from a user's arguments, and runs it through an executor."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from colorproc.white_balance import WhiteBalancer, read_packaged_weights
from pipeline import storage
from pipeline.config.job import C5Weights, Job, JobSpec, RepairMode, RuntimeContext
from pipeline.config.settings import Settings
from pipeline.core.errors import GlassworkError, WorkerFailedError
from pipeline.core.log import enable_console_logging, logger
from pipeline.executors.base import Executor
from pipeline.executors.factory import create_executor
from pipeline.kinds import get_kind
from pipeline.planning import disk_space
from pipeline.planning.append import get_size_settings
from pipeline.planning.configure import build_settings
from pipeline.planning.fingerprint import compute_digests
from pipeline.planning.lock import hold_output_lock
from pipeline.planning.tasks import Request, Task, plan_tasks, prepare_output_directory
from pipeline.shards.layout import CACHE, CUSTOM_C5, PINNED_SPLITS, SOURCES
from pipeline.shards.manifest import Dataset
from pipeline.sources.groups.pinned_splits import read_pins
from pipeline.sources.listing.discover import list_sources
from pipeline.sources.listing.expand import parse_source
from pipeline.storage import Location
from pipeline.storage.tree import to_url


def generate(
    sources: Location | Sequence[Location],
    out: Location,
    *,
    settings: Settings | Mapping[str, Any] | None = None,
    config: Location | None = None,
    preset: str | None = None,
    ablate: Sequence[str] = (),
    workers: int | None = None,
    cache: Location | None = None,
    c5: Location | None = None,
    decode_seconds: float = 300,
    runner: str | None = None,
    scheduler: str | None = None,
    beam_flags: Sequence[str] = (),
    **options: Any,
) -> Dataset | None:
    """Create, resume, repair or append to a dataset, as `glasswork generate` does with the options of the same names.

    Progress is logged at INFO level to the `glasswork` logger, which writes to the console unless it already has a
    handler. `logging.getLogger("glasswork").setLevel(logging.WARNING)` silences it.

    Args:
        sources: Directories of photos, downloaded datasets or CSV manifests.
        out: The output directory, as a local path or a file://, gs:// or s3:// URL.
        settings: A `glasswork.Settings`, or values by their dotted names as in `--set`.
        config: A TOML file of settings.
        preset: The name of a preset, such as "paper".
        ablate: The physical effects to disable.
        workers: The number of cores. None uses all local cores, all of a Dask cluster, or Dataflow's autoscaling.
        cache: The directory for decoded sources. The default is `cache` in the output directory.
        c5: An ONNX file that replaces the packaged white-balance model.
        decode_seconds: The timeout for decoding one file.
        runner: "dask", or the name of a Beam runner. By default, the job runs on this machine.
        scheduler: The address of a Dask scheduler, such as "tcp://HOST:8786". It implies `runner="dask"`.
        beam_flags: Beam's command-line flags, such as "--runner=DataflowRunner".
        **options: Settings such as `samples`, `candidates`, `sizes`, `seed`, `kind` and `codec`.

    Returns:
        The dataset, or None if `beam_flags` request a dry run or a template.

    Raises:
        GlassworkError: For any error that the user can correct, such as an invalid setting or unusable sources.

    >>> import glasswork
    >>> dataset = glasswork.generate(["photos"], out="out/mine", samples=20, sizes=[256], workers=1)
    >>> dataset.count()
    20
    """
    enable_console_logging()
    flags = [f"--{name}={value}" for name, value in (("runner", runner), ("scheduler", scheduler)) if value is not None]
    executor, extra_arguments = create_executor([*flags, *beam_flags], workers)
    if extra_arguments:
        raise GlassworkError(f"beam_flags: {extra_arguments[0]} is not a flag")
    request = create_generate_request(
        sources,
        out,
        settings=settings,
        config=config,
        preset=preset,
        ablate=ablate,
        cache=cache,
        c5=c5,
        decode_seconds=decode_seconds,
        **options,
    )
    return run_request(request, executor)


def create_generate_request(
    sources: Location | Sequence[Location],
    out: Location,
    *,
    settings: Settings | Mapping[str, Any] | None = None,
    config: Location | None = None,
    preset: str | None = None,
    ablate: Sequence[str] = (),
    cache: Location | None = None,
    c5: Location | None = None,
    decode_seconds: float | None = RuntimeContext.decode_timeout,
    **options: Any,
) -> Request:
    """Validate the arguments of `generate` that have the same names, list the sources, and return the request."""
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    if isinstance(settings, Settings):
        settings = {"kind": settings.kind} | settings.model_dump(exclude_unset=True)
    settings = build_settings(options, settings or {}, config, preset, ablate)
    return create_source_request([os.fspath(source) for source in sources], out, settings, cache, c5, decode_seconds)


def create_source_request(
    sources: Sequence[str],
    output_directory: Location,
    settings: Settings,
    cache: Location | None = None,
    c5: Location | None = None,
    decode_timeout: float | None = RuntimeContext.decode_timeout,
) -> Request:
    """List the files of `sources`, and return the request to generate a dataset from them.

    Args:
        sources: The SOURCE arguments of `glasswork generate`.
        cache: The cache directory. The default is inside `output_directory`.
        c5: An ONNX file that replaces the packaged white-balance model.
        decode_timeout: Seconds allowed for each file. None decodes in the calling process.

    Raises:
        GlassworkError: If `sources` is empty, or `c5` is invalid or unused by `settings.kind`.
    """
    if not sources:
        raise GlassworkError("Expected at least one SOURCE: a photo directory, a downloaded dataset or a CSV manifest")
    if c5 and not get_kind(settings.kind).uses_c5:
        raise GlassworkError(f"--c5 has no effect on kind = {settings.kind}")
    output_directory, listing = storage.resolve_url(output_directory), list_sources(sources, settings.sources.pictures)
    inputs = {CUSTOM_C5: _read_c5_weights(c5)} if c5 else {}
    if settings.splits.pinned:
        inputs[PINNED_SPLITS] = read_pins(storage.resolve_url(settings.splits.pinned))
    c5_sha256 = hashlib.sha256(inputs.get(CUSTOM_C5) or read_packaged_weights()).hexdigest()
    cache = storage.resolve_url(cache) if cache else storage.join_url(output_directory, CACHE)
    source_arguments = sorted(
        {f"{source.scene}=" * bool(source.scene) + to_url(source.path_parts) for source in map(parse_source, sources)}
    )
    c5_weights = C5Weights(c5_sha256, bool(c5), storage.resolve_url(c5) if c5 else None)
    spec = JobSpec(output_directory, settings, listing.roots, cache, tuple(source_arguments), c5_weights)
    job = Job(replace(spec, digests=compute_digests(listing.files, inputs)), context=RuntimeContext(decode_timeout))
    return Request(job, listing.files, inputs)


def create_recipe_request(recipe_job: Job, output_directory: str, settings: Settings) -> Request:
    """Return the request to render the recipes of the dataset of `recipe_job`, without a search."""
    job = Job(recipe_job.spec).replace_spec(output_directory=storage.resolve_url(output_directory), settings=settings)
    if job.directory == recipe_job.directory:
        raise GlassworkError(f"{output_directory}: --out must differ from the input dataset's directory")
    names = [SOURCES, CUSTOM_C5] if recipe_job.spec.c5.is_custom else [SOURCES]
    inputs = {name: storage.read(recipe_job.get_url(name)) for name in names}
    return Request(
        job.replace_spec(recipe_dataset=recipe_job.directory, digests=compute_digests((), inputs)), (), inputs
    )


def run_request(request: Request, executor: Executor) -> Dataset | None:
    """Create, resume, repair or append to the requested dataset.

    Returns:
        The dataset, or None after a dry run or after writing a template.
    """
    job = request.job
    executor.validate_job(job)
    # Plan before locking, so that nothing is written to a complete dataset (it may be read-only) or a rejected one.
    pending_tasks = plan_tasks(request, executor.beam_flags)
    if not pending_tasks:
        dataset = Dataset.open(job.directory)
        if any(dataset.settings[name] != value for name, value in get_size_settings(job.settings).items()):
            logger.info("%s already has at least the requested size, and is unchanged.", job.directory)
        return dataset
    executor.run_preflight(request, pending_tasks)
    if executor.is_dry_run:
        return None
    if executor.follow_active_job(job, pending_tasks):
        if plan_tasks(request, executor.beam_flags):
            raise WorkerFailedError(f"{job.directory}: the finished job left work pending; run the command again")
        return Dataset.open(job.directory)
    with hold_output_lock(job, partial(executor.is_job_active, job)):
        for task in plan_tasks(request, executor.beam_flags):
            if not _run_task(task, request, executor):
                return None
    return Dataset.open(job.directory)


def repair_files(job: Job, paths: Sequence[str], executor: Executor) -> None:
    """Rebuild the files at `paths`, which are relative to the directory of the complete dataset of `job`.

    Raises:
        IncompleteRepairError: If some shards cannot be rebuilt. The other files have been repaired.
    """
    job = replace(job, mode=RepairMode())
    with hold_output_lock(job, partial(executor.is_job_active, job)):
        _run_task(Task(job, repair_paths=tuple(paths)), Request(job), executor)


def prepare_task(task: Task, request: Request) -> None:
    """Log `task`, check the disk space, and write its inputs to the output directory, whose lock the caller holds."""
    if isinstance(task.job.mode, RepairMode):
        logger.info(
            "Rebuilding %s missing or corrupt file(s), such as %s.", f"{len(task.repair_paths):,}", task.repair_paths[0]
        )
    else:
        disk_space.check_disk_space_at_launch(task.job)
    if task.job.append_index:
        detail = ", replacing an unfinished append of a different size" if task.replaces_run else ""
        logger.info("Appending to %s%s.", task.job.directory, detail)
    prepare_output_directory(task, request)


def _run_task(task: Task, request: Request, executor: Executor) -> bool:
    prepare_task(task, request)
    return executor.run_job(task.job)


def _read_c5_weights(url: Location) -> bytes:
    """Return the bytes of the ONNX model at `url`, or raise `GlassworkError` if it cannot be loaded."""
    weights = storage.read(storage.resolve_url(url))
    try:
        WhiteBalancer(weights)
    except ValueError as error:
        raise GlassworkError(f"{url}: {error}") from error
    return weights
