"""Recognizes the quantized checkpoints that cbjax cannot read, before their weights are fetched."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from cbjax.checkpoints.files import INDEX, QUANTIZERS_FILES, Files
from cbjax.checkpoints.hf_format import SINGLE_FILE

# Tensors that change what the weight beside them means.
MODIFIERS = re.compile(r"\.(qweight|scales|weight_scale|scale_weight|weight_packed|SCB|lora_A)")


def check_config(fields: Mapping[str, Any]) -> None:
    for field in "quantization_config", "compression_config", "quantization":
        if details := fields.get(field):
            method = details.get("quant_method", field) if isinstance(details, dict) else details
            if (method, fields.get("model_type")) != ("mxfp4", "gpt_oss"):
                raise ValueError(_unsupported(method))


def check_unquantized(files: Files) -> None:
    """Some tools say nothing in config.json, but leave a file of their own, and tensors' names."""
    for name, tool in QUANTIZERS_FILES.items():
        if (settings := files.read_json(name)) is not None:
            details = settings.get("quantization")
            method = details.get("quant_algo") if isinstance(details, dict) else None
            raise ValueError(f"{files.name} has {name}, and {_unsupported(method or tool)}")
    if not (files.folder / SINGLE_FILE).exists():  # It would win over the index.
        names = (files.read_json(INDEX) or {}).get("weight_map")
        check_names(files.name, names if isinstance(names, dict) else ())


def check_names(checkpoint: str, tensors: Iterable[str]) -> None:
    if modifier := next(filter(MODIFIERS.search, tensors), None):
        raise ValueError(
            f"{checkpoint} has {modifier}, so it is quantized or holds an adapter; "
            "use an unquantized checkpoint with its adapters merged"
        )


def _unsupported(method: Any) -> str:
    return f"quantized checkpoints ({method}) are not supported; use the unquantized one"
