"""Score reflection models on real photos through glass, as docs/evaluation.md reports them.

python -m benchmarks.real_photos RUN... [--half tuning|report|all]

A RUN is a run directory or `packaged`. Choose between models on the tuning half only.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.measure import format_markdown_table, get_test_data_directory
from train.engine.devices import choose_device, move_to_device
from train.engine.registry import REMOVAL_MODEL
from train.engine.run import Run
from train.ops.imaging import decode_srgb
from train.ops.metrics import compute_psnr, quantise_to_srgb8

SET_NAMES = ("zhang_train", "saggy361")
HARM_DB = 0.5

# Pictures of zhang_train that show one scene (model-labelled). In saggy361, a name starts with its scene's number.
ZHANG_SCENES = (
    *((first, first + 1) for first in (1, 5, 7, 10, 13, 16, 18, 20, 32, 35, 40, 55, 59, 73, 79)),
    (30, 31, 67, 68),
    (38, 44, 45),
    (48, 49, 50),
    (51, 52, 66),
    (53, 54, 65),
    (62, 64),
    (69, 70, 71),
)


def get_scene_id(set_name: str, image_name: str) -> int:
    image_id = int(image_name.split("-")[0])
    groups = ZHANG_SCENES if set_name == "zhang_train" else ()
    return next((group[0] for group in groups if image_id in group), image_id)


def select_half(set_name: str, image_names: list[str], half: str) -> list[str]:
    """Return the images of every second scene. `half` is "tuning", "report" or "all"."""
    scene_ids = sorted({get_scene_id(set_name, name) for name in image_names})
    selected_ids = {"tuning": scene_ids[::2], "report": scene_ids[1::2], "all": scene_ids}[half]
    return [name for name in image_names if get_scene_id(set_name, name) in selected_ids]


def get_pairs_directory(set_name: str) -> Path:
    return get_test_data_directory() / "corpus" / "through_glass" / set_name


def read_pairs(set_name: str, half: str) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    """Yield each mixture and its target, as 1x3xHxW sRGB-encoded tensors."""
    directory = get_pairs_directory(set_name)
    paths = {path.stem: path for path in sorted((directory / "blended").iterdir())}
    for name in select_half(set_name, list(paths), half):
        m, t = (
            cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
            for path in (paths[name], directory / "transmission_layer" / paths[name].name)
        )
        yield torch.from_numpy(m).permute(2, 0, 1)[None] / 255, torch.from_numpy(t).permute(2, 0, 1)[None] / 255


def score_set(remove_reflection: Callable[[torch.Tensor], torch.Tensor], set_name: str, half: str) -> list[str]:
    """Return the mean PSNR gain, the count of harmed photos, and the mean PSNR of a target that is given as input."""
    scores = [
        (
            float(compute_psnr(remove_reflection(m), t) - compute_psnr(m, t)),
            float(compute_psnr(remove_reflection(t), t)),
        )
        for m, t in read_pairs(set_name, half)
    ]
    gains, clean_psnrs = np.array(scores).T
    standard_error = gains.std(ddof=1) / len(gains) ** 0.5
    harmed = f"{np.sum(gains < -HARM_DB)} of {len(gains)}"
    return [
        f"{gains.mean():+.2f} ± {standard_error:.2f}",
        harmed,
        f"{clean_psnrs.mean():.1f} (median {np.median(clean_psnrs):.1f})",
    ]


def score_run(location: str, half: str) -> list[str]:
    device = choose_device()
    encoder_directory = os.environ.get("GLASSWORK_ENCODER")
    task = move_to_device(
        Run.from_path_or_packaged(REMOVAL_MODEL, location).load_task(
            Path(encoder_directory) if encoder_directory else None
        ),
        device,
    )

    @torch.no_grad()
    def remove_reflection(photo: torch.Tensor) -> torch.Tensor:
        return quantise_to_srgb8(task.separate_photo(decode_srgb(photo.to(device)))[0]).cpu()

    return [cell for set_name in SET_NAMES for cell in score_set(remove_reflection, set_name, half)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--half", choices=["tuning", "report", "all"], default="tuning")
    arguments = parser.parse_args()
    header = ["run", *(f"{name}: {column}" for name in SET_NAMES for column in ("gain", "harmed", "clean"))]
    print(format_markdown_table(header, [[run, *score_run(run, arguments.half)] for run in arguments.runs]))


if __name__ == "__main__":
    main()
