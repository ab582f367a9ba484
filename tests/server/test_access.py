"""Which hosts and origins may use a server."""

import pytest
from starlette.testclient import TestClient

from benchmarks.serving import MODEL
from cbjax.server import app
from cbjax.server.access import Access

LOOPBACK = Access(checks_host=True, allowed_hosts=["Proxy.example"])
WITH_KEY = Access("key", checks_host=True)


@pytest.mark.parametrize(
    ("access", "headers", "status"),
    [
        (LOOPBACK, {}, 200),
        (LOOPBACK, {"host": "LOCALHOST:1234"}, 200),
        (LOOPBACK, {"host": "[::1]:9"}, 200),
        (LOOPBACK, {"host": "proxy.example:443", "origin": "https://proxy.example"}, 200),
        (LOOPBACK, {"origin": "http://127.0.0.1:8000"}, 200),
        (LOOPBACK, {"origin": "https://site.example"}, 403),
        (LOOPBACK, {"origin": "http://127.0.0.1:3000"}, 403),
        (LOOPBACK, {"origin": "null"}, 403),
        (LOOPBACK, {"host": "site.example"}, 403),
        (LOOPBACK, {"host": "127.0.0.1.site.example"}, 403),
        (LOOPBACK, {"host": "[::1"}, 403),
        (Access(), {"host": "node7:8000"}, 200),
        (Access(), {"host": "site.example", "origin": "http://site.example"}, 403),
        (WITH_KEY, {"host": "site.example"}, 403),
        (WITH_KEY, {"host": "a.example", "origin": "null", "authorization": "Bearer key"}, 200),
    ],
)
def test_only_the_machine_itself_or_the_key_gets_in(server, access, headers, status):
    routes = app.build_app(server.engine, MODEL, access, max_queue=4)
    client = TestClient(routes, "http://127.0.0.1:8000", headers=headers)
    body = '{"prompt": "a", "max_tokens": 1}'
    answer = client.post("/v1/completions", content=body, headers={"content-type": "text/plain"})
    assert answer.status_code == client.get("/metrics").status_code == status
    assert status == 200 or "--allowed-host" in answer.json()["error"]["message"]
