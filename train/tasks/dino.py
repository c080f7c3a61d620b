"""Training of the adapters and the U-Net of the `dino` model, whose encoder is pretrained."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from train.data.batch import Batch
from train.engine.settings import Weight
from train.engine.task import TrainingProgress, get_trainable_parameters, weight_loss_term
from train.losses.perceptual import FeatureDistances
from train.models.dino import SIDE_MULTIPLE, DinoUNet
from train.models.encoder import DinoEncoder, EncoderSize
from train.models.vgg import VggWeights
from train.ops.imaging import compute_differences, to_display_srgb
from train.tasks.correction import CorrectionSettings, CorrectionTask

# Each loss term is the logarithm of an error plus one of these floors, below which an error hardly counts.
_SQUARED_ERROR_FLOOR = 2e-4  # 37 dB
_GRADIENT_ERROR_FLOOR = 5e-3
_BETAS = (0.9, 0.98)


class DinoSettings(CorrectionSettings):
    """The settings of `fit dino`."""

    size: int = Field(224, ge=SIDE_MULTIPLE, multiple_of=SIDE_MULTIPLE, description="short side of the network's input")
    encoder_size: EncoderSize = Field("small", description="which DINOv2 encoder")
    adapter_rank: int = Field(16, ge=1, le=256, description="rank of the update to each linear layer")
    optimiser: Literal["muon", "adamw"] = Field("muon", description="muon orthogonalises each matrix's update")
    learning_rate: float = Field(2e-3, gt=0, description="the peak learning rate; adamw needs about half of it")
    weight_decay: Weight = Field(0.05, description="decoupled weight decay")
    gradient_weight: Weight = Field(0.5, description="weight of the error of t's finite differences")
    perceptual: str = Field("none", description="vgg19, vgg16, a file of VGG weights, or none")
    perceptual_weight: Weight = Field(0.5, description="weight of the mean distance of five VGG layers")


class DinoTask(CorrectionTask[DinoSettings]):
    """Trains `DinoUNet`."""

    name = "dino"
    settings_type = DinoSettings
    architecture_settings = ("width", "encoder_size", "adapter_rank")
    max_validation_samples = 64
    max_gradient_norm = 1.0
    default_step_count = 20_000
    min_crop_fraction = 0.65
    network: DinoUNet

    def __init__(self, settings: DinoSettings) -> None:
        super().__init__(settings)
        encoder = DinoEncoder(settings.encoder_size, settings.adapter_rank, settings.size)
        self.network = DinoUNet(encoder, settings.width, settings.size)

    def load_encoder(self, directory: Path | None) -> None:
        self.network.encoder.load_weights(directory)

    def create_training_modules(self) -> None:
        source = self.settings.perceptual
        self.features = None if source == "none" else FeatureDistances(VggWeights(source), tap=1)

    def create_optimiser(self) -> torch.optim.Optimizer:
        from timm.optim import Muon  # unlike torch's, it also updates convolutions and biases

        settings, parameters = self.settings, get_trainable_parameters(self.network)
        rate, decay = settings.learning_rate, settings.weight_decay
        if settings.optimiser == "adamw":
            return torch.optim.AdamW(parameters, rate, _BETAS, weight_decay=decay, fused=True)
        return Muon(parameters, rate, decay, momentum=_BETAS[0], nesterov=True, betas=_BETAS)

    def forward(self, batch: Batch, progress: TrainingProgress) -> dict[str, Tensor]:
        """Return per-image logarithmic losses. As in PSNR, a faint reflection then counts as much as a strong one."""
        view, target = to_display_srgb(batch["m"]), to_display_srgb(batch["t"])
        estimate = self.network.correct_pixels(view, self.network.predict_maps(view))
        error = estimate - target
        gradient_error = sum(difference.abs().mean((1, 2, 3)) for difference in compute_differences(error))
        terms = {"pixels": torch.log1p(error.square().mean((1, 2, 3)) / _SQUARED_ERROR_FLOOR).mean()}
        gradient_term = torch.log1p(torch.as_tensor(gradient_error) / _GRADIENT_ERROR_FLOOR).mean()
        terms |= weight_loss_term("gradients", self.settings.gradient_weight, gradient_term)
        if self.features is not None:
            terms |= weight_loss_term(
                "perceptual", self.settings.perceptual_weight, self.features(estimate, target).log().mean()
            )
        return terms
