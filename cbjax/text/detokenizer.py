"""Turns tokens into text as they come, in whole characters."""

from collections.abc import Sequence

from cbjax.text.tokenizer import Tokenizer

UNFINISHED = "\N{REPLACEMENT CHARACTER}"
CHARACTER_BYTES = 4
PROMPT_CONTEXT = 16


class Detokenizer:
    """Decodes new tokens behind a few old ones, since a token's text can depend on its neighbours.

    The tokenizers library's `DecodeStream` will not do: it repeats a prompt that ends inside a
    character, raises on some invalid bytes, and cannot give up the text that it holds back.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], skip_special: bool) -> None:
        self._tokenizer, self._skip_special = tokenizer, skip_special
        self._context: list[int] = []  # The last tokens that ended on a whole character.
        self._context_text = ""
        self._pending: list[int] = []  # Those since.
        self._shown = 0  # Characters of the pending tokens that have been given out.
        self._prompts_share = ""

        tail = tokenizer.printable(prompt_ids[-PROMPT_CONTEXT:], skip_special)
        for token in tail[self._last_character_start(tail) :]:
            self.push([token])
        # Broken bytes that end the prompt are not output, unless the output completes them.
        self._prompts_share = self.flush()

    def push(self, token_ids: Sequence[int]) -> str:
        """The characters that these tokens complete."""
        new_ids = self._tokenizer.printable(token_ids, self._skip_special)
        if not new_ids:
            return ""
        text = self._decode(self._pending + new_ids)
        if len(new_ids) > 1 and UNFINISHED in text:  # One broken character may hide whole ones.
            return "".join(self.push([token]) for token in new_ids)

        self._pending += new_ids
        whole = text.rstrip(UNFINISHED)
        new = whole[self._shown :]
        self._shown += len(new)
        if whole == text:
            self._context, self._pending, self._shown = self._pending, [], 0
            self._context_text = self._tokenizer.decode(self._context)
        if new and self._prompts_share:
            new, self._prompts_share = new.removeprefix(self._prompts_share), ""
        return new

    def flush(self) -> str:
        """What is held back, as the tokenizer would decode it."""
        return self._decode(self._pending)[self._shown :].removeprefix(self._prompts_share)

    def _decode(self, ids: list[int]) -> str:
        text = self._tokenizer.decode(self._context + ids)
        if text.startswith(self._context_text):
            return text.removeprefix(self._context_text)
        # SentencePiece replaces a whole run of bytes if one is invalid, the context's included.
        return self._tokenizer.decode(ids)

    def _last_character_start(self, ids: list[int]) -> int:
        for start in reversed(range(len(ids))):
            for end in range(start + 1, start + 1 + CHARACTER_BYTES):
                if self._tokenizer.decode(ids[start:end])[:1] not in ("", UNFINISHED):
                    return start
        return 0
