"""`glasswork.simulate`: one training sample from two arrays."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pipeline.core.errors import GlassworkError
from pipeline.dataset.crops import ensure_float32
from pipeline.dataset.postprocessing import PLAIN, apply_look, validate_look
from pipeline.dataset.samples import SIZES
from pipeline.kinds.reflection.settings import ReflectionSettings
from pipeline.kinds.reflection.simulate import SimulationResult, simulate_layers
from pipeline.planning.configure import build_settings
from pipeline.shards.codec import Sample

_RGB_INDICES_BY_CHANNEL_COUNT: dict[int, list[int] | slice] = {1: [0, 0, 0], 3: slice(3), 4: slice(3)}
_NON_RGB_PILLOW_MODES = ("1", "P", "PA", "LA", "CMYK", "YCbCr", "HSV", "LAB")


def simulate(
    behind: ArrayLike,
    facing: ArrayLike,
    seed: int = 0,
    settings: ReflectionSettings | Mapping[str, Any] | None = None,
    *,
    look: str | None = None,
) -> SimulationResult:
    """Simulate a photo of the scene `behind` a random pane of glass, which reflects the scene `facing` it.

    Args:
        behind: The transmitted scene: uint8 sRGB, or floats in linear sRGB. It is HxWx3, or grey or RGBA, whose alpha
            is ignored. No side may exceed 8192 pixels.
        facing: The reflected scene, which is centre-cropped and resized to the shape of `behind`. If either image is
            uint8, the reflection's strength is drawn from the setting `pictures.strength`. Two float images must have
            the same unit of luminance; glass reflects less than a tenth of the light, so scale `facing` up for a
            stronger reflection.
        seed: Determines the glass, the strength and the look.
        settings: A `glasswork.Settings`, or a dict of settings, either nested or by their dotted names as in `--set`.
        look: "camera" or "blend" gives sRGB-encoded photos, as in `glasswork.load`.

    Returns:
        A dict. The mixture "m", the transmission "t" and the reflection "r" are float32 HxWx3 in [0, 1], at the size of
            `behind`. Without a look they are linear sRGB as in a dataset, with m = min(t + r, 1). "verdict" is "kept",
            or the reason for which dataset generation would reject the sample.

    Raises:
        GlassworkError: If an argument is invalid, or if no sampled pane fills the view.

    >>> import glasswork, numpy as np
    >>> behind, facing = np.random.default_rng(0).random((2, 256, 256, 3))
    >>> sample = glasswork.simulate(behind, facing / 100, seed=0)
    >>> sample["m"].shape, sample["verdict"]
    ((256, 256, 3), 'reflection_faint')
    """
    if not isinstance(seed, Integral) or not 0 <= seed < 2**63:
        raise GlassworkError(f"seed={seed!r}: expected an integer from 0 to 2**63 - 1")
    look = validate_look(look)
    behind, facing = _validate_image("behind", behind), _validate_image("facing", facing)
    result = simulate_layers(_pad_to_min_size(behind), _pad_to_min_size(facing), seed, _validate_settings(settings))
    layers = {"m": result["m"], "t": result["t"], "r": result["r"]}
    if look != PLAIN:
        layers = apply_look(Sample("simulate", layers, {}), look, [seed])
    height, width = behind.shape[:2]
    result["m"], result["t"], result["r"] = (
        np.ascontiguousarray(ensure_float32(layers[name][:height, :width])) for name in "mtr"
    )
    return result


def _validate_settings(settings: ReflectionSettings | Mapping[str, Any] | None) -> ReflectionSettings:
    validated = build_settings({}, settings) if isinstance(settings, Mapping) else settings or ReflectionSettings()
    if not isinstance(validated, ReflectionSettings):
        raise GlassworkError(f"settings={settings!r}: expected a glasswork.Settings, or a dict of reflection settings")
    return validated


def _validate_image(name: str, array_like: ArrayLike) -> np.ndarray:
    """Return `array_like` as HxWx3 uint8 or float32, or raise a `GlassworkError` that names the parameter `name`."""
    if getattr(array_like, "mode", None) in _NON_RGB_PILLOW_MODES:
        array_like = array_like.convert("RGB")  # type: ignore[union-attr]
    array = np.asarray(array_like)
    image = array[..., None] if array.ndim == 2 else array
    if image.ndim != 3 or image.shape[2] not in _RGB_INDICES_BY_CHANNEL_COUNT or not min(image.shape[:2]) > 0:
        raise GlassworkError(f"{name}: expected shape HxWx3, HxWx4 or HxW, got {array.shape}")
    if max(image.shape[:2]) > SIZES[-1]:
        raise GlassworkError(f"{name}: expected at most {SIZES[-1]} pixels a side, got {array.shape}. Downscale it.")
    image = image[..., _RGB_INDICES_BY_CHANNEL_COUNT[image.shape[2]]]
    if image.dtype == np.uint8:
        return image
    if image.dtype.kind != "f":
        raise GlassworkError(f"{name}: expected uint8 sRGB or floats in linear sRGB, got {image.dtype}. Convert it.")
    if not np.isfinite(image).all():
        raise GlassworkError(f"{name}: expected finite values, got NaN or infinity. Replace those values.")
    return image.astype(np.float32, copy=False)


def _pad_to_min_size(image: np.ndarray) -> np.ndarray:
    """Return `image`, mirror-padded at the bottom and the right if it is smaller than the kernels accept."""
    margins = [(0, max(SIZES[0] - side_length, 0)) for side_length in image.shape[:2]]
    return np.pad(image, [*margins, (0, 0)], "symmetric") if min(image.shape[:2]) < SIZES[0] else image
