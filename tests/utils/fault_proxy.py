"""An HTTP proxy on loopback that records requests and adds latency and faults to them."""

import http.client
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_COPY_BYTES = 1 << 20


@dataclass
class Request:
    method: str
    path: str
    headers: http.client.HTTPMessage
    response_bytes: int = 0


class FaultProxy(ThreadingHTTPServer):
    """Forwards to `upstream_port`. `fault(request)` is called first, and returns one of:

    - None, to forward the request;
    - a status code, to send that error;
    - "drop", to close the connection without forwarding the request;
    - "drop response", to close it after the server has run the request;
    - "truncate", to close it after half of the response's body.
    """

    request_queue_size = 256

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.latency_seconds = 0
        self.fault = lambda request: None
        self.requests = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def count_response_bytes(self):
        return sum(request.response_bytes for request in self.requests)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        with closing(upstream) as self.upstream, suppress(ConnectionError):
            super().handle()

    def forward_request(self):
        request = Request(self.command, self.path, self.headers)
        self.server.requests.append(request)
        body_length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(body_length)
        time.sleep(self.server.latency_seconds)
        fault = self.server.fault(request) if len(body) == body_length else "drop"
        if isinstance(fault, int):
            return self._send_error(fault)
        self.close_connection = fault is not None
        if fault == "drop":
            return
        self.upstream.request(self.command, self.path, body or None, dict(self.headers))
        response = self.upstream.getresponse()
        if fault == "drop response":
            return
        content = response.read() if response.chunked else None
        length = response.length if content is None else len(content)
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            is_chunked = name.lower() == "transfer-encoding"
            self.send_header(*(("Content-Length", length) if is_chunked else (name, value)))
        self.end_headers()
        stop = length // 2 if fault == "truncate" else length
        while remaining := stop - request.response_bytes:
            data = content[:stop] if content else response.read(min(remaining, _COPY_BYTES))
            if not data:
                raise ConnectionError("The server closed the connection.")
            request.response_bytes += len(data)
            self.wfile.write(data)
        response.close()

    def _send_error(self, status):
        """As in S3's signature errors, the body quotes the request and its credentials."""
        body = f"<Error><Code>Injected</Code><Request>{self.path} {self.headers}</Request></Error>"
        self.send_response_only(status)
        self.send_header("Content-Length", len(body.encode()))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body.encode())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request
