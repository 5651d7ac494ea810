"""An HTTP server on loopback that records the JSON that is posted to it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from tests.support.process import wait_until


class ReceivedRequest(NamedTuple):
    path: str
    headers: Any
    json: Any
    status: int


class HttpReceiver:
    """Responds with `choose_status(body)`, once the event `is_responding` is set."""

    def __init__(self, status=200):
        self.requests, self.is_responding = [], threading.Event()
        self.is_responding.set()
        self.set_status(status)
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status = receiver.choose_status(body)
                receiver.requests.append(ReceivedRequest(self.path, self.headers, body, status))
                receiver.is_responding.wait()
                self.send_response(status, self.path)  # a server can quote the URL's secret
                self.send_header("Location", "/redirected")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def set_status(self, status):
        self.choose_status = lambda body: status

    @property
    def accepted_bodies(self):
        return [request.json for request in self.requests if request.status == 200]

    def wait_for_bodies(self, count):
        """Return the accepted bodies, once there are at least `count`."""
        wait_until(lambda: len(self.accepted_bodies) >= count, description=lambda: self.requests)
        return self.accepted_bodies

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.is_responding.set()
        self._server.shutdown()
        self._server.server_close()
