"""Records the value that planning chooses for each option, and the reason."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from cbjax.config import EngineConfig
from cbjax.utils.units import format_bytes

T = TypeVar("T")


class Choices:
    """An `EngineConfig` that is being filled in, with the reason for each value."""

    def __init__(self, user: EngineConfig) -> None:
        self.user = user
        self._values: dict[str, Any] = {}
        self._reasons: dict[str, str] = {}

    @property
    def config(self) -> EngineConfig:
        return dataclasses.replace(self.user, **self._values)

    @property
    def reasons(self) -> tuple[str, ...]:
        return tuple(
            f"{name} is {_shown(name, value)}: {self._reasons[name]}"
            for name, value in self._values.items()
        )

    def choose(self, name: str, default: T, why: str) -> T:
        """Records and returns the user's value if there is one, and else `default`."""
        given = getattr(self.user, name)
        if given is None:
            return self.settle(name, default, why)
        return self.settle(name, given, "as configured")

    def keep(self, *names: str) -> None:
        """Records the user's values of fields whose default is the same on every device."""
        for name in names:
            value = getattr(self.user, name)
            is_default = value == getattr(EngineConfig, name)
            self.settle(name, value, "the default" if is_default else "as configured")

    def settle(self, name: str, value: T, why: str) -> T:
        """Records and returns a value, in place of any earlier choice."""
        self._values[name] = value
        self._reasons[name] = why
        return value


def _shown(name: str, value: Any) -> object:
    if name.endswith("_bytes"):
        return format_bytes(value)
    return dict(value) if isinstance(value, Mapping) else value
