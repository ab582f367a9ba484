"""`ModelArgs`: the named arrays that a request hands to the model's layers."""

import functools
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbjax.utils import checks

DECLARE_IT = (
    "declare it with a default, in Engine(model_args=...) or config=EngineConfig(model_args=...)"
)


class ModelArgs(Mapping[str, np.ndarray]):
    """Read-only arrays by name, on the host. Two of these are equal if their arrays' bits are.

    Users' pickled completions name this class, so it stays in this module.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = dict(arrays)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return repr(self._arrays)

    @functools.cached_property
    def digest(self) -> bytes:
        """A hash of the names and the arrays, for the key of the prefix cache."""
        hasher = hashlib.sha256()
        for name, array in sorted(self.items()):
            hasher.update(repr((name, array.shape, array.dtype.name)).encode())
            hasher.update(array.tobytes())
        return hasher.digest()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        arrays = {name: np.asarray(value) for name, value in other.items()}
        return self.digest == ModelArgs(arrays).digest


def model_args(name: str, value: Any) -> ModelArgs:
    """Checks an option, and copies its arrays, so that later edits cannot reach a request."""
    if isinstance(value, ModelArgs):
        return value
    if isinstance(value, list | tuple):
        raise ValueError(
            f"{name} must be a dict, not a {type(value).__name__}; "
            "for values that differ by prompt, give one SamplingParams per prompt"
        )
    arrays = {}
    for key, array in checks.mapping(name, value).items():
        checks.text(f"each key of {name}", key)
        arrays[key] = _frozen_copy(f"{name}[{key!r}]", array)
    return ModelArgs(arrays)


def default_model_args(name: str, value: Any) -> ModelArgs:
    """Checks an engine's option. Its arrays get the dtypes that they will have on the device."""
    arrays = {}
    for key, array in model_args(name, value).items():
        arrays[key] = _cast(f"{name}[{key!r}]", array, jax.dtypes.canonicalize_dtype(array.dtype))
    return ModelArgs(arrays)


def merged_args(old: Mapping[str, Any] | None, new: Any) -> ModelArgs:
    """Returns a request's arrays with a keyword's over them, name by name."""
    return ModelArgs({**(old or {}), **model_args("model_args", new)})


def with_default_args(
    given: Mapping[str, Any] | None, defaults: Mapping[str, Any] | None
) -> ModelArgs | None:
    """Returns a request's value for each of an engine's names, in the default's dtype."""
    resolved = dict(defaults or {})
    for key, array in (given or {}).items():
        name = f"model_args[{key!r}]"
        if key not in resolved:
            raise ValueError(f"model_args has {key!r}, and the engine does not; {DECLARE_IT}")
        default = resolved[key]
        if array.shape != default.shape:
            raise ValueError(
                f"{name} has shape {array.shape}, and the engine's default has {default.shape}"
            )
        resolved[key] = _cast(name, array, default.dtype)
    return ModelArgs(resolved) if resolved else None


def _frozen_copy(name: str, value: Any) -> np.ndarray:
    try:
        array = np.array(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from error
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    if not is_float and array.dtype.kind not in "biu":
        raise ValueError(f"{name} must be an array of real numbers, not {value!r:.60}")
    if is_float and np.isnan(array).any():
        raise ValueError(f"{name} has NaN in it")
    array.flags.writeable = False
    return array


def _cast(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Casts an array. Floats may be rounded, and any other change of a value is refused."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        keeps_values = np.array_equal(np.isfinite(cast), np.isfinite(array))
    else:
        keeps_values = np.array_equal(cast, array)
    if not keeps_values:
        raise ValueError(f"{name} has values that the engine's default dtype, {dtype}, cannot hold")
    cast.flags.writeable = False
    return cast
