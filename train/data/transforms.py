"""Dataset wrappers that augment reflection samples as they are read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from colorproc.colour import decode_srgb
from pipeline.core.hashing import create_rng
from pipeline.dataset.crops import choose_crop, crop_and_resize, ensure_float32, flip_randomly
from pipeline.dataset.postprocessing import apply_look
from pipeline.shards.codec import Sample
from train.data.dataset import DatasetWrapper, EpochSeed
from train.data.generated_dataset import GeneratedDataset

OTHER_CONTEXT = "other_c"


@dataclass(frozen=True)
class PostprocessedDataset(DatasetWrapper):
    """Applies `look` with new parameters in each epoch, then linearizes the result as `remove` does with a JPEG."""

    look: str

    @property
    def sample_bytes(self) -> int:
        return 2 * self.inner.sample_bytes  # float32

    def read_sample(self, index: int, epoch_seed: EpochSeed | None = None) -> Sample:
        from simulation.pixels.curves import apply_curve  # deferred, since the kernels take a second to load

        sample = self.inner.read_sample(index, epoch_seed)
        photos = apply_look(sample, self.look, epoch_seed.seeds if epoch_seed else ())
        return replace(
            sample, layers={name: apply_curve(photo, decode_srgb, in_place=True) for name, photo in photos.items()}
        )


@dataclass(frozen=True)
class ResizedCropDataset(DatasetWrapper):
    """Square crops resized to `side_length`: random and randomly mirrored in training, and otherwise central."""

    side_length: int
    min_fraction: float  # the smallest training crop, relative to the sample's short side
    decode: Callable[[np.ndarray], np.ndarray] = ensure_float32

    @property
    def sample_bytes(self) -> int:
        return 4 * self.side_length**2 * 3 * 4  # at most four float32 layers

    def read_sample(self, index: int, epoch_seed: EpochSeed | None = None) -> Sample:
        sample = self.inner.read_sample(index, epoch_seed)
        rng = epoch_seed.create_rng("square", sample.key) if epoch_seed else None
        short_side = min(next(iter(sample.layers.values())).shape[:2])
        crop_side = round(short_side * rng.uniform(self.min_fraction, 1)) if rng else short_side
        layers = crop_and_resize(
            sample.layers, (crop_side, crop_side), (self.side_length, self.side_length), rng, self.decode
        )
        return replace(sample, layers=flip_randomly(layers, rng))


@dataclass(frozen=True)
class CropDataset(DatasetWrapper):
    """Square crops at the sample's resolution: random in training, and otherwise central.

    For a recipe-only dataset, only the rows of the crop are rendered.
    """

    inner: GeneratedDataset
    side_length: int

    @property
    def sample_bytes(self) -> int:
        return self.inner.sample_bytes * self.side_length**2 // self.inner.samples.size**2

    def read_sample(self, index: int, epoch_seed: EpochSeed | None = None) -> Sample:
        size = self.inner.samples.size
        rng = epoch_seed.create_rng("window", str(index)) if epoch_seed else None
        return self.inner.read_sample(
            index, epoch_seed, choose_crop((size, size), (self.side_length, self.side_length), rng)
        )


@dataclass(frozen=True)
class RandomContextDataset(DatasetWrapper):
    """Adds the layer `OTHER_CONTEXT`, which is the context image of another random sample of the split."""

    def read_sample(self, index: int, epoch_seed: EpochSeed | None = None) -> Sample:
        sample = self.inner.read_sample(index, epoch_seed)
        if len(self) == 1:
            return sample
        rng = (epoch_seed.create_rng if epoch_seed else create_rng)("context", sample.key)
        other_index = (index + rng.integers(1, len(self))) % len(self)
        return replace(
            sample,
            layers=sample.layers | {OTHER_CONTEXT: self.inner.read_sample(int(other_index), epoch_seed).layers["c"]},
        )
