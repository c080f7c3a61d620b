"""The `glasswork-train fit c5` and `import-c5` commands. Slow imports are deferred until a command runs."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from pipeline import storage
from pipeline.core.errors import GlassworkError
from train.cli.options import parse_local_path

_BUCKET_RUNS = "~/.cache/glasswork/runs"


def fit_c5(
    data: Annotated[str, typer.Option(help="Directory or bucket URL of white-balanced panoramas, RAWs or both.")],
    out: Annotated[str, typer.Option(help="Directory or bucket URL for c5.onnx.")],
    steps: Annotated[int | None, typer.Option(min=1, show_default="5000 from scratch, else 300")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, show_default="16")] = None,
    start: Annotated[
        str | None,
        typer.Option(
            help="'scratch', 'packaged', or an .onnx file from import-c5 or a previous run.",
            show_default="packaged if the data has RAWs, else scratch",
        ),
    ] = None,
    without: Annotated[
        list[str] | None, typer.Option(help="Exclude the files whose name matches, as in 'studio*'. Repeatable.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, show_default="0")] = None,
    workers: Annotated[
        int | None, typer.Option(min=0, help="Loader processes.", show_default="up to 8 with a GPU, else 0")
    ] = None,
) -> None:
    """Train C5 or resume its run, and export the result as c5.onnx."""
    from train.data.source import DataSource
    from train.engine.loop import train_model
    from train.engine.run import Run
    from train.engine.settings import Hardware
    from train.models.c5.export import to_onnx
    from train.tasks.c5 import C5Task

    output_url = storage.resolve_url(out)
    onnx_url = storage.join_url(output_url, "c5.onnx")
    # A run directory must be local.
    run = Run.from_path(output_url.replace("gs://", f"{_BUCKET_RUNS}/").replace("s3://", f"{_BUCKET_RUNS}/s3/"))
    if storage.file_exists(onnx_url) and not run.read_checkpoint():
        raise GlassworkError(f"{onnx_url}: already exists; choose another --out, and pass this file as --start")
    options = {"steps": steps, "batch_size": batch_size, "start": start, "without": without, "seed": seed}
    overrides = {name: value for name, value in options.items() if value is not None}
    task = train_model(
        "c5",
        DataSource(data),
        str(run.directory),
        overrides,
        Hardware(worker_count=workers, compile=False, float32=True),
    )
    assert isinstance(task, C5Task)
    storage.write(onnx_url, to_onnx(task.cpu().network))
    task.report_held_out_error()
    typer.echo(f"Wrote {onnx_url}. Use it with: glasswork generate --c5 {onnx_url}")


def import_c5(
    checkpoint: Annotated[
        Path,
        typer.Argument(
            metavar="CHECKPOINT", parser=parse_local_path, help="The C5 authors' .pth, or its tensors as .safetensors."
        ),
    ],
    out: Annotated[str, typer.Option(help="The .onnx file to write.")],
) -> None:
    """Convert a checkpoint of the C5 authors for `glasswork generate --c5`."""
    onnx_url = storage.resolve_url(out)
    if not onnx_url.lower().endswith(".onnx"):
        raise GlassworkError(f"{out}: --out is the output file and must end in .onnx")
    from train.models.c5.checkpoint_import import load_published_checkpoint
    from train.models.c5.export import to_onnx

    onnx_bytes = to_onnx(load_published_checkpoint(checkpoint))
    if storage.read_if_present(onnx_url) not in (None, onnx_bytes):
        raise GlassworkError(f"{onnx_url}: already holds other weights; delete it or choose another --out")
    storage.write(onnx_url, onnx_bytes)
    typer.echo(f"Wrote {onnx_url}. Use it with: glasswork generate --c5 {onnx_url}")
