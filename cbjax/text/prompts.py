"""Tells the three forms of a prompt apart, and turns each into token ids."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from cbjax.text.arrangements import Message
from cbjax.text.chats import render_chat
from cbjax.text.tokenizer import Tokenizer
from cbjax.utils.checks import plain

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Any  # Or an array of token ids.

FORMS = "a string, token ids or a list of chat messages"


class TooLongError(ValueError):
    """A prompt does not fit the length limit."""


def split_prompts(prompts: Any) -> list[Prompt]:
    """A lone string, a flat list of ids or one conversation is one prompt."""
    prompts = plain(prompts)
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    is_one = items and isinstance(plain(items[0]), int | float | Mapping)
    return [items] if is_one else items


def as_user_message(prompt: Prompt, tokenizer: Tokenizer | None) -> Prompt:
    """What a string means on the command line. An empty one stays as it is, to be refused."""
    if isinstance(prompt, str) and prompt and tokenizer and tokenizer.has_chat_template:
        return [{"role": "user", "content": prompt}]
    return prompt


def encode_prompt(
    prompt: Prompt,
    tokenizer: Tokenizer | None,
    chat_options: Mapping[str, Any],
    max_tokens: int,
    add_special_tokens: bool | None = None,
) -> list[int]:
    """Text that cannot possibly fit in `max_tokens` is refused without tokenizing it.

    By default the tokenizer adds its special tokens to a string, and not to a chat, which has them.
    """
    prompt = plain(prompt)
    if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
        raise ValueError(f"it must be {FORMS}, not {type(prompt).__name__}")
    if not prompt:
        return []
    is_chat = isinstance(prompt[0], Mapping)
    for name in "tools", "documents":
        if chat_options.get(name) and not is_chat:
            raise ValueError(f"only a chat template can show {name}; pass a list of messages")
    if not isinstance(prompt, str) and not is_chat:
        return [_token_id(item) for item in prompt]

    if tokenizer is None:
        raise ValueError("the model has no tokenizer; pass token ids, or Engine(tokenizer=...)")
    if isinstance(prompt, str):
        _check_text(prompt, tokenizer, max_tokens)
        return tokenizer.encode(prompt, add_special_tokens=add_special_tokens is not False)
    chat = render_chat(cast(Sequence[Message], prompt), tokenizer, chat_options)
    _check_text(chat.text, tokenizer, max_tokens)
    ahead, behind = tokenizer.added_around if add_special_tokens else ([], [])
    return ahead + tokenizer.encode_chat(*chat) + behind


def _check_text(text: str, tokenizer: Tokenizer, max_tokens: int) -> None:
    if len(text) > max_tokens and len(text) > max_tokens * tokenizer.longest_token:
        raise TooLongError(
            f"its {len(text)} characters are far over {max_tokens} tokens; shorten it"
        )
    text.encode()  # A lone surrogate gets a clear error here, and an obscure one from tokenizers.


def _token_id(value: Any) -> int:
    value = value if type(value) is int else plain(value)
    if type(value) is not int:
        raise ValueError(f"it must be {FORMS}, but holds {value!r:.60}")
    return value
