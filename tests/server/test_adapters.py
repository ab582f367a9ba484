"""Named adapters as the server's models."""

from types import SimpleNamespace

import numpy as np
import openai
import pytest

from benchmarks.serving import MODEL
from tests.checkpoints.test_adapters import IDS
from tests.checkpoints.test_published_adapters import last_hidden, published
from tests.helpers import command
from tests.server.serving import serving
from tests.vocabularies import tokenizer_that_calls

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.slow
def test_a_client_names_an_adapter_as_its_model(llama, tmp_path):
    references = {MODEL: llama, "tuned": published(llama, tmp_path, target_modules="all-linear")}
    with serving(llama.folder, tokenizer_that_calls(), max_adapters=1) as server:
        client = server.client
        server.engine.add_adapter("tuned", tmp_path)
        assert [model.id for model in client.models.list()] == list(references)
        assert client.models.retrieve("tuned").parent == MODEL
        replies = set()
        for name, reference in references.items():
            scored = client.completions.create(
                model=name, prompt=IDS, max_tokens=0, echo=True, logprobs=0
            )
            expected = reference.logprobs(IDS)[range(len(IDS) - 1), IDS[1:]]
            found = scored.choices[0].logprobs.token_logprobs[1:]
            np.testing.assert_allclose(found, expected, atol=1e-3)
            messages = [{"role": "user", "content": "hi"}]
            greedy = {"model": name, "temperature": 0}
            chat = client.chat.completions.create(messages=messages, max_tokens=16, **greedy)
            response = client.responses.create(input="hi", max_output_tokens=16, **greedy)
            embedded = client.embeddings.create(
                model=name, input=[IDS], extra_body={"normalize": False}
            )
            np.testing.assert_allclose(
                embedded.data[0].embedding, last_hidden(reference), atol=1e-3
            )
            body = {
                "model": name,
                "token_ids": IDS,
                "sampling_params": {"temperature": 0, "max_tokens": 5},
            }
            sampled = client.post(
                f"http://127.0.0.1:{server.port}/inference/v1/generate", body=body, cast_to=object
            )
            new_ids = sampled["choices"][0]["token_ids"]
            reference.check_greedy(
                [SimpleNamespace(prompt_ids=IDS, token_ids=new_ids, prompt_index=0)], [5]
            )
            assert scored.model == chat.model == response.model == embedded.model == name
            assert chat.choices[0].message.content == response.output_text
            replies.add(response.output_text)
        assert len(replies) == 2
        server.engine.remove_adapter("tuned")
        with pytest.raises(openai.NotFoundError, match="'tuned' is not served here"):
            client.completions.create(model="tuned", prompt=IDS)
        server.engine.add_adapter(MODEL, tmp_path)
        with pytest.raises(openai.BadRequestError, match="both the served model and an adapter"):
            client.completions.create(model=MODEL, prompt=IDS)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--adapter=folder"], "give NAME=PATH"),
        (["--adapter=a=first", "--adapter=a=second"], "names 'a' twice"),
        (["--adapter=a=first", "--served-model-name=a"], "the served model's name"),
    ],
)
def test_a_bad_flag_is_refused_before_the_load(llama, flags, message):
    with pytest.raises(ValueError, match=message):
        command("serve", llama.folder, *flags)
