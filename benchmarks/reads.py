"""Count the cache reads of a scaled-down job on a Dask cluster and an S3 server, and compare them with the estimates.

    python -m benchmarks.reads

The job has the structure of the paper's: its sources are many times a worker's memory budget, most of their bytes are
panoramas, a subset of the pairs of blocks has tiles, and a render task writes 16 shards. Its panoramas are a twentieth
of the paper's in memory, and there are far fewer, so `shrink_limits` lowers the limits to match.
"""

from __future__ import annotations

import os
import tempfile
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np

import glasswork
from benchmarks.measure import format_markdown_table, generate_views, get_test_data_directory
from pipeline.planning import sample_order
from pipeline.planning.job_loader import load_job
from pipeline.planning.read_estimates import ReadEstimator
from pipeline.search import rounds
from pipeline.search.replay import RecipeLookup
from pipeline.search.worker_context import get_worker_context
from pipeline.shards.layout import INDEX, LISTING, PLAN, SOURCES
from pipeline.shards.manifest import Dataset
from pipeline.shards.random_access import StoredSamples
from pipeline.sources import candidate_space, memory_cache
from tests import loopback
from tests.dask_cluster import DaskCluster, upload_directory

_WORKER_COUNT = 2
_SETTINGS = {
    "candidates": 8000,
    "samples": 400,
    "sizes": (256, 264),
    "shard_mb": 12,
    "splits.sources": (1, 0, 0),
    "balance.even": False,
}


def shrink_limits() -> None:
    """Scale down the limits that make a job large. Every process of the job calls this."""
    memory_cache.MEMORY_BUDGET_BYTES, memory_cache._MAX_PREFETCH_BYTES = 14 << 20, 7 << 19
    candidate_space.BLOCK_BYTES, candidate_space.MATCHING_COUNT = (7 << 20, 20 << 20), 2
    sample_order.MIN_SHARDS_PER_LANE, sample_order.MIN_TASK_COUNT = 3, 4
    rounds.PILOT_CANDIDATES_PER_STRATUM = 20


class CountingProxy:
    """Forwards requests to an S3 server, and counts the (bytes, requests) of successful cache reads in each stage."""

    def __init__(self, server_port: int) -> None:
        self.reads_by_stage = defaultdict[str, np.ndarray](lambda: np.zeros(2))
        self._server_port, self._stage, self._lock = server_port, "ingest", threading.Lock()

    def handle_request(self, method: str, path: str, headers: dict[str, str], body: bytes) -> object:
        """Forward one request. A stage begins when the previous one writes its result."""
        status, response_headers, content = loopback.forward_request(self._server_port, method, path, headers, body)
        with self._lock:
            for name, stage in ((LISTING, "ingest"), (SOURCES, "search"), (PLAN, "render"), (f"{INDEX}/", "publish")):
                if method == "PUT" and "/out/" in path and f"/{name}" in path:
                    self._stage = stage
            if method == "GET" and "/cache/" in path and status < 300:
                self.reads_by_stage[self._stage] += len(content), 1
        return status, response_headers, content


def upload_sources(directory: Path, url: str) -> list[str]:
    """Upload the test data's panoramas and two simulated photos of each to `url`, and return the SOURCE arguments."""
    upload_directory(generate_views(directory / "views", view_count=2).parent, f"{url}/views")
    upload_directory(get_test_data_directory() / "corpus" / "panoramas", f"{url}/panoramas")
    return [f"{url}/views/truth.csv", f"indoor={url}/panoramas"]


def run_job(directory: Path, sources: list[str], url: str) -> Dataset:
    """Generate the dataset on a cluster whose workers call `shrink_limits` at start-up."""
    (directory / "sitecustomize.py").write_text("import benchmarks.reads\n\nbenchmarks.reads.shrink_limits()\n")
    environment = {"PYTHONPATH": os.pathsep.join([str(directory), str(Path(__file__).parents[1])])}
    with DaskCluster(directory) as cluster:
        cluster.start_worker(f"--nthreads={_WORKER_COUNT}", environment=environment)
        dataset = glasswork.generate(
            sources, f"{url}/out", cache=f"{url}/cache", settings=_SETTINGS, scheduler=cluster.address
        )
    assert dataset
    return dataset


def estimate_reads(dataset: Dataset) -> dict[str, np.ndarray]:
    """Return the estimated (bytes, requests) of each stage, and those of rendering if no task reused a source."""
    job = load_job(dataset)
    context = get_worker_context(job)
    estimator, lookup = ReadEstimator(job.settings, context.sources), RecipeLookup(job)
    reads = defaultdict[str, np.ndarray](lambda: np.zeros(2))
    reads["search"] += estimator.estimate_search_reads(dataset.funnel.candidates, _WORKER_COUNT)
    for size in dataset.sizes:
        recipes = lookup.read_recipes(StoredSamples(dataset, "train", size).list_keys()).values()
        samples = list(map(context.get_recipe_sources, recipes))
        for stage, sample_count in (("render", len(samples)), ("render without runs", 1)):
            reads[stage] += len(samples) * estimator.estimate_sample_reads(samples, size, sample_count)
    return reads


def main() -> None:
    """Run the job, and print the estimated and the counted reads of each stage."""
    shrink_limits()
    with tempfile.TemporaryDirectory() as directory, loopback.run_s3_server() as server_port:
        proxy, url = CountingProxy(server_port), f"s3://{loopback.BUCKET}"
        with loopback.serve_http(proxy.handle_request, keep_alive=True) as proxy_port:
            loopback.configure_aws_environment(proxy_port)
            dataset = run_job(Path(directory), upload_sources(Path(directory), url), url)
            estimates = estimate_reads(dataset)
    rows = []
    for stage, (byte_count, request_count) in estimates.items():
        counts = proxy.reads_by_stage.get(stage)
        counted_cells = ["", ""] if counts is None else [f"{counts[0] / 1e6:,.0f}", f"{counts[1]:,.0f}"]
        rows.append([stage, f"{byte_count / 1e6:,.0f}", f"{request_count:,.0f}", *counted_cells])
    print(f"{dataset.funnel.candidates:,} candidates; {dataset.count():,} samples in {len(dataset.all_shards)} shards")
    print(format_markdown_table(["stage", "estimated MB", "requests", "counted MB", "requests"], rows))


if __name__ == "__main__":
    main()
