"""Runs a job in a pool of local processes without Beam, which would add two to four seconds."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.config.job import Job, RepairMode
from pipeline.core.errors import to_glasswork_error
from pipeline.core.process import get_core_count
from pipeline.executors.base import Executor
from pipeline.executors.pool import open_process_pool
from pipeline.executors.progress import ProgressMonitor
from pipeline.search.worker_context import get_worker_context
from pipeline.sources.cache_loader import DECODER_POOL
from pipeline.stages import ingest, publish, render, repair, search, select
from pipeline.stages.phases import INITIAL_STATE, MapFunction, Phase, run_phase

# A subprocess takes about this long to start, so a job whose phases are all shorter gains little from it.
_START_DELAY_SECONDS = 2


class LocalExecutor(Executor):
    """Runs a job in `worker_count` processes, one of which is the calling process.

    Without a `worker_count`, it uses all cores once a phase has run for `_START_DELAY_SECONDS`.
    """

    def run_job(self, job: Job) -> bool:
        if self.worker_count == 1:  # decode in this thread too, where a debugger can stop it
            job = job.replace_context(decode_timeout=None)
        start_delay_seconds = 0 if self.worker_count else _START_DELAY_SECONDS
        with (
            ProgressMonitor() as progress,
            open_process_pool(self.worker_count or get_core_count(), __name__, start_delay_seconds) as map_tasks,
        ):
            run_phases(job.replace_context(events_path=progress.path), map_tasks)
        return True


def run_phases(job: Job, map_tasks: MapFunction) -> None:
    """Plan each phase of `job` in this process, and run its tasks with `map_tasks`."""
    state = INITIAL_STATE
    try:
        for phase in list_phases(job):
            state = run_phase(job, phase, state, map_tasks)
    except OSError as error:
        raise to_glasswork_error(error) from error
    finally:  # free the cached pixels and the decoder processes, since the caller's program continues
        get_worker_context.cache_clear()
        DECODER_POOL.shutdown()


def list_phases(job: Job) -> Sequence[Phase]:
    """Return the phases of `job` in execution order."""
    if isinstance(job.mode, RepairMode):
        return repair.PHASES
    return (*ingest.PHASES, *search.PHASES, *select.PHASES, *render.PHASES, *publish.PHASES)
