"""Tokens to text, piece by piece."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cbjax import SamplingParams
from cbjax.text.output import OutputText
from cbjax.text.tokenizer import Tokenizer
from tests import vocabularies

BYTE_LEVEL, SENTENCEPIECE = vocabularies.byte_level(), vocabularies.sentencepiece()
each_tokenizer = pytest.mark.parametrize(
    "tokenizer", [BYTE_LEVEL, SENTENCEPIECE], ids=["byte-level", "sentencepiece"]
)


def stream(tokenizer, ids, prompt_length, **fields):
    """The pieces of text, token by token, and the whole text."""
    output = OutputText(Tokenizer(tokenizer), ids[:prompt_length], SamplingParams(**fields))
    pieces = []
    for end in range(prompt_length + 1, len(ids) + 1):
        output.read(ids, end)
        pieces.append(output.take_new())
    text = output.close(ids, len(ids))
    pieces.append(output.take_new())
    assert "".join(pieces) == text
    return pieces, text


@each_tokenizer
@pytest.mark.parametrize("text", ["a 🦩🦩 a€b", "ab 日本語の文字列です。a 🙂", "a\ufffd a\ufffdb"])
def test_a_character_split_at_every_byte_and_across_the_prompt(tokenizer, text):
    encoded = tokenizer(text, return_offsets_mapping=True)
    ids = encoded.input_ids
    for split in range(1, len(ids)):
        # The output starts with the first character that the prompt does not hold whole.
        start = encoded.offset_mapping[split][0]
        _, streamed = stream(tokenizer, ids, split)
        at_once = OutputText(Tokenizer(tokenizer), ids[:split], SamplingParams()).close(
            ids, len(ids)
        )
        assert streamed == at_once
        assert streamed == text[start:] or (text[start], streamed) == ("\ufffd", text[start + 1 :])


@given(st.lists(st.integers(0, 270), max_size=30), st.booleans())
def test_any_tokens_stream_to_what_the_tokenizer_decodes(output, skip):
    _, text = stream(BYTE_LEVEL, [*BYTE_LEVEL.encode("ab"), *output], 3, skip_special_tokens=skip)
    assert text == BYTE_LEVEL.decode(output, skip_special_tokens=skip)


def test_invalid_fallback_bytes_lose_no_later_text():
    ids = SENTENCEPIECE.convert_tokens_to_ids(["a", "<0xC3>", "<0xA9>", "<0xC3>", "b", "▁a"])
    _, text = stream(SENTENCEPIECE, ids, 1)
    assert text == "é\ufffdb a"


@each_tokenizer
@pytest.mark.parametrize(("prompt", "output"), [("a\n", "你好"), ("a", "\n😀😀"), ("a😀", "😀")])
def test_output_cut_inside_a_character_keeps_the_whole_ones(tokenizer, prompt, output):
    ids, split = tokenizer.encode(prompt + output)[:-1], len(tokenizer.encode(prompt))
    _, streamed = stream(tokenizer, ids, split)
    at_once = OutputText(Tokenizer(tokenizer), ids[:split], SamplingParams()).close(ids, len(ids))
    assert at_once == streamed
    assert streamed.rstrip("\ufffd") == output[:-1]
    assert 0 < streamed.count("\ufffd") < len(output[-1].encode())


def test_a_space_survives_a_skipped_or_unknown_token_before_it():
    a, space_a = SENTENCEPIECE.convert_tokens_to_ids(["a", "▁a"])
    ids = [a, vocabularies.EOS, space_a, len(SENTENCEPIECE) + 5, space_a]
    assert stream(SENTENCEPIECE, ids, 1)[1] == " a a"


def test_a_stop_string_is_never_shown_in_part_and_a_near_miss_is_released():
    pieces, _ = stream(BYTE_LEVEL, BYTE_LEVEL.encode("xENxENDy"), 1, stop="END")
    assert pieces == ["x", "", "", "ENx", "", "", "", "", ""]
    assert stream(BYTE_LEVEL, BYTE_LEVEL.encode("xEN"), 1, stop="END")[0] == ["x", "", "", "EN"]


def test_a_stop_string_counts_only_after_the_minimum_length():
    ids = BYTE_LEVEL.encode("a.b.c.d")
    assert stream(BYTE_LEVEL, ids, 1, stop=".", min_new_tokens=3)[1] == "a.b"


@given(st.text("ab", max_size=20), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_to_be_complete(text, stops):
    prefixes = (text[:end] for end in range(len(text) + 1))
    cut = next((prefix for prefix in prefixes if prefix.endswith(tuple(stops))), text)
    ids = BYTE_LEVEL.encode(text)
    assert stream(BYTE_LEVEL, ids, 1, stop=stops, include_stop_in_text=True)[1] == cut
    assert not any(stop in stream(BYTE_LEVEL, ids, 1, stop=stops)[1] for stop in stops)
