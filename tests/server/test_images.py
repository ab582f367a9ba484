"""Images on the routes for chats."""

import base64

import numpy as np
import openai
import pytest
import torch

from tests.pictures import TinyVision, as_file, chat, picture
from tests.server.serving import serving

pytestmark = pytest.mark.slow


def data_url(file, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(file).decode()}"


def for_chat(url):
    image = {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}
    return [{"role": "user", "content": [image, {"type": "text", "text": "What is it?"}]}]


def for_responses(url):
    image = {"type": "input_image", "image_url": url, "detail": "auto"}
    return [{"role": "user", "content": [image, {"type": "input_text", "text": "What is it?"}]}]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TinyVision(tmp_path_factory.mktemp("vision"), "qwen3_vl")


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny.folder, tiny.tokenizer, vision=True) as server:
        yield server


def test_both_routes_take_data_urls(tiny, server):
    url = data_url(as_file(picture(0)))
    options = {"temperature": 0, "extra_body": {"return_token_ids": True}}
    answer = server.chat(for_chat(url), max_tokens=6, logprobs=True, **options)
    (choice,) = answer.choices
    with torch.no_grad():
        expected = tiny.output_logprobs(chat(picture(0), "What is it?"), choice.token_ids)
    np.testing.assert_allclose([x.logprob for x in choice.logprobs.content], expected, atol=1e-3)

    response = server.respond(for_responses(url), max_output_tokens=6, temperature=0)
    assert response.usage.input_tokens == answer.usage.prompt_tokens
    assert response.usage.input_tokens_details.cached_tokens > answer.usage.prompt_tokens - 5
    assert response.output_text == choice.message.content


def test_no_url_is_fetched_no_path_is_opened_and_the_server_goes_on(server, tmp_path):
    path = tmp_path / "picture.png"
    picture(0).save(path)
    refusals = {
        str(path): "no other is fetched",
        path.as_uri(): "no other is fetched",
        f"http://127.0.0.1:{server.port}/health": "no other is fetched",
        data_url(str(path).encode()): "is not one of JPEG",
        data_url(as_file(picture(0))[:200]): "it is damaged",
        data_url(b"film", "video/mp4"): "video is not supported",
    }
    for url, message in refusals.items():
        with pytest.raises(openai.BadRequestError, match=message):
            server.chat(for_chat(url))
        with pytest.raises(openai.BadRequestError, match=message):
            server.respond(for_responses(url))
    for part in {"type": "image", "image": str(path)}, {"type": "video_url", "video_url": {}}:
        with pytest.raises(openai.BadRequestError, match=f"not '{part['type']}'"):
            server.chat([{"role": "user", "content": [part]}])
    assert server.chat(max_tokens=1).usage.completion_tokens == 1
