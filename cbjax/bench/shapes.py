"""The models that are timed: real ones, or the shapes of real ones with random weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.weights import declared_shapes, make_room_for
from cbjax.config import EngineConfig
from cbjax.models import families
from cbjax.models.config import FULL, SLIDING, DecoderConfig, LayerConfig
from cbjax.models.decoder import Decoder
from cbjax.models.protocol import named_weights, with_weights
from cbjax.parallel.meshes import choose_mesh
from cbjax.parallel.splits import shapes_on
from cbjax.utils.transformers_import import import_transformers
from cbjax_kernels import Packed, Packing, Weight
from cbjax_kernels.packed import MXFP4, packing_of, quantize

SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)


def _shape(family: str, *sizes: int) -> dict[str, Any]:
    fields = dict(zip(SIZES, sizes, strict=True))
    return {"model_type": family, "max_position_embeddings": 131072, **fields}


SHAPES = {
    "tiny": _shape("llama", 4096, 128, 384, 2, 4, 2, 32),  # To time the host, or try a command.
    "SmolLM2-135M": _shape("llama", 49152, 576, 1536, 30, 9, 3, 64)
    | {"max_position_embeddings": 8192, "tie_word_embeddings": True},
    "Qwen3-0.6B": _shape("qwen3", 151936, 1024, 3072, 28, 16, 8, 128)
    | {"max_position_embeddings": 40960, "tie_word_embeddings": True},
    "Llama-3.1-8B": _shape("llama", 128256, 4096, 14336, 32, 32, 8, 128),
    "Qwen3-30B-A3B": _shape("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 128)
    | {
        "max_position_embeddings": 40960,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "Qwen3.5-9B": _shape("qwen3_5_text", 248320, 4096, 12288, 32, 16, 4, 256)
    | {"max_position_embeddings": 262144},
    "gpt-oss-20b": _shape("gpt_oss", 201088, 2880, 2880, 24, 64, 8, 64)
    | {"num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}},
    "DeepSeek-V2-Lite": _shape("deepseek_v2", 102400, 2048, 10944, 27, 16, 16, 64)
    | {
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "n_routed_experts": 64,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408,
    },
    "Gemma 3 27B": _shape("gemma3_text", 262208, 5376, 21504, 62, 32, 16, 128)
    | {"sliding_window": 1024},
    "Gemma 4 31B": _shape("gemma4_text", 262144, 5376, 21504, 60, 32, 16, 256)
    | {
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "num_global_key_value_heads": 4,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    },
    "Gemma 4 E2B": _shape("gemma4_text", 262144, 1536, 6144, 35, 8, 1, 256)
    | {
        "sliding_window": 512,
        "layer_types": ([SLIDING] * 4 + [FULL]) * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
}
# Changes that make a shape small enough to try a script on any device.
TINY = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1}
TINY |= {"head_dim": 4}


def shape(name: str, **changes: Any) -> DecoderConfig:
    config = import_transformers().AutoConfig.for_model(**SHAPES[name] | changes)
    return families.decoder_config(config)


def random_model(
    model: DecoderConfig | Checkpoint,
    dtype: str,
    mesh: Mesh | None = None,
    quantization: str = "stored",
) -> Decoder:
    """A decoder with random weights, which lie in memory as `load_model` would lay them."""
    checkpoint = model if isinstance(model, Checkpoint) else Checkpoint(model)
    shapes = declared_shapes(checkpoint, dtype, quantization)
    packings = [packing_of(like) for like in named_weights(shapes).values()]

    def make() -> Decoder:
        floats = named_weights(Decoder(checkpoint.config, dtype, nnx.Rngs(0))).values()
        return with_weights(shapes, list(map(_packed, floats, packings)))

    make_room_for(shapes, mesh)
    if (mesh is None or mesh.size == 1) and not any(packings):
        return jax.block_until_ready(make())
    # Each device makes only its own part, and only packed, since it may have no room for more.
    shardings = jax.tree.map(lambda x: x.sharding, shapes_on(mesh or choose_mesh(None, 1), shapes))
    return jax.block_until_ready(jax.jit(make, out_shardings=shardings)())


def _packed(weight: jax.Array, packing: Packing | None) -> Weight:
    """Nothing quantizes to MXFP4, so that gets random bits of about the weight's size."""
    if packing != MXFP4:
        return quantize(weight, packing, weight.dtype) if packing else weight
    like, exponent = (
        Packed.abstract(weight.shape, MXFP4, weight.dtype),
        weight.shape[-1].bit_length(),
    )
    pairs = jax.random.bits(jax.random.key(0), like.values.shape, jnp.uint8)
    return Packed(pairs, jnp.full(like.scales.shape, 126 - exponent // 2, jnp.uint8))


@dataclasses.dataclass(frozen=True)
class Subject:
    """The model to time, described so that any process can build it.

    `model` is a name in `SHAPES`, a Hub id or a folder.
    """

    model: str
    random_weights: bool
    config_overrides: Mapping[str, Any]
    revision: str | None = None

    @property
    def is_random(self) -> bool:
        return self.random_weights or self.model in SHAPES

    def open(self) -> Checkpoint:
        if self.model in SHAPES:
            return Checkpoint.describe(SHAPES[self.model], self.config_overrides)
        return Checkpoint.open(self.model, self.revision, self.config_overrides)

    def open_for(self, config: EngineConfig) -> Checkpoint:
        """Opens the parts that such an engine loads. With random weights, any model generates."""
        checkpoint = self.open()
        if config.vision:
            checkpoint = checkpoint.with_vision()
        if not self.is_random:
            return checkpoint
        with_logits = dataclasses.replace(checkpoint.config, generates=True, classifier=None)
        return checkpoint.changed(config=with_logits)


def one_of_each_kind(model: DecoderConfig) -> DecoderConfig:
    """The model with only the first of each kind of layer."""
    kept: list[LayerConfig] = []
    for layer in model.layers:
        if layer.kv_from is not None:
            layer = dataclasses.replace(layer, kv_from=kept.index(model.layers[layer.kv_from]))
        if layer not in kept:
            kept.append(layer)
    return dataclasses.replace(model, layers=tuple(kept))


def text_vocabulary(model: DecoderConfig) -> int:
    """Returns how many ids a random prompt draws from, so that none is an image's placeholder."""
    return min(model.vocab_size, model.vision.image_token_id) if model.vision else model.vocab_size


def with_vocabulary(model: DecoderConfig, most: int) -> DecoderConfig:
    size, table = min(model.vocab_size, most), model.per_layer_table
    return dataclasses.replace(model, vocab_size=size, per_layer_table=table and (size, table[1]))
