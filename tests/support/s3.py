"""A real S3 server on loopback, behind a proxy that can make it slow, busy or unreachable."""

import http.client
import os
import re
import socket
import sys
import threading
import uuid
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
from harness import free_port, started, wait_until

KEY, SECRET = "dummy-key", "dummy-secret-0123456789"


class Proxy(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(request := f"{self.command} {self.path}")
        fault = self.server.fault(request)
        if fault == "hang up":
            self.close_connection = True
        elif fault == "busy":
            self.refuse(503, "SlowDown")
        elif isinstance(fault, tuple):
            self.refuse(*fault)
        elif fault == "unconditional" and "If-None-Match" in self.headers:
            self.refuse(501, "NotImplemented")
        elif self.server.checks_keys and f"Credential={KEY}/" not in self.headers.get("Authorization", ""):
            self.refuse(403, "InvalidAccessKeyId")
        else:
            with closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as connection:
                connection.request(
                    self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"}
                )
                response = connection.getresponse()
                self.answer(response.status, response.getheaders(), response.read())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def refuse(self, status, code):
        self.answer(status, [], f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())

    def answer(self, status, headers, body):
        own = {
            name.title(): value for name, value in headers if name.title() not in ("Connection", "Transfer-Encoding")
        }
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | own).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def handle(self):
        with suppress(ConnectionError):  # the tests kill clients
            super().handle()


def answers(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@contextmanager
def server():
    """moto, or the server that listens on the loopback port TRAINER_TEST_S3_PORT and knows KEY and SECRET."""
    if port := os.environ.get("TRAINER_TEST_S3_PORT"):
        yield int(port)
        return
    port = free_port()
    with started(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port, log=Path(os.devnull)):
        wait_until(lambda: answers(port))
        yield port


class Bucket:
    """`fault(request)` may wait, and may return "busy", "hang up", "unconditional" or a status with a code.

    `files` reaches the server past the proxy.
    """

    def __init__(self, port):
        self.name, self.requests, self.fault = f"bucket-{uuid.uuid4().hex[:8]}", [], lambda request: None
        self.url = f"s3://{self.name}/run"
        options = {"key": KEY, "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{port}"}
        self.files = fsspec.filesystem("s3", use_listings_cache=False, **options)
        self.files.mkdir(self.name)
        proxy = self._proxy = ThreadingHTTPServer(("127.0.0.1", 0), Proxy)
        proxy.target, proxy.requests, proxy.fault = port, self.requests, lambda request: self.fault(request)
        proxy.checks_keys = "TRAINER_TEST_S3_PORT" not in os.environ  # moto takes any
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        self.env = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}",
            "AWS_MAX_ATTEMPTS": "1",  # or botocore's own waits would be most of the tests' time
            "TRAINER_LEASE_SECONDS": "3",
        }

    def close(self):
        self._proxy.shutdown()
        self._proxy.server_close()

    def names(self):
        return {path.removeprefix(f"{self.name}/run/") for path in self.files.find(self.url)}

    def steps(self):
        return sorted(
            int(name.split("/")[1][5:]) for name in self.names() if re.match(r"checkpoints/step-.*/manifest", name)
        )

    def half_uploads(self):
        return self.files.list_multipart_uploads(self.name)
