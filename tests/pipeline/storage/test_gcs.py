"""Resumable uploads to a Cloud Storage stub that stores only part of what it receives, and proxy settings."""

import base64
import itertools
import json
import re

import google_crc32c
import numpy as np
import pytest

from pipeline import storage
from tests import loopback

DATA = np.random.default_rng(0).bytes((11 << 20) + 7)


class UploadStub:
    """One upload session, which stores at most the next of `byte_limits` bytes from each request."""

    def __init__(self, byte_limits):
        self.byte_limits, self.stored, self.is_published = iter(byte_limits), b"", False

    def handle_request(self, method, path, headers, body):
        if method == "POST":
            return 200, {"Location": f"http://{headers['Host']}/session"}, b""
        if method != "PUT":
            return 403, {}, b"{}"
        start, total = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(.+)", headers["Content-Range"]).groups()
        if int(start or len(self.stored)) != len(self.stored) or (total == "*" and len(body) % (256 << 10)):
            return 400, {}, b"{}"
        self.stored += body[: next(self.byte_limits, None)]
        if total != str(len(self.stored)):
            return 308, {"Range": f"bytes=0-{len(self.stored) - 1}"} if self.stored else {}, b""
        checksum = base64.b64encode(google_crc32c.value(self.stored).to_bytes(4)).decode()
        self.is_published = headers["X-Goog-Hash"] == f"crc32c={checksum}"
        return 200 if self.is_published else 400, {}, json.dumps({"crc32c": checksum}).encode()


@pytest.mark.parametrize(
    "byte_limits",
    [[256 << 10], [None, None, 256 << 10], [0, 1000, 0], itertools.repeat(3 << 20)],
    ids=["first chunk", "last chunk", "no progress", "every chunk"],
)
def test_partly_acknowledged_chunk_is_continued_from_the_acknowledged_offset(byte_limits, monkeypatch):
    stub = UploadStub(byte_limits)
    with loopback.serve_http(stub.handle_request) as port:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        storage.write("gs://bkt/x", DATA)
    assert stub.is_published and stub.stored == DATA


def test_upload_that_is_corrupted_in_transit_is_not_published(monkeypatch):
    stub = UploadStub([])
    with loopback.serve_http(lambda *request: stub.handle_request(*request[:3], request[3][::-1])) as port:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        with pytest.raises(OSError, match="gs://bkt/x: 400"):
            storage.write("gs://bkt/x", DATA)
    assert not stub.is_published


def test_requests_use_the_proxy_that_the_environment_names(monkeypatch):
    endpoint = f"http://127.0.0.1:{loopback.find_free_port()}"
    with loopback.serve_http(lambda method, path, *_: (200, {}, path.encode())) as proxy_port:
        for name, value in {"http_proxy": f"http://127.0.0.1:{proxy_port}", "no_proxy": ""}.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setenv(name.upper(), value)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)
        assert storage.read("gs://bkt/x", 0, 1000).decode().startswith(f"{endpoint}/download/")
