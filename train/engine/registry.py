"""The models that `fit` trains. Tasks are referenced by name, so that listing them does not import torch."""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from train.engine.task import Task


@dataclass(frozen=True)
class ModelEntry:
    """A model's help text and the import path of its task."""

    summary: str
    task_path: str  # module:class

    def load_task_type(self) -> type[Task[Any]]:
        """Import and return the task class."""
        return pkgutil.resolve_name(self.task_path)


REMOVAL_MODEL, ENHANCEMENT_MODEL = "dino", "retinex"  # the models whose weights are packaged
MODELS = {
    REMOVAL_MODEL: ModelEntry(
        "A U-Net on a pretrained DINOv2 encoder. `remove` uses it by default.", "train.tasks.dino:DinoTask"
    ),
    "fast": ModelEntry(
        "A small model without pretraining, which trains quickly on a CPU.", "train.tasks.fast:FastTask"
    ),
    "base": ModelEntry(
        "The base model: t and r at 256p from a mixture and a context photo.", "train.tasks.base:BaseTask"
    ),
    "upsampler": ModelEntry("The upsampler: t and r from 256p to any size.", "train.tasks.upsampling:UpsamplerTask"),
    "zhang": ModelEntry("Zhang et al. 2018, for Table 1.", "train.tasks.comparisons:ZhangTask"),
    "dsrnet": ModelEntry("DSRNet, for Table 1.", "train.tasks.comparisons:DsrNetTask"),
    "corrn": ModelEntry("CoRRN, for Table 1.", "train.tasks.comparisons:CorrnTask"),
    "vdesirr-style": ModelEntry(
        "An upsampler in the style of V-DESIRR, for Table 2.", "train.tasks.upsampling:VdesirrTask"
    ),
    ENHANCEMENT_MODEL: ModelEntry(
        "Deep Bilateral Retinex: low-light enhancement.", "train.tasks.retinex.task:RetinexTask"
    ),
    "c5": ModelEntry("Train the C5 white balancer, or tune it on your own RAWs.", "train.tasks.c5:C5Task"),
}
