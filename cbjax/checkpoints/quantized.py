"""What a checkpoint declares of its quantization, known before its weights are fetched.

It decides what is refused, and how an engine is planned. The tensors decide what is loaded.
"""

import contextlib
import dataclasses
import fnmatch
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from cbjax.checkpoints import hub
from cbjax.checkpoints.files import MODELOPT_FILE, QUANTIZERS_FILES, Files
from cbjax.checkpoints.hf_format import INDEX_SUFFIX, Safetensors, weights_file
from cbjax.checkpoints.packed_tensors import fp8_packing
from cbjax.models.packing import is_experts
from cbjax_kernels import Packing
from cbjax_kernels.packed import MXFP4

# Tensors that change what the weight beside them means. cbjax reads only FP8's, if declared.
FOREIGN = re.compile(
    r"\.(qweight|scales|scale_weight|weight_packed|weight_scale_2|weight_global_scale"
    r"|weight_zero_point|pre_quant_scale|SCB|lora_A)"
)
MODIFIERS = re.compile(rf"{FOREIGN.pattern}|\.weight_scale")
ALL = sys.maxsize  # For a block that spans an axis.
EVERY_MODULE = re.compile("")
CONFIG_FIELDS = "quantization_config", "compression_config", "quantization"
# The rows and inputs that share a scale, by ModelOpt's `quant_algo`.
MODELOPT_BLOCKS = {
    "FP8": (ALL, ALL),
    "FP8_PER_CHANNEL_PER_TOKEN": (1, ALL),
    "FP8_PB_WO": (128, 128),
}


class Target(NamedTuple):
    """Modules in FP8, and the rows and inputs that share a scale in them."""

    modules: re.Pattern[str]
    block: tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Quantization:
    """A checkpoint's format. FP8 is for its `targets`, less the `ignored` modules."""

    format: Literal["fp8", "mxfp4"]
    targets: tuple[Target, ...] = ()
    ignored: re.Pattern[str] | None = None

    @property
    def blocks(self) -> list[tuple[int, int]]:
        return [target.block for target in self.targets]

    def packing(self, spellings: list[str], inputs: int) -> Packing | None:
        """That of a projection, given the names that its module may have in the checkpoint."""
        if self.format == "mxfp4":
            return MXFP4 if is_experts(spellings[0]) else None
        if self.ignored and any(map(self.ignored.match, spellings)):
            return None
        blocks = (block for modules, block in self.targets if any(map(modules.match, spellings)))
        return next((fp8_packing(block[1], inputs) for block in blocks), None)


def declared_in_config(fields: Mapping[str, Any]) -> Quantization | None:
    """Raises if the fields of a config.json declare a format that cbjax does not read."""
    for own in fields, fields.get("text_config") or {}:
        for field in CONFIG_FIELDS:
            if details := own.get(field):
                return _read(details if isinstance(details, dict) else {}, field, fields)
    return None


def declared_in_files(files: Files, in_config: Quantization | None) -> Quantization | None:
    """Some tools say nothing in config.json, but leave a file of their own, and tensors' names."""
    declared = in_config
    for name, tool in QUANTIZERS_FILES.items():
        if (settings := files.read_json(name)) is not None:
            try:
                details = settings.get("quantization") if name == MODELOPT_FILE else None
                declared = _read({**(details or {}), "quant_method": tool}, name, {})
            except (ValueError, TypeError) as error:
                raise ValueError(f"{files.name} has {name}, and {error}") from error
    check_names(files.name, _tensor_names(files), declared)
    return declared


def check_names(checkpoint: str, tensors: Iterable[str], declared: Quantization | None) -> None:
    unread = FOREIGN if declared and declared.format == "fp8" else MODIFIERS
    if modifier := next(filter(unread.search, tensors), None):
        raise ValueError(
            f"{checkpoint} has {modifier}, so it holds an adapter, or is quantized in a way that "
            "is not supported or not declared; use an unquantized checkpoint with adapters merged"
        )


def _tensor_names(files: Files) -> Iterable[str]:
    """As far as they are known without the weights. Loading checks them all."""
    if files.is_converted():
        return ()
    main_file = weights_file(files)
    if main_file.endswith(INDEX_SUFFIX):
        names = (files.read_json(main_file) or {}).get("weight_map")
        return names if isinstance(names, dict) else ()
    if (files.folder / main_file).exists():
        with contextlib.suppress(ValueError):  # Planning needs no weights, so they may be damaged.
            return Safetensors(files).headers
    return hub.tensor_names(files.name, files.folder, main_file) if files.on_hub else ()


def _read(details: Mapping[str, Any], field: str, config: Mapping[str, Any]) -> Quantization:
    try:
        return _read_method(details, details.get("quant_method", field), config)
    except AttributeError as error:
        raise ValueError(f"{field} is malformed: {error}") from error


def _read_method(
    details: Mapping[str, Any], method: Any, config: Mapping[str, Any]
) -> Quantization:
    match str(method).lower():
        case "mxfp4" if config.get("model_type") == "gpt_oss":
            return Quantization("mxfp4")
        case "fp8":
            return _block_fp8(details)
        case "compressed-tensors":
            return _compressed_tensors(details)
        case "fbgemm_fp8":
            ignored = details.get("modules_to_not_convert")
            return Quantization("fp8", (Target(EVERY_MODULE, (1, ALL)),), _pattern(ignored))
        case "modelopt" if block := MODELOPT_BLOCKS.get(str(details.get("quant_algo")).upper()):
            ignored = details.get("exclude_modules") or details.get("ignore")
            return Quantization("fp8", (Target(EVERY_MODULE, block),), _pattern(ignored))
    raise _unsupported(details.get("quant_algo") or method)


def _block_fp8(details: Mapping[str, Any]) -> Quantization:
    for field, known in ("fmt", "e4m3"), ("scale_fmt", "float"), ("expert_dtype", "fp8"):
        if details.get(field) not in (None, known):
            raise _unsupported(f"fp8 with {field} {details[field]}")
    block = _block(details.get("weight_block_size") or (ALL, ALL))
    ignored = details.get("modules_to_not_convert") or details.get("ignored_layers")
    return Quantization("fp8", (Target(EVERY_MODULE, block),), _pattern(ignored))


def _compressed_tensors(details: Mapping[str, Any]) -> Quantization:
    sparsity = (details.get("sparsity_config") or {}).get("format", "dense")
    if details.get("transform_config") or sparsity != "dense":
        raise _unsupported("compressed-tensors with transforms or sparse storage")
    targets = []
    for group in (details.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
            blocks = {
                "tensor": (ALL, ALL),
                "channel": (1, ALL),
                "group": (1, weights.get("group_size")),
                "block": weights.get("block_structure"),
            }
            strategy = weights.get("strategy") or "tensor"
            if kind != "float8" or strategy not in blocks or weights.get("symmetric") is False:
                raise _unsupported(f"compressed-tensors in {kind} by {strategy}")
            if re.search("int|e8m0", str(weights.get("scale_dtype"))):
                raise _unsupported("compressed-tensors in MXFP8")
            names = group.get("targets") or ["Linear"]
            modules = EVERY_MODULE if "Linear" in names else _pattern(names)
            targets.append(Target(modules, _block(blocks[strategy])))
    return Quantization("fp8", tuple(targets), _pattern(details.get("ignore")))


def _block(sizes: Any) -> tuple[int, int]:
    match sizes:
        case [int(rows), int(inputs)] if rows > 0 and inputs > 0:
            return rows, inputs
    raise ValueError(f"a block of FP8 must be two positive integers, not {sizes!r}")


def _pattern(modules: Iterable[str] | None) -> re.Pattern[str]:
    """Each is `re:` and a regex, or a glob for a module's name, its end, or a module around it."""
    patterns = [
        x[3:] if x.startswith("re:") else rf"(.*\.)?{fnmatch.translate(x.rstrip('.'))[:-2]}(\.|$)"
        for x in map(str, modules or ())
    ]
    try:
        return re.compile("|".join(f"(?:{x})" for x in patterns) or "(?!)")
    except re.error as error:
        raise ValueError(f"a pattern for quantized modules is not a regex: {error}") from error


def _unsupported(method: Any) -> ValueError:
    return ValueError(
        f"quantized checkpoints ({method}) are not supported; use unquantized weights, "
        "or FP8 in a format that docs/quantization.md lists"
    )
