"""Tiny checkpoints as quantizers write them, each beside transformers on the expanded weights."""

import copy
import re

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from cbjax.models.protocol import named_weights
from cbjax_kernels import Packed
from tests.tiny import GPT_OSS, Reference, Tiny, edit_json

PROJECTION = re.compile(r"\.layers\..*(_proj(_qkvz?|_z|_with_mqa)?|\.w[123])(\.weight)?$")
WHOLE = 10**6


def block_fp8(block=(16, 16)):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    return {"block": block, "suffix": "_scale_inv", "config": config}


def compressed(strategy, **fields):
    block = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "block": (32, 32)}[strategy]
    weights = {"num_bits": 8, "type": "float", "strategy": strategy, "block_structure": block}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights | fields}}
    config = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}
    return {"block": block, "suffix": "_scale", "config": config}


def fp8_tensors(tensors, block, suffix, skip="(?!)"):
    """Their FP8 form, and what that stands for. Scales vary, so that a misplaced one shows."""
    torch.manual_seed(0)
    stored, expanded = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if PROJECTION.search(name) and not re.search(skip, name):
            *outer, rows, inputs = weight.shape
            grid = *outer, -(-rows // block[0]), -(-inputs // block[1])
            scales = weight.abs().max() / 448 * (1 + 3 * torch.rand(grid))
            each = scales[..., torch.arange(rows) // block[0], :][
                ..., torch.arange(inputs) // block[1]
            ]
            stored[name] = (weight / each).to(torch.float8_e4m3fn)
            stored[name + suffix] = scales.squeeze() if block == (WHOLE, WHOLE) else scales
            expanded[name] = stored[name].float() * each
    return stored, expanded


def in_fp8(tiny, target, block, suffix, config, skip="(?!)", tensors=None):
    """A folder in FP8, and the `Reference` for it."""
    tensors = tensors or load_file(tiny.folder / "model.safetensors")
    folders = tiny.copy(target / "packed"), tiny.copy(target / "expanded")
    for folder, own in zip(folders, fp8_tensors(tensors, block, suffix, skip), strict=True):
        save_file(own, folder / "model.safetensors", {"format": "pt"})
    edit_json(folders[0] / "config.json", quantization_config=copy.deepcopy(config))
    return folders[0], Reference(folders[1])


def in_mxfp4(target, seed=0, **settings):
    """A gpt-oss in MXFP4, and transformers with its own expansion of those experts."""
    tiny, random = Tiny(target, "gpt_oss", **GPT_OSS | settings), np.random.default_rng(seed)
    tensors = load_file(target / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = experts, outputs, inputs // 32
        blocks = torch.tensor(random.integers(256, size=(*shape, 16), dtype=np.uint8))
        scales = torch.tensor(random.integers(121, 125, shape, dtype=np.uint8))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expanded = convert_moe_packed_tensors(blocks, scales).float()
        tiny.model.load_state_dict({name: expanded}, strict=False)
    folder = tiny.copy(target.parent / f"{target.name}-packed")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder, tiny


def rounded(tiny, group=None):
    """transformers with each row of each projection rounded to FP8 by PyTorch."""
    reference = Reference(tiny.folder)
    for name, weight in reference.model.named_parameters():
        if PROJECTION.search(name) or (".h." in name and weight.ndim == 2):
            is_transposed = reference.model.config.model_type in ("gpt2", "gpt_oss")
            rows = weight.data.mT if is_transposed and "self_attn" not in name else weight.data
            groups = rows.unflatten(-1, (-1, group or rows.shape[-1]))
            scales = groups.abs().amax(-1, keepdim=True) * (1 / 448)  # As XLA divides.
            groups.copy_((groups / scales).to(torch.float8_e4m3fn).float() * scales)
    return reference


def edit_tensors(folder, **changes):
    """None removes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: torch.as_tensor(x).clone() for name, x in tensors.items() if x is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def packings(model):
    """Those of its packed weights, by their modules' own names."""
    weights = named_weights(model).items()
    return {name.removesuffix(".weight"): x.packing for name, x in weights if isinstance(x, Packed)}
