"""Real server processes, and plain requests to them."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from helpers import COMMAND, wait_for


class Served:
    def __init__(self, process, log):
        self.process, self._log = process, log
        wait_for(lambda: "Serving at" in self.log or self._alive(), process)
        self.url = re.search(r"Serving at (\S+)\. ", self.log)[1]
        self.port = urlsplit(self.url).port

    def _alive(self):
        assert self.process.poll() is None, self.log

    @property
    def log(self):
        return self._log.read_text()

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def send(self, path, body=None, headers=None):
        """The status and the reply. Bytes go as they are."""
        content = body if body is None or isinstance(body, bytes) else json.dumps(body)
        with contextlib.closing(self.connect()) as connection:
            connection.request("GET" if body is None else "POST", path, content, headers or {})
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, text if path == "/docs" else json.loads(text)

    def health(self):
        return self.send("/v1/health")[1]

    def begin(self, **body):
        status, reply = self.send("/v1/episodes", body)
        assert status == 200, reply
        return f"/v1/episodes/{reply['episode']}"

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)


@contextlib.contextmanager
def serving(*arguments, port=0, token=""):
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        process = subprocess.Popen(
            [*COMMAND, "serve", *map(str, arguments), "--port", str(port)],
            stderr=log,
            env=os.environ | {"RANDORI_TOKEN": token},
        )
        try:
            yield (server := Served(process, Path(log.name)))
            assert "Traceback" not in server.log
        finally:
            process.kill()
            process.wait()
