"""The training loop that all models share, built on Lightning Fabric."""

from __future__ import annotations

import math
import signal
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy

from pipeline.core.errors import GlassworkError
from pipeline.dataset.samples import EmptySplitError
from train.data.dataset import HeldOutSubset, SampleDataset
from train.data.loader import EvaluationSampler, TrainingSampler, load_batches
from train.data.mixed_dataset import open_split
from train.data.source import DataSource
from train.engine.devices import (
    choose_device,
    choose_micro_batch_size,
    create_autocast,
    estimate_max_batch_size,
    get_compile_error,
    get_default_worker_count,
    move_to_device,
)
from train.engine.monitor import ProgressMonitor, ThroughputMeter
from train.engine.run import DivergenceError, Run, RunMetadata
from train.engine.scoring import MetricAccumulator, create_image_grid
from train.engine.settings import Hardware
from train.engine.setup import open_run
from train.engine.task import Evaluation, Task, TrainingProgress, get_trainable_parameters
from train.engine.train_step import TrainStep

_MIN_STEPS_TO_COMPILE = 500


def train_model(
    model: str, data: DataSource, run_directory: str, overrides: Mapping[str, Any], hardware: Hardware
) -> Task[Any]:
    """Train `model` in `run_directory`, resuming from any checkpoint there, and return the trained task.

    Args:
        model: A key of `MODELS`.
        overrides: The settings that the user set, by name.

    Raises:
        GlassworkError: If the run cannot be resumed with these arguments, is locked, diverges, runs out of memory, or
            is interrupted by a signal.
    """
    run = Run.from_path(run_directory)
    fabric = create_fabric(hardware)
    with ExitStack() as stack:
        if fabric.is_global_zero:
            stack.enter_context(run.hold_lock())
        checkpoint = run.read_checkpoint()
        metadata, task, dataset = open_run(run, checkpoint, model, overrides, data, hardware.encoder_directory)
        if task.settings.batch_size % (rank_count := hardware.device_count * hardware.node_count):
            raise GlassworkError(
                f"a batch of {task.settings.batch_size} cannot be divided among {rank_count} devices; "
                "change --batch-size"
            )
        fabric.launch()
        try:
            trainer = Trainer(fabric, hardware, run, metadata, move_to_device(task, fabric.device), dataset, data)
            if checkpoint:
                run.restore_training_state(checkpoint, task, trainer.train_step.optimiser)
            del checkpoint  # it takes three times the memory of the network
            trainer.run_training()
        except torch.OutOfMemoryError as error:
            raise GlassworkError(
                f"{run.directory}: the GPU ran out of memory; run again with a smaller --micro-batch, or if that is 1 "
                "already, start a run with a smaller `--set size=...`"
            ) from error
    return task


def create_fabric(hardware: Hardware) -> Fabric:
    """Create the Fabric for `hardware`.

    Mixed precision is left to `create_autocast`, since Fabric's would also round the inputs and the targets.
    """
    device = choose_device(hardware.device, hardware.device_count)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")
    # The discriminator's parameters are unused on the steps that do not train it.
    is_distributed = hardware.device_count * hardware.node_count > 1
    strategy = DDPStrategy(find_unused_parameters=True) if is_distributed else "auto"
    warnings.filterwarnings("ignore", ".*does not support skipping the gradient synchronization.*")
    return Fabric(
        accelerator=device.type, devices=hardware.device_count, num_nodes=hardware.node_count, strategy=strategy
    )


class Trainer:
    """Runs the remaining steps of one run on one rank, with logging, validation and checkpoints."""

    def __init__(
        self,
        fabric: Fabric,
        hardware: Hardware,
        run: Run,
        metadata: RunMetadata,
        task: Task[Any],
        dataset: SampleDataset,
        data: DataSource,
    ) -> None:
        self.fabric = fabric
        self.hardware = hardware
        self.run = run
        self.metadata = metadata
        self.task = task
        self.is_compiled = False
        settings = task.settings
        self.dataset = dataset
        self.steps_per_epoch = math.ceil(len(self.dataset) / settings.batch_size)
        self.total_steps: int = settings.steps or settings.epochs * self.steps_per_epoch
        self.held_out = _open_held_out_split(task, data, metadata)
        self.validation_split = "val" if self.held_out else "train"
        self.validation_dataset: SampleDataset = self.held_out or dataset
        rank_batch_size = settings.batch_size // fabric.world_size
        self.micro_batch_size = fabric.broadcast(
            choose_micro_batch_size(rank_batch_size, self._get_max_micro_batch_size())
        )
        self.train_step = TrainStep(fabric, task, rank_batch_size // self.micro_batch_size, hardware.float32)

    def run_training(self) -> None:
        """Train to the last step. Raises GlassworkError, after saving a checkpoint, if a signal stops it earlier."""
        fabric, step = self.fabric, self.metadata.step
        with ProgressMonitor.open_monitor(
            self.run.directory / "tensorboard" if fabric.is_global_zero else None, step, self.total_steps
        ) as monitor:
            if step < self.total_steps:
                monitor.print_message(self._format_summary())
                if self.held_out is not None and self.held_out.excluded_count:
                    monitor.print_message(f"val: {self.held_out.exclusion_message}")
                if self._should_compile():
                    self._compile_task(monitor)
                step = self._run_steps(monitor)
            elif fabric.is_global_zero:
                self.run.save_weights(self.metadata, self.task.network)  # a kill may have left only the checkpoint
            if step < self.total_steps:
                raise GlassworkError(
                    f"{self.run.directory}: stopped and saved at step {step}; rerun the command to resume"
                )
            monitor.print_message(f"Finished at step {step}: {self.run.directory}")

    def _run_steps(self, monitor: ProgressMonitor) -> int:
        """Train until the last step or a stop signal, and return the number of completed steps."""
        fabric, step, last_save_time = self.fabric, self.metadata.step, time.monotonic()
        log_interval = 10 if fabric.device.type == "cuda" else 1
        validation_interval = min(1000, max(100, self.total_steps // 100 * 10))
        worker_count = self.hardware.worker_count
        worker_count = (
            get_default_worker_count(fabric.device, self.hardware.device_count)
            if worker_count is None
            else worker_count
        )
        with (
            closing(load_batches(self._create_sampler(), fabric.device, worker_count)) as batches,
            _catch_stop_signals() as stop_event,
        ):
            meter = ThroughputMeter(batches)
            while step < self.total_steps:
                terms = self.train_step(meter, TrainingProgress(step, step / self.steps_per_epoch), self.total_steps)
                step += 1
                if step % log_interval and step < self.total_steps:
                    continue
                rank_values = torch.stack(
                    [*terms.values(), torch.tensor(float(stop_event.is_set()), device=fabric.device)]
                )
                *losses, should_stop = torch.as_tensor(fabric.all_reduce(rank_values)).tolist()
                if not math.isfinite(sum(losses)):
                    raise DivergenceError(self.run, step)
                monitor.log_training_step(
                    step, dict(zip(terms, losses, strict=True)), meter.get_statistics(fabric.world_size)
                )
                is_checkpoint_due = time.monotonic() - last_save_time >= 60 * self.hardware.checkpoint_minutes
                if fabric.is_global_zero and (is_checkpoint_due or should_stop or step == self.total_steps):
                    self.run.save_checkpoint(replace(self.metadata, step=step), self.task, self.train_step.optimiser)
                    last_save_time = time.monotonic()
                if should_stop:
                    break
                if step % validation_interval == 0 or step == self.total_steps:
                    self._run_validation(monitor, step)
                meter.reset_interval()
        fabric.barrier()
        return step

    def _run_validation(self, monitor: ProgressMonitor, step: int) -> None:
        """Log validation scores on a subset that is small relative to the run. `eval` scores full splits."""
        total_samples = self.total_steps * self.task.settings.batch_size
        sample_budget = max(self.fabric.world_size, 4, total_samples // 200)
        sample_count = min(len(self.validation_dataset), self.task.max_validation_samples, sample_budget)
        sampler = EvaluationSampler(
            self.validation_dataset,
            self.micro_batch_size,
            sample_count,
            self.fabric.global_rank,
            self.fabric.world_size,
        )
        model_scores = MetricAccumulator()
        baseline_scores = MetricAccumulator()
        self.task.network.eval()
        with (
            torch.no_grad(),
            _force_eager_mode(self.is_compiled),
            create_autocast(self.fabric.device, self.hardware.float32),
        ):
            for batch in load_batches(sampler, self.fabric.device):
                model_scores.add_batch(self.task.evaluate_batch(batch))
                baseline_scores.add_batch(Evaluation(self.task.score_baseline(batch), ()))
        self.task.network.train()
        grid = create_image_grid(model_scores.images) if model_scores.images else None
        monitor.log_validation(
            step,
            self.validation_split,
            self._gather_scores(model_scores),
            self._gather_scores(baseline_scores),
            grid,
        )

    def _gather_scores(self, accumulator: MetricAccumulator) -> dict[str, list[float]]:
        """Return the scores of the samples of all ranks."""
        merged = MetricAccumulator()
        for rank in range(self.fabric.world_size):
            for name, values in self.fabric.broadcast(accumulator.scores, src=rank).items():
                merged.scores.setdefault(name, []).extend(values)
        return merged.scores

    def _create_sampler(self) -> TrainingSampler:
        batches_per_step = self.train_step.accumulation_steps
        return TrainingSampler(
            self.dataset,
            self.micro_batch_size,
            batches_per_epoch=self.steps_per_epoch * batches_per_step,
            seed=self.task.settings.seed,
            first_batch_index=self.metadata.step * batches_per_step,
            rank=self.fabric.global_rank,
        )

    def _get_max_micro_batch_size(self) -> int:
        if self.hardware.micro_batch_size:
            return self.hardware.micro_batch_size
        return estimate_max_batch_size(
            self.task, _load_first_sample(self.dataset, self.fabric.device), self.hardware.float32
        )

    def _compile_task(self, monitor: ProgressMonitor) -> None:
        if compile_error := get_compile_error(self.fabric.device):
            monitor.print_message(
                f"torch.compile does not work here ({compile_error}), so training continues without it."
            )
            return
        monitor.print_message("Compiling: the first step takes a few minutes, and less the next time.")
        self.task.compile_modules()
        self.is_compiled = True

    def _should_compile(self) -> bool:
        is_long_gpu_run = (
            self.fabric.device.type == "cuda" and self.total_steps - self.metadata.step >= _MIN_STEPS_TO_COMPILE
        )
        return is_long_gpu_run if self.hardware.compile is None else self.hardware.compile

    def _format_summary(self) -> str:
        parameter_count = sum(parameter.numel() for parameter in get_trainable_parameters(self.task.network))
        return (
            f"{self.metadata.model}: {parameter_count:,} parameters, {len(self.dataset):,} samples, "
            f"steps {self.metadata.step + 1:,} to {self.total_steps:,} "
            f"on {self.fabric.world_size} x {self.fabric.device.type}, "
            f"each taking {self.train_step.accumulation_steps} x {self.micro_batch_size} samples a step"
        )


def _open_held_out_split(task: Task[Any], data: DataSource, metadata: RunMetadata) -> HeldOutSubset | None:
    try:
        return HeldOutSubset.from_dataset(open_split(task.open_dataset, data, "val"), metadata.provenance)
    except EmptySplitError:
        return None


def _load_first_sample(dataset: SampleDataset, device: torch.device) -> dict[str, torch.Tensor]:
    return next(load_batches(EvaluationSampler(dataset, 1, 1), device))


@contextmanager
def _force_eager_mode(is_compiled: bool) -> Iterator[None]:
    """Bypass compiled code, since validation is too short to amortize a separate compilation."""
    with torch.compiler.set_stance("force_eager") if is_compiled else ExitStack():
        yield


@contextmanager
def _catch_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT or SIGTERM sets. A SIGINT after that goes to the previous handler.

    SIGTERM may repeat: a scheduler sends it to every process of a job, and torchrun forwards it to the ranks too.
    """
    stop_event = threading.Event()
    previous_handlers = {
        signal_number: signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)
    }

    def request_stop(*_: object) -> None:
        stop_event.set()
        signal.signal(signal.SIGINT, previous_handlers[signal.SIGINT])

    for signal_number in previous_handlers:
        signal.signal(signal_number, request_stop)
    try:
        yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
