"""`token_logprobs` and `dense_hidden`, against transformers."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import cbjax
from cbjax.bench.shapes import shape
from cbjax.check.targets import absent_cards, shapes_like
from cbjax.checkpoints.names import Names
from cbjax.checkpoints.sources import fuse_on_host
from cbjax.models.decoder import abstract_decoder
from cbjax.models.dense_pass import LOGITS_AT_ONCE
from cbjax.models.protocol import named_weights
from cbjax.utils.units import GIB
from examples.custom_model import ParallelTransformer
from tests.helpers import QUICK_OPTIONS, dense_logits, random_prompts, rms
from tests.kernels.cards import UNPOLISHED
from tests.models.test_models import FAMILIES
from tests.tiny import VOCAB, Tiny

SEQUENCES = random_prompts([70, 50, 2, 13])
# The last row ends in padding, whose ids are no tokens.
PACKED = np.array([SEQUENCES[0], [*SEQUENCES[1], *SEQUENCES[2], *SEQUENCES[3], *[-100] * 5]])
SEGMENTS = np.array([[4] * 70, [1] * 50 + [2] * 2 + [1] * 13 + [0] * 5])
IDS = np.array(random_prompts([20, 20]))
EVERYDAY = "llama", "qwen3_5_moe_text"


@pytest.fixture(autouse=True)
def small_pieces():
    """So that these short sequences have several blocks of attention and chunks of logits."""
    with (
        mock.patch("cbjax_kernels.attention.blockwise.SMALLEST_BLOCK", 16),
        mock.patch("cbjax.models.dense_pass.LOGITS_AT_ONCE", 2 * 16 * VOCAB),
    ):
        yield


def jitted(function, **options):
    return jax.jit(functools.partial(function, **options), compiler_options=QUICK_OPTIONS)


def chosen(logits, ids):
    return np.take_along_axis(np.asarray(jax.nn.log_softmax(logits)), ids[..., None], -1)[..., 0]


@pytest.mark.parametrize(
    "name", [x if x in EVERYDAY else pytest.param(x, marks=pytest.mark.slow) for x in FAMILIES]
)
def test_packed_sequences_have_transformers_logprobs_entropies_and_gradients(name, tmp_path):
    tiny = Tiny(tmp_path, name.split()[0], **FAMILIES[name])
    model, is_scored = cbjax.load_model(tmp_path), (SEGMENTS[:, 1:] == SEGMENTS[:, :-1])
    is_scored &= SEGMENTS[:, 1:] > 0

    def loss(model):
        options = {"segment_ids": SEGMENTS, "temperature": 0.7, "return_entropy": True}
        logprobs, entropies = cbjax.token_logprobs(model, PACKED, **options)
        return ((logprobs + 0.3 * entropies) * is_scored).sum(), (logprobs, entropies)

    gradient, (logprobs, entropies) = jitted(jax.grad(loss, has_aux=True))(model)
    tiny.model.get_input_embeddings().padding_idx = None  # It would drop that row's gradient.
    ids = [torch.tensor(x) for x in SEQUENCES]
    logits = torch.cat([tiny.model(x[None]).logits[0, :-1] for x in ids])
    theirs = torch.distributions.Categorical(logits=logits / 0.7)
    expected = theirs.log_prob(torch.cat([x[1:] for x in ids])), theirs.entropy()
    for ours, own in zip((logprobs, entropies), expected, strict=True):
        np.testing.assert_allclose(ours[is_scored], own.detach(), atol=1e-3)
        assert not np.any(ours[1, [49, 51, 64]]), "a segment's first token has no logprob"

    (expected[0] + 0.3 * expected[1]).sum().backward()
    check_gradients(tiny, model, gradient)


def check_gradients(tiny, model, gradient):
    """Holds a gradient to the one that transformers has added up."""
    # Loading their gradients as if they were weights puts them in our layout.
    gradients = {n: x.grad.numpy() for n, x in tiny.model.named_parameters() if x.grad is not None}
    names = Names.find(model.config, gradients)
    for name, ours in named_weights(gradient).items():
        if not name.endswith(("layer_scalar", "correction_bias")):  # transformers trains neither.
            sources = names.sources(name, ours.shape)
            own = fuse_on_host(sources, (gradients[x.name] for x in sources), ours)
            assert np.linalg.norm(ours - own) < 1e-3 * np.linalg.norm(own), name


@pytest.mark.newest_jax
def test_float32_weights_computed_in_bfloat16_are_those_of_a_bfloat16_model(llama):
    model, narrow = (cbjax.load_model(llama.folder, dtype=x) for x in ("float32", "bfloat16"))

    def loss(model, dtype):
        return (logprobs := cbjax.token_logprobs(model, IDS, dtype=dtype)).sum(), logprobs

    gradient, found = jitted(jax.grad(loss, has_aux=True), dtype="bfloat16")(model)
    assert {x.dtype.name for x in jax.tree.leaves((gradient, found))} == {"float32"}
    exact = chosen(dense_logits(model, IDS)[:, :-1], IDS[:, 1:])
    theirs = np.stack([llama.logits(x, llama.load(torch.bfloat16))[:-1] for x in IDS])
    assert 1e-3 < rms(found - exact) < 1.5 * rms(chosen(theirs, IDS[:, 1:]) - exact)
    assert rms(found - jitted(cbjax.token_logprobs)(narrow, IDS)) < rms(found - exact)


def test_hidden_states_are_transformers(llama):
    model = cbjax.load_model(llama.folder)
    with torch.no_grad():
        _, first, last = llama.model(torch.tensor(IDS), output_hidden_states=True).hidden_states
    np.testing.assert_allclose(cbjax.dense_hidden(model, IDS[0]), last[0], atol=1e-4)
    before_norm, found = jitted(cbjax.dense_hidden, layers=[-1, 0])(model, IDS)
    np.testing.assert_allclose(found, first, atol=1e-4)
    np.testing.assert_allclose(model.logits(before_norm[1]), llama.logits(IDS[1]), atol=1e-4)


def test_a_users_own_module_gets_packing_and_gradients():
    model = ParallelTransformer(VOCAB, nnx.Rngs(0))

    def packed(model):
        return cbjax.token_logprobs(model, IDS.ravel(), segment_ids=np.arange(40) // 20).sum()

    def plain(model):
        logprobs = jax.nn.log_softmax(cbjax.dense_logits(model, IDS[:, :-1]))
        return jax.numpy.take_along_axis(logprobs, IDS[:, 1:, None], 2).sum()

    found, expected = (
        jax.tree.leaves(jitted(jax.value_and_grad(f))(model)) for f in (packed, plain)
    )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token_ids": np.zeros(4)}, "token_ids must be integers"),
        ({"token_ids": np.zeros(257, int)}, "257 tokens exceed the model's 256"),
        ({"token_ids": np.zeros(300, int), "segment_ids": np.arange(300) // 257}, "257 tokens"),
        ({"segment_ids": np.zeros(20, int)}, r"segment_ids must be integers of shape \(2, 20\)"),
        ({"temperature": 0}, "temperature must be finite and above 0"),
        ({"temperature": np.ones((2, 1))}, "temperature must be one number"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"routed_experts": np.zeros((2, 19, 2, 2), int)}, "needs a loaded model that has experts"),
    ],
)
def test_bad_input_is_refused(llama, options, message):
    with pytest.raises(ValueError, match=message):
        cbjax.token_logprobs(cbjax.load_model(llama.folder), **{"token_ids": IDS} | options)


def test_a_traced_segment_that_is_too_long_is_nan_from_there(llama):
    ids, segments = np.full(300, 5), np.arange(300) // 260
    found = jitted(cbjax.token_logprobs)(cbjax.load_model(llama.folder), ids, segment_ids=segments)
    assert np.flatnonzero(np.isnan(found)).tolist() == [255, 256, 257, 258]


def temporaries(model, batch, length, mesh=None):
    """Of the gradient of float32 weights, computed in bfloat16."""
    inputs = abstract_decoder(model, "float32"), jax.ShapeDtypeStruct((batch, length), np.int32)
    loss = jax.grad(lambda model, ids: cbjax.token_logprobs(model, ids, dtype="bfloat16").mean())
    with (
        mock.patch("cbjax_kernels.attention.blockwise.SMALLEST_BLOCK", 128),
        mock.patch("cbjax.models.dense_pass.LOGITS_AT_ONCE", LOGITS_AT_ONCE),
    ):
        lowered = jax.jit(loss).lower(*shapes_like(inputs, mesh) if mesh else inputs)
    options = UNPOLISHED | {"xla_gpu_autotune_level": 0} if mesh else QUICK_OPTIONS
    return lowered.compile(options).memory_analysis().temp_size_in_bytes


@pytest.mark.slow
def test_memory_is_linear_in_the_length():
    model = shape("Qwen3-0.6B", num_hidden_layers=2)
    short, long = (temporaries(model, 2, length) for length in (8192, 16384))
    print(f"twice the length takes {long / short:.2f} times the memory")
    assert long < 2.2 * short < 16 * GIB


@pytest.mark.slow
@pytest.mark.compiles
def test_a_real_batchs_gradient_fits_a_card():
    with absent_cards("sm_90") as mesh:
        size = temporaries(shape("Qwen3-0.6B"), 8, 4096, mesh)
    print(f"temporaries: {size / GIB:.1f} GiB")
    assert size < 10 * GIB


def test_an_id_outside_the_vocabulary_gets_nan_and_a_masked_loss_stays_finite(llama):
    model, ids = cbjax.load_model(llama.folder), np.array([5, 6, 7, -100, 10**6])

    def loss(model):
        logprobs = cbjax.token_logprobs(model, ids)
        return jax.numpy.where(np.arange(4) < 2, jax.numpy.exp(logprobs), 0).sum(), logprobs

    gradient, logprobs = jax.jit(jax.grad(loss, has_aux=True))(model)
    assert np.isnan(logprobs).tolist() == [False, False, True, True]
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradient))
