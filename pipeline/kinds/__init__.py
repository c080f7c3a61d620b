"""The registry of dataset kinds. Each module in this package defines one kind as a `Kind` named `KIND`."""

from __future__ import annotations

import functools
import importlib
import math
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np

from cull.checks import Reason, Rejection
from pipeline.config.job import Job
from pipeline.config.settings import Settings
from pipeline.core.errors import GlassworkError
from pipeline.shards.schema import Layers, Schema
from pipeline.sources.candidate_space import CandidateBatch, Pairing, get_pairing_name
from pipeline.sources.memory_cache import SourceCache
from pipeline.sources.source import Source

DEFAULT_KIND = "reflection"
RecipeJson = Mapping[str, Any]  # a recipe in the form in which a sample's JSON stores it


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The parameters that, with the dataset's sources and settings, fully determine a sample at any size."""

    key: str
    split: str
    pair: str  # the scene labels of the sources, such as "outdoor_indoor"
    native_size: float  # the largest size at which no crop is upsampled


class Simulator(Protocol):
    """The interface through which the stages search and render a kind. Each process creates one per job."""

    source_cache: SourceCache

    def search_candidates(self, batch: CandidateBatch) -> Iterator[tuple[int, Recipe | Rejection]]:
        """Yield the index of each candidate in `batch` with its recipe or rejection, in any order."""

    def explain_candidate(self, batch: CandidateBatch) -> tuple[Any, Rejection | None]:
        """Return the recipe of the only candidate in `batch`, even if rejected, and its first failed exact check."""

    def render(self, recipe: Any, size: int) -> Layers:
        """Return the float16 layers of `recipe` at `size` x `size` pixels. This must be thread-safe."""

    def render_steps(self, recipe: Any, size: int) -> dict[str, np.ndarray]:
        """Return an sRGB-encoded image in [0, 1] of each intermediate step of rendering, keyed by its caption."""


@runtime_checkable
class RowRenderer(Protocol):
    """A simulator that can render a range of rows for less than the cost of the full sample."""

    def render_rows(self, recipe: Any, size: int, rows: range) -> Layers:
        """Return `rows` of each layer of `Simulator.render`. A layer with a fixed size is returned in full."""


@dataclass(frozen=True)
class RecipeStatistic:
    """A number derived from each recipe. The report shows its histogram, and its value beside each example."""

    title: str
    description: str
    get_value: Callable[[RecipeJson], float]
    format_string: str  # a template for `str.format`


@dataclass(frozen=True)
class MeanEstimate:
    """The mean of a score over a subset of a dataset's samples, with its standard error."""

    value: float
    standard_error: float

    @classmethod
    def from_values(cls, values: Sequence[float], population_size: int) -> MeanEstimate:
        """Estimate the mean from `values`, which are sampled without replacement from `population_size` samples."""
        variance = np.var(values) * (1 - len(values) / population_size) / max(len(values) - 1, 1)
        return cls(float(np.mean(values)), math.sqrt(variance))


@dataclass(frozen=True)
class PublishedBaseline:
    """The published (PSNR, SSIM) of the unprocessed input against each of `Kind.target_layers`, at one size."""

    title: str
    size: int
    scores: tuple[tuple[float, float], ...]


@dataclass(frozen=True, kw_only=True)
class Kind:
    """Everything that the pipeline needs to generate, store and report one kind of dataset."""

    # Generation.
    settings: type[Settings]
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # overrides by dotted setting name
    pairings: Mapping[Pairing, str]  # a description of each allowed combination of source scene labels
    recipe: type[Recipe]
    simulator: Callable[[Job, Sequence[Source]], Simulator]
    reasons: Mapping[str, Reason]  # the rejection reasons, in the order in which the checks run
    uses_c5: bool = False
    matches_recipe: Callable[[Any, Layers], bool] | None = None  # checks a 256² render against its recipe

    # Storage.
    schema: Schema
    compression_ratio: float  # a conservative estimate of the compact codec's compression ratio
    crop_columns: tuple[tuple[str, ...], ...] = ()
    """For each of `schema.source_columns`, the recipe fields whose sum is similar for crops that share pixels."""

    # Presentation in the report and the dataset card.
    title: str
    layer_descriptions: Mapping[str, str]  # keyed by layer name
    value_description: str  # the encoding and range of the stored values
    target_layers: tuple[str, ...]  # the layers that the input is scored against
    statistics: tuple[RecipeStatistic, ...] = ()
    baselines: tuple[PublishedBaseline, ...] = ()
    list_quality_warnings: Callable[[Any, Sequence[RecipeJson], MeanEstimate], Iterable[str]] = lambda *_: ()
    """Returns warnings about how the samples differ from real photos, given the settings, the recipes and the PSNR of
    the input to the first target.
    """

    @property
    def pair_descriptions(self) -> dict[str, str]:
        """The description of each pairing, keyed by its name in `Recipe.pair`."""
        return {get_pairing_name(pairing): description for pairing, description in self.pairings.items()}

    @property
    def needs_labels(self) -> bool:
        """Whether every source needs a scene label to be used."""
        return all(None not in pairing for pairing in self.pairings)


def list_kind_names() -> list[str]:
    """Return the names of all kinds: the default first, then the others alphabetically."""
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return sorted(names, key=lambda name: (name != DEFAULT_KIND, name))


@functools.cache
def get_kind(name: str) -> Kind:
    """Import and return the kind called `name`.

    Raises:
        GlassworkError: If there is no such kind.
    """
    if name not in list_kind_names():
        raise GlassworkError(f"kind = {name!r}: should be one of {', '.join(list_kind_names())}")
    return importlib.import_module(f"{__name__}.{name}").KIND
