"""Gives each of a prompt's images its tokens, in place of the template's one placeholder."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.vision_settings import takes_images
from cbjax.config import EngineConfig
from cbjax.images import PromptImage
from cbjax.models.vision_config import VisionConfig
from cbjax.text.content_parts import has_images, image_sources
from cbjax.text.image_files import read_squares
from cbjax.text.prompts import Prompt, TooLongError


class EncodedPrompt(NamedTuple):
    """A prompt's token ids, and the images that some of those stand for."""

    token_ids: list[int]
    images: tuple[PromptImage, ...] = ()


@dataclasses.dataclass(frozen=True)
class ImagePrompts:
    """The reader of images for one engine, whose requests have at most `max_len` tokens."""

    checkpoint: Checkpoint
    config: EngineConfig
    max_len: int
    length_limit: str

    def sources_in(self, prompt: Prompt) -> list[object]:
        """Returns a prompt's images, unread. It refuses any if the engine takes none."""
        if not has_images(prompt):
            return []
        self._tower()
        return image_sources(prompt)  # type: ignore[arg-type]

    def expanded(self, ids: list[int], sources: Sequence[object]) -> EncodedPrompt:
        """Reads the images, and repeats each one's placeholder for each of its tokens."""
        if not self.config.vision:
            return EncodedPrompt(ids)
        tower = self._tower()
        places = [index for index, token in enumerate(ids) if token == tower.image_token_id]
        _check_placeholders(len(places), len(sources), tower)
        expanded: list[int] = []
        images = []
        num_copied = 0
        for number, (place, source) in enumerate(zip(places, sources, strict=True)):
            expanded += ids[num_copied:place]
            num_copied = place + 1
            try:
                squares = read_squares(source, tower, self.config.max_image_pixels)
            except ValueError as error:
                raise ValueError(f"image {number}: {error}") from error
            images.append(PromptImage(len(expanded), squares))
            expanded += [tower.image_token_id] * images[-1].tokens
            if len(expanded) > self.max_len:
                raise TooLongError(
                    f"image {number} has {images[-1].tokens} tokens, which take it past the limit "
                    f"of {self.max_len}; lower max_image_pixels, or {self.length_limit}"
                )
        return EncodedPrompt(expanded + ids[num_copied:], tuple(images))

    def check_placed(self, ids: list[int], images: Sequence[PromptImage]) -> None:
        """Checks a completion's images, which may come from another engine or have been edited."""
        for number, image in enumerate(images):
            tower = self._tower()
            has_its_tokens = ids[image.start : image.end] == [tower.image_token_id] * image.tokens
            if not has_its_tokens or image.squares.shape[2] != tower.token_side:
                raise ValueError(f"its image {number} does not fit its prompt_ids and this model")
            if image.tokens > tower.most_tokens(self.config.max_image_pixels):
                raise ValueError(f"its image {number} is too large; raise max_image_pixels")

    def _tower(self) -> VisionConfig:
        tower = self.checkpoint.config.vision
        if self.config.vision and tower:
            return tower
        if tower or takes_images(self.checkpoint.settings):
            raise ValueError(
                "it has an image, and the engine was built without vision; pass vision=True "
                "to Engine and to any load_model, or --vision to the command"
            )
        raise ValueError(
            f"it has an image, and cbjax has no vision for {self.checkpoint.name}; "
            "only Qwen3.5 and Qwen3-VL take images"
        )


def _check_placeholders(placeholders: int, images: int, tower: VisionConfig) -> None:
    if placeholders > images:
        raise ValueError(
            f"it spells an image's placeholder, token {tower.image_token_id}, where there is no "
            "image; remove that, and pass each image as a part of a message"
        )
    if placeholders < images:
        raise ValueError(f"the model's chat template shows {placeholders} of its {images} images")
