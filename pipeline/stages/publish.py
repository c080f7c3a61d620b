"""The publish stage: writes the report, the card and, once all sample counts agree, `dataset.json`."""

from __future__ import annotations

import importlib.metadata
from dataclasses import asdict, replace
from typing import Any

from pipeline import storage
from pipeline.config.job import Job
from pipeline.core.environment import deduplicate_environments, get_environment
from pipeline.core.errors import GlassworkError
from pipeline.core.prefetch import map_with_prefetch
from pipeline.planning.count_warnings import generate_count_warnings
from pipeline.planning.fingerprint import SIZE_SETTINGS
from pipeline.report.card import write_card
from pipeline.report.overwrite_protection import write_checksummed
from pipeline.report.page import render_report
from pipeline.search.units import sum_search_counts
from pipeline.search.worker_context import get_worker_context
from pipeline.shards.integrity import find_integrity_issues
from pipeline.shards.layout import APPEND_MARKER, CACHE, CARD, DATASET_FILE, RECIPES, REPORT, SOURCES
from pipeline.shards.manifest import SPLITS, Dataset, RecipeFile, get_shard_index
from pipeline.stages.phases import Phase, PipelineState, keep_state
from pipeline.stages.render import generate_shard_plans
from pipeline.stages.select import compute_quotas

_EXAMPLES_PER_REASON = 4


def create_single_task(job: Job, state: PipelineState) -> list[PipelineState]:
    """Return the only task of this stage, which is `state` itself."""
    return [state]


def publish_dataset(job: Job, state: PipelineState) -> None:
    """Write the report, the card and `dataset.json`, which completes the dataset.

    Raises:
        GlassworkError: If the shards do not match `state.plan`, or a file is missing or has the wrong size.
    """
    generation = storage.get_generation(job.get_url(DATASET_FILE))
    previous_dataset = job.open_previous_dataset()
    if len(previous_dataset.grown_from) == job.append_index > 0:  # a runner may repeat this task
        storage.delete_file(job.get_url(APPEND_MARKER))
        return
    _validate_sample_counts(job, previous_dataset, state)
    shards = [*previous_dataset.all_shards, *(shard for index in state.indexes for shard in index.shards)]
    shards.sort(key=lambda shard: (shard.size, SPLITS.index(shard.split), get_shard_index(shard)))
    previous_sizes = [{name: previous_dataset.settings[name] for name in SIZE_SETTINGS}] if job.append_index else []
    dataset = replace(
        get_worker_context(job).dataset,
        all_shards=tuple(shards),
        recipes=_list_recipe_files(job, previous_dataset, state),
        grown_from=(*previous_dataset.grown_from, *previous_sizes),
        funnel=sum_search_counts(state.search_counts),
        settings=job.settings.model_dump(mode="json"),
        notes=tuple(
            generate_count_warnings(
                job.settings,
                get_worker_context(job).sources,
                state.search_counts,
                shards,
                state.plan.pairs,
                {split for split, _ in compute_quotas(job.settings, state.search_counts)},
                job.spec.recipe_dataset,
            )
        ),
        provenance=_build_provenance(job, previous_dataset, state),
    )
    if issues := find_integrity_issues(dataset):
        raise GlassworkError(f"{issues[0].message}; run the command again")
    _write_report_and_card(job, dataset).write_manifest(generation)
    storage.delete_file(job.get_url(APPEND_MARKER))


def describe_recipe_file(job: Job, path: str, append_index: int) -> RecipeFile:
    """Return the manifest entry, with the current size and checksum, of the recipe file at `path`."""
    file_info = storage.get_file_info(job.get_url(path))
    return RecipeFile(path, file_info.size if file_info else 0, storage.compute_crc32c(job.get_url(path)), append_index)


def _validate_sample_counts(job: Job, previous_dataset: Dataset, state: PipelineState) -> None:
    planned_counts = {
        shard.path: shard.sample_count
        for shard in generate_shard_plans(job.settings, state.plan, previous_dataset.all_shards)
    }
    written_counts = sorted((shard.path, shard.samples) for index in state.indexes for shard in index.shards)
    key_count = sum(index.key_count for index in state.indexes)
    if sorted(planned_counts.items()) != written_counts or key_count != sum(planned_counts.values()):
        raise GlassworkError(
            f"{job.directory}: {sum(planned_counts.values())} samples planned, "
            f"{sum(count for _, count in written_counts)} written and {key_count} indexed; run the command again"
        )


def _list_recipe_files(job: Job, previous_dataset: Dataset, state: PipelineState) -> tuple[RecipeFile, ...]:
    existing_files = {file.path: file for file in previous_dataset.recipes}
    paths = (f"{RECIPES}/{unit_counts.unit.name}" for unit_counts in state.search_counts)
    return tuple(
        map_with_prefetch(
            lambda path: existing_files.get(path) or describe_recipe_file(job, path, job.append_index), paths, 8
        )
    )


def _build_provenance(job: Job, previous_dataset: Dataset, state: PipelineState) -> dict[str, Any]:
    reasons = sum_search_counts(state.search_counts).culled
    examples = {
        reason: [key for unit_counts in state.search_counts for key in unit_counts.examples.get(reason, [])]
        for reason in reasons
    }
    environments = [
        *previous_dataset.provenance.get("workers", []),
        get_environment(),
        *(environment for index in state.indexes for environment in index.environments),
    ]
    return {
        "glasswork": importlib.metadata.version("glasswork"),
        # An append keeps the dataset ID.
        "code": previous_dataset.provenance.get("code", asdict(job.spec.result_versions)),
        "workers": deduplicate_environments(environments),
        "c5": {"weights": "custom" if job.spec.c5.is_custom else "packaged", "sha256": job.spec.c5.sha256},
        "sources": list(job.spec.sources),
        "roots": job.spec.roots,
        "digests": job.spec.digests,
        "catalogue_crc32c": storage.compute_crc32c(job.get_url(SOURCES)),
        "cache": None if job.spec.cache_directory == job.get_url(CACHE) else job.spec.cache_directory,
        "searched_in": job.spec.recipe_dataset,
        "pairs": dict(sorted(state.plan.pairs.items())),
        "rejected_examples": {
            reason: keys[:: -(-len(keys) // _EXAMPLES_PER_REASON)] for reason, keys in examples.items()
        },
    }


def _write_report_and_card(job: Job, dataset: Dataset) -> Dataset:
    """Write the report and the card, and return `dataset` with the resulting warnings added to its notes."""
    page, report_warnings = render_report(job, dataset)
    dataset = replace(dataset, notes=report_warnings.notes)
    report_name = write_checksummed(dataset, REPORT, page)
    written_names = {REPORT: report_name, CARD: write_card(job, dataset, report_name)}
    rename_notes = [
        f"{name} was created or edited by the user, so the new one is {written_name}."
        for name, written_name in written_names.items()
        if written_name != name
    ]
    return replace(dataset, notes=(*dataset.notes, *rename_notes))


PHASES = (Phase(create_single_task, publish_dataset, keep_state),)
