"""A sample as the scheduler sees it, and the pieces of it that steps compute."""

import dataclasses
from typing import Generic, Literal, NamedTuple, TypeVar

StepKind = Literal["prefill", "decode", "mixed"]
STEP_KINDS: tuple[StepKind, ...] = "prefill", "decode", "mixed"


@dataclasses.dataclass(eq=False, kw_only=True)
class Sequence:
    """Invariant: `scheduled <= length <= max_length`.

    Attributes:
        token_ids: The prompt, then the confirmed tokens: those that have reached the host.
        length: Counts those, and the tokens that are sampled but still in flight.
        scheduled: The tokens whose KV is in the pool, or on its way there.
        reserved: The tokens that `pages` have room for.
        slot: Its row in the device's tables while it runs, and -1 otherwise.
        pages: For each layer group, the blocks of each page that it holds.
        epoch: Goes up when it loses its pages, which voids its results in flight.
    """

    token_ids: list[int]
    max_length: int
    length: int = 0
    scheduled: int = 0
    reserved: int = 0
    slot: int = -1
    pages: list[list[list[int]]] = dataclasses.field(default_factory=list)
    epoch: int = 0


S = TypeVar("S", bound=Sequence)


class Chunk(NamedTuple, Generic[S]):
    """Tokens [start, end) of a sequence. A chunk that reaches its last token `samples` the next."""

    sequence: S
    start: int
    end: int
    samples: bool
    epoch: int

    @property
    def is_current(self) -> bool:
        """Whether its token may still be confirmed: not once its sequence has lost its pages."""
        return self.epoch == self.sequence.epoch
