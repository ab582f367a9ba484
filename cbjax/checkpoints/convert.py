"""Copies a checkpoint into either format, tensor for tensor."""

import json
import os
import re
from collections.abc import Callable, Iterator, Set
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from cbjax.checkpoints import hf_format, orbax_format
from cbjax.checkpoints.checkpoint import Checkpoint
from cbjax.checkpoints.files import COMPANIONS, EXTRAS, MODELOPT_FILE, Files
from cbjax.checkpoints.packed_tensors import is_scale
from cbjax.checkpoints.saved_config import with_dtype
from cbjax.checkpoints.staging import staged
from cbjax.checkpoints.targets import check_target, local_folder
from cbjax.checkpoints.tensors import FLOATS, Piece, divide
from cbjax.checkpoints.tokenizer_files import write_files
from cbjax.checkpoints.verify import verify as verify_logits
from cbjax.checkpoints.weights import Loader
from cbjax.config import dtype_name
from cbjax.models.layers import stays_float32
from cbjax.utils import checks
from cbjax.utils.progress import byte_progress

WRITERS = {"orbax": orbax_format.write, "hf": hf_format.write}


def convert(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    to: str = "orbax",
    dtype: DTypeLike | None = None,
    revision: str | None = None,
    verify: bool = False,
    overwrite: bool = False,
) -> str | None:
    """Copies a checkpoint into a new folder, which appears only once it is whole.

    Tensors that cbjax does not use, such as a vision encoder's, are kept for the way back.

    Args:
        source: A Hub id, a Hugging Face folder or a converted one.
        to: The format to write: `orbax`, or `hf` for safetensors.
        dtype: Casts the float weights. Quantized ones and their scales stay as they are.
        revision: A branch, tag or commit of a Hub model.
        verify: Compares the result's logits with the source's, and returns a report.
        overwrite: Replaces a checkpoint that is at `target`.
    """
    checks.one_of(*WRITERS)("to", to)
    name, folder = None if dtype is None else dtype_name("dtype", dtype), local_folder(target)
    return _convert(Checkpoint.open(source, revision), folder, to, name, verify, overwrite)


def _convert(
    source: Checkpoint, target: Path, to: str, dtype: str | None, verify: bool, overwrite: bool
) -> str | None:
    assert source.files is not None
    check_target(target, overwrite, source.files.folder)
    _, loader = source.tokenizer, Loader(source, "float32")  # They refuse what would not load.
    loader.warn_of_unused()
    headers = source.tensors.headers
    for name, header in headers.items():
        if re.fullmatch(r"F[468](_.*)?", header.dtype):  # Of such floats, only e4m3 can be read.
            raise ValueError(f"{name} is {header.dtype}; use an unquantized checkpoint")
    total = sum(header.nbytes for header in headers.values())
    runs = divide(sorted(headers, key=_by_number), headers, total // len(source.config.layers))

    with staged(target, overwrite) as folder:
        with byte_progress("Converting", total) as begin:
            WRITERS[to](folder, _pieces(source, runs, dtype, begin), len(runs))
        _copy_companions(source.files, folder, dtype)
        keep_tokenizer_class(source, folder)
        result = check_written(folder, headers.keys())
        return verify_logits(source, result) if verify else None


def check_written(folder: Path, names: Set[str]) -> Checkpoint:
    """Opens a new checkpoint, which has to have these tensors."""
    result = Checkpoint.open(folder)
    if absent := names - result.tensors.headers.keys():
        raise OSError(f"it would lack {min(absent)}")
    return result


def _by_number(name: str) -> str:
    """Sorts layer 2 ahead of layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(8), name)


def _pieces(
    source: Checkpoint, runs: list[list[str]], dtype: str | None, begin: Callable[[int], None]
) -> Iterator[Piece]:
    for run in runs:
        begin(sum(source.tensors.headers[name].nbytes for name in run))
        yield {
            n: cast_tensor(n, x, dtype) for n, x in zip(run, source.tensors.read(run), strict=True)
        }


def cast_tensor(name: str, tensor: np.ndarray, dtype: str | None) -> np.ndarray:
    if dtype in (None, tensor.dtype.name) or tensor.dtype.name not in FLOATS:
        return tensor
    if stays_float32(name) or is_scale(name):
        return tensor
    with np.errstate(over="ignore"):
        cast = tensor.astype(dtype)
    if dtype == "float16" and np.isfinite(tensor[np.isinf(cast)]).any():
        raise ValueError(f"{name} has values too large for float16; use bfloat16 or float32")
    return cast


def _copy_companions(files: Files, folder: Path, dtype: str | None) -> None:
    contents = files.read([*COMPANIONS, *EXTRAS, MODELOPT_FILE])
    write_files(folder, contents)
    stored = json.loads(contents["config.json"])
    config = {name: x for name, x in stored.items() if name != hf_format.WEIGHTS_FIELD}
    if dtype:  # transformers loads a model in the dtype that its config names.
        config = with_dtype(config, dtype) | {"dtype": dtype}
    if config != stored:
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def keep_tokenizer_class(source: Checkpoint, folder: Path) -> None:
    """transformers corrects the class of some tokenizers by their Hub id, which a copy lacks."""
    assert source.files is not None
    if not source.files.on_hub or source.tokenizer is None:
        return
    copied = Checkpoint.open(folder).tokenizer
    if copied and copied.class_name != source.tokenizer.class_name:
        fields = Files.find(folder).read_json("tokenizer_config.json") or {}
        name = source.tokenizer.class_name
        # transformers 4 knows the general class only by its older name.
        fields["tokenizer_class"] = name.replace("TokenizersBackend", "PreTrainedTokenizerFast")
        (folder / "tokenizer_config.json").write_text(json.dumps(fields, indent=2) + "\n")
