"""Renders samples from their recipes on demand, at a size that no shard stores."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline import storage
from pipeline.config.job import Job
from pipeline.core.errors import GlassworkError
from pipeline.core.prefetch import map_with_prefetch
from pipeline.dataset.recipe_store import RecipeStore
from pipeline.dataset.samplers import shuffle_by_source
from pipeline.kinds import RowRenderer
from pipeline.search.units import compute_ranks, compute_renderable_mask, list_dataset_units
from pipeline.search.worker_context import WorkerContext
from pipeline.shards.codec import Sample, round_trip_layers
from pipeline.shards.manifest import Dataset
from pipeline.shards.random_access import StoredSamples
from pipeline.shards.schema import Window
from pipeline.sources.cache import get_search_bytes
from pipeline.sources.memory_cache import MEMORY_BUDGET_BYTES
from pipeline.storage import serialization
from simulation.pixels.crops import SEARCH_SIZE


class RenderedSamples:
    """The samples of one split, indexed in shard order.

    If the dataset has shards, these are the samples in them. Otherwise they are all accepted candidates. A sample is
    omitted if it would enlarge a source by more than `max_enlargement`, which defaults to the dataset's setting.
    """

    def __init__(self, dataset: Dataset, job: Job, split: str, size: int, max_enlargement: float | None = None) -> None:
        self.dataset = dataset
        self.size = size
        self.enlargement_limit = job.settings.max_enlargement
        self.enlarged_count = 0  # the number of samples that exceed `enlargement_limit`
        self._job = job
        self._max_enlargement = self.enlargement_limit if max_enlargement is None else max_enlargement
        self._units = list_dataset_units(dataset)
        self._recipes = RecipeStore(dataset)
        sources = [source for source in self._worker_context.sources if source.split == split]
        self._source_bytes = np.array([get_search_bytes(source) for source in sources], np.int64)
        index_table = self._build_index(split, pa.array([source.path for source in sources], pa.string()))
        self._unit_indices, self._row_indices = index_table[:2]
        self._source_indices = index_table[2:]

    def __len__(self) -> int:
        return len(self._row_indices)

    def read_sample(self, index: int, crop: Window | None = None) -> Sample:
        """Render the sample `index` as float16 layers.

        Where the simulator allows it, only the rows of `crop` are rendered.
        """
        row = self._recipes.read_row(self._units[self._unit_indices[index]], self._row_indices[index])
        recipe = serialization.from_dict(self._worker_context.kind.recipe, row)
        simulator = self._worker_context.simulator
        if crop and isinstance(simulator, RowRenderer):
            layers = simulator.render_rows(recipe, self.size, range(crop.top, crop.top + crop.height))
            crop = crop._replace(top=0)
        else:
            layers = simulator.render(recipe, self.size)
        schema = self.dataset.schema
        layers = crop.crop_layers(layers, schema) if crop else layers
        return Sample(recipe.key, round_trip_layers(layers, self.dataset.codec, schema), row)

    def load_kernels(self) -> None:
        """Load numba and the kernels by rendering the first sample at a small size."""
        with suppress(GlassworkError, OSError):  # reading that sample reports the error
            rows = self._recipes.read_table(self._units[self._unit_indices[0]]).slice(int(self._row_indices[0]), 1)
            (recipe,) = serialization.from_table(self._worker_context.kind.recipe, rows)
            self._worker_context.simulator.render(recipe, min(self.size, SEARCH_SIZE))

    def shuffle_indices(self, rng: np.random.Generator) -> np.ndarray:
        """Return a permutation of the indices, grouped by source if the sources exceed the memory cache.

        Only the mip levels that the search reads are cached, so grouping does not help at larger sizes.
        """
        if self.size > SEARCH_SIZE or self._source_bytes.sum() <= MEMORY_BUDGET_BYTES:
            return rng.permutation(len(self))
        return shuffle_by_source(self._source_indices, self._source_bytes, MEMORY_BUDGET_BYTES, rng)

    def list_keys(self) -> list[str]:
        """Return the keys of all samples, in index order."""
        keys = np.empty(len(self), object)
        for unit_index in np.unique(self._unit_indices):
            is_in_unit = self._unit_indices == unit_index
            column = self._recipes.read_table(self._units[unit_index], ["key"])["key"]
            keys[is_in_unit] = column.take(self._row_indices[is_in_unit]).to_pylist()
        return keys.tolist()

    def __getstate__(self) -> dict[str, Any]:
        """Omit the worker context, so that each process loads only the sources that it needs."""
        return {name: value for name, value in vars(self).items() if name != "_worker_context"}

    @cached_property
    def _worker_context(self) -> WorkerContext:
        return WorkerContext(self._job)

    def _build_index(self, split: str, paths: pa.Array) -> np.ndarray:
        """Return a [2 + source count, sample count] array of each sample's unit, its row in that unit, and its sources.

        A source is represented by its index in `paths`. This also sets `enlarged_count`.
        """
        stored_positions = self._read_stored_positions(split)
        source_columns = self.dataset.schema.source_columns
        columns = ["key", "split", "native_size", *source_columns]
        prefetch_count = 8 * storage.is_remote(self.dataset.url)
        settings = self._job.settings.model_copy(update={"max_enlargement": self._max_enlargement})
        index_blocks, sort_key_blocks = [], []
        tables = map_with_prefetch(lambda unit: self._recipes.read_table(unit, columns), self._units, prefetch_count)
        for unit_index, table in enumerate(tables):
            in_split = pc.equal(table["split"], split).to_numpy()
            rows = np.flatnonzero(in_split & compute_renderable_mask(table, self.size, settings))
            keys = table["key"].take(rows).to_pylist()
            sort_keys = (
                compute_ranks(keys)
                if stored_positions is None
                else np.array([stored_positions.get(key, -1) for key in keys], float)
            )
            rows = rows[sort_keys >= 0]
            self.enlarged_count += int((~compute_renderable_mask(table, self.size, self._job.settings)[rows]).sum())
            sources = (pc.index_in(table[column].take(rows), paths).to_numpy() for column in source_columns)
            index_blocks.append(np.array([np.full(len(rows), unit_index), rows, *sources], np.int32))
            sort_key_blocks.append(sort_keys[sort_keys >= 0])
        return np.concatenate(index_blocks, axis=1)[:, np.argsort(np.concatenate(sort_key_blocks))]

    def _read_stored_positions(self, split: str) -> dict[str, int] | None:
        """Map each key to its index at the stored size with the most samples. Return None if there are no shards."""
        if not self.dataset.all_shards:
            return None
        reference_size = max(self.dataset.sizes, key=lambda size: self.dataset.count(size=size))
        return {
            key: position for position, key in enumerate(StoredSamples(self.dataset, split, reference_size).list_keys())
        }
