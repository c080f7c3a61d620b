"""Determines the work that remains in an output directory: generate, repair, append, or nothing."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pipeline import storage
from pipeline.config.job import Job, RepairMode
from pipeline.config.versions import PREVIOUS_SEARCH_AND_RENDER
from pipeline.core.errors import GlassworkError
from pipeline.planning import append
from pipeline.planning.configure import to_cli_options
from pipeline.planning.fingerprint import SIZE_SETTINGS, FingerprintDiff, JobFingerprint
from pipeline.search.units import WorkUnit, list_dataset_units
from pipeline.shards import integrity
from pipeline.shards.layout import (
    ABORT_MARKER,
    CACHE,
    CARD,
    CUSTOM_C5,
    DATASET_FILE,
    FINGERPRINT_FILE,
    INDEX,
    LISTING,
    PINNED_SPLITS,
    PLAN,
    RECIPES,
    REPORT,
    SOURCES,
    WORK,
)
from pipeline.shards.manifest import Dataset
from pipeline.sources.listing.listed_file import ListedFile
from pipeline.storage import serialization

_RESERVED_NAMES = {SOURCES, RECIPES, INDEX, CUSTOM_C5, CARD, REPORT, WORK}
_SELECTION_FILES = re.compile(rf"{WORK}/({PLAN}|(ranked|chosen)/\d+\.parquet)")
_SEARCH_FILES = re.compile(rf"{SOURCES}|{PINNED_SPLITS}|{RECIPES}/{WorkUnit.PATTERN.pattern}")


@dataclass(frozen=True)
class Request:
    """A job together with its listed source files and auxiliary inputs."""

    job: Job
    files: Sequence[ListedFile] = ()
    inputs: Mapping[str, bytes] = field(default_factory=dict)  # small files to copy to the output directory


@dataclass(frozen=True)
class Task:
    """One run of a job's phases, and the files to delete or repair for it."""

    job: Job
    replaces_run: bool = False  # whether it replaces an unfinished run with different settings
    stale_patterns: tuple[re.Pattern[str], ...] = ()  # the files of that run to delete
    repair_paths: tuple[str, ...] = ()  # the missing or corrupt files


def plan_tasks(request: Request, beam_flags: Sequence[str] = ()) -> list[Task]:
    """Return the tasks that `request` still requires, in order, without writing anything.

    Args:
        beam_flags: The flags to include in a command that an error message suggests.

    Raises:
        GlassworkError: If the run would mix two datasets or overwrite a user's file.
    """
    job = request.job
    if storage.file_exists(job.directory):
        raise GlassworkError(f"{job.directory}: expected a directory for --out, found a file")
    if storage.file_exists(job.get_url(DATASET_FILE)):
        return _plan_repair_and_append(request, Dataset.open(job.directory), beam_flags)
    weights = request.inputs.get(CUSTOM_C5)
    if weights and storage.read_if_present(job.get_url(CUSTOM_C5)) not in (None, weights):
        raise GlassworkError(f"{job.get_url(CUSTOM_C5)}: has other weights and would be overwritten; move it")
    existing_fingerprint = serialization.read_record(JobFingerprint, job.get_url(FINGERPRINT_FILE))
    if existing_fingerprint is None:
        _validate_no_foreign_files(job)
        return [Task(job)]
    changes = FingerprintDiff.from_comparison(existing_fingerprint, job, request.files)
    if not changes:
        return [Task(job)]
    has_shards = any(
        _has_file_with_suffix(job, name, ".tar")
        for name in storage.list_directory(job.directory)[1]
        if name.isdecimal()
    )
    has_recipes = _has_file_with_suffix(job, RECIPES, ".parquet") and not storage.file_exists(job.get_url(ABORT_MARKER))
    if has_shards or (changes.affects_search and has_recipes):
        raise GlassworkError(
            f"{job.directory}: contains a different dataset ({changes}), which is unfinished. Finish it with its own "
            f"command, then append to it; or choose another --out, {_get_cache_hint(job)}"
        )
    return [
        Task(
            job,
            replaces_run=True,
            stale_patterns=(_SELECTION_FILES, _SEARCH_FILES) if changes.affects_search else (_SELECTION_FILES,),
        )
    ]


def prepare_output_directory(task: Task, request: Request) -> None:
    """Delete stale files from the output directory, and write the inputs of `task`. The caller holds the lock."""
    job = task.job
    remove_partial_files(job)
    if isinstance(job.mode, RepairMode):
        integrity.write_repair_paths(job.directory, task.repair_paths)
        return
    if job.append_index:
        append.prepare_append(job, Dataset.open(job.directory))
    else:
        for name in _list_result_files(job) if task.stale_patterns else ():
            if any(pattern.fullmatch(name) for pattern in task.stale_patterns):
                storage.delete_file(job.get_url(name))
        storage.write(job.get_url(FINGERPRINT_FILE), serialization.to_json(JobFingerprint.from_job(job)))
    for name, data in request.inputs.items():
        if name != CUSTOM_C5 or not storage.file_exists(job.get_url(name)):
            storage.write(job.get_url(name), data)
    serialization.write_table(job.get_url(LISTING), serialization.to_table(ListedFile, request.files))
    storage.delete_file(job.get_url(ABORT_MARKER))


def remove_partial_files(job: Job) -> None:
    """Delete the partial files that killed processes left in the output and cache directories of `job`."""
    storage.remove_partial_files(job.directory)
    if job.spec.cache_directory != job.get_url(CACHE):
        storage.remove_partial_files(job.spec.cache_directory)


def _plan_repair_and_append(request: Request, dataset: Dataset, beam_flags: Sequence[str]) -> list[Task]:
    job = request.job
    if dataset.provenance["code"]["search_and_render"] == PREVIOUS_SEARCH_AND_RENDER and not job.spec.recipe_dataset:
        job = job.replace_spec(dataset_version=PREVIOUS_SEARCH_AND_RENDER)
    _validate_same_dataset(replace(request, job=job), dataset, beam_flags)
    pending_tasks = []
    if repair_paths := tuple(str(issue.path) for issue in integrity.find_integrity_issues(dataset)):
        original_settings = job.settings.model_copy(update={name: dataset.settings[name] for name in SIZE_SETTINGS})
        pending_tasks.append(
            Task(replace(job.replace_spec(settings=original_settings), mode=RepairMode()), repair_paths=repair_paths)
        )
    if append_job := append.create_append_job(job, dataset):
        if job.spec.recipe_dataset and not set(list_dataset_units(dataset)) <= set(
            list_dataset_units(Dataset.open(job.spec.recipe_dataset))
        ):
            raise GlassworkError(f"{job.directory}: contains the recipes of another search; choose another --out")
        pending_tasks.append(
            Task(
                append_job,
                replaces_run=append.read_append_marker(dataset) not in (None, append.AppendMarker.from_job(append_job)),
            )
        )
    return pending_tasks


def _validate_same_dataset(request: Request, dataset: Dataset, beam_flags: Sequence[str]) -> None:
    """Raise `GlassworkError` unless `request` differs from the complete `dataset` only in its size settings."""
    job = request.job
    if not storage.file_exists(job.get_url(SOURCES)):
        raise GlassworkError(f"{job.get_url(SOURCES)}: is missing; restore it from a copy, or choose another --out")
    if "digests" not in dataset.provenance:
        raise GlassworkError(
            f"{job.directory}: contains a dataset from an earlier version of Glasswork, whose search cannot "
            "be extended. It can still be read, and repaired with `glasswork verify --repair`. "
            + _get_second_dataset_hint(job, dataset, beam_flags)
        )
    changes = FingerprintDiff.from_comparison(JobFingerprint.from_dataset(dataset, job), job, request.files)
    if not changes:
        return
    if changes.sources:
        hint = "Sample keys depend on the sources, so no source can change. "
        hint += _get_second_dataset_hint(job, dataset, beam_flags)
    else:
        hint = f"Choose another --out, {_get_cache_hint(job)}"
        if not changes.search:
            hint += f"; or render its recipes again with `glasswork render {job.directory} --out OTHER`"
    raise GlassworkError(f"{job.directory}: contains a different dataset ({changes}). {hint}")


def _get_cache_hint(job: Job) -> str:
    return f"with --cache {job.spec.cache_directory} to reuse the decoded sources"


def _get_second_dataset_hint(job: Job, dataset: Dataset, beam_flags: Sequence[str]) -> str:
    if job.spec.recipe_dataset:
        return "Choose another --out"
    splits = job.settings.splits.model_copy(update={"pinned": dataset.get_url(SOURCES)})
    settings = job.settings.model_copy(update={"seed": dataset.settings["seed"] + 1, "splits": splits})
    command = ["glasswork", "generate", *job.spec.sources]
    command += ["--out", f"{job.directory}-2", "--cache", job.spec.cache_directory]
    command += [argument for option in to_cli_options(settings) for argument in option]
    command += ["--c5", job.spec.c5.source_url] if job.spec.c5.source_url else []
    return (
        "This command creates a second dataset with consistent splits, so that both can be used for training:\n"
        f"  {shlex.join([*command, *beam_flags])}"
    )


def _validate_no_foreign_files(job: Job) -> None:
    """Raise `GlassworkError` if the output directory has a user's file at a path that the job would write."""
    files, subdirectories = storage.list_directory(job.directory)
    for name in sorted({file.name for file in files} | set(subdirectories)):
        if name in _RESERVED_NAMES or (name.isdecimal() and int(name) in job.settings.sizes):
            nested_files = storage.list_files(job.get_url(name))
            if storage.file_exists(job.get_url(name)) or any(
                not storage.is_partial(file.name) for file in nested_files
            ):
                raise GlassworkError(
                    f"{job.get_url(name)}: this run would overwrite it; choose an empty directory for --out"
                )


def _has_file_with_suffix(job: Job, directory: str, suffix: str) -> bool:
    return any(file.name.endswith(suffix) for file in storage.list_files(job.get_url(directory)))


def _list_result_files(job: Job) -> list[str]:
    """List result paths, later stages first, so that an interrupted cleanup leaves no result without its inputs."""
    paths = [
        f"{directory}/{file.name}"
        for directory in (WORK, RECIPES)
        for file in storage.list_files(job.get_url(directory))
    ]
    return [*sorted(paths, key=lambda name: name != f"{WORK}/{PLAN}"), SOURCES]
