"""Measure the quality and the cost of `glasswork-train remove`.

Every subcommand accepts `--base RUN`, which defaults to the packaged weights, and `--upsampler RUN`.

python -m benchmarks.train_remove quality --data DIR --out DIR [--samples 24]
    write test mixtures as Bayer DNGs, remove their reflections, and compare the output DNGs with the ground-truth t
python -m benchmarks.train_remove models
    measure the inference time for a 1K preview and for 12 MP
python -m benchmarks.train_remove command --out DIR
    measure the command's time and peak memory on one CPU thread, for a 24 MP JPEG, HEIC and lossless DNG, and for a
    directory of small JPEGs
"""

from __future__ import annotations

import argparse
import statistics
import time
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.large_sources import create_collage, write_compressed_dng
from benchmarks.measure import call_in_subprocess, format_markdown_table, run_python
from colorproc.colour import D50_XY, xyz_to_srgb
from colorproc.dng_writer import write_bayer_dng
from colorproc.metadata.exif import Shot
from colorproc.picture import encode_picture
from colorproc.profile import GENERIC_PROFILE
from train.data.source import DataSource
from train.engine.settings import PACKAGED
from train.inference.remover import ReflectionRemover
from train.ops.imaging import to_display_srgb
from train.ops.metrics import compute_psnr
from train.photos.colour import CaptureTransform
from train.photos.files import LinearFile

SMALL_PHOTO_COUNT = 10
AS_SHOT_TRANSFORM = CaptureTransform(xyz_to_srgb(D50_XY))


def write_simulated_dng(path: Path, srgb: np.ndarray) -> Path:
    """Write a linear sRGB image to `path` as a Bayer DNG with a D50 white point, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    xyz = cv2.transform(srgb.astype(np.float32, copy=False), np.linalg.inv(AS_SHOT_TRANSFORM.matrix))
    write_bayer_dng(path, xyz, GENERIC_PROFILE, D50_XY, Shot(camera="Simulated"))
    return path


def measure_quality(arguments: argparse.Namespace) -> None:
    """Print the PSNR against t of the mixture, and of the output with and without a context photo."""
    remover = ReflectionRemover.from_runs(arguments.base, arguments.upsampler)
    data_source = DataSource(arguments.data)
    samples = data_source.open_dataset(
        "reflection", "test", data_source.choose_size("reflection", "test", None), tuple("mtc")
    )
    psnrs_by_method: dict[str, list[float]] = {"mixture": [], "with context": [], "without context": []}
    for index in range(min(len(samples), arguments.samples)):
        layers = samples.read_sample(index).layers
        m, t, c = (
            LinearFile.from_path(write_simulated_dng(arguments.out / f"{index}.{name}.dng", layers[name]))
            for name in "mtc"
        )
        outputs = [m]
        for name, context in (("context", c.to_context_image(m.white_xy)), ("alone", None)):
            path = arguments.out / f"{index}.{name}.dng"
            m.write_dng(path, m.capture_transform.to_xyz(remover.remove_reflection(m.compute_mixture(), context).t))
            outputs.append(LinearFile.from_path(path))
        for psnrs, output in zip(psnrs_by_method.values(), outputs, strict=True):
            psnrs.append(
                compute_psnr(
                    *(to_display_srgb(AS_SHOT_TRANSFORM.to_srgb(file.photo.xyz)) for file in (output, t))
                ).item()
            )
    for name, psnrs in psnrs_by_method.items():
        improved_count = sum(np.greater(psnrs, psnrs_by_method["mixture"]))
        print(f"{name:16} {np.mean(psnrs):.2f} dB on t; better than the mixture in {improved_count} of {len(psnrs)}")


def measure_models(arguments: argparse.Namespace) -> None:
    """Print the time from a mixture in host memory to t and r in host memory: the median of five warm runs."""
    remover = ReflectionRemover.from_runs(arguments.base, arguments.upsampler)
    context_size = (remover.base.settings.size,) * 2
    for name, size in (("1K preview", (1024, 1364)), ("12 MP", (3024, 4032))):
        m, c = (torch.rand(1, *shape, 3).permute(0, 3, 1, 2) for shape in (size, context_size))
        seconds = []
        for _ in range(6):
            start_time = time.perf_counter()
            remover.separate_layers(m, c)
            seconds.append(time.perf_counter() - start_time)
        print(f"{name}: {statistics.median(seconds[1:]):.3f} s on {remover.device}; the first took {seconds[0]:.2f} s")
    if remover.device.type == "cuda":
        print(f"peak GPU memory {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


def measure_command(arguments: argparse.Namespace) -> None:
    """Print the CPU time and peak memory of `glasswork-train remove` for each input."""
    photo_paths = [arguments.out / name for name in ("24mp.jpg", "24mp.heic", "24mp.dng")]
    for path in photo_paths:
        if not path.exists():
            call_in_subprocess(_write_large_photo, path)
    small_directory = arguments.out / f"{SMALL_PHOTO_COUNT}-of-750x500"
    small_directory.mkdir(exist_ok=True)
    small_photo = cv2.imread(str(photo_paths[0]), cv2.IMREAD_REDUCED_COLOR_8)
    for index in range(SMALL_PHOTO_COUNT):
        cv2.imwrite(str(small_directory / f"{index}.jpg"), np.roll(small_photo, index, axis=1))
    model_options = ["--base", arguments.base, *(["--upsampler", arguments.upsampler] if arguments.upsampler else [])]
    rows = []
    for path in [*photo_paths, small_directory]:
        output_directory = arguments.out / "results" / path.name
        result = run_python(
            "-m", "train.cli", "remove", path, *model_options, "--device", "cpu", "--out", output_directory
        )
        rows.append([path.name, f"{result.cpu_seconds:.1f}", f"{result.peak_mb * 2**20 / 1e9:.2f}"])
    print(format_markdown_table(["input", "CPU seconds", "peak GB"], rows))


def _write_large_photo(path: Path) -> None:
    """Write a 24 MP photo in the format of `path`'s suffix.

    It has sensor noise, which slows the codecs, and clipped highlights, whose colour the DNG writer has to recover.
    """
    if path.suffix == ".dng":
        write_compressed_dng(path, seed=0)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_picture(0.15 * create_collage(4000, 6000, np.random.default_rng(0)), None, path.suffix))


def main() -> None:
    """Run the selected subcommand."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subcommands = {"quality": measure_quality, "models": measure_models, "command": measure_command}
    parser.add_argument("subcommand", choices=subcommands)
    parser.add_argument("--base", default=PACKAGED)
    parser.add_argument("--upsampler")
    parser.add_argument("--data")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--samples", type=int, default=24)
    arguments = parser.parse_args()
    subcommands[arguments.subcommand](arguments)


if __name__ == "__main__":
    main()
