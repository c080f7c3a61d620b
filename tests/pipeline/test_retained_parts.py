"""A run of samples reads each part of its primary source once, within a memory limit."""

from dataclasses import replace

import numpy as np

from pipeline import storage
from pipeline.planning.job_loader import load_job
from pipeline.search.replay import RecipeLookup
from pipeline.shards.random_access import StoredSamples
from pipeline.sources import retained_parts
from pipeline.sources.source import ImageMetadata
from pipeline.stages.render import render_samples


def read_ranges(ranges):
    """Read `ranges` of 10-byte parts through a new cache, and return the ranges that it read from storage."""
    cache, stored_ranges = retained_parts.RetainedParts(ImageMetadata()), []

    def read_stored_parts(begin, end):
        stored_ranges.append((begin, end))
        return [np.full(10, index, np.uint8) for index in range(begin, end)]

    for begin, end in ranges:
        assert [part[0] for part in cache.read_parts("url", begin, end, read_stored_parts)] == list(range(begin, end))
    return stored_ranges


def test_only_missing_ranges_are_read():
    assert read_ranges([(2, 4), (6, 7), (0, 9), (1, 8)]) == [(2, 4), (6, 7), (0, 2), (4, 6), (7, 9)]


def test_parts_beyond_the_memory_limit_are_read_again(monkeypatch):
    monkeypatch.setattr(retained_parts, "MAX_RETAINED_BYTES", 30)
    assert read_ranges([(0, 3), (0, 5), (0, 5)]) == [(0, 3), (3, 5), (3, 5)]


def test_run_reads_its_primary_source_once_and_renders_the_same_pixels(dataset, monkeypatch):
    job = load_job(dataset)
    recipe, *_ = RecipeLookup(job).read_recipes(StoredSamples(dataset, "train", 256).list_keys()).values()
    recipe = replace(recipe, t_source=recipe.r_source, t_framing=recipe.r_framing)
    (expected_sample,) = render_samples(job, [recipe], 264)
    reads, original_read = [], storage.read
    monkeypatch.setattr(storage, "read", lambda *arguments: reads.append(arguments) or original_read(*arguments))
    for sample in render_samples(job, [recipe] * 3, 264):
        np.testing.assert_array_equal(sample.layers["m"], expected_sample.layers["m"])
    assert len(reads) == len(set(reads)) > 0
