"""An adapter for each request, against peft."""

import json
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers

import cbjax
from cbjax import SamplingParams
from cbjax.jobs.behaviours import Behaviours
from cbjax.jobs.entries import Columns, Entry
from cbjax.utils.units import format_bytes
from tests.checkpoints.test_adapters import IDS, adapted, in_peft, train
from tests.checkpoints.test_published_adapters import check_engine, last_hidden, published
from tests.helpers import SMALL, command, compilations, random_prompts, results_in
from tests.tiny import ENGINE, EXPERTS, GPT_OSS, QWEN_3_5_EXPERTS, Reference, Tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
slow = pytest.mark.slow

ROOM = {"max_adapters": 2, "max_adapter_rank": 5}
FIELDS = {"temperature": 0, "ignore_eos": True, "logprobs": 0}
ENDS = ["embed_tokens", "lm_head", "k_proj"]


@pytest.fixture(scope="module")
def adapters(llama, tmp_path_factory):
    """References by name. None is the base."""
    folder = tmp_path_factory.mktemp("adapters")
    return {
        None: llama,
        "all": published(llama, folder / "all", target_modules="all-linear", r=5),
        "ends": published(llama, folder / "ends", 1, target_modules=ENDS, r=2),
        "other": published(llama, folder / "other", 2, target_modules=["v_proj", "up_proj"]),
    }


@pytest.fixture(scope="module")
def roomy(llama):
    with llama.cramped_engine(**ROOM) as engine:
        yield engine


@pytest.fixture
def named(roomy, adapters):
    for name in "all", "ends":
        roomy.add_adapter(name, adapters[name].folder)
    return roomy


def check_one_batch(engine, references, **fields):
    """Each adapter gets the same prompt twice, so that any page that they shared would show."""
    names = [*references] * 2
    sampling = [SamplingParams(adapter=name, max_new_tokens=6) for name in names]
    done = engine.generate([IDS[:13]] * len(names), sampling, **FIELDS | fields)
    for name, completion in zip(names, done, strict=True):
        references[name].check_logprobs([completion])
    return done


def finish(engine):
    done = {}
    while engine.has_unfinished():
        done |= {x.request_id: x.completion for x in engine.step() if x.completion}
    return done


def test_the_base_and_adapters_share_a_batch_and_no_page(named, adapters):
    references = {name: adapters[name] for name in (None, "all", "ends")}
    assert any(x.cached_tokens for x in check_one_batch(named, references))
    check_one_batch(named, references, prompt_logprobs=0)
    (score,) = named.score([IDS[:9]], [IDS[9:14]], adapter="ends")
    expected = adapters["ends"].logprobs(IDS)[range(8, 13), IDS[9:14]]
    np.testing.assert_allclose(score.logprobs, expected, atol=1e-3)


def test_live_requests_keep_their_adapter_through_any_change(named, adapters):
    """The pool holds too few of them, and the stacks too few versions, so some have to wait."""
    prompts = iter(random_prompts([14] * 8))
    expected = {}

    def submit(name, reference):
        request_id = named.add_request(next(prompts), adapter=name, max_new_tokens=12, **FIELDS)
        expected[request_id] = adapters[reference]
        return request_id

    named.generate([IDS[:3]], max_new_tokens=2, **FIELDS)
    preemptions = named.stats().preemptions
    for name in "all", "ends", "all", "ends":
        submit(name, name)
    named.step()
    with compilations() as compiled:
        named.add_adapter("all", adapters["other"].folder)
        submit("all", "other")
        cancelled = submit("all", "other")
        named.remove_adapter("ends")
        named.step()
    assert not compiled
    assert named.stats().waiting >= 2
    named.cancel(cancelled)
    named.sleep()
    named.wake()
    done = finish(named)
    assert done.pop(cancelled).finish_reason == "cancelled"
    assert len(done) == 5 and named.stats().preemptions > preemptions
    for request_id, completion in done.items():
        expected[request_id].check_logprobs([completion])


@slow
def test_embed_and_classify_take_an_adapter(named, adapters, llama, tmp_path):
    found = named.embed([IDS], adapter="all")[0]
    np.testing.assert_allclose(found, last_hidden(adapters["all"]), atol=1e-3)

    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(llama.folder)
    classifier.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    theirs = peft.get_peft_model(classifier, config)
    theirs.save_pretrained(tmp_path / "adapter")
    expected = theirs(torch.tensor([IDS])).logits.detach().numpy()
    with cbjax.Engine(tmp_path / "base", **ENGINE | ROOM) as engine:
        engine.add_adapter("reward", tmp_path / "adapter")
        np.testing.assert_allclose(engine.classify([IDS], adapter="reward"), expected, atol=1e-3)
        assert np.abs(engine.classify([IDS]) - expected).max() > 0.01


def test_a_resumed_sample_shows_a_change_of_its_adapter(named, adapters):
    (begun,) = named.generate([IDS[:9]], adapter="all", max_new_tokens=3, **FIELDS)
    (same,) = named.resume(pickle.loads(pickle.dumps(begun)), max_new_tokens=6)
    adapters["all"].check_logprobs([same])
    assert same.adapter_versions == begun.adapter_versions

    named.add_adapter("all", adapters["other"].folder)
    (changed,) = named.resume(begun, max_new_tokens=6)
    assert (
        list(changed.adapter_versions) == [0, 3] and len({*changed.adapter_versions.values()}) == 2
    )
    ids = changed.prompt_ids + changed.token_ids
    expected = adapters["other"].logprobs(ids)[range(11, 14), ids[12:]]
    np.testing.assert_allclose(changed.logprobs[3:], expected, atol=1e-3)
    named.remove_adapter("all")
    with pytest.raises(ValueError, match="no adapter named 'all'"):
        named.resume(begun)


def test_pack_refuses_completions_of_different_adapters(named):
    base, first, second = (
        named.generate([IDS[:5]], adapter=name, max_new_tokens=2, n=2, **FIELDS)
        for name in (None, "all", "ends")
    )
    assert cbjax.pack(first, length=16).is_output.sum() == 4
    for others in base, second:
        with pytest.raises(ValueError, match="agree in their adapter: completion 0 has 'all'"):
            cbjax.pack(first + others, length=16)
    with pytest.raises(ValueError, match="in part with an adapter"):
        cbjax.pack(named.resume(base, adapter="all", max_new_tokens=4), length=16)


@slow
def test_bad_adapters_are_refused_and_the_engine_goes_on(named, adapters, llama, engine, tmp_path):
    wide = Tiny(tmp_path / "wide", "llama", hidden_size=64)
    broken = adapted(llama)
    half = broken.layers[0].mlp.gate_up_proj.adapters["up_proj"].b
    half.set_value(half.get_value() * np.nan)
    for source, message in [
        (published(llama, tmp_path / "a", r=6).folder, "has rank 6, and there is room for 5"),
        (published(wide, tmp_path / "b").folder, "does not fit this model"),
        (adapted(wide), r"is for a weight of \(80, 64\)"),
        (published(llama, tmp_path / "c", modules_to_save=["norm"]).folder, r"Engine\(adapter\)"),
        (cbjax.load_model(tmp_path / "c"), r"Engine\(adapter\)"),
        (cbjax.load_model(llama.folder), "has no adapters"),
        (broken, "not finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            named.add_adapter("all", source)
    for full, limit in (named, 2), (engine, 0):
        with pytest.raises(ValueError, match=f"max_adapters is {limit}"):
            full.add_adapter("third", adapters["other"].folder)
    with pytest.raises(ValueError, match="no adapter named 'third'; the engine has"):
        named.generate([IDS], adapter="third")
    with pytest.raises(ValueError, match="which named adapters share"):
        named.update_weights(adapters["other"].folder)
    check_engine(named, adapters["all"], adapter="all")


@slow
def test_a_named_adapter_takes_the_place_of_the_models_own(llama, adapters, tmp_path):
    model = adapted(llama, ["q_proj", "lm_head", "embed_tokens"])
    cbjax.save_model(model, tmp_path / "first", format="peft")
    with cbjax.Engine(model, **ENGINE | ROOM, speculation="ngram", matmul="xla") as engine:
        engine.add_adapter("all", adapters["all"].folder)
        with compilations() as compiled:
            engine.add_adapter("copy", model)
        assert not compiled
        cbjax.save_model(train(model, seed=1), tmp_path / "second", format="peft")
        engine.update_weights(model)
        first, second = (in_peft(llama, tmp_path / name) for name in ("first", "second"))
        check_one_batch(engine, {None: second, "copy": first, "all": adapters["all"]})
        done = engine.generate([IDS[:4] * 5], adapter="copy", max_new_tokens=20, **FIELDS)
        first.check_logprobs(done)
        assert engine.stats().drafted_tokens


@slow
@pytest.mark.parametrize(
    ("family", "shape", "config"),
    [
        ("qwen3_5_moe_text", QWEN_3_5_EXPERTS | {"tie_word_embeddings": True}, {}),
        ("gpt_oss", GPT_OSS, {"experts": "xla", "matmul": "xla"}),
    ],
)
def test_adapters_on_experts_and_recurrent_layers_share_a_batch(family, shape, config, tmp_path):
    tiny = Tiny(tmp_path / "base", family, **shape)
    references = {}
    for name, targets in {
        None: ["experts.down_proj", "o_proj"],
        "all": ["all-linear", "experts", "gate", "lm_head"],
        "some": ["experts.gate_up_proj", "embed_tokens"],
    }.items():
        cbjax.save_model(adapted(tiny, targets), tmp_path / str(name), format="peft")
        references[name] = in_peft(tiny, tmp_path / str(name))
    with cbjax.Engine(tmp_path / "None", **ENGINE | ROOM | config) as engine:
        for name in "all", "some":
            engine.add_adapter(name, tmp_path / name)
        check_one_batch(engine, references)


@slow
def test_adapters_go_over_packed_weights_and_only_on_their_targets(tmp_path):
    tiny = Tiny(tmp_path / "base", "qwen3_moe", **EXPERTS)
    targets = ["all-linear", "experts"]
    model = adapted(tiny, targets, quantization="fp8")
    with tiny.engine(quantization="fp8", adapter_targets=targets, **ROOM) as engine:
        engine.add_adapter("packed", model)
        cbjax.save_model(model, tmp_path / "merged")
        check_engine(engine, Reference(tmp_path / "merged"), adapter="packed")
        with pytest.raises(ValueError, match="lm_head, which adapter_targets leaves out"):
            engine.add_adapter("head", adapted(tiny, "lm_head"))


def test_the_plan_counts_the_stacks(llama):
    def plan(*flags):
        return command("plan", llama.folder, "--memory=1GiB", "--device=cpu", *flags).stdout

    assert "adapters " not in plan().partition("\n")[2]
    # Two layers, and three adapters, of which one is on its way, with 2 * 48 * 64 floats each.
    flags = "--max-adapters=2", "--max-adapter-rank=64", "--adapter-targets=o_proj"
    (line,) = (x for x in plan(*flags).splitlines() if x.startswith("adapters "))
    assert line.endswith(format_bytes(2 * 3 * 2 * 48 * 64 * 4))


@slow
def test_a_job_reads_an_adapter_column_and_resumes_only_with_the_same(llama, adapters, tmp_path):
    names = ["all", None, "ends"]
    rows = [json.dumps({"prompt_ids": IDS[:9], "adapter": name}) for name in names]
    (tmp_path / "in.jsonl").write_text("\n".join(rows))
    job = ["--input", tmp_path / "in.jsonl", *SMALL, "--max-new-tokens=4", "--logprobs=0"]
    output = ["--output", tmp_path / "out.jsonl"]

    def check(path, names):
        for name, row in zip(names, results_in(path), strict=True):
            adapters[name].check_logprobs([SimpleNamespace(**row)])

    with pytest.raises(ValueError, match="could name a LoRA adapter, or be data"):
        command("generate", llama.folder, *job, *output)
    job_with_ends = [
        "generate",
        llama.folder,
        *job,
        *output,
        f"--adapter=ends={adapters['ends'].folder}",
    ]
    with pytest.raises(ValueError, match="line 1: there is no adapter named 'all'"):
        command(*job_with_ends)
    for source in (
        adapters["all"].folder,
        shutil.copytree(adapters["all"].folder, tmp_path / "moved"),
    ):
        command(*job_with_ends, f"--adapter=all={source}")
    check(tmp_path / "out.jsonl", names)
    with pytest.raises(ValueError, match=r"--adapter all \(it was"):
        command(*job_with_ends, f"--adapter=all={adapters['other'].folder}")

    as_model = [*job, "--output", tmp_path / "model.jsonl", "--sampling-columns=none"]
    command("generate", adapters["all"].folder, *as_model)
    check(tmp_path / "model.jsonl", ["all"] * 3)
    with pytest.raises(ValueError, match="the model changed"):
        command("generate", adapters["other"].folder, *as_model)


def test_a_job_that_began_earlier_takes_an_adapter_column_for_data():
    entry = Entry.parse({"prompt": "Hello", "adapter": "USB-C"}, Columns(), Behaviours())
    assert entry.sampling == {}
