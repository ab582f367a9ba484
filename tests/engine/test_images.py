"""Chats with images, against transformers."""

import base64
import copy
import dataclasses
import io
import pickle
import struct
import zlib
from unittest import mock

import numpy as np
import pytest
import transformers
from PIL import Image
from safetensors.numpy import save_file
from transformers.image_utils import load_image

import cbjax
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.engine import startup
from cbjax.execution.features.images import Images
from cbjax.execution.programs import working_bytes
from cbjax.planning.program_keys import Task
from cbjax.text.image_files import read_squares
from tests.helpers import runner_of
from tests.pictures import MARKERS, TEMPLATE, TEXT_MODELS, TinyVision, as_file, chat, picture
from tests.tiny import ENGINE, stored_tensors

CHATS = [
    chat("Compare ", picture(0), " with ", picture(1, 30, 70), "."),
    chat("Compare ", picture(2), " with ", picture(1, 30, 70), "."),
    [{"role": "user", "content": "No picture."}],
    chat(picture(3, 130, 90), picture(4, 9, 5), "Which is larger?"),
]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TinyVision(tmp_path_factory.mktemp("vision"), "qwen3_vl")


@pytest.fixture(scope="module")
def engine(tiny):
    with tiny.engine(vision=True, decode_fast_path=False) as engine:
        yield engine


@pytest.fixture
def encodings():
    with mock.patch.object(Images, "_encode", autospec=True, side_effect=Images._encode) as spy:
        yield spy


def png_that_claims(width, height):
    file = bytearray(as_file(picture(0)))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


def test_images_across_chunks_give_transformers_logprobs(tiny, engine, encodings):
    tiny.check(CHATS, engine.generate(CHATS, n=3, **tiny.sampling))
    assert encodings.call_count == 5


def test_pages_are_shared_up_to_the_first_image_that_differs(tiny, engine):
    opening = "Look closely at these: ", picture(10)
    chats = [chat(*opening, picture(11)), chat(*opening, picture(12)), chat(opening[0], picture(9))]
    first, second, third = (engine.generate(x, **tiny.sampling)[0] for x in chats)
    assert second.cached_tokens == first.images[1].start // 4 * 4
    assert third.cached_tokens == first.images[0].start // 4 * 4
    tiny.check([chats[1]], [second])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (as_file(picture(0))[:200], "image 0: it is damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "is not one of JPEG"),
        (png_that_claims(10_000, 10_000), "10000 x 10000 pixels"),
        (png_that_claims(60_000, 60_000), "far over the limit"),
        (picture(0, 402, 2), "at most 200 times"),
        (as_file(picture(0), "GIF", save_all=True, append_images=[picture(1)]), "video is not"),
        ("https://example.invalid/cat.png", "no other is fetched"),
        ("data:image/png;base64,!", "not valid base64"),
        ("no-such-picture.png", "there is no file"),
        (3, "must be a Pillow image"),
        (None, "needs 'image'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused(engine, source, message):
    with pytest.raises(ValueError, match=message):
        engine.generate([{"role": "user", "content": [{"type": "image", "image": source}]}])


def test_video_spelt_placeholders_and_too_many_tokens_are_refused(engine):
    with pytest.raises(ValueError, match="video is not supported"):
        engine.generate([{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}])
    for prompt in chat(picture(0), MARKERS[1]), MARKERS[1]:
        with pytest.raises(ValueError, match="spells an image's placeholder"):
            engine.generate(prompt)
    with pytest.raises(ValueError, match="lower max_image_pixels"):
        engine.generate(chat(*[picture(0, 80, 64)] * 4))


def test_an_engine_without_vision_names_the_option(tiny):
    with pytest.raises(ValueError, match="built without vision; pass vision=True"):
        cbjax.generate(tiny.folder, CHATS, config=cbjax.EngineConfig(vision=False))


def photos():
    rotated = Image.Exif()
    rotated[0x0112] = 6
    clear = picture(0, 50, 30)
    clear.putalpha(picture(1, 50, 30).convert("L"))
    yield as_file(picture(0, 150, 60), "JPEG", exif=rotated)
    yield as_file(clear)
    yield as_file(clear.convert("LA"))
    yield as_file(picture(0, 7, 11).convert("L"))
    yield as_file(picture(0).convert("CMYK"), "JPEG")
    yield as_file(picture(0).quantize(16), transparency=3)


@pytest.mark.parametrize("file", list(photos()), ids=["exif", "RGBA", "LA", "L", "CMYK", "P"])
def test_a_photo_gives_transformers_pixels(tiny, tmp_path, file):
    tower = Checkpoint.open(tiny.folder).with_vision().config.vision
    path = tmp_path / "photo"
    path.write_bytes(file)
    url = "data:image/png;base64," + base64.b64encode(file).decode()
    opened = Image.open(io.BytesIO(file))
    upright = load_image(opened) if opened.getexif() else opened
    cases = [(source, load_image(str(path))) for source in (path, str(path), file, url)]
    cases += [(opened, upright), ({"bytes": file, "path": "photo"}, upright)]
    for source, theirs in cases:
        squares = read_squares(source, tower, None).reshape(-1, 2, 4, 2, 4, 3)
        patches = squares.transpose(0, 1, 3, 5, 2, 4).reshape(-1, 3, 1, 16).repeat(2, axis=2)
        processed = tiny.processor([theirs], do_rescale=False, do_normalize=False)
        expected = np.asarray(processed["pixel_values"])
        np.testing.assert_array_equal(patches.reshape(expected.shape), expected)


@pytest.mark.parametrize("max_pixels", [256, 1000, 5120])
def test_every_size_is_transformers_and_within_the_plan(tiny, max_pixels):
    tower = Checkpoint.open(tiny.folder).with_vision().config.vision
    module = transformers.models.qwen2_vl.image_processing_pil_qwen2_vl
    sides = [1, 3, 4, 12, 13, 20, 77, 199, 200, 600, 2400, 4000]
    for height, width in ((x, y) for x in sides for y in sides if max(x, y) <= 200 * min(x, y)):
        rows, columns = tower.grid_for(height, width, max_pixels)
        assert (8 * rows, 8 * columns) == module.smart_resize(height, width, 8, 256, max_pixels)
        assert rows * columns <= tower.most_tokens(max_pixels)


@pytest.mark.slow
@pytest.mark.parametrize("family", TEXT_MODELS)
def test_generate_loads_the_tower_of_each_family(tmp_path, family, encodings):
    tiny = TinyVision(tmp_path, family)
    config = cbjax.EngineConfig(**ENGINE)
    tiny.check(CHATS, cbjax.generate(tmp_path, CHATS, config=config, n=4, **tiny.sampling))
    assert encodings.call_count == 5


@pytest.mark.slow
def test_fused_experts_load_and_save_in_either_order(tmp_path):
    tiny = TinyVision(tmp_path / "model", "qwen3_vl_moe")
    tensors = stored_tensors(tiny.folder)
    fused = [name for name in tensors if name.endswith(("gate_up_proj", "experts.down_proj"))]
    assert fused
    tensors |= {name: tensors[name].swapaxes(1, 2).copy() for name in fused}
    save_file(tensors, tiny.folder / "model.safetensors", {"format": "pt"})
    model = cbjax.load_model(tiny.folder, vision=True)
    with cbjax.Engine(model, **ENGINE) as engine:
        tiny.check(CHATS, engine.generate(CHATS[0], **tiny.sampling))
    cbjax.save_model(model, tmp_path / "saved")
    np.testing.assert_equal(stored_tensors(tmp_path / "saved"), tensors)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"async_batching": True}, {"host_cache_bytes": 2**22, "speculation": "ngram"}],
    ids=["recomputed", "swapped with drafts"],
)
def test_images_outlast_preemption(tiny, options):
    chats = [chat("ab" * seed, picture(seed), "abab", picture(seed + 9)) for seed in range(5)]
    bias = tiny.sampling["logit_bias"] | dict.fromkeys(tiny.tokenizer.encode("ab")[-2:], 12)
    sampling = tiny.sampling | {"max_new_tokens": 60, "logit_bias": bias}
    token_bytes = 3 * 2 * 2 * 16 * 4
    with tiny.engine(vision=True, kv_cache_bytes=200 * token_bytes, **options) as engine:
        tiny.check(chats, engine.generate(chats, n=2, **sampling))
        stats = engine.stats()
    assert stats.preemptions
    assert bool(stats.swaps) == bool(stats.accepted_tokens) == ("speculation" in options)


@pytest.mark.slow
def test_images_outlast_sleep_new_weights_and_a_pickle(tiny, tmp_path):
    other = TinyVision(tmp_path, "qwen3_vl", seed=1)
    with tiny.engine(vision=True) as engine:

        def interrupted(messages, interruption):
            engine.add_request(messages, **tiny.sampling)
            deltas = engine.step()  # It ends within the first image.
            interruption()
            while engine.has_unfinished():
                deltas += engine.step()
            return [deltas[-1].completion]

        (done,) = interrupted(CHATS[3], lambda: (engine.sleep(), engine.wake()))
        (resumed,) = engine.resume(pickle.loads(pickle.dumps(done)), max_new_tokens=12)
        assert len(resumed.token_ids) == 12
        tiny.check(CHATS[3:], [done, resumed])
        with pytest.raises(ValueError, match="does not fit its prompt_ids"):
            engine.resume(dataclasses.replace(done, prompt_ids=done.prompt_ids[3:]))

        (score,) = engine.score([CHATS[3]], [done.token_ids])
        np.testing.assert_allclose(score.logprobs, done.logprobs, atol=1e-3)

        large = chat(picture(20, 130, 90))
        other.check([large], interrupted(large, lambda: engine.update_weights(other.folder)))


@pytest.mark.slow
def test_the_tower_fits_its_plan_and_warmup_compiles_it(tiny):
    with tiny.engine(vision=True, max_image_pixels=256 * 8**2) as engine:
        programs = runner_of(engine).programs
        room = programs.builder.plan.images
        keys = [key for key in programs.all_keys if key.kind == Task.ENCODE_IMAGE]
        assert [key.size for key in keys] == [64, 128, 256] == list(room.sizes)
        assert working_bytes(programs[keys[-1]]) <= programs.builder.plan.overhead.peak


@pytest.mark.slow
def test_an_update_refuses_a_misnamed_tower_and_takes_any_buckets(tiny, engine):
    tensors = stored_tensors(tiny.folder)
    for old, new in ("attn.qkv.", "attn.qkv.base_layer."), ("lm_head.", "head."):
        with pytest.raises(ValueError, match=f"no weight for .*{new}"):
            engine.update_weights({name.replace(old, new): x for name, x in tensors.items()})
    with tiny.engine() as text_only:
        for name, tensor in tensors.items():
            text_only.update_weights({name: tensor})
        tiny.check(CHATS[2:3], text_only.generate(CHATS[2:3], **tiny.sampling))


def test_system_messages_are_joined_around_images(tiny):
    tokenizer = copy.deepcopy(tiny.tokenizer)
    refusal = "{% if messages[1].role != 'user' %}{{ raise_exception('one system') }}{% endif %}"
    tokenizer.chat_template = refusal + TEMPLATE
    given = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, *CHATS[0]]
    joined = [{"role": "system", "content": "A\n\nB"}, *CHATS[0]]
    setup = startup.prepare(tiny.folder, None, tokenizer, vision=True)
    (request,) = setup.input_processor().requests([given], None, {})
    assert request.prompt_ids == tiny.inputs(joined)[0]


def test_a_new_kind_of_rope_keeps_which_numbers_rotate(tmp_path):
    TinyVision(tmp_path, "qwen3_5")
    idle = {"rope_type": "linear", "factor": 1.0}
    plain = Checkpoint.open(tmp_path).with_vision().config
    scaled = Checkpoint.open(tmp_path, None, {"rope_parameters": idle}).with_vision().config
    assert (scaled.layers, scaled.vision) == (plain.layers, plain.vision)
