"""The `glasswork-train` command. torch is imported only when a command runs, so that `--help` is fast."""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline.core.errors import GlassworkError, describe_error
from pipeline.core.log import enable_console_logging
from pipeline.core.options import StrictOptionGroup, Version
from pipeline.core.process import configure_garbage_collector
from train.cli.c5 import fit_c5, import_c5
from train.cli.enhance import enhance_photos
from train.cli.label import label
from train.cli.options import AsJson, Cache, DataUrls, Device, Encoder, Roots, Weights, parse_local_path
from train.cli.removal import edit, export_run, remove, score_capture
from train.engine.registry import MODELS
from train.engine.settings import PACKAGED, Hardware

_TRAIN_EXTRA_MODULES = (
    "torch",
    "torchvision",
    "timm",
    "lightning",
    "safetensors",
    "tensorboard",
    "torchmetrics",
    "onnx",
)
_INSTALL_HINT = (
    "glasswork-train needs the train extra ({} is missing). In the repository, run: pip install -e '.[train]'"
)
_HARDWARE_PANEL = "Hardware options (may change on resuming)"


class _CommandGroup(StrictOptionGroup):
    def invoke(self, ctx: Any) -> Any:
        """Run the command, and report user errors as a message without a traceback."""
        enable_console_logging()
        try:
            return super().invoke(ctx)
        except (GlassworkError, OSError) as error:
            typer.echo(f"Error: {describe_error(error)}", err=True)
        except ImportError as error:
            if error.name not in _TRAIN_EXTRA_MODULES:
                raise
            typer.echo(_INSTALL_HINT.format(error.name), err=True)
        raise typer.Exit(1)


app = typer.Typer(
    cls=_CommandGroup,
    help="Train, evaluate and use models on Glasswork's datasets.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
fit_app = typer.Typer(help="Train a model. Rerun the same command to resume.", no_args_is_help=True)
app.add_typer(fit_app, name="fit")


@app.callback()
def declare_program_options(version: Version = False) -> None:
    pass


def _create_hardware_option(*names: str, help: str, **limits: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=_HARDWARE_PANEL, **limits)


def fit_model(
    ctx: typer.Context,
    data: DataUrls,
    out: Annotated[str, typer.Option(metavar="RUN", help="The run directory.")],
    weights: Weights = None,
    steps: Annotated[int | None, typer.Option(help="Total number of steps. The default depends on the model.")] = None,
    batch_size: Annotated[
        int | None, typer.Option(help="Summed over devices. The default depends on the model.")
    ] = None,
    perceptual: Annotated[str | None, typer.Option(help="vgg19, vgg16, a file of VGG weights, or none.")] = None,
    init: Annotated[
        str | None, typer.Option(metavar="RUN", help="Start from this run's weights, or `packaged`.")
    ] = None,
    base: Annotated[str | None, typer.Option(metavar="RUN", help="Tune an upsampler on this run's outputs.")] = None,
    preset: Annotated[str | None, typer.Option(metavar="paper", help="The paper's model and loss.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="See docs/models.md or docs/low-light.md.")
    ] = None,
    device: Device = "auto",
    devices: Annotated[int, _create_hardware_option(help="GPUs (or CPU processes) on each node.", min=1)] = 1,
    nodes: Annotated[int, _create_hardware_option(help="Machines, under torchrun or SLURM.", min=1)] = 1,
    workers: Annotated[int | None, _create_hardware_option(help="Loader processes for each device.", min=0)] = None,
    micro_batch: Annotated[
        int | None, _create_hardware_option(help="Samples on a device at once. Default: what fits.", min=1)
    ] = None,
    compile: Annotated[bool | None, _create_hardware_option(help="Default: on a GPU, for 500 steps or more.")] = None,
    float32: Annotated[bool, _create_hardware_option("--float32", help="No bfloat16 on a GPU.")] = False,
    checkpoint_minutes: Annotated[float, _create_hardware_option(help="Minutes between checkpoints.", min=0)] = 5.0,
    cache: Cache = None,
    roots: Roots = None,
    encoder: Encoder = None,
) -> None:
    """Train the model that the subcommand names, or resume its run."""
    from pipeline.planning.configure import flatten_settings, parse_assignments
    from train.data.source import DataSource
    from train.engine.loop import train_model
    from train.engine.setup import apply_preset

    overrides = dict(flatten_settings(parse_assignments(assignments or ())))
    flags = {"steps": steps, "batch_size": batch_size, "perceptual": perceptual, "init": init, "base": base}
    overrides |= {name: value for name, value in flags.items() if value is not None}
    hardware = Hardware(device, devices, nodes, workers, micro_batch, compile, float32, checkpoint_minutes, encoder)
    model = str(ctx.info_name)
    data_source = DataSource(data, cache, roots or (), _parse_weights(",".join(weights)) if weights else None)
    train_model(model, data_source, out, apply_preset(model, preset, overrides), hardware)


def _parse_weights(text: str) -> list[float]:
    try:
        return [float(weight) for weight in text.split(",")]
    except ValueError:
        raise GlassworkError(f"--weights {text}: expected a number for each --data, such as 0.7,0.3") from None


@app.command("eval")
def evaluate_runs(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Directories that `fit` wrote, or `packaged`.")],
    data: DataUrls,
    split: Annotated[str, typer.Option(help="train, val or test.")] = "test",
    as_json: AsJson = False,
    grid: Annotated[
        Path | None,
        typer.Option(metavar="FILE.png", parser=parse_local_path, help="Also write the first samples' images."),
    ] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="Score only the first N samples.")] = None,
    size: Annotated[int | None, typer.Option(min=32, help="Upsampler output size. Default: the largest.")] = None,
    reflection_as_context: Annotated[
        bool, typer.Option("--reflection-as-context", help="Add Table 1's row with the true r as the context.")
    ] = False,
    device: Device = "auto",
    cache: Cache = None,
    roots: Roots = None,
    encoder: Encoder = None,
) -> None:
    """Score runs on a split, beside the control. A base run and an upsampler together are also scored end to end."""
    from pipeline.cli.score_tables import print_rows
    from train.data.source import DataSource
    from train.engine.devices import choose_device, move_to_device
    from train.engine.evaluate import evaluate_tables, save_grid
    from train.engine.run import Run
    from train.engine.task import EvaluationRequest
    from train.inference.packaged_evaluation import select_packaged_run

    if grid and grid.suffix.lower() != ".png":
        raise GlassworkError(f"{grid}: the grid is a PNG; expected a file name that ends in .png")
    torch_device = choose_device(device)
    data_source = DataSource(data, cache, roots or ())
    runs_by_name = {
        name: select_packaged_run(data_source) if name == PACKAGED else Run.from_path(name) for name in runs
    }
    tasks = {name: move_to_device(run.load_task(encoder), torch_device) for name, run in runs_by_name.items()}
    request = EvaluationRequest(data_source, split, tasks, size, reflection_as_context)
    results = evaluate_tables(request, runs_by_name, torch_device, samples)
    print_rows([row for result in results for row in result.rows], as_json)
    if grid:
        save_grid(results, grid)


for _name, _model in MODELS.items():
    fit_app.command(_name, help=_model.summary)(fit_c5 if _name == "c5" else fit_model)
app.command()(remove)
app.command()(edit)
app.command("score-capture")(score_capture)
app.command("export")(export_run)
app.command("enhance")(enhance_photos)
app.command()(label)
app.command("import-c5")(import_c5)


def main() -> None:
    """Run the command line, after checking that the train extra is installed."""
    missing_module = next((name for name in _TRAIN_EXTRA_MODULES if importlib.util.find_spec(name) is None), None)
    if missing_module and sys.argv[1:] != ["--version"]:
        sys.exit(_INSTALL_HINT.format(missing_module))
    # Without huge pages, each new CPU tensor causes a page fault every 4 kB. torch reads this variable on import.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    configure_garbage_collector()
    app(prog_name="glasswork-train")
