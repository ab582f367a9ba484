"""Puts the images of a record's `image` or `images` column into its chat."""

from collections.abc import Iterator
from typing import Any

from cbjax.jobs.conversations import Message, from_text, with_bytes
from cbjax.text.content_parts import is_image, parts_of, source_of

MARKER = "<image>"  # As in the data sets of verl and LLaMA-Factory.


def read_images(value: Any) -> list[object]:
    """Reads a column's value: one image or a list, each a path or as `datasets` stores it."""
    if value is None or value == "":
        return []
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = from_text("images", value)  # A list in a cell of a CSV file.
    images = value if isinstance(value, list) else [value]
    return [with_bytes(_unwrapped(image)) for image in images]


def _unwrapped(image: Any) -> object:
    """verl has each image as `{"image": path}`."""
    return (source_of(image) or image) if isinstance(image, dict) and "image" in image else image


def with_images(messages: list[Message], images: list[object]) -> list[Message]:
    """Gives the images, in order, to the parts that lack one, or else to the markers in the text.

    If there are neither, the images go ahead of the first user's text.
    """
    if not _count_gaps(messages):
        messages = list(map(_with_gaps_for_markers, messages))
    if not _count_gaps(messages):
        messages = _with_leading_gaps(messages, len(images))
    gaps = _count_gaps(messages)
    if gaps != len(images):
        raise ValueError(f"it has {len(images)} images, and its chat has places for {gaps}")
    remaining = iter(images)
    return [_filled(message, remaining) for message in messages]


def _is_gap(part: Any) -> bool:
    return is_image(part) and source_of(part) is None


def _count_gaps(messages: list[Message]) -> int:
    return sum(_is_gap(part) for message in messages for part in parts_of(message))


def _as_parts(message: Message) -> list[Any]:
    content = message.get("content")
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _with_gaps_for_markers(message: Message) -> Message:
    content = message.get("content")
    if not (isinstance(content, str) and MARKER in content):
        return message
    first, *others = content.split(MARKER)
    parts = [{"type": "text", "text": first}]
    for text in others:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    return message | {"content": parts}


def _with_leading_gaps(messages: list[Message], count: int) -> list[Message]:
    if any(is_image(part) for message in messages for part in parts_of(message)):
        raise ValueError("it has images both in its chat and in a column; keep one")
    for index, message in enumerate(messages):
        if message.get("role") == "user":
            content = [{"type": "image"}] * count + _as_parts(message)
            return [*messages[:index], message | {"content": content}, *messages[index + 1 :]]
    return messages


def _filled(message: Message, images: Iterator[object]) -> Message:
    if not (parts := parts_of(message)):
        return message
    content = [{"type": "image", "image": next(images)} if _is_gap(x) else x for x in parts]
    return message | {"content": content}
