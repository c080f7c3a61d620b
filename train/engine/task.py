"""The interface between a model and the training loop, the run directory and `eval`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from train.data.batch import Batch
from train.data.dataset import SampleDataset
from train.data.source import DataSource
from train.engine.settings import Settings

S = TypeVar("S", bound=Settings)
UNWEIGHTED_PREFIX = "raw/"  # marks a loss term that is logged but not optimised


@dataclass(frozen=True)
class TrainingProgress:
    """The position of a step in its run."""

    step: int  # the number of completed steps
    epoch: float


@dataclass(frozen=True)
class Evaluation:
    """One method's results on one batch."""

    scores: dict[str, Tensor]  # one value for each sample
    images: Sequence[Tensor]  # Bx3xHxW in [0, 1], sRGB-encoded for display


@dataclass(frozen=True)
class Method:
    """One row of an evaluation table."""

    name: str
    evaluate: Callable[[Batch], Evaluation]
    run: str | None = None  # None for a baseline, which a table lists only once


@dataclass(frozen=True)
class EvaluationTable:
    """An evaluation table. Tables with the same title are merged and scored on the same samples."""

    title: str
    dataset: SampleDataset
    methods: Sequence[Method]
    get_target_images: Callable[[Batch], Sequence[Tensor]]
    benchmark: str | None = None  # the name of a set of real pairs


@dataclass(frozen=True)
class EvaluationRequest:
    """The arguments of an `eval` command."""

    data: DataSource
    split: str
    tasks: dict[str, Task[Any]]  # the task of each run, by its directory
    size: int | None = None
    reflection_as_context: bool = False


class Task(nn.Module, Generic[S]):
    """A model's network, losses, data and evaluation.

    The constructor must build `network` from the settings alone, without downloads or data.
    """

    settings_type: ClassVar[type[Settings]]
    architecture_settings: ClassVar[tuple[str, ...]] = ()  # the settings that are inherited from the `init` run
    paper_preset: ClassVar[Mapping[str, Any] | None] = (
        None  # the settings of `--preset paper`, if a paper has this model
    )
    max_validation_samples: ClassVar[int] = 256
    max_gradient_norm: ClassVar[float | None] = None  # a larger gradient is scaled down to this norm
    network: nn.Module  # the module that the weights file stores

    def __init__(self, settings: S) -> None:
        super().__init__()
        self.settings = settings

    @classmethod
    def resolve_settings(cls, settings: S, data: DataSource) -> S:
        """Return `settings` with the defaults that depend on `data` or on other files. Called once, for a new run."""
        return settings

    def initialize_weights(self) -> None:
        """Load any pretrained weights into a new run's network."""

    def load_encoder(self, directory: Path | None) -> None:
        """Load any frozen pretrained weights, which a run does not store, from `directory` or from Hugging Face."""

    def create_training_modules(self) -> None:
        """Create the modules that only training needs. Those with trainable parameters are checkpointed."""

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Return Adam's parameter groups. A group without "lr" uses the learning rate of the settings."""
        return [{"params": get_trainable_parameters(self.network)}]

    def create_optimiser(self) -> torch.optim.Optimizer:
        """Return the optimiser of the trainable parameters, which is Adam unless a model needs another."""
        return torch.optim.Adam(
            self.get_parameter_groups(),
            self.settings.learning_rate,
            weight_decay=self.settings.weight_decay,
            fused=True,
        )

    def compile_modules(self) -> None:
        """Apply `torch.compile` to the modules that a training step runs."""
        self.network.compile(dynamic=False)

    def open_dataset(self, data: DataSource, split: str) -> SampleDataset:
        """Return the dataset of `split` for training or validation. Raises EmptySplitError if it has no samples."""
        raise NotImplementedError

    def forward(self, batch: Batch, progress: TrainingProgress) -> dict[str, Tensor]:
        """Return the weighted loss terms by name, each a mean over the batch.

        The loop logs all terms, and minimises the sum of those without `UNWEIGHTED_PREFIX`.
        """
        raise NotImplementedError

    def evaluate_batch(self, batch: Batch) -> Evaluation:
        """Return the validation scores and sample images of `batch`."""
        raise NotImplementedError

    def score_baseline(self, batch: Batch) -> dict[str, Tensor]:
        """Return the scores of `evaluate_batch` for an untrained baseline, for comparison."""
        return {}

    def create_tables(self, run: str, request: EvaluationRequest) -> list[EvaluationTable]:
        """Return the `eval` tables of the run named `run`, including their baseline rows."""
        raise NotImplementedError


def weight_loss_term(name: str, weight: float | Tensor, term: Tensor) -> dict[str, Tensor]:
    """Return the loss term `name` multiplied by `weight`, and its unweighted value for logging."""
    return {name: weight * term, UNWEIGHTED_PREFIX + name: term.detach()}


def sum_loss_terms(terms: Mapping[str, Tensor]) -> Tensor:
    """Return the sum of the weighted loss terms."""
    return torch.stack([term for name, term in terms.items() if not name.startswith(UNWEIGHTED_PREFIX)]).sum()


def get_trainable_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return the parameters of `module` that require gradients."""
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
