"""The repair stage: rebuilds the missing or corrupt recipe files, shards and index files of a complete dataset.

Another CPU type can produce slightly different bytes, so a shard is replaced first, then its index, and `dataset.json`
last. Until then the shard is still reported as corrupt, so an interrupted repair can be rerun.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from pipeline import storage
from pipeline.config.job import GenerateMode, Job
from pipeline.core.errors import CorruptShardError, GlassworkError, describe_error
from pipeline.core.log import result_logger
from pipeline.kinds import Recipe
from pipeline.search.replay import RecipeLookup
from pipeline.search.units import WorkUnit, list_dataset_units, sum_search_counts
from pipeline.search.worker_context import get_worker_context
from pipeline.shards.index import (
    build_index_table,
    get_index_path,
    group_by_index_file,
    read_index,
    select_shard_rows,
    to_spans,
)
from pipeline.shards.integrity import IntegrityIssue, read_repair_paths
from pipeline.shards.layout import RECIPES, REPAIR_LIST, SOURCES
from pipeline.shards.manifest import Dataset, Shard
from pipeline.shards.tar import compute_spans, read_members, write_tar
from pipeline.stages import publish, render, search, select
from pipeline.stages.phases import Phase, PipelineState, keep_state, run_phase
from pipeline.stages.render import RenderedShard
from pipeline.storage import serialization
from simulation.pixels.crops import SEARCH_SIZE


class IncompleteRepairError(GlassworkError):
    """Some shards could not be rebuilt. The message has one line for each."""


@dataclass(frozen=True)
class RepairTask:
    """A shard to render or index again."""

    shard: Shard
    keys: list[str] | None  # the sample keys, or None if they can only be read from the shard


def list_missing_units(job: Job, _: object) -> list[WorkUnit]:
    """Return the work units whose recipe files need repair.

    Raises:
        GlassworkError: If the search code or `sources.parquet` has changed, so the search is not reproducible.
    """
    dataset, repair_paths = Dataset.open(job.directory), set(read_repair_paths(job.directory))
    units = [unit for unit in list_dataset_units(dataset) if f"{RECIPES}/{unit.name}" in repair_paths]
    if units and not _is_reproducible(job, dataset):
        raise GlassworkError(
            f"{job.directory}: missing recipes can only be rebuilt by the Glasswork version that created them"
        )
    if units and storage.compute_crc32c(job.get_url(SOURCES)) != dataset.provenance["catalogue_crc32c"]:
        raise GlassworkError(f"{job.get_url(SOURCES)}: checksum mismatch, so missing recipes cannot be rebuilt")
    return units


def list_repair_tasks(job: Job, _: object) -> list[RepairTask]:
    """Return a task for each shard that needs repair, or whose index file does."""
    dataset, repair_paths = Dataset.open(job.directory), set(read_repair_paths(job.directory))
    shards = [
        shard for shard in dataset.all_shards if shard.path in repair_paths or get_index_path(shard) in repair_paths
    ]
    keys = _read_indexed_keys(dataset, shards)
    has_unknown_keys = any(shard.path in repair_paths and shard.path not in keys for shard in shards)
    if has_unknown_keys and _is_reproducible(job, dataset):
        keys = _recompute_shard_keys(job, dataset) | keys
    for size in dataset.sizes:
        job.emit_event(
            "planned",
            f"render {size}²",
            sum(shard.samples for shard in shards if shard.size == size and shard.path in repair_paths),
        )
    return [RepairTask(shard, keys.get(shard.path)) for shard in shards]


def repair_shard(job: Job, task: RepairTask) -> RenderedShard | IntegrityIssue:
    """Index the task's shard, rendering it again if it is missing or corrupt.

    A failure is returned instead of raised, so that the other shards are still repaired.
    """
    shard = task.shard
    with suppress(CorruptShardError):
        return RenderedShard(shard, compute_spans(read_members(get_worker_context(job).dataset, shard)))
    try:
        return _rebuild_shard(job, shard, task.keys)
    except (GlassworkError, FileNotFoundError) as error:
        return IntegrityIssue(f"{shard.path}: cannot be repaired: {describe_error(error)}")


def record_repairs(job: Job, outcomes: Sequence[RenderedShard | IntegrityIssue], state: PipelineState) -> PipelineState:
    """Update the index and `dataset.json`, then raise `IncompleteRepairError` if `outcomes` contains a failure."""
    dataset, repair_paths = Dataset.open(job.directory), set(read_repair_paths(job.directory))
    repaired_by_path = {rendered.shard.path: rendered for rendered in outcomes if isinstance(rendered, RenderedShard)}
    indexed_shards = []
    for path, shards in group_by_index_file(dataset.all_shards).items():
        repaired_shards = [repaired_by_path[shard.path] for shard in shards if shard.path in repaired_by_path]
        if not repaired_shards or (path in repair_paths and len(repaired_shards) < len(shards)):
            continue
        spans_by_path = {rendered.shard.path: rendered.spans for rendered in repaired_shards}
        if len(repaired_shards) < len(shards):
            index = read_index(dataset, shards[0])
            spans_by_path = {shard.path: to_spans(select_shard_rows(index, shard)) for shard in shards} | spans_by_path
        serialization.write_table(
            dataset.get_url(path), build_index_table((shard, spans_by_path[shard.path]) for shard in shards)
        )
        indexed_shards += [rendered.shard for rendered in repaired_shards]
    recipe_files = [
        publish.describe_recipe_file(job, file.path, file.growth)
        for file in dataset.recipes
        if file.path in repair_paths
    ]
    filter_counts = dataset.funnel
    if not set(recipe_files) <= set(dataset.recipes):
        filter_counts = sum_search_counts([search.search_unit(job, unit) for unit in list_dataset_units(dataset)])
    dataset.update_manifest([*indexed_shards, *recipe_files], filter_counts)
    for recipe_file in recipe_files:
        result_logger.info("%s: searched again", recipe_file.path)
    for path in repaired_by_path:
        result_logger.info("%s: %s again", path, "rendered" if path in repair_paths else "indexed")
    if messages := [outcome.message for outcome in outcomes if isinstance(outcome, IntegrityIssue)]:
        raise IncompleteRepairError("\n".join(messages))
    storage.delete_file(job.get_url(REPAIR_LIST))
    return state


def _rebuild_shard(job: Job, shard: Shard, keys: list[str] | None) -> RenderedShard:
    if keys is None:
        raise GlassworkError("its index file is also missing, so its sample keys are unknown")
    recipes_by_key = RecipeLookup(job).read_recipes(keys)
    if len(recipes_by_key) != shard.samples:
        raise GlassworkError(f"expected {shard.samples} recipes, found {len(recipes_by_key)}")
    recipes = [recipes_by_key[key] for key in keys]
    storage.delete_file(render.get_completion_marker_url(replace(job, mode=GenerateMode(shard.growth)), shard.path))
    url = job.get_url(shard.path)
    with storage.open_write(url, storage.get_generation(url)) as file:
        rendered_shard = RenderedShard(
            *write_tar(file, get_worker_context(job).dataset, shard, render.render_samples(job, recipes, shard.size))
        )
        if rendered_shard.shard.sha256 != shard.sha256:
            _validate_recipe_statistics(job, recipes)
    return rendered_shard


def _validate_recipe_statistics(job: Job, recipes: Sequence[Recipe]) -> None:
    """Raise `GlassworkError` unless each recipe's statistics are reproduced at `SEARCH_SIZE`, where it was measured."""
    context = get_worker_context(job)
    if not context.kind.matches_recipe:
        raise GlassworkError("its bytes differ on this machine; use the CPU type that created it")
    for recipe in recipes:
        if not context.kind.matches_recipe(recipe, context.simulator.render(recipe, SEARCH_SIZE)):
            raise GlassworkError(
                f"sample {recipe.key} does not match the statistics in its recipe; "
                "use the version of Glasswork and the cache that created it"
            )


def _read_indexed_keys(dataset: Dataset, shards: Collection[Shard]) -> dict[str, list[str]]:
    """Return the sample keys, by shard path, of those `shards` whose index rows are complete."""
    keys: dict[str, list[str]] = {}
    for index_shards in group_by_index_file(shards).values():
        with suppress(FileNotFoundError, GlassworkError):
            index = read_index(dataset, index_shards[0])
            keys_by_shard = ((shard, select_shard_rows(index, shard)["key"].to_pylist()) for shard in index_shards)
            keys |= {shard.path: shard_keys for shard, shard_keys in keys_by_shard if len(shard_keys) == shard.samples}
    return keys


def _recompute_shard_keys(job: Job, dataset: Dataset) -> dict[str, list[str]]:
    """Return the sample keys by shard path, by repeating the selection of the first run and of each append."""
    keys: dict[str, list[str]] = {}
    for append_index, size_settings in enumerate([*dataset.grown_from, {}]):
        append_job = replace(
            job.replace_spec(settings=job.settings.model_copy(update=size_settings)), mode=GenerateMode(append_index)
        )
        units = list_dataset_units(dataset.rewind_to_append(append_index + 1))
        state = PipelineState(
            search_counts=tuple(search.search_unit(append_job, unit) for unit in units),
            existing_keys=frozenset(key for shard_keys in keys.values() for key in shard_keys),
        )
        for phase in select.PHASES:
            state = run_phase(append_job, phase, state)
        for shard_plan in render.generate_shard_plans(
            append_job.settings, state.plan, dataset.rewind_to_append(append_index).all_shards
        ):
            keys[shard_plan.path] = [recipe.key for _, recipe in render.read_task_recipes(append_job, [shard_plan])]
    return keys


def _is_reproducible(job: Job, dataset: Dataset) -> bool:
    """Return whether `job` searches and selects exactly as the version that created `dataset` did."""
    return dataset.provenance["code"]["search_and_render"] == job.spec.dataset_version


PHASES = (
    Phase(list_missing_units, search.rebuild_recipe_file, keep_state, label="Recipes"),
    Phase(list_repair_tasks, repair_shard, record_repairs, label="Shards"),
)
