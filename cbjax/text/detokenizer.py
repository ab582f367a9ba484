"""Turns tokens into text as they come, in whole characters."""

import codecs
import re
from collections.abc import Sequence

from cbjax.text.tokenizer import REPLACEMENT, Tokenizer

PROMPT_CONTEXT = 16
ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class Detokenizer:
    """An incremental decoder of one sample's tokens.

    It decodes new tokens behind the last one, since a token's text can depend on its neighbour.

    Tokens that are only parts of characters go through a UTF-8 decoder instead, which holds back
    three bytes at most. So the cost of a token does not depend on the text before it.

    The tokenizers library's `DecodeStream` will not do: it repeats a prompt that ends inside a
    character, raises on some invalid bytes, and cannot give up the text that it holds back.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], skip_special: bool) -> None:
        self._tokenizer, self._skip_special = tokenizer, skip_special
        self._context: list[int] = []
        # Byte fallback replaces each invalid byte, and a byte-level decoder each invalid sequence.
        errors = "surrogateescape" if tokenizer.has_byte_fallback else "replace"
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors)
        self._prompts_share = ""
        self._is_between_characters = False  # Behind some text, and with no bytes held back.

        self.push(prompt_ids[-PROMPT_CONTEXT:])
        # Broken bytes that end the prompt are not output, unless the output completes them.
        self._prompts_share = self.flush()

    def push(self, token_ids: Sequence[int]) -> str:
        """The characters that these tokens complete."""
        return "".join([self.known_text(token) or self._push_one(token) for token in token_ids])

    def known_text(self, token: int) -> str | None:
        """What pushing this token would return, if that is known and would change nothing."""
        return self._tokenizer.whole_texts.get(token) if self._is_between_characters else None

    def flush(self) -> str:
        """What is held back, as the tokenizer would decode it."""
        text = _replaced(self._held_bytes.decode(errors=self._utf8.errors))
        return text.removeprefix(self._prompts_share)

    @property
    def _held_bytes(self) -> bytes:
        return self._utf8.getstate()[0]

    def _push_one(self, token: int) -> str:
        tokenizer = self._tokenizer
        if not tokenizer.printable([token], self._skip_special):
            return ""
        if not self._held_bytes:
            text = tokenizer.decode_after(self._context, [token])
            if REPLACEMENT not in text:
                if self._is_between_characters:
                    tokenizer.remember(token, text)
                self._advance(token)
                self._is_between_characters = bool(text)
                return text
        self._is_between_characters = False
        text = self._push_bytes(token)
        if text:
            text, self._prompts_share = text.removeprefix(self._prompts_share), ""
        return text

    def _push_bytes(self, token: int) -> str:
        tokenizer = self._tokenizer
        data = tokenizer.fragment(token) or tokenizer.decode_after(self._context, [token]).encode()
        self._advance(token)
        return _replaced(self._utf8.decode(data))

    def _advance(self, token: int) -> None:
        self._context = (
            self._tokenizer.plain_context if self._tokenizer.fragment(token) else [token]
        )


def _replaced(text: str) -> str:
    return ESCAPED_BYTE.sub(REPLACEMENT, text)
