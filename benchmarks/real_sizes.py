"""Measure each command on full-size inputs, and the memory use of `load` on a cache far larger than a worker's memory.

    python -m benchmarks.real_sizes [--only ingest,label,commands,memory] [--scratch DIR]

`memory` uses 30 GB under --scratch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2

from benchmarks.large_sources import PANORAMA_HEIGHT, PANORAMA_WIDTH, write_compressed_dng, write_panoramas
from benchmarks.measure import (
    CommandResult,
    call_in_subprocess,
    get_test_data_directory,
    run_glasswork,
    run_parts,
    run_python,
)
from pipeline.shards.manifest import Dataset

SOURCE_COUNT = 4  # of each file format
SHORT_RUN_SAMPLES, LONG_RUN_SAMPLES = 12, 48  # writing the report takes the same time for both
RENDER_OPTIONS = ("--sizes", 2048, "--workers", 1)
# Reads in the order that a DataLoader worker does, and prints the CPU seconds per sample, excluding the first.
LOAD_SCRIPT = """
import itertools, sys, time, glasswork
directory, size, crop, max_count = sys.argv[1], *map(int, sys.argv[2:])
samples = glasswork.load(directory, size=size, crop=crop or None, channels_first=True)
warm_up_index, *indices = itertools.islice(itertools.chain(*samples.batches(1)), max_count)
samples[warm_up_index]
start_time = time.process_time()
for index in indices:
    samples[index]
print((time.process_time() - start_time) / len(indices))
"""


def format_row(label: str, cpu_seconds: float, result: CommandResult) -> list[str]:
    """Return a table row with `cpu_seconds` in milliseconds and the peak memory of `result`."""
    return [label, f"{1000 * cpu_seconds:,.1f}", f"{result.peak_mb:,.0f}"]


def format_marginal_row(label: str, short_run: CommandResult, long_run: CommandResult, item_count: int) -> list[str]:
    """Return a table row with the CPU time of each of the `item_count` additional items in `long_run`."""
    return format_row(label, (long_run.cpu_seconds - short_run.cpu_seconds) / item_count, long_run)


def measure_load(label: str, directory: Path, size: int, crop: int = 0, max_count: int = LONG_RUN_SAMPLES) -> list[str]:
    """Read up to `max_count` samples through `glasswork.load` in a subprocess, and return a table row."""
    result = run_python("-c", LOAD_SCRIPT, directory, size, crop, max_count)
    return format_row(label, float(result.output.split()[-1]), result)


def upscale_panorama(input_path: Path, output_path: Path) -> None:
    """Write a copy of a panorama at the full width."""
    output_path.parent.mkdir(parents=True, exist_ok=True)
    panorama = cv2.imread(str(input_path), cv2.IMREAD_UNCHANGED)
    cv2.imwrite(str(output_path), cv2.resize(panorama, (PANORAMA_WIDTH, PANORAMA_HEIGHT)))


@dataclass(frozen=True)
class RealSizeBenchmark:
    """Measures CPU time and peak memory on 24 MP photos and 7768-wide panoramas."""

    scratch_directory: Path
    output_directory: Path

    def write_sources(self) -> tuple[list[Path], list[Path]]:
        """Return the paths of the DNGs and of the EXRs, which are written unless they exist."""
        dng_paths = [
            call_in_subprocess(write_compressed_dng, self.scratch_directory / "dngs" / f"{seed}.dng", seed)
            for seed in range(SOURCE_COUNT)
        ]
        exr_paths = call_in_subprocess(write_panoramas, self.scratch_directory / "panoramas", "photos", SOURCE_COUNT)
        return dng_paths, exr_paths

    def measure_ingest(self) -> Iterator[list[str]]:
        """Yield the cost of decoding one file into the cache."""

        def ingest_files(paths: list[Path], directory: Path) -> CommandResult:
            return run_glasswork("sources", *(f"indoor={path}" for path in paths), "--cache", directory, "--workers", 1)

        return self._measure_each_format("ingest", ingest_files)

    def measure_label(self) -> Iterator[list[str]]:
        """Yield the cost of labelling one file."""

        def label_files(paths: list[Path], directory: Path) -> CommandResult:
            return run_python("-m", "train.cli", "label", *paths, "--out", directory / "labels.csv")

        return self._measure_each_format("label", label_files)

    def _measure_each_format(
        self, command: str, run_command: Callable[[list[Path], Path], CommandResult]
    ) -> Iterator[list[str]]:
        for name, paths in zip(("a 24 MP lossless DNG", "a 7768-wide EXR"), self.write_sources(), strict=True):
            _, short_run, long_run = (  # the first run is a warm-up
                run_command(inputs, self.output_directory / f"{command} {name} {index}")
                for index, inputs in enumerate((paths[:1], paths[:1], paths))
            )
            yield format_marginal_row(f"{command}, {name}", short_run, long_run, SOURCE_COUNT - 1)

    def measure_commands(self) -> Iterator[list[str]]:
        """Yield each command's marginal cost per sample: the difference between a long run and a short one."""
        dng_paths, exr_paths = self.write_sources()
        sources = [*(f"outdoor={path}" for path in dng_paths), *(f"indoor={path}" for path in exr_paths)]
        arguments = [
            *sources,
            "--set=splits.sources=1,0,0",
            "--cache",
            self.scratch_directory / "cache",
            "--workers",
            1,
        ]
        recipe_dataset = self.output_directory / "recipes"
        run_glasswork("generate", *arguments, "--out", recipe_dataset, "--samples", 0, "--candidates", 2000)
        sample_counts, extra_count = (SHORT_RUN_SAMPLES, LONG_RUN_SAMPLES), LONG_RUN_SAMPLES - SHORT_RUN_SAMPLES
        for codec in ("compact", "npy"):
            directories = [self.output_directory / f"{codec} {sample_count}" for sample_count in sample_counts]
            render_arguments = ["render", recipe_dataset, "--codec", codec, *RENDER_OPTIONS]
            short_run, long_run = (
                run_glasswork(*render_arguments, "--out", directory, "--samples", sample_count)
                for directory, sample_count in zip(directories, sample_counts, strict=True)
            )
            yield format_marginal_row(f"`render`, a 2048² sample, {codec}", short_run, long_run, extra_count)
        for command in ("verify", "export"):
            short_run, long_run = (
                run_glasswork(
                    command, directory, *["--out", f"{directory} png", "--workers", 1] * (command == "export")
                )
                for directory in directories
            )
            yield format_marginal_row(f"`{command}`, a 2048² sample", short_run, long_run, extra_count)
        yield measure_load("`load`, a stored 2048² sample", directories[-1], 2048)
        yield measure_load("`load`, a 2048² sample from its recipe", recipe_dataset, 2048)
        yield measure_load("`load`, a 256² crop of that", recipe_dataset, 2048, crop=256)

    def measure_memory(self) -> Iterator[list[str]]:
        """Yield the cost of the search and of `load` on the test data's 81 Radiance panoramas, upscaled."""
        source_directory = self.scratch_directory / "enlarged"
        for path in sorted((get_test_data_directory() / "corpus").glob("*panoramas/*/*.hdr")):
            if not (upscaled_path := source_directory / path.parent.name / path.name).exists():
                call_in_subprocess(upscale_panorama, path, upscaled_path)
        cache_directory = self.scratch_directory / "enlarged cache"
        recipe_dataset = self.output_directory / "enlarged"
        arguments = [source_directory, "--set=splits.sources=1,0,0", "--cache", cache_directory, "--workers", 1]
        run_glasswork("sources", *arguments)
        result = run_glasswork("generate", *arguments, "--out", recipe_dataset, "--samples", 0, "--candidates", 30_000)
        filter_counts = Dataset.open(str(recipe_dataset)).funnel
        cache_bytes = sum(path.stat().st_size for path in cache_directory.rglob("*.pixels"))
        label = f"search, a candidate, with {cache_bytes / 1e9:.0f} GB of cache"
        yield format_row(label, result.cpu_seconds / filter_counts.candidates, result)
        label = f"`load`, an epoch of {filter_counts.kept:,} at 256² from recipes"
        yield measure_load(label, recipe_dataset, 256, max_count=filter_counts.kept)
        yield measure_load("`load`, 2048² from recipes", recipe_dataset, 2048, max_count=100)


if __name__ == "__main__":
    run_parts(RealSizeBenchmark, "ingest,label,commands,memory", ["item", "CPU ms", "peak MB"])
