"""An HTTP file server on the loopback interface, with optional range requests and truncated responses."""

import hashlib
import re
import threading
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FileServer(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), FileRequestHandler)
        self.files = files  # content by URL path
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.range_headers = []  # one for each request received
        self.supports_ranges = True
        self.max_body_bytes = None


class FileRequestHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._send_headers()

    def do_GET(self):
        body = self._send_headers()
        self.wfile.write(body[: self.server.max_body_bytes])

    def _send_headers(self):
        """Send the status and the headers, and return the body."""
        range_header = self.headers["Range"]
        self.server.range_headers.append(range_header)
        content = self.server.files.get(self.path.partition("?")[0])
        if content is None:
            self.send_error(HTTPStatus.NOT_FOUND)
            return b""
        start = 0
        if range_header and self.server.supports_ranges:
            start = int(range_header.removeprefix("bytes=").removesuffix("-"))
        if start >= len(content):
            self.send_response(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
        else:
            self.send_response(HTTPStatus.PARTIAL_CONTENT if start else HTTPStatus.OK)
        body = content[start:]
        self.send_header("Content-Length", str(len(body)))
        # The Hugging Face client requires these two headers.
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        commit_match = re.search("[0-9a-f]{40}", self.path)
        self.send_header("X-Repo-Commit", commit_match[0] if commit_match else "0" * 40)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@contextmanager
def serve_files(files):
    with FileServer(files) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield server
        finally:
            server.shutdown()
