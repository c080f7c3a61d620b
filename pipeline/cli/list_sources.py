"""`glasswork sources`: builds and prints the source catalogue without generating a dataset."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from rich.progress import track

from pipeline.cli.outcome import FailedCheckError, Result
from pipeline.cli.summary import describe_sources
from pipeline.config.settings import Settings
from pipeline.core.console import create_console, print_message, print_table
from pipeline.core.prefetch import map_with_prefetch
from pipeline.core.process import get_core_count
from pipeline.executors import launch
from pipeline.planning.tasks import Task, prepare_output_directory
from pipeline.report.overview import count_sources_by_split, format_source_type
from pipeline.shards.layout import SOURCES
from pipeline.shards.manifest import SPLITS
from pipeline.sources import skip_report
from pipeline.sources.source import Source
from pipeline.stages.ingest import ingest_batch, write_catalogue
from pipeline.storage import serialization
from pipeline.storage.temporary import TemporaryDirectory

_JSON_COLUMNS = ("path", "status", "reason", "scene", "split", "group")


def run_list_sources(
    source_arguments: Sequence[str],
    settings: Settings,
    cache_directory: str | None,
    worker_count: int | None,
    as_json: bool,
) -> Result:
    """Return the JSON fields of the catalogue. Unless `as_json` is set, print its counts and its skipped files.

    Raises:
        FailedCheckError: If no file is usable.
    """
    sources = scan_sources(source_arguments, settings, cache_directory, worker_count)
    files = [{name: getattr(source, name) for name in _JSON_COLUMNS} for source in sources]
    result = {"sources": describe_sources(sources), "files": files}
    if not as_json:
        _print_catalogue(sources, source_arguments)
    if not any(source.status == "used" for source in sources):
        location = "in `files`" if as_json else "above"
        raise FailedCheckError(
            f"None of the {len(sources):,} files can be used; the reasons are listed {location}", result
        )
    return result


def scan_sources(
    source_arguments: Sequence[str], settings: Settings, cache_directory: str | None, worker_count: int | None
) -> list[Source]:
    """Return the catalogue that `generate` would build from the SOURCE arguments, including skipped files.

    Every file is decoded, since only that shows whether it is usable. The pixels are stored only if
    `cache_directory` is set.
    """
    with TemporaryDirectory("sources") as temporary_directory:
        request = launch.create_source_request(source_arguments, temporary_directory, settings, cache_directory)
        job = request.job.replace_context(cache_pixels=bool(cache_directory))
        prepare_output_directory(Task(job), request)
        # Threads are enough for parallelism, because each one uses its own decoder process.
        results = map_with_prefetch(
            lambda file: ingest_batch(job, [file]), request.files, worker_count or get_core_count()
        )
        stderr_console = create_console(stderr=True)
        tracked_results = track(
            results, "decoding", len(request.files), console=stderr_console, disable=not stderr_console.is_terminal
        )
        write_catalogue(job, tracked_results)
        return serialization.from_table(Source, serialization.read_table(job.get_url(SOURCES)))


def _print_catalogue(sources: Sequence[Source], source_arguments: Sequence[str]) -> None:
    used_sources = [source for source in sources if source.status == "used"]
    group_count = len({source.group for source in used_sources})
    print_message(
        f"{len(sources):,} files: {len(used_sources):,} used, in {group_count:,} groups; "
        f"{len(sources) - len(used_sources):,} skipped\n"
    )
    if used_sources:
        _print_counts_by_split("scene", used_sources, format_source_type)
        _print_counts_by_split("camera", used_sources, lambda source: source.camera or "not recorded")
        if any(source.model_labelled or source.scene_from for source in used_sources):
            _print_counts_by_split(
                "scene label from",
                used_sources,
                lambda source: source.scene_from or ("model-labelled" if source.model_labelled else "user-provided"),
            )
        if any(source.approximate for source in used_sources):
            _print_counts_by_split(
                "pixel values", used_sources, lambda source: "approximately linear" if source.approximate else "linear"
            )
        _print_counts_by_split("luminance from", used_sources, lambda source: str(source.gain_from))
    if photos := [source for source in used_sources if not source.is_panorama]:
        _print_counts_by_split("camera pose from", photos, lambda source: source.pose_from or "unknown, assumed level")
    paths_by_reason = defaultdict(list)
    for source in sources:
        if source.reason:
            paths_by_reason[source.reason].append(source.path)
    for reason, paths in paths_by_reason.items():
        if reason not in skip_report.SUMMARIZED_REASONS:
            print_message(f"{len(paths):,} skipped: {reason}" + "".join(f"\n  {path}" for path in paths))
    summarized_skips = [(path, reason) for reason in skip_report.SUMMARIZED_REASONS for path in paths_by_reason[reason]]
    for line in [
        *skip_report.format_skipped_files(source_arguments, summarized_skips),
        *skip_report.format_split_conflicts(sources),
    ]:
        print_message(line)


def _print_counts_by_split(title: str, sources: Sequence[Source], get_label: Callable[[Source], str]) -> None:
    """Print a table of source counts, with a row for each value of `get_label` and a column for each split."""
    rows = count_sources_by_split(sources, get_label)
    print_table((title, *SPLITS, "all"), [(row.label, *row.split_counts, row.total) for row in rows])
