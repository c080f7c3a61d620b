"""Phases, the unit that every executor runs, and the state that they share. Each stage defines its own `PHASES`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pipeline.config.job import Job
from pipeline.core.process import configure_allocator
from pipeline.planning.lock import check_output_lock
from pipeline.search.units import SearchCounts
from pipeline.shards.manifest import Shard

MapFunction = Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]]


@dataclass(frozen=True)
class SelectionPlan:
    """The result of selection, which is stored as JSON for resuming.

    Attributes:
        buckets: The indices of the buckets that hold selected recipes, in rank order.
        counts: By split and size, the number of selected recipes in each of `buckets`, for each lane in turn.
        pairs: The number of samples of each pair kind, including those from before an append.
    """

    buckets: list[int]
    counts: dict[str, dict[int, list[int]]]
    pairs: dict[str, int]


@dataclass(frozen=True)
class IndexSummary:
    """The shards and totals of one index file."""

    shards: list[Shard]
    key_count: int  # the number of distinct keys
    environments: list[dict[str, str]]  # the CPU and library versions of each worker


@dataclass(frozen=True)
class PipelineState:
    """The results that one phase passes to the next, each empty until its phase has run. Larger results are files."""

    search_counts: tuple[SearchCounts, ...] = ()  # sorted by work unit
    existing_keys: frozenset[str] | None = None  # the keys rendered before this append; None reads them from the index
    plan: SelectionPlan = field(default_factory=lambda: SelectionPlan([], {}, {}))
    indexes: tuple[IndexSummary, ...] = ()


INITIAL_STATE = PipelineState()


@dataclass(frozen=True)
class Phase:
    """A set of independent tasks. Each function takes the job first, and its name labels a step of the Beam graph.

    Attributes:
        list_tasks: Returns the tasks, given the state.
        run_task: Runs one task. It may be called more than once for a task.
        update_state: Returns the next state, given all results in any order and the current state.
        merge_group: If set, `run_task` returns (key, value) pairs, and this reduces each (key, values) to one result.
        label: Names the phase in the Beam graph, if its stage has several.
    """

    list_tasks: Callable[[Job, PipelineState], Iterable[Any]]
    run_task: Callable[[Job, Any], Any]
    update_state: Callable[[Job, list[Any], PipelineState], PipelineState]
    merge_group: Callable[[Job, tuple[Any, Iterable[Any]]], Any] | None = None
    label: str = ""


def call_stage(job: Job, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call one of a phase's functions, after checking that the job still holds its output lock."""
    configure_allocator()
    check_output_lock(job)
    return function(job, *arguments)


def run_phase(job: Job, phase: Phase, state: PipelineState, map_tasks: MapFunction = map) -> PipelineState:
    """Run `phase` without Beam, and return the next state. `map_tasks` maps a function over a list of tasks."""
    results = map_tasks(partial(call_stage, job, phase.run_task), list(call_stage(job, phase.list_tasks, state)))
    if phase.merge_group:
        groups = defaultdict(list)
        for pairs in results:
            for key, value in pairs:
                groups[key].append(value)
        results = map_tasks(partial(call_stage, job, phase.merge_group), list(groups.items()))
    return call_stage(job, phase.update_state, list(results), state)


def keep_state(job: Job, _: object, state: PipelineState) -> PipelineState:
    """Return `state` unchanged. This is the `update_state` of a phase whose tasks only write files."""
    return state
