"""Cloud Storage, Dataflow and other Beam runners, tested against emulators and fakes on loopback."""

import importlib.metadata
import itertools
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import glasswork as api
from colorproc.white_balance import read_packaged_weights
from pipeline import storage
from pipeline.core.errors import GlassworkError
from pipeline.core.process import SINGLE_THREAD_ENVIRONMENT
from pipeline.executors.dataflow_workers import WORKER_EXTRAS
from pipeline.shards.manifest import Dataset
from pipeline.storage import gcs
from tests import loopback
from tests.pipeline.commands import (
    SMALL_JOB_OPTIONS,
    hash_dataset_files,
    run_generate,
    run_glasswork,
)
from tests.pipeline.dataflow_stub import IMAGE_FLAG, build_dataflow_flags
from tests.pipeline.job_service import run_job_service

ROOT = Path(__file__).parents[2]


def test_two_workers_on_a_flaky_bucket_match_a_local_run(dataset, bucket, gcs_port, monkeypatch):
    request_counter = itertools.count()
    with (
        loopback.run_faulty_proxy(gcs_port, should_fail=lambda *_: next(request_counter) % 23 == 0) as port,
        monkeypatch.context() as patch,
    ):
        patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        patch.setattr(gcs, "_RETRY", gcs._RETRY.with_delay(0.01))
        run_glasswork("generate", f"{bucket}/photos", "--out", f"{bucket}/out", *SMALL_JOB_OPTIONS, "--workers", 2)
    assert next(request_counter) > 100
    assert hash_dataset_files(f"{bucket}/out") == hash_dataset_files(dataset.url)
    storage.delete_file(f"{bucket}/out/256/val-000000.tar")
    assert "rendered again" in run_glasswork("verify", f"{bucket}/out", "--repair")
    assert re.search(r"(?s)Reading [\d.]+ MB.*no errors found", run_glasswork("verify", f"{bucket}/out", "--full"))


def test_repeated_bundles_create_no_duplicates(dataset, corpus, tmp_path):
    run_generate(corpus, tmp_path, *SMALL_JOB_OPTIONS, "--runner", "DirectRunner", "--direct_runner_bundle_repeat=1")
    assert hash_dataset_files(tmp_path) == hash_dataset_files(dataset.url)
    assert Dataset.open(str(tmp_path)).funnel == dataset.funnel


def test_job_service_with_subprocess_workers_and_custom_c5_weights_matches_a_local_run(dataset, corpus, tmp_path):
    (tmp_path / "custom.onnx").write_bytes(read_packaged_weights())
    with run_job_service() as runner_flags:
        options = ["--c5", tmp_path / "custom.onnx", *SMALL_JOB_OPTIONS, *runner_flags]
        run_glasswork("generate", corpus, "--out", tmp_path / "out", *options)
    assert hash_dataset_files(tmp_path / "out") == hash_dataset_files(dataset.url)
    assert Dataset.open(str(tmp_path / "out")).provenance["c5"]["weights"] == "custom"


def test_invalid_dataflow_options_are_reported_before_any_write(corpus, tmp_path):
    with pytest.raises(GlassworkError) as error:
        run_glasswork("generate", corpus, "--out", tmp_path / "out", "--runner", "DataflowRunner")
    for expected_text in (
        "--project",
        "--region",
        "--temp_location",
        "--sdk_container_image",
        "--out is the local",
        "SOURCE photos",
    ):
        assert expected_text in str(error.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("typo", "expected_flag"), [("--projcet=x", "--project"), ("--sampels", "--samples")])
def test_mistyped_flag_raises_an_error_with_the_closest_name(corpus, tmp_path, typo, expected_flag):
    with pytest.raises(GlassworkError, match=f"the nearest is {expected_flag}$"):
        run_glasswork("generate", corpus, "--out", tmp_path, typo, "5")


def test_paper_preset_validates_and_graph_size_is_independent_of_job_size(bucket, capsys):
    def measure_graph_bytes(source, *flags, **settings):
        beam_flags = [*build_dataflow_flags(bucket), IMAGE_FLAG, "--dry_run=true", *flags]
        assert api.generate(source, f"{bucket}/out", beam_flags=beam_flags, **settings) is None
        return int(re.search(r"graph is ([\d,]+) bytes", capsys.readouterr().out)[1].replace(",", ""))

    small_graph_bytes = measure_graph_bytes(f"{bucket}/photos/indoor", samples=1)
    assert measure_graph_bytes(f"{bucket}/photos", preset="paper") == pytest.approx(small_graph_bytes, rel=0.03)
    assert small_graph_bytes < 1e6 and not storage.list_files(f"{bucket}/out")
    with pytest.raises(GlassworkError, match=r"(?s)Nothing was submitted.*job_name"):
        measure_graph_bytes(f"{bucket}/photos", "--job_name=Not_Valid")


def test_dry_run_prints_the_plan_and_rejects_infeasible_jobs(corpus, bucket, monkeypatch):
    def execute_dry_run(source, *flags):
        return run_glasswork(
            "generate",
            source,
            "--out",
            f"{bucket}/out",
            *build_dataflow_flags(bucket),
            IMAGE_FLAG,
            "--dry_run=true",
            *flags,
        )

    monkeypatch.setattr("pipeline.cli.estimate._PILOT_CANDIDATE_COUNT", 200)
    monkeypatch.setattr("pipeline.search.rounds.PILOT_CANDIDATES_PER_STRATUM", 50)
    for photo in sorted(corpus.glob("*door/*.dng"))[:6]:
        storage.write(f"{bucket}/six/{photo.name}", photo.read_bytes())
        storage.write(f"{bucket}/cut/indoor/{photo.name}", photo.read_bytes()[:99])
    with pytest.raises(GlassworkError, match=r"(?s)No sample can be made.*6 skipped"):
        execute_dry_run(f"{bucket}/six", "--preset=paper")
    with pytest.raises(GlassworkError, match="No camera can have the 7 photos"):
        execute_dry_run(f"indoor={bucket}/six", "--preset=paper")
    with pytest.raises(GlassworkError, match="None of the 6 files can be used"):
        execute_dry_run(f"{bucket}/cut")
    with pytest.raises(GlassworkError, match=r"e2-micro .* too little memory"):
        execute_dry_run(f"{bucket}/photos", "--machine_type=e2-micro")
    plan = execute_dry_run(
        f"{bucket}/photos/indoor", "--samples=1e6", "--sizes=64", "--machine_type=n2-standard-8", "--workers=80"
    )
    for expected_text in (
        "usable before decoding",
        "1,000,000 samples",
        "GB of shards",
        "(8 cores, 32 GiB), at most 10",
        "$",
    ):
        assert expected_text in plan
    assert not storage.list_files(f"{bucket}/out")


def test_worker_without_the_image_environment_uses_one_thread():
    code = """
import cv2, threadpoolctl
from pipeline.executors import transforms
from pipeline.config.job import Job, JobSpec
cv2.setNumThreads(4)
transforms._call_in_worker(None, Job(JobSpec("out", None, {}, "")), lambda *_: None)
print({cv2.getNumThreads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())})"""
    environment = os.environ | dict.fromkeys(SINGLE_THREAD_ENVIRONMENT, "4")
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "{1}\n"


def test_provenance_records_worker_cpu_and_library_versions(dataset):
    (worker,) = dataset.provenance["workers"]
    assert worker["rawpy"] == importlib.metadata.version("rawpy") and worker["cpu"]


def test_flex_launcher_writes_the_job_template_and_exits(bucket):
    parameters = [
        f"--sources={bucket}/photos/indoor;outdoor={bucket}/photos/outdoor",
        f"--out={bucket}/out",
        "--preset=paper",
    ]
    parameters += ["--sizes=256;1024", "--set=cull.ssim=0.4,0.9;seed=7", IMAGE_FLAG]
    launcher_flags = [
        *build_dataflow_flags(bucket),
        f"--template_location={bucket}/job.json",
        "--no_auth",
        "--from_the_future=1",
    ]
    result = subprocess.run(
        [sys.executable, ROOT / "deploy" / "flex_template.py", *parameters, *launcher_flags],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(storage.read(f"{bucket}/job.json"))["name"].startswith("glasswork-")
    fingerprint = json.loads(storage.read(f"{bucket}/out/work/identity.json"))
    assert (fingerprint["search"]["seed"], fingerprint["search"]["cull.ssim"], fingerprint["render"]["sizes"]) == (
        7,
        [0.4, 0.9],
        [256, 1024],
    )


def test_template_metadata_is_valid_and_names_existing_flags():
    from google.cloud.dataflow_v1beta3 import TemplateMetadata

    from pipeline.cli.flex import is_parameter

    metadata = TemplateMetadata.from_json((ROOT / "deploy" / "metadata.json").read_text())
    assert {parameter.name for parameter in metadata.parameters if not is_parameter(f"--{parameter.name}")} == {
        "sources"
    }


def test_dockerfile_matches_package_versions_and_passes_hadolint():
    project, dockerfile = (
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"],
        (ROOT / "Dockerfile").read_text(),
    )
    beam_version = re.search(r"apache-beam\[gcp\]==([\d.]+)", " ".join(project["dependencies"]))[1]
    assert (
        f"_sdk:{beam_version}\n" in dockerfile
        and f"PYTHON_VERSION={project['requires-python'].removeprefix('>=')}\n" in dockerfile
    )
    subprocess.run([Path(sys.executable).with_name("hadolint"), ROOT / "Dockerfile"], check=True)


def test_image_installs_the_worker_extras_and_pins_versions_that_satisfy_every_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extra_dependencies = [line for extra in WORKER_EXTRAS for line in project["optional-dependencies"][extra]]
    assert "heic" in WORKER_EXTRAS
    text = (ROOT / "deploy" / "constraints.txt").read_text()
    constraints = [Requirement(line) for line in text.splitlines() if not line.startswith("#")]
    install_arguments = f'--constraint deploy/constraints.txt ".[{",".join(WORKER_EXTRAS)}]"'
    assert "://" not in text and install_arguments in (ROOT / "Dockerfile").read_text()
    for dependency in map(Requirement, [*project["dependencies"], *extra_dependencies]):
        pins = [
            pin
            for constraint in constraints
            if constraint.name == canonicalize_name(dependency.name)
            for pin in constraint.specifier
        ]
        assert pins and all(pin.operator == "==" and pin.version in dependency.specifier for pin in pins), dependency
