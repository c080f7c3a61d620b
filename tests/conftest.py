import os
import tempfile
import uuid
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest

from tests import loopback

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"  # a very large inherited value overflows poll() on a reused connection
os.fsync = lambda descriptor: None  # each call waits milliseconds for the disk, and no test cuts the power


def pytest_configure(config):
    """Point the cloud libraries at loopback before any test is imported, since some read their endpoints on import."""
    stack = ExitStack()
    config.add_cleanup(stack.close)
    metadata_port = stack.enter_context(loopback.serve_http(loopback.handle_metadata_request))
    empty_config_directory = stack.enter_context(tempfile.TemporaryDirectory())
    os.environ.update(
        loopback.build_google_environment(loopback.find_free_port(), metadata_port, empty_config_directory)
    )
    for name in ("GOOGLE_APPLICATION_CREDENTIALS", "NO_GCE_CHECK"):
        os.environ.pop(name, None)
    loopback.configure_aws_environment(loopback.find_free_port())


@pytest.fixture(scope="session")
def test_data():
    """The directory of third-party files that some tests compare against."""
    directory = os.environ.get("GLASSWORK_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("GLASSWORK_TEST_DATA is not set to the directory of third-party test data")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def gcs_port():
    with loopback.run_gcs_emulator() as port:
        os.environ["STORAGE_EMULATOR_HOST"] = f"http://127.0.0.1:{port}"
        yield port


@pytest.fixture
def gcs(gcs_port):
    """The URL of an empty gs:// directory on the emulator."""
    return f"gs://{loopback.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def s3_port():
    """The port of moto's S3 server, or of the loopback server with a bucket `bkt` that GLASSWORK_TEST_S3_PORT names."""
    external_port = os.environ.get("GLASSWORK_TEST_S3_PORT")
    with nullcontext(int(external_port)) if external_port else loopback.run_s3_server() as port:
        loopback.configure_aws_environment(port)
        yield port


@pytest.fixture
def s3(s3_port):
    """The URL of an empty s3:// directory on the loopback server."""
    return f"s3://{loopback.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def conditional_gcs(gcs, gcs_port, monkeypatch):
    """Like `gcs`, behind a proxy that enforces write preconditions."""
    with loopback.run_precondition_proxy(gcs_port) as port:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        yield gcs


@pytest.fixture(params=["conditional_gcs", "s3"])
def bucket_directory(request):
    """The URL of an empty directory in each kind of bucket."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["tmp_path", "conditional_gcs", "s3"])
def storage_directory(request):
    """The URL of an empty directory in each storage backend."""
    return str(request.getfixturevalue(request.param))
