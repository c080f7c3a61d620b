"""The state that a worker process loads once per job and reuses across tasks."""

from __future__ import annotations

import functools
from functools import cached_property
from typing import Any

from pipeline.config.job import Job
from pipeline.kinds import Simulator, get_kind
from pipeline.shards.manifest import Dataset
from pipeline.sources.candidate_space import CandidateSpace
from pipeline.sources.catalogue import read_catalogue
from pipeline.sources.source import Source


class WorkerContext:
    """A job's used sources, dataset kind, simulator and candidate space. `dataset` is a manifest without shards."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.sources = read_catalogue(job.directory, used_only=True)
        self.kind = get_kind(job.settings.kind)
        self.dataset = Dataset(job.directory, job.settings.kind, job.settings.codec, schema=self.kind.schema)

    def get_recipe_sources(self, recipe: Any) -> list[Source]:
        """Return the sources of `recipe`, in the order of the schema's `source_columns`."""
        return [self._sources_by_path[getattr(recipe, name)] for name in self.kind.schema.source_columns]

    @cached_property
    def _sources_by_path(self) -> dict[str, Source]:
        return {source.path: source for source in self.sources}

    @cached_property
    def catalogue(self) -> list[Source]:
        """All sources, including skipped files. It is read lazily, since a million files can be skipped."""
        return read_catalogue(self._job.directory)

    @cached_property
    def simulator(self) -> Simulator:
        return self.kind.simulator(self._job, self.sources)

    @cached_property
    def space(self) -> CandidateSpace:
        return CandidateSpace.from_sources(
            self.sources, self.kind.pairings, self._job.settings, is_dense=not self._job.has_current_version
        )


get_worker_context = functools.lru_cache(1)(WorkerContext)
