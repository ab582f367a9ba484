"""Tokens as OpenAI's logprobs name them."""

import copy
from typing import Any, Self

from cbjax.text.tokenizer import Tokenizer


class TokenNames:
    """The tokens' names. Each is unique, since `/v1/completions` uses names as keys.

    A name is the token's text. Part of a character is spelt as OpenAI does, such as
    `bytes:\xf0\x9f`, and so is a token whose text another has. If that is taken too, or the token
    has no text, the name is like `token_id:7`.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._spellings = tokenizer.spellings + [b""] * (vocab_size - tokenizer.size)
        self._names = [""] * len(self._spellings)
        self._uses_ids = False
        taken = set()
        for token in sorted(range(len(self._names)), key=tokenizer.is_fallback_byte):
            name = _as_text(self._spellings[token])
            if name in taken:
                name = _as_bytes(self._spellings[token])
            if name in taken or not name:
                name = f"token_id:{token}"
            self._names[token] = name
            taken.add(name)

    def by_id(self) -> Self:
        """A copy that names every token like `token_id:7`."""
        other = copy.copy(self)
        other._uses_ids = True
        return other

    def name(self, token: int) -> str:
        return f"token_id:{token}" if self._uses_ids else self._names[token]

    def entry(self, token: int, logprob: float) -> dict[str, Any]:
        """For a chat, whose logprobs are a list, and so may have one text twice."""
        spelling = self._spellings[token]
        text = self.name(token) if self._uses_ids else _as_text(spelling)
        return {"token": text, "bytes": list(spelling), "logprob": logprob}


def _as_text(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return _as_bytes(spelling)


def _as_bytes(spelling: bytes) -> str:
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
