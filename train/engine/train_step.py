"""One optimiser step with gradient accumulation, on any number of devices."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor

from train.data.batch import Batch
from train.engine.devices import create_autocast
from train.engine.task import Task, TrainingProgress, sum_loss_terms

_WARM_UP_FRACTION = 0.05  # of the steps of a cosine schedule


class TrainStep:
    """Owns the optimiser, and accumulates the gradients of `accumulation_steps` batches for each step."""

    def __init__(self, fabric: Fabric, task: Task[Any], accumulation_steps: int = 1, float32: bool = False) -> None:
        self.fabric = fabric
        self.task = task
        self.accumulation_steps = accumulation_steps
        self.float32 = float32
        self.optimiser = task.create_optimiser()
        self._base_learning_rates = [group["lr"] for group in self.optimiser.param_groups]
        self._model = fabric.setup_module(task, move_to_device=False)

    def __call__(self, batches: Iterator[Batch], progress: TrainingProgress, total_steps: int) -> dict[str, Tensor]:
        """Run one optimiser step, and return its loss terms.

        They stay on the device, since reading them would synchronize the CPU with it.
        """
        # Seeding each step makes a resumed run draw the same values as an uninterrupted one.
        seeds = np.random.SeedSequence([self.task.settings.seed, progress.step, self.fabric.global_rank])
        torch.manual_seed(seeds.generate_state(1)[0])
        rate_factor = (
            compute_cosine_factor(progress.step, total_steps) if self.task.settings.schedule == "cosine" else 1.0
        )
        for group, learning_rate in zip(self.optimiser.param_groups, self._base_learning_rates, strict=True):
            group["lr"] = learning_rate * rate_factor
        totals: dict[str, Tensor] = {}
        for micro_batch_index in range(self.accumulation_steps):
            batch = next(batches)
            with self.fabric.no_backward_sync(self._model, enabled=micro_batch_index < self.accumulation_steps - 1):
                with create_autocast(self.fabric.device, self.float32):
                    terms = {
                        name: term.float() / self.accumulation_steps
                        for name, term in self._model(batch, progress).items()
                    }
                self.fabric.backward(sum_loss_terms(terms))
            totals = {name: totals.get(name, 0) + term.detach() for name, term in terms.items()}
        if self.task.max_gradient_norm:
            torch.nn.utils.clip_grad_norm_(self.task.parameters(), self.task.max_gradient_norm)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return totals


def compute_cosine_factor(step: int, total_steps: int) -> float:
    """Return the learning-rate multiplier at `step`: a linear warm-up times a cosine decay to zero."""
    return min(1.0, (step + 1) / (_WARM_UP_FRACTION * total_steps)) * (1 + math.cos(math.pi * step / total_steps)) / 2
