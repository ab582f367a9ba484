"""The part of a transformers tokenizer that the engine uses."""

import copy
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")
DECODER_TYPE = re.compile(r'"type":"(\w+)"')
# With these, only whether a token comes first changes its text, and not which token it follows.
DECODERS_OF_SINGLE_TOKENS = {
    "ByteLevel",
    "Metaspace",
    "Sequence",
    "Replace",
    "ByteFallback",
    "Fuse",
    "Strip",
}
SANITIZE = "sanitize_control_tokens"  # transformers' option that keeps a user's text from markup.
NAMED_TOKENS = "bos_token", "eos_token", "pad_token", "unk_token"
SEPARATORS = "\n", ".", "0"  # Few tokens span the end of one of these and what follows.
# A byte-level vocabulary writes printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)).difference(_PRINTABLE))
BYTE_OF = {chr(x): x for x in _PRINTABLE} | {chr(256 + i): x for i, x in enumerate(_OTHERS)}


class Tokenizer:
    """A wrapper around a fast transformers tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise TypeError(
                "tokenizer must be a Hub id, a folder or a fast transformers tokenizer, "
                f"not {type(tokenizer).__name__}"
            )
        self._tokenizer, self._backend = tokenizer, tokenizer.backend_tokenizer
        added = tokenizer.added_tokens_decoder
        self.special_ids = {token.content: i for i, token in added.items() if token.special}
        self._can_sanitize = hasattr(tokenizer, SANITIZE)
        in_its_config = getattr(tokenizer, "init_kwargs", {}).get(SANITIZE, False)
        self.sanitizes_chats: bool = getattr(tokenizer, SANITIZE, in_its_config)
        self.eos_id: int | None = tokenizer.eos_token_id
        self._special = frozenset(self.special_ids.values())
        self._backend.no_truncation()
        self._backend.no_padding()
        self.size: int = max(self._backend.get_vocab().values()) + 1
        self.has_byte_fallback = self._backend.token_to_id("<0xFF>") is not None
        # One ordinary token. Behind it, any other decodes as it does in the middle of a text.
        ordinary = ([i] for i in range(self.size) if i not in added)
        self.plain_context = next((ids for ids in ordinary if self.decode(ids).isalnum()), [])
        self._fragments: dict[int, bytes] = {}
        self._added = frozenset(added)
        # The text of each token seen so far that is whole characters.
        self.whole_texts: dict[int, str] = {}
        decoder = self._backend.decoder
        parts = set(DECODER_TYPE.findall(decoder.__getstate__().decode())) if decoder else {""}
        self._decodes_each_alone = parts <= DECODERS_OF_SINGLE_TOKENS

    @functools.cached_property
    def users_copy(self) -> Any:
        """A copy of the transformers tokenizer, since a call can set options such as padding."""
        return copy.deepcopy(self._tokenizer)

    @property
    def class_name(self) -> str:
        return type(self._tokenizer).__name__

    @property
    def description(self) -> dict[str, Any]:
        """Its class, its named special tokens and its chat template. None of them is a path."""
        template = self._tokenizer.chat_template
        if isinstance(template, Mapping):
            template = template.get("default")
        special_tokens = {name: getattr(self._tokenizer, name) for name in NAMED_TOKENS}
        return {"tokenizer_class": self.class_name, "chat_template": template, **special_tokens}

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
    def skipped_ids(self) -> dict[str, int]:
        """The special tokens that `printable` can drop, by their text."""
        return {text: i for text, i in self.special_ids.items() if i in self._special}

    @functools.cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than this."""
        return max(map(len, self._backend.get_vocab()))

    @functools.cached_property
    def spellings(self) -> list[bytes]:
        """The bytes that each token adds to a text. An id that no token has adds none."""
        context = self.plain_context
        texts = self._backend.decode_batch([[*context, i] for i in range(self.size)], False)
        start = len(self.decode(context))
        fragments = (self.fragment(i) if REPLACEMENT in x else b"" for i, x in enumerate(texts))
        return [own or text[start:].encode() for own, text in zip(fragments, texts, strict=True)]

    def fragment(self, token: int) -> bytes:
        """The bytes of a token that has part of a character. For any other, they are empty."""
        if token not in self._fragments:
            self._fragments[token] = self._fragment(token)
        return self._fragments[token]

    def remember(self, token: int, text: str) -> None:
        """Adds to `whole_texts` what a token gave behind another, if it always gives that."""
        if self._decodes_each_alone and token not in self._added:
            self.whole_texts[token] = text

    def piece(self, token: int) -> str:
        """Returns a token as the vocabulary spells it. That is empty for an id with no token."""
        return self._backend.id_to_token(token) or ""

    def is_fallback_byte(self, token: int) -> bool:
        return bool(FALLBACK_BYTE.fullmatch(self.piece(token)))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    @functools.cached_property
    def added_around(self) -> tuple[list[int], list[int]]:
        """The special tokens that `encode` adds ahead of a text, and those behind it."""
        encoded = self._tokenizer("a", return_special_tokens_mask=True)
        ids = encoded["input_ids"]
        in_text = [i for i, is_added in enumerate(encoded["special_tokens_mask"]) if not is_added]
        return (ids[: in_text[0]], ids[in_text[-1] + 1 :]) if in_text else (ids, [])

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenizes text that follows other tokens, where SentencePiece must add no space."""
        alone = self.encode(text, add_special_tokens=False)
        if self.decode_after(self.plain_context, alone) == text:
            return alone
        for separator in SEPARATORS:
            ahead = self.encode(separator, add_special_tokens=False)
            both = self.encode(separator + text, add_special_tokens=False)
            if ahead and both[: len(ahead)] == ahead and len(both) > len(ahead):
                return both[len(ahead) :]
        return alone

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where each token of a string prompt starts."""
        encoded = self._tokenizer(
            text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
        )
        return [start for start, _ in encoded["offset_mapping"]]

    def render_chat(self, messages: Sequence[Any], options: Mapping[str, Any]) -> str:
        """The template's text, which holds all the special tokens that the model should get."""
        return self._apply_template(messages, options, tokenize=False)

    def encode_chat(
        self, messages: Sequence[Any], options: Mapping[str, Any], text: str
    ) -> list[int]:
        """Returns the ids of a chat whose `render_chat` is `text`, as transformers gives them."""
        sanitizes = options.get(SANITIZE)
        if not (self.sanitizes_chats if sanitizes is None else sanitizes):
            return self.encode(text, add_special_tokens=False)
        if not self._can_sanitize:
            raise ValueError(
                f"{SANITIZE} is set, and this release of transformers lacks it; upgrade "
                "transformers, or set it to false in chat_template_kwargs"
            )
        settings = {"tokenize": True, "return_dict": False, SANITIZE: True}
        return self._apply_template(messages, options, **settings)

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

    def decode_after(self, context: list[int], token_ids: list[int]) -> str:
        """The text that these tokens add to that of `context`."""
        return self.decode(context + token_ids)[len(self.decode(context)) :]

    def _apply_template(
        self, messages: Sequence[Any], options: Mapping[str, Any], **settings: Any
    ) -> Any:
        if not self.has_chat_template:
            raise ValueError("the tokenizer has no chat template; pass a string or token ids")
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        options.pop(SANITIZE, None)
        try:
            return self._tokenizer.apply_chat_template(list(messages), **settings, **options)
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template refused the messages: {error}") from error

    def _fragment(self, token: int) -> bytes:
        piece = self.piece(token)
        if REPLACEMENT not in self.decode([token]):
            return b""
        if fallback := FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        return bytes(map(BYTE_OF.__getitem__, piece)) if set(piece) <= BYTE_OF.keys() else b""
