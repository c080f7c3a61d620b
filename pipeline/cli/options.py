"""The arguments and options that several commands share, and their conversion to settings and an executor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

if TYPE_CHECKING:
    from pipeline.config.settings import Settings
    from pipeline.executors.base import Executor

Sources = Annotated[
    list[str],
    Argument(
        metavar="SOURCE",
        help="Photos to read: directories, globs, downloaded datasets or CSV manifests. "
        "Write indoor=SOURCE or outdoor=SOURCE to label all the photos in one.",
    ),
]
DatasetDirectory = Annotated[str, Argument(metavar="DIR", help="The dataset's directory: local, gs:// or s3://.")]
OutputDirectory = Annotated[str, Option(metavar="DIR", help="Output directory: local, gs:// or s3://.")]
Candidates = Annotated[
    str | None, Option(metavar="N", help="Number of candidates (random simulations) to evaluate, such as 1e8.")
]
Samples = Annotated[
    str | None,
    Option(
        metavar="N",
        help="Number of samples to render from the candidates that pass the quality tests. "
        "Without --candidates, the search evaluates as many candidates as this needs.",
    ),
]
Sizes = Annotated[
    str | None, Option(metavar="N,N", help="Side lengths of the square samples, in pixels. Default: 256,2048.")
]
Seed = Annotated[int | None, Option(metavar="S", help="Random seed for the candidates. Default: 0.")]
Kind = Annotated[str | None, Option(metavar="NAME", help="Kind of dataset: reflection (the default) or lowlight.")]
Codec = Annotated[
    str | None,
    Option(metavar="npy|compact", help="Storage format: npy (float16 arrays) or compact (JPEG XL, about 5x smaller)."),
]
Config = Annotated[
    str | None, Option(metavar="FILE.toml", help="Settings file. `glasswork settings` lists all settings.")
]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override one setting. Repeatable.")
]
Preset = Annotated[str | None, Option(metavar="paper", help="Use the settings and dataset size of the original paper.")]
Ablate = Annotated[
    list[str] | None,
    Option(
        metavar="EFFECT",
        help="Disable one simulated effect: gamma, exposure, pose, fresnel, white-balance or blur. Repeatable.",
    ),
]
Workers = Annotated[
    int | None,
    Option(
        min=1,
        metavar="N",
        help="Number of CPU cores to use. Default: all, once a stage takes over 2 s. 1 runs in a single process.",
    ),
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="With --runner dask, the cluster's scheduler, such as tcp://HOST:8786.")
]
Cache = Annotated[
    str | None,
    Option(metavar="DIR", help="Cache of decoded sources; datasets can share one. Default: cache/ in the dataset."),
]
C5 = Annotated[
    str | None,
    Option("--c5", metavar="FILE.onnx", help="Weights for the C5 white-balance model, replacing the packaged ones."),
]
Pictures = Annotated[
    bool, Option("--pictures", help="Also use pictures, such as JPEG, PNG or HEIC, which are linearised approximately.")
]
AsJson = Annotated[
    bool, Option("--json", help="Print one JSON object to stdout, also on failure, and everything else to stderr.")
]
Roots = Annotated[
    list[str] | None,
    Option(
        "--root", metavar="NAME=DIR", help="New location of the source directory NAME, if it has moved. Repeatable."
    ),
]


def create_context_executor(context: typer.Context, arguments: list[str]) -> tuple[Executor, list[str]]:
    """Create the executor that the flags in `arguments` select, and return it with the other arguments."""
    from pipeline.executors.factory import create_executor

    option_names = [name for parameter in context.command.params for name in parameter.opts]
    if (scheduler := context.params.get("scheduler")) is not None:
        arguments = [f"--scheduler={scheduler}", *arguments]
    return create_executor(arguments, context.params["workers"], option_names)


def build_context_settings(context: typer.Context) -> Settings:
    """Merge the command's preset, settings file, `--set` overrides and options into validated settings."""
    from pipeline.planning.configure import build_settings

    parameters = context.params
    # An option that was not passed is None, so that it overrides no other source of the setting.
    flags = {name: parameters.get(name) for name in ("candidates", "samples", "sizes", "seed", "kind", "codec")}
    return build_settings(
        flags | {"pictures": parameters["pictures"] or None},
        parameters["assignments"] or (),
        parameters["config"],
        parameters["preset"],
        parameters.get("ablate") or (),
    )
