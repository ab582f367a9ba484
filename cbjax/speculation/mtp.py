"""Drafts what the checkpoint's draft layer predicts: see `execution/features/draft_layer.py`."""

from collections.abc import Sequence

from cbjax.request import Sample
from cbjax.speculation.drafter import Guess


class MtpDrafter:
    """The `Drafter` for multi-token prediction, whose drafts come with each sampled token."""

    def propose(self, samples: Sequence[Sample], count: int) -> list[Guess | None]:
        return [
            Guess(sample.predicted, on_device=True) if sample.predicted else None
            for sample in samples
        ]
