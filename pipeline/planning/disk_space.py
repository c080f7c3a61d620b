"""Estimates the size of the shards, and checks it against the free disk space."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rich.filesize import decimal

from pipeline import storage
from pipeline.config.job import Job
from pipeline.config.settings import Settings
from pipeline.core.errors import DiskFullError
from pipeline.kinds import get_kind
from pipeline.planning.diagnostics import abort_job
from pipeline.search.rounds import get_candidate_limit
from pipeline.search.units import SearchCounts, sum_search_counts
from pipeline.shards.layout import PLAN
from simulation.pixels.crops import SEARCH_SIZE

_PIXEL_BYTES = 3 * 2  # float16
_TAR_AND_RECIPE_BYTES = 6000
_PILOT_SAFETY_FACTOR = 0.7  # abort only if even this fraction of the pilot's estimate would not fit


def estimate_sample_bytes(settings: Settings, size: int) -> float:
    """Return the stored bytes of one sample: accurate to a few kB for `npy`, and typical for the compact codec."""
    kind = get_kind(settings.kind)
    uncompressed_bytes = _PIXEL_BYTES * kind.schema.count_pixels(size)
    return uncompressed_bytes / (1 if settings.codec == "npy" else kind.compression_ratio) + _TAR_AND_RECIPE_BYTES


def compute_shard_capacity(settings: Settings, size: int) -> int:
    """Return the maximum number of samples of `size` in one shard."""
    return max(int(settings.shard_mb * 1e6 / estimate_sample_bytes(settings, size)), 1)


def get_disk_space_error(job: Job, sample_count_by_size: Mapping[int, float]) -> str | None:
    """Return an error message if the samples would not fit on the output directory's disk, or else None."""
    required_bytes = sum(
        count * estimate_sample_bytes(job.settings, size) for size, count in sample_count_by_size.items()
    )
    free_bytes = storage.get_free_bytes(job.directory)
    if free_bytes is None or required_bytes <= free_bytes:
        return None
    compact_bytes = int(required_bytes / get_kind(job.settings.kind).compression_ratio)
    hint_prefix = f"Use --codec compact (about {decimal(compact_bytes)}), or" if job.settings.codec == "npy" else "Use"
    return (
        f"{job.directory}: the shards need {decimal(int(required_bytes))} and the disk has {decimal(free_bytes)} free. "
        f"{hint_prefix} fewer --samples or --sizes, a limit such as --set size_limits.2048=100, or output to a bucket."
    )


def check_disk_space_at_launch(job: Job) -> None:
    """Raise `DiskFullError` if the requested samples cannot fit on the disk.

    The sources are not decoded yet, so only sizes up to `SEARCH_SIZE`, which every sample has, are counted.
    """
    settings = job.settings
    is_planned = job.spec.recipe_dataset or storage.file_exists(job.get_work_url(PLAN))
    if settings.sample_count and not settings.candidates and not is_planned:
        guaranteed_counts = {
            size: settings.apply_size_limit(size, settings.sample_count)
            for size in settings.sizes
            if size <= SEARCH_SIZE
        }
        if message := get_disk_space_error(job, _subtract_existing_samples(job, guaranteed_counts)):
            raise DiskFullError(message)


def check_disk_space_after_pilot(job: Job, search_counts: Sequence[SearchCounts]) -> None:
    """Abort the job if the pilot round predicts far more data than fits. The render stage checks the exact count."""
    if not storage.file_exists(job.get_work_url(PLAN)):
        settings = job.settings
        total_count, accepted_count = (
            estimate_sample_count(settings, search_counts),
            max(sum_search_counts(search_counts).kept, 1),
        )
        renderable_fractions = {
            size: sum(unit_counts.renderable[size] for unit_counts in search_counts) / accepted_count
            for size in settings.sizes
        }
        expected_counts = _subtract_existing_samples(
            job,
            {
                size: settings.apply_size_limit(size, total_count * fraction)
                for size, fraction in renderable_fractions.items()
            },
        )
        if get_disk_space_error(job, {size: _PILOT_SAFETY_FACTOR * count for size, count in expected_counts.items()}):
            abort_job(job, str(get_disk_space_error(job, expected_counts)), search_counts, DiskFullError)


def _subtract_existing_samples(job: Job, sample_count_by_size: Mapping[int, float]) -> dict[int, float]:
    previous_dataset = job.open_previous_dataset()
    return {size: max(count - previous_dataset.count(size=size), 0) for size, count in sample_count_by_size.items()}


def estimate_sample_count(settings: Settings, search_counts: Sequence[SearchCounts]) -> float:
    """Estimate the job's total sample count from the acceptance rate in `search_counts`."""
    filter_counts = sum_search_counts(search_counts)
    sample_count = filter_counts.kept / filter_counts.candidates * get_candidate_limit(settings)
    return sample_count if settings.sample_count is None else min(sample_count, settings.sample_count)
