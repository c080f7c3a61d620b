"""The commands that read a dataset, a file or the settings. Each defers its imports, so that `--help` is quick."""

from __future__ import annotations

import json
from typing import Annotated

from typer import Argument, Option

from pipeline.cli.options import (
    AsJson,
    Cache,
    DatasetDirectory,
    OutputDirectory,
    Roots,
)
from pipeline.cli.outcome import FailedCheckError, report_result
from pipeline.core.errors import GlassworkError


def verify(
    directory: DatasetDirectory,
    quick: Annotated[
        bool | None,
        Option(
            "--quick/--full",
            help="--full reads every shard; --quick checks only file metadata and indexes. "
            "Default: --quick on gs://, otherwise --full.",
            show_default=False,
        ),
    ] = None,
    repair: Annotated[
        bool, Option("--repair", help="Rebuild missing or corrupt shards, index files and recipe files.")
    ] = False,
    workers: Annotated[
        int | None, Option(min=1, metavar="N", help="Number of CPU cores for --repair. Default: all.")
    ] = None,
    cache: Cache = None,
    roots: Roots = None,
    as_json: AsJson = False,
) -> None:
    """Check a dataset for missing or corrupt files and split leaks."""
    from pipeline import storage
    from pipeline.cli.status import describe_dataset
    from pipeline.cli.verify import format_failure_message, format_success_message, verify_dataset
    from pipeline.core.console import print_message
    from pipeline.shards.manifest import Dataset

    dataset = Dataset.open(directory)
    quick = storage.lists_checksums(dataset.url) if quick is None else quick
    with report_result(as_json) as result:
        issues = verify_dataset(dataset, quick)
        repaired_paths: list[str] = []
        if repair and any(issue.path for issue in issues):
            from pipeline.cli.repair import repair_issues
            from pipeline.planning.job_loader import load_job

            issues, repaired_paths = repair_issues(load_job(dataset, roots or (), cache), issues, workers)
        result |= {"directory": dataset.url, "dataset": describe_dataset(dataset), "quick": quick}
        result |= {"repaired": repaired_paths, "issues": list(map(vars, issues))}
        if issues:
            raise FailedCheckError(format_failure_message(dataset, issues), result)
        print_message(format_success_message(dataset, quick))


def replay(
    directory: DatasetDirectory,
    key: Annotated[str, Argument(metavar="KEY", help="Key of a sample or of a rejected candidate.")],
    size: Annotated[int, Option(min=16, max=8192, metavar="N", help="Side length to render, in pixels.")] = 256,
    out: Annotated[str | None, Option(metavar="X.npz", help="Write the layers to this NumPy archive.")] = None,
    steps: Annotated[
        str | None, Option(metavar="X.png", help="Write an image that shows each simulation step.")
    ] = None,
    cache: Cache = None,
    roots: Roots = None,
) -> None:
    """Reproduce one candidate, and show its test result."""
    from pipeline.cli.replay import run_replay
    from pipeline.planning.job_loader import load_job
    from pipeline.shards.manifest import Dataset

    run_replay(load_job(Dataset.open(directory), roots or (), cache), key, size, out, steps)


def report(
    directory: DatasetDirectory,
    out: Annotated[str | None, Option(metavar="X.html", help="Output file. Default: DIR/report.html.")] = None,
    cache: Cache = None,
    roots: Roots = None,
) -> None:
    """Regenerate a dataset's HTML report, and its README if missing."""
    from pipeline.cli.report import run_report
    from pipeline.planning.job_loader import load_job
    from pipeline.shards.manifest import Dataset

    dataset = Dataset.open(directory)
    run_report(load_job(dataset, roots or (), cache), dataset, out)


def export(
    directory: DatasetDirectory,
    out: OutputDirectory,
    split: Annotated[
        str | None,
        Option(metavar="train|val|test", help="Split to export. Default: all, each in its own subdirectory."),
    ] = None,
    size: Annotated[
        int | None, Option(metavar="N", help="Sample size to export. Default: 256 if stored, otherwise the smallest.")
    ] = None,
    look: Annotated[
        str,
        Option(metavar="plain|camera", help="plain only encodes as sRGB; camera also simulates in-camera processing."),
    ] = "plain",
    workers: Annotated[int | None, Option(min=1, metavar="N", help="Number of CPU cores to use. Default: all.")] = None,
) -> None:
    """Export a dataset as 8-bit sRGB PNG files.

    Uses the directory layout that other projects train from. Run the same command again to resume.
    """
    from pipeline.cli.export import run_export
    from pipeline.shards.manifest import Dataset

    run_export(Dataset.open(directory), out, split, size, workers, look)


def develop(
    file: Annotated[str, Argument(metavar="FILE", help="A RAW, .exr or .hdr file, or a picture.")],
    out: Annotated[
        str | None, Option(metavar="X.npy", help="Write a float32 HxWx3 XYZ array, not white balanced.")
    ] = None,
) -> None:
    """Decode one file to linear XYZ, and print its metadata as JSON."""
    import numpy as np

    from colorproc.develop import develop
    from colorproc.photo import UnusableImage
    from pipeline import storage

    try:
        photo = develop(storage.read(storage.resolve_url(file)), file)
    except UnusableImage as error:
        raise GlassworkError(f"{file}: {error}") from error
    if out:
        with storage.open_write(storage.resolve_output_file(out, ".npy")) as stream:
            np.save(stream, photo.xyz)
    metadata = {name: value for name, value in vars(photo).items() if name not in ("xyz", "clipped", "profile")}
    print(json.dumps({"shape": photo.xyz.shape} | metadata))


def list_settings() -> None:
    """List all settings with their defaults and descriptions."""
    from pipeline.planning.configure import format_settings_reference

    print(format_settings_reference())
