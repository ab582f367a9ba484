"""Reads a message's content when it is a list of texts and images."""

import itertools
from collections.abc import Mapping, Sequence

from cbjax.text.arrangements import PART_SEPARATOR, Message
from cbjax.text.image_files import NO_VIDEO, SOURCES
from cbjax.utils.checks import plain

IMAGE = {"type": "image"}  # All that a template gets to see of one.
IMAGE_TYPES = "image", "image_url"
SOURCE_KEYS = "image", "path", "url", "image_url"  # As in transformers.


def has_images(prompt: object) -> bool:
    """Says whether a prompt, which has yet to be checked, is a chat with an image in it."""
    prompt = plain(prompt)
    if not (isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping)):
        return False
    return any(is_image(part) for message in prompt for part in parts_of(message))


def is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def parts_of(message: object) -> Sequence[object]:
    """Returns a message's parts, of which one with plain text has none."""
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def source_of(part: Mapping[str, object]) -> object:
    """Returns the image in a part, or None."""
    source = next((part[key] for key in SOURCE_KEYS if part.get(key) is not None), None)
    return source.get("url", source) if isinstance(source, Mapping) else source


def image_sources(messages: Sequence[Message]) -> list[object]:
    """Returns a chat's images as the user gave them, in order."""
    sources = []
    for index, message in enumerate(messages):
        for part in parts_of(message):
            if isinstance(part, Mapping) and is_image(part):
                sources.append(source_of(part))
                if sources[-1] is None:
                    raise ValueError(f"an image in message {index} needs 'image': {SOURCES}")
    return sources


def as_content(parts: Sequence[object]) -> str | list[dict[str, object]]:
    """Makes a message's content of texts and images. Each part that is no string is an image."""
    content: list[dict[str, object]] = []
    for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            content.append({"type": "text", "text": PART_SEPARATOR.join(map(str, run))})
        else:
            content += [{"type": "image", "image": image} for image in run]
    return content if any(map(is_image, content)) else PART_SEPARATOR.join(map(str, parts))


def for_template(index: int, message: Message) -> Message:
    """Returns a message with checked parts. Texts alone are joined, which suits any template."""
    if not (isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)):
        return message
    parts = [_checked(index, part) for part in message["content"]]
    content = parts if IMAGE in parts else "".join(part["text"] for part in parts)
    return {**message, "content": content}


def _checked(index: int, part: object) -> dict[str, str]:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "video" | "video_url"}:
            raise ValueError(f"message {index}: {NO_VIDEO}")
    if is_image(part):
        return IMAGE
    raise ValueError(
        f"the 'content' of message {index} must be a string, or parts of type text and image, "
        f"not {part!r:.60}"
    )
