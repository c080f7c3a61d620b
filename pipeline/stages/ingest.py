"""The ingest stage: decodes each listed file into the cache, then writes the catalogue, `sources.parquet`."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from pipeline import storage
from pipeline.config.job import Job
from pipeline.core.errors import GlassworkError
from pipeline.core.prefetch import map_with_prefetch
from pipeline.kinds import get_kind
from pipeline.planning.preflight import get_skip_reason
from pipeline.shards.layout import LISTING, PINNED_SPLITS, SOURCES
from pipeline.sources.cache import DecodeResult
from pipeline.sources.cache_loader import IngestResult, find_uncached_sources, ingest_file, read_pixels
from pipeline.sources.cache_reader import Pixels
from pipeline.sources.cache_usage import record_cache_usage
from pipeline.sources.catalogue import build_catalogue, read_catalogue
from pipeline.sources.listing.listed_file import ListedFile
from pipeline.sources.source import Source
from pipeline.stages.phases import INITIAL_STATE, Phase, PipelineState
from pipeline.storage import serialization

_PROGRESS_INTERVAL_SECONDS = 0.1  # an event for each cached file would be a tenth of its cost


def list_batches(job: Job, _: object = None) -> list[list[ListedFile | Source]]:
    """Return batches of the listed files or, if the catalogue exists, of the sources missing from the cache."""
    items: list[ListedFile | Source]
    if storage.file_exists(job.get_url(SOURCES)):
        items = [*sorted(_list_uncached_sources(job), key=lambda source: -source.bytes)]
    else:
        files = serialization.from_table(ListedFile, serialization.read_table(job.get_url(LISTING)))
        items = [*sorted(files, key=lambda file: -file.size)]
    if items:
        job.emit_event("planned", "ingest", len(items))
    batch_count = max(len(items) // 16, min(len(items), 32))
    return [items[i::batch_count] for i in range(batch_count)]  # interleaved, for equal costs


def ingest_batch(job: Job, batch: Sequence[ListedFile | Source]) -> list[IngestResult]:
    """Decode and cache the files of `batch`, and return a result for each `ListedFile`.

    A `Source` is already in the catalogue, so its pixels are restored to the cache and it has no result.
    """
    is_remote = any(map(storage.is_remote, (job.spec.cache_directory, *job.spec.roots.values())))
    decoder_lock = threading.Lock()  # one file is decoded at a time, while others are fetched or stored

    def process_entry(file: ListedFile | Source) -> IngestResult | None:
        ingested = None
        if isinstance(file, Source):
            with suppress(GlassworkError):  # a missing original is reported only when a sample needs it
                read_pixels(job, file, Pixels.read_last_part)
        elif reason := get_skip_reason(job, file):
            ingested = IngestResult(file, None, DecodeResult(reason=reason))
        else:
            ingested = ingest_file(job, file, decoder_lock)
        return ingested

    results = []
    reported_count, report_time = 0, time.monotonic()
    for result in map_with_prefetch(process_entry, batch, 3 * is_remote):
        results.append(result)
        if len(results) == len(batch) or time.monotonic() - report_time > _PROGRESS_INTERVAL_SECONDS:
            job.emit_event("done", "ingest", len(results) - reported_count)
            reported_count, report_time = len(results), time.monotonic()
    return list(filter(None, results))


def write_catalogue(
    job: Job, batches: Iterable[Sequence[IngestResult]], state: PipelineState = INITIAL_STATE
) -> PipelineState:
    """Write `sources.parquet` from the ingested `batches`, unless it exists, and record them in the cache."""
    if not storage.file_exists(job.get_url(SOURCES)):
        pinned_table = serialization.read_table(job.get_url(PINNED_SPLITS)) if job.settings.splits.pinned else None
        pinned_sources = [] if pinned_table is None else serialization.from_table(Source, pinned_table)
        files = [file for batch in batches for file in batch]
        needs_scenes = get_kind(job.settings.kind).needs_labels
        sources = build_catalogue(files, job.settings, pinned_sources, needs_scenes, job.spec.cache_directory)
        serialization.write_table(job.get_url(SOURCES), serialization.to_table(Source, sources))
    record_cache_usage(job)
    return state


def _list_uncached_sources(job: Job) -> list[Source]:
    """Return the used sources that are missing from the cache.

    The result is empty when rendering fewer samples than that from existing recipes: those load sources on demand.
    """
    uncached_sources = find_uncached_sources(job, read_catalogue(job.directory, used_only=True))
    sample_count = job.settings.sample_count
    return (
        []
        if job.spec.recipe_dataset and sample_count is not None and sample_count < len(uncached_sources)
        else uncached_sources
    )


PHASES = (Phase(list_batches, ingest_batch, write_catalogue),)
