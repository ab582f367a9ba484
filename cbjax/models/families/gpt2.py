"""GPT-2: learned positions, LayerNorm, an MLP with no gate, and different tensor names."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cbjax.models.config import DecoderConfig, LayerConfig, Storage, activation_named
from cbjax_kernels import AttentionSpec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

STORAGE = Storage(
    roots=("transformer.", ""),
    renames=(
        ("embed_tokens", "wte"),
        ("embed_positions", "wpe"),
        ("layers", "h"),
        ("input_layernorm", "ln_1"),
        ("self_attn", "attn"),
        ("qkv_proj", "c_attn"),
        ("o_proj", "c_proj"),
        ("post_attention_layernorm", "ln_2"),
        ("up_proj", "c_fc"),
        ("down_proj", "c_proj"),
        ("norm", "ln_f"),
    ),
    stacked_qkv=True,
    transposed=True,
    idle=r"\.attn\.(masked_)?bias$",  # Causal masks.
)


def decoder_config(config: PreTrainedConfig) -> DecoderConfig:
    if config.add_cross_attention:
        raise ValueError("add_cross_attention is set, so this model needs an encoder")
    heads = config.n_head
    hidden = config.n_embd
    if hidden % heads:
        raise ValueError(f"n_embd ({hidden}) is not a multiple of n_head ({heads})")

    head_dim = hidden // heads

    def layer(index: int) -> LayerConfig:
        scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        attention = AttentionSpec(heads, 1, head_dim, scale)
        return LayerConfig(attention, rotary=None, mlp_size=config.n_inner or 4 * hidden)

    return DecoderConfig(
        vocab_size=config.vocab_size,
        hidden_size=hidden,
        layers=tuple(map(layer, range(config.n_layer))),
        max_positions=config.n_positions,
        norm_eps=config.layer_norm_epsilon,
        tied_head=config.tie_word_embeddings,
        activation=activation_named(config.activation_function),
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        mlp_gate=False,
        layer_norm=True,
        learned_positions=True,
        storage=STORAGE,
    )
