"""`cbjax convert`. test_models.py takes every family through it."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from orbax.checkpoint import v1 as ocp
from safetensors.numpy import load_file, save_file

import cbjax
from cbjax.checkpoints import convert as conversion
from cbjax.checkpoints import hf_format, orbax_format
from cbjax.checkpoints.staging import staged
from tests.checkpoints.test_checkpoints import QUERY, check_logits, edit_tensors
from tests.helpers import command, file_size_limit
from tests.tiny import Reference, check_same_tensors, edit_json, stored_tensors

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture(scope="module")
def converted(llama, tmp_path_factory):
    target = tmp_path_factory.mktemp("converted") / "model"
    command("convert", llama.folder, target)
    return target


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_plain_orbax_restores_it_and_it_is_self_contained(llama, converted):
    check_same_tensors(ocp.load(converted / "weights"), stored_tensors(llama.folder))
    assert json.loads((converted / "cbjax.json").read_text()) == {"format_version": 1}
    for path in set(llama.folder.iterdir()) - {llama.folder / "model.safetensors"}:
        assert (converted / path.name).read_bytes() == path.read_bytes()


def test_the_round_trip_keeps_every_bit_of_any_tensor(llama, tmp_path):
    odd = {
        "vision.scalar": np.array(-np.inf, np.float32),
        "vision.ids": np.arange(5, dtype=np.int64) << 40,
        "vision.mask": np.array([True, False]),
        "vision.every_half": np.arange(2**16, dtype=np.uint16).view("bfloat16"),
        "vision.zeros": np.zeros(3),
        "vision.negative_zeros": -np.zeros(3, np.float32),
    }
    source = llama.copy(tmp_path)
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.update(odd))
    (source / "preprocessor_config.json").write_text("{}")
    result = command("convert", source, tmp_path / "orbax")
    assert "Converting: " in result.stderr
    command("convert", tmp_path / "orbax", tmp_path / "back", "--to", "hf")
    check_same_tensors(stored_tensors(tmp_path / "back"), stored_tensors(source))
    assert (tmp_path / "back" / "preprocessor_config.json").exists()
    assert not (tmp_path / "back" / "cbjax.json").exists()
    assert len({path.stat().st_mode for path in (tmp_path / "back").iterdir()}) == 1


def test_a_transposed_array_is_written_as_it_reads(tmp_path):
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3).T
    hf_format.write(tmp_path, iter([{"x": matrix}]), 1)
    check_same_tensors(stored_tensors(tmp_path), {"x": matrix})


def test_a_cast_rounds_as_pytorch_does_and_transformers_loads_it_so(llama, converted, tmp_path):
    result = command("convert", converted, tmp_path, "--to=hf", "--dtype=bfloat16", "--verify")
    assert "in bfloat16, the logits of 32 random tokens equal" in result.stderr
    assert "(RMS) from its logits in float32" in result.stderr
    found, expected = Reference(tmp_path).load("auto"), llama.load(torch.bfloat16)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_cast_that_overflows_names_the_tensor(llama, tmp_path):
    source = llama.copy(tmp_path)
    edit_tensors(source / "model.safetensors", lambda x: x.update({QUERY: x[QUERY] * 1e6}))
    with pytest.raises(ValueError, match=f"{QUERY} has values too large for float16"):
        command("convert", source, tmp_path / "half", "--dtype=float16", "--to=hf")
    assert names_in(tmp_path) == ["copy"]


@pytest.mark.parametrize(("factor", "message"), [(1.001, "differ"), (np.nan, "not finite")])
def test_verify_catches_a_wrong_tensor(llama, tmp_path, factor, message):
    def faulty(name, tensor, dtype):
        return tensor * factor if name == QUERY else tensor

    with (
        mock.patch.object(conversion, "cast_tensor", faulty),
        pytest.raises(ValueError, match=message),
    ):
        command("convert", llama.folder, tmp_path / "target", "--verify", "--to=hf")
    assert names_in(tmp_path) == []


def test_only_a_checkpoint_is_overwritten_and_only_when_told(llama, converted, tmp_path):
    target = shutil.copytree(converted, tmp_path / "target")
    with pytest.raises(FileExistsError, match="pass --overwrite"):
        command("convert", llama.folder, target, "--to=hf")
    with file_size_limit(1000), pytest.raises(OSError, match="could not be written"):
        command("convert", llama.folder, target, "--to=hf", "--overwrite")
    assert names_in(target) == names_in(converted)
    command("convert", llama.folder, target, "--to=hf", "--overwrite")
    assert "weights" not in names_in(target)
    assert names_in(tmp_path) == ["target"]

    for source, bad_target, message in [
        (llama.folder, tmp_path, "is not a checkpoint"),
        (llama.folder, target / "config.json", "is not a checkpoint"),
        (target, target, "holds the source"),
        (llama.folder, "gs://bucket/model", "not a local folder"),
        (llama.folder, tmp_path / "run[1]", r"path with \[ in it"),
    ]:
        with pytest.raises((OSError, ValueError), match=message):
            command("convert", source, bad_target, "--overwrite")
    (target / "optimizer.pt").touch()
    with pytest.raises(FileExistsError, match=r"holds optimizer\.pt beside a checkpoint"):
        command("convert", llama.folder, target, "--overwrite")
    check_logits(target, llama)


def test_a_writer_that_loses_a_tensor_is_caught_without_verify(llama, tmp_path):
    def lossy(folder, pieces, count):
        hf_format.write(folder, ({n: x[n] for n in x.keys() - {QUERY}} for x in pieces), count)

    with (
        mock.patch.dict(conversion.WRITERS, hf=lossy),
        pytest.raises(OSError, match=f"would lack {QUERY}"),
    ):
        command("convert", llama.folder, tmp_path / "target", "--to=hf")
    assert names_in(tmp_path) == []


def test_tensors_that_the_config_leaves_out_are_pointed_out(llama, tmp_path, caplog):
    source = llama.copy(tmp_path)
    edit_json(source / "config.json", num_hidden_layers=1)
    command("convert", source, tmp_path / "target", "--to=hf")
    assert "tensors are unused, such as model.layers.1." in caplog.text


def test_a_full_disk_is_named_and_leaves_no_target(llama, tmp_path):
    with file_size_limit(20_000), pytest.raises(OSError, match="target could not be written"):
        command("convert", llama.folder, tmp_path / "target")
    assert not (tmp_path / "target").exists()


@pytest.mark.slow
def test_orbax_adds_nothing_to_the_commands_one_line(llama, tmp_path):
    program = [sys.executable, "-m", "cbjax", "convert", llama.folder, tmp_path / "target"]
    with file_size_limit(20_000):
        result = subprocess.run(program, capture_output=True, text=True)
    (line,) = (x for x in result.stderr.splitlines() if not x.startswith("Converting"))
    assert "target could not be written" in line


def test_two_conversions_do_not_share_a_target(llama, tmp_path):
    with staged(tmp_path / "target", overwrite=False) as folder:
        (folder / "first").touch()
        with pytest.raises(OSError, match="another cbjax command is writing"):
            command("convert", llama.folder, tmp_path / "target")
    assert names_in(tmp_path / "target") == ["first"]


def test_what_would_not_load_is_not_converted(llama, tmp_path):
    source = llama.copy(tmp_path)
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.pop(QUERY))
    with pytest.raises(ValueError, match=f"lacks the tensor {QUERY}"):
        command("convert", source, tmp_path / "target")
    eight_bits = {"vision.weight": np.zeros(2, "float8_e5m2")}
    save_file(stored_tensors(llama.folder) | eight_bits, source / "model.safetensors")
    with pytest.raises(ValueError, match=r"vision\.weight is F8_E5M2"):
        command("convert", source, tmp_path / "target")
    assert names_in(tmp_path) == ["copy"]


@pytest.mark.parametrize("damage", ["cut", "missing", "metadata", "weights", "version"])
def test_a_damaged_or_later_folder_is_named(converted, tmp_path, damage):
    folder = shutil.copytree(converted, tmp_path / "model")
    largest = max(folder.glob("weights/**/d/*"), key=lambda path: path.stat().st_size)
    {
        "cut": lambda: os.truncate(largest, 1000),
        "missing": largest.unlink,
        "metadata": lambda: next(folder.rglob("_METADATA")).write_text("{"),
        "weights": lambda: shutil.rmtree(folder / "weights"),
        "version": lambda: edit_json(folder / "cbjax.json", format_version=2),
    }[damage]()
    message = "version 2, .* upgrade cbjax" if damage == "version" else "weights is (dam|miss)"
    with pytest.raises((ValueError, OSError), match=message):
        cbjax.load_model(folder)


def test_weights_are_read_a_few_at_a_time(llama, converted, monkeypatch):
    monkeypatch.setattr(orbax_format, "READ_BYTES", 100_000)
    monkeypatch.setattr(orbax_format, "READ_BYTES_A_TENSOR", 1000)
    with mock.patch.object(ocp, "load", wraps=ocp.load) as load:
        check_logits(converted, llama)
    sizes = [sum(4 * np.prod(x.shape) for x in call.args[1].values()) for call in load.mock_calls]
    assert len(sizes) > 2
    assert max(sizes) <= 100_000


SAVE_ON_TWO_DEVICES = """
import sys, jax, safetensors.numpy
from orbax.checkpoint import v1 as ocp
jax.config.update("jax_num_cpu_devices", 2)
rows = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
ocp.save(sys.argv[2], jax.device_put(safetensors.numpy.load_file(sys.argv[1]), rows))
"""


def test_weights_saved_on_two_devices_load_on_one(llama, converted, tmp_path):
    folder = shutil.copytree(
        converted, tmp_path / "model", ignore=shutil.ignore_patterns("weights")
    )
    arguments = llama.folder / "model.safetensors", folder / "weights"
    subprocess.run([sys.executable, "-c", SAVE_ON_TWO_DEVICES, *arguments], check=True)
    found, expected = (jax.tree.leaves(cbjax.load_model(x)) for x in (folder, llama.folder))
    check_same_tensors(dict(enumerate(found)), dict(enumerate(expected)))


@pytest.mark.slow
def test_a_killed_conversion_leaves_nothing_that_loads_and_the_scripts_go_on(llama, tmp_path):
    target = tmp_path / "target"
    there = [sys.executable, SCRIPTS / "convert_hf_to_orbax.py", llama.folder, target]
    partial = tmp_path / "target.cbjax-partial"
    with subprocess.Popen(there) as process:
        while not any(files for _, _, files in os.walk(partial)):
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    assert names_in(tmp_path) == [".target.lock", partial.name]
    assert not list(tmp_path.rglob("config.json"))

    command("convert", llama.folder, target)
    back = [sys.executable, SCRIPTS / "convert_orbax_to_hf.py", target, tmp_path / "back"]
    subprocess.run(back, check=True)
    assert names_in(tmp_path) == ["back", "target"]
    check_same_tensors(
        stored_tensors(tmp_path / "back"), load_file(llama.folder / "model.safetensors")
    )


def test_the_files_of_remote_code_and_of_sentence_transformers_are_passed_on(llama, tmp_path):
    source = llama.copy(tmp_path)
    files = {"tiktoken.model": "YQ== 0", "tokenization_kimi.py": "raise SystemExit"}
    files |= {"modules.json": "[]", "1_Pooling/config.json": "{}", "2_Dense/model.safetensors": "w"}
    for name, text in files.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    cbjax.save_model(cbjax.load_model(source), tmp_path / "saved")
    cbjax.convert(tmp_path / "saved", tmp_path / "converted", to="hf")
    assert {name: (tmp_path / "converted" / name).read_text() for name in files} == files
