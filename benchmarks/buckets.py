"""Measure the client's CPU time for small and large transfers on each storage backend, against loopback servers.

    python -m benchmarks.buckets

Like the real services, a proxy in front of each emulator keeps connections open. It runs once without TLS and once with
it, for which the `openssl` command creates a certificate.
"""

from __future__ import annotations

import multiprocessing
import os
import ssl
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from benchmarks.measure import format_markdown_table
from pipeline import storage
from pipeline.core.process import configure_allocator
from tests import loopback

_REQUEST_COUNT = 100
_STREAM_MEGABYTES = 300
_RANGE_MEGABYTES = 12  # about a view of a large panorama, or half of a photo, in the cache


def measure_cpu_ms(operation: Callable[[], object], repeat_count: int = 1) -> float:
    """Return this process's mean CPU milliseconds for one call of `operation`."""
    start_time = time.process_time()
    for _ in range(repeat_count):
        operation()
    return 1000 * (time.process_time() - start_time) / repeat_count


def measure_directory(directory: str) -> list[str]:
    """Return the CPU milliseconds to write and read 1 kB, and each megabyte of a stream and of a byte range."""
    small_url, large_url, range_url = (f"{directory}/{name}" for name in ("small", "large", "range"))
    megabyte = os.urandom(10**6)

    def write_stream() -> None:
        with storage.open_write(large_url) as file:
            for _ in range(_STREAM_MEGABYTES):
                file.write(megabyte)

    storage.write(range_url, megabyte * _RANGE_MEGABYTES)  # also loads the client library
    milliseconds = [
        measure_cpu_ms(lambda: storage.write(small_url, megabyte[:1000]), _REQUEST_COUNT),
        measure_cpu_ms(lambda: storage.read(small_url, 0, 1000), _REQUEST_COUNT),
        measure_cpu_ms(write_stream) / _STREAM_MEGABYTES,
        measure_cpu_ms(lambda: storage.read(range_url, 0, _RANGE_MEGABYTES * 10**6), 20) / _RANGE_MEGABYTES,
    ]
    storage.delete_file(large_url)
    return [f"{value:.2f} ms" for value in milliseconds]


def create_certificate(directory: str) -> str:
    """Write a key and a self-signed certificate for 127.0.0.1 to one PEM file in `directory`, and return its path."""
    path = f"{directory}/loopback.pem"
    options = ["-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1", "-keyout", path, "-out", path]
    options += ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", "req", *options], check=True, capture_output=True)
    return path


@contextmanager
def run_proxy_process(server_port: int, certificate_path: str | None) -> Iterator[str]:
    """Proxy `server_port` in another process, so that its CPU time is not counted, and yield the proxy's URL."""
    scheme, context = "https" if certificate_path else "http", multiprocessing.get_context("fork")
    port_queue = context.SimpleQueue()

    def forward_request(method: str, path: str, headers: dict[str, str], body: bytes) -> object:
        status, response_headers, content = loopback.forward_request(server_port, method, path, headers, body)
        response_headers = {name: value for name, value in response_headers.items() if name.lower() != "connection"}
        if location := response_headers.get("Location"):  # of an upload session
            response_headers["Location"] = urlsplit(location)._replace(scheme=scheme, netloc=headers["Host"]).geturl()
        return status, response_headers, content

    def serve_requests() -> None:
        tls_context = None
        if certificate_path:
            tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls_context.load_cert_chain(certificate_path)
        with loopback.serve_http(forward_request, keep_alive=True, tls_context=tls_context) as port:
            port_queue.put(port)
            threading.Event().wait()

    process = context.Process(target=serve_requests)
    process.start()
    try:
        yield f"{scheme}://127.0.0.1:{port_queue.get()}"
    finally:
        process.kill()
        process.join()


def main() -> None:
    """Print a table with one row for local files, and two for each kind of bucket."""
    configure_allocator()
    with (
        tempfile.TemporaryDirectory() as local_directory,
        loopback.serve_http(loopback.handle_metadata_request) as metadata_port,
        loopback.run_gcs_emulator() as gcs_port,
        loopback.run_s3_server() as s3_port,
    ):
        os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
        os.environ.update(loopback.build_google_environment(gcs_port, metadata_port, local_directory))
        loopback.configure_aws_environment(s3_port)
        certificate_path = create_certificate(local_directory)
        os.environ.update(REQUESTS_CA_BUNDLE=certificate_path, AWS_CA_BUNDLE=certificate_path)
        rows = [["local", *measure_directory(local_directory)]]
        for scheme, port, variable in (("gs", gcs_port, "STORAGE_EMULATOR_HOST"), ("s3", s3_port, "AWS_ENDPOINT_URL")):
            for label, certificate in (("without TLS", None), ("with TLS", certificate_path)):
                with run_proxy_process(port, certificate) as os.environ[variable]:
                    rows.append([f"{scheme}:// {label}", *measure_directory(f"{scheme}://{loopback.BUCKET}")])
    print(format_markdown_table(["storage", "write 1 kB", "read 1 kB", "write, per MB", "read, per MB"], rows))


if __name__ == "__main__":
    main()
