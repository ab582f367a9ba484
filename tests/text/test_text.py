"""Tokens to text, piece by piece."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cbjax import SamplingParams
from cbjax.text.output_text import OutputText
from cbjax.text.stops import Stops
from cbjax.text.tokenizer import Tokenizer
from tests import vocabularies

BYTE_LEVEL, SENTENCEPIECE = vocabularies.byte_level(), vocabularies.sentencepiece()
each_tokenizer = pytest.mark.parametrize(
    "tokenizer", [BYTE_LEVEL, SENTENCEPIECE], ids=["byte-level", "sentencepiece"]
)


def output_text(tokenizer, prompt_ids, **fields):
    ours, params = Tokenizer(tokenizer), SamplingParams(**fields)
    stops = Stops(params.stop, ours.skipped_ids if params.skip_special_tokens else {})
    return OutputText(ours, prompt_ids, params, stops)


def stream(tokenizer, ids, prompt_length, **fields):
    """The pieces of text, token by token, and the whole text."""
    output = output_text(tokenizer, ids[:prompt_length], **fields)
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
        at_once = output_text(tokenizer, ids[:split]).close(ids, len(ids))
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
    at_once = output_text(tokenizer, ids[:split]).close(ids, len(ids))
    assert at_once == streamed
    assert streamed.rstrip("\ufffd") == output[:-1]
    assert 0 < streamed.count("\ufffd") < len(output[-1].encode())


@each_tokenizer
@pytest.mark.parametrize("unit", [b"\xe2", b"\xe2\x82", b"\x80\xf0", "\ufffd".encode()])
def test_output_that_keeps_ending_in_a_broken_character_costs_no_more_a_token(tokenizer, unit):
    spellings = Tokenizer(tokenizer).spellings
    output = [spellings.index(bytes([byte])) for byte in unit] * 300
    with mock.patch.object(Tokenizer, "decode", autospec=True, side_effect=Tokenizer.decode) as spy:
        _, text = stream(tokenizer, [*tokenizer.encode("a"), *output], 2)
    assert text == tokenizer.decode(output)
    assert max(len(call.args[1]) for call in spy.call_args_list) <= 2


@each_tokenizer
def test_each_tokens_bytes_add_up_to_the_text(tokenizer):
    text, spellings = "".join(map(chr, range(0x250))) + " a 🦩 日本", Tokenizer(tokenizer).spellings
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(spellings[i] for i in ids).lstrip(b" ") == text.encode()


def test_a_space_survives_a_skipped_or_unknown_token_before_it():
    a, space_a = SENTENCEPIECE.convert_tokens_to_ids(["a", "▁a"])
    ids = [a, vocabularies.EOS, space_a, len(SENTENCEPIECE) + 5, space_a]
    assert stream(SENTENCEPIECE, ids, 1)[1] == " a a"


def test_a_stop_string_is_never_shown_in_part_and_a_near_miss_is_released():
    pieces, _ = stream(BYTE_LEVEL, BYTE_LEVEL.encode("xENxENDy"), 1, stop="END")
    assert pieces == ["x", "", "", "ENx", "", "", "", "", ""]
    assert stream(BYTE_LEVEL, BYTE_LEVEL.encode("xEN"), 1, stop="END")[0] == ["x", "", "", "EN"]


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("stop", ["<s>user", "</s>\n", ".<s>user\n</s>"])
def test_a_stop_string_may_have_special_tokens_in_it(stop, skip):
    text = "a<s>b</s>c.<s>user\n</s>\nmore"
    before, ids = text.partition(stop)[0], BYTE_LEVEL.encode(text)
    shown = before.replace("<s>", "").replace("</s>", "") if skip else before
    for include in False, True:
        fields = {"stop": stop, "skip_special_tokens": skip, "include_stop_in_text": include}
        assert stream(BYTE_LEVEL, ids, 1, **fields)[1] == shown + stop * include


def test_text_that_spells_a_special_token_stays_text():
    ids = BYTE_LEVEL.encode("<s>a<s>b", split_special_tokens=True)
    assert stream(BYTE_LEVEL, ids, 1, stop="<s>b")[1] == "<s>a"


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
