"""`glasswork.load` and the map-style dataset that it returns."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import cv2
import numpy as np

from pipeline import storage
from pipeline.core.errors import GlassworkError
from pipeline.core.log import logger
from pipeline.core.process import retain_freed_memory
from pipeline.dataset.crops import Shape, ensure_float32, should_flip
from pipeline.dataset.epochs import BatchSampler, Partition, SharedEpoch, create_batch_sampler
from pipeline.dataset.locations import resolve_locations
from pipeline.dataset.mixing import WeightedMix, open_mix, validate_weights
from pipeline.dataset.pairs.layout import PairLayout
from pipeline.dataset.pairs.lowlight import LOWLIGHT_LAYOUT
from pipeline.dataset.pairs.reader import PairReader
from pipeline.dataset.pairs.reflection import REFLECTION_LAYOUT
from pipeline.dataset.parts import Augmentation, GeneratedPart, HeldOutPart, PairPart, TrainSplit
from pipeline.dataset.postprocessing import PLAIN, validate_look
from pipeline.dataset.samples import EmptySplitError, SampleReader, check_size
from pipeline.shards.manifest import DEFAULT_SIZE, Dataset
from pipeline.shards.random_access import StoredSamples
from pipeline.storage import Location

Part = GeneratedPart | PairPart | HeldOutPart
_LAYOUT_BY_KIND = {"reflection": REFLECTION_LAYOUT, "lowlight": LOWLIGHT_LAYOUT}


def load(
    location: Location | Sequence[Location],
    split: str = "train",
    size: int | None = None,
    *,
    weights: Sequence[float] | None = None,
    look: str | None = None,
    channels_first: bool = False,
    crop: int | Shape | None = None,
    flip: bool = False,
    seed: int | None = None,
    max_enlargement: float = math.inf,
    cache: Location | None = None,
    roots: Mapping[str, Location] | None = None,
) -> LoadedSplit:
    """Open one split of datasets and directories of real pairs as a map-style dataset for a stock DataLoader.

    A sample is a dict of its "key" and its layers as float32 HxWx3 arrays: "m", "t", "r" and "c" in linear sRGB, or
    "low", "high" and "noise". Real pairs have the same format. A pair is scaled to a short side of `size` and cropped;
    its "c" is its "m", and a missing "r" is m - t. If there are low-light pairs, no sample has "noise".

    Args:
        location: The path or URL of a dataset or a directory of pairs, or a list of them.
        split: "train", "val" or "test". A directory of pairs without splits is training data. Val and test omit the
            samples that overlap with the train split of any location.
        size: The side length in pixels. The default is 256 if that is stored, and otherwise the smallest stored size.
            At a size that is not stored, every sample is rendered from its recipe.
        weights: The relative number of training samples from each location. An epoch has every sample, so the
            locations that are small for their weights are repeated. By default, and in val and test, none is repeated.
        look: "camera" applies simulated camera processing, seeded by the key and the epoch, and gives sRGB-encoded
            layers. t is then the view without the glass, and some samples have no reflection. "blend" gives the
            conventional 8-bit blend instead. With either, real pairs are sRGB-encoded and otherwise unchanged.
        channels_first: Return 3xHxW arrays.
        crop: The (height, width) of a random region to crop from every layer except the context, or one side length.
        flip: Mirror each sample horizontally with probability 0.5.
        seed: Derive crops and flips from this seed and the epoch. By default they differ on every access to the
            train split. In val and test they never change.
        max_enlargement: When rendering above 256², omit the samples whose sources would be enlarged by more than this
            factor. By default none is omitted.
        cache: The directory of the decoded sources, for rendering after it has moved.
        roots: The directories of the original sources by root name, for rendering after they have moved.

    Raises:
        GlassworkError: If an argument is invalid, the locations cannot be combined, or the split is empty.

    >>> import glasswork
    >>> data = glasswork.load("out/mine", split="train", size=256, channels_first=True, crop=128)
    >>> data[0]["m"].shape, data[0]["m"].dtype.name
    ((3, 128, 128), 'float32')
    """
    urls, datasets = resolve_locations(location)
    weights = validate_weights(weights, urls)
    if size is None:
        size = datasets[0].default_size if datasets else DEFAULT_SIZE
    check_size(size)
    if seed is not None:
        _check_non_negative_integer("seed", seed)
    crop_shape = None if crop is None else _validate_crop(crop, size)
    look = validate_look(look, datasets[0] if datasets else None)
    pair_urls = [url for url in urls if url not in {dataset.url for dataset in datasets}]
    layout = _choose_layout(pair_urls[0], datasets) if pair_urls else REFLECTION_LAYOUT
    generated_parts = {}
    if datasets:
        root_assignments = [f"{name}={os.fspath(directory)}" for name, directory in (roots or {}).items()]
        cache_url = None if cache is None else storage.resolve_url(cache)
        samples = SampleReader(datasets, split, size, cache_url, root_assignments, max_enlargement=max_enlargement)
        _warn_about_size(samples, max_enlargement)
        omitted_layers = ("noise",) if layout is LOWLIGHT_LAYOUT else ()
        for index, dataset in enumerate(datasets):
            generated_parts[dataset.url] = GeneratedPart(samples.select_part(index), look, omitted_layers)
    train_pairs = []
    for url in pair_urls if split != "train" else ():
        with suppress(EmptySplitError):
            train_pairs.append(_open_pairs(url, urls, "train", layout))
    train_split = TrainSplit(datasets, train_pairs)

    def open_part(url: str) -> Part:
        part: GeneratedPart | PairPart
        if url in pair_urls:
            part = PairPart(_open_pairs(url, urls, split, layout), size, look != PLAIN, split == "train")
        elif not len(part := generated_parts[url]):
            raise EmptySplitError(
                f"{url}: the {split} split has no sample at {size}²; "
                "generate from more or larger sources, or choose another split, size or max_enlargement"
            )
        else:
            part.load_kernels()
        return part if split == "train" else _omit_leaked_samples(part, train_split, f"{url}: the {split} split")

    return LoadedSplit(open_mix(open_part, urls, weights, split), split, channels_first, crop_shape, flip, seed)


def _choose_layout(pair_url: str, datasets: Sequence[Dataset]) -> PairLayout:
    """Return the layout of the pairs that can be mixed with `datasets`, or if there are none, that of `pair_url`."""
    if not datasets:
        is_lowlight = LOWLIGHT_LAYOUT.is_used_in(pair_url) and not REFLECTION_LAYOUT.is_used_in(pair_url)
        return LOWLIGHT_LAYOUT if is_lowlight else REFLECTION_LAYOUT
    if datasets[0].kind not in _LAYOUT_BY_KIND:
        raise GlassworkError(f"{pair_url}: is not a dataset, and {datasets[0].kind} samples cannot be mixed with pairs")
    return _LAYOUT_BY_KIND[datasets[0].kind]


def _open_pairs(url: str, urls: Sequence[str], split: str, layout: PairLayout) -> PairReader:
    other_urls = [other_url for other_url in urls if other_url != url]
    reader = PairReader.from_directories([url], split, layout, training=True, other_urls=other_urls)
    if not reader.is_paired:
        raise GlassworkError(f"{url}: has no pairs; expected identically named images in {layout.directory_hint}")
    return reader


def _omit_leaked_samples(part: GeneratedPart | PairPart, train_split: TrainSplit, description: str) -> Part:
    """Return `part` without the samples that overlap with `train_split`. Raises EmptySplitError if all do."""
    is_leaked = train_split.find_leaked_samples(part)
    if not is_leaked.any():
        return part
    message = (
        f"{description} omits {is_leaked.sum():,} of its {len(part):,} samples, which overlap with the train split"
    )
    logger.warning(message)
    if is_leaked.all():
        raise EmptySplitError(f"{message}; use data from other scenes")
    return HeldOutPart(part, np.flatnonzero(~is_leaked))


def _validate_crop(crop: int | Shape, size: int) -> Shape:
    """Return `crop` as (height, width), or raise `GlassworkError` if it is not a shape that fits in `size`."""
    lengths: Any = crop if isinstance(crop, Sequence | np.ndarray) else (crop, crop)
    if len(lengths) != 2 or not all(isinstance(length, Integral) and 1 <= int(length) <= size for length in lengths):
        raise GlassworkError(
            f"crop={crop!r}: expected a side length or (height, width), in integers from 1 to the sample size, {size}"
        )
    return int(lengths[0]), int(lengths[1])


def _check_non_negative_integer(name: str, value: int) -> None:
    """Raise `GlassworkError` for a `value` that NumPy would later reject as a seed, inside a loader's worker."""
    with suppress(TypeError):
        if operator.index(value) >= 0:
            return
    raise GlassworkError(f"{name}={value!r}: expected an integer of at least 0")


def _warn_about_size(samples: SampleReader, max_enlargement: float) -> None:
    """Log a warning for each dataset that stores only some samples at this size, or whose sources are too small."""
    split, size = samples.split, samples.size
    for part in samples.parts:
        dataset = part.dataset
        if isinstance(part, StoredSamples):
            total_count = max(dataset.count(split, stored_size) for stored_size in dataset.sizes)
            if len(part) < total_count:
                logger.warning(
                    f"{dataset.url} stores only {len(part):,} of its {total_count:,} {split} samples at {size}². To "
                    "store more, run `glasswork render` with a higher max_enlargement or size_limits."
                )
        elif part.enlarged_count and max_enlargement == math.inf:
            logger.warning(
                f"{dataset.url}: at {size}², {part.enlarged_count:,} of the {len(part):,} {split} samples enlarge a "
                f"source more than {part.enlargement_limit:g} times, so they are blurred. Pass "
                f"max_enlargement={part.enlargement_limit:g} to omit them, or choose a smaller size."
            )


@dataclass
class LoadedSplit:
    """The map-style dataset that `glasswork.load` returns. That function's arguments describe its fields."""

    mix: WeightedMix[Part]
    split: str
    channels_first: bool
    crop: Shape | None
    flip: bool
    seed: int | None
    _shared_epoch: SharedEpoch = field(default_factory=SharedEpoch, init=False, repr=False, compare=False)

    @property
    def epoch(self) -> int:
        """The last value passed to `set_epoch`, or 0."""
        return self._shared_epoch.counter.value

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch, which seeds the train split's `batches`, look, crops and flips. Val and test ignore it.

        Call it before iterating over the DataLoader. It applies to all child processes, such as persistent workers.
        """
        _check_non_negative_integer("epoch", epoch)
        self._shared_epoch.counter.value = epoch

    def shuffle_indices(self) -> np.ndarray:
        """Return the permutation of the indices that `batches` uses in the current epoch."""
        return self.mix.shuffle_indices(self.seed or 0, self._get_effective_epoch())

    def batches(self, batch_size: int, workers: int = 0, rank: int = 0, ranks: int = 1) -> BatchSampler:
        """Return a DataLoader's `batch_sampler`, which yields the current epoch's shuffled batches of indices.

        The batches are ordered so that each worker reuses a small set of sources. Every rank gets the same number of
        batches, and each index appears once, so up to two batches are short. With a `batch_size` of 1, fewer than
        `ranks` indices are omitted instead. Lightning sets the rank and calls `set_epoch` itself.

        Args:
            batch_size: The number of samples in each batch of one rank.
            workers: The DataLoader's `num_workers`.
            rank: The index of this process in distributed training.
            ranks: The number of such processes.
        """
        return create_batch_sampler(self, batch_size, workers, Partition(rank, ranks))

    def __len__(self) -> int:
        return len(self.mix)

    def __getitem__(self, index: int) -> dict[str, Any]:
        retain_freed_memory()  # here, so that it applies in a DataLoader's spawned workers too
        index = range(len(self))[index]
        epoch = self._get_effective_epoch()
        rng = None
        if self.crop or self.flip:  # creating a generator takes 5% of a small sample's read time
            is_unseeded = self.seed is None and self.split == "train"
            rng = np.random.default_rng(None if is_unseeded else [self.seed or 0, epoch, index])
        part_index, sample_index, repeat_index = self.mix.locate_sample(index, epoch)
        sample = self.mix.parts[part_index].read_sample(sample_index, Augmentation(self.crop, rng, epoch, repeat_index))
        is_mirrored = self.flip and should_flip(rng)
        layers = {name: self._format_layer(layer, is_mirrored) for name, layer in sample.layers.items()}
        return {"key": sample.key} | layers

    def _get_effective_epoch(self) -> int:
        return self.epoch if self.split == "train" else 0

    def _format_layer(self, layer: np.ndarray, is_mirrored: bool) -> np.ndarray:
        """Return `layer` as contiguous float32. Mirroring and transposing share one copy."""
        layer = ensure_float32(layer)
        if self.channels_first:
            layer = layer[:, :: -1 if is_mirrored else 1].transpose(2, 0, 1)
        elif is_mirrored:
            layer = cv2.flip(layer, 1)  # NumPy would copy three values at a time, which takes 15 times as long
        return np.ascontiguousarray(layer, np.float32)
