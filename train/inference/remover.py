"""Reflection removal for one photo (Sec. 4)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from pipeline.core.errors import GlassworkError
from train.engine.devices import choose_device, create_autocast
from train.engine.registry import REMOVAL_MODEL
from train.engine.run import Run
from train.inference.fallback import run_with_cpu_fallback
from train.models.correction import compute_reflection
from train.models.tiling import scale_to_short_side
from train.ops.guided_upsampling import upsample_layers
from train.ops.imaging import resize_image
from train.photos.colour import to_array
from train.photos.files import Layers, downscale_to_preview
from train.tasks.correction import CorrectionTask
from train.tasks.separation import SeparationTask
from train.tasks.upsampling import UpsamplingTask, load_base, load_upsampler

PREVIEW_SIDE = 1024  # the short side, as in Sec. 5.3
T = TypeVar("T")


@dataclass(frozen=True)
class ReflectionRemover:
    """A base model and an optional upsampler, with the device that they run on."""

    base: SeparationTask[Any]
    upsampler: UpsamplingTask[Any] | None
    device: torch.device

    @classmethod
    def from_runs(
        cls, base: str, upsampler: str | None = None, device: str = "auto", encoder_directory: Path | None = None
    ) -> ReflectionRemover:
        """Load the runs in the directories `base` and `upsampler`. `base` may be "packaged"."""
        separation = load_base(str(Run.from_path_or_packaged(REMOVAL_MODEL, base).directory), encoder_directory)
        if upsampler and separation.accepts_any_size:
            raise GlassworkError(f"{base}: this model works at a photo's full size by itself; omit --upsampler")
        return cls(separation, load_upsampler(upsampler) if upsampler else None, choose_device(device))

    @property
    def name(self) -> str:
        return self.base.name + (f" > {self.upsampler.name}" if self.upsampler else "")

    def remove_reflection(
        self, m: Tensor, context: Tensor | None = None, short_side: int | None = None, strength: float = 1.0
    ) -> Layers:
        """Separate the linear 1x3xHxW mixture `m`, which may be overwritten.

        Args:
            context: A linear photo of the reflected scene.
            short_side: Downscale a larger `m` to this short side first.
            strength: The fraction of the estimated reflection that is removed, in linear light.
        """
        if short_side and short_side < min(m.shape[-2:]):
            m = resize_image(m, scale_to_short_side(m.shape[-2:], short_side))
        c = None if context is None else resize_image(context, (self.base.settings.size,) * 2).clamp(0, 1)
        clipped_indices, excess = _clip_in_place(m)
        preview = downscale_to_preview(m).clone()
        if isinstance(base := self.base, CorrectionTask):  # its r follows from t, so r can reuse the memory of m
            t = self._run_on_device(lambda device: base.network.estimate_transmission(m.to(device)).cpu())
            r = compute_reflection(m, _weaken_removal(t, m, strength), out=m)
        else:
            t, r = self.separate_layers(m, c)
            t, r = _weaken_removal(t, m, strength), r.mul_(strength)
        # Highlights and wide-gamut colours were clipped from the model's input, so restore them in t.
        t[0].permute(1, 2, 0).numpy()[clipped_indices] += excess
        return Layers(preview, t, r)

    def separate_layers(self, m: Tensor, c: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return t and r of a mixture `m` of any size with values in [0, 1]. Inputs and outputs are on the CPU."""
        upsample = self.upsampler.upsample_layers if self.upsampler else upsample_layers

        def separate_on_device(device: torch.device) -> tuple[Tensor, Tensor]:
            t, r = self.base.separate_photo(m.to(device), None if c is None else c.to(device), upsample)
            return t.float().cpu(), r.float().cpu()

        return self._run_on_device(separate_on_device)

    def _run_on_device(self, function: Callable[[torch.device], T]) -> T:
        """Return `function(device)` in inference precision, with the models on that device."""

        def run_inference(device: torch.device) -> T:
            with torch.no_grad(), create_autocast(device):
                return function(device)

        return run_with_cpu_fallback([task for task in (self.base, self.upsampler) if task], self.device, run_inference)


def _weaken_removal(t: Tensor, m: Tensor, strength: float) -> Tensor:
    """Move `t` towards `m` in place, so that only the fraction `strength` of their difference remains. Return `t`."""
    return t if strength == 1 else t.lerp_(m, 1 - strength)


def _clip_in_place(m: Tensor) -> tuple[np.ndarray | slice, np.ndarray | float]:
    """Clip the 1x3xHxW `m` to [0, 1]. Return an index of the changed values of its HxWx3 view, and what each lost."""
    pixels = to_array(m)
    if pixels.min() >= 0 and pixels.max() <= 1:  # as in any sRGB picture, which then needs no mask
        return slice(0), 0.0
    is_out_of_range = (pixels < 0) | (pixels > 1)
    excess = pixels[is_out_of_range]
    m.clamp_(0, 1)
    return is_out_of_range, excess - excess.clip(0, 1)
