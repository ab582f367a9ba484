"""The kinds of adapter that people publish, against peft."""

import copy
import json

import jax
import numpy as np
import peft
import pytest
import torch
from flax import nnx
from safetensors.numpy import load_file, save_file

import cbjax
from cbjax.checkpoints.loading import open_model
from tests.checkpoints.test_adapters import IDS, adapted, check_logits, in_peft
from tests.helpers import exactly
from tests.tiny import ENGINE, EXPERTS, GEMMA_4_EXPERTS, GPT_OSS, VOCAB, Reference, Tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
slow = pytest.mark.slow

ON_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
MIXTURES = {
    "qwen3_moe": (EXPERTS, {}),
    "mixtral": ({"num_local_experts": 4}, {}),
    "qwen2_moe": (EXPERTS | {"shared_expert_intermediate_size": 32}, {}),
    "gpt_oss": (GPT_OSS, {"target_parameters": ["gate_up_proj", "down_proj", "router.weight"]}),
    "gemma4_text": (GEMMA_4_EXPERTS, ON_EXPERTS),
}
TIED = {"tie_word_embeddings": True}


def published(tiny, folder, seed=0, vocab_size=None, **settings):
    """Has peft train an adapter and save it. Returns the reference, with `folder` as its own."""
    torch.manual_seed(seed)
    base = tiny.load(torch.float32)
    if vocab_size:
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj"]} | settings)
    reference = copy.copy(tiny)
    reference.model = peft.get_peft_model(base, config).eval()
    for weight in reference.model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    reference.model.save_pretrained(folder)
    reference.folder = folder
    assert np.abs(reference.logits(IDS)[:, :VOCAB] - tiny.logits(IDS)).max() > 0.02
    return reference


def last_hidden(reference):
    with torch.no_grad():
        outputs = reference.model(torch.tensor([IDS]), output_hidden_states=True)
    return outputs.hidden_states[-1][0, -1].numpy()


def check_engine(engine, reference, **fields):
    done = engine.generate([IDS], exactly([3]), logprobs=0, prompt_logprobs=0, **fields)
    reference.check_logprobs(done)


@slow
@pytest.mark.parametrize("family", MIXTURES)
def test_an_adapter_on_experts_loads_saves_and_merges(family, tmp_path):
    shape, settings = MIXTURES[family]
    tiny = Tiny(tmp_path / "base", family, **shape)
    theirs = published(tiny, tmp_path / "theirs", target_modules="all-linear", **settings)
    model = cbjax.load_model(theirs.folder)
    check_logits(model, theirs)
    cbjax.save_model(model, tmp_path / "ours", format="peft")
    cbjax.save_model(model, tmp_path / "merged")
    for saved in in_peft(tiny, tmp_path / "ours"), Reference(tmp_path / "merged"):
        np.testing.assert_allclose(saved.logits(IDS), theirs.logits(IDS), atol=5e-4)


@slow
@pytest.mark.parametrize("targets", [["experts", "gate"], ["down_proj"], ["gate_proj", "up_proj"]])
def test_adapters_that_we_add_to_experts_get_pefts_gradients(targets, tmp_path):
    tiny = Tiny(tmp_path / "base", "qwen3_moe", **EXPERTS)
    model = adapted(tiny, targets)
    cbjax.save_model(model, tmp_path / "adapter", format="peft")
    theirs = peft.PeftModel.from_pretrained(
        tiny.load(torch.float32), tmp_path / "adapter", is_trainable=True
    )
    (-theirs(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss).backward()
    expected = {
        name.replace(".default", ""): x.grad
        for name, x in theirs.named_parameters()
        if x.requires_grad
    }

    def loss(model):
        return cbjax.token_logprobs(model, np.array(IDS)).mean()

    nnx.update(model, nnx.jit(nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam)))(model))
    cbjax.save_model(model, tmp_path / "gradient", format="peft")
    found = load_file(tmp_path / "gradient" / "adapter_model.safetensors")
    assert found.keys() == expected.keys()
    for name, gradient in found.items():
        np.testing.assert_allclose(gradient, expected[name], atol=1e-4)
    with pytest.raises(ValueError, match="share an adapter, so name both"):
        cbjax.add_lora(model, "up_proj", rank=2, alpha=2)


@slow
def test_an_adapter_from_before_experts_were_fused_loads(tmp_path):
    tiny = Tiny(tmp_path / "base", "mixtral", num_local_experts=3)
    random = np.random.default_rng(0)
    tensors = {}
    for layer in range(2):
        mixture = f"base_model.model.model.layers.{layer}.block_sparse_moe"
        shapes = {"gate": (3, 48)}
        for expert in range(3):
            sizes = {"w1": (80, 48), "w2": (48, 80), "w3": (80, 48)}
            shapes |= {f"experts.{expert}.{name}": x for name, x in sizes.items()}
        for name, (outputs, inputs) in shapes.items():
            for half, shape in ("A", (2, inputs)), ("B", (outputs, 2)):
                values = random.normal(0, 0.1, shape).astype("f4")
                tensors[f"{mixture}.{name}.lora_{half}.weight"] = values
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 6}
    settings["target_modules"] = ["gate", "w1", "w2", "w3"]
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    theirs = in_peft(tiny, tmp_path)
    assert np.abs(theirs.logits(IDS) - tiny.logits(IDS)).max() > 0.1
    check_logits(cbjax.load_model(tiny.folder, adapter=tmp_path), theirs)


KINDS = {
    "embedding": {"target_modules": ["embed_tokens"]},
    "both ends": {"target_modules": ["embed_tokens", "lm_head"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved head": {"modules_to_save": ["lm_head", "norm"]},
    "token rows": {"trainable_token_indices": [IDS[4], 7]},
    "added tokens": {"vocab_size": VOCAB + 3, "modules_to_save": ["embed_tokens", "lm_head"]},
    "added rows": {"vocab_size": VOCAB + 3, "trainable_token_indices": [IDS[4], VOCAB + 1]},
    "bias": {"bias": "all"},
}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("tied"), "qwen2", **TIED)


@slow
@pytest.mark.parametrize("base", ["llama", "tied"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_adapter_gives_pefts_logits_and_merges(kind, base, request, tmp_path):
    theirs = published(request.getfixturevalue(base), tmp_path / "adapter", **KINDS[kind])
    model = cbjax.load_model(theirs.folder)
    check_logits(model, theirs)
    cbjax.save_model(model, tmp_path / "merged")
    merged = Reference(tmp_path / "merged")
    np.testing.assert_allclose(merged.logits(IDS), theirs.logits(IDS), atol=5e-4)
    if model.checkpoint.replaced:
        with pytest.raises(ValueError, match="the adapter that it was loaded with replaced"):
            cbjax.save_model(model, tmp_path / "again", format="peft")
    else:
        cbjax.save_model(model, tmp_path / "again", format="peft")
        check_logits(model, in_peft(theirs, tmp_path / "again"))
    cbjax.merge_lora(model)
    for found, saved in zip(
        *map(jax.tree.leaves, (model, cbjax.load_model(merged.source))), strict=True
    ):
        np.testing.assert_array_equal(found, saved)


@slow
def test_the_reference_policy_leaves_out_an_adapter_on_the_embedding(tied):
    model = adapted(tied, ["embed_tokens", "lm_head", "q_proj"])
    base = nnx.jit(lambda x: cbjax.token_logprobs(x, np.array(IDS), adapters=False))(model)
    np.testing.assert_allclose(base, tied.logprobs(IDS)[range(29), IDS[1:]], atol=1e-4)
    assert len(model.embed_tokens.adapters) == 2


@slow
def test_an_engine_runs_an_adapters_folder_and_updates_from_others(tied, tmp_path):
    head = {"modules_to_save": ["lm_head"]}
    first = published(tied, tmp_path / "first", target_modules=["q_proj", "o_proj"], **head)
    # Another scale and rank, and one projection for another.
    second = published(
        tied, tmp_path / "second", 1, r=2, target_modules=["q_proj", "v_proj"], **head
    )
    with cbjax.Engine(first.folder, **ENGINE) as engine:
        check_engine(engine, first)
        engine.update_weights(second.folder)
        check_engine(engine, second)
        with pytest.raises(ValueError, match=r"has rank 8, and the engine's has 4"):
            engine.update_weights(published(tied, tmp_path / "wide", r=8, **head).folder)
        check_engine(engine, second)


@slow
def test_an_engine_without_adapters_merges_an_update_if_that_is_exact(llama, tmp_path):
    with llama.engine() as engine:
        for seed, targets in enumerate([["q_proj", "up_proj"], ["k_proj"]]):
            theirs = published(llama, tmp_path / str(seed), seed, target_modules=targets)
            engine.update_weights(theirs.folder)
            check_engine(engine, theirs)
    refusal = pytest.raises(ValueError, match="would round most of an adapter away")
    with llama.engine(dtype="bfloat16") as engine, refusal:
        engine.update_weights(theirs.folder)


def test_pefts_copy_of_the_head_replaces_nothing_in_a_rounded_base(llama, tmp_path):
    published(llama, tmp_path / "adapter", target_modules=["lm_head"])
    cbjax.convert(llama.folder, tmp_path / "rounded", to="hf", dtype="bfloat16")
    assert not open_model(tmp_path / "rounded", adapter=tmp_path / "adapter").replaced
