"""Real servers on loopback, and a client for them."""

import contextlib
import dataclasses
import functools
import socket
import threading
import time
from unittest import mock

import openai

from benchmarks.serving import KEY, MODEL, Client
from cbjax.engine import startup
from cbjax.engine.client import EngineClient
from cbjax.engine.core import EngineCore
from cbjax.engine.output_processor import OutputProcessor
from cbjax.execution.sampler.sampler import ALL_BANNED
from cbjax.server import app, listening
from cbjax.server.access import Access
from tests import vocabularies
from tests.text.constraints.walks import allowed
from tests.tiny import ENGINE

QUEUE = 40


def token_counts(usage):
    """Without the cached tokens, of which a repeated request has more."""
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens


@dataclasses.dataclass
class Server(Client):
    engine: EngineClient = None
    tokenizer: object = None

    def __post_init__(self):
        url = f"http://127.0.0.1:{self.port}/v1"
        self.client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=120)

    def complete(self, prompt, **fields):
        return self.client.completions.create(model=MODEL, prompt=prompt, **fields)

    def chat(self, messages="hi", **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self.client.chat.completions.create(model=MODEL, messages=messages, **fields)

    def respond(self, input="hi", **fields):
        return self.client.responses.create(model=MODEL, input=input, **fields)

    def saying(self, text):
        """Makes the model write this, or what it gives for the prompt, and then its EOS.

        A request whose constraint does not allow that fails.
        """
        confirm = OutputProcessor.process

        @functools.cache
        def script(request):
            own = text(self.tokenizer.decode(request.prompt_ids)) if callable(text) else text
            return [*self.tokenizer.encode(own, add_special_tokens=False), vocabularies.EOS]

        def scripted(core, step, tokens, logprobs):
            tokens = [script(x.request)[len(x.output_ids)] for x in step.sampling]
            for row, sample in enumerate(step.sampling):
                if sample.constraint and not allowed(sample.constraint)[tokens[row]]:
                    tokens[row] = ALL_BANNED
            confirm(core, step, tokens, logprobs)

        return mock.patch.object(OutputProcessor, "process", scripted)

    @contextlib.contextmanager
    def stalled(self):
        """Requests start and hold pages, but go no further once the batch is full."""
        step = EngineCore.step

        def until_full(core):
            time.sleep(0.001) if len(core.scheduler.running) == 8 else step(core)

        with mock.patch.object(EngineCore, "step", until_full):
            yield


@contextlib.contextmanager
def serving(folder, tokenizer=None, **config):
    """On a thread of this process."""
    client = EngineClient(
        startup.prepare(folder, None, tokenizer, **ENGINE | config), steps_itself=True
    )
    with client, running(app.build_app(client, MODEL, Access(KEY), QUEUE)) as port:
        yield Server(port, client, tokenizer)


@contextlib.contextmanager
def running(routes):
    """Serves an app on loopback, and yields its port."""
    with listening.listen("127.0.0.1", 0) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)  # Quick to fill.
        server = listening.build_server(routes, 1, verbose=False)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()
