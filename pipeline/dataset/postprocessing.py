"""Applies a look (simulated post-processing) to samples, for `load`, `simulate`, `export` and the trainer."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.core.errors import GlassworkError
from pipeline.core.hashing import create_rng
from pipeline.shards.codec import Sample
from pipeline.shards.manifest import Dataset
from pipeline.shards.schema import Layers

PLAIN = "plain"  # no post-processing


def validate_look(look: str | None, dataset: Dataset | None = None) -> str:
    """Return the normalized name of `look`, which is `PLAIN` for None.

    Raises:
        GlassworkError: If `look` is unknown, or if it needs layers that `dataset` lacks.
    """
    name = (look or PLAIN).strip().lower()
    if name == PLAIN:
        return name
    from simulation.postprocessing import LOOKS  # deferred, since it imports numba

    if name not in LOOKS:
        raise GlassworkError(f"{look}: no such look; choose from {', '.join([PLAIN, *LOOKS])}")
    if dataset and not {"t", "r"} <= {layer.name for layer in dataset.schema.layers}:
        raise GlassworkError(f"{dataset.url}: holds {dataset.kind} samples, and the {name} look needs t and r")
    return name


def apply_look(sample: Sample, look: str, seeds: Sequence[int] = ()) -> Layers:
    """Return the layers of `sample` as sRGB-encoded float32 after `look`, which must not be `PLAIN`.

    The look's random parameters depend only on the sample's key and on `seeds`.
    """
    from simulation.postprocessing import LOOKS

    return LOOKS[look](sample.layers, create_rng(":".join(["look", *map(str, seeds)]), sample.key))
