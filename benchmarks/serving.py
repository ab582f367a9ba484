"""Starts `cbjax serve` on loopback, with a small client, for the scripts that measure a server."""

import contextlib
import dataclasses
import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

MODEL = "org/tiny"
KEY = "secret"


@dataclasses.dataclass
class Client:
    """A client of a server on loopback. Each request has a connection of its own."""

    port: int

    def send(self, path: str, body: Any = None, **headers: str) -> http.client.HTTPConnection:
        """Sends a request. Returns the connection, with the answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        body = json.dumps(body) if isinstance(body, dict) else body
        method = "GET" if body is None else "POST"
        connection.request(method, path, body, {"authorization": f"Bearer {KEY}"} | headers)
        return connection

    def ask(self, path: str, body: Any = None, **headers: str) -> tuple[int, str]:
        with contextlib.closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics(self) -> dict[str, float]:
        _, text = self.ask("/metrics")
        families = text_string_to_metric_families(text)
        return {x.name.removeprefix("cbjax_"): x.value for f in families for x in f.samples}

    def wait_for(self, **expected: float) -> None:
        deadline = time.monotonic() + 60
        while True:
            metrics = self.metrics()
            found = {name: metrics.get(name) for name in expected}
            if found == expected:
                return
            assert time.monotonic() < deadline, found
            time.sleep(0.01)


@contextlib.contextmanager
def launched(model: Any, *flags: str) -> Iterator[tuple[Client, subprocess.Popen[str]]]:
    """Starts `cbjax serve` in a process of its own. Yields a client and the process."""
    flags += "--port=0", f"--api-key={KEY}", f"--served-model-name={MODEL}"
    line = [sys.executable, "-m", "cbjax", "serve", model, *flags]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(x for x in process.stderr if x.startswith(("Serving", "cbjax:")))
            port = re.fullmatch(r"Serving .* http://127.0.0.1:(\d+)/v1\n", ready)
            assert port, ready
            yield Client(int(port[1])), process
        finally:
            process.kill()
