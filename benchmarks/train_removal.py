"""Train and package the weights that `remove` uses, and train the paper's base model on the same data.

python -m benchmarks.train_removal DIRECTORY data|dino|package|base... [-- FIT_OPTION...]

DIRECTORY keeps the dataset, its 1.2 GB cache and the runs. Each step resumes. `dino` takes about five hours on one
core, and `base` is sized for a GPU.
"""

from __future__ import annotations

import argparse
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.measure import get_test_data_directory

GENERATE_OPTIONS = "--pictures --samples 0 --candidates 20000 --sizes 256"
# Each stage starts from the weights of the one before it, with a new cosine schedule.
DINO_STAGE_OPTIONS = (
    "--steps 950 --batch-size 8 --set size=168 --set optimiser=adamw --set learning_rate=1.3e-3 --set width=0.34",
    "--steps 1200 --batch-size 8 --set size=224 --set optimiser=adamw --set learning_rate=8e-4 --set seed=1",
    "--steps 850 --batch-size 12 --set size=168 --set learning_rate=2e-3 --set seed=2",
    "--steps 110 --batch-size 12 --set size=224 --set learning_rate=4e-4 --set seed=3",
)
BASE_OPTIONS = (
    "--steps 3000 --batch-size 32 --perceptual vgg16 --set size=128 --set learning_rate=1e-3 --set schedule=cosine"
)
PACKAGED_DIRECTORY = Path(__file__).parents[1] / "train" / "packaged" / "dino"


def run_module(module: str, *arguments: object) -> None:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    print(shlex.join(command), flush=True)
    subprocess.run(command, check=True)


def get_sources() -> list[Path]:
    """Return the openly licensed photos and the CC0 panoramas, which are all that packaged weights may see."""
    return [get_test_data_directory() / "photos", get_test_data_directory() / "corpus" / "more_panoramas"]


def package_weights(run_directory: Path, output_directory: Path) -> None:
    """Write the run's weights as float16, with a description of the data in place of its path."""
    from train.engine.run import Run

    run = Run.from_path(run_directory)
    record = replace(run.read_metadata(), data="openly licensed photos and CC0 panoramas")
    record = replace(record, settings={**record.settings, "init": None})  # the previous stage's path
    Run(output_directory).save_weights(record, run.load_task().network.half())
    (output_directory / "run.json").unlink()  # the weights file holds the same record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("steps", nargs="+", choices=["data", "dino", "package", "base"])
    own_arguments, _, fit_arguments = shlex.join(sys.argv[1:]).partition(" -- ")
    arguments = parser.parse_args(shlex.split(own_arguments))
    directory, dataset = arguments.directory, arguments.directory / "data"

    def fit_model(model: str, run_name: str, options: str) -> None:
        output = ("--data", dataset, "--out", directory / run_name)
        run_module("train.cli", "fit", model, *output, *shlex.split(f"{options} {fit_arguments}"))

    if "data" in arguments.steps:
        run_module("pipeline", "generate", *get_sources(), "--out", dataset, *shlex.split(GENERATE_OPTIONS))
    stage_names = [f"dino-{index + 1}" for index in range(len(DINO_STAGE_OPTIONS))]
    if "dino" in arguments.steps:
        init_option = ""
        for name, options in zip(stage_names, DINO_STAGE_OPTIONS, strict=True):
            fit_model("dino", name, f"{options} {init_option}")
            init_option = shlex.join(["--init", str(directory / name)])
    if "package" in arguments.steps:
        package_weights(directory / stage_names[-1], PACKAGED_DIRECTORY)
    if "base" in arguments.steps:
        fit_model("base", "base", BASE_OPTIONS)
        fit_model("base", "base-noctx", f"{BASE_OPTIONS} --set context=none")
        runs = (directory / "base", directory / "base-noctx")
        run_module("train.cli", "eval", *runs, "--data", dataset, "--samples", 2000, "--grid", directory / "base.png")


if __name__ == "__main__":
    main()
