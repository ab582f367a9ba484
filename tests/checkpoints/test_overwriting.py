"""A folder that is overwritten: its readers see one version, and an interrupted save leaves one."""

import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import cbjax
from cbjax.checkpoints import orbax_format
from cbjax.checkpoints.checkpoint import Checkpoint
from tests.helpers import file_size_limit
from tests.tiny import check_same_tensors, stored_tensors


@pytest.fixture(scope="module")
def versions(llama, trained):
    return cbjax.load_model(llama.folder), cbjax.load_model(trained.folder)


def test_a_read_that_has_begun_ends_with_its_version(versions, llama, tmp_path):
    cbjax.save_model(versions[0], tmp_path / "latest")
    tensors = Checkpoint.open(tmp_path / "latest").tensors
    stream = tensors.read(names := list(tensors.headers))
    first = next(stream)
    cbjax.save_model(versions[1], tmp_path / "latest", overwrite=True)
    found = dict(zip(names, [first, *stream], strict=True))
    check_same_tensors(found, stored_tensors(llama.folder))


@pytest.mark.parametrize("format", ["hf", "orbax"])
def test_a_read_that_would_mix_versions_raises(versions, tmp_path, format):
    cbjax.save_model(versions[0], tmp_path / "latest", format=format)
    unread, opened = (Checkpoint.open(tmp_path / "latest") for _ in range(2))
    stream = opened.tensors.read(list(opened.tensors.headers))
    with mock.patch.multiple(orbax_format, READ_BYTES=1, READ_BYTES_A_TENSOR=0):
        if format == "orbax":
            next(stream)
        cbjax.save_model(versions[1], tmp_path / "latest", format=format, overwrite=True)
        for read in lambda: next(stream), lambda: unread.tensors, lambda: unread.tokenizer:
            with pytest.raises(OSError, match="latest was changed or replaced while it was read"):
                read()


def test_a_file_that_is_rewritten_in_place_raises(llama, trained, tmp_path):
    folder = llama.copy(tmp_path)
    tensors = Checkpoint.open(folder).tensors
    stream = tensors.read(list(tensors.headers))
    next(stream)
    shutil.copyfile(trained.folder / "model.safetensors", folder / "model.safetensors")
    with pytest.raises(OSError, match="was changed or replaced"):
        next(stream)


def test_ctrl_c_between_the_renames_leaves_the_old_checkpoint(versions, llama, tmp_path):
    target = tmp_path / "latest"
    cbjax.save_model(versions[0], target)

    def rename(path, new_path):
        os.rename(path, new_path)
        if path == target:
            raise KeyboardInterrupt

    with mock.patch.object(Path, "rename", rename), pytest.raises(KeyboardInterrupt):
        cbjax.save_model(versions[1], target, overwrite=True)
    assert list(tmp_path.iterdir()) == [target]
    check_same_tensors(stored_tensors(target), stored_tensors(llama.folder))


@pytest.mark.parametrize("next_step", ["load", "save", "failed save"])
def test_after_a_kill_between_the_renames_the_old_one_is_back(versions, llama, tmp_path, next_step):
    target = tmp_path / "latest"
    cbjax.save_model(versions[0], tmp_path / "latest.cbjax-partial" / "old")
    cbjax.save_model(versions[1], tmp_path / "latest.cbjax-partial" / "new")
    if next_step == "load":
        found = cbjax.load_model(str(target))
        np.testing.assert_array_equal(found.norm.weight[...], versions[0].norm.weight[...])
    elif next_step == "save":
        with pytest.raises(FileExistsError, match="overwrite=True"):
            cbjax.save_model(versions[1], target)
    else:
        with file_size_limit(30_000), pytest.raises(OSError, match="could not be written"):
            cbjax.save_model(versions[1], target, overwrite=True)
    check_same_tensors(stored_tensors(target), stored_tensors(llama.folder))
