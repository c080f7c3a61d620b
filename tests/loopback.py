"""Test doubles for Google Cloud and S3. Every server listens on 127.0.0.1, and no other host is contacted."""

import http.client
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, urlsplit

BUCKET = "bkt"


def find_free_port():
    """Return a loopback TCP port that is currently unused."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def run_server_process(command, port):
    """Start `command`, wait until it accepts connections on `port`, and kill it when the `with` block exits."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert process.poll() is None, f"{command} exited before listening on port {port}"
            time.sleep(0.05)
        yield port
    finally:
        process.kill()
        process.wait()


def run_gcs_emulator():
    """Return a context manager that runs an in-memory Cloud Storage emulator and yields its port."""
    port = find_free_port()
    options = ["start", "-H", "127.0.0.1", "--port", str(port), "--in-memory", "--default-bucket", BUCKET]
    return run_server_process([sys.executable, "-m", "gcp_storage_emulator", *options], port)


@contextmanager
def run_s3_server():
    """Run moto's in-memory S3 server with the empty bucket `BUCKET`, and yield its port.

    Pass the port to `configure_aws_environment` to direct clients to the server.
    """
    port = find_free_port()
    with run_server_process([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port):
        status, _, content = forward_request(port, "PUT", f"/{BUCKET}", {}, b"")
        assert status == 200, content
        yield port


@contextmanager
def serve_http(handle_request, keep_alive=False, tls_context=None):
    """Serve `handle_request(method, path, headers, body) -> (status, headers, body)` in threads, and yield the port."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1" if keep_alive else "HTTP/1.0"
        disable_nagle_algorithm = keep_alive

        def send_reply(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, content = handle_request(self.command, self.path, dict(self.headers), body)
            self.send_response(status)
            for name, value in ({"Content-Length": len(content)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = do_HEAD = send_reply

        def parse_request(self):
            is_valid = super().parse_request()
            if is_valid and not keep_alive and self.headers.get("Expect") == "100-continue":
                self.handle_expect_100()  # otherwise botocore waits for a second
            return is_valid

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128  # when the default backlog of 5 overflows, a connection retries after one second

    with Server(("127.0.0.1", 0), Handler) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def handle_metadata_request(method, path, headers, body):
    """Respond to the requests that google-auth sends to a Compute Engine metadata server."""
    path = path.partition("?")[0]
    if path.endswith("/token"):
        content, content_type = json.dumps({"access_token": "none", "expires_in": 86400}), "application/json"
    elif "service-accounts" in path:
        content, content_type = json.dumps({"email": "worker@example.com", "scopes": []}), "application/json"
    else:
        content, content_type = "googleapis.com" if "universe" in path else "demo-project", "text/plain"
    return 200, {"Metadata-Flavor": "Google", "Content-Type": content_type}, content.encode()


def forward_request(port, method, path, headers, body):
    """Send a request to the loopback server on `port`, and return the response's status, headers and body."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(method, path, body, headers)
    response = connection.getresponse()
    response_headers = {
        name: value
        for name, value in response.getheaders()
        if name.lower() not in ("content-length", "transfer-encoding", "date", "server")
    }
    if method == "HEAD":
        response_headers["Content-Length"] = response.getheader("Content-Length", 0)
    return response.status, response_headers, response.read()


def run_faulty_proxy(port, delay=0.0, should_fail=lambda method, path: False):
    """Proxy the emulator on `port`, adding `delay` seconds per request and returning 503 if `should_fail` is true."""
    emulator_semaphore = threading.Semaphore(4)

    def handle_request(method, path, headers, body):
        time.sleep(delay)
        if should_fail(method, path):
            return 503, {}, b"try again"
        with emulator_semaphore:
            return forward_request(port, method, path, headers, body)

    return serve_http(handle_request)


def run_precondition_proxy(port):
    """Proxy the emulator on `port`, adding two features that it lacks: object generations and ifGenerationMatch."""
    lock, generations, uploads, counter = threading.Lock(), {}, {}, itertools.count(2)

    def get_generation(name):
        exists = forward_request(port, "GET", f"/storage/v1/b/{BUCKET}/o/{quote(name, safe='')}", {}, b"")[0] == 200
        return generations.get(name, 1) if exists else 0

    def handle_request(method, path, headers, body):
        query = dict(parse_qsl(urlsplit(path).query))
        name, expected_generation = uploads.get(query.get("upload_id"), (None, None))
        if method == "POST":
            name = json.loads(re.search(rb'"name": ("[^"]*")', body)[1])
            expected_generation = query.get("ifGenerationMatch")
        with lock:
            if expected_generation is not None and int(expected_generation) != get_generation(name):
                return 412, {}, b"{}"
            status, response_headers, content = forward_request(port, method, path, headers, body)
            if "Location" in response_headers:
                uploads[dict(parse_qsl(urlsplit(response_headers["Location"]).query))["upload_id"]] = (
                    name,
                    expected_generation,
                )
            elif name and status == 200:
                generations[name] = next(counter)
            elif method == "GET" and status == 200 and path.startswith(f"/storage/v1/b/{BUCKET}/o/"):
                resource = json.loads(content)
                content = json.dumps(resource | {"generation": str(generations.get(resource["name"], 1))}).encode()
        return status, response_headers, content

    return serve_http(handle_request)


def build_google_environment(storage_port, metadata_port, config_directory):
    """Return the environment variables that direct Google's client libraries to the loopback servers."""
    metadata_address = f"127.0.0.1:{metadata_port}"
    return {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{storage_port}",
        "GCE_METADATA_HOST": metadata_address,
        "GCE_METADATA_ROOT": metadata_address,
        "GCE_METADATA_IP": metadata_address,
        "CLOUDSDK_CONFIG": str(config_directory),
        "GRPC_DNS_RESOLVER": "native",
    }


def build_aws_environment(s3_port):
    """Return the environment variables that direct boto3 to a loopback server and hide the user's own credentials."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3_port}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
    }


def configure_aws_environment(s3_port):
    """Replace this process's AWS_* variables by those of `build_aws_environment`. Child processes inherit them."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(build_aws_environment(s3_port))
