"""Every family against transformers, with settings that are not the defaults."""

import json

import numpy as np
import pytest
import safetensors
import torch

import cbjax
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.planning.footprint import kv_layout
from tests.helpers import (
    QUICK_OPTIONS,
    command,
    dense_logits,
    exactly,
    random_prompts,
    runner_of,
)
from tests.tiny import (
    ALL_CHOSEN,
    DEEPSEEK_V3,
    ENGINE,
    EXPERTS,
    GEMMA_4,
    GEMMA_4_EXPERTS,
    GPT_OSS,
    QWEN_3_5,
    QWEN_3_5_EXPERTS,
    SHAPE,
    Reference,
    Tiny,
    check_bfloat16_error,
    check_same_tensors,
    edit_json,
    stored_tensors,
)

OLD_LENGTH = {"original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}
LLAMA3 = OLD_LENGTH | {
    "rope_type": "llama3",
    "rope_theta": 300.0,
    "factor": 8.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 6.0,
}
YARN = OLD_LENGTH | {"rope_type": "yarn", "rope_theta": 200.0, "factor": 4.0}
WINDOWS = {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1}
GEMMA = {
    "head_dim": 16,
    "sliding_window": 10,
    "query_pre_attn_scalar": 9,
    "final_logit_softcapping": 5.0,
    "tie_word_embeddings": False,
}

PHI_3 = {
    "pad_token_id": 0,
    "sliding_window": 41,
    "original_max_position_embeddings": 128,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 90.0,
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 128,
        "short_factor": [1.0, 1.2, 1.5],
        "long_factor": [1.3, 2.0, 5.0],
    },
}
GLM_4 = {
    "head_dim": 16,
    "attention_bias": True,
    "use_qk_norm": True,
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "n_shared_experts": 2,
    "routed_scaling_factor": 2.5,
}

FAMILIES = {
    "llama": {
        "head_dim": 20,
        "attention_bias": True,
        "mlp_bias": True,
        "rms_norm_eps": 0.01,
        "rope_parameters": LLAMA3,
    },
    "qwen2": {
        "num_attention_heads": 6,
        "num_hidden_layers": 3,
        "tie_word_embeddings": True,
        "rope_parameters": YARN,
        **WINDOWS,
    },
    "qwen3": {
        "head_dim": 16,
        "num_key_value_heads": 1,
        "attention_bias": True,
        "rope_parameters": LINEAR,
        **WINDOWS,
    },
    "mistral": {"sliding_window": 41, "head_dim": 8},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "attention_bias": True},
    "gemma3_text": GEMMA
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 90.0},
            "full_attention": LINEAR,
        },
    },
    "gemma4_text": GEMMA_4,
    "gpt2": {
        "n_inner": 72,
        "layer_norm_epsilon": 0.01,
        "scale_attn_by_inverse_layer_idx": True,
        "tie_word_embeddings": False,
    },
    "qwen3_moe": EXPERTS
    | {"num_hidden_layers": 3, "mlp_only_layers": [1], "attention_bias": True, "head_dim": 16},
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 3, "sliding_window": 41},
    "gemma4_text with experts": GEMMA_4_EXPERTS,
    "gpt_oss": GPT_OSS,
    "qwen3_5_text": QWEN_3_5 | {"attention_bias": True, "tie_word_embeddings": True},
    "qwen3_5_moe_text": QWEN_3_5_EXPERTS,
    "qwen3_next": QWEN_3_5_EXPERTS | {"mlp_only_layers": [2], "norm_topk_prob": False},
    "qwen2_moe": EXPERTS
    | WINDOWS
    | {"shared_expert_intermediate_size": 40, "decoder_sparse_step": 2},
    "gemma": {"head_dim": 16, "attention_bias": True, "num_key_value_heads": 1},
    "smollm3": {"no_rope_layers": [1, 0], "mlp_bias": True, "pad_token_id": 0},
    "olmo2": {"attention_bias": True},
    "olmo3": {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 10,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0} | OLD_LENGTH,
    },
    "ministral3": {"head_dim": 8, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.7}},
    "phi3": PHI_3,
    "glm4_moe": GLM_4,
    "deepseek_v2": DEEPSEEK_V3 | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": DEEPSEEK_V3 | {"attention_bias": True},
    "glm4_moe_lite": DEEPSEEK_V3
    | {"mlp_layer_types": ["sparse", "dense"], "rope_interleave": False, "norm_topk_prob": False},
}
UNIFIED = {"head_dim": 8, "global_head_dim": 16, "attention_k_eq_v": True}
IDS = random_prompts([90])[0]


@pytest.fixture(scope="module", params=FAMILIES)
def tiny(request, tmp_path_factory):
    family = request.param.split()[0]
    return Tiny(tmp_path_factory.mktemp(family), family, **FAMILIES[request.param])


def check_logits(model, reference):
    np.testing.assert_allclose(dense_logits(model, np.array(IDS)), reference.logits(IDS), atol=2e-4)


def check_conversion(tiny, folder):
    command("convert", tiny.folder, folder / "orbax")
    check_logits(cbjax.load_model(folder / "orbax"), tiny)
    command("convert", folder / "orbax", folder / "back", "--to=hf")
    check_same_tensors(stored_tensors(folder / "back"), stored_tensors(tiny.folder))
    np.testing.assert_array_equal(Reference(folder / "back").logits(IDS), tiny.logits(IDS))


def test_logits_directly_and_after_conversion(tiny, tmp_path):
    check_logits(cbjax.load_model(tiny.folder), tiny)
    check_conversion(tiny, tmp_path)


# Between them, these have every kind of layer. The other families run among the slow tests.
KINDS_OF_LAYER = "llama", "gpt2", "gemma4_text", "gpt_oss", "qwen3_5_moe_text"


@pytest.mark.parametrize(
    "tiny",
    [x if x in KINDS_OF_LAYER else pytest.param(x, marks=pytest.mark.slow) for x in FAMILIES],
    indirect=True,
)
def test_greedy_tokens_with_room_for_one_and_a_half_requests(tiny):
    check_cramped(tiny, chunk=7)


@pytest.mark.slow
@pytest.mark.parametrize("chunk", [1, 32])
@pytest.mark.parametrize(
    "tiny", ["llama", "gemma4_text", "gpt_oss", "qwen3_5_moe_text"], indirect=True
)
def test_the_smallest_and_the_largest_chunks(tiny, chunk):
    """Between them, these have every kind of layer that a chunk's size matters to."""
    check_cramped(tiny, chunk)


def check_cramped(tiny, chunk):
    prompts, lengths = random_prompts([2, 1, 12, 40, 4, 33, 8, 17]), [98, 90, 30, 20, 9, 1, 35, 25]
    layout = kv_layout(Checkpoint.open(tiny.folder).config, ENGINE["page_size"], "float32")
    one_request = layout.blocks_for(100) * layout.block_bytes
    sizes = {"kv_cache_bytes": one_request * 3 // 2, "max_batch_tokens": chunk}
    with tiny.engine(**sizes, compiler_options=QUICK_OPTIONS) as engine:
        completions = engine.generate(prompts, exactly(lengths), logprobs=0)
        assert engine.stats().preemptions > 0 or chunk == 1
        assert engine.stats().pages_in_use == 0
    tiny.check_greedy(completions, lengths)
    tiny.check_logprobs(completions)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((name, FAMILIES[name]) for name in ("llama", "gemma2", "gemma4_text", "gpt2")),
        *ALL_CHOSEN.items(),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bfloat16_is_as_accurate_as_transformers(tmp_path, family, settings):
    """Between them, these have every kind of arithmetic that a family has."""
    tiny = Tiny(tmp_path, family, **settings)
    options = {"token_buckets": (32,), "max_batch_requests": 8, "compiler_options": QUICK_OPTIONS}
    check_bfloat16_error(tiny, random_prompts([20, 45, 3, 30]), **options)


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("gemma3", "gemma3_text"),
        ("gemma4", "gemma4_text"),
        ("gemma4_unified", "gemma4_unified_text"),
        ("mistral3", "mistral"),
        ("mistral3", "ministral3"),
        ("qwen3_vl", "qwen3_vl_text"),
        ("qwen3_5", "qwen3_5_text"),
        ("qwen3_5_moe", "qwen3_5_moe_text"),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, caplog, kind, family):
    text = SHAPE | FAMILIES.get(family, UNIFIED) | {"model_type": family}
    vision = QWEN_VISION if "qwen" in kind else VISION
    tiny = Tiny(tmp_path, kind, text_config=text, vision_config=vision)
    with safetensors.safe_open(tmp_path / "model.safetensors", "numpy") as stored:
        assert any(".vis" in f".{name}" for name in stored.keys())  # noqa: SIM118
    check_logits(cbjax.load_model(tmp_path), tiny)
    assert "unused" not in caplog.text
    longer = cbjax.load_model(tmp_path, config_overrides={"max_position_embeddings": 300})
    assert longer.config.max_positions == 300
    if kind == "gemma4":
        check_conversion(tiny, tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ministral", {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 8}),
        ("gemma4_text", {"hidden_size_per_layer_input": 0, "head_dim": 8, "global_head_dim": 16}),
        ("gemma4_unified_text", UNIFIED),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}),
        (
            "qwen3_moe",
            EXPERTS
            | {"norm_topk_prob": True, "decoder_sparse_step": 2, "use_sliding_window": True},
        ),
    ],
)
def test_more_variants(tmp_path, family, settings):
    tiny = Tiny(tmp_path, family, sliding_window=10, **settings)
    check_logits(cbjax.load_model(tmp_path), tiny)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default", "rope_theta": 77.0},
        YARN | {"beta_fast": 4, "beta_slow": 0.5, "truncate": False, "attention_factor": 1.3},
        YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
    ],
    ids=["default", "yarn-tuned", "yarn-mscale"],
)
def test_more_rotary_types(tmp_path, rope):
    tiny = Tiny(tmp_path, "llama", rope_parameters=rope)
    check_logits(cbjax.load_model(tmp_path), tiny)


def test_every_spelling_of_rope_settings(tmp_path):
    tiny = Tiny(tmp_path, "qwen2", rope_parameters=YARN, max_position_embeddings=100)
    config, scaling = tmp_path / "config.json", OLD_LENGTH | {"type": "yarn", "factor": 4.0}
    expected = cbjax.load_model(tmp_path).config
    assert expected.max_positions == 4 * 64

    edit_json(config, rope_parameters={"full_attention": YARN})
    assert cbjax.load_model(tmp_path).config == expected
    edit_json(config, rope_parameters={"rope_type": "default", "rope_theta": 200.0})
    assert cbjax.load_model(tmp_path, config_overrides={"rope_scaling": scaling}).config == expected
    edit_json(config, rope_parameters=None, rope_theta=200.0, rope_scaling=LINEAR)
    assert cbjax.load_model(tmp_path, config_overrides={"rope_parameters": YARN}).config == expected
    edit_json(config, rope_scaling=scaling)
    check_logits(cbjax.load_model(tmp_path), tiny)


@pytest.mark.parametrize("by_layer_type", [False, True])
@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text"])
def test_a_rope_override_reaches_gemmas_full_layers(tmp_path, family, by_layer_type):
    def opened(overrides=None, **fields):
        fields = SHAPE | FAMILIES[family] | {"model_type": family} | fields
        (tmp_path / "config.json").write_text(json.dumps(fields))
        return Checkpoint.open(tmp_path, config_overrides=overrides).config

    rope = FAMILIES["gemma3_text"]["rope_parameters"]
    stretched = {"full_attention": LINEAR | {"factor": 16.0, "rope_theta": 700.0}}
    expected = opened(rope_parameters=rope | stretched)
    override = {"rope_parameters": stretched if by_layer_type else stretched["full_attention"]}
    assert opened(override, rope_parameters=rope) == expected != opened(rope_parameters=rope)
    if family == "gemma3_text":
        older = {"rope_local_base_freq": 90.0, "rope_theta": 500.0, "rope_scaling": LINEAR}
        assert opened(override, rope_parameters=None, **older) == expected


def test_a_multimodal_config_that_is_silent_on_the_head_follows_its_text_model(tmp_path):
    fields = {"model_type": "mistral3", "text_config": SHAPE | {"model_type": "mistral"}}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert not Checkpoint.open(tmp_path).config.tied_head
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert Checkpoint.open(tmp_path).config.tied_head
    untied = Checkpoint.open(tmp_path, config_overrides={"tie_word_embeddings": False})
    assert not untied.config.tied_head


def test_a_multimodal_config_with_its_text_models_type_is_read_by_its_class(tmp_path):
    text = SHAPE | {"model_type": "mistral"}
    fields = {"model_type": "mistral", "architectures": ["Mistral3ForConditionalGeneration"]}
    (tmp_path / "config.json").write_text(json.dumps(fields | {"text_config": text}))
    assert Checkpoint.open(tmp_path).config.hidden_size == SHAPE["hidden_size"]


def test_a_chat_template_that_is_kept_for_the_processor(llama, tmp_path):
    folder = llama.copy(tmp_path)
    (folder / "chat_template.jinja").unlink()
    assert not Checkpoint.open(folder).tokenizer.has_chat_template
    template = {"chat_template": "[{{ messages[0].content }}]"}
    (folder / "chat_template.json").write_text(json.dumps(template))
    chat = [{"role": "user", "content": "hi"}]
    assert Checkpoint.open(folder).tokenizer.render_chat(chat, {}) == "[hi]"


def test_rotary_phases_stay_float32_in_a_bfloat16_model(tmp_path):
    rope = LLAMA3 | {"rope_theta": 500000.0, "original_max_position_embeddings": 8192}
    tiny = Tiny(
        tmp_path, "llama", rope_parameters=rope, head_dim=128, max_position_embeddings=32768
    )
    positions = np.array([4095, 32767])
    cos, sin = tiny.model.model.rotary_emb(torch.zeros(1), torch.tensor(positions)[None])
    rotary = cbjax.load_model(tmp_path, dtype="bfloat16").config.layers[0].rotary
    # A frequency's last bit moves a phase by up to 0.002 here. In bfloat16 it would be noise.
    np.testing.assert_allclose(
        rotary.phases(positions)[:2], np.stack([cos, sin])[:, 0, :, :64], atol=2e-3
    )


def test_phi_3s_length_limit_chooses_its_rotary_factors(tmp_path):
    tiny, (ids,) = Tiny(tmp_path, "phi3", **PHI_3), random_prompts([140])
    with pytest.raises(ValueError, match=r"has 128 positions.*to load_model too"):
        cbjax.Engine(cbjax.load_model(tmp_path), max_model_len=200)
    with tiny.engine(max_model_len=200) as engine:
        engine.update_weights(tmp_path)
        engine.update_weights(cbjax.load_model(tmp_path, max_model_len=200))
        tiny.check_logprobs(engine.generate(ids, max_new_tokens=0))


def test_a_routers_bias_is_never_rounded(tmp_path):
    tiny, name = (
        Tiny(tmp_path / "a", "glm4_moe", **GLM_4),
        "layers.1.mlp.gate.e_score_correction_bias",
    )
    cbjax.convert(tiny.folder, tmp_path / "b", dtype="bfloat16")
    cbjax.save_model(cbjax.load_model(tmp_path / "b", dtype="bfloat16"), tmp_path / "c")
    with cbjax.Engine(cbjax.load_model(tmp_path / "c"), **ENGINE | {"dtype": "bfloat16"}) as engine:
        (found,) = [x for x in runner_of(engine).weights.arrays if x.dtype == np.float32]
    np.testing.assert_array_equal(found, stored_tensors(tiny.folder)[f"model.{name}"])
