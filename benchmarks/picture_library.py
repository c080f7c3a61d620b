"""Time a small job and the search on a library of about 5,000 small pictures and panoramas, all of them cached.

    python -m benchmarks.picture_library [--only small_job,search] [--scratch DIR]

The cache is kept in DIR, so only the first run decodes the sources. Times are summed over all processes of a command.
"""

from __future__ import annotations

import itertools
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import CommandResult, get_test_data_directory, run_glasswork, run_parts
from pipeline.shards.manifest import Dataset
from pipeline.sources.groups.link_cache import LINK_DIRECTORY

Rows = Iterator[list[str]]
REPEAT_COUNT = 3
SMALL_JOB_OPTIONS = ("--samples", 20, "--sizes", 256)
CANDIDATE_COUNTS = (1000, 11_000)  # the difference between these two searches excludes the start-up


class PictureLibraryBenchmark:
    """Times `glasswork generate --pictures` on the test data's `photos` and `corpus/more_panoramas`."""

    def __init__(self, scratch_directory: Path, output_directory: Path) -> None:
        self._cache_directory, self._output_directory = scratch_directory / "cache", output_directory
        self._directory_indices = itertools.count()
        self._generate_dataset(*SMALL_JOB_OPTIONS)  # fills the cache and compiles the kernels

    def measure_small_job(self) -> Rows:
        """Time a job of 20 samples with the default workers, with and without the cached links between the sources."""
        for label, has_links in (("20 samples, with the sources grouped again", False), ("20 samples", True)):
            results = []
            for _ in range(REPEAT_COUNT):
                if not has_links:
                    shutil.rmtree(self._cache_directory / LINK_DIRECTORY)
                results.append(self._generate_dataset(*SMALL_JOB_OPTIONS)[0])
            cpu_seconds = statistics.median(result.cpu_seconds for result in results)
            yield [label, f"{cpu_seconds:.1f} s", f"{max(result.peak_mb for result in results):,.0f} MB"]

    def measure_search(self) -> Rows:
        """Time the search for each kept candidate, with one worker."""
        (short_result, short_dataset), (long_result, long_dataset) = (
            self._generate_dataset("--candidates", count, "--samples", 0, "--workers", 1) for count in CANDIDATE_COUNTS
        )
        kept_count = long_dataset.funnel.kept - short_dataset.funnel.kept
        yield [
            f"search, for each kept candidate ({long_dataset.funnel.kept / CANDIDATE_COUNTS[1]:.0%} are kept)",
            f"{1000 * (long_result.cpu_seconds - short_result.cpu_seconds) / kept_count:.1f} ms",
            f"{long_result.peak_mb:,.0f} MB",
        ]

    def _generate_dataset(self, *options: object) -> tuple[CommandResult, Dataset]:
        sources = (get_test_data_directory() / name for name in ("photos", "corpus/more_panoramas"))
        directory = self._output_directory / str(next(self._directory_indices))
        result = run_glasswork(
            "generate", *sources, "--pictures", "--out", directory, "--cache", self._cache_directory, *options
        )
        return result, Dataset.open(str(directory))


if __name__ == "__main__":
    run_parts(PictureLibraryBenchmark, "small_job,search", ["operation", "CPU time", "peak memory"])
