"""The part of a transformers tokenizer that the engine uses."""

import copy
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from cbjax._transformers import import_transformers
from cbjax.checkpoints.files import Files

VOCABULARY_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"


class Tokenizer:
    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise TypeError(
                "tokenizer must be a Hub id, a folder or a fast transformers tokenizer, "
                f"not {type(tokenizer).__name__}"
            )
        self._tokenizer, self._backend = tokenizer, tokenizer.backend_tokenizer
        added = tokenizer.added_tokens_decoder
        self.special_ids = {token.content: i for i, token in added.items() if token.special}
        self.eos_id: int | None = tokenizer.eos_token_id
        self._special = frozenset(self.special_ids.values())

    @classmethod
    def given(cls, source: Any) -> Self:
        """From a user's transformers tokenizer, or the Hub id or folder of one."""
        if not isinstance(source, str | os.PathLike):
            return cls(source)
        if (tokenizer := cls.load(Files.find(source))) is None:
            raise FileNotFoundError(f"{source} has none of {', '.join(VOCABULARY_FILES)}")
        return tokenizer

    @classmethod
    def load(cls, files: Files, settings: Any = None) -> Self | None:
        # Without a vocabulary, transformers would build an empty tokenizer and not complain.
        if not any((files.folder / name).exists() for name in VOCABULARY_FILES):
            return None
        auto_tokenizer = import_transformers().AutoTokenizer
        try:
            tokenizer = auto_tokenizer.from_pretrained(
                files.folder, config=settings, trust_remote_code=False
            )
            if not tokenizer.chat_template:  # A multimodal checkpoint may leave it to a processor.
                processor = files.read_json("chat_template.json") or {}
                tokenizer.chat_template = processor.get("chat_template")
            return cls(tokenizer)
        except Exception as error:  # The tokenizers library raises plain `Exception`.
            raise ValueError(f"{files.name}: the tokenizer's files do not load: {error}") from error

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @property
    def chat_template(self) -> str:
        """Its source, or that of all of them, to search."""
        return str(self._tokenizer.chat_template or "")

    @property
    def response_fields(self) -> dict[str, Any]:
        """The parts of a reply, if the tokenizer has a response template."""
        return (getattr(self._tokenizer, "response_template", None) or {}).get("fields", {})

    @property
    def size(self) -> int:
        return max(self._backend.get_vocab().values()) + 1

    @functools.cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""
        return max(map(len, self._backend.get_vocab()))

    def to_json(self) -> str:
        return self._backend.to_str()

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def offsets(self, text: str) -> list[int]:
        """Where each token of a string prompt starts."""
        encoded = self._tokenizer(text, return_offsets_mapping=True, verbose=False)
        return [start for start, _ in encoded["offset_mapping"]]

    def render_chat(self, messages: Sequence[Any], options: Mapping[str, Any]) -> str:
        """The template's text, which holds all the special tokens that the model should get."""
        if not self.has_chat_template:
            raise ValueError("the tokenizer has no chat template; pass a string or token ids")
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        try:
            return self._tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template refused the messages: {error}") from error

    def printing(self, token_ids: Iterable[int]) -> Self:
        """A copy that never skips these special tokens."""
        other = copy.copy(self)
        other._special = self._special.difference(token_ids)
        return other

    def printable(self, token_ids: Iterable[int], skip_special: bool) -> list[int]:
        """Drops special tokens if asked to, and the ids with which a model pads its vocabulary."""
        skipped = self._special if skip_special else ()
        known = self._backend.id_to_token
        return [i for i in token_ids if i not in skipped and known(i) is not None]

    def decode(self, token_ids: list[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=False)
