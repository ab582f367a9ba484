"""A model's tokens as bytes, in the forms that constraints look them up in."""

import bisect
import functools
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cbjax.text.tokenizer import Tokenizer

BLANKS = b" \t\r\n"


class Vocabulary:
    """A model's tokens as the bytes that its tokenizer decodes them to.

    llguidance can read a tokenizer's JSON itself, but it knows only two kinds of decoder, and
    takes every added token for a special one.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Sequence[int]) -> None:
        import llguidance

        self.spellings = tokenizer.spellings + [b""] * (vocab_size - len(tokenizer.spellings))
        self.eos_ids = eos_ids
        self._special = {*tokenizer.skipped_ids.values(), *eos_ids}
        self.trie = llguidance.LLTokenizer(self._for_llguidance(), eos_token=list(eos_ids))

    def text_of(self, token_ids: Iterable[int]) -> bytes:
        return b"".join(self.spellings[i] for i in token_ids if i not in self.eos_ids)

    def starting_with(self, prefix: bytes) -> Iterator[int]:
        return _starting_with(self._sorted, prefix)

    def starting_after_blanks_with(self, prefix: bytes) -> Iterator[int]:
        return _starting_with(self._sorted_without_blanks, prefix)

    @functools.cached_property
    def _sorted(self) -> list[tuple[bytes, int]]:
        return sorted((x, i) for i, x in enumerate(self.spellings) if i not in self._special)

    @functools.cached_property
    def _sorted_without_blanks(self) -> list[tuple[bytes, int]]:
        return sorted((spelling.lstrip(BLANKS), token) for spelling, token in self._sorted)

    def _for_llguidance(self) -> Any:
        import llguidance

        class Tokens(types.SimpleNamespace):
            def __call__(self, text: bytes) -> list[int]:
                raise NotImplementedError("only forced text is tokenized, and none is forced")

        return llguidance.TokenizerWrapper(
            Tokens(
                tokens=self.spellings,
                special_token_ids=sorted(self._special),
                eos_token_id=self.eos_ids[0],
                bos_token_id=None,
            )
        )


def _starting_with(entries: list[tuple[bytes, int]], prefix: bytes) -> Iterator[int]:
    for index in range(bisect.bisect_left(entries, (prefix, -1)), len(entries)):
        spelling, token = entries[index]
        if not spelling.startswith(prefix):
            return
        yield token
