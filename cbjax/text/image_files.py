"""Reads an image in any form that a user may give, with the pixels that transformers would get."""

from __future__ import annotations

import base64
import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cbjax.models.vision_config import VisionConfig

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 8192**2  # Before resizing. A small file can hold a huge image.
FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"  # Some of Pillow's others run programs.
ANIMATED_FORMATS = "PNG", "WEBP", "GIF"  # A JPEG's further frames are a camera's previews.
SOURCES = "a Pillow image, a path, bytes or a data: URL"
NO_VIDEO = "video is not supported; pass its frames as images"


def check_pillow() -> None:
    try:
        import PIL  # noqa: F401
    except ImportError:
        raise ImportError("images need Pillow; pip install 'cbjax[vision]'") from None


def data_url_bytes(url: str) -> bytes:
    """Returns what a `data:` URL holds. Nothing is ever fetched."""
    header, _, content = url.partition(",")
    header = header.lower()
    if header.startswith("data:video/"):
        raise ValueError(NO_VIDEO)
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise ValueError(
            "an image's URL must be a data: URL in base64, such as data:image/png;base64,...; "
            "no other is fetched"
        )
    try:
        return base64.b64decode("".join(content.split()), validate=True)
    except ValueError:
        raise ValueError("an image's data: URL is not valid base64") from None


def read_squares(source: object, config: VisionConfig, max_pixels: int | None) -> np.ndarray:
    """Returns an image's `PromptImage.squares`, or raises `ValueError`.

    As in transformers, a file's alpha channel is dropped, and a Pillow image is laid on white.
    So is an entry of `datasets`, which gives transformers a Pillow image.
    """
    check_pillow()
    from PIL import Image, ImageOps

    with _opened(source) as image:
        _check_header(image)
        with _decoding():
            upright = ImageOps.exif_transpose(image)
            if not isinstance(source, Image.Image | Mapping):
                upright = upright.convert("RGB")
            if upright.has_transparency_data:
                white = Image.new("RGBA", upright.size, "white")
                upright = Image.alpha_composite(white, upright.convert("RGBA"))
            colours = upright.convert("RGB")
    rows, columns = config.grid_for(colours.height, colours.width, max_pixels)
    side = config.token_side
    resized = colours.resize((columns * side, rows * side), config.preprocessing.resample)
    return np.asarray(resized).reshape(rows, side, columns, side, 3).swapaxes(1, 2).copy()


@contextlib.contextmanager
def _opened(source: object) -> Iterator[Image]:
    """Reads only an image's header. A user's Pillow image stays open."""
    from PIL import Image

    if isinstance(source, Image.Image):
        yield source
        return
    file = _file_of(source)
    with _decoding():
        image = Image.open(file, formats=FORMATS)
    with image:
        yield image


def _file_of(source: object) -> io.BytesIO | Path:
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path")
    if isinstance(source, str) and source.lower().startswith(("data:", "http://", "https://")):
        source = data_url_bytes(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"it must be {SOURCES}, not {type(source).__name__}")
    path = os.path.expanduser(source)
    if not os.path.isfile(path):
        raise ValueError(f"there is no file {path!r:.200}")
    return Path(path)


def _check_header(image: Image) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(
            f"it is {image.width} x {image.height} pixels, and may have from 1 to {MAX_PIXELS:,}"
        )
    with _decoding():
        is_animated = image.format in ANIMATED_FORMATS and getattr(image, "is_animated", False)
    if is_animated:
        raise ValueError(f"it is animated, and {NO_VIDEO}")


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    from PIL import Image

    try:
        yield
    except Image.DecompressionBombError:
        raise ValueError(f"it is far over the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise ValueError(f"it is damaged, or is not one of {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise errors of many types.
        raise ValueError(f"it is damaged or cannot be read: {error}") from error
