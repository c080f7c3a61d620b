"""The parts of a mix in `glasswork.load`. Generated samples and real pairs get the same layers, shape and encoding."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from colorproc.colour import encode_srgb
from colorproc.picture import Picture
from pipeline.core.hashing import create_rng
from pipeline.dataset.crops import Shape, choose_crop, crop_and_resize
from pipeline.dataset.leakage import SceneSet
from pipeline.dataset.pairs.reader import PairReader
from pipeline.dataset.pairs.reflection import REFLECTION_LAYOUT, estimate_reflection
from pipeline.dataset.postprocessing import PLAIN, apply_look
from pipeline.dataset.samples import SampleReader
from pipeline.shards.codec import Sample
from pipeline.shards.manifest import Dataset
from pipeline.shards.random_access import StoredSamples

_CONTEXT_SHAPE = (256, 256)  # of a generated sample's c, at every size
_WARM_UP_SHAPE = (128, 128, 3)


class Augmentation(NamedTuple):
    """The crop of one read of a sample, and the seeds of its random choices."""

    crop: Shape | None
    rng: np.random.Generator | None  # positions `crop`
    epoch: int
    repeat_index: int


@dataclass(frozen=True)
class GeneratedPart:
    """The samples of one generated dataset."""

    reader: SampleReader
    look: str
    omitted_layers: tuple[str, ...]  # those that the real pairs in the same mix cannot have

    def __len__(self) -> int:
        return len(self.reader)

    def shuffle_indices(self, seed: int, epoch: int) -> np.ndarray:
        return self.reader.shuffle_indices(seed, epoch)

    def load_kernels(self) -> None:
        """Load the compiled code that reading needs, which each forked worker would otherwise do in every epoch."""
        for part in self.reader.parts:
            if not isinstance(part, StoredSamples):
                part.load_kernels()
        if self.look != PLAIN:
            apply_look(Sample("", dict.fromkeys("tr", np.ones(_WARM_UP_SHAPE, np.float16)), {}), self.look)

    def read_sample(self, index: int, augmentation: Augmentation) -> Sample:
        """Return the sample `index`, cropped and with the look applied."""
        crop_shape, rng, epoch, repeat_index = augmentation
        crop = choose_crop((self.reader.size, self.reader.size), crop_shape, rng) if crop_shape else None
        if self.look == PLAIN:
            sample = self.reader.read_sample(index, crop)
            layers = sample.layers
        else:  # auto-exposure needs the full image
            sample = self.reader.read_sample(index)
            seeds = (epoch, repeat_index) if repeat_index else (epoch,) if epoch else ()
            layers = apply_look(sample, self.look, seeds)
            layers = crop.crop_layers(layers, self.reader.schema) if crop else layers
        return replace(sample, layers={name: layers[name] for name in layers if name not in self.omitted_layers})


@dataclass(frozen=True)
class PairPart:
    """The pairs of one directory, scaled to a short side of `size` pixels and cropped."""

    reader: PairReader
    size: int
    is_encoded: bool  # whether reflection layers are sRGB-encoded, as after a look, instead of linear
    is_training: bool

    def __len__(self) -> int:
        return len(self.reader)

    def shuffle_indices(self, seed: int, epoch: int) -> np.ndarray:
        return self.reader.shuffle_indices(seed, epoch)

    def read_sample(self, index: int, augmentation: Augmentation) -> Sample:
        """Return a crop of the pair `index`. By default it is a square: random in training, and otherwise central."""
        crop_shape, rng, epoch, repeat_index = augmentation
        if crop_shape is None:
            crop_shape = (self.size, self.size)
            rng = create_rng(f"square:{epoch}:{repeat_index}", str(index)) if self.is_training else None
        is_reflection = self.reader.layout == REFLECTION_LAYOUT
        pictures = self.reader.read_pictures(index, max(self.size, *_CONTEXT_SHAPE) if is_reflection else None)
        short_side = min(pictures[self.reader.layers[0]].codes.shape[:2])
        if is_reflection:
            context = _crop_pictures({"c": pictures["m"]}, _CONTEXT_SHAPE, short_side / _CONTEXT_SHAPE[0], None)
            crops = _crop_pictures(pictures, crop_shape, short_side / self.size, rng)
            layers = self._convert_reflection_layers(crops | context)
        else:  # downscaling would remove the noise of a low-light photo
            crops = _crop_pictures(pictures, crop_shape, min(short_side / self.size, 1), rng)
            layers = {name: picture.to_srgb() for name, picture in crops.items()}
        return Sample(self.reader.get_key(index), layers, {})

    def _convert_reflection_layers(self, pictures: dict[str, Picture]) -> dict[str, np.ndarray]:
        convert = Picture.to_srgb if self.is_encoded else _to_clipped_linear
        layers = {name: convert(picture) for name, picture in pictures.items()}
        if "r" not in layers:
            reflection = estimate_reflection(*(_to_clipped_linear(pictures[name]) for name in "mt"))
            layers["r"] = encode_srgb(reflection) if self.is_encoded else reflection
        return {name: layers[name] for name in "mtrc"}


@dataclass(frozen=True)
class HeldOutPart:
    """The samples of `part` at `indices`, which show nothing that is in the train split."""

    part: GeneratedPart | PairPart
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def shuffle_indices(self, seed: int, epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch]).permutation(len(self))

    def read_sample(self, index: int, augmentation: Augmentation) -> Sample:
        return self.part.read_sample(int(self.indices[index]), augmentation)


@dataclass(frozen=True)
class TrainSplit:
    """The train split of all the locations of a mix. Its scenes and images are read on first use."""

    datasets: Sequence[Dataset]
    pairs: Sequence[PairReader]

    def find_leaked_samples(self, part: GeneratedPart | PairPart) -> np.ndarray:
        """Return a boolean mask of the samples of the val or test `part` that overlap with this split."""
        if isinstance(part, PairPart):
            scenes = SceneSet.from_train_splits(self.datasets) | self._pair_scenes
            return part.reader.find_leaked_samples(scenes, self._image_digests)
        if self._pair_scenes.records:  # `SampleReader` has already checked the datasets against each other
            return part.reader.find_leaked_samples(self._pair_scenes)
        return np.zeros(len(part), bool)

    @functools.cached_property
    def _pair_scenes(self) -> SceneSet:
        return functools.reduce(operator.or_, (reader.read_scenes(self.datasets) for reader in self.pairs), SceneSet())

    @functools.cached_property
    def _image_digests(self) -> frozenset[bytes]:
        return frozenset().union(*(reader.compute_image_digests() for reader in self.pairs))


def _crop_pictures(
    pictures: dict[str, Picture], shape: Shape, reduction: float, rng: np.random.Generator | None
) -> dict[str, Picture]:
    """Return the same region of all `pictures`, downscaled by the factor `reduction` to `shape`."""
    region_shape = (max(round(shape[0] * reduction), 1), max(round(shape[1] * reduction), 1))
    codes = crop_and_resize({name: picture.codes for name, picture in pictures.items()}, region_shape, shape, rng)
    return {name: Picture(codes[name], picture.space) for name, picture in pictures.items()}


def _to_clipped_linear(picture: Picture) -> np.ndarray:
    return picture.to_linear().clip(0, 1)
