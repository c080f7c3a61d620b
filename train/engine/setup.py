"""Builds the task and the dataset of a new or resumed run from the user's settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pipeline.core.errors import GlassworkError
from train.data.dataset import SampleDataset
from train.data.mixed_dataset import open_split
from train.data.source import DataSource
from train.engine.registry import MODELS
from train.engine.run import Checkpoint, Run, RunMetadata
from train.engine.settings import Settings
from train.engine.task import Task

_MUTABLE_SETTINGS = ("steps", "epochs")  # a resumed run can be extended


def open_run(
    run: Run,
    checkpoint: Checkpoint | None,
    model: str,
    overrides: Mapping[str, Any],
    data: DataSource,
    encoder_directory: Path | None,
) -> tuple[RunMetadata, Task[Any], SampleDataset]:
    """Return the metadata, the initialized task and the training dataset of `run`, which is new without `checkpoint`.

    Raises:
        GlassworkError: If a setting is invalid, or if the model, settings or data conflict with the run's checkpoint.
    """
    task_type, previous = MODELS[model].load_task_type(), checkpoint.metadata if checkpoint else None
    requested = task_type.settings_type.from_dict(overrides)
    if previous:
        settings = _merge_resumed_settings(run, previous, model, requested)
    else:
        settings = task_type.resolve_settings(
            _inherit_settings(requested, model, task_type.architecture_settings), data
        )
    torch.manual_seed(settings.seed)
    task = task_type(settings)
    dataset = open_split(task.open_dataset, data, "train")
    if previous and previous.data_fingerprint != dataset.fingerprint:
        raise GlassworkError(
            f"{run.directory}: was trained on other samples ({previous.data}), or they have grown or changed since; "
            f"to continue from its weights with these {len(dataset):,}, "
            f"choose another --out and add --init {run.directory}"
        )
    if checkpoint:
        run.restore_network(checkpoint, task.network)  # first, since `load_encoder` checks the encoder against it
    elif settings.init:
        Run.from_path_or_packaged(model, settings.init).load_weights(task.network)
    else:
        task.initialize_weights()
    task.load_encoder(encoder_directory)
    task.create_training_modules()
    step = previous.step if previous else 0
    metadata = RunMetadata(model, settings.model_dump(mode="json"), str(data), dataset.fingerprint, step)
    if previous and previous.format_version > 1:
        return replace(metadata, provenance=previous.provenance), task, dataset
    return (
        replace(metadata, provenance=dataset.compute_provenance() | run.read_parent_provenance(metadata)),
        task,
        dataset,
    )


def apply_preset(model: str, preset: str | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of `preset` updated with `overrides`. Raises GlassworkError if `model` has no such preset."""
    if preset is None:
        return dict(overrides)
    if preset != "paper":
        raise GlassworkError(f"--preset {preset}: expected paper, which is the only preset")
    paper_settings = MODELS[model].load_task_type().paper_preset
    if paper_settings is None:
        raise GlassworkError(f"--preset paper: {model} has no such preset; omit the option")
    return {**paper_settings, **overrides}


def _inherit_settings(requested: Settings, model: str, setting_names: tuple[str, ...]) -> Settings:
    """Default `setting_names` to their values in the run that `init` names."""
    if requested.init is None:
        return requested
    metadata = Run.from_path_or_packaged(model, requested.init).read_metadata()
    if metadata.model != model:
        raise GlassworkError(f"{requested.init}: is a run of {metadata.model}; --init needs a run of {model}")
    return requested.with_defaults(
        **{name: metadata.settings[name] for name in setting_names if name in metadata.settings}
    )


def _merge_resumed_settings(run: Run, previous: RunMetadata, model: str, requested: Settings) -> Settings:
    """Return the stored settings with the requested run length. Raises GlassworkError for any other change."""
    if previous.model != model:
        raise GlassworkError(f"{run.directory}: holds a run of {previous.model}; choose another --out for {model}")
    stored, changes = type(requested).from_dict(previous.settings), requested.model_dump(exclude_unset=True)
    for name in changes:
        if name not in _MUTABLE_SETTINGS and getattr(requested, name) != getattr(stored, name):
            raise GlassworkError(
                f"{run.directory}: was started with {name}={getattr(stored, name)}, not {getattr(requested, name)}; "
                "resume it with the same settings, or choose another --out (with --init to keep its weights)"
            )
    return stored.with_overrides(**({"steps": None} if "epochs" in changes else {}) | changes)
