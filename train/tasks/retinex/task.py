"""Training and evaluation of Deep Bilateral Retinex."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from pipeline.core.errors import GlassworkError
from pipeline.core.log import logger
from pipeline.dataset.evaluation.benchmarks import open_benchmarks
from pipeline.dataset.pairs.lowlight import LOWLIGHT_LAYOUT
from pipeline.dataset.pairs.reader import MIN_SIDE_LENGTH
from simulation.lowlight_degradations import Degradations
from train.data.batch import Batch
from train.data.dataset import SampleDataset
from train.data.lowlight import KIND, LAYERS, SquareCropDataset
from train.data.pairs import PairDataset
from train.data.source import DataSource
from train.engine.settings import Settings, Weight
from train.engine.task import Evaluation, EvaluationRequest, EvaluationTable, Method, Task, TrainingProgress
from train.losses.gradients import compute_gradient_loss
from train.models.retinex.bands import NODE_SPACING
from train.models.retinex.enhancement import enhance_image
from train.models.retinex.network import MID_GREY, KernelType, Retinex, compute_mean_level
from train.ops.imaging import compute_differences, correlate_separable
from train.photos.colour import to_array, to_tensor
from train.tasks.retinex import no_reference_metrics
from train.tasks.retinex.scores import BASELINES, compute_scores

_UNNORMALISED_GAUSSIAN = [math.exp(-(x**2) / 2) for x in range(-3, 4)]
_GAUSSIAN = [tap / sum(_UNNORMALISED_GAUSSIAN) for tap in _UNNORMALISED_GAUSSIAN]
_DEFAULT_CROP_SIZE = 256
_PAPER_PAIR_COUNT = 1485


class RetinexSettings(Settings):
    """The settings of `fit retinex`."""

    batch_size: int = Field(16, ge=1, description="samples per step, over all devices")
    epochs: int = Field(2000, ge=1, description="passes over the training split, unless steps is set")
    weight_decay: Weight = Field(1e-8, description="Adam's weight decay")
    size: int = Field(
        _DEFAULT_CROP_SIZE, ge=MIN_SIDE_LENGTH, description="crop side length; at most the dataset's size"
    )
    width: float = Field(1.0, gt=0, le=4, description="channel multiplier")
    noise_branch: bool = Field(True, description="false leaves N at zero")
    kernels: KernelType = Field("zero-mean", description="softmax kernels estimate the noise-free picture instead of N")
    metered: bool = Field(False, description="condition on a target brightness; true in a new run")
    black_level: bool = Field(False, description="N includes an offset for each channel; true in a new run")
    rows: int | None = Field(None, ge=NODE_SPACING, description="compute the loss on a random band of this many rows")
    black_fraction: float = Field(0.0, ge=0, le=1, description="fraction of the crops that get an unlit region")
    banding_fraction: float = Field(0.0, ge=0, le=1, description="fraction of the inputs that get row or column noise")
    jpeg_fraction: float = Field(0.0, ge=0, le=1, description="fraction of the inputs that are compressed as JPEGs")
    max_chroma_loss: float = Field(0.0, ge=0, le=1, description="an input loses up to this fraction of its chroma")
    gradient_weight: Weight = Field(0.1, description="weight of the L1 loss on the differences of R")
    noise_weight: Weight = Field(1.0, description="weight of the loss on the blurred differences of N")
    # A dark 8-bit image has many zero differences, each weighted 1e4, so a weight of 1 forces E to be constant.
    smoothness_weight: Weight = Field(0.001, description="weight of the loss on the differences of E; the paper's is 1")

    @property
    def degradations(self) -> Degradations | None:
        """The defects that are added to training crops, or None if all are disabled."""
        values = (self.black_fraction, self.banding_fraction, self.jpeg_fraction, self.max_chroma_loss)
        return Degradations(*values) if any(values) else None


class RetinexTask(Task[RetinexSettings]):
    """Trains `Retinex` on pairs of low-light and well-exposed images."""

    settings_type = RetinexSettings
    architecture_settings: ClassVar[tuple[str, ...]] = ("width", "noise_branch", "kernels", "metered", "black_level")
    paper_preset: ClassVar = {"metered": False, "black_level": False, "smoothness_weight": 1.0}
    network: Retinex

    def __init__(self, settings: RetinexSettings) -> None:
        super().__init__(settings)
        self.network = Retinex(
            settings.width, settings.noise_branch, settings.kernels, settings.metered, settings.black_level
        )

    @classmethod
    def resolve_settings(cls, settings: RetinexSettings, data: DataSource) -> RetinexSettings:
        """Set the defaults of a new run. A dataset larger than the paper's gets the paper's step count, not epochs."""
        if settings.init is None:
            settings = settings.with_defaults(metered=True, black_level=settings.noise_branch)
        if data.has_pair_directories:
            return settings
        settings = settings.with_defaults(size=min(settings.size, data.choose_size(KIND, "train", None)))
        sample_count = len(data.open_dataset(KIND, "train", settings.size, LAYERS))
        if sample_count <= _PAPER_PAIR_COUNT or "epochs" in settings.model_fields_set:
            return settings
        return settings.with_defaults(steps=settings.epochs * math.ceil(_PAPER_PAIR_COUNT / settings.batch_size))

    def open_dataset(self, data: DataSource, split: str) -> SampleDataset:
        """Return square crops of the image pairs in `split`. Raises GlassworkError if the images are unpaired."""
        size, degradations = self.settings.size, self.settings.degradations
        if not data.has_pair_directories:
            return SquareCropDataset(data.open_dataset(KIND, split, size, LAYERS), size, degradations)
        pairs = data.open_pairs(LOWLIGHT_LAYOUT, split)
        if not pairs.reader.is_paired:
            raise GlassworkError(f"{data}: training needs pairs, in directories named low and high")
        return SquareCropDataset(pairs, size, degradations)

    def forward(self, batch: Batch, progress: TrainingProgress) -> dict[str, Tensor]:
        settings = self.settings
        rows = _choose_random_band(settings.rows, settings.size)
        reflectance, illumination, noise = self.network(
            batch["low"].contiguous(), self._compute_reference_brightness(batch), rows
        )
        low, high = (batch[layer][..., rows, :].contiguous() for layer in LAYERS)
        return {
            "l1": F.l1_loss(reflectance, high),
            "gradient": settings.gradient_weight * compute_gradient_loss(reflectance, high),
            "noise": settings.noise_weight * compute_noise_loss(noise),
            "smoothness": settings.smoothness_weight * compute_smoothness_loss(illumination, low),
        }

    def evaluate_batch(self, batch: Batch) -> Evaluation:
        low, high = batch["low"], batch["high"]
        reflectance, illumination, noise = self.network(low, self._compute_reference_brightness(batch))
        images = [low, reflectance, high, illumination, 0.5 + noise / illumination]
        return Evaluation(compute_scores(reflectance, low, high), [image.clamp(0, 1) for image in images])

    def score_baseline(self, batch: Batch) -> dict[str, Tensor]:
        """Return the scores of the unmodified low-light input."""
        return compute_scores(batch["low"], batch["low"], batch["high"])

    def _compute_reference_brightness(self, batch: Batch) -> Tensor:
        level = compute_mean_level(batch["high"])
        return level if self.settings.metered else torch.full_like(level, MID_GREY)

    def enhance_pixels(
        self, pixels: np.ndarray, brightness: float | None = None, layer_names: Collection[str] = ("reflectance",)
    ) -> dict[str, np.ndarray]:
        """Return the HxWx3 layers `layer_names` of the HxWx3 image `pixels`. See `enhance_image` for the arguments.

        An unmetered network chooses its own exposure, so it runs as in the paper: at full size, without the limits.
        """
        if self.settings.metered:
            return enhance_image(self._decompose_planes, pixels, brightness, layer_names)
        layers = self._decompose_planes(pixels.transpose(2, 0, 1), brightness or MID_GREY, layer_names)
        return {name: layer.transpose(1, 2, 0) for name, layer in zip(layer_names, layers, strict=True)}

    @torch.no_grad()
    def _decompose_planes(
        self, image: np.ndarray, brightness: float, layer_names: Collection[str] = ("illumination", "noise")
    ) -> list[np.ndarray]:
        tensor = torch.from_numpy(image)[None].to(self.network.head.weight.device)
        layers = [np.empty_like(image) for _ in layer_names]
        for rows, band in self.network.iterate_bands(tensor, tensor.new_full((1, 1, 1, 1), brightness)):
            for name, layer in zip(layer_names, layers, strict=True):
                layer[:, rows] = getattr(band, name)[0].cpu().numpy()
        return layers

    def enhance_images(self, low: Tensor) -> Tensor:
        """Return the sRGB-encoded Bx3xHxW images `low` as `enhance` returns them."""
        results = [to_tensor(self.enhance_pixels(to_array(image[None].float()))["reflectance"]) for image in low]
        return torch.cat(results).to(low.device)

    def create_tables(self, run: str, request: EvaluationRequest) -> list[EvaluationTable]:
        """Return the tables that compare this run with the untrained baselines: one for each benchmark of photos."""
        data = request.data

        def create_method(name: str, enhance_images: Callable[[Tensor], Tensor], run: str | None = None) -> Method:
            def evaluate_batch(batch: Batch) -> Evaluation:
                enhanced = enhance_images(batch["low"]).clamp(0, 1)
                no_reference_scores = (
                    no_reference_metrics.compute_no_reference_scores(enhanced) if data.has_pair_directories else {}
                )
                return Evaluation(
                    compute_scores(enhanced, batch["low"], batch.get("high")) | no_reference_scores, [enhanced]
                )

            return Method(name, evaluate_batch, run)

        name = "retinex" if self.settings.kernels == "zero-mean" else "retinex-softmax"
        name = name if self.settings.noise_branch else "retinex-no-noise"
        methods = [
            *(create_method(*baseline) for baseline in BASELINES.items()),
            create_method(name, self.enhance_images, run),
        ]
        if not data.has_pair_directories:
            size = data.choose_size(KIND, request.split, request.size or _DEFAULT_CROP_SIZE)
            samples = data.open_dataset(KIND, request.split, size, LAYERS)
            title = f"Low light: at {size} px, {request.split} split"
            return [EvaluationTable(title, samples, methods, _get_target_images)]
        tables = []
        for benchmark_name, title_suffix, pairs in open_benchmarks(data.urls, request.split, LOWLIGHT_LAYOUT):
            title = f"Low light: {'pairs' if pairs.is_paired else 'pictures'}{title_suffix}"
            tables.append(EvaluationTable(title, PairDataset(pairs), methods, _get_target_images, benchmark_name))
        if run == next(location for location, task in request.tasks.items() if isinstance(task, RetinexTask)):
            logger.warning(no_reference_metrics.describe_missing_metrics())
        return tables


def _get_target_images(batch: Batch) -> list[Tensor]:
    return [batch.get("high", batch["low"])]


def _choose_random_band(row_count: int | None, side_length: int) -> slice:
    """Choose `row_count` consecutive rows of a crop, or all rows if it is None.

    Per-pixel work costs far more than the grid, so on a CPU bands of many crops train faster than a few full crops.
    """
    if row_count is None or row_count >= side_length:
        return slice(None)
    top = NODE_SPACING * int(torch.randint((side_length - row_count) // NODE_SPACING + 1, ()))
    return slice(top, top + row_count)


def compute_noise_loss(noise: Tensor) -> Tensor:
    """Return the mean of |G_1 * grad N|. The Gaussian G_1 cancels the differences of noise, but not of edges."""
    loss_y, loss_x = (
        correlate_separable(difference, _GAUSSIAN, _GAUSSIAN).abs().mean() for difference in compute_differences(noise)
    )
    return (loss_y + loss_x) / 2


def compute_smoothness_loss(illumination: Tensor, image: Tensor) -> Tensor:
    """Return the mean of |grad E| / (|grad I|^1.2 + 1e-4), which lets E change only at the edges of `image`."""
    difference_pairs = zip(compute_differences(illumination), compute_differences(image), strict=True)
    loss_y, loss_x = (
        (illumination_difference.abs() / (image_difference.abs() ** 1.2 + 1e-4)).mean()
        for illumination_difference, image_difference in difference_pairs
    )
    return (loss_y + loss_x) / 2
