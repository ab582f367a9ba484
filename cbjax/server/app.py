"""The server's routes, and the answer to each kind of error."""

import asyncio
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from cbjax.engine.async_engine import AsyncEngine
from cbjax.engine.client import EngineClient
from cbjax.server.access import Access, check_api_key
from cbjax.server.answers import Responder, WhileConnected
from cbjax.server.calls import Call, Served
from cbjax.server.chat import ChatCall
from cbjax.server.completions import CompletionCall
from cbjax.server.embeddings import EmbeddingCall
from cbjax.server.encoding import encoded
from cbjax.server.errors import ApiError
from cbjax.server.generate import GenerateCall
from cbjax.server.metrics import Metrics
from cbjax.server.protocol.common import Json
from cbjax.server.protocol.responses import NO_STATE
from cbjax.server.responses import ResponseCall
from cbjax.server.tokenizing import DetokenizeCall, TokenizeCall
from cbjax.utils import checks

MAX_BODY_BYTES = 32 * 2**20
MAX_NESTING = 200  # The parser's own limit.


def create_app(
    async_engine: AsyncEngine,
    *,
    name: str,
    api_key: str | None = None,
    allowed_hosts: Sequence[str] = (),
    max_queue: int = 16384,
) -> FastAPI:
    """Returns the server as an ASGI app, over an engine that a trainer may go on updating.

    The app never closes the engine, and no route changes its weights.

    Args:
        name: The model's name, which clients ask for.
        api_key: The bearer token that clients have to send.
        allowed_hosts: Further names for the server, such as a proxy's.
        max_queue: The most samples that clients may have under way, running or waiting.
    """
    if not isinstance(async_engine, AsyncEngine):
        raise TypeError(f"create_app takes an AsyncEngine, not {type(async_engine).__name__}")
    client = async_engine._client
    if client.inputs.tokenizer is None:
        raise ValueError("a server needs a tokenizer; pass AsyncEngine(tokenizer=...)")
    check_api_key("api_key", api_key)
    hosts = checks.several(checks.text)("allowed_hosts", allowed_hosts)
    access = Access(api_key, checks_host=None, allowed_hosts=hosts)
    max_queue = checks.integer(1)("max_queue", max_queue)
    return build_app(client, checks.text("name", name), access, max_queue)


def build_app(client: EngineClient, name: str, access: Access, max_queue: int) -> FastAPI:
    served, metrics = Served.of(name, client.inputs), Metrics(lambda: client.last_stats)
    if clash := served.name_clash():
        raise ValueError(clash)
    responder = Responder(client, metrics, max_queue)
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "cbjax"}
    model["max_model_len"] = client.inputs.max_len

    def describe(wanted: str) -> Json:
        return model if wanted == name else model | {"id": wanted, "parent": name}

    async def answer(kind: Callable[[Any, Served], Call], request: Request) -> Response:
        call = await asyncio.to_thread(kind, await _read_json(request), served)
        return WhileConnected(functools.partial(responder.answer, call))

    async def refuse(request: Request, cause: Exception) -> Response:
        error = _as_api_error(request, cause)
        metrics.errors.labels(error.status).inc()
        headers = {"retry-after": "1"} if error.code == "queue_full" else None
        return Response(encoded(error.body), error.status, headers, "application/json")

    api = APIRouter(prefix="/v1", dependencies=[Depends(access.check_key)])

    @api.post("/completions")
    async def completions(request: Request) -> Response:
        return await answer(CompletionCall, request)

    @api.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(ChatCall, request)

    @api.post("/responses")
    async def responses(request: Request) -> Response:
        return await answer(ResponseCall, request)

    @api.post("/embeddings")
    async def embeddings(request: Request) -> Response:
        return await answer(EmbeddingCall, request)

    @api.api_route("/responses/{rest:path}", methods=["GET", "POST", "DELETE"])
    @api.api_route("/conversations{rest:path}", methods=["GET", "POST", "DELETE"])
    async def stored(request: Request) -> Response:
        raise ApiError(404, f"{request.method} {request.url.path} {NO_STATE}")

    @api.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": list(map(describe, served.names))}

    @api.get("/models/{wanted:path}")
    async def one_model(wanted: str) -> Json:
        served.check_name(wanted)
        return describe(wanted)

    vllm_api = APIRouter(dependencies=[Depends(access.check_key)])

    @vllm_api.post("/inference/v1/generate")
    async def generate(request: Request) -> Response:
        return await answer(GenerateCall, request)

    @vllm_api.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await answer(TokenizeCall, request)

    @vllm_api.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await answer(DetokenizeCall, request)

    @vllm_api.get("/tokenizer_info")
    async def tokenizer_info() -> Json:
        return served.tokenizer.description

    handlers: Any = dict.fromkeys([ApiError, HTTPException, Exception], refuse)
    app = FastAPI(
        openapi_url=None, exception_handlers=handlers, dependencies=[Depends(access.check_site)]
    )
    app.include_router(api)
    app.include_router(vllm_api)

    @app.get("/health")
    async def health() -> Json:
        responder.check_engine()
        return {"status": "ok"}

    @app.get("/metrics")
    async def report() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app


async def _read_json(request: Request) -> Any:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    too_large = ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")
    if declared > MAX_BODY_BYTES:
        raise too_large
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
        return from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ClientDisconnect as error:
        raise ApiError(400, "the client left before the body's end") from error
    except ValueError as error:
        expected = f"JSON in UTF-8, nested at most {MAX_NESTING} deep"
        raise ApiError(400, f"the body must be {expected}: {error}") from error


def _as_api_error(request: Request, cause: Exception) -> ApiError:
    if isinstance(cause, HTTPException):
        return ApiError(cause.status_code, f"{request.method} {request.url.path}: {cause.detail}")
    return cause if isinstance(cause, ApiError) else ApiError(500, f"internal error: {cause!r}")
