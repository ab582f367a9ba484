"""Refusals, limits, clients that leave or stall, failures, and the command's own life."""

import http.client
import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import openai
import pytest
from openai.types import ErrorObject

from benchmarks.serving import KEY, MODEL, launched
from cbjax.engine.output_processor import OutputProcessor
from cbjax.execution.runner import Runner
from cbjax.execution.sampler.sampler import NO_TOKEN
from cbjax.server import answers, calls
from cbjax.server.app import MAX_BODY_BYTES, MAX_NESTING
from cbjax.text.constraints.grammars import Grammars
from tests.helpers import SMALL, command
from tests.server.serving import QUEUE, Server, serving
from tests.tiny import VOCAB

pytestmark = pytest.mark.newest_jax

COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
LEAST = {
    COMPLETIONS: {"prompt": "a"},
    CHAT: {"messages": [{"role": "user", "content": "a"}]},
    RESPONSES: {"input": "a"},
}
TOOL = {"type": "function", "function": {"name": "f"}}
STRICT = {"type": "function", "function": {"name": "f", "strict": True, "parameters": {"not": {}}}}
NOTHING_ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}
PICTURE = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
ENDLESS = {"prompt": "the tide comes in", "max_tokens": None, "ignore_eos": True}


def refusal(answer):
    status, text = answer
    return status, ErrorObject.model_validate(json.loads(text)["error"], strict=True)


def schema(content):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": content}}


@pytest.mark.parametrize(
    ("path", "fields", "param", "message"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt", "is required"),
        (COMPLETIONS, {"prompt": []}, "prompt", "must be a string, token ids"),
        (COMPLETIONS, {"prompt": [{"role": "user", "content": "a"}]}, "prompt", "must be a string"),
        (COMPLETIONS, {"prompt": ["a", [999]]}, None, "prompt 1: token id 999 is outside"),
        (COMPLETIONS, {"suffix": "b"}, "suffix", "not supported"),
        (COMPLETIONS, {"best_of": 2}, "best_of", "not supported"),
        (COMPLETIONS, {"temprature": 0}, "temprature", "not supported"),
        (COMPLETIONS, {"temperature": "hot"}, "temperature", "finite and at least 0"),
        (COMPLETIONS, {"logit_bias": {"a": 1}}, "logit_bias", "must be a token id"),
        (COMPLETIONS, {"n": 1025}, "n", "less than or equal to 1024"),
        (COMPLETIONS, {"stop": ["a"] * 1025}, "stop", "1024 strings"),
        (COMPLETIONS, {"prompt": ["a"] * (QUEUE + 1)}, None, "split it"),
        (COMPLETIONS, {"logit_bias": dict.fromkeys(range(VOCAB), -1e99)}, None, "bans every token"),
        (COMPLETIONS, {"json_schema": {"const": -(2**63) + 1}}, None, "beyond"),
        (CHAT, {"messages": [{"role": "user", "content": ""}] * 4097}, "messages", "at most 4,096"),
        (CHAT, {"messages": []}, None, "it is empty"),
        (CHAT, {"messages": "hi"}, "messages", "must be a list"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content", "is required"),
        (CHAT, {"messages": IMAGE}, "messages[0].content[0].image_url.url", "in base64"),
        (CHAT, {"reasoning_effort": "hard"}, "reasoning_effort", "must be 'none'"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions", "not supported"),
        (CHAT, {"messages": [5]}, "messages[0]", "must be an object"),
        (CHAT, {"messages": [{"role": "assistant", "audio": {}}]}, "messages[0].audio", "not supp"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function", "is required"),
        (CHAT, {"tool_choice": {"type": "function"}}, "tool_choice.function", "is required"),
        (CHAT, {"stream_options": {"a": 1}}, "stream_options.a", "not supported"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema", "requ"),
        (CHAT, {"max_tokens": "5"}, "max_tokens", "must be a"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"response_format": schema({"type": "x"}), "stream": True}, None, "Invalid type"),
        (CHAT, {"response_format": schema({}), "json_schema": {}}, "json_schema", "keep one"),
        (CHAT, {"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar", "not supp"),
        (CHAT, {"tools": [STRICT]}, None, "the strict tool 'f' cannot be enforced"),
        (CHAT, {"tools": [TOOL] * 2, "tool_choice": "required"}, None, "two tools are named 'f'"),
        (CHAT, {"tools": [TOOL], "tool_choice": TOOL, "ignore_eos": True}, None, "ignore_eos off"),
        (CHAT, {"tools": [TOOL], "tool_choice": NOTHING_ALLOWED}, "tool_choice", "allows no tool"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "there are no tools"),
        (CHAT, {"tool_choice": TOOL}, "tool_choice", "no such function"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs", "may not"),
        (RESPONSES, {"input": None}, "input", "is required"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id", "stored state"),
        (RESPONSES, {"conversation": {"id": "c"}}, "conversation", "stored state"),
        (RESPONSES, {"background": True}, "background", "stored state"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "input[0].type", "'item_reference', which needs"),
        (RESPONSES, {"input": [{"type": "mcp_call"}]}, "input[0].type", "'mcp_call'"),
        (RESPONSES, {"input": [{"type": "function_call"}]}, "input[0].call_id", "is required"),
        (RESPONSES, {"input": PICTURE}, "input[0].content[0].image_url", "in base64"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type", "'web_search'"),
        (RESPONSES, {"tool_choice": {"type": "file_search"}}, "tool_choice.type", "'file_search'"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "requ"),
        (RESPONSES, {"truncation": "auto"}, "truncation", "not supported"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include[0]", "logprobs"),
    ],
)
def test_a_bad_or_unsupported_field_is_refused_by_name(server, path, fields, param, message):
    status, error = refusal(server.ask(path, LEAST[path] | fields))
    assert (status, error.type, error.param) == (400, "invalid_request_error", param)
    assert message in error.message


def test_bodies_past_the_limits_are_refused(server):
    def nested(depth):
        return '{"prompt": "a", "metadata": ' + "[" * depth + "0" + "]" * depth + "}"

    assert server.ask(COMPLETIONS, nested(MAX_NESTING - 1))[0] == 200
    for body in nested(MAX_NESTING), nested(10**6), "{", b"\xff", '{"prompt": "\\ud800"}', "[]":
        assert refusal(server.ask(COMPLETIONS, body))[0] == 400
    declared = {"content-length": str(MAX_BODY_BYTES + 1)}
    assert refusal(server.ask(COMPLETIONS, b"", **declared))[0] == 413
    assert refusal(server.ask(COMPLETIONS, iter([b" " * MAX_BODY_BYTES, b"{}"])))[0] == 413
    for prompt in "a" * 256, "a" * 10**6:
        _, error = refusal(server.ask(COMPLETIONS, {"prompt": prompt}))
        assert error.code == "context_length_exceeded"


def test_the_key_guards_the_api_and_names_are_checked(server):
    assert [x.id for x in server.client.models.list()] == [server.client.models.retrieve(MODEL).id]
    with pytest.raises(openai.NotFoundError, match="'org/tiny' is"):
        server.client.completions.create(model="other", prompt="a")
    assert refusal(server.ask("/v1/moderations", {}))[0] == 404
    with pytest.raises(openai.NotFoundError, match="stored state"):
        server.client.responses.retrieve("resp_1")
    for wrong in "", KEY, "Bearer ", f"Bearer {KEY}x", "Bearer é":
        for path, body in (COMPLETIONS, {"prompt": "a"}), (CHAT, {}), ("/v1/models", None):
            status, error = refusal(server.ask(path, body, authorization=wrong))
            assert (status, error.code) == (401, "invalid_api_key")
    assert server.ask("/health", authorization="")[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages_and_its_place_in_the_queue(server, stream):
    before = server.metrics()
    with server.stalled():
        connection = server.send(COMPLETIONS, ENDLESS | {"stream": stream, "n": QUEUE})
        server.wait_for(running_samples=8, waiting_samples=QUEUE - 8)
        assert 0 < server.metrics()["pool_use_ratio"] < 1
        status, error = refusal(server.ask(COMPLETIONS, {"prompt": "a"}))
        assert (status, error.code) == (503, "queue_full")
        connection.close()
        server.wait_for(pages_in_use=0, disconnects_total=before["disconnects_total"] + 1)
    assert server.metrics()["output_tokens_total"] == before["output_tokens_total"]
    assert len(server.complete("a", n=QUEUE, max_tokens=1).choices) == QUEUE


def test_a_client_that_does_not_read_holds_nobody_up(server):
    """Its answer is megabytes, far more than the sockets hold."""
    before = server.metrics()
    fields = {"stream": True, "n": 8, "logprobs": 64, "max_tokens": 200}
    connection = server.send(COMPLETIONS, ENDLESS | fields)
    response = connection.getresponse()
    response.readline()
    server.wait_for(running_samples=0, waiting_samples=0)
    assert server.complete("the tide comes in", max_tokens=2).usage.completion_tokens == 2
    after = server.metrics()
    assert after["cached_prompt_tokens_total"] > before["cached_prompt_tokens_total"]
    assert after["sample_seconds_count"] < before["sample_seconds_count"] + 9, "it was all sent"
    *events, _ = response.read().strip(b"\n").replace(b"data: ", b"").split(b"\n\n")
    chunks = [json.loads(event)["choices"][0]["logprobs"]["tokens"] for event in events]
    assert sum(map(len, chunks)) == 8 * 200 - 1  # The first was read above.


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_loses_its_place_in_the_queue(server, stream):
    before = server.metrics()["disconnects_total"]
    fields = {"stream": stream, "n": QUEUE, "logprobs": 64, "max_tokens": 60}
    with mock.patch.object(answers, "STALL_SECONDS", 0.2):
        connection = server.send(COMPLETIONS, ENDLESS | fields)
        server.wait_for(disconnects_total=before + 1)
    assert len(server.complete("a", n=QUEUE, max_tokens=1).choices) == QUEUE
    with pytest.raises(http.client.IncompleteRead):
        connection.getresponse().read()


def test_constraints_that_take_long_to_compile_hold_up_no_other_request(server):
    may_compile, checked = threading.Event(), Grammars.checked

    def slowly(self, *arguments):
        assert may_compile.wait(60)
        return checked(self, *arguments)

    with mock.patch.object(Grammars, "checked", slowly):
        waiting = [server.send(COMPLETIONS, {"prompt": "a", "regex": "a"}) for _ in range(36)]
        try:
            assert server.complete("a", max_tokens=1, timeout=30).choices
        finally:
            may_compile.set()
        assert {connection.getresponse().status for connection in waiting} == {200}


def test_a_request_for_too_many_logprobs_is_refused(server):
    fields = {"prompt": [3] * 10, "echo": True, "logprobs": 2, "n": 3}
    with mock.patch.object(calls, "MAX_TOP_LOGPROBS_HELD", (10 + 3 * 4) * 2):
        assert server.ask(COMPLETIONS, fields | {"max_tokens": 4})[0] == 200
        status, error = refusal(server.ask(COMPLETIONS, fields | {"max_tokens": 5}))
    assert (status, error.param) == (400, "logprobs")


def test_a_sample_that_fails_is_an_error_for_its_client_alone(server):
    everything_banned = {"logit_bias": {"2": -1e99}, "extra_body": {"choices": [""]}}
    with pytest.raises(openai.BadRequestError, match="logit_bias, the constraint"):
        server.complete("a", **everything_banned)
    with pytest.raises(openai.APIError, match="logit_bias, the constraint"):
        list(server.complete("a", stream=True, **everything_banned))
    confirm = OutputProcessor.process

    def with_broken_logits(core, step, tokens, logprobs):
        confirm(core, step, [NO_TOKEN] * len(tokens), logprobs)

    with (
        mock.patch.object(OutputProcessor, "process", with_broken_logits),
        pytest.raises(openai.InternalServerError, match="NaN"),
    ):
        server.complete("a")
    assert server.ask("/health")[0] == 200


def test_when_the_engine_fails_health_says_so_and_every_waiter_gets_the_error(llama):
    with serving(llama.folder) as server, ThreadPoolExecutor() as threads:
        with mock.patch.object(Runner, "launch_forward", side_effect=OSError("the card fell off")):
            server.engine.sleep()
            whole = threads.submit(server.complete, "a")
            streamed = threads.submit(lambda: list(server.chat(stream=True)))
            server.wait_for(waiting_samples=2)
            server.engine.wake()
            for waiter in whole, streamed:
                with pytest.raises(openai.APIError, match="the card fell off"):
                    waiter.result()
        for answer in server.ask("/health"), server.ask(COMPLETIONS, {"prompt": "a"}):
            status, error = refusal(answer)
            assert (status, error.message) == (503, "the engine has failed: the card fell off")


def test_a_port_that_is_taken_is_reported_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="in use"):
        command("serve", "./no-such-folder", "--port", taken.getsockname()[1])


@pytest.mark.slow
def test_the_command_listens_on_loopback_and_drains_on_sigterm(llama, quick_processes):
    with launched(llama.folder, *SMALL) as (client, process):
        server = Server(client.port)
        assert server.ask("/v1/models", authorization="")[0] == 401
        fields = {"max_tokens": 200, "n": 40, "extra_body": {"ignore_eos": True}}
        stream = server.complete("a", stream=True, **fields)
        process.send_signal(signal.SIGTERM)
        assert sum(chunk.choices[0].finish_reason == "length" for chunk in stream) == 40
        assert (process.wait(60), process.stderr.read()) == (0, "")


@pytest.mark.slow
def test_the_load_script_finds_nothing_wrong(llama, quick_processes):
    line = [sys.executable, "-m", "benchmarks.load_server", llama.folder, "--requests=1000"]
    report = subprocess.check_output(line, text=True, cwd=Path(__file__).parents[2])
    assert "900 right answers of 900" in report
