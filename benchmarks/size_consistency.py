"""Measure how closely area-downsampled 2048² samples match the 256² renders of the same recipes.

python -m benchmarks.size_consistency [--only photos,panoramas] [--scratch DIR]
"""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

import glasswork
from benchmarks.large_sources import PANORAMA_FACTORIES, write_panoramas
from benchmarks.measure import generate_views, run_glasswork, run_parts
from pipeline.sources.catalogue import read_catalogue

SAMPLE_COUNT = 24
PANORAMA_COUNT = 4


def compute_downsampled_psnr(large_image: np.ndarray, small_image: np.ndarray) -> float:
    """Area-downsample `large_image` to the size of `small_image`, and return their PSNR in dB for a peak of 1."""
    return cv2.PSNR(cv2.resize(large_image, small_image.shape[:2], interpolation=cv2.INTER_AREA), small_image, 1.0)


@dataclass(frozen=True)
class SizeConsistencyBenchmark:
    """Compares the layers of samples that are rendered at two sizes."""

    scratch_directory: Path
    output_directory: Path

    def measure_photos(self) -> Iterator[list[str]]:
        """Yield rows for simulated photos, with the default defocus and with large defocus."""
        manifest = generate_views(self.scratch_directory / "large", view_count=1, width=3600)
        yield self._compare_sizes("photos", manifest)
        yield self._compare_sizes("photos, with large blurs", manifest, "--set=glass.depth_ft=1,3")

    def measure_panoramas(self) -> Iterator[list[str]]:
        """Yield a row for each variant of synthetic full-size panorama."""
        for variant in PANORAMA_FACTORIES:
            paths = write_panoramas(self.scratch_directory / "panoramas", variant, PANORAMA_COUNT)
            yield self._compare_sizes(f"panoramas: {variant}", *(f"indoor={path}" for path in paths))

    def _compare_sizes(self, label: str, *arguments: object) -> list[str]:
        """Generate a dataset with `arguments`, and return a row with each layer's median PSNR and the minimum."""
        directory = self.output_directory / "dataset"
        options = ["--set=splits.sources=1,0,0", "--cache", self.scratch_directory / "cache", "--workers", 1]
        run_glasswork("generate", *arguments, "--out", directory, "--samples", SAMPLE_COUNT, *options)
        small_samples = {sample["key"]: sample for sample in glasswork.load(directory, size=256)}
        psnrs = [
            [compute_downsampled_psnr(sample[layer], small_samples[sample["key"]][layer]) for layer in "mtr"]
            for sample in glasswork.load(directory, size=2048)
        ]
        mip_widths = sorted({source.view_turn for source in read_catalogue(str(directory)) if source.is_panorama})
        shutil.rmtree(directory)
        medians = (f"{median:.1f}" for median in np.median(psnrs, axis=0))
        return [label, str(len(psnrs)), *medians, f"{np.min(psnrs):.1f}", ", ".join(map(str, mip_widths))]


if __name__ == "__main__":
    run_parts(
        SizeConsistencyBenchmark, "photos,panoramas", ["sources", "samples", "m", "t", "r", "minimum", "mip widths"]
    )
