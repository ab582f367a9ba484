"""The model that is timed, described so that any process can build it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from cbjax.bench.shapes import SHAPES
from cbjax.checkpoints.checkpoint import Checkpoint


@dataclasses.dataclass(frozen=True)
class Subject:
    """`model` is a name in `SHAPES`, a Hub id or a folder."""

    model: str
    random_weights: bool
    config_overrides: Mapping[str, Any]

    @property
    def is_random(self) -> bool:
        return self.random_weights or self.model in SHAPES

    def open(self) -> Checkpoint:
        if self.model in SHAPES:
            return Checkpoint.describe(SHAPES[self.model], self.config_overrides)
        return Checkpoint.open(self.model, config_overrides=self.config_overrides)
