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
        self._window: list[int] = []
        self._settled = 0  # Tokens of the window that end on a whole character.
        self._shown = 0  # Characters of the window's text that have been given out.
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
        self._window += new_ids
        text = self._tokenizer.decode(self._window)
        whole = text.rstrip(UNFINISHED)
        new = whole[self._shown :]
        if whole == text:
            self._window = self._window[self._settled :]
            self._settled = len(self._window)
            self._shown = len(self._tokenizer.decode(self._window))
        else:
            self._shown += len(new)
        if new and self._prompts_share:
            new, self._prompts_share = new.removeprefix(self._prompts_share), ""
        return new

    def flush(self) -> str:
        """What is held back, as the tokenizer would decode it."""
        return self._tokenizer.decode(self._window)[self._shown :].removeprefix(self._prompts_share)

    def _last_character_start(self, ids: list[int]) -> int:
        for start in reversed(range(len(ids))):
            for end in range(start + 1, start + 1 + CHARACTER_BYTES):
                if self._tokenizer.decode(ids[start:end])[:1] not in ("", UNFINISHED):
                    return start
        return 0
