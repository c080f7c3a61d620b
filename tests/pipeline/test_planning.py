"""Groups, splits, candidates and quotas, tested on synthetic catalogues without pixels."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glasswork import Settings
from pipeline.core.hashing import apportion_counts, draw_uniforms
from pipeline.kinds.reflection import KIND
from pipeline.planning.configure import build_settings
from pipeline.search.rounds import ROUND_COUNT, plan_round
from pipeline.search.units import SearchCounts, sum_search_counts
from pipeline.sources import candidate_space
from pipeline.sources.cache import DecodeResult
from pipeline.sources.cache_loader import IngestResult
from pipeline.sources.catalogue import build_catalogue
from pipeline.sources.listing.listed_file import ListedFile
from pipeline.sources.source import ImageMetadata
from pipeline.stages.phases import SelectionPlan
from pipeline.stages.render import generate_shard_plans
from pipeline.stages.select import compute_quotas

hypothesis_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def create_ingested_file(name, scene="indoor", content=None, group=None, **overrides):
    metadata = ImageMetadata(
        **{"width": 600, "height": 400, "median_y": 0.1, "exposure": 1.0, "is_raw": True} | overrides
    )
    return IngestResult(ListedFile(name, "", name, 1, "", scene, group), content or name, DecodeResult(metadata))


def create_ingested_files(count, **overrides):
    return [
        create_ingested_file(
            f"{i}", ("indoor", "outdoor")[i % 2], group=f"g{i // 3}", is_panorama=i % 10 == 0, **overrides
        )
        for i in range(count)
    ]


def build_sources_by_path(files, *assignments):
    return {source.path: source for source in build_catalogue(files, build_settings({}, assignments))}


def test_bursts_groups_and_duplicates_merge_transitively():
    files = [
        create_ingested_file("a", camera="x", taken_at=0),
        create_ingested_file("b", camera="x", taken_at=8),
        create_ingested_file("c", camera="x", taken_at=16, group="Trip"),
    ]
    files += [
        create_ingested_file("d", group="TRIP"),
        create_ingested_file("e", content="f", group="trip"),
        create_ingested_file("f"),
        create_ingested_file("g", camera="x", taken_at=60),
        create_ingested_file("h", camera="y", taken_at=8),
    ]
    sources = build_sources_by_path(files)
    assert {sources[name].group for name in "abcde"} == {"trip"}
    assert (sources["f"].status, sources["g"].group, sources["h"].group) == ("skipped", "g", "h")


def test_duplicates_with_conflicting_labels_are_skipped():
    sources = build_sources_by_path(
        [create_ingested_file("a", "indoor", "same"), create_ingested_file("b", "outdoor", "same")]
    )
    assert all("keep one label" in source.reason for source in sources.values())


def test_splits_match_their_fractions_and_ignore_seed_order_and_other_files():
    files = [create_ingested_file(str(i)) for i in range(4000)]
    splits = {path: source.split for path, source in build_sources_by_path(files).items()}
    assert [Counter(splits.values())[name] / 4000 for name in ("train", "val", "test")] == pytest.approx(
        [0.8, 0.05, 0.15], abs=0.02
    )
    assert all(
        splits[path] == source.split for path, source in build_sources_by_path(files[:500][::-1], "seed=5").items()
    )


def test_paper_preset_excludes_cameras_with_few_photos():
    files = [create_ingested_file(str(i), camera="rare" if i < 6 else "common") for i in range(13)]
    used_sources = [
        source for source in build_catalogue(files, build_settings({}, preset="paper")) if source.status == "used"
    ]
    assert [source.camera for source in used_sources] == ["common"] * 7


@hypothesis_settings
@given(st.lists(st.floats(0, 100, allow_subnormal=False), min_size=1, max_size=30).filter(any), st.integers(0, 10**8))
def test_apportionment_is_exact_proportional_and_monotonic(weights, total):
    weights = np.array(weights)
    counts = apportion_counts(total, weights)
    assert counts.sum() == total and not counts[weights == 0].any()
    assert np.all(apportion_counts(total + 1, weights) >= counts)
    assert np.all(abs(counts - total * weights / weights.sum()) <= 1 + len(weights) * weights / weights.sum())


@hypothesis_settings
@given(st.integers(0, 10**9), st.integers(0, 20))
def test_random_numbers_do_not_depend_on_the_range(start, offset):
    np.testing.assert_array_equal(
        draw_uniforms(1, 2, start, start + 21, 9)[:, offset:], draw_uniforms(1, 2, start + offset, start + 21, 9)
    )


def test_every_allowed_pair_is_sampled_by_its_weight_across_blocks(monkeypatch):
    monkeypatch.setattr(candidate_space, "BLOCK_BYTES", (5 << 20, 9 << 20))
    job_settings = build_settings({}, ["splits.sources=1,0,0", "balance.even=false"])
    sources = build_catalogue(create_ingested_files(30), job_settings)
    space, pair_counts = candidate_space.CandidateSpace.from_sources(sources, KIND.pairings, job_settings), Counter()
    for tile, count in zip(space.tiles, apportion_counts(200_000, space.weights), strict=True):
        candidates = tile.sample_candidates(0, 0, int(count))
        pair_counts.update(map(tuple, candidates.map_sources(lambda source: int(source.path)).T.tolist()))
    pair_weights = {
        (int(t.path), int(r.path)): t.weight * r.weight
        for t in sources
        for r in sources
        if t.group != r.group and "indoor" in (t.scene, r.scene)
    }
    assert len(space.tiles) > 6 and pair_counts.keys() == pair_weights.keys()
    expected = {pair: 200_000 * weight / sum(pair_weights.values()) for pair, weight in pair_weights.items()}
    assert max(abs(pair_counts[pair] - count) / count**0.5 for pair, count in expected.items()) < 4.5


def simulate_search(job_settings, rates, seed=0, **metadata):
    """Plan every search round, and return counts drawn with the acceptance `rates` of each pair kind."""
    space, rng, search_counts = (
        candidate_space.CandidateSpace.from_sources(
            build_catalogue(create_ingested_files(300, **metadata), job_settings), KIND.pairings, job_settings
        ),
        np.random.default_rng(seed),
        [],
    )
    for round_index in range(ROUND_COUNT):
        for unit in plan_round(space, job_settings, round_index, list(search_counts)):
            tile = space.tiles[unit.tile]
            search_counts.append(
                SearchCounts(
                    unit, tile.split, tile.pair, rng.binomial(unit.stop - unit.start, rates[tile.pair]), {}, {}, {}
                )
            )
    return search_counts


RATES = {"outdoor_indoor": 0.004, "indoor_outdoor": 0.2, "indoor_indoor": 0.15}


@pytest.mark.parametrize("samples", [1, 200, 5000, 1_300_000])
def test_three_rounds_accept_the_requested_count_with_bounded_excess(samples):
    for seed in range(10):
        assert (
            samples
            <= sum_search_counts(simulate_search(Settings(samples=samples, balance={"even": False}), RATES, seed)).kept
            < 1.3 * samples + 200
        )


@pytest.mark.parametrize(("rate", "max_candidate_count"), [(0.48, 300), (0.02, 20_000)])
def test_small_search_on_pictures_fills_every_quota_from_a_small_pilot(rate, max_candidate_count):
    job_settings = Settings(samples=21, sources={"pictures": True})
    for seed in range(5):
        search_counts = simulate_search(job_settings, dict.fromkeys(RATES, rate), seed, approximate=True, is_raw=False)
        quotas = compute_quotas(job_settings, search_counts)
        assert all(sum(count for (_, name), count in quotas.items() if name == pair) == 7 for pair in RATES)
        assert {split for (split, _), count in quotas.items() if count} == {"train", "val", "test"}
        assert sum_search_counts(search_counts).candidates <= max_candidate_count


def count_selected_pairs(job_settings, rates, seed=0):
    counts = Counter()
    for (_, pair), count in compute_quotas(job_settings, simulate_search(job_settings, rates, seed)).items():
        counts[pair] += count
    return counts


@pytest.mark.parametrize("samples", [3, 201, 6000, 1_200_000])
def test_pair_kinds_get_equal_quotas_by_default_with_bounded_excess(samples):
    for seed in range(10):
        assert count_selected_pairs(Settings(samples=samples), RATES, seed) == dict.fromkeys(RATES, samples // 3)
        assert sum_search_counts(simulate_search(Settings(samples=samples), RATES, seed)).kept < 1.3 * samples + 500


@pytest.mark.parametrize("candidates", [20_000, 10**6])
def test_fixed_candidate_count_is_allocated_to_balance_pair_kinds(candidates):
    counts = count_selected_pairs(Settings(candidates=candidates), RATES | {"outdoor_indoor": 0.02})
    assert min(counts.values()) > 0.2 * counts.total()


@pytest.mark.parametrize("rate", [0, 1e-4])
@pytest.mark.parametrize("samples", [200, 30_000])
def test_other_pair_kinds_compensate_for_one_that_is_rarely_accepted(rate, samples):
    for seed in range(5):
        assert (
            count_selected_pairs(Settings(samples=samples), RATES | {"outdoor_indoor": rate}, seed).total() == samples
        )


def test_candidates_are_evaluated_once_and_val_gets_three_percent():
    search_counts = simulate_search(Settings(candidates=1_234_567), RATES)
    stop_by_tile = Counter()
    for unit in sorted(unit_counts.unit for unit_counts in search_counts):
        assert unit.start == stop_by_tile[unit.tile]
        stop_by_tile[unit.tile] = unit.stop
    assert stop_by_tile.total() == 1_234_567
    assert sum_search_counts(
        [unit_counts for unit_counts in search_counts if unit_counts.split == "val"]
    ).candidates == pytest.approx(37_037, abs=5)


@pytest.mark.parametrize("size", [{"samples": 2000}, {"candidates": 500_000}])
def test_candidates_are_allocated_to_meet_balance_shares(size):
    search_counts = simulate_search(build_settings(size, ["balance.shares={outdoor_indoor=1, indoor_indoor=1}"]), RATES)
    rare_count, common_count, excluded_count = (
        sum_search_counts([unit_counts for unit_counts in search_counts if unit_counts.pair == pair]).kept
        for pair in ("outdoor_indoor", "indoor_indoor", "indoor_outdoor")
    )
    assert (
        excluded_count == 0
        and min(rare_count, common_count) >= 1000
        and rare_count == pytest.approx(common_count, rel=0.5)
    )


@hypothesis_settings
@given(st.lists(st.integers(0, 3000), min_size=1, max_size=6), st.floats(1, 1000))
def test_shards_have_equal_counts_and_cover_each_recipe_once(counts, megabytes):
    plan = SelectionPlan(list(range(len(counts))), {"train": {256: counts}}, {})
    shards = list(generate_shard_plans(Settings(sizes=256, shard_mb=megabytes), plan))
    rows = [(bucket, row) for shard in shards for bucket, start, stop in shard.row_ranges for row in range(start, stop)]
    assert rows == [(bucket, row) for bucket, count in enumerate(counts) for row in range(count)]
    assert not shards or np.ptp([shard.sample_count for shard in shards]) <= 1
