"""Keeps lowered programs on disk, inside JAX's compilation cache.

That cache is keyed by the lowered program, and lowering a step with Mosaic kernels takes seconds.
This one is keyed by what a program is made from, so it serves only programs that are all ours.
"""

import functools
import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax
import jax
import jax.numpy as jnp
import jaxlib
from flax import nnx
from jax import export

from cbjax.models.decoder import Decoder
from cbjax_kernels import ExpertSpec, RecurrenceSpec

TRACED_SETTINGS = "jax_enable_x64", "jax_default_matmul_precision"
PLAIN = str | int | float | ExpertSpec | RecurrenceSpec | None
DIGEST_BYTES = hashlib.sha256().digest_size


class LoweringCache:
    """`facts` has whatever shapes the programs, beside the model and their arguments' shapes.

    It is off if JAX's cache is off or remote, if the model has a module that is not ours or
    spans devices, or if there is no digest of cbjax's `source`.
    """

    def __init__(self, model: Any, devices: list[Any], source: bytes | None, facts: object) -> None:
        folder, device = jax.config.jax_compilation_cache_dir, devices[0]
        settings = _settings_of(model) if type(model) is Decoder and len(devices) == 1 else None
        is_on = folder and "://" not in folder and jax.config.jax_enable_compilation_cache
        self._folder = Path(folder) / "cbjax-lowered" if is_on and settings and source else None
        self._platform = "cuda" if device.platform == "gpu" else device.platform
        versions = jax.__version__, jaxlib.__version__, flax.__version__
        self._origin = repr((source, versions, device.device_kind, settings, facts))

    def stand_in(self, name: str, program: Callable[..., Any], *arguments: Any) -> Any:
        """A function that does what `program` does with arguments of these shapes."""
        if self._folder is None:
            return program
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        settings = [getattr(jax.config, setting) for setting in TRACED_SETTINGS]
        key = repr((self._origin, self._platform, settings, name, shapes))
        path = self._folder / hashlib.sha256(key.encode()).hexdigest()
        content = _load(path)
        if content is None:
            lowered = export.export(jax.jit(program), platforms=[self._platform])(*shapes)
            _store(path, content := lowered.serialize())
        # Always by way of the bytes, so that JAX's cache sees one program on a miss and on a hit.
        return functools.wraps(program)(_caller(export.deserialize(content)))


def _settings_of(model: Decoder) -> list[Any] | None:
    """What its modules hold beside weights, or None if one is a user's or holds a function."""
    settings: list[Any] = [model.config]
    for path, module in nnx.iter_modules(model):
        fields = {name: x for name, x in vars(module).items() if not isinstance(x, nnx.Module)}
        is_ours = isinstance(module, nnx.List) or type(module).__module__.startswith("cbjax.")
        if not is_ours or any(callable(x) for x in fields.values() if type(x) is not nnx.Param):
            return None
        if fields.get("config", model.config) != model.config:
            settings.append(fields["config"])
        plain = {name: x for name, x in fields.items() if isinstance(x, PLAIN)}
        settings.append((path, type(module).__name__, sorted(plain.items())))
    return settings


def _caller(exported: export.Exported) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        # JAX cannot see inside, and would hand every weight to a program that reads only one.
        leaves, structure = jax.tree.flatten(arguments)
        used = set(exported.module_kept_var_idx)
        leaves = [x if i in used else jnp.zeros_like(x) for i, x in enumerate(leaves)]
        return exported.call(*jax.tree.unflatten(structure, leaves))

    return call


def _load(path: Path) -> bytearray | None:
    """The checksum exposes a file that a full disk or a second writer has spoiled."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
    return bytearray(content) if hashlib.sha256(content).digest() == checksum else None


def _store(path: Path, content: bytearray) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(content).digest() + content)
    except OSError as error:
        warnings.warn(f"cannot write to the compilation cache: {error.strerror}", stacklevel=1)
