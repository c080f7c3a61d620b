"""Measure the time and the cache size of ingesting pictures, and the cost of reading the cache. Linux only.

python -m benchmarks.ingest [--only small,large,wall,codec]
"""

from __future__ import annotations

import random
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import imagecodecs
import numpy as np
from PIL import Image

from benchmarks.measure import get_test_data_directory, run_parts
from colorproc.develop import develop
from pipeline.config.job import Job
from pipeline.core.process import configure_allocator
from pipeline.executors import launch
from pipeline.planning.configure import build_settings
from pipeline.sources import memory_cache
from pipeline.sources.catalogue import build_catalogue
from pipeline.sources.listing.listed_file import ListedFile
from pipeline.sources.source import Source
from pipeline.sources.tile_codec import decode_tile, encode_tile
from pipeline.stages.ingest import ingest_batch
from simulation.pixels.half_image import HalfImage
from simulation.pixels.panorama import View

Rows = Iterator[list[str]]
PHOTO_COUNT, BATCH_SIZE = 176, 16
MOSAIC_SHAPE, MOSAIC_TILE_SIDE = (3024, 4032), 288
CODEC_FILES = (
    "more_raw/canon_s40_0101.CRW",
    "raw/outdoor/canon_g1_house.CRW",
    "panoramas/outdoor/KernerEnvLatLong.exr",
)


def read_scheduler_seconds(pid: str) -> np.ndarray:
    """Return the CPU time of the main thread of process `pid`, and its time waiting for a core."""
    return np.array(Path(f"/proc/{pid}/schedstat").read_text().split()[:2], float) / 1e9


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and of its running decoder processes."""
    child_pids = Path("/proc/thread-self/children").read_text().split()
    return time.process_time() + sum(read_scheduler_seconds(pid)[0] for pid in child_pids)


def create_job(directory: Path) -> tuple[Job, list[ListedFile]]:
    """Return a job with an empty cache, and the pictures in `directory`."""
    settings = build_settings({}, ["sources.pictures=true"])
    request = launch.create_source_request([str(directory)], f"{directory}-out", settings, f"{directory}-cache")
    return request.job, list(request.files)


def decode_with_pillow(path: Path) -> np.ndarray:
    """Return the RGB code values of the picture at `path`."""
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB"))


def measure_read_seconds(job: Job, sources: list[Source]) -> float:
    """Return the CPU time to read one half of a source at 256 x 256 pixels, if no source stays in memory."""
    with mock.patch.object(memory_cache, "MEMORY_BUDGET_BYTES", 0):
        source_cache = memory_cache.SourceCache(job, sources)
        for _ in range(2):  # the first pass loads the kernels and opens the entries
            start_time = time.process_time()
            for source in sources:
                source_cache.read_crop(source, 0, View(0, 0, 60), 256)
    return (time.process_time() - start_time) / len(sources)


class Benchmark:
    """The parts of the benchmark. Ingest and Pillow alternate on the same files."""

    def __init__(self, scratch_directory: Path, output_directory: Path) -> None:
        configure_allocator()
        self._directory = output_directory
        self._photos = sorted((get_test_data_directory() / "photos").glob("*/*.webp"))
        random.Random(1).shuffle(self._photos)

    def measure_small(self) -> Rows:
        """Ingest small photos as their original WebP files, and as JPEGs of quality 90."""
        for suffix in ("webp", "jpg"):
            (directory := self._directory / suffix).mkdir()
            for index, path in enumerate(self._photos[:PHOTO_COUNT]):
                if suffix == "webp":
                    (directory / f"{index}.webp").symlink_to(path)
                else:
                    Image.fromarray(decode_with_pillow(path)).save(directory / f"{index}.jpg", quality=90)
            yield self._measure_directory(f"small .{suffix}", directory, BATCH_SIZE)

    def measure_large(self) -> Rows:
        """Ingest 12-megapixel JPEGs that are mosaics of small photos."""
        tiles = [decode_with_pillow(path)[:MOSAIC_TILE_SIDE, :MOSAIC_TILE_SIDE] for path in self._photos[:40]]
        tiles = [tile for tile in tiles if tile.shape[:2] == (MOSAIC_TILE_SIDE, MOSAIC_TILE_SIDE)]
        row_count, column_count = (-(-side_length // MOSAIC_TILE_SIDE) for side_length in MOSAIC_SHAPE)
        (directory := self._directory / "large").mkdir()
        for seed in range(3):
            rng = random.Random(seed)
            mosaic = np.vstack([np.hstack(rng.choices(tiles, k=column_count)) for _ in range(row_count)])
            Image.fromarray(mosaic[: MOSAIC_SHAPE[0], : MOSAIC_SHAPE[1]]).save(directory / f"{seed}.jpg", quality=90)
        yield self._measure_directory("12 MP .jpg", directory, 1)

    def measure_wall(self) -> Rows:
        """Ingest small photos in one thread, so that its time waiting for a core can be excluded from the wall time."""
        (directory := self._directory / "wall").mkdir()
        for index, path in enumerate(self._photos[:PHOTO_COUNT]):
            (directory / f"{index}.webp").symlink_to(path)
        job, files = create_job(directory)
        job = job.replace_context(decode_timeout=None)
        ingest_batch(job, files[:1])
        start_seconds, start_time = read_scheduler_seconds("self"), time.perf_counter()
        ingest_batch(job, files[1:])
        cpu_seconds, queue_seconds = read_scheduler_seconds("self") - start_seconds
        ratio = (time.perf_counter() - start_time - queue_seconds) / cpu_seconds
        yield ["small .webp", f"wall time, without waiting for a core: {ratio:.2f}x the CPU time"]

    def measure_codec(self) -> Rows:
        """Compare the cache's codec with Zstandard on the float16 texels of real RAW files and a panorama."""
        for name in CODEC_FILES:
            image = HalfImage.from_float(develop((get_test_data_directory() / "corpus" / name).read_bytes(), name).xyz)
            texels, extent = image.texels.copy(), (range(image.height), range(image.width))
            tile, stream = encode_tile(texels, *extent), imagecodecs.zstd_encode(texels.tobytes(), 1)
            decode_tile(tile, texels, *extent)
            start_time = time.process_time()
            decode_tile(tile, texels, *extent)
            middle_time = time.process_time()
            imagecodecs.zstd_decode(stream)
            timings = ("tiles", tile, middle_time - start_time), ("zstd", stream, time.process_time() - middle_time)
            results = (
                f"{codec}: {len(data) / texels.nbytes:.2f} of the bytes, {1e9 * seconds / texels.nbytes:.2f} ms per MB"
                for codec, data, seconds in timings
            )
            yield [name, "; ".join(results)]

    def _measure_directory(self, label: str, directory: Path, batch_size: int) -> list[str]:
        """Ingest the files in `directory`. The first batch starts the decoder, and is not timed."""
        job, files = create_job(directory)
        results, ingest_seconds, pillow_seconds = ingest_batch(job, files[:batch_size]), 0.0, 0.0
        decode_with_pillow(Path(job.get_source_url(files[0].path)))
        for start in range(batch_size, len(files), batch_size):
            batch = files[start : start + batch_size]
            start_time = get_cpu_seconds()
            results += ingest_batch(job, batch)
            ingest_seconds += get_cpu_seconds() - start_time
            start_time = time.process_time()
            for file in batch:
                decode_with_pillow(Path(job.get_source_url(file.path)))
            pillow_seconds += time.process_time() - start_time
        sources = [source for source in build_catalogue(results, job.settings) if source.status == "used"]
        cache_bytes = sum(path.stat().st_size for path in Path(job.spec.cache_directory).glob("*/*"))
        return [
            label,
            f"{1e3 * ingest_seconds / (len(files) - batch_size):.1f} ms; "
            f"{ingest_seconds / pillow_seconds:.1f}x Pillow; "
            f"{cache_bytes / sum(source.width * source.height for source in sources):.2f} bytes per pixel; "
            f"a 256² half that is not in memory: {1e3 * measure_read_seconds(job, sources):.2f} ms",
        ]


if __name__ == "__main__":
    run_parts(Benchmark, "small,large,wall,codec", ["input", "result"])
