"""One sample's position in its grammar, and the masks that follow from it."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from cbjax.text.constraints.unique_items import ReplyGuard
from cbjax.text.constraints.vocabulary import Vocabulary
from cbjax.text.replies.reply_format import ReplyFormat

# In an error, a place in the grammar and the lines around it, which the user has never seen.
GRAMMARS_SOURCE = re.compile(r"^at \d+\(\d+\): |\n( +\d+ \||<non-verbose/>).*", re.DOTALL)
LONGEST_CAUSE = 500
CUT_SHORT = (
    "a stop string or token ended the output where its text breaks the constraint; "
    "leave that stop out, or set include_stop_in_text if the constraint ends with it"
)
UNREADABLE_CALL = (
    "a call follows its schema and yet cannot be read, "
    "as when a number is too large for a float or a nested string holds the call's markup"
)


class Constraint:
    """One sample's position in its grammar. `model` is the pydantic model behind it, if any."""

    def __init__(
        self,
        matcher: Any,
        vocabulary: Vocabulary,
        form: ReplyFormat,
        unique_items: ReplyGuard | None,
        model: Any,
    ) -> None:
        self.matcher, self.vocabulary, self.unique_items = matcher, vocabulary, unique_items
        self._form, self._model = form, model
        self._consumed = 0

    @property
    def failure(self) -> str | None:
        """Why it cannot go on, such as a limit on its work. llguidance then allows only an EOS."""
        if self.matcher.is_error():
            return f"the constraint could not be followed: {cause_of(self.matcher.get_error())}"
        return self.unique_items.failure if self.unique_items else None

    def follow(self, token_ids: list[int], output_start: int) -> None:
        new = token_ids[output_start + self._consumed :]
        self.matcher.consume_tokens(new)
        self._consumed += len(new)
        if self.unique_items and not self.matcher.is_error():
            self.unique_items.follow(new)

    def fault_at_eos(self, output_ids: list[int]) -> str | None:
        """What is wrong with an output that the grammar ended. `output_ids` lack the EOS."""
        if self._model is None and not self._form.calls:
            return None
        parser = self._form.parser()
        text = self.vocabulary.text_of(output_ids).decode(errors="replace")
        parts = parser.push(text, is_last=True)
        if parser.has_malformed_call:
            return UNREADABLE_CALL
        return None if parts.calls or not self._model else self._models_objection(parts.content)

    def fault_in(self, text: str) -> str | None:
        """What is wrong with a text that a user's stop ended. It uses up a new constraint."""
        token_ids = self.vocabulary.trie.greedy_tokenize(text)
        if self.matcher.validate_tokens(token_ids) < len(token_ids):
            return CUT_SHORT
        self.follow(token_ids, 0)
        if not self.matcher.is_accepting():
            return CUT_SHORT
        return self.failure or self.fault_at_eos(token_ids)

    def _models_objection(self, text: str) -> str | None:
        """A model's validators can demand more than a schema can say."""
        try:
            self._model.model_validate_json(text)
        except Exception as error:  # A validator is the user's code, and can raise anything.
            return f"the output follows the schema, but the model refuses it: {error}"
        return None


def allowed_tokens(constraints: Sequence[Constraint], shape: tuple[int, ...]) -> np.ndarray:
    """A bit for each token, in a row for each constraint. Further rows mean nothing."""
    import llguidance.numpy

    width = len(constraints[0].vocabulary.spellings)
    masks = np.zeros(llguidance.numpy.get_bitmask_shape(shape[0], width), np.int32)
    matchers = [(constraint.matcher, row) for row, constraint in enumerate(constraints)]
    llguidance.numpy.fill_next_token_bitmask_par(_threads(), matchers, masks)
    for mask, constraint in zip(masks, constraints, strict=False):
        if constraint.unique_items:
            banned = np.fromiter(constraint.unique_items.banned_tokens(), np.uint32)
            np.bitwise_and.at(mask.view(np.uint32), banned // 32, ~(1 << banned % 32))
    return masks[:, : shape[1]]


def cause_of(error: str) -> str:
    """The part of llguidance's error that means something to a user."""
    return GRAMMARS_SOURCE.sub("", error)[:LONGEST_CAUSE]


@functools.cache
def _threads() -> Any:
    import llguidance

    return llguidance.LLExecutor()
