"""Times 8 samples each of 8 images on a cut-down Qwen3-VL, beside transformers, in float32."""

import argparse
import tempfile
import time
from collections.abc import Callable

import torch
import transformers
from PIL import Image

import cbjax
from tests import vocabularies
from tests.pictures import MARKERS, TEMPLATE, chat, picture

IMAGES = 8
SAMPLES = 8
TEXT = {
    "vocab_size": 16384,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
TOWER = {
    "depth": 3,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_heads": 8,
    "out_hidden_size": TEXT["hidden_size"],
    "deepstack_visual_indexes": [1],
}
QUESTION = "What is in this picture?"

Way = Callable[[list[Image.Image]], object]


class Peer:
    """A random checkpoint, and transformers' ways to sample from it."""

    def __init__(self, folder: str, new_tokens: int) -> None:
        self.new_tokens = new_tokens
        self.tokenizer = vocabularies.byte_level()
        self.tokenizer.add_special_tokens({"extra_special_tokens": list(MARKERS)})
        self.tokenizer.chat_template = TEMPLATE
        self.placeholder = self.tokenizer.convert_tokens_to_ids(MARKERS[1])
        config = transformers.Qwen3VLConfig(
            text_config=TEXT, vision_config=TOWER, image_token_id=self.placeholder
        )
        self.model = transformers.AutoModelForImageTextToText.from_config(config).eval()
        self.processor = transformers.Qwen2VLImageProcessorPil(patch_size=16)
        for part in self.model, self.tokenizer, self.processor:
            part.save_pretrained(folder)

    def generate(self, images: list[Image.Image]) -> None:
        self.model.generate(
            **self._inputs(images),
            do_sample=True,
            top_k=0,
            num_return_sequences=SAMPLES,
            max_new_tokens=self.new_tokens,
        )

    @torch.inference_mode()
    def with_copied_cache(self, images: list[Image.Image]) -> None:
        """A loop by hand, which computes each prompt once."""
        result = self.model(**self._inputs(images), use_cache=True, logits_to_keep=1)
        cache = result.past_key_values
        cache.batch_repeat_interleave(SAMPLES)
        ids = result.logits[:, -1].softmax(1).multinomial(SAMPLES, True).reshape(-1, 1)
        for _ in range(self.new_tokens - 1):
            ids = self.model(ids, past_key_values=cache).logits[:, -1].softmax(1).multinomial(1)

    def _inputs(self, images: list[Image.Image]) -> dict[str, torch.Tensor]:
        pixels = self.processor(images, return_tensors="pt")
        text = self.tokenizer.apply_chat_template(
            chat(images[0], QUESTION), tokenize=False, add_generation_prompt=True
        )
        text = text.replace(MARKERS[1], MARKERS[1] * int(pixels["image_grid_thw"][0].prod() // 4))
        ids = torch.tensor([self.tokenizer.encode(text, add_special_tokens=False)] * len(images))
        return {"input_ids": ids, "mm_token_type_ids": (ids == self.placeholder).int(), **pixels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=448, help="of an image, in pixels")
    parser.add_argument("--new-tokens", type=int, default=32)
    arguments = parser.parse_args()
    seeds = iter(range(1000))

    def seconds(way: Way) -> float:
        """Times a way on new images, so that nothing is cached."""
        images = [picture(next(seeds), arguments.side, arguments.side) for _ in range(IMAGES)]
        start = time.perf_counter()
        way(images)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        peer = Peer(folder, arguments.new_tokens)
        with cbjax.Engine(folder, vision=True, dtype="float32", max_model_len=2048) as engine:

            def ours(images: list[Image.Image]) -> None:
                chats = [chat(image, QUESTION) for image in images]
                options = {"max_new_tokens": arguments.new_tokens, "ignore_eos": True}
                engine.generate(chats, n=SAMPLES, temperature=1.0, progress=False, **options)

            seconds(ours)  # It compiles.
            cbjax_seconds = min(seconds(ours) for _ in range(2))
    print(f"cbjax: {cbjax_seconds:.2f} s")
    ways = [("loop with a copied cache", peer.with_copied_cache, 2), ("generate", peer.generate, 1)]
    for name, way, runs in ways:
        taken = min(seconds(way) for _ in range(runs))
        print(f"transformers, {name}: {taken:.2f} s, {taken / cbjax_seconds:.2f} times as long")


if __name__ == "__main__":
    main()
