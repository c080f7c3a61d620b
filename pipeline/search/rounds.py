"""Plans the three search rounds and splits each into work units.

Round 0 is a pilot that measures acceptance rates, round 1 is sized from those rates, and round 2 covers the remaining
deficit. Candidates are allocated by stratum: one pair kind if pair kinds are balanced, and otherwise all of them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.config.settings import Settings
from pipeline.core.hashing import apportion_counts
from pipeline.search.units import SearchCounts, WorkUnit
from pipeline.sources.candidate_space import CandidateSpace

ROUND_COUNT = 3
HELD_OUT_SPLITS = ("val", "test")
_HELD_OUT_DIVISOR = 10  # `splits.fewest` raises a held-out split to at most a tenth of the samples
PILOT_CANDIDATES_PER_STRATUM = 1000  # candidates per stratum
_MIN_PICTURE_PILOT_CANDIDATES = 64  # per stratum
_PICTURE_PILOT_FACTOR = 4  # pilot candidates for each accepted candidate that a search on pictures needs
_PILOT_DIVISOR = 4  # the pilot uses at most a quarter of `settings.candidates`
_MIN_CANDIDATE_LIMIT = 20_000  # for a search that is sized by `settings.samples`
_UNITS_PER_ROUND = 64
_MIN_UNIT_SIZE = 2000  # planning a unit and writing its file cost as much as evaluating 10 to 40 candidates
_MAX_UNIT_SIZE = 150_000
_MIN_ACCEPTED_FOR_RATE = 10  # an acceptance rate measured from fewer accepted candidates is unreliable
_MAX_USES_OVERSAMPLING = 4  # `balance.max_uses` makes selection skip many accepted candidates


def is_evenly_balanced(settings: Settings) -> bool:
    """Return whether all pair kinds get equal fractions, in which case the others cover the deficit of one."""
    return settings.balance.even and not settings.balance.shares


def get_stratum(settings: Settings, pair: str) -> str:
    """Return the stratum of the pair kind `pair`: itself if pair kinds are balanced, and otherwise "all"."""
    return pair if settings.balance.shares or settings.balance.even else "all"


def get_stratum_fractions(settings: Settings, pairs: Iterable[str]) -> dict[str, float]:
    """Return each stratum's fraction of the samples, given the pair kinds `pairs` that the sources can form."""
    weights = settings.balance.shares or {get_stratum(settings, pair): 1.0 for pair in pairs}
    return {name: weight / sum(weights.values()) for name, weight in sorted(weights.items()) if weight}


def get_candidate_limit(settings: Settings) -> int:
    """Return the maximum number of candidates that the search may evaluate in all rounds together."""
    return settings.candidates or max(
        _MIN_CANDIDATE_LIMIT, (settings.sample_count or 0) * settings.candidates_per_sample
    )


def get_accepted_target(settings: Settings) -> int:
    """Return the number of accepted candidates that a search sized by `settings.samples` must find."""
    return (settings.sample_count or 0) * (_MAX_USES_OVERSAMPLING if settings.balance.max_uses else 1)


def get_pilot_size(space: CandidateSpace, settings: Settings, stratum_count: int) -> int:
    """Return the maximum number of candidates in the pilot round.

    About half of the candidates from pictures are accepted, and each of those runs every exact test. If most sources
    are pictures, the pilot is therefore limited to what a small `settings.samples` needs.
    """
    full_size = PILOT_CANDIDATES_PER_STRATUM * stratum_count
    blocks = {block for tile in space.tiles for block in tile.blocks}
    picture_flags = [source.as_picture for block in blocks for source in block.sources]
    if settings.candidates or settings.balance.max_uses or 2 * sum(picture_flags) <= len(picture_flags):
        return full_size
    min_size = _MIN_PICTURE_PILOT_CANDIDATES * stratum_count
    return min(max(_PICTURE_PILOT_FACTOR * get_accepted_target(settings), min_size), full_size)


@dataclass(frozen=True)
class _Strata:
    """The search's totals so far. Each array has one element for each stratum that has a tile."""

    fractions: np.ndarray  # target fractions of the samples
    evaluated_counts: np.ndarray
    accepted_counts: np.ndarray

    @property
    def candidates_per_acceptance(self) -> np.ndarray:
        return _estimate_candidates_per_acceptance(self.evaluated_counts, self.accepted_counts)


def plan_round(
    space: CandidateSpace, settings: Settings, round_index: int, search_counts: Sequence[SearchCounts]
) -> list[WorkUnit]:
    """Return the work units of round `round_index`, given the `search_counts` of all units of the previous rounds."""
    evaluated_counts = np.zeros(len(space.tiles), np.int64)
    accepted_counts = np.zeros(len(space.tiles), np.int64)
    for counts in search_counts:
        evaluated_counts[counts.unit.tile] += counts.candidates
        accepted_counts[counts.unit.tile] += counts.kept

    tile_strata = np.array([get_stratum(settings, tile.pair) for tile in space.tiles])
    available_pairs = {tile.pair for tile, weight in zip(space.tiles, space.weights, strict=True) if weight}
    fractions = {
        name: fraction
        for name, fraction in get_stratum_fractions(settings, available_pairs).items()
        if space.weights[tile_strata == name].any()
    }
    stratum_masks = [tile_strata == name for name in fractions]
    strata = _Strata(
        fractions=np.array(list(fractions.values())),
        evaluated_counts=np.array([evaluated_counts[mask].sum() for mask in stratum_masks]),
        accepted_counts=np.array([accepted_counts[mask].sum() for mask in stratum_masks]),
    )
    stratum_budgets = _allocate_to_strata(space, settings, round_index, strata)

    planned_counts = np.zeros_like(evaluated_counts)
    for mask, budget in zip(stratum_masks, stratum_budgets.tolist(), strict=True):
        target_counts = apportion_counts(int(evaluated_counts[mask].sum()) + budget, space.weights * mask)
        planned_counts += apportion_counts(budget, np.maximum(target_counts - evaluated_counts, 0))
    if round_index == ROUND_COUNT - 1 and not settings.candidates:
        for split in HELD_OUT_SPLITS:
            mask = np.array([tile.split == split for tile in space.tiles]) & np.isin(tile_strata, list(fractions))
            extra_count = _estimate_held_out_candidates(
                settings, space.weights[mask], evaluated_counts[mask], accepted_counts[mask], planned_counts[mask]
            )
            total_count = int((evaluated_counts + planned_counts).sum())
            max_extra_count = min(get_candidate_limit(settings) - total_count, total_count)
            planned_counts += apportion_counts(max(min(extra_count, max_extra_count), 0), space.weights * mask)
    max_unit_size = compute_unit_size(int(planned_counts.sum()))
    tile_indices = np.flatnonzero(planned_counts).tolist()
    return [
        unit
        for i in tile_indices
        for unit in _split_into_units(
            i, int(evaluated_counts[i]), int(evaluated_counts[i] + planned_counts[i]), max_unit_size
        )
    ]


def compute_unit_size(candidate_count: int) -> float:
    """Return the maximum number of candidates per work unit, for a round of `candidate_count` candidates."""
    return min(max(candidate_count / _UNITS_PER_ROUND, _MIN_UNIT_SIZE), _MAX_UNIT_SIZE)


def get_min_held_out_count(settings: Settings, sample_count: int) -> int:
    """Return the minimum number of samples for each of val and test, in a dataset of `sample_count` samples."""
    return min(settings.splits.fewest, sample_count // _HELD_OUT_DIVISOR)


def _estimate_held_out_candidates(
    settings: Settings,
    weights: np.ndarray,
    evaluated_counts: np.ndarray,
    accepted_counts: np.ndarray,
    planned_counts: np.ndarray,
) -> int:
    """Estimate how many candidates beyond `planned_counts` a held-out split needs to reach its minimum size.

    In a small dataset, its fraction in `splits.candidates` is not enough. The arrays have one element for each tile.
    """
    deficit = get_min_held_out_count(settings, settings.sample_count or 0) - accepted_counts.sum()
    if deficit <= 0 or not weights.any():
        return 0
    tile_rates = accepted_counts / np.maximum(evaluated_counts, 1)
    mean_rate = max(np.average(tile_rates, weights=weights), 0.5 / (evaluated_counts.sum() + 1))
    return math.ceil((deficit + 3 * math.sqrt(deficit) - planned_counts @ tile_rates) / mean_rate)


def _split_into_units(tile_index: int, start: int, stop: int, max_unit_size: float) -> list[WorkUnit]:
    """Split a tile's candidates `range(start, stop)` into work units of nearly equal size."""
    unit_count = math.ceil((stop - start) / max_unit_size)
    boundaries = [start + (stop - start) * i // unit_count for i in range(unit_count + 1)]
    return [WorkUnit(tile_index, unit_start, unit_stop) for unit_start, unit_stop in itertools.pairwise(boundaries)]


def _allocate_to_strata(space: CandidateSpace, settings: Settings, round_index: int, strata: _Strata) -> np.ndarray:
    """Return the number of candidates that each stratum evaluates in round `round_index`."""
    budget = max(get_candidate_limit(settings) - int(strata.evaluated_counts.sum()), 0)
    is_last_round = round_index == ROUND_COUNT - 1
    is_stratified = len(strata.fractions) > 1
    if round_index == 0:
        pilot_budget = budget // _PILOT_DIVISOR if is_stratified and settings.candidates else budget
        return apportion_counts(
            min(max(pilot_budget, 1), get_pilot_size(space, settings, len(strata.fractions))), strata.fractions
        )
    if is_evenly_balanced(settings) and is_last_round:
        strata = _exclude_empty_strata(strata)
    if settings.candidates:
        # Half of the budget is reserved for the last round, when the acceptance rates are known more accurately.
        return _allocate_fixed_budget(strata, budget // 2 if is_stratified and not is_last_round else budget)
    target_counts = np.ceil(strata.fractions * get_accepted_target(settings))
    deficits = np.maximum(target_counts - strata.accepted_counts, 0)
    if not is_last_round:
        return allocate_fairly(_estimate_expected_demand(strata, deficits), budget)
    allocation = allocate_fairly(_estimate_worst_case_demand(strata, deficits), budget)
    if is_evenly_balanced(settings):
        allocation = allocate_fairly(
            _estimate_worst_case_demand(strata, _reassign_deficits(strata, deficits, allocation)), budget
        )
    return allocation


def _exclude_empty_strata(strata: _Strata) -> _Strata:
    """Redistribute the fraction of each stratum that has no accepted candidate, unless that is true of all."""
    fractions = np.where(strata.accepted_counts > 0, strata.fractions, 0)
    return replace(strata, fractions=fractions / fractions.sum()) if fractions.any() else strata


def _reassign_deficits(strata: _Strata, deficits: np.ndarray, allocation: np.ndarray) -> np.ndarray:
    """Add to the deficit of the cheapest stratum what the other strata may not cover with their `allocation`."""
    covered_counts = np.floor(deficits * allocation / np.maximum(_estimate_worst_case_demand(strata, deficits), 1))
    is_cheapest = np.arange(len(deficits)) == strata.candidates_per_acceptance.argmin()
    return deficits + is_cheapest * (deficits - covered_counts)[~is_cheapest].sum()


def _allocate_fixed_budget(strata: _Strata, budget: int) -> np.ndarray:
    """Divide `budget` candidates so that the accepted counts come as close as possible to `strata.fractions`."""
    total_count = int(strata.evaluated_counts.sum()) + budget
    target_counts = apportion_counts(total_count, strata.fractions * strata.candidates_per_acceptance)
    return apportion_counts(budget, np.maximum(target_counts - strata.evaluated_counts, 0))


def _estimate_expected_demand(strata: _Strata, deficits: np.ndarray) -> np.ndarray:
    """Estimate the candidates that each stratum needs to cover its deficit at its measured acceptance rate.

    If that rate is unreliable, the estimate is capped at 20 times the candidates evaluated so far, or at a fifth of
    its value if that is more.
    """
    demands = np.ceil(deficits * strata.candidates_per_acceptance).astype(np.int64)
    capped_demands = np.clip(20 * strata.evaluated_counts, demands // 5, demands)
    return np.where(strata.accepted_counts < _MIN_ACCEPTED_FOR_RATE, capped_demands, demands)


def _estimate_worst_case_demand(strata: _Strata, deficits: np.ndarray) -> np.ndarray:
    """Estimate the candidates that each stratum needs to cover its deficit with high confidence, in the last round.

    Accepted counts are Poisson distributed, so each margin is a multiple of the count's square root.
    """
    deficit_upper_bounds = np.where(deficits > 0, deficits + 4 * np.sqrt(deficits) + 6, 0)
    accepted_lower_bounds = np.maximum(strata.accepted_counts - 3 * np.sqrt(strata.accepted_counts), 0)
    return np.ceil(
        deficit_upper_bounds * _estimate_candidates_per_acceptance(strata.evaluated_counts, accepted_lower_bounds)
    ).astype(np.int64)


def _estimate_candidates_per_acceptance(evaluated_counts: np.ndarray, accepted_counts: np.ndarray) -> np.ndarray:
    """Estimate the reciprocal of the acceptance rate. The Jeffreys prior keeps it finite if nothing was accepted."""
    return (evaluated_counts + 1) / (accepted_counts + 0.5)


def allocate_fairly(demands: np.ndarray, budget: int) -> np.ndarray:
    """Allocate `budget` by max-min fairness: meet the smallest `demands` first, and divide the remainder evenly."""
    allocation = np.zeros_like(demands)
    for served_count, i in enumerate(np.argsort(demands, kind="stable")):
        allocation[i] = min(demands[i], (budget - allocation.sum()) // (len(demands) - served_count))
    return allocation
