"""Reconstructs the job of a complete dataset."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline import storage
from pipeline.config.job import C5Weights, Job, JobSpec, RuntimeContext
from pipeline.config.versions import PREVIOUS_SEARCH_AND_RENDER, VERSIONS
from pipeline.core.errors import GlassworkError
from pipeline.planning.configure import build_settings
from pipeline.shards.layout import CACHE
from pipeline.shards.manifest import Dataset


def load_job(dataset: Dataset, roots: Sequence[str] = (), cache: str | None = None) -> Job:
    """Return a job that can render the recipes of `dataset`.

    Args:
        roots: NAME=DIRECTORY overrides for source roots that have moved.
        cache: The cache directory, if it is not the one that the dataset records.

    Raises:
        GlassworkError: If an override does not name one of the dataset's roots.
    """
    provenance = dataset.provenance
    cache = storage.resolve_url(cache) if cache else provenance["cache"] or dataset.get_url(CACHE)
    settings = build_settings({}, base=dataset.settings)
    c5 = C5Weights(provenance["c5"]["sha256"], is_custom=provenance["c5"]["weights"] == "custom")
    root_urls = dict(provenance["roots"])
    for assignment in roots:
        name = next((name for name in root_urls if assignment.startswith(f"{name}=")), None)
        if name is None:
            raise GlassworkError(
                f"--root {assignment}: expected NAME=DIRECTORY, where NAME is one of {', '.join(root_urls)}"
            )
        root_urls[name] = storage.resolve_url(assignment[len(name) + 1 :])
    spec = JobSpec(dataset.url, settings, root_urls, cache, tuple(provenance["sources"]), c5)
    job = Job(spec, context=RuntimeContext(decode_timeout=None))
    if provenance["code"]["search_and_render"] != VERSIONS.search_and_render:  # format 1 has the same tiles as v4
        return job.replace_spec(dataset_version=PREVIOUS_SEARCH_AND_RENDER)
    return job
