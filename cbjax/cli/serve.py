"""`cbjax serve`."""

import sys
from typing import Annotated, Any

import typer

from cbjax.checkpoints.loading import open_model
from cbjax.cli.flags import Revision, from_flags, log_to_stderr, named_adapters, with_flags
from cbjax.config import EngineConfig
from cbjax.engine import startup
from cbjax.engine.client import EngineClient


def _option(description: str, **settings: Any) -> Any:
    return typer.Option(help=description, **settings)


@with_flags(EngineConfig)
def serve(
    model: Annotated[
        str, typer.Argument(help="A Hub id, or a Hugging Face, PEFT or converted folder.")
    ],
    host: Annotated[str, _option("The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, _option("The port to listen on. 0 takes a free one.", min=0, max=65535)
    ] = 8000,
    api_key: Annotated[
        str | None, _option("The bearer token that clients have to send.", envvar="CBJAX_API_KEY")
    ] = None,
    allowed_host: Annotated[
        list[str] | None, _option("A further name for the server, such as a proxy's. Repeatable.")
    ] = None,
    revision: Revision = None,
    served_model_name: Annotated[
        str | None, _option("The name that clients ask for, in place of MODEL.")
    ] = None,
    adapter: Annotated[
        list[str] | None,
        _option("A LoRA adapter, as NAME=PATH. Clients ask for NAME as the model. Repeatable."),
    ] = None,
    max_queue: Annotated[
        int, _option("The most samples under way, running or waiting.", min=1)
    ] = 16384,
    drain_seconds: Annotated[
        int, _option("The seconds that SIGTERM waits for the answers under way.", min=0)
    ] = 600,
    warmup: Annotated[
        bool, typer.Option("--warmup", help="Compile every program before serving.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Log the engine's choices, and each request.")
    ] = False,
    **flags: Any,
) -> None:
    """Serve a model through OpenAI's API."""
    try:
        from cbjax.server import access, app, listening
    except ModuleNotFoundError as error:
        raise ValueError(f"{error}; install cbjax with its serve extra: '.[serve]'") from error
    access.check_api_key("--api-key", api_key)
    config, name = from_flags(EngineConfig, flags), served_model_name or model
    adapters = named_adapters(adapter or ())
    if name in adapters:
        raise ValueError(f"--adapter names {name!r}, which is the served model's name")
    log_to_stderr(verbose)
    with listening.listen(host, port) as listener:  # A port that is taken should not cost a load.
        setup = startup.prepare_with_adapters(open_model(model, revision), config, adapters)
        if setup.tokenizer is None:
            raise ValueError(f"{model} has no tokenizer, which a server needs")
        client = EngineClient(setup, steps_itself=True)
        with client:
            client.pad_while_compiling()
            if warmup:
                client.warmup()
            is_loopback = listening.is_loopback(listener)
            rules = access.Access(api_key, is_loopback, allowed_host or ())
            routes = app.build_app(client, name, rules, max_queue)
            server = listening.build_server(routes, drain_seconds, verbose)
            listening.own_the_process(server)
            is_open = api_key is None and not is_loopback
            warning = " to anyone who can reach it; see --api-key" if is_open else ""
            print(f"Serving {name} at {listening.url_of(listener)}/v1{warning}", file=sys.stderr)
            server.run([listener])
    if client.failure:
        raise ValueError(f"the engine had failed: {client.failure}")
