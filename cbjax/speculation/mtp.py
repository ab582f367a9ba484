"""Drafts what the checkpoint's own draft layer predicts. `execution/draft_layer.py` runs that."""

from collections.abc import Sequence

from cbjax.request import Sample
from cbjax.speculation.drafter import Guess


class MtpDrafter:
    """The `Drafter` for multi-token prediction, whose drafts come with each sampled token."""

    def propose(self, samples: Sequence[Sample], count: int) -> list[Guess | None]:
        return [Guess(x.predicted, on_device=True) if x.predicted else None for x in samples]
