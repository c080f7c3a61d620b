"""`glasswork estimate`: runs the real stages on a small pilot job, and extrapolates their cost to the full job."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rich.filesize import decimal

from pipeline import storage
from pipeline.cli.summary import print_filter_counts
from pipeline.config.job import Job
from pipeline.config.settings import Settings
from pipeline.core.console import print_message, print_table
from pipeline.core.hashing import hash_to_fraction
from pipeline.core.process import configure_allocator, get_core_count
from pipeline.executors import launch
from pipeline.executors.base import Executor
from pipeline.planning import diagnostics, disk_space, preflight, read_estimates
from pipeline.planning.machines import MachinePool
from pipeline.planning.prices import DEFAULT_PRICES_DESCRIPTION, CloudCost, Prices
from pipeline.planning.tasks import Task, prepare_output_directory
from pipeline.search.rounds import (
    ROUND_COUNT,
    get_accepted_target,
    get_candidate_limit,
    get_pilot_size,
    get_stratum,
    get_stratum_fractions,
    plan_round,
)
from pipeline.search.units import SearchCounts, compute_renderable_mask, sum_search_counts
from pipeline.search.worker_context import get_worker_context
from pipeline.shards.codec import Codec
from pipeline.shards.layout import RECIPES
from pipeline.shards.manifest import FilterCounts
from pipeline.shards.tar import write_shard
from pipeline.sources.candidate_space import CandidateSpace
from pipeline.sources.listing.listed_file import ListedFile
from pipeline.stages import render, search
from pipeline.stages.ingest import ingest_batch, write_catalogue
from pipeline.storage import serialization
from pipeline.storage.temporary import TemporaryDirectory
from pipeline.storage.tree import get_suffix

_MAX_PILOT_FILES, _MAX_PILOT_BYTES, _MIN_PILOT_FILES = 200, 1 << 30, 40
_PILOT_CANDIDATE_COUNT = 4000
_PILOT_PIXEL_COUNT = 6 * 2048**2  # rendered for each size and codec, clamped to between 4 and 50 samples
_REDUCED_SIZE = 1024  # the largest size of the cheaper `--sizes` alternative
_DEFAULT_MACHINE_COUNT = 20  # for the wall time on Dataflow, if the flags set no maximum
_PAPER_USES_PER_SOURCE = 170  # 1.3 million samples, each from two of the paper's 15,000 sources
_MAX_USES_PER_SOURCE = 1000  # more than this gives a warning
_REQUESTED_JOB_LABEL = "as asked"  # a key in the JSON output
Result = TypeVar("Result")


@dataclass(frozen=True)
class Cost:
    """The estimated cost of one stage, or of a full job. The field names are keys in the JSON output."""

    stage: str
    count: int  # files, candidates or samples
    core_hours: float
    bytes: int  # bytes written
    bytes_read: int
    requests: int = 0  # storage requests, if all files are in a bucket

    @classmethod
    def from_stages(cls, label: str, costs: Sequence[Cost]) -> Cost:
        """Sum the `costs` of a job's stages. The result's `count` is the number of samples over all sizes."""
        sample_count = sum(cost.count for cost in costs if cost.stage.startswith("render"))
        bytes_written, bytes_read = sum(cost.bytes for cost in costs), sum(cost.bytes_read for cost in costs)
        core_hours, request_count = sum(cost.core_hours for cost in costs), sum(cost.requests for cost in costs)
        return cls(label, sample_count, core_hours, bytes_written, bytes_read, request_count)


@dataclass(frozen=True)
class Estimate:
    """The result of `glasswork estimate`. The field names are keys in the JSON output."""

    sources: list[str]  # lines of text: the number of usable files, and the reasons for skipping others
    pilot_files: int
    pilot: FilterCounts
    keep_rate: float
    stages: list[Cost]
    choices: list[Cost]  # totals of the requested job, then of its cheaper alternatives
    bills: dict[str, CloudCost]  # the Dataflow price of each choice; empty for other executors
    notes: list[str]


def run_estimate(
    source_arguments: Sequence[str],
    settings: Settings,
    cache_directory: str | None,
    c5_path: str | None,
    executor: Executor,
    price_overrides: Sequence[str] = (),
    as_json: bool = False,
) -> None:
    """Run a pilot in a temporary directory, and print its cost extrapolated to the job that `settings` describes.

    The pilot always runs in this process, so that its CPU time can be measured. `executor` only supplies the machine
    type to price.

    Raises:
        GlassworkError: If the sources form no pair, or the pilot accepts no candidate.
    """
    prices = Prices.from_assignments(price_overrides)
    configure_allocator()
    with TemporaryDirectory("estimate") as temporary_directory:
        request = launch.create_source_request(
            source_arguments, temporary_directory, settings, cache_directory, c5_path, decode_timeout=None
        )
        preflight.validate_sources(request.job, request.files)
        usable_files = preflight.filter_usable_files(request.job, request.files)
        pilot_files = _select_pilot_files(usable_files)
        pilot_settings = settings.model_copy(update={"candidates": _PILOT_CANDIDATE_COUNT})
        if len(pilot_files) < len(usable_files):  # a small subset is more representative as one split than as three
            split_settings = pilot_settings.splits.model_copy(update={"sources": (1, 0, 0), "pinned": None})
            source_settings = pilot_settings.sources.model_copy(update={"photos_per_camera": 1})
            pilot_settings = pilot_settings.model_copy(update={"splits": split_settings, "sources": source_settings})
        job = request.job.replace_spec(settings=pilot_settings)
        prepare_output_directory(Task(job), replace(request, files=pilot_files))
        ingest_cost = _estimate_ingest_cost(job, pilot_files, usable_files)
        search_counts, search_seconds = _run_pilot_search(job)
        filter_counts = sum_search_counts(search_counts)
        if not filter_counts.kept:
            diagnostics.abort_job(job, diagnostics.format_no_samples_error(settings, filter_counts))
        pilot = _Pilot(job, settings, search_counts, len(usable_files) / len(pilot_files))
        common_costs = [ingest_cost, pilot.estimate_search_cost(search_seconds, _get_worker_count(executor))]
        render_costs = [pilot.estimate_render_cost(size, settings.codec) for size in settings.sizes]
        render_costs_by_choice = {_REQUESTED_JOB_LABEL: render_costs, **pilot.estimate_alternatives(render_costs)}
        notes = list(pilot.generate_warnings(render_costs))
    choices = [Cost.from_stages(label, [*common_costs, *costs]) for label, costs in render_costs_by_choice.items()]
    pool = executor.machine_pool
    estimate = Estimate(
        sources=list(preflight.describe_sources(request.job, request.files)),
        pilot_files=len(pilot_files),
        pilot=filter_counts,
        keep_rate=filter_counts.kept / filter_counts.candidates,
        stages=common_costs + render_costs,
        choices=choices,
        bills={
            choice.stage: CloudCost.from_usage(
                choice.core_hours, choice.bytes_read, choice.bytes, pool.machine, prices, choice.requests
            )
            for choice in choices
            if pool
        },
        notes=notes,
    )
    if as_json:
        print(serialization.to_json(estimate).decode())
    else:
        _print_estimate(estimate, settings.kind, executor, prices)


def _get_worker_count(executor: Executor) -> int:
    if pool := executor.machine_pool:
        return (pool.max_count or _DEFAULT_MACHINE_COUNT) * pool.machine.core_count
    return executor.worker_count or get_core_count()


def _print_estimate(estimate: Estimate, kind_name: str, executor: Executor, prices: Prices) -> None:
    """Print the pilot's results, the cost of each stage, and the wall time of the job and its alternatives."""
    print_message("\n".join(estimate.sources))
    print_message(f"Pilot run on {estimate.pilot_files:,} of the {estimate.stages[0].count:,} usable files:\n")
    print_filter_counts(kind_name, estimate.pilot)
    rows = [(cost.stage, cost.count, *_format_cost(cost)) for cost in estimate.stages]
    print_table(
        ("full job", "count", "core-hours", "reads", "writes"),
        [*rows, ("total", "", *_format_cost(estimate.choices[0]))],
    )
    print_message(f"Keep rate: {estimate.keep_rate:.1%} of the candidates.")
    if executor.machine_pool:
        _print_bills(estimate, executor.machine_pool, prices)
    else:
        worker_count = _get_worker_count(executor)
        print_message(f"The hours assume {worker_count} cores as fast as this machine's, and no waiting for storage.\n")
        choice_rows = [
            (choice.stage, _format_number(choice.core_hours / worker_count), *_format_cost(choice))
            for choice in estimate.choices
        ]
        print_table(("", "hours", "core-hours", "reads", "writes"), choice_rows)
    for note in estimate.notes:
        print_message(f"Note: {note}")


def _print_bills(estimate: Estimate, pool: MachinePool, prices: Prices) -> None:
    machine, machine_count = pool.machine, pool.max_count or _DEFAULT_MACHINE_COUNT
    print_message(
        f"On Dataflow, with {machine_count:,} machines of {machine}, including the CPU time for data transfer:\n"
    )
    rows = []
    for choice in estimate.choices:
        bill = estimate.bills[choice.stage]
        hours = _format_number(bill.core_hours / (machine_count * machine.core_count))
        amounts = (f"${amount:,.2f}" for amount in (bill.compute, bill.compute_flexrs, bill.storage_month))
        rows.append((choice.stage, hours, decimal(choice.bytes_read), decimal(choice.bytes), *amounts))
    print_table(("", "hours", "reads", "writes", "compute", "with FlexRS", "storage per month"), rows)
    price_list = ", ".join(f"{name}={dollars}" for name, dollars in prices)
    print_message(
        f"Prices: {price_list}. The defaults are {DEFAULT_PRICES_DESCRIPTION}; override one with --price NAME=DOLLARS."
    )
    print_message(
        "Expect a higher cost: this assumes that a vCPU is as fast as this machine's cores, and that no worker idles."
    )


def _format_cost(cost: Cost) -> tuple[str, str, str]:
    """Return the table cells for core-hours, bytes read and bytes written."""
    return _format_number(cost.core_hours), decimal(cost.bytes_read), decimal(cost.bytes)


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class _Pilot:
    """A pilot job whose search has finished. Its methods extrapolate to the full job."""

    job: Job
    settings: Settings  # of the full job
    search_counts: Sequence[SearchCounts]
    file_ratio: float  # the full job's file count divided by the pilot's

    @property
    def read_estimator(self) -> read_estimates.ReadEstimator:
        """The estimator of the full job's reads."""
        return read_estimates.ReadEstimator(self.settings, get_worker_context(self.job).sources, self.file_ratio)

    @property
    def sample_count(self) -> float:
        """The expected number of samples of the full job."""
        return disk_space.estimate_sample_count(self.settings, self.search_counts)

    def estimate_search_cost(self, pilot_seconds: float, worker_count: int) -> Cost:
        """Scale the pilot search's CPU time and recipe files to the full job's candidate count."""
        candidate_count = self.settings.candidates or _estimate_candidate_count(
            get_worker_context(self.job).space, self.settings, self.search_counts
        )
        scale = candidate_count / sum_search_counts(self.search_counts).candidates
        bytes_written = scale * sum(file.size for file in storage.list_files(self.job.get_url(RECIPES)))
        reads = self.read_estimator.estimate_search_reads(candidate_count, worker_count)
        return Cost("search", candidate_count, pilot_seconds * scale / 3600, round(bytes_written), *map(round, reads))

    def estimate_render_cost(self, size: int, codec: Codec) -> Cost:
        """Render a few samples at `size` with `codec`, and scale their cost to the full job's sample count."""
        context, recipes = get_worker_context(self.job), self._read_renderable_recipes(size)
        renderable_count = self.sample_count * len(recipes) / sum_search_counts(self.search_counts).kept
        sample_count = round(self.settings.apply_size_limit(size, renderable_count))
        if not sample_count:
            return Cost(f"render {size}²", 0, 0, 0, 0)
        source_lists = list(map(context.get_recipe_sources, recipes))
        reads = sample_count * self.read_estimator.estimate_sample_reads(source_lists, size, self.sample_count)
        timed_recipes = recipes[: min(max(_PILOT_PIXEL_COUNT // size**2, 4), 50)]
        dataset = replace(context.dataset, codec=codec)
        write_shard(
            dataset, "train", size, 0, render.render_samples(self.job, timed_recipes[:1], size)
        )  # loads the kernels
        samples = render.render_samples(self.job, timed_recipes, size)
        (shard, _), seconds = _measure_cpu_time(lambda: write_shard(dataset, "train", size, 0, samples))
        storage.delete_file(self.job.get_url(shard.path))
        scale = sample_count / len(timed_recipes)
        shard_count = shard.bytes * scale / (self.settings.shard_mb * 1e6)
        return Cost(
            f"render {size}²",
            sample_count,
            seconds * scale / 3600,
            round(shard.bytes * scale),
            round(reads[0]),
            round(reads[1] + read_estimates.REQUESTS_PER_SHARD * shard_count),
        )

    def estimate_alternatives(self, render_costs: Sequence[Cost]) -> dict[str, list[Cost]]:
        """Return the render costs under each command-line option that would reduce `render_costs`, by option."""
        sizes, codec = self.settings.sizes, self.settings.codec
        if not any(cost.count for cost in render_costs):
            return {}
        alternatives = {}
        if codec != "compact":
            alternatives["--codec compact"] = [self.estimate_render_cost(size, "compact") for size in sizes]
        reduced_costs = {size: cost for size, cost in zip(sizes, render_costs, strict=True) if size <= _REDUCED_SIZE}
        if len(reduced_costs) < len(sizes) and render_costs[-1].count and sizes[-1] not in self.settings.size_limits:
            reduced_costs[_REDUCED_SIZE] = reduced_costs.get(_REDUCED_SIZE) or self.estimate_render_cost(
                _REDUCED_SIZE, codec
            )
            alternatives[f"--sizes {','.join(map(str, reduced_costs))}"] = list(reduced_costs.values())
        return alternatives | {"--samples 0 (train from recipes)": []}

    def generate_warnings(self, render_costs: Sequence[Cost]) -> Iterator[str]:
        """Yield a warning if the job would give too few samples, or would use each source too often."""
        context, sample_count = get_worker_context(self.job), self.sample_count
        for size, cost in zip(self.settings.sizes, render_costs, strict=True):
            if cost.count < self.settings.apply_size_limit(size, sample_count) / 2 or (sample_count and not cost.count):
                reason = diagnostics.explain_unrendered_size(self.settings, size)
                yield f"{size}² has {cost.count:,} of the {sample_count:,.0f} samples: {reason}."
        if self.settings.sample_count and sample_count < self.settings.sample_count:
            yield f"the search will find only about {sample_count:,.0f} of {self.settings.sample_count:,} samples."
        source_count = self.file_ratio * len(context.sources)
        uses_per_source = sample_count * len(context.kind.schema.source_columns) / source_count
        if uses_per_source > _MAX_USES_PER_SOURCE:
            yield (
                f"{source_count:,.0f} sources are too few for {sample_count:,.0f} samples: each source would appear "
                f"in about {uses_per_source:,.0f} samples, compared with about {_PAPER_USES_PER_SOURCE} in the paper. "
                "Add sources, or lower --samples."
            )

    def _read_renderable_recipes(self, size: int) -> list[Any]:
        """Return the pilot's recipes that can be rendered at `size`, in rank order."""
        recipes: list[Any] = []
        for counts in self.search_counts:
            rows = serialization.read_table(self.job.get_url(RECIPES, counts.unit.name))
            renderable_rows = rows.filter(compute_renderable_mask(rows, size, self.settings))
            recipes += serialization.from_table(get_worker_context(self.job).kind.recipe, renderable_rows)
        return sorted(recipes, key=lambda recipe: hash_to_fraction("rank", recipe.key))


def _select_pilot_files(files: Sequence[ListedFile]) -> list[ListedFile]:
    """Return a deterministic sample of `files`, stratified by source root and scene."""
    strata = defaultdict(list)
    for file in sorted(files, key=lambda file: hash_to_fraction("pilot", file.path)):
        strata[file.root, file.scene].append(file)
    quantiles = {file.path: i / len(members) for members in strata.values() for i, file in enumerate(members)}
    max_count = _MAX_PILOT_BYTES * len(files) // max(sum(file.size for file in files), 1)
    return sorted(files, key=lambda file: quantiles[file.path])[
        : max(min(max_count, _MAX_PILOT_FILES), _MIN_PILOT_FILES)
    ]


def _measure_cpu_time(function: Callable[[], Result]) -> tuple[Result, float]:
    """Call `function`, and return its result and the CPU seconds that this process used."""
    start_time = time.process_time()
    return function(), time.process_time() - start_time


def _estimate_ingest_cost(job: Job, pilot_files: Sequence[ListedFile], all_files: Sequence[ListedFile]) -> Cost:
    """Ingest `pilot_files` and write their catalogue, then scale the cost to `all_files` by total file size.

    To exclude the time for loading decoders, the smallest file of each format is first decoded into a separate cache.
    """
    smallest_by_suffix = {get_suffix(file.path): file for file in sorted(pilot_files, key=lambda file: -file.size)}
    ingest_batch(job.replace_spec(cache_directory=job.get_url("warm-up")), list(smallest_by_suffix.values()))
    sources, seconds = _measure_cpu_time(lambda: ingest_batch(job, list(pilot_files)))
    write_catalogue(job, [sources])
    total_bytes = sum(file.size for file in all_files)
    scale = total_bytes / max(sum(file.size for file in pilot_files), 1)
    bytes_by_path = {result.file.path: result.cached_bytes for result in sources}
    cache_bytes = sum(bytes_by_path[source.path] for source in get_worker_context(job).sources)
    request_count = read_estimates.REQUESTS_PER_SOURCE_FILE * len(all_files)
    return Cost(
        "ingest", len(all_files), seconds * scale / 3600, round(cache_bytes * scale), total_bytes, request_count
    )


def _run_pilot_search(job: Job) -> tuple[list[SearchCounts], float]:
    """Run all search rounds, and return the counts of their work units and their CPU seconds.

    The first round also loads the kernels and the sources, so its time is extrapolated from the other rounds.
    """
    context, search_counts = get_worker_context(job), list[SearchCounts]()

    def run_rounds(round_indices: range) -> int:
        for round_index in round_indices:
            search_counts.extend(
                [
                    search.search_unit(job, unit)
                    for unit in plan_round(context.space, job.settings, round_index, search_counts)
                ]
            )
        return sum_search_counts(search_counts).candidates

    if not (untimed_count := run_rounds(range(1))):
        diagnostics.abort_job(job, diagnostics.format_no_pairs_error(job, context.catalogue))
    total_count, seconds = _measure_cpu_time(lambda: run_rounds(range(1, ROUND_COUNT)))
    return search_counts, seconds * total_count / (total_count - untimed_count)


def _estimate_candidate_count(space: CandidateSpace, settings: Settings, search_counts: Sequence[SearchCounts]) -> int:
    """Estimate how many candidates a search sized by `settings.samples` evaluates, at the pilot's acceptance rates."""
    evaluated_counts, accepted_counts = Counter[str](), Counter[str]()
    for counts in search_counts:
        evaluated_counts[get_stratum(settings, counts.pair)] += counts.candidates
        accepted_counts[get_stratum(settings, counts.pair)] += counts.kept
    candidates_per_acceptance = sum(
        stratum_fraction * evaluated_counts[name] / max(accepted_counts[name], 0.5)
        for name, stratum_fraction in get_stratum_fractions(settings, (counts.pair for counts in search_counts)).items()
    )
    return min(
        max(
            round(candidates_per_acceptance * get_accepted_target(settings)),
            get_pilot_size(space, settings, len(evaluated_counts)),
        ),
        get_candidate_limit(settings),
    )
