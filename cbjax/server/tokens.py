"""Tokens as OpenAI's logprobs name them."""

import functools
from typing import Any

from cbjax.text.constraints import Grammars


class TokenNames:
    """llguidance knows each token's bytes, which a tokenizer's `decode` would mangle."""

    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self.bytes_of = functools.cache(self._bytes_of)

    def name(self, token: int) -> str:
        """Part of a character is spelt as OpenAI does, such as `bytes:\\xf0\\x9f`."""
        raw = self.bytes_of(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self.name(token), "bytes": list(self.bytes_of(token)), "logprob": logprob}

    def _bytes_of(self, token: int) -> bytes:
        return self._grammars.vocabulary.decode_bytes([token])
