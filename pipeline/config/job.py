"""One launch of the pipeline: what to produce, in which mode, and the state of this launch."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline import storage
from pipeline.config.settings import Settings
from pipeline.config.versions import VERSIONS, Versions
from pipeline.core import events
from pipeline.shards.layout import WORK
from pipeline.shards.manifest import Dataset


@dataclass(frozen=True)
class C5Weights:
    """Identifies the weights of the white-balance model."""

    sha256: str = ""
    is_custom: bool = False  # custom weights are copied into the output directory
    source_url: str | None = None  # where the launcher read the custom weights


@dataclass(frozen=True)
class JobSpec:
    """The inputs and settings that determine a dataset, and the directories that store it."""

    output_directory: str
    settings: Settings
    roots: dict[str, str]  # the directory of each source root, by name
    cache_directory: str
    sources: tuple[str, ...] = ()  # the SOURCE arguments, made absolute
    c5: C5Weights = field(default_factory=C5Weights)
    recipe_dataset: str | None = None  # if set, this dataset's recipes are rendered and no search runs
    digests: dict[str, str] = field(default_factory=dict)  # of the inputs that the settings do not contain
    versions: Versions = VERSIONS  # the launcher's result versions
    # The `search_and_render` version whose results the job produces: that of an existing dataset which it uses.
    dataset_version: str = VERSIONS.search_and_render

    @property
    def result_versions(self) -> Versions:
        """The versions that the job's output records."""
        return replace(self.versions, search_and_render=self.dataset_version)


@dataclass(frozen=True)
class GenerateMode:
    """Create a dataset (`append_index` 0), or append to a complete one for the `append_index`-th time."""

    append_index: int = 0


@dataclass(frozen=True)
class RepairMode:
    """Rebuild only the missing or corrupt files of a complete dataset."""


@dataclass(frozen=True)
class RuntimeContext:
    """Options and state of one launch. They are not stored in the dataset."""

    decode_timeout: float | None = 300  # seconds for a decoder subprocess; None decodes in the calling process
    cache_pixels: bool = True  # False caches only each source's metadata
    events_path: str | None = None  # the file through which workers report to a local launcher
    launch_id: str = field(default_factory=lambda: uuid.uuid4().hex)  # keys per-process caches and the output lock


@dataclass(frozen=True)
class Job:
    """The first argument of every stage function. It is pickled to each worker."""

    spec: JobSpec
    mode: GenerateMode | RepairMode = field(default_factory=GenerateMode)
    context: RuntimeContext = field(default_factory=RuntimeContext)

    def __hash__(self) -> int:
        return hash(self.context.launch_id)

    @property
    def settings(self) -> Settings:
        return self.spec.settings

    @property
    def directory(self) -> str:
        """The output directory."""
        return self.spec.output_directory

    @property
    def append_index(self) -> int:
        return self.mode.append_index if isinstance(self.mode, GenerateMode) else 0

    @property
    def has_current_version(self) -> bool:
        """Whether the job's tiles and sample order are the current ones, and not those of an earlier dataset."""
        return self.spec.dataset_version == self.spec.versions.search_and_render

    def replace_spec(self, **changes: Any) -> Job:
        """Return a copy with the given `JobSpec` fields replaced."""
        return replace(self, spec=replace(self.spec, **changes))

    def replace_context(self, **changes: Any) -> Job:
        """Return a copy with the given `RuntimeContext` fields replaced."""
        return replace(self, context=replace(self.context, **changes))

    def get_url(self, *names: str) -> str:
        """Return the URL of a path in the output directory."""
        return storage.join_url(self.directory, *names)

    def get_work_url(self, *names: str) -> str:
        """Return the URL of an intermediate file that select or render keeps for resuming."""
        return self.get_url(f"{WORK}/growth{self.append_index}" if self.append_index else WORK, *names)

    def get_source_url(self, path: str) -> str:
        """Return the URL of the source whose catalogue path is `path` (`ROOT/RELATIVE`)."""
        root, _, relative_path = path.partition("/")
        return storage.join_url(self.spec.roots[root], relative_path)

    def open_previous_dataset(self) -> Dataset:
        """Return the dataset as it was before this append, or an empty one if the job does not append."""
        return (
            Dataset.open(self.directory).rewind_to_append(self.append_index)
            if self.append_index
            else Dataset(self.directory)
        )

    def emit_event(self, event: events.Event, stage: str, value: int | str) -> None:
        """Send a progress count or an error message to the launcher, if it runs on this machine."""
        if self.context.events_path:
            events.append_event(self.context.events_path, event, stage, value)
