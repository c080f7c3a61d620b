"""`glasswork estimate`: counts, costs, prices and warnings."""

import json
import shutil

import pytest

from pipeline import storage
from pipeline.cli import estimate
from pipeline.core.errors import GlassworkError
from pipeline.planning import read_estimates
from pipeline.planning.job_loader import load_job
from pipeline.planning.machines import DEFAULT_MACHINE, MachinePool
from pipeline.planning.prices import CloudCost, Prices
from pipeline.search.replay import RecipeLookup
from pipeline.search.worker_context import get_worker_context
from pipeline.shards.random_access import StoredSamples
from tests.pipeline.commands import run_glasswork


@pytest.fixture(autouse=True)
def small_pilot(monkeypatch):
    monkeypatch.setattr(estimate, "_PILOT_CANDIDATE_COUNT", 200)
    monkeypatch.setattr("pipeline.search.rounds.PILOT_CANDIDATES_PER_STRATUM", 50)
    monkeypatch.setattr(estimate, "_PILOT_PIXEL_COUNT", 0)


def test_dataflow_estimate_prints_counts_prices_and_warnings(corpus, cache, tmp_path):
    files = sorted(corpus.glob("*door/*"))
    rows = [f"{path},{path.parent.name}\n" for path in files] + [f"gone{i}.dng,indoor\n" for i in range(48)]
    (tmp_path / "all.csv").write_text("path,scene\n" + "".join(rows))
    flags = ["--cache", shutil.copytree(cache, tmp_path / "cache"), "--runner", "DataflowRunner", "--workers", 400]
    output = run_glasswork("estimate", tmp_path / "all.csv", "--samples", "1e6", "--sizes", "64,8192", *flags)
    assert f"{len(files)} usable before decoding, 48 skipped" in output and f"of the {len(files)} usable" in output
    assert (
        "with 100 machines of t2d-standard-4 (4 cores" in output and "with FlexRS" in output and "June 2026" in output
    )
    assert "--codec compact" in output and "train from recipes" in output
    assert "8192² has 0 of the 1,000,000 samples: at 8192² each crop must be" in output
    assert "too few for 1,000,000 samples" in output


def test_ingest_cost_of_one_file_excludes_decoder_start_up(corpus):
    photo = next(corpus.glob("outdoor/*.dng"))
    result = json.loads(run_glasswork("estimate", photo, "--kind", "lowlight", "--samples", 4, "--sizes", 16, "--json"))
    ingest_cost = result["stages"][0]
    assert 0 < ingest_cost["core_hours"] * 3600 < 2 and ingest_cost["bytes_read"] == photo.stat().st_size


def test_bill_uses_price_overrides():
    prices = Prices.from_assignments(["vcpu_hour=1", "gib_hour=0.5", "storage_gib_month=2"])
    assert CloudCost.from_usage(10, 0, 0, DEFAULT_MACHINE, prices).compute == 10 * (1 + 4 * 0.5)
    storage_bill = CloudCost.from_usage(0, 0, 3 << 30, DEFAULT_MACHINE, prices)
    assert storage_bill.storage_month == 6 and 0 < storage_bill.compute_flexrs < storage_bill.compute
    assert CloudCost.from_usage(0, 0, 0, DEFAULT_MACHINE, prices, request_count=10**7).core_hours > 1
    with pytest.raises(GlassworkError, match=r"--price cpu: .*vcpu_hour"):
        Prices.from_assignments(["cpu=1"])


@pytest.mark.parametrize(
    ("name", "cores", "gib"), [("n2-standard-8", 8, 32), ("n2-custom-6-3072", 6, 3), ("c3d-highmem-30-lssd", 30, 240)]
)
def test_worker_count_is_converted_to_machine_count(name, cores, gib):
    pool = MachinePool.from_options({"machine_type": name}, 2 * cores + 1)
    assert (pool.machine.core_count, pool.machine.memory_gib, pool.max_count) == (cores, gib, 3)


def test_read_estimate_matches_bytes_read_by_large_render(dataset, monkeypatch):
    job = load_job(dataset)
    context, recipes = (
        get_worker_context(job),
        RecipeLookup(job).read_recipes(StoredSamples(dataset, "train", 256).list_keys()).values(),
    )
    for recipe in recipes:  # loads the small crops for the context layer, which stay in memory
        context.simulator.render(recipe, 256)
    read_sizes, original_read = [], storage.read
    monkeypatch.setattr(
        storage, "read", lambda *arguments: read_sizes.append(len(data := original_read(*arguments))) or data
    )
    for recipe in recipes:
        context.simulator.render(recipe, 264)
    estimator = read_estimates.ReadEstimator(job.settings, context.sources)
    estimated_reads = len(recipes) * estimator.estimate_sample_reads(
        list(map(context.get_recipe_sources, recipes)), 264, 1
    )
    assert estimated_reads == pytest.approx([sum(read_sizes), len(read_sizes)], rel=0.35)
