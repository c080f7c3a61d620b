"""`glasswork.beam.GenerateDataset`, which runs a job's phases inside an application's own pipeline."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import TestOptions
from apache_beam.pvalue import PBegin, PCollection
from apache_beam.runners import DataflowRunner

from pipeline import storage
from pipeline.config.job import Job
from pipeline.core.errors import GlassworkError
from pipeline.executors.dataflow import get_job_urls, validate_dataflow_urls
from pipeline.executors.dataflow_service import DataflowService, identify_job
from pipeline.executors.launch import create_generate_request, prepare_task
from pipeline.executors.transforms import expand_stages
from pipeline.planning import preflight
from pipeline.planning.lock import hold_output_lock, transfer_output_lock
from pipeline.planning.tasks import Request, Task, plan_tasks
from pipeline.search.worker_context import get_worker_context
from pipeline.shards.layout import LOCK_FILE
from pipeline.sources.cache_loader import DECODER_POOL
from pipeline.stages.phases import INITIAL_STATE, PipelineState
from pipeline.storage import Location


class GenerateDataset(beam.PTransform):
    """Creates, resumes, repairs or appends to a dataset, with the arguments and the result of `glasswork.generate`.

    Apply it to a pipeline. Its output has one element, the dataset's absolute path or URL, which is emitted once the
    dataset is complete. The pipeline's options replace the arguments that choose the runner and the workers.

    Nothing is written until `Pipeline.run` locks the output directory. On Dataflow, the submitted job then holds the
    lock. On any other runner this process holds it, so `Pipeline.run` returns only when the pipeline has ended.

    Raises:
        GlassworkError: On construction, if a setting is invalid or the sources cannot form a sample. On application,
            if `out` contains a different dataset. From `Pipeline.run`, if another run holds the lock.
    """

    def __init__(self, sources: Location | Sequence[Location], out: Location, **options: Any) -> None:
        super().__init__()
        if names := sorted(options.keys() & {"workers", "runner", "scheduler", "beam_flags"}):
            raise GlassworkError(f"GenerateDataset has no argument {names[0]}; set the pipeline's options instead")
        self._request = create_generate_request(sources, out, **options)
        preflight.validate_sources(self._request.job, self._request.files)

    def expand(self, begin: PBegin) -> PCollection:
        if not isinstance(begin, PBegin):
            raise GlassworkError(
                "GenerateDataset takes no input, since it lists its sources before the pipeline runs; "
                "write `pipeline | GenerateDataset(...)`"
            )
        pipeline, job = begin.pipeline, self._request.job.replace_context(launch_id=uuid.uuid4().hex)
        validate_dataflow_urls(pipeline, get_job_urls(job))
        request = replace(self._request, job=job)
        tasks = plan_tasks(request)
        state = begin | "Start" >> beam.Create([INITIAL_STATE])
        for index, task in enumerate(tasks):  # a repair can precede an append
            state = expand_stages(state | f"CheckLock{index + 1}" >> beam.Map(_start_task, job), task.job)
        is_dry_run = isinstance(pipeline.runner, DataflowRunner) and pipeline.options.view_as(TestOptions).dry_run
        if tasks and not is_dry_run:
            # Beam has no hook for the start or the end of a pipeline, and a step cannot release a lock after a failure.
            pipeline.run = partial(_run_with_lock, pipeline.run, pipeline, request, tasks)  # type: ignore[method-assign]
        return state | "EmitLocation" >> beam.Map(lambda _, directory: directory, job.directory).with_output_types(str)


def _start_task(_: PipelineState, job: Job) -> PipelineState:
    """Return the initial state, or raise `GlassworkError` if this worker does not see the launcher's lock."""
    if not storage.file_exists(job.get_url(LOCK_FILE)):
        raise GlassworkError(
            f"{job.get_url(LOCK_FILE)} does not exist on this worker. Start the pipeline with Pipeline.run or a `with` "
            "block, and choose an output directory that every worker can access"
        )
    return INITIAL_STATE


def _run_with_lock(
    run_pipeline: Callable[..., Any],
    pipeline: beam.Pipeline,
    request: Request,
    graph_tasks: Sequence[Task],
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """Lock and prepare the output directory for `graph_tasks`, then call `run_pipeline` with the other arguments."""
    job = request.job
    with hold_output_lock(job, lambda owner: DataflowService(pipeline.options).is_lock_owner_active(owner)):
        tasks = plan_tasks(request)
        if [task.job for task in tasks] != [task.job for task in graph_tasks]:
            raise GlassworkError(
                f"{job.directory}: the dataset has changed since GenerateDataset was applied; build the pipeline again"
            )
        for task in tasks:
            prepare_task(task, request)
        try:
            result = run_pipeline(*arguments, **keywords)
            if isinstance(pipeline.runner, DataflowRunner):
                # Beam chooses a default name in a copy of the options, so the name is read from the submitted job.
                job_id = result.job_id() if result.has_job else None
                dataflow_job = replace(identify_job(pipeline.options), name=pipeline.runner.job.proto.name, id=job_id)
                transfer_output_lock(job, dataflow_job)
            else:
                result.wait_until_finish()
        finally:  # a local runner leaves cached pixels and decoder processes in this process
            get_worker_context.cache_clear()
            DECODER_POOL.shutdown()
    return result
