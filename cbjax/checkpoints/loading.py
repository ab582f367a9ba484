"""`load_model`: from a checkpoint, and perhaps an adapter, to a module."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from jax.sharding import Mesh
from jax.typing import DTypeLike

from cbjax.checkpoints.adapters import attach
from cbjax.checkpoints.checkpoint import Checkpoint, check_is_no_adapter
from cbjax.checkpoints.checksums import base_checksums
from cbjax.checkpoints.files import ADAPTER, INPUT_FILES, Files
from cbjax.checkpoints.peft_format import PeftFolder
from cbjax.checkpoints.peft_weights import with_head_of, with_replacements
from cbjax.checkpoints.weights import Loader, declared_shapes, make_room_for
from cbjax.config import QUANTIZATIONS, dtype_name
from cbjax.models.decoder import Decoder, abstract_decoder
from cbjax.parallel.meshes import check_mesh, outside_any_mesh
from cbjax.utils import checks
from cbjax.utils.device import default_device, default_dtype


@outside_any_mesh
def load_model(
    source: str | os.PathLike[str],
    *,
    adapter: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
    config_overrides: Mapping[str, Any] | None = None,
    mesh: Mesh | None = None,
    quantization: str = "none",
    mtp: bool = False,
    vision: bool = False,
    max_model_len: int | None = None,
) -> Decoder:
    """Loads a Hub model, a Hugging Face folder or a converted one as a Flax NNX module.

    Args:
        source: If it is a PEFT adapter, its base is loaded with it: the weights in its folder,
            or else the model that it names.
        adapter: The Hub id or folder of a PEFT adapter. Its weights stay apart from the base's.
        revision: A branch, tag or commit of a Hub model.
        dtype: Unless given, bfloat16 on a GPU, float16 on one without it, and float32 on a CPU.
        config_overrides: Replace fields of config.json, such as `rope_parameters`.
        mesh: Shards the weights over all its devices, for tensor parallelism.
        quantization: `none` gives float weights, `stored` keeps a quantized checkpoint's packed,
            and `fp8` packs any. Packed weights are not trained, but take LoRA adapters.
        mtp: Loads the checkpoint's draft layer too, for `speculation="mtp"`.
        vision: Loads the vision tower too, for prompts with images.
        max_model_len: For a model with `longrope`, such as Phi-3, chooses the rotary factors.
    """
    checks.one_of(*QUANTIZATIONS)("quantization", quantization)
    if mesh is not None:
        check_mesh(mesh)
    device = default_device() if mesh is None else mesh.local_devices[0]
    dtype = default_dtype(device) if dtype is None else dtype_name("dtype", dtype)
    length = max_model_len and checks.integer(2)("max_model_len", max_model_len)
    checkpoint = open_model(source, revision, adapter, config_overrides).for_length(length)
    checkpoint = checkpoint.with_draft_layer() if mtp else checkpoint
    checkpoint = checkpoint.with_vision() if vision else checkpoint
    _ = checkpoint.companions  # For `save_model`, by when a trainer may have deleted the folder.

    make_room_for(declared_shapes(checkpoint, dtype, quantization), mesh)
    loader = Loader(checkpoint, dtype, mesh, quantization)
    _ = checkpoint.kv_scales  # Likewise, for an engine.
    loader.warn_of_unused()
    unused_tensors = loader.unused_tensors()
    loader.load()
    loader.model.checkpoint = checkpoint.changed(
        checksums=base_checksums(loader.model), unused_tensors=unused_tensors, adapters=()
    )
    attach(loader.model, checkpoint.adapters)
    return loader.model


def open_model(
    source: str | os.PathLike[str],
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    config_overrides: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Opens a checkpoint, or a PEFT adapter with its base. The arguments are `load_model`'s."""
    files = Files.find(source, revision)
    peft = None if adapter is None else PeftFolder.open(Files.find(adapter))
    if files.has(ADAPTER) and (peft is None or peft.files.folder.samefile(files.folder)):
        peft = PeftFolder.open(files)
        files = peft.base()
    else:
        check_is_no_adapter(files)
    checkpoint = Checkpoint.of_files(files, config_overrides)
    return checkpoint if peft is None else _with_adapter(checkpoint, peft)


def _with_adapter(base: Checkpoint, peft: PeftFolder) -> Checkpoint:
    """Returns a checkpoint with all of a PEFT folder, though only `with_vision` loads the tower."""
    base = with_head_of(peft, base)
    if peft.files.matching(INPUT_FILES):
        base = base.changed(adapter_files=peft.files)
    checkpoint = with_replacements(peft, peft.to_read_against(base))
    adapters = peft.read(abstract_decoder(checkpoint.config, "float32"))
    text_model = dataclasses.replace(checkpoint.config, vision=None)
    return checkpoint.changed(
        config=text_model, adapters=adapters, left_out=peft.left_out(text_model)
    )
