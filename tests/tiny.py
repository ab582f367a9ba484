"""Tiny random checkpoints that transformers saves, and checks against what it computes."""

import copy
import json
import logging
import shutil
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file

import cbjax
from cbjax.execution.runner import Runner
from tests import vocabularies
from tests.helpers import recorded_logits, rms, stacked
from tests.kernels.cards import posing_as

VOCAB = 272  # A dozen more than the tokenizer has.
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "eos_token_id": vocabularies.EOS,
}
# Unlike layers, of which the last two reuse KV.
GEMMA_4 = {
    "num_hidden_layers": 5,
    "layer_types": [f"{x}_attention" for x in ("sliding", "full", "sliding", "sliding", "full")],
    "sliding_window": 10,
    "head_dim": 8,
    "global_head_dim": 24,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": VOCAB,
    "final_logit_softcapping": 8.0,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
GEMMA_4_EXPERTS = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 10,
    "head_dim": 8,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 3,
    "moe_intermediate_size": 24,
}
GPT_OSS = {
    "hidden_size": 64,  # MXFP4 packs 32 numbers together.
    "intermediate_size": 32,
    "head_dim": 8,
    "sliding_window": 10,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.5,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 200.0, "factor": 4.0}
    | {"original_max_position_embeddings": 64, "truncate": False},
}
QWEN_3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 90.0, "partial_rotary_factor": 0.5},
    "rms_norm_eps": 0.01,  # At 1e-6, transformers' two forms of the rule differ by 2e-4.
    "linear_conv_kernel_dim": 3,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
QWEN_3_5_EXPERTS = QWEN_3_5 | EXPERTS | {"shared_expert_intermediate_size": 32}
# Latent attention, with YaRN's two corrections unlike each other.
DEEPSEEK_V3 = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 200.0, "factor": 4.0}
    | {"original_max_position_embeddings": 64, "mscale": 0.6, "mscale_all_dim": 1.3},
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.7,
}
# Rounding changes a choice of experts now and then, which would drown the errors that are compared.
ALL_CHOSEN = {
    "gemma4_text": GEMMA_4_EXPERTS | {"num_experts": 3},
    "gpt_oss": GPT_OSS | {"num_local_experts": 3},
    "qwen3_5_moe_text": QWEN_3_5_EXPERTS | {"num_experts": 2},
}
# Few buckets make few programs.
ENGINE = {"dtype": "float32", "page_size": 4, "token_buckets": (32,), "max_batch_requests": 8}
TIE = 1e-4


def model_class(config):
    if hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


class Reference:
    """A checkpoint as transformers runs it: in float32, one request at a time."""

    def __init__(self, source):
        self.source = source
        self.model = self.load(torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)

    def load(self, dtype):
        config = transformers.AutoConfig.from_pretrained(self.source)
        model = model_class(config).from_pretrained(self.source, dtype=dtype)
        for weight in model.parameters():  # Its place in a mapped file could change the rounding.
            weight.data = weight.data.clone()
        if config.model_type == "gemma2":
            model.set_attn_implementation("eager")  # The default leaves out the cap on scores.
        return model

    def logits(self, ids, model=None):
        with torch.no_grad():
            return (model or self.model)(torch.tensor([list(ids)])).logits[0].float().numpy()

    def output_logits(self, completion, model=None):
        """The logits from which each of a completion's tokens had to be chosen."""
        ids = completion.prompt_ids + completion.token_ids[:-1]
        return self.logits(ids, model)[len(completion.prompt_ids) - 1 :]

    def logprobs(self, ids):
        return torch.tensor(self.logits(ids)).log_softmax(1).numpy()

    def check_logprobs(self, completions):
        """Whichever each one has are within 1e-3 of transformers', and it has some."""
        for c in completions:
            ids, start = c.prompt_ids + c.token_ids, len(c.prompt_ids)
            expected, parts = self.logprobs(ids), []
            if c.logprobs is not None:
                parts.append((range(start, len(ids)), c.logprobs, c.top_logprobs))
            if c.prompt_logprobs is not None:
                (first, *rest), best = c.prompt_logprobs, c.prompt_top_logprobs
                assert first is None
                parts.append((range(1, start), rest, best and best[1:]))
            assert parts
            for positions, chosen, ranked in parts:
                np.testing.assert_allclose(
                    chosen, [expected[p - 1, ids[p]] for p in positions], atol=1e-3
                )
                for p, best in zip(positions, ranked, strict=True) if ranked else ():
                    row, found = expected[p - 1], list(best.values())
                    np.testing.assert_allclose(found, row[list(best)], atol=1e-3)
                    np.testing.assert_allclose(found, -np.sort(-row)[: len(best)], atol=1e-3)

    def check_greedy(self, completions, lengths):
        """Every token is transformers' choice, or ties with it."""
        assert [len(c.token_ids) for c in completions] == list(lengths)
        for completion in completions:
            logits = self.output_logits(completion)
            chosen = logits[np.arange(len(logits)), completion.token_ids]
            assert (logits.max(axis=1) - chosen).max() < TIE, f"prompt {completion.prompt_index}"


class Tiny(Reference):
    def __init__(self, folder, family, seed=0, **settings):
        torch.manual_seed(seed)
        fields = settings if "text_config" in settings else SHAPE | settings
        config = transformers.AutoConfig.for_model(family, **copy.deepcopy(fields))
        model = model_class(config).from_config(config)
        with torch.no_grad():
            # Large enough that context matters, and that no bias or norm is neutral.
            for name, weight in model.named_parameters():
                scale = 0.3 if weight.ndim < 2 else 1.5 * max(weight.shape[-1], 1) ** -0.5
                is_gain = "norm" in name or ".ln_" in name or name.endswith("scale")
                weight.normal_(int(is_gain), scale)
                if name.endswith("A_log"):  # So that a recurrent state outlasts many chunks.
                    weight.copy_(torch.linspace(-5, 1, len(weight)))
            for name, buffer in model.named_buffers():
                if name.endswith(("layer_scalar", "e_score_correction_bias")):
                    buffer.uniform_(0.5, 1.5)
        model.save_pretrained(folder)
        vocabularies.byte_level().save_pretrained(folder)
        self.folder = folder
        super().__init__(folder)

    def engine(self, **config):
        return cbjax.Engine(self.folder, **(ENGINE | config))

    def cramped_engine(self, **config):
        """For the default shape, a pool of 56 tokens: one and a half requests of 36."""
        return self.engine(kv_cache_bytes=56 * 2 * 2 * 2 * 12 * 4, **config)

    def copy(self, target):
        return shutil.copytree(self.folder, target / "copy")


def check_bfloat16_error(reference, prompts, new=16, **config):
    """The engine's bfloat16 logits stray from float32 at most 1.5 times as far as transformers'."""
    model = cbjax.load_model(reference.source, dtype="bfloat16")
    with cbjax.Engine(model, **config) as engine, recorded_logits(model) as recorded:
        completions = engine.generate(prompts, max_new_tokens=new, ignore_eos=True)
        assert all(engine.stats().steps.values())
    exact, theirs = (
        np.concatenate([reference.output_logits(c, version) for c in completions])
        for version in (reference.model, reference.load(torch.bfloat16))
    )
    ratio = rms(stacked(recorded) - exact) / rms(theirs - exact)
    print(f"bfloat16 error: {ratio:.2f} times that of transformers")
    assert ratio <= 1.5
    return engine.config


def check_default_logprobs(reference, prompts, caplog, new=16, config=None):
    """The same bound on the logprobs from `cbjax.generate()`, whose kernels have to be Mosaic's."""
    sampling = {"max_new_tokens": new, "ignore_eos": True, "temperature": 1.0, "seed": 0}
    with caplog.at_level(logging.INFO, "cbjax"):
        completions = cbjax.generate(
            reference.source, prompts, config=config, logprobs=0, prompt_logprobs=0, **sampling
        )
    assert {"attention is mosaic", "dtype is bfloat16"} <= {
        x.split(":")[0] for x in caplog.messages
    }

    def logprobs(model):
        for c in completions:
            ids = c.prompt_ids + c.token_ids
            logits = torch.tensor(reference.logits(ids[:-1], model))
            yield logits.log_softmax(1).numpy()[range(len(logits)), ids[1:]]

    exact, theirs = (
        np.concatenate([*logprobs(x)]) for x in (reference.model, reference.load(torch.bfloat16))
    )
    ours = np.concatenate([c.prompt_logprobs[1:] + c.logprobs for c in completions])
    ratio = rms(ours - exact) / rms(theirs - exact)
    print(f"bfloat16 error of logprobs: {ratio:.2f} times that of transformers")
    assert ratio <= 1.5


def check_simulated_generate(reference, prompts, caplog, card):
    """`check_default_logprobs` through a card's PTX, self-check and all.

    The only option is a small batch, so that a prompt's later chunks run beside decodes. Returns
    the names of the kernels that the steps launched.
    """
    config = cbjax.EngineConfig(max_batch_tokens=64)
    mixed_steps = []
    launch_forward = Runner.launch_forward

    def watch(runner, step):
        if not mixed_steps:
            simulation.launches.clear()  # Those of the self-check.
        has_later_chunk = any(chunk.start > 0 for chunk in step.chunks)
        mixed_steps.append(has_later_chunk and bool(step.decodes))
        return launch_forward(runner, step)

    with posing_as(card) as simulation, mock.patch.object(Runner, "launch_forward", watch):
        check_default_logprobs(reference, prompts, caplog, new=6, config=config)
    assert any(mixed_steps)
    assert {level for name, level, _ in caplog.record_tuples if name == "cbjax"} == {logging.INFO}
    return set(simulation.launches)


def stored_tensors(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def check_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert found[name].tobytes() == tensor.tobytes(), name


def edit_json(path, **changes):
    """None removes a field."""
    fields = json.loads(path.read_text()) | changes
    path.write_text(
        json.dumps({name: value for name, value in fields.items() if value is not None})
    )
