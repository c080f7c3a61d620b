"""The base task of the models of Table 1, which map a mixture m and a context c to the layers t and r."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Literal, TypeVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from pipeline.dataset.evaluation.benchmarks import REFLECTION_TITLE, open_benchmarks
from pipeline.dataset.evaluation.metrics import score_layers
from pipeline.dataset.evaluation.rows import CONTROL
from pipeline.dataset.pairs.reflection import REFLECTION_LAYOUT
from train.data.batch import Batch
from train.data.dataset import SampleDataset
from train.data.pairs import PairDataset
from train.data.reflection_pairs import LinearPairDataset, PairCropDataset
from train.data.source import DataSource
from train.data.transforms import OTHER_CONTEXT, PostprocessedDataset, RandomContextDataset
from train.engine.settings import Settings
from train.engine.task import Evaluation, EvaluationRequest, EvaluationTable, Method, Task
from train.models.tiling import blend_squares, scale_to_short_side
from train.ops.guided_upsampling import upsample_layers
from train.ops.imaging import build_pyramid, compute_pyramid_sizes, resize_image, to_display_srgb
from train.ops.metrics import compute_separation_scores, quantise_to_srgb8
from train.photos.colour import to_array

KIND, LAYERS = "reflection", ("m", "t", "r", "c")
BASE_SIZE = 256
# Maps low-resolution t and r, and the mixture m, to t and r at the size of m.
LayerUpsampler = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class SeparationSettings(Settings):
    """The settings that all separation models share."""

    size: int = Field(BASE_SIZE, ge=32, multiple_of=32, description="side length that samples are resized to")
    width: float = Field(1.0, gt=0, le=4, description="channels, relative to the published model")
    perceptual: str = Field("vgg19", description="vgg19, vgg16, a file of VGG weights, or none")
    look: Literal["none", "camera", "blend"] = Field("none", description="post-processing of generated samples")


S = TypeVar("S", bound=SeparationSettings)


class SeparationTask(Task[S]):
    """A task that separates a mixture into a transmission t and a reflection r, all linear sRGB Bx3xHxW."""

    name: str  # the row label in evaluation tables
    uses_context = False
    context_layer = "c"  # the sample layer that is passed as the context
    accepts_any_size = False  # if False, `separate_layers` takes only squares of `settings.size`
    architecture_settings: ClassVar[tuple[str, ...]] = ("size", "width")

    @classmethod
    def resolve_settings(cls, settings: S, data: DataSource) -> S:
        return cls.limit_size(settings, data)

    @staticmethod
    def limit_size(settings: S, data: DataSource) -> S:
        """Return `settings` with a default size that is no larger than the datasets' samples."""
        if data.has_pair_directories:
            return settings
        return settings.with_defaults(size=min(BASE_SIZE, max(32, data.choose_size(KIND, "train", None) // 32 * 32)))

    def open_dataset(self, data: DataSource, split: str) -> SampleDataset:
        """Return the samples of `split` with the layers m, t, r and c."""
        dataset: SampleDataset
        if data.has_pair_directories:
            dataset = PairCropDataset(data.open_pairs(REFLECTION_LAYOUT, split), self.settings.size)
        else:
            dataset = data.open_dataset(KIND, split, self.settings.size, LAYERS)
            if self.settings.look != "none":
                dataset = PostprocessedDataset(dataset, self.settings.look)
        return RandomContextDataset(dataset) if self.context_layer == OTHER_CONTEXT else dataset

    def resize_layers(self, batch: Batch, context_layer: str | None = None) -> list[Tensor]:
        """Return m, t, r and c resized to `settings.size`. If `batch` has no context, m replaces it."""
        context = batch.get(context_layer or self.context_layer, batch["m"])
        return [
            resize_image(layer, (self.settings.size,) * 2) for layer in (batch["m"], batch["t"], batch["r"], context)
        ]

    def separate_layers(self, m: Tensor, c: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return t and r of the mixtures `m`. If `c` is None, m is the context, as with context dropout in training."""
        return self.network(m, m if c is None else c)

    def separate_photo(
        self, m: Tensor, c: Tensor | None = None, upsample: LayerUpsampler = upsample_layers
    ) -> tuple[Tensor, Tensor]:
        """Return t and r of one 1x3xHxW mixture `m` of any size and aspect ratio (Sec. 4).

        `c` is a square context of `settings.size`. `upsample` brings the layers from that resolution to the size of
        `m`.
        """
        if self.accepts_any_size:
            return self.separate_layers(m, c)

        def separate_squares(squares: Tensor) -> tuple[Tensor, Tensor]:
            return self.separate_layers(squares, None if c is None else c.expand_as(squares))

        size = m.shape[-2:]
        low_size = scale_to_short_side(size, self.settings.size)
        if min(size) >= self.settings.size:
            low_m = build_pyramid(m, compute_pyramid_sizes(low_size, size))[0]
            t, r = upsample(*blend_squares(separate_squares, low_m), m)
        else:  # downscale only the correction, so that t stays sharp
            upscaled_m = resize_image(m, low_size)
            t, r = blend_squares(separate_squares, upscaled_m)
            t = m + resize_image(t - upscaled_m, size)
            r = resize_image(r, size)
        # Light is additive, so each layer lies between 0 and the mixture.
        return t.clamp_(min=0).clamp_(max=m), r.clamp_(min=0).clamp_(max=m)

    def score_baseline(self, batch: Batch) -> dict[str, Tensor]:
        """Return the scores of the unmodified mixture as an estimate of both layers."""
        m, t, r, _ = self.resize_layers(batch)
        return compute_separation_scores(m, m, t, r)

    def evaluate_batch(self, batch: Batch) -> Evaluation:
        m, t, r, c = self.resize_layers(batch)
        return add_target_images(evaluate_layers(*self.separate_layers(m, c), t, r), m, t, r)

    def create_methods(self, run: str, request: EvaluationRequest) -> list[Method]:
        """Return the table rows of the run named `run`."""
        return [self.create_method(self.name, run)]

    def create_method(self, name: str, run: str, context_layer: str | None = None) -> Method:
        """Return a table row that evaluates this model with `context_layer` as its context."""

        def evaluate_batch(batch: Batch) -> Evaluation:
            m, t, r, c = self.resize_layers(batch, context_layer)
            return evaluate_layers(*self.separate_layers(m, c), t, r)

        return Method(name, evaluate_batch, run)

    def create_tables(self, run: str, request: EvaluationRequest) -> list[EvaluationTable]:
        """Return Table 1 for generated datasets, or a table for each benchmark of real pairs."""
        if request.data.has_pair_directories:
            return create_pair_tables(request, [create_pair_method(self.name, run, self.separate_photo)])

        def evaluate_baseline(batch: Batch) -> Evaluation:
            return Evaluation(self.score_baseline(batch), [to_display_srgb(self.resize_layers(batch)[0])])

        title = f"Table 1: separation at {self.settings.size} px, {request.split} split"
        methods = [Method(CONTROL, evaluate_baseline), *self.create_methods(run, request)]
        # All runs share this table, so its samples have no look and include every layer that any run needs.
        dataset: SampleDataset = request.data.open_dataset(KIND, request.split, self.settings.size, LAYERS)
        if any(
            isinstance(task, SeparationTask) and task.context_layer == OTHER_CONTEXT for task in request.tasks.values()
        ):
            dataset = RandomContextDataset(dataset)
        return [EvaluationTable(title, dataset, methods, get_target_images)]


def create_pair_tables(request: EvaluationRequest, methods: Sequence[Method]) -> list[EvaluationTable]:
    """Return a table for each benchmark, by the protocol of `glasswork.evaluate`: full images in 8-bit sRGB."""
    methods = [create_pair_method(CONTROL, None, lambda m: (m, m)), *methods]
    return [
        EvaluationTable(
            REFLECTION_TITLE + title_suffix, LinearPairDataset(PairDataset(pairs)), methods, get_target_images, name
        )
        for name, title_suffix, pairs in open_benchmarks(request.data.urls, request.split, REFLECTION_LAYOUT)
    ]


def create_pair_method(
    name: str, run: str | None, separate_layers: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> Method:
    """Return a table row that scores `separate_layers`, which maps m to t and r, on batches of one pair."""

    def evaluate_batch(batch: Batch) -> Evaluation:
        estimates = dict(zip("tr", map(quantise_to_srgb8, separate_layers(batch["m"])), strict=True))
        targets = {layer: quantise_to_srgb8(batch[layer]) for layer in "tr" if layer in batch}
        pair_scores = score_layers(_to_uint8_arrays(estimates), _to_uint8_arrays(targets))
        scores = {name: torch.tensor([score], dtype=torch.float64) for name, score in pair_scores.items()}
        return Evaluation(scores, list(estimates.values()) if run else [estimates["t"]])

    return Method(name, evaluate_batch, run)


def _to_uint8_arrays(layers: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Convert 1x3xHxW results of `quantise_to_srgb8` to HxWx3 code values."""
    return {name: to_array((255 * layer).round().byte()) for name, layer in layers.items()}


def evaluate_layers(t: Tensor, r: Tensor, target_t: Tensor, target_r: Tensor) -> Evaluation:
    """Return the PSNR and SSIM of the linear estimates `t` and `r`, and their display images."""
    return Evaluation(compute_separation_scores(t, r, target_t, target_r), [to_display_srgb(t), to_display_srgb(r)])


def get_target_images(batch: Batch) -> list[Tensor]:
    """Return the display images of the target layers in `batch`."""
    return [to_display_srgb(batch[name]) for name in "tr" if name in batch]


def add_target_images(evaluation: Evaluation, m: Tensor, t: Tensor, r: Tensor) -> Evaluation:
    """Return `evaluation` with five images: the mixture, then each estimate followed by its target."""
    estimated_t, estimated_r = evaluation.images
    return Evaluation(
        evaluation.scores, [to_display_srgb(m), estimated_t, to_display_srgb(t), estimated_r, to_display_srgb(r)]
    )
