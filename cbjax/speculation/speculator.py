"""Chooses how many tokens each row of a step drafts. It reads no clock."""

import dataclasses
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable

import numpy as np

from cbjax.planning.buckets import smallest_holding
from cbjax.planning.plan import Plan
from cbjax.request import Sample
from cbjax.scheduling import drafts
from cbjax.scheduling.scheduler import Scheduler
from cbjax.scheduling.sequence import ON_DEVICE, Drafts, ScheduledStep
from cbjax.speculation.drafter import Drafter, Guess
from cbjax.speculation.mtp import MtpDrafter
from cbjax.speculation.ngram import NgramDrafter

DRAFTERS: dict[str, Callable[[], Drafter]] = {"ngram": NgramDrafter, "mtp": MtpDrafter}
MEMORY = 0.98  # The weight that a guessed token keeps with each later one.
LEAST_GAIN = 1.1  # For what the estimate of a step's cost leaves out.


@dataclasses.dataclass
class Acceptance:
    """How often the recent guesses of one kind were right, token by token."""

    right: float = 1
    tried: float = 2

    @property
    def chance(self) -> float:
        return self.right / self.tried

    def add(self, is_right: bool) -> None:
        self.right = self.right * MEMORY + is_right
        self.tried = self.tried * MEMORY + 1


class Speculator:
    """The chooser of drafts, which aims at the most tokens for a step's cost.

    Each guess is held to the tokens that came, whether or not a step verified it. So drafting that
    has stopped starts again when it would pay.

    Attributes:
        needs_last_tokens: Whether the next step should wait for the last one's tokens. It should if
            that had drafts from the host, since a guess past them would mostly be wrong.
    """

    def __init__(self, plan: Plan, scheduler: Scheduler[Sample]) -> None:
        self._scheduler = scheduler
        self._drafter = DRAFTERS[plan.config.speculation]()
        self.needs_last_tokens = False
        self._limits, self._buckets = plan.drafting, plan.buckets
        self._most_tokens = min(plan.max_tokens, plan.buckets.max_rows)
        self._acceptance: dict[Hashable, Acceptance] = defaultdict(Acceptance)
        self._earlier: list[tuple[Sample, int, Guess]] = []  # Each with its position.

    def add_drafts(self, step: ScheduledStep[Sample]) -> None:
        """Sets the `drafts` of a step that is being scheduled."""
        self._learn()
        self.needs_last_tokens = False
        if step.rows <= self._limits.max_rows:
            drafts.add_drafts(self._scheduler, step, self._wanted(step))

    def _wanted(self, step: ScheduledStep[Sample]) -> Drafts:
        most = self._limits.max_drafts
        token_ids = np.zeros((len(step.decodes), most), np.int32)
        if step.chunks:  # Only a step of decodes verifies, but a draft layer may predict.
            return Drafts(np.zeros(len(step.decodes), np.int32), token_ids, depth=1)
        # A constraint's masks and a record of routes need each position on the host.
        rows = [i for i, x in enumerate(step.decodes) if not (x.request.constraint or x.routes)]
        samples = [step.decodes[row] for row in rows]
        guesses = self._drafter.propose(samples, most + 1)

        chances = np.zeros((step.rows, most))
        for row, sample, guess in zip(rows, samples, guesses, strict=True):
            if guess is None:
                continue
            self._earlier.append((sample, len(sample.token_ids), guess))
            if guess.on_device:
                token_ids[row], ahead, count = ON_DEVICE, 0, len(guess.token_ids)
            else:  # It has to be right about a token that is in flight too.
                ahead = step.lengths.item(row) - len(sample.token_ids)
                count = len(ids := guess.token_ids[ahead:][:most])
                token_ids[row, :count] = ids
            chance = self._acceptance[guess.kind].chance
            chances[row, :count] = chance ** (ahead + 1 + np.arange(count))
        counts = self._choose(chances)
        self.needs_last_tokens = bool((token_ids[counts > 0] != ON_DEVICE).any())
        return Drafts(counts, token_ids, depth=min(counts.max(initial=0) + 1, most))

    def _choose(self, chances: np.ndarray) -> np.ndarray:
        """Fills the best bucket with the likeliest drafts, if that beats a step without any."""
        rows, free = len(chances), self._limits.free_tokens
        likeliest = np.argsort(-chances, axis=None, kind="stable")[: np.count_nonzero(chances)]
        expected = rows + np.cumsum(chances.ravel()[likeliest])
        best, taken = LEAST_GAIN * rows / (free + smallest_holding(self._buckets.decodes, rows)), 0
        for size in self._buckets.decodes:
            count = min(min(size, self._most_tokens) - rows, len(likeliest))
            if count > 0 and (rate := expected[count - 1] / (free + size)) > best:
                best, taken = rate, count
        return np.bincount(likeliest[:taken] // chances.shape[1], minlength=rows)

    def _learn(self) -> None:
        for sample, position, guess in self._earlier:
            came = sample.token_ids[position : position + len(guess.token_ids)]
            right = sum(itertools.takewhile(bool, map(operator.eq, came, guess.token_ids)))
            for nth in range(min(right + 1, len(came))):
                self._acceptance[guess.kind].add(nth < right)
        self._earlier.clear()
