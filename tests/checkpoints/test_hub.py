"""Loading by Hub id, from a stand-in for the Hub on loopback."""

import contextlib
import hashlib
import http.server
import json
import re
import shutil
import threading
from unittest import mock

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_url

import cbjax
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.tokenizer_files import given_tokenizer
from tests.helpers import command
from tests.quantization.checkpoints import edit_tensors
from tests.tiny import Reference, edit_json

pytestmark = [pytest.mark.every_jax, pytest.mark.oldest_jax]

COMMIT = "c0ffee" + "0" * 34
FAULTS = {}


def failing(statuses):
    """Has the Hub answer paths that have a key in them with that key's statuses, once each."""
    return mock.patch.dict(FAULTS, statuses)


@contextlib.contextmanager
def serve(folder, fetched):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            files = {file.name: file.read_bytes() for file in folder.iterdir()}
            name = path.rpartition("/")[2]
            if due := next((x for part, x in FAULTS.items() if part in path), None):
                status = due.pop()
                self.reply(status, b"", {"X-Error-Code": "GatedRepo"} if status == 403 else None)
            elif "lab/absent" in path:
                self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
            elif "/tree/" in path:
                tree = [
                    {"type": "file", "path": n, "size": len(x), "oid": n} for n, x in files.items()
                ]
                self.reply(200, json.dumps(tree).encode())
            elif path.startswith("/api/"):
                self.reply(200, json.dumps({"id": "lab/tiny", "sha": COMMIT}).encode())
            elif "lab/gated" in path:
                self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
            elif part := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
                self.reply(206, files[name][: int(part[1]) + 1])
            else:
                fetched.add(name)
                etag = hashlib.sha256(files[name]).hexdigest()
                self.reply(200, files[name], {"ETag": etag, "X-Repo-Commit": COMMIT})

        do_HEAD = do_GET

        def reply(self, status, body, headers=None):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    """Yields the names of the files that were fetched, and a function that ends the connection."""
    folder, fetched = llama.copy(tmp_path), set()
    (folder / "consolidated.safetensors").write_bytes(b"The same weights in another layout.")
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(serve(folder, fetched))
        file_urls = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_urls)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        assert hf_hub_url("lab/tiny", "config.json").startswith(address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield fetched, stack.close


def test_a_cached_model_loads_when_the_hub_is_out_of_reach(llama, hub):
    fetched, disconnect = hub
    expected = cbjax.load_model("lab/tiny").config
    assert fetched == {path.name for path in llama.folder.iterdir()}
    disconnect()
    assert cbjax.load_model("lab/tiny").config == expected
    with pytest.raises(OSError, match=r"^lab/other is not a folder, is not cached, .*connection$"):
        cbjax.load_model("lab/other")


def test_it_loads_from_a_cache_that_has_only_what_transformers_read(llama, hub, tmp_path):
    for name in "LICENSE", "merges.txt":
        (tmp_path / "copy" / name).write_text("")
    expected = cbjax.load_model("lab/tiny").config
    hub[1]()
    (snapshot,) = tmp_path.glob("cache/*/snapshots/*")
    for name in "LICENSE", "merges.txt":
        (snapshot / name).unlink()
    assert cbjax.load_model("lab/tiny").config == expected
    assert Checkpoint.open("lab/tiny").tokenizer.encode("a", True) == llama.tokenizer.encode("a")
    (snapshot / "generation_config.json").unlink()  # It would have other EOS ids and defaults.
    with pytest.raises(OSError, match=r"generation_config\.json"):
        cbjax.load_model("lab/tiny")


def test_a_tokenizer_that_transformers_repairs_by_its_hub_id(llama, hub, tmp_path):
    """Its files name a class that would rebuild it as SentencePiece's, and lose its spaces."""
    name, text = "deepseek-ai/DeepSeek-R1-Distill-Llama-8B", "Hello big world"
    edit_json(tmp_path / "copy" / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    command("convert", name, tmp_path / "converted")
    found = [Checkpoint.open(source).tokenizer for source in (name, tmp_path / "converted")]
    for tokenizer in *found, given_tokenizer(name):
        assert tokenizer.encode(text, add_special_tokens=True) == llama.tokenizer.encode(text)


def test_a_bad_prompt_costs_no_download_of_weights(hub):
    fetched, _ = hub
    with pytest.raises(ValueError, match="empty"):
        cbjax.generate("lab/tiny", "")
    assert "config.json" in fetched
    assert "model.safetensors" not in fetched


@pytest.mark.parametrize(
    ("name", "message"),
    [("lab/gated", "is gated: ask for access"), ("lab/absent", "is neither a folder nor a Hub")],
)
def test_a_refusal_is_one_line_with_the_fix(hub, name, message):
    with pytest.raises(OSError, match=f"^{name} {message}.*hf auth login.*$"):
        cbjax.load_model(name)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, r"\(NVFP4\)"),
        ("quantize_config.json", {"bits": 4}, r"\(GPTQ\)"),
        ("model.safetensors.index.json", {"weight_map": {"a.qweight": "x"}}, r"has a\.qweight"),
    ],
)
def test_a_format_that_config_json_does_not_declare_costs_no_download(
    hub, tmp_path, name, content, message
):
    (tmp_path / "copy" / name).write_text(json.dumps(content))
    (tmp_path / "copy" / "model.safetensors").rename(tmp_path / "copy" / "shard.safetensors")
    for run in cbjax.load_model, lambda source: command("plan", source, "--memory=80GiB"):
        with pytest.raises(ValueError, match=f"{message}.* unquantized"):
            run("lab/tiny")
    assert not any(fetched.endswith(".safetensors") for fetched in hub[0])


def test_a_single_file_is_refused_by_its_header_alone(hub, tmp_path):
    edit_tensors(tmp_path / "copy", **{"model.layers.0.mlp.up_proj.weight_scale_2": [1.0]})
    with pytest.raises(ValueError, match=r"up_proj\.weight_scale_2, so"):
        cbjax.load_model("lab/tiny")
    assert "model.safetensors" not in hub[0]


def test_a_single_file_wins_over_an_older_index(llama, trained, hub, tmp_path):
    cbjax.save_model(cbjax.load_model(trained.folder), tmp_path / "older")
    for path in (tmp_path / "older").glob("model*"):
        path.rename(tmp_path / "copy" / path.name)
    found = cbjax.load_model("lab/tiny").norm.weight[...]
    np.testing.assert_array_equal(found, llama.model.model.norm.weight.detach())
    assert [name for name in hub[0] if name.endswith("safetensors")] == ["model.safetensors"]


def test_the_file_that_config_json_names_has_the_weights(trained, hub, tmp_path):
    shutil.copy(trained.folder / "model.safetensors", tmp_path / "copy" / "best.safetensors")
    edit_json(tmp_path / "copy" / "config.json", transformers_weights="best.safetensors")
    cbjax.convert("lab/tiny", tmp_path / "converted", to="hf")
    found = Reference(tmp_path / "converted").logits([4, 5])
    np.testing.assert_array_equal(found, trained.logits([4, 5]))


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(hub, status):
    with failing({"/api/": [status]}):
        command("plan", "lab/tiny", "--memory=1GiB", "--revision=v2")
    assert "generation_config.json" in hub[0]


def test_a_gated_model_loads_from_the_cache(hub, tmp_path):
    (tmp_path / "copy" / "LICENSE").write_text("")
    expected = cbjax.load_model("lab/tiny").config
    next(tmp_path.glob("cache/*/snapshots/*/LICENSE")).unlink()
    with failing({"/resolve/": [403] * 9}):
        assert cbjax.load_model("lab/tiny").config == expected


def test_a_download_that_fails_is_an_os_error_of_one_line(hub):
    refusal = pytest.raises(OSError, match=r"^lab/tiny .*\(.*\); .*$")
    with failing({"/model.safetensors": [400] * 9}), refusal:
        cbjax.load_model("lab/tiny")
