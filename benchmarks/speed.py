"""Produce the speed table of docs/performance.md, with the baseline measured in the same run.

    python -m benchmarks.speed [--only search,render,...] [--corpora mix paper ...] [--repeats N] [--scratch DIR]

Each command is timed on a short job and a long one. The difference is the marginal cost per item, excluding startup.
Measurements alternate with the baseline's, and the table reports the median of the repeats. For example,
`--only search --corpora mix --repeats 1` measures only the search on the paper's mix.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import shutil
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow.parquet as pq
import rawpy

from benchmarks.large_sources import write_panoramas
from benchmarks.measure import (
    CommandResult,
    call_in_subprocess,
    generate_views,
    get_test_data_directory,
    measure_baseline_ms,
    run_glasswork,
    run_parts,
    run_python,
    run_time_sliced,
    write_mixed_manifest,
)
from colorproc.colour import encode_srgb
from pipeline.shards.manifest import Dataset
from pipeline.shards.tar import read_shard

Rows = Iterator[list[str]]
MeasurementT = TypeVar("MeasurementT")
REPEAT_COUNT = 3
CORPUS_NAMES = {
    "photos": "photos",
    "panoramas": "panoramas",
    "mix": "the paper's mix",
    "paper": "the paper's mix and rules",
    "unbalanced": "the paper's mix, unbalanced",
}
READ_LOOPS = {
    "in index order": [],
    "in random order": ["--order=random"],
    "in the batches of `batches`": ["--order=batches"],
    "in index order with the camera look": ["--look=camera"],
}
SLICE_SECONDS = (4, 2)  # for one worker and for two, so that both jobs finish together


@dataclass(frozen=True)
class MarginalCost:
    """The difference between a long run and a short run of one command."""

    cpu_ms: float
    candidate_count: int
    accepted_count: int
    sample_count: int
    peak_mb: float  # of the long run


def format_speedup_row(label: str, timings: Sequence[tuple[float, float]]) -> list[str]:
    """Return a table row with the medians and median speedup of (Glasswork ms, baseline ms) pairs."""
    median_ms, baseline_median_ms = map(statistics.median, zip(*timings, strict=True))
    speedup = statistics.median(baseline_ms / glasswork_ms for glasswork_ms, baseline_ms in timings)
    return [label, f"{median_ms:.3g} ms", f"{baseline_median_ms:,.0f} ms", f"{speedup:.{1 if speedup < 20 else 0}f}x"]


def time_read_loops(dataset: Dataset) -> dict[str, dict[str, float]]:
    """Return the result of `benchmarks.read_loop` for each of `READ_LOOPS`, each from a new process."""
    return {
        label: json.loads(run_python("-m", "benchmarks.read_loop", dataset.url, *options).output.splitlines()[-1])
        for label, options in READ_LOOPS.items()
    }


def compute_srgb_mse(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean squared error between two linear images after sRGB encoding."""
    return float(np.mean((encode_srgb(first.astype("f4")) - encode_srgb(second.astype("f4"))) ** 2))


class SpeedBenchmark:
    """Times the pipeline's stages through the command line."""

    def __init__(
        self,
        scratch_directory: Path,
        output_directory: Path,
        corpora: Collection[str] = tuple(CORPUS_NAMES),
        repeat_count: int = REPEAT_COUNT,
    ) -> None:
        self.corpora, self.repeat_count = corpora, repeat_count
        self.scratch_directory, self.output_directory = scratch_directory, output_directory
        self._directory_indices = itertools.count()

    def generate_dataset(
        self, *arguments: object, worker_count: int = 1, command: str = "generate", cache_directory: Path | None = None
    ) -> tuple[CommandResult, Dataset]:
        """Run `glasswork COMMAND` into a new directory, and return its resource usage and the dataset."""
        directory = self._allocate_directory()
        cache_directory = cache_directory or self.scratch_directory / "cache"
        result = run_glasswork(
            command, *arguments, "--out", directory, "--cache", cache_directory, "--workers", worker_count
        )
        return result, Dataset.open(str(directory))

    def compute_marginal_cost(
        self, short_arguments: Sequence[object], long_arguments: Sequence[object], command: str = "generate"
    ) -> MarginalCost:
        """Run `command` with each argument list, and return the difference between the two runs."""
        short_run, short_dataset = self.generate_dataset(*short_arguments, command=command)
        long_run, long_dataset = self.generate_dataset(*long_arguments, command=command)
        shutil.rmtree(short_dataset.url)
        shutil.rmtree(long_dataset.url)
        return MarginalCost(
            cpu_ms=1000 * (long_run.cpu_seconds - short_run.cpu_seconds),
            candidate_count=long_dataset.funnel.candidates - short_dataset.funnel.candidates,
            accepted_count=long_dataset.funnel.kept - short_dataset.funnel.kept,
            sample_count=long_dataset.count() - short_dataset.count(),
            peak_mb=long_run.peak_mb,
        )

    @cached_property
    def view_manifest(self) -> Path:
        """The manifest of the default corpus of simulated photos."""
        return generate_views(self.scratch_directory / "views")

    @cached_property
    def large_photo_dataset(self) -> Dataset:
        """A recipe-only dataset from 24 photos of 8.6 MP."""
        manifest = generate_views(self.scratch_directory / "large", view_count=1, width=3600)
        return self.generate_dataset(manifest, "--candidates", 4000, "--samples", 0)[1]

    @cached_property
    def paper_mix_arguments(self) -> list[object]:
        """The arguments for a corpus like the paper's, in which 85% of the indoor draws are from large panoramas."""
        manifest, weight = write_mixed_manifest(self.view_manifest, 0.85)
        return [manifest, f"--set=sources.panorama_weight={weight}"]

    def list_corpus_arguments(self, corpus: str) -> list[object]:
        """Return the sources and settings of the corpus with the key `corpus` in `CORPUS_NAMES`."""
        if corpus == "photos":
            return [self.view_manifest]
        if corpus == "panoramas":
            return [get_test_data_directory() / "corpus" / "panoramas"]
        # Without balancing, most samples combine two indoor scenes, and so two wide panoramas.
        options = {"mix": [], "paper": ["--preset=paper"], "unbalanced": ["--set=balance.even=false"]}
        return [*self.paper_mix_arguments, *options[corpus]]

    def alternate_with_baseline(
        self, measure: Callable[[], MeasurementT], stage: str, size: int = 256
    ) -> list[tuple[MeasurementT, float]]:
        """Return, for each repeat, a result of `measure` and the baseline's milliseconds per item for `stage`."""
        return [(measure(), measure_baseline_ms(stage, size)) for _ in range(self.repeat_count)]

    def measure_search(self) -> Rows:
        """Yield the search time per candidate and per accepted candidate, for each corpus."""
        candidate_counts = {"photos": 60_000, "panoramas": 8000, "mix": 20_000, "paper": 6000}
        for name, arguments, candidate_count in self._select_corpora(candidate_counts):
            short_arguments, long_arguments = (
                [*arguments, "--samples", 0, "--candidates", n] for n in (candidate_count // 10, candidate_count)
            )
            self.generate_dataset(*short_arguments)  # fills the source and kernel caches
            measure = functools.partial(self.compute_marginal_cost, short_arguments, long_arguments)
            results = self.alternate_with_baseline(measure, "search")
            acceptance_rate = results[0][0].accepted_count / results[0][0].candidate_count
            timings = [(cost.cpu_ms / cost.candidate_count, baseline_ms) for cost, baseline_ms in results]
            yield format_speedup_row(f"search on {name}, per candidate", timings)
            accepted_ms = statistics.median(cost.cpu_ms / cost.accepted_count for cost, _ in results)
            yield [f"the same, per accepted candidate ({acceptance_rate:.1%})", f"{accepted_ms:.1f} ms", "", ""]

    def measure_screens(self) -> Rows:
        """Count the candidates that the exact filters accept but the prefilters (`cull.screens`) reject.

        The prefilters' margins were tuned on other views (seed 0), on corpus/panoramas and on the demo's photos.
        """
        corpus = get_test_data_directory() / "corpus"
        held_out_manifest = generate_views(
            self.scratch_directory / "unseen",
            view_count=2,
            width=1200,
            seed=7,
            panorama_directory=corpus / "more_panoramas",
        )
        wide_panoramas = [
            call_in_subprocess(write_panoramas, self.scratch_directory / "panoramas", variant, 4)
            for variant in ("photos", "textured")
        ]
        cases: dict[str, list[object]] = {
            "new views": [held_out_manifest],
            "real RAWs and other panoramas": [corpus / "raw", corpus / "more_panoramas"],
            "7768-wide panoramas": [f"indoor={path}" for paths in wide_panoramas for path in paths],
        }
        for name, sources in cases.items():
            arguments = [*sources, "--candidates", 12_000, "--samples", 0, "--seed", 7, "--set=balance.even=false"]
            datasets = (
                self.generate_dataset(*arguments, f"--set=cull.screens={enabled}")[1] for enabled in ("true", "false")
            )
            prefiltered_keys, exact_keys = (
                set(pq.read_table(dataset.get_url("recipes"))["key"].to_pylist()) for dataset in datasets
            )
            false_rejections = f"{len(exact_keys - prefiltered_keys)} of {len(exact_keys):,}"
            yield [f"false rejections by the prefilters, {name}", false_rejections, "", ""]

    def measure_load(self) -> Rows:
        """Yield the time that `glasswork.load` takes to render a 256² sample from its recipe, for each corpus."""
        candidate_counts = {"photos": 20_000, "panoramas": 6000, "mix": 6000, "unbalanced": 4000}
        for name, arguments, candidate_count in self._select_corpora(candidate_counts):
            dataset = self.generate_dataset(*arguments, "--candidates", candidate_count, "--samples", 0)[1]
            run_python("-m", "benchmarks.read_loop", dataset.url, "--look=camera")  # fills the kernel cache
            results = self.alternate_with_baseline(functools.partial(time_read_loops, dataset), "render")
            for label in READ_LOOPS:
                timings = [(loops[label]["sample_ms"], baseline_ms) for loops, baseline_ms in results]
                yield format_speedup_row(f"256² sample from its recipe through `load`, {name}, {label}", timings)
            start_seconds = statistics.median(loop["start_seconds"] for loops, _ in results for loop in loops.values())
            yield ["the same, start-up until `load` returns", f"{start_seconds:.1f} s", "", ""]

    def measure_render(self) -> Rows:
        """Yield the time to render and write a 2048² sample, for each codec."""
        for codec in ("npy", "compact"):
            short_arguments, long_arguments = (
                [self.large_photo_dataset.url, "--sizes", 2048, "--samples", n, "--codec", codec] for n in (12, 48)
            )
            measure = functools.partial(self.compute_marginal_cost, short_arguments, long_arguments, "render")
            results = self.alternate_with_baseline(measure, "render", 2048)
            label = f"2048² sample, cache to {codec} shard (peak {max(cost.peak_mb for cost, _ in results):.0f} MB)"
            timings = [(cost.cpu_ms / cost.sample_count, baseline_ms) for cost, baseline_ms in results]
            yield format_speedup_row(label, timings)

    def measure_compact(self) -> Rows:
        """Yield the compact codec's compression ratio and lowest layer PSNR, relative to npy."""
        corpus = get_test_data_directory() / "corpus"
        _, real_dataset = self.generate_dataset(
            corpus / "raw", corpus / "panoramas", "--candidates", 1000, "--samples", 0
        )
        for name, recipe_dataset, size, sample_count in (
            ("256², real corpus", real_dataset, 256, 200),
            ("2048², simulated", self.large_photo_dataset, 2048, 10),
        ):
            datasets = [self._render_dataset(recipe_dataset, size, sample_count, codec) for codec in ("npy", "compact")]
            npy_bytes, compact_bytes = (sum(shard.bytes for shard in dataset.all_shards) for dataset in datasets)
            streams = (
                itertools.chain(*[read_shard(dataset, shard) for shard in dataset.all_shards]) for dataset in datasets
            )
            errors = [
                compute_srgb_mse(npy_sample.layers[layer], compact_sample.layers[layer])
                for npy_sample, compact_sample in zip(*streams, strict=True)
                for layer in "mtrc"
            ]
            yield [
                f"compact shards, {name}",
                f"worst layer {-10 * np.log10(max(errors)):.1f} dB",
                "",
                f"{npy_bytes / compact_bytes:.1f}x smaller",
            ]

    def measure_ingest(self) -> Rows:
        """Compare the time to ingest a 12 MP DNG with the time of rawpy's default processing."""
        (indoor_directory := self.scratch_directory / "one" / "indoor").mkdir(parents=True, exist_ok=True)
        shutil.copy(
            min((get_test_data_directory() / "corpus" / "panoramas" / "indoor").glob("*.hdr")),
            indoor_directory / "room.hdr",
        )
        view_directory = generate_views(
            self.scratch_directory / "12mp", view_count=9, width=4242, panorama_directory=indoor_directory.parent
        ).parent
        dng_paths, start_time = sorted(view_directory.glob("indoor/*.dng")), time.process_time()
        for path in dng_paths:
            with rawpy.imread(str(path)) as raw:
                raw.postprocess()
        rawpy_ms = 1000 * (time.process_time() - start_time) / len(dng_paths)
        _, short_run, long_run = (  # the first run is a warm-up
            run_glasswork("sources", *paths, "--cache", self._allocate_directory(), "--workers", 1)
            for paths in (dng_paths[:1], dng_paths[:1], dng_paths)
        )
        ingest_ms = 1000 * (long_run.cpu_seconds - short_run.cpu_seconds) / (len(dng_paths) - 1)
        yield [
            "ingest of a 12 MP DNG",
            f"{ingest_ms:.0f} ms",
            f"{rawpy_ms:.0f} ms (rawpy)",
            f"{ingest_ms / rawpy_ms:.2f} of its time",
        ]

    def measure_workers(self) -> Rows:
        """Yield the speedup of two workers over one, on a million candidates."""
        self.generate_dataset(self.view_manifest, "--samples", 0, "--candidates", 100)  # fills the caches
        cache_directory = self.scratch_directory / "cache"
        arguments = ["generate", self.view_manifest, "--samples=0", "--candidates=1e6", "--cache", cache_directory]
        timings = [
            run_time_sliced(
                [[*arguments, "--out", self._allocate_directory(), "--workers", n] for n in (1, 2)], SLICE_SECONDS
            )
            for _ in range(self.repeat_count)
        ]
        serial_median, parallel_median = map(statistics.median, zip(*timings, strict=True))
        speedup = statistics.median(serial_seconds / parallel_seconds for serial_seconds, parallel_seconds in timings)
        yield [
            "two workers against one, a million candidates",
            f"{parallel_median:.1f} s wall",
            f"{serial_median:.1f} s wall",
            f"{speedup:.2f}x",
        ]

    def measure_start(self) -> Rows:
        """Yield the wall time of a minimal job, of `glasswork --help` and of `import glasswork`."""
        arguments = [self.view_manifest, "--samples", 0, "--candidates", 30, "--set=cull.ssim=0,1"]
        for worker_count in (1, 2):
            seconds = statistics.median(
                self.generate_dataset(*arguments, worker_count=worker_count)[0].wall_seconds
                for _ in range(self.repeat_count)
            )
            yield [f"a warm run of 30 candidates, `--workers {worker_count}`", f"{seconds:.1f} s wall", "", ""]
        for label, command in (
            ("`glasswork --help`", ["-m", "pipeline", "--help"]),
            ("`import glasswork`", ["-c", "import glasswork"]),
        ):
            seconds = statistics.median(run_python(*command).wall_seconds for _ in range(self.repeat_count))
            yield [label, f"{seconds:.2f} s wall", "", ""]

    def _select_corpora(self, candidate_counts: dict[str, int]) -> Iterator[tuple[str, list[object], int]]:
        """Yield the name, arguments and candidate count of each corpus that `--corpora` selects."""
        for corpus, candidate_count in candidate_counts.items():
            if corpus in self.corpora:
                yield CORPUS_NAMES[corpus], self.list_corpus_arguments(corpus), candidate_count

    def _allocate_directory(self) -> Path:
        """Return an unused path in the output directory."""
        return self.output_directory / str(next(self._directory_indices))

    def _render_dataset(self, recipe_dataset: Dataset, size: int, sample_count: int, codec: str) -> Dataset:
        options = ["--sizes", size, "--samples", sample_count, "--codec", codec]
        return self.generate_dataset(recipe_dataset.url, *options, command="render")[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpora", nargs="+", choices=CORPUS_NAMES, default=CORPUS_NAMES, help="for search and load")
    parser.add_argument("--repeats", dest="repeat_count", type=int, default=REPEAT_COUNT, metavar="N")
    run_parts(
        SpeedBenchmark,
        "search,screens,load,render,compact,ingest,workers,start",
        ["workload", "Glasswork", "baseline", "ratio"],
        parser,
    )
