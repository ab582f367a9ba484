"""`create_app`, and the routes that trainers use: token ids in and out, and embeddings."""

import asyncio
import json
import os
import subprocess
from pathlib import Path

import httpx2
import numpy as np
import pytest
from starlette.testclient import TestClient

import cbjax
from benchmarks.serving import KEY, MODEL
from cbjax.server import create_app
from tests.engine.test_pooling import embeddings
from tests.helpers import random_prompts
from tests.server.serving import QUEUE, running
from tests.tiny import ENGINE

GENERATE = "/inference/v1/generate"
SAMPLING = {"max_tokens": 6, "ignore_eos": True, "seed": 1, "logprobs": 2}
VERIFIERS = Path(__file__).parents[2] / ".venv-verifiers" / "bin" / "python"


def answer_to(server, path, body=None):
    status, text = server.ask(path, body)
    assert status == 200, text
    return json.loads(text)


def check_logprobs(reference, prompt, ids, logprobs):
    expected = reference.logprobs(prompt + ids)[len(prompt) - 1 : -1]
    assert logprobs == pytest.approx(expected[range(len(ids)), ids], abs=1e-3)


def check_choice(reference, prompt, choice):
    ids, content = choice["token_ids"], choice["logprobs"]["content"]
    assert [(x["token"], x["token_id"]) for x in content] == [(f"token_id:{x}", x) for x in ids]
    check_logprobs(reference, prompt, ids, [x["logprob"] for x in content])


def test_token_ids_go_in_and_come_out_whole_or_streamed(llama, server):
    (prompt,) = random_prompts([9])
    body = {"token_ids": prompt, "sampling_params": SAMPLING | {"n": 2, "prompt_logprobs": 0}}
    answer = answer_to(server, GENERATE, body | {"model": MODEL, "return_token_ids": True})
    assert answer["request_id"]
    assert (answer["prompt_token_ids"], len(answer["prompt_logprobs"])) == (prompt, 9)
    assert [(x["index"], x["finish_reason"]) for x in answer["choices"]] == [
        (0, "length"),
        (1, "length"),
    ]
    for choice in answer["choices"]:
        check_choice(llama, prompt, choice)
        assert [len(x["top_logprobs"]) for x in choice["logprobs"]["content"]] == [2] * 6

    _, text = server.ask(GENERATE, body | {"sampling_params": SAMPLING, "stream": True})
    *chunks, end = text.replace("data: ", "").split("\n\n")[:-1]
    streamed = [x for chunk in chunks for x in json.loads(chunk)["choices"][0]["token_ids"]]
    assert (streamed, end) == (answer["choices"][0]["token_ids"], "[DONE]")


@pytest.mark.parametrize("path", [GENERATE, "/v1/completions"])
def test_requests_share_pages_only_under_one_salt(server, path):
    (prompt,) = random_prompts([13], seed=len(path))
    body = {"token_ids": prompt, "sampling_params": {"max_tokens": 1}}
    if path != GENERATE:
        body = {"prompt": prompt, "max_tokens": 1}
    answers = [answer_to(server, path, body | {"cache_salt": x}) for x in ("a", None, "b", "a")]
    assert [x["usage"]["prompt_tokens_details"]["cached_tokens"] for x in answers] == [0, 0, 0, 12]


def test_the_tokenizer_is_the_one_that_prompts_get(llama, server):
    tokenizer = server.tokenizer
    text = "é 🦩 " * 100  # Longer than the model's limit.
    answer = answer_to(server, "/tokenize", {"prompt": text, "return_token_strs": True})
    ids = tokenizer.encode(text)
    assert (answer["tokens"], answer["count"], answer["max_model_len"]) == (ids, len(ids), 256)
    assert answer["token_strs"] == tokenizer.convert_ids_to_tokens(ids)
    bare = answer_to(server, "/tokenize", {"prompt": text, "add_special_tokens": False})
    assert bare["tokens"] == ids[1:]
    assert answer_to(server, "/detokenize", {"tokens": ids}) == {"prompt": "<s>" + text}

    chat = {"messages": [{"role": "user", "content": "hi"}]}
    chat["tools"] = [{"type": "function", "function": {"name": "sum"}}]
    expected = tokenizer.apply_chat_template(
        chat["messages"], chat["tools"], add_generation_prompt=True, return_dict=False
    )
    assert answer_to(server, "/tokenize", chat)["tokens"] == expected
    info = answer_to(server, "/tokenizer_info")
    assert (info["eos_token"], info["chat_template"]) == ("</s>", tokenizer.chat_template)
    assert str(llama.folder) not in json.dumps(info)


def test_embeddings_have_unit_length_in_both_encodings(llama, server):
    prompts = random_prompts([3, 40])
    expected = embeddings(llama.model, prompts)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    for options in {}, {"encoding_format": "float", "dimensions": 48}:  # The default is base64.
        answer = server.client.embeddings.create(model=MODEL, input=prompts, **options)
        np.testing.assert_allclose([x.embedding for x in answer.data], expected, atol=1e-4)
        assert answer.usage.total_tokens == 43
    body = {"input": "hi", "pooling": "mean", "normalize": False}
    (item,) = answer_to(server, "/v1/embeddings", body)["data"]
    (mean,) = embeddings(llama.model, [server.tokenizer.encode("hi")], "mean")
    np.testing.assert_allclose(item["embedding"], mean, atol=1e-3)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (GENERATE, {}, "token_ids is required"),
        (GENERATE, {"token_ids": []}, "it is empty"),
        (GENERATE, {"token_ids": ["a"]}, "token_ids[0] must be"),
        (GENERATE, {"token_ids": [272]}, "outside the vocabulary"),
        (GENERATE, {"token_ids": [5] * 256}, "leave no room"),
        (GENERATE, {"token_ids": [5], "priority": 3}, "priority is not supported"),
        (GENERATE, {"token_ids": [5], "features": {}}, "features is not supported"),
        (GENERATE, {"token_ids": [5], "cache_salt": "a" * 1025}, "at most 1,024 characters"),
        (GENERATE, {"token_ids": [5], "sampling_params": {"x": 1}}, "sampling_params.x is not"),
        (GENERATE, {"token_ids": [5], "sampling_params": {"top_p": 2}}, "top_p must be"),
        (GENERATE, {"token_ids": [5], "sampling_params": {"n": QUEUE + 1}}, "split it"),
        ("/tokenize", {"prompt": [5]}, "prompt must be"),
        ("/tokenize", {"prompt": "a" * (2**22 + 1)}, "at most 4,194,304 characters"),
        ("/detokenize", {"tokens": [-1]}, "outside the vocabulary"),
        ("/v1/embeddings", {"input": ["a"] * (QUEUE + 1)}, "split it"),
        ("/v1/embeddings", {"input": "a", "dimensions": 8}, "the model's 48"),
        ("/v1/embeddings", {"input": "a", "stream": True}, "stream is not supported"),
        ("/v1/embeddings", {"input": [5] * 257}, "exceed the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_bodies_are_refused(server, path, body, message):
    status, text = server.ask(path, body)
    assert status == 400
    assert message in json.loads(text)["error"]["message"]


def test_every_new_route_needs_the_key_and_the_models_name(server):
    bodies = {
        GENERATE: {"token_ids": [5]},
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [5]},
        "/v1/embeddings": {"input": "a"},
    }
    assert server.ask("/tokenizer_info", authorization="")[0] == 401
    for path, body in bodies.items():
        assert server.ask(path, body, authorization="")[0] == 401
        assert server.ask(path, body | {"model": "other"})[0] == 404


def test_clients_sample_the_policy_that_a_trainer_updates(llama, trained, engine):
    (prompt,) = random_prompts([9])
    body = {"token_ids": prompt, "sampling_params": SAMPLING}

    async def train():
        async with cbjax.AsyncEngine(llama.folder, **ENGINE) as live:
            routes = create_app(live, name=MODEL)
            transport = httpx2.ASGITransport(routes)
            client = httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1:8000")
            for version, reference in (0, llama), (5, trained):
                (choice,) = (await client.post(GENERATE, json=body)).json()["choices"]
                check_choice(reference, prompt, choice)
                assert choice["weight_versions"] == [version]
                await live.update_weights(trained.folder, keep_kv=True, version=5)

            await live.sleep()
            waiting = asyncio.create_task(client.post(GENERATE, json=body))
            while not (await live.stats()).waiting:
                await asyncio.sleep(0.01)
            await live.cancel_all()
            assert (await waiting).json()["error"]["code"] == "cancelled"

            for headers in {"host": "site.example"}, {"origin": "https://site.example"}:
                assert (await client.get("/tokenizer_info", headers=headers)).status_code == 403
            assert TestClient(routes, "http://node7:8000").get("/health").status_code == 200
            with pytest.raises(ValueError, match="api_key must be"):
                create_app(live, name=MODEL, api_key="")
        assert (await client.get("/health")).status_code == 503

    asyncio.run(train())
    with pytest.raises(TypeError, match="takes an AsyncEngine, not Engine"):
        create_app(engine, name=MODEL)


@pytest.mark.slow
@pytest.mark.skipif(not VERIFIERS.exists(), reason="needs verifiers in .venv-verifiers")
def test_the_training_client_of_verifiers_at_its_defaults(llama, tmp_path):
    name = str(llama.folder)  # The client loads its tokenizer by the model's name.
    live = cbjax.AsyncEngine(llama.folder, **ENGINE)
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    script = Path(__file__).with_name("verifiers_client.py")
    try:
        with running(create_app(live, name=name, api_key=KEY)) as port:
            line = [VERIFIERS, "-P", script, f"http://127.0.0.1:{port}/v1", name]
            output = subprocess.check_output(line, env=environment | {"PRIME_API_KEY": KEY})
    finally:
        asyncio.run(live.close())
    turns = json.loads(output.splitlines()[-1])
    assert len(turns) == 2
    for turn in turns:
        assert "Name a bird." in llama.tokenizer.decode(turn["prompt_ids"])
        assert turn["finish_reason"] in ("stop", "length")
        assert turn["completion_ids"]
        check_logprobs(
            llama, turn["prompt_ids"], turn["completion_ids"], turn["completion_logprobs"]
        )
