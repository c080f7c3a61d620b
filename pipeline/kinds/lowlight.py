"""The low-light kind: the layers `low`, `high` and `noise`, from one source, an illumination and a sensor model."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from colorproc.colour import XY
from colorproc.profile import GENERIC_PROFILE, CameraProfile
from cull import geometry
from cull.checks import Rejection, find_first_failures
from cull.lowlight import REASONS, CropQuality, compute_noise_at_grey
from pipeline.config.job import Job
from pipeline.config.settings import Settings
from pipeline.core.hashing import hash_to_fraction
from pipeline.kinds import Kind, Recipe, RecipeStatistic
from pipeline.shards.schema import Layer, Layers, Schema
from pipeline.sources.candidate_space import CandidateBatch
from pipeline.sources.memory_cache import LoadedSource, SourceCache, get_as_shot_matrix
from pipeline.sources.source import Source
from simulation.glass_sampling import scale_to_span
from simulation.lowlight import (
    DRAWS,
    Light,
    Sensor,
    Tone,
    compute_encoded_exposure,
    compute_noise_profile,
    compute_srgb_to_camera,
    render_high_layer,
    render_lowlight_layers,
)
from simulation.lowlight_settings import LowLightSettings
from simulation.mixture import as_image
from simulation.pixels.half_image import HalfImage
from simulation.pixels.panorama import View

_DETAIL_TOLERANCE = 2e-3  # relative; much larger than rounding differences between CPUs
_NOISE_REFERENCE_SIZE = 2048  # a source's existing noise is evaluated as it would appear at this size


@dataclass(frozen=True, kw_only=True)
class LowLightRecipe(Recipe):
    """The parameters that determine a low-light sample."""

    source: str
    half: int  # which half of a photo, 0 or 1
    view: View  # the view of a panorama; all zeros for a photo
    exposure: float  # the gain from the developed source to `high`
    light: Light
    sensor: Sensor
    tone: Tone = field(default_factory=Tone)
    quality: CropQuality

    def matches_layers(self, layers: Layers) -> bool:
        """Return whether `layers`, rendered at 256², reproduce the detail measurement that this recipe stores."""
        high = layers["high"].view(np.uint16).reshape(len(layers["high"]), -1)
        return abs(CropQuality.from_image(high).detail - self.quality.detail) <= _DETAIL_TOLERANCE * self.quality.detail


@dataclass(frozen=True)
class _Crop:
    """The region of a source that a candidate uses: half of a photo, or a view of a panorama."""

    source: Source
    half: int
    view: View


class LowLightDatasetSettings(Settings):
    """All settings of a low-light dataset."""

    kind: str = "lowlight"
    lowlight: LowLightSettings = LowLightSettings()


class LowLightSimulator:
    """The `Simulator` of low-light samples."""

    def __init__(self, job: Job, sources: Sequence[Source]) -> None:
        self._settings = cast(LowLightDatasetSettings, job.settings).lowlight
        self._sources = {source.path: source for source in sources}
        self.source_cache = SourceCache(job, sources)

    def search_candidates(self, batch: CandidateBatch) -> Iterator[tuple[int, Recipe | Rejection]]:
        crops, failures = self._sample_crops(batch)
        yield from failures.items()
        order = [i for i in batch.get_load_order() if i not in failures]
        for i, (source_pixels,) in zip(
            order, self.source_cache.load_sources([[crops[i].source] for i in order]), strict=True
        ):
            recipe = self._create_recipe(batch, i, crops[i], source_pixels)
            yield i, recipe.quality.find_rejection(self._settings) or recipe

    def explain_candidate(self, batch: CandidateBatch) -> tuple[LowLightRecipe, Rejection | None]:
        (crop,), failures = self._sample_crops(batch)
        recipe = self._create_recipe(batch, 0, crop, self.source_cache.load_source(crop.source))
        return recipe, failures.get(0) or recipe.quality.find_rejection(self._settings)

    def render(self, recipe: LowLightRecipe, size: int) -> Layers:
        return self._render_layers(recipe, self._read_crop(recipe, size))

    def _read_crop(self, recipe: LowLightRecipe, size: int) -> HalfImage:
        return self.source_cache.read_crop(self._sources[recipe.source], recipe.half, recipe.view, size)

    def _render_layers(self, recipe: LowLightRecipe, image: HalfImage) -> Layers:
        to_srgb = recipe.exposure * get_as_shot_matrix(self._sources[recipe.source].white_xy)
        seed = int(hash_to_fraction("noise", recipe.key) * 2**53)
        layers = render_lowlight_layers(image, to_srgb, recipe.light, recipe.sensor, recipe.tone, seed)
        return dict(zip(("low", "high", "noise"), map(as_image, layers), strict=True))

    def render_steps(self, recipe: LowLightRecipe, size: int) -> dict[str, np.ndarray]:
        image = self._read_crop(recipe, size)
        light = recipe.light

        def render_with_light(step_light: Light) -> list[np.ndarray]:
            return [
                layer.astype(np.float32)
                for layer in self._render_layers(replace(recipe, light=step_light), image).values()
            ]

        low, high, noise = render_with_light(light)
        even_low, _, even_noise = render_with_light(replace(light, waves=(0.0,) * len(light.waves)))
        uneven_low, _, uneven_noise = render_with_light(replace(light, stops=0.0))
        gain, iso = high.mean() / max(low.mean(), 1e-3), recipe.sensor.iso
        images = {
            "high": high,
            "in uneven light": uneven_low - uneven_noise,
            f"{light.stops:.1f} stops darker": even_low - even_noise,
            "both: low - noise": low - noise,
            f"noise x {gain:.1f}, {f'ISO {iso:.0f}' if iso else 'own profile'}": 0.5 + gain * noise,
            "low": low,
            f"low - noise, x {gain:.1f}": gain * (low - noise),
            f"low, x {gain:.1f}": gain * low,
        }
        return {caption: np.clip(step_image, 0, 1) for caption, step_image in images.items()}

    def _sample_crops(self, batch: CandidateBatch) -> tuple[list[_Crop], dict[int, Rejection]]:
        """Return each candidate's crop, and the failures of the geometric checks by candidate index."""
        (is_panorama,) = batch.map_sources(lambda source: source.is_panorama)
        (valid_latitudes_deg,) = batch.map_sources(lambda source: source.latitudes_deg)
        uniform = batch.get_named_uniforms(DRAWS)
        pitch_deg = scale_to_span(self._settings.pitch_deg, uniform["pitch"])
        fov_deg = scale_to_span(self._settings.fov_deg, uniform["fov"])
        views = is_panorama * np.stack([360 * uniform["yaw"], pitch_deg, fov_deg])
        halves = ((uniform["half"] >= 0.5) & ~is_panorama).tolist()
        view_angles = (views.T + 0.0).tolist()  # adding 0.0 converts -0.0 to 0.0 in a photo's recipe
        crops = [_Crop(batch.get_sources(i)[0], int(halves[i]), View(*angles)) for i, angles in enumerate(view_angles)]
        return crops, find_first_failures(geometry.create_hole_checks(views[1], views[2], *valid_latitudes_deg.T))

    def _estimate_tagged_noise(self, source: Source, exposure: float, brightness: float) -> float:
        """Return the standard deviation of the source's noise at 2048², from its NoiseProfile or ISO tag, or else 0.

        The search cannot measure it, because downsampling a large photo to 256² averages its noise away.
        """
        settings = self._settings
        if not (profile := source.noise_profile or (source.iso and compute_noise_profile(settings, source.iso, 0.0))):
            return 0.0
        to_sensor = _compute_camera_matrix(source.profile, source.white_xy, 0.0) / exposure
        return compute_noise_at_grey(profile, to_sensor, brightness) * min(1, _NOISE_REFERENCE_SIZE / source.crop_side)

    def _create_recipe(self, batch: CandidateBatch, i: int, crop: _Crop, source_pixels: LoadedSource) -> LowLightRecipe:
        source = crop.source
        uniform = {name: values.item(i) for name, values in batch.get_named_uniforms(DRAWS).items()}
        light = Light.from_uniforms(self._settings, uniform)
        tone = Tone.from_uniforms(self._settings, uniform, light)
        brightness = scale_to_span(self._settings.brightness, uniform["brightness"])

        image = source_pixels.get_crop(crop.half, crop.view).flat_crop.image
        to_srgb = get_as_shot_matrix(source.white_xy)
        exposure = compute_encoded_exposure(image, to_srgb, brightness)
        high = render_high_layer(image, exposure * to_srgb, tone)
        quality = CropQuality.from_image(
            high, source.clipped[crop.half], self._estimate_tagged_noise(source, exposure, brightness)
        )

        to_camera = _compute_camera_matrix(source.profile, source.white_xy, source.baseline_exposure)
        return LowLightRecipe(
            key=batch.get_key(i),
            split=batch.tile.split,
            pair=batch.tile.pair,
            native_size=float(crop.view.compute_native_size(source.width) if source.is_panorama else source.crop_side),
            source=source.path,
            half=crop.half,
            view=crop.view,
            exposure=exposure,
            light=light,
            sensor=Sensor.from_uniforms(self._settings, uniform, source.noise_profile, to_camera),
            tone=tone,
            quality=quality,
        )


@functools.lru_cache(4096)
def _compute_camera_matrix(profile: str | None, white_xy: XY, baseline_exposure: float) -> np.ndarray:
    """Return the matrix from linear sRGB to the sensor's signal. `profile` is JSON, or None for the generic camera."""
    return compute_srgb_to_camera(
        CameraProfile.from_json(profile) if profile else GENERIC_PROFILE, white_xy, baseline_exposure
    )


KIND = Kind(
    settings=LowLightDatasetSettings,
    pairings={(None,): "any source"},
    recipe=LowLightRecipe,
    simulator=LowLightSimulator,
    matches_recipe=LowLightRecipe.matches_layers,
    reasons={"panorama_hole": geometry.REASONS["panorama_hole"]} | REASONS,
    schema=Schema(
        layers=(
            Layer("low", "srgb", folder="low"),
            Layer("high", "srgb", folder="high"),
            Layer("noise", "signed", difference_of=("low", "dark")),
        ),
        source_columns=("source",),
    ),
    compression_ratio=3.5,
    crop_columns=(("half", "view.yaw_deg"),),
    title="Low-light enhancement",
    layer_descriptions={"low": "the dark, noisy photo", "high": "the well-exposed photo", "noise": "the noise in low"},
    value_description="sRGB-encoded in [0, 1]; noise is signed, and equals low minus the same dark image without noise",
    target_layers=("high",),
    statistics=(
        RecipeStatistic(
            "Darkening",
            "the under-exposure of low relative to high",
            lambda recipe: recipe["light"]["stops"],
            "{:.1f} stops",
        ),
        RecipeStatistic(
            "Sensor noise",
            "the standard deviation in green, at 1% of full scale",
            lambda recipe: math.sqrt(np.dot(recipe["sensor"]["noise_profile"][1], (0.01, 1))),
            "{:.2%}",
        ),
        RecipeStatistic("Detail", "the local contrast in high", lambda recipe: recipe["quality"]["detail"], "{:.3f}"),
        RecipeStatistic(
            "Source noise",
            "the standard deviation of the noise already in high",
            lambda recipe: recipe["quality"]["noise"],
            "{:.4f}",
        ),
        RecipeStatistic(
            "Clipped", "the fraction of clipped pixels in high", lambda recipe: recipe["quality"]["clipped"], "{:.1%}"
        ),
    ),
)
