"""Tiny checkpoints with a vision tower, and what transformers computes for chats with images."""

import io
import json

import numpy as np
import torch
import transformers
from PIL import Image

from tests import vocabularies
from tests.tiny import EXPERTS, QWEN_3_5, QWEN_3_5_EXPERTS, SHAPE, Tiny

MARKERS = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}" + "".join(MARKERS) + "{% else %}"
    "{{ part.text }}{% endif %}{% endfor %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TOWER = {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_heads": 2,
    "patch_size": 4,
    "num_position_embeddings": 25,
    "out_hidden_size": SHAPE["hidden_size"],
}
PROCESSOR = {
    "patch_size": 4,
    "size": {"shortest_edge": 4 * 8**2, "longest_edge": 80 * 8**2},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.2, 0.25],
}
ROPE = {"rope_type": "default", "rope_theta": 90.0, "mrope_section": [5, 2, 1]}
VL = {"head_dim": 16, "num_hidden_layers": 3, "rope_parameters": ROPE}
HALF_ROPE = {"rope_parameters": QWEN_3_5["rope_parameters"] | {"mrope_section": [2, 1, 1]}}
TEXT_MODELS = {
    "qwen3_vl": VL,
    "qwen3_vl_moe": VL | EXPERTS | {"moe_intermediate_size": 16},
    "qwen3_5": QWEN_3_5 | HALF_ROPE,
    "qwen3_5_moe": QWEN_3_5_EXPERTS | HALF_ROPE,
}


def picture(seed, width=40, height=24):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def as_file(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def chat(*items):
    """One message of texts and Pillow images."""
    parts = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x}
        for x in items
    ]
    return [{"role": "user", "content": parts}]


class TinyVision(Tiny):
    def __init__(self, folder, family, seed=0):
        tokenizer = vocabularies.byte_level()
        tokenizer.add_special_tokens({"extra_special_tokens": list(MARKERS)})
        tokenizer.chat_template = TEMPLATE
        self.placeholder = tokenizer.convert_tokens_to_ids(MARKERS[1])
        deepstack = {"deepstack_visual_indexes": [0, 1]} if "_vl" in family else {}
        super().__init__(
            folder,
            family,
            seed,
            text_config=SHAPE | TEXT_MODELS[family],
            vision_config=TOWER | deepstack,
            image_token_id=self.placeholder,
        )
        tokenizer.save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
        self.tokenizer = tokenizer
        self.processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)

    def inputs(self, messages):
        """Returns a chat's ids and pixels, as transformers' whole processor makes them."""
        parts = [x for m in messages if isinstance(m["content"], list) for x in m["content"]]
        images = [part["image"] for part in parts if part["type"] == "image"]
        pixels = dict(self.processor(images, return_tensors="pt")) if images else {}
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        first, *others = text.split(MARKERS[1])
        for grid, other in zip(pixels.get("image_grid_thw", ()), others, strict=True):
            first += MARKERS[1] * (int(grid.prod()) // 4) + other
        return self.tokenizer.encode(first, add_special_tokens=False), pixels

    def output_logprobs(self, messages, output, model=None):
        """Returns a tensor with the logprobs of an output's tokens after a chat."""
        prompt, pixels = self.inputs(messages)
        ids = torch.tensor([prompt + output])
        is_image = ids == self.placeholder
        assert not is_image[0, len(prompt) :].any(), "transformers takes no sampled placeholder"
        logits = (model or self.model)(ids, mm_token_type_ids=is_image.int(), **pixels).logits[0]
        return logits[len(prompt) - 1 : -1].log_softmax(1)[range(len(output)), output]

    def check(self, chats, completions, model=None):
        assert completions
        for done in completions:
            messages = chats[done.prompt_index]
            assert done.prompt_ids == self.inputs(messages)[0]
            with torch.no_grad():
                expected = self.output_logprobs(messages, done.token_ids, model)
            np.testing.assert_allclose(done.logprobs, expected, atol=1e-3)

    @property
    def sampling(self):
        return {
            "max_new_tokens": 6,
            "ignore_eos": True,
            "temperature": 1.0,
            "seed": 0,
            "logprobs": 0,
            "logit_bias": {self.placeholder: -100},
        }
