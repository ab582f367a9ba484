"""`Engine.score`, against transformers."""

from unittest import mock

import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing

from cbjax.text.tokenizer import Tokenizer
from tests import vocabularies
from tests.helpers import random_prompts
from tests.tiny import QWEN_3_5, Tiny

CONTEXT, *CHOICES = random_prompts([200, 3, 1, 9, 5], seed=5)


def check(scores, contexts, reference):
    for score, context in zip(scores, contexts, strict=True):
        rows = reference.logprobs(context + score.token_ids)[len(context) - 1 : -1]
        np.testing.assert_allclose(
            score.logprobs, rows[range(len(rows)), score.token_ids], atol=1e-3
        )
        assert score.is_greedy == (rows.argmax(axis=1).tolist() == score.token_ids)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_choices_compute_their_context_once(llama, prefix_cache):
    greedy = [int(llama.logits(CONTEXT)[-1].argmax())]
    choices = [*CHOICES, greedy, [*greedy, 3]]
    with llama.engine(prefix_cache=prefix_cache) as engine:
        scores = engine.score([CONTEXT] * 6, choices)
        # Each computes the page with the context's last token, whose logits it needs.
        assert engine.stats().computed_tokens == 196 + sum(4 + len(x) - 1 for x in choices)
    assert [x.token_ids for x in scores] == choices
    assert [x.is_greedy for x in scores[-2:]] == [True, False]
    check(scores, [CONTEXT] * 6, llama)


def test_a_recurrent_model_has_the_right_values(tmp_path):
    tiny = Tiny(tmp_path, "qwen3_5_text", **QWEN_3_5)
    with tiny.engine() as engine:
        check(engine.score([CONTEXT[:50]] * 4, CHOICES), [CONTEXT[:50]] * 4, tiny)
        assert engine.stats().cached_prompt_tokens == 3 * 48


def test_texts_and_chats(llama, engine):
    chat, tokenizer = [{"role": "user", "content": "hi"}], llama.tokenizer
    scores = engine.score(["one two", chat, [5, 6]], [" three", "hello", "four"])
    opened = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    check(scores, [tokenizer.encode("one two"), opened, [5, 6]], llama)
    assert [tokenizer.decode(x.token_ids) for x in scores] == [" three", "hello", "four"]


def test_a_token_that_spans_both_texts_is_scored(engine):
    encode = {"a ": [7, 8], "a b": [7, 9], "b": [10]}
    with mock.patch.object(Tokenizer, "encode", lambda self, text, **_: encode[text]):
        (score,) = engine.score(["a "], ["b"])
    assert score == engine.score([[vocabularies.BOS, 7]], [[9]])[0]


@pytest.mark.parametrize(
    ("contexts", "continuations", "message"),
    [
        (["a"], ["b", "c"], "1 contexts for 2 continuations"),
        (["a", []], ["b", "c"], "pair 1: its context is empty"),
        (["a"], [""], "pair 0: its continuation is empty"),
        ([CONTEXT], [CONTEXT], "pair 0: its 400 tokens exceed the limit of 256"),
        (["a"], [[{"role": "assistant", "content": "b"}]], "must be a string or token ids"),
    ],
)
def test_bad_pairs_are_refused(engine, contexts, continuations, message):
    with pytest.raises(ValueError, match=message):
        engine.score(contexts, continuations)


def test_only_a_continuations_own_tokens_are_scored(llama):
    """The tokenizer puts a space ahead of a text, and an EOS behind it."""
    tokenizer = vocabularies.sentencepiece()
    special = [("<s>", vocabularies.BOS), ("</s>", vocabularies.EOS)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A </s>", None, special)
    ids = tokenizer.encode("b\n")[:-1]
    with llama.engine(tokenizer=tokenizer) as engine:
        scores = engine.score(["b\n", ids, "b\n", ids], ["a", "a", " a", " a"])
    tokens = [tokenizer.convert_ids_to_tokens(score.token_ids) for score in scores]
    assert tokens == [["a"], ["a"], ["▁a"], ["▁a"]]
    check(scores, [ids] * 4, llama)
