"""Jobs whose input has images."""

import base64
import copy
import json
import pickle
from unittest import mock

import datasets
import numpy as np
import pytest
import torch

from cbjax.engine.client import EngineClient
from tests.helpers import command, results_in
from tests.models.test_models import VISION
from tests.pictures import TinyVision, chat, picture
from tests.tiny import SHAPE, Tiny, edit_json

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TinyVision(tmp_path_factory.mktemp("vision"), "qwen3_vl")


def run(tiny, source, *flags):
    output = source.with_name("out.jsonl")
    options = "--max-new-tokens=4", "--temperature=0", "--logprobs=0", "--token-buckets=32"
    files = f"--input={source}", f"--output={output}"
    command("generate", tiny.folder, *files, *options, *flags)
    return results_in(output)


def check(tiny, chats, rows):
    for messages, row in zip(chats, rows, strict=True):
        assert row["prompt_ids"] == tiny.inputs(messages)[0]
        with torch.no_grad():
            expected = tiny.output_logprobs(messages, row["token_ids"])
        np.testing.assert_allclose(row["logprobs"], expected, atol=1e-3)


def test_a_column_as_datasets_stores_it(tiny, tmp_path):
    columns = {
        "prompt": ["None.", "What is it?", "Is <image> like <image>?"],
        "images": [[], [picture(0)], [picture(1), picture(2, 20, 50)]],
    }
    features = {"prompt": datasets.Value("string"), "images": datasets.List(datasets.Image())}
    table = datasets.Dataset.from_dict(columns, datasets.Features(features))
    table.to_parquet(tmp_path / "in.parquet")
    chats = [
        chat("None."),
        chat(picture(0), "What is it?"),
        chat("Is ", picture(1), " like ", picture(2, 20, 50), "?"),
    ]
    check(tiny, chats, run(tiny, tmp_path / "in.parquet"))


def test_paths_and_parts_and_a_picture_that_changes_under_a_job(tiny, tmp_path):
    path = tmp_path / "picture.png"
    picture(0).save(path)
    text = {"type": "text", "text": "See "}
    rows = [
        {"messages": [{"role": "user", "content": [text, {"type": "image"}]}], "image": str(path)},
        {"messages": [{"role": "user", "content": [text, {"type": "image", "image": str(path)}]}]},
    ]
    source = tmp_path / "in.json"
    source.write_text(json.dumps(rows))
    check(tiny, [chat("See ", picture(0))] * 2, run(tiny, source))
    picture(1).save(path)
    with pytest.raises(ValueError, match="the input changed"):
        run(tiny, source)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<image><image>", "image": "a.png"}, "1 images, and its chat has places for 2"),
        ({"prompt": "?", "image": {"bytes": "/wA="}}, "line 1: image 0: it is damaged"),
        ({"prompt": "?", "videos": ["a.mp4"]}, "video is not supported"),
    ],
)
def test_a_bad_row_is_refused(tiny, tmp_path, row, message):
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    with pytest.raises(ValueError, match=message):
        run(tiny, tmp_path / "in.jsonl")


def test_a_job_from_before_images_keeps_its_column_as_data(tiny, tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text(2 * (json.dumps({"prompt": "?", "image": "no such file"}) + "\n"))
    whole = run(tiny, source, "--chat-columns=system,tools")
    output = tmp_path / "out.jsonl"
    output.write_text(output.read_text().splitlines(keepends=True)[0])
    job_file = tmp_path / "out.jsonl.job"
    job = json.loads(job_file.read_text())
    del job["behaviours"]["reads_images"]
    job_file.write_text(json.dumps(job))
    assert [row["token_ids"] for row in run(tiny, source)] == [row["token_ids"] for row in whole]


def test_other_spellings_of_images_and_a_processor_that_changes(tiny, tmp_path):
    path = tmp_path / "a.png"
    picture(0).save(path)
    in_base64 = {"bytes": base64.b64encode(path.read_bytes()).decode()}
    rows = [
        {"prompt": "?", "images": str([str(path)])},
        {"prompt": "?", "images": [{"image": str(path)}]},
        {"messages": chat(in_base64, "?")},
    ]
    source = tmp_path / "in.jsonl"
    source.write_text("\n".join(map(json.dumps, rows)))
    changing = copy.copy(tiny)
    changing.folder = tiny.copy(tmp_path)
    check(tiny, [chat(picture(0), "?")] * 3, run(changing, source))

    edit_json(changing.folder / "preprocessor_config.json", image_mean=[0, 0, 0])
    with pytest.raises(ValueError, match="model"):
        run(changing, source)


def test_an_image_for_a_tower_that_cbjax_lacks_is_refused(tmp_path):
    gemma = Tiny(tmp_path / "gemma", "gemma3", text_config=SHAPE, vision_config=VISION)
    source = tmp_path / "in.jsonl"
    source.write_text(json.dumps({"prompt": "?", "image": "a.png"}))
    with pytest.raises(ValueError, match=r"no vision for this model.*--chat-columns"):
        run(gemma, source)
    assert len(run(gemma, source, "--chat-columns=system,tools")) == 1


def test_pixels_are_neither_spooled_nor_held_for_many_waiting_rows(tiny, tmp_path, monkeypatch):
    picture(0).save(tmp_path / "a.png")
    row = {"prompt": "?", "image": str(tmp_path / "a.png")}
    (tmp_path / "in.jsonl").write_text(8 * (json.dumps(row) + "\n"))
    pixels = 40 * 24 * 3
    monkeypatch.setattr("cbjax.jobs.job.BACKLOG_IMAGE_BYTES", 3 * pixels)
    running = mock.patch.object(EngineClient, "run", autospec=True, side_effect=EngineClient.run)
    with running as spy, mock.patch("cbjax.jobs.spool.pickle", wraps=pickle) as spooling:
        check(tiny, [chat(picture(0), "?")] * 8, run(tiny, tmp_path / "in.jsonl"))
    assert spy.call_args.args[-1] == 3
    assert len(pickle.dumps(spooling.dump.call_args.args[0])) < pixels
