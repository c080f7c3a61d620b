"""A run directory. It holds only JSON and safetensors, so opening an untrusted run executes no code.

run.json                 the metadata (model, settings and data), for people to read
weights.safetensors      the network, metadata, provenance and a checksum: all that `eval` and inference need
checkpoint.safetensors   the same plus the discriminator and the optimiser state, for resuming
tensorboard/             scalars and sample images
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pipeline import storage
from pipeline.core.errors import GlassworkError
from pipeline.storage.locks import LockHeldError, hold_file_lock
from train.data.provenance import TrainingProvenance
from train.data.source import DataSource
from train.engine.registry import MODELS
from train.engine.run import files, format_1
from train.engine.run.files import Checkpoint, CorruptRunFileError, RunMetadata
from train.engine.settings import PACKAGED
from train.engine.task import Task, get_trainable_parameters

WEIGHTS = "weights.safetensors"
CHECKPOINT = "checkpoint.safetensors"
_NETWORK_PREFIX = "network."  # of the network's tensor names in a checkpoint
_PACKAGED_RUNS = Path(__file__).parents[2] / "packaged"


@dataclass(frozen=True)
class Run:
    """Reads and writes the files of one training run."""

    directory: Path

    @classmethod
    def from_path(cls, location: str | Path) -> Run:
        """Return the run in the local directory `location`, which may also be the path of its weights file."""
        if storage.is_remote(str(location)):
            raise GlassworkError(f"{location}: a run must be a local directory; copy it to or from the bucket yourself")
        path = Path(storage.resolve_url(location))
        return cls(path.parent if path.name == WEIGHTS else path)

    @classmethod
    def find_packaged(cls, model: str) -> Run | None:
        """Return the run of `model` that is distributed with Glasswork, or None if there is none."""
        directory = _PACKAGED_RUNS / model
        return cls(directory) if (directory / WEIGHTS).is_file() else None

    @classmethod
    def from_path_or_packaged(cls, model: str, location: str) -> Run:
        """Return the run at `location`, or the packaged run of `model` if `location` is "packaged"."""
        run = cls.find_packaged(model) if location == PACKAGED else cls.from_path(location)
        if run is None:
            raise GlassworkError(f"--init {PACKAGED}: no weights of {model} come with Glasswork; pass a run directory")
        return run

    def read_metadata(self, file_name: str = WEIGHTS) -> RunMetadata:
        """Return the metadata that is stored in `file_name`."""
        return self._read_file(file_name).metadata

    def load_task(self, encoder_directory: Path | None = None) -> Task[Any]:
        """Return the trained task on the CPU, in evaluation mode. See `Task.load_encoder` for `encoder_directory`.

        Raises:
            GlassworkError: If the weights file is missing, corrupt, of a newer format, or incompatible with the model.
        """
        checkpoint = self._read_file(WEIGHTS)
        task_type = MODELS[checkpoint.metadata.model].load_task_type()
        task = task_type(task_type.settings_type.from_dict(checkpoint.metadata.settings))
        self._load_state(task.network, checkpoint.tensors, WEIGHTS)
        task.load_encoder(encoder_directory)
        return task.eval()

    def read_provenance(self, descendants: tuple[Run, ...] = ()) -> TrainingProvenance:
        """Return the training provenance of the weights.

        Format 1 stores only the locations of the data and of the parent runs, so its provenance is reconstructed.
        """
        metadata = self.read_metadata()
        if metadata.format_version > 1:
            return metadata.provenance
        return _reconstruct_provenance(metadata) | self.read_parent_provenance(metadata, descendants)

    def read_parent_provenance(self, metadata: RunMetadata, descendants: tuple[Run, ...] = ()) -> TrainingProvenance:
        """Return the combined provenance of the runs that `--init` and `--base` named.

        A moved run may refer to itself or to one of `descendants`. Such a cycle makes the provenance incomplete.
        """
        provenance = TrainingProvenance()
        visited_runs = (*descendants, self)
        for directory in filter(None, (metadata.settings.get("init"), metadata.settings.get("base"))):
            try:
                parent_run = Run.from_path_or_packaged(metadata.model, directory)
                provenance |= (
                    TrainingProvenance(is_complete=False)
                    if parent_run in visited_runs
                    else parent_run.read_provenance(visited_runs)
                )
            except GlassworkError:
                provenance |= TrainingProvenance(is_complete=False)
        return provenance

    def load_weights(self, network: nn.Module) -> None:
        """Load the weights file into `network`."""
        self._load_state(network, self._read_file(WEIGHTS).tensors, WEIGHTS)

    def read_checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint, or None if the directory holds no run.

        Raises:
            GlassworkError: If the checkpoint is corrupt, or if there are weights without a checkpoint.
        """
        has_weights = (self.directory / WEIGHTS).exists()
        hint = "to train its weights further, choose another --out and pass this run as --init"
        if not (self.directory / CHECKPOINT).exists():
            if has_weights:
                raise GlassworkError(f"{self.directory}: has weights but no {CHECKPOINT} to resume from; {hint}")
            return None
        try:
            checkpoint = self._read_file(CHECKPOINT)
        except CorruptRunFileError as error:
            raise GlassworkError(f"{error}, or {hint}" if has_weights else str(error)) from error
        if checkpoint.metadata.format_version == 1 and has_weights and self._has_mismatched_weights(checkpoint):
            raise GlassworkError(
                f"{self.directory}: {CHECKPOINT} and {WEIGHTS} should hold the same network, so one is damaged. "
                f"If `eval` scores the run as it did, {hint}; if not, delete {WEIGHTS}"
            )
        return checkpoint

    def restore_network(self, checkpoint: Checkpoint, network: nn.Module) -> None:
        """Load the network's tensors from this run's `checkpoint` into `network`."""
        self._load_state(network, _select_by_prefix(_NETWORK_PREFIX, checkpoint.tensors), CHECKPOINT)

    def restore_training_state(self, checkpoint: Checkpoint, task: Task[Any], optimiser: Optimizer) -> None:
        """Load the rest of `checkpoint`: the trainable modules of `task` other than its network, and `optimiser`."""
        tensors = checkpoint.tensors
        for name, module in _get_trainable_modules(task).items():
            if module is not task.network:
                self._load_state(module, _select_by_prefix(f"{name}.", tensors), CHECKPOINT)
        index_by_name = {name: index for index, name in enumerate(_get_parameter_names(task, optimiser))}
        state: dict[int, dict[str, Tensor]] = {}
        for tensor_name, tensor in _select_by_prefix("optimiser.", tensors).items():
            parameter_name, _, key = tensor_name.rpartition(".")
            if parameter_name in index_by_name:
                state.setdefault(index_by_name[parameter_name], {})[key] = tensor
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
        for parameter, values in optimiser.state.items():  # fused Adam needs moments in the parameter's memory format
            for key in values.keys() - {"step"}:
                values[key] = parameter.detach().clone().copy_(values[key])

    def save_checkpoint(self, metadata: RunMetadata, task: Task[Any], optimiser: Optimizer) -> None:
        """Atomically replace each file of the run. The checkpoint is first, since the others can be derived from it."""
        tensors: dict[str, Tensor] = {}
        for prefix, module in _get_trainable_modules(task).items():
            tensors |= module.state_dict(prefix=f"{prefix}.")
        parameter_names = _get_parameter_names(task, optimiser)
        for index, values in optimiser.state_dict()["state"].items():
            prefix = f"optimiser.{parameter_names[index]}"
            # Muon also caches a flag for each parameter, which it derives again from the parameter's shape.
            tensors |= {f"{prefix}.{key}": value for key, value in values.items() if isinstance(value, Tensor)}
        self._write_file(CHECKPOINT, metadata, tensors)
        self.save_weights(metadata, task.network)

    def save_weights(self, metadata: RunMetadata, network: nn.Module) -> None:
        """Write the weights file and run.json."""
        self._write_file(WEIGHTS, metadata, network.state_dict())
        storage.write(str(self.directory / "run.json"), json.dumps(metadata.to_dict(), indent=1).encode() + b"\n")

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Hold the run's exclusive lock, and remove partial files.

        Raises GlassworkError if another process holds it.
        """
        with ExitStack() as stack:
            try:
                stack.enter_context(hold_file_lock(self.directory / ".lock", blocking=False))
            except LockHeldError:
                raise GlassworkError(f"{self.directory}: another process is training this run; stop it first") from None
            if (self.directory / CHECKPOINT).exists():  # in any other directory, partial files may be in use
                storage.remove_partial_files(str(self.directory))
            yield

    def _write_file(self, file_name: str, metadata: RunMetadata, tensors: Mapping[str, Tensor]) -> None:
        cpu_tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        if not files.are_all_finite(cpu_tensors):
            raise DivergenceError(self, metadata.step)
        files.write_checkpoint(self.directory / file_name, Checkpoint(metadata, cpu_tensors))

    def _read_file(self, file_name: str) -> Checkpoint:
        if not (self.directory / file_name).is_file():
            raise GlassworkError(
                f"{self.directory}: no {file_name} here; expected the --out directory of a `glasswork-train fit`"
            )
        checkpoint = files.read_checkpoint(self.directory / file_name)
        if checkpoint.metadata.format_version == 1:
            return format_1.migrate_checkpoint(checkpoint, _NETWORK_PREFIX if file_name == CHECKPOINT else "")
        return checkpoint

    def _has_mismatched_weights(self, checkpoint: Checkpoint) -> bool:
        """Detect corruption in format 1, which has no checksums, by comparing the weights with the checkpoint."""
        try:
            weights = self._read_file(WEIGHTS)
        except CorruptRunFileError:
            return False
        if weights.metadata.step != checkpoint.metadata.step:  # the run was killed between writing the two files
            return False
        network_tensors = _select_by_prefix(_NETWORK_PREFIX, checkpoint.tensors)
        has_same_structure = (
            weights.metadata == checkpoint.metadata and network_tensors.keys() == weights.tensors.keys()
        )
        return not (
            has_same_structure
            and all(torch.equal(network_tensors[name], weights.tensors[name]) for name in network_tensors)
        )

    def _load_state(self, module: nn.Module, tensors: dict[str, Tensor], file_name: str) -> None:
        try:
            module.load_state_dict(tensors)
        except RuntimeError as error:
            raise GlassworkError(
                f"{self.directory / file_name}: state_dict mismatch with {type(module).__name__}: {error}"
            ) from error


class DivergenceError(GlassworkError):
    """The loss or the weights became NaN or infinite."""

    def __init__(self, run: Run, step: int) -> None:
        super().__init__(
            f"{run.directory}: the loss or the weights were no longer finite by step {step}, so nothing more was "
            "saved; check the data with `glasswork verify`, or start a run with a lower `--set learning_rate=...`"
        )


def _reconstruct_provenance(metadata: RunMetadata) -> TrainingProvenance:
    """Return the provenance of the run's data as it is now. It is incomplete if the data has moved or changed."""
    task_type = MODELS[metadata.model].load_task_type()
    try:
        with torch.device("meta"):
            task = task_type(task_type.settings_type.from_dict(metadata.settings))
        dataset = task.open_dataset(DataSource(metadata.data), "train")
        return dataset.compute_provenance() | TrainingProvenance(
            is_complete=dataset.fingerprint == metadata.data_fingerprint
        )
    except (GlassworkError, OSError):
        return TrainingProvenance(is_complete=False)


def _get_trainable_modules(task: Task[Any]) -> dict[str, nn.Module]:
    return {name: module for name, module in task.named_children() if get_trainable_parameters(module)}


def _get_parameter_names(task: Task[Any], optimiser: Optimizer) -> list[str]:
    """Return the names of the optimiser's parameters in order.

    Moments are stored by name, so that a later release may order the parameters differently.
    """
    name_by_parameter = {parameter: name for name, parameter in task.named_parameters()}
    return [name_by_parameter[parameter] for group in optimiser.param_groups for parameter in group["params"]]


def _select_by_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
