"""The `remove`, `edit`, `score-capture` and `export` commands. Slow imports are deferred until a command runs."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline import storage
from pipeline.core.errors import GlassworkError
from pipeline.core.process import retain_freed_memory
from train.cli.options import AsJson, Device, Encoder, parse_local_path
from train.engine.settings import PACKAGED

if TYPE_CHECKING:
    from train.inference.remover import ReflectionRemover
    from train.photos.files import InputFile

BaseRunOption = Annotated[
    str, typer.Option("--base", metavar="RUN", help="A run of `fit dino`, `fit fast` or `fit base`.")
]
UpsamplerRunOption = Annotated[
    str | None, typer.Option("--upsampler", metavar="RUN", help="A run of `fit upsampler`, to follow `fit base`.")
]
ContextOption = Annotated[
    Path | None,
    typer.Option("--context", metavar="PHOTO", parser=parse_local_path, help="A photo of the reflected scene."),
]


def remove(
    photo: Annotated[
        Path,
        typer.Argument(
            metavar="PHOTO|DIRECTORY", parser=parse_local_path, help="A RAW, JPEG, PNG or HEIC, or a directory of them."
        ),
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="Directory for each photo's two layers and previews.")],
    base: BaseRunOption = PACKAGED,
    upsampler: UpsamplerRunOption = None,
    context: ContextOption = None,
    strength: Annotated[float, typer.Option(help="The fraction of the reflection to remove, from 0 to 1.")] = 1.0,
    preview: Annotated[bool, typer.Option("--preview", help="Stop at 1024 pixels on the short side.")] = False,
    device: Device = "auto",
    encoder: Encoder = None,
) -> None:
    """Split a photo into its transmission and its reflection: linear DNGs for a RAW, otherwise the photo's format."""
    if not 0 <= strength <= 1:
        raise GlassworkError(f"--strength {strength}: expected a number from 0 (remove nothing) to 1 (remove all)")

    from colorproc.photo import PICTURE_SUFFIXES
    from pipeline.storage.tree import LINEAR_SUFFIXES
    from train.inference.batch import plan_output_stems, process_photos
    from train.inference.remover import PREVIEW_SIDE, ReflectionRemover
    from train.photos.files import read_input_file, report_dropped_content
    from train.photos.results import stage_results

    retain_freed_memory()
    stems = plan_output_stems(photo, out, LINEAR_SUFFIXES | PICTURE_SUFFIXES, context)
    remover = ReflectionRemover.from_runs(base, upsampler, device, encoder)
    context_file = _read_context(context, remover)
    short_side = PREVIEW_SIDE if preview else None

    def process_photo(path: Path, stem: Path) -> Path:
        input_file = read_input_file(path)
        report_dropped_content(input_file)
        c = context_file.to_context_image(input_file.white_xy) if context_file else None
        with stage_results(Path(f"{stem}.preview") if preview else stem, input_file.digest) as results:
            # The large images are not bound to variables, so each is freed as soon as it has been used.
            primary_suffix = input_file.write_layers(
                remover.remove_reflection(input_file.extract_mixture(), c, short_side, strength), results
            )
            return results.commit_files(inputs=[context])[primary_suffix]

    process_photos(photo, stems, process_photo)


def edit(
    transmission: Annotated[
        Path,
        typer.Argument(metavar="TRANSMISSION", parser=parse_local_path, help="A DNG or picture that `remove` wrote."),
    ],
    reflection: Annotated[
        Path, typer.Argument(metavar="REFLECTION", parser=parse_local_path, help="The other layer of the same photo.")
    ],
    share: Annotated[float, typer.Option(help="The fraction of the reflection to add back; 1 is all of it.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="A .dng for DNG layers, and otherwise a picture.")],
    mask: Annotated[
        Path | None,
        typer.Option(metavar="FILE", parser=parse_local_path, help="An image that is white where to add it back."),
    ] = None,
    colour: Annotated[str, typer.Option(metavar="R,G,B", help="Gains on the reflection's linear sRGB.")] = "1,1,1",
) -> None:
    """Add part of a removed reflection back, in linear light."""
    from train.inference.editing import Edit, parse_gains, write_edited
    from train.photos.results import resolve_local_path

    output_path = resolve_local_path(out)
    write_edited(transmission, reflection, Edit(share, parse_gains(colour), mask), output_path)
    typer.echo(output_path)


def score_capture(
    mixture: Annotated[
        Path, typer.Argument(metavar="MIXTURE", parser=parse_local_path, help="A RAW shot through glass.")
    ],
    cloth: Annotated[
        Path,
        typer.Argument(
            metavar="CLOTH", parser=parse_local_path, help="The same view, with black cloth behind the glass."
        ),
    ],
    base: BaseRunOption = PACKAGED,
    upsampler: UpsamplerRunOption = None,
    context: ContextOption = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Also write the target and estimated layers.")] = None,
    as_json: AsJson = False,
    device: Device = "auto",
    encoder: Encoder = None,
) -> None:
    """Score the models on a real capture, whose true transmission is the mixture minus the black-cloth photo."""
    from pipeline.cli.score_tables import print_score_table
    from train.inference.batch import resolve_output_directory
    from train.inference.captures import compute_ground_truth, compute_score_rows
    from train.inference.remover import ReflectionRemover
    from train.photos.files import LinearFile
    from train.photos.results import stage_results

    output_directory = resolve_output_directory(out) if out else None
    remover = ReflectionRemover.from_runs(base, upsampler, device, encoder)
    input_file = LinearFile.from_path(mixture)
    target, clipped = compute_ground_truth(input_file, LinearFile.from_path(cloth))
    context_file = _read_context(context, remover)
    c = context_file.to_context_image(input_file.white_xy) if context_file else None
    base_estimate, full_size_estimate = (
        remover.remove_reflection(input_file.compute_mixture(), c, short_side)
        for short_side in (remover.base.settings.size, None)
    )
    tables = {
        "The base model": compute_score_rows(remover.base.name, base_estimate, target, clipped),
        "At full size": compute_score_rows(remover.name, full_size_estimate, target, clipped),
    }
    if output_directory:
        for name_suffix, layers in ((".truth", target), ("", full_size_estimate)):
            with stage_results(output_directory / (mixture.stem + name_suffix), input_file.digest) as results:
                input_file.write_layers(layers, results)
                results.commit_files(inputs=[cloth, context])
    if as_json:
        typer.echo(json.dumps([row for rows in tables.values() for row in rows], indent=1))
        return
    for title, rows in tables.items():
        caption = f"{rows[0]['clipped']:.1%} clipped and left out"
        print_score_table(f"{title}, {rows[0]['size']}", rows, ["psnr_t", "ssim_t", "psnr_r", "ssim_r"], caption)


def export_run(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="`packaged`, or a run of dino, fast, base or an upsampler.")
    ],
    out: Annotated[str, typer.Option(metavar="FILE.onnx")],
    encoder: Encoder = None,
) -> None:
    """Write a model as ONNX, for use on devices."""
    from train.engine.registry import REMOVAL_MODEL
    from train.engine.run import Run
    from train.inference.export import export_onnx

    output_path = _resolve_output_file(out, ".onnx")
    onnx_bytes, error = export_onnx(Run.from_path_or_packaged(REMOVAL_MODEL, run), encoder)
    storage.write(str(output_path), onnx_bytes)
    typer.echo(f"{output_path}: differs from torch by at most {error:.1e}")


def _resolve_output_file(location: str, suffix: str) -> Path:
    from train.photos.results import resolve_local_path

    path = resolve_local_path(location)
    if path.suffix.lower() != suffix:
        raise GlassworkError(f"{location}: --out must end in {suffix}")
    return path


def _read_context(path: Path | None, remover: ReflectionRemover) -> InputFile | None:
    from train.photos.files import read_input_file

    if path and not remover.base.uses_context:
        raise GlassworkError(f"{path}: this base run was trained without context photos; omit --context")
    return read_input_file(path) if path else None
