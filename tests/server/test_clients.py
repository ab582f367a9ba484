"""Agent frameworks at their defaults, each through a tool call and a structured answer.

The model's words are scripted, but a request fails unless its constraint allows each of them.
"""

import asyncio
import json
import re

import openai
import pydantic
import pytest

from benchmarks.serving import KEY, MODEL
from tests import vocabularies
from tests.server.serving import serving
from tests.tiny import Tiny

pytestmark = pytest.mark.slow

QUESTION = "When is high tide in the red sea?"


class Place(pydantic.BaseModel):
    sea: str


class Tide(pydantic.BaseModel):
    """When the tide is high."""

    hour: int


def high_tide(place: Place) -> str:
    """Looks up the hour of high tide."""
    return f"at {len(place.sea) + 4} sharp"


EXPECTED = Tide(hour=7)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def reply_to(prompt):
    """It knows the hour only from the tool. Some frameworks take the answer as a call too."""
    result = re.search(r"\[tool\].*at (\d+) sharp", prompt)
    if not result:
        return "<think>I should look.</think>\n\n" + call("high_tide", place={"sea": "red"})
    answer = {"hour": int(result[1])}
    final = re.search(r"\((final_result|Tide)\)", prompt)
    return "<think>Now I know.</think>\n\n" + (
        call(final[1], **answer) if final else json.dumps(answer)
    )


@pytest.fixture(scope="module")
def roomy_server(tmp_path_factory):
    model = Tiny(tmp_path_factory.mktemp("roomy"), "llama", max_position_embeddings=1024)
    with serving(model.folder, vocabularies.tokenizer_that_calls()) as server:
        yield server


@pytest.fixture(autouse=True)
def scripted(roomy_server, monkeypatch):
    """The clients find the server as users have them do, and report to nobody else."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{roomy_server.port}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.delenv("OPENAI_API_BASE", raising=False)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for name in "LANGSMITH", "LANGCHAIN":
        monkeypatch.setenv(f"{name}_TRACING", "false")
        monkeypatch.setenv(f"{name}_TRACING_V2", "false")
    monkeypatch.setenv("LOGFIRE_SEND_TO_LOGFIRE", "false")
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    with roomy_server.saying(reply_to):
        yield


TOOL = openai.pydantic_function_tool(pydantic.create_model("high_tide", place=(Place, ...)))


def test_openai_through_chat_completions():
    messages = [{"role": "user", "content": QUESTION}]
    fields = {"model": MODEL, "messages": messages, "tools": [TOOL], "response_format": Tide}
    with openai.OpenAI() as client:
        message = client.chat.completions.parse(**fields).choices[0].message
        (made,) = message.tool_calls
        result = high_tide(made.function.parsed_arguments.place)
        messages += message, {"role": "tool", "tool_call_id": made.id, "content": result}
        with client.chat.completions.stream(**fields) as stream:
            assert stream.get_final_completion().choices[0].message.parsed == EXPECTED


def test_openai_through_responses():
    items = [{"role": "user", "content": QUESTION}]
    fields = {"model": MODEL, "input": items, "tools": [TOOL], "text_format": Tide}
    with openai.OpenAI() as client:
        items += client.responses.parse(**fields).output
        result = high_tide(items[-1].parsed_arguments.place)
        items += [{"type": "function_call_output", "call_id": items[-1].call_id, "output": result}]
        with client.responses.stream(**fields) as stream:
            assert stream.get_final_response().output_parsed == EXPECTED


def test_the_agents_sdk():
    agents = pytest.importorskip("agents", reason="needs openai-agents")
    agents.set_tracing_disabled(True)
    agents.set_trace_processors([])
    tools = [agents.function_tool(high_tide)]
    # Without the prefix, it would read the "org/" of the model's name as that of a provider.
    fields = {"model": f"openai/{MODEL}", "tools": tools, "output_type": Tide}
    agent = agents.Agent("tides", instructions="Be brief.", **fields)

    async def check_both_ways():
        streamed = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in streamed.stream_events():
            pass
        whole = await agents.Runner.run(agent, QUESTION)
        assert whole.final_output == streamed.final_output == EXPECTED

    with asyncio.Runner() as loop:  # The SDK keeps its connections, which belong to one loop.
        loop.run(check_both_ways())
        agents.set_default_openai_api("chat_completions")
        loop.run(check_both_ways())


@pytest.mark.parametrize("provider", ["openai", "openai-chat"])
@pytest.mark.parametrize("is_native", [False, True])
def test_pydantic_ai(provider, is_native):
    pydantic_ai = pytest.importorskip("pydantic_ai", reason="needs pydantic-ai-slim[openai]")
    output = pydantic_ai.NativeOutput(Tide) if is_native else Tide

    def high_tide_at(place: Place, is_today: bool = True) -> str:
        """With one parameter, the model's fields would be the tool's own."""
        return high_tide(place)

    tools = [pydantic_ai.Tool(high_tide_at, name="high_tide")]
    agent = pydantic_ai.Agent(f"{provider}:{MODEL}", tools=tools, output_type=output)

    async def both_ways():
        async with agent, agent.run_stream(QUESTION) as streamed:
            return [await streamed.get_output(), (await agent.run(QUESTION)).output]

    assert asyncio.run(both_ways()) == [EXPECTED] * 2


@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}], ids=["chat", "responses"])
def test_langchain(options):
    agents = pytest.importorskip("langchain.agents", reason="needs langchain")
    model = pytest.importorskip("langchain_openai").ChatOpenAI(model=MODEL, **options)
    question = {"messages": [{"role": "user", "content": QUESTION}]}
    for response_format in Tide, agents.structured_output.ProviderStrategy(Tide):
        agent = agents.create_agent(model, [high_tide], response_format=response_format)
        assert agent.invoke(question)["structured_response"] == EXPECTED
        *_, (_, last) = agent.stream(question, stream_mode=["messages", "values"])
        assert last["structured_response"] == EXPECTED
