"""Measure the fraction of CPU time that a search and a 2048² render spend verifying cache checksums.

python -m benchmarks.cache_checks [--scratch DIR]
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq

import glasswork
from benchmarks.measure import generate_views, get_test_data_directory, run_parts
from pipeline.core.hashing import compute_buffer_crc32c
from pipeline.core.process import configure_allocator
from pipeline.planning.job_loader import load_job
from pipeline.search.replay import RecipeLookup
from pipeline.search.units import list_stored_units
from pipeline.search.worker_context import get_worker_context
from pipeline.shards.manifest import Dataset
from pipeline.sources import cache_reader

Rows = Iterator[list[str]]


def measure_checksum_time(label: str, workload: Callable[[], object]) -> list[str]:
    """Run `workload`, and return a table row with its CPU time and the part of it spent on cache checksums."""
    checksum_seconds = []

    def compute_timed_checksum(data: bytes) -> int:
        start_time = time.thread_time()
        checksum = compute_buffer_crc32c(data)
        checksum_seconds.append(time.thread_time() - start_time)
        return checksum

    with mock.patch.object(cache_reader, compute_buffer_crc32c.__name__, compute_timed_checksum):
        start_time = time.process_time()
        workload()
        total_seconds = time.process_time() - start_time
    checksum_fraction = sum(checksum_seconds) / total_seconds
    return [label, f"{total_seconds:.2f} s", f"{sum(checksum_seconds):.3f} s", f"{checksum_fraction:.1%}"]


class ChecksumBenchmark:
    """Measures checksum overhead in the search and render stages."""

    def __init__(self, scratch_directory: Path, output_directory: Path) -> None:
        self.scratch_directory = scratch_directory
        self.output_directory = output_directory
        configure_allocator()

    def generate_recipes(self, manifest: Path, dataset_name: str, candidate_count: int) -> Dataset:
        """Generate a recipe-only dataset from the sources in `manifest`."""
        dataset = glasswork.generate(
            manifest,
            self.output_directory / dataset_name,
            candidates=candidate_count,
            cache=self.scratch_directory / "cache",
            samples=0,
            workers=1,
            settings={"splits.sources": (1, 0, 0)},
        )
        assert dataset is not None  # only a dry run or a template returns None
        return dataset

    def measure_search(self) -> Rows:
        """Measure a short search. This is the worst case: each source is read once, however many candidates use it."""
        manifest = generate_views(self.scratch_directory / "checked views", view_count=2)
        job = load_job(self.generate_recipes(manifest, "search", 2000))

        def evaluate_candidates() -> None:
            context = get_worker_context(job.replace_context(launch_id="empty memory cache"))
            for unit in list_stored_units(job.directory):
                list(
                    context.simulator.search_candidates(
                        context.space.tiles[unit.tile].sample_candidates(0, unit.start, unit.stop)
                    )
                )

        yield measure_checksum_time("search of 2,000 candidates", evaluate_candidates)

    def measure_render(self) -> Rows:
        """Measure 2048² renders from simulated 12 MP photos of four panoramas."""
        panorama_directory = self.output_directory / "panoramas"
        for scene in ("indoor", "outdoor"):
            (panorama_directory / scene).mkdir(parents=True)
            for path in sorted((get_test_data_directory() / "corpus" / "panoramas" / scene).glob("*.hdr"))[:2]:
                (panorama_directory / scene / path.name).symlink_to(path)
        view_directory = self.scratch_directory / "checked large"
        manifest = generate_views(view_directory, view_count=1, width=4200, panorama_directory=panorama_directory)
        dataset = self.generate_recipes(manifest, "render", 500)
        job = load_job(dataset)
        keys = pq.read_table(dataset.get_url("recipes"))["key"].to_pylist()[:21]
        warm_up_recipe, *recipes = RecipeLookup(job).read_recipes(keys).values()
        simulator = get_worker_context(job).simulator
        simulator.render(warm_up_recipe, 2048)  # loads the compiled kernels
        label = f"{len(recipes)} renders at 2048², from 12 MP photos"
        yield measure_checksum_time(label, lambda: [simulator.render(recipe, 2048).keys() for recipe in recipes])


if __name__ == "__main__":
    run_parts(ChecksumBenchmark, "search,render", ["workload", "CPU time", "checksum time", "fraction"])
