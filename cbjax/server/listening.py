"""The server's socket, and its life from the first request to the last."""

import contextlib
import ipaddress
import signal
import socket

import psutil
import uvicorn
from fastapi import FastAPI

# Longer than clients keep theirs, so that a connection never closes as they reuse it.
KEEP_ALIVE_SECONDS = 120
STALL_SECONDS = 30  # For which a client may leave its answer unread, once the buffers are full.
BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # Tokens leave at once.
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Closing a connection waits for its unread bytes.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 2 * STALL_SECONDS * 1000)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def build_server(app: FastAPI, drain_seconds: int, verbose: bool) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        backlog=BACKLOG,
        log_level="info" if verbose else "warning",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,
    )
    return uvicorn.Server(config)


def own_the_process(server: uvicorn.Server) -> None:
    # Once it has drained, uvicorn raises the signal again. For SIGTERM that is a normal end.
    signal.signal(signal.SIGTERM, server.handle_exit)
    with contextlib.suppress(AttributeError):  # On Linux, the usual 1,024 files are too few.
        process = psutil.Process()
        _, most = process.rlimit(psutil.RLIMIT_NOFILE)
        process.rlimit(psutil.RLIMIT_NOFILE, (most, most))
