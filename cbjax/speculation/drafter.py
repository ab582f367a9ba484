"""The interface of a drafter. A wrong draft costs time, and never changes a sample."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

from cbjax.request import Sample


class Guess(NamedTuple):
    """The tokens that may follow a sample's `token_ids`.

    Attributes:
        kind: The key under which acceptance rates are tracked.
        on_device: Whether the step should use the newer guess in the device's `State.drafts`.
    """

    token_ids: Sequence[int]
    kind: Hashable = None
    on_device: bool = False


class Drafter(Protocol):
    """A source of drafts. To add one, list it in `speculator.DRAFTERS` and in `EngineConfig`."""

    def propose(self, samples: Sequence[Sample], count: int) -> list[Guess | None]:
        """Returns a guess of up to `count` tokens, or None, for each sample."""
