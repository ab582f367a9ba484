"""One sample's text: its tokens decoded, up to a stop string."""

from cbjax.sampling import SamplingParams
from cbjax.text.detokenizer import Detokenizer
from cbjax.text.replies.parser import Parser
from cbjax.text.replies.reply_format import ReplyFormat
from cbjax.text.stops import StopFilter, Stops
from cbjax.text.tokenizer import Tokenizer


class OutputText:
    """One sample's text, up to its stop string. Without a tokenizer it stays empty.

    `constrained` is the format of the reply, if a constraint holds it to one.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        prompt_ids: list[int],
        params: SamplingParams,
        stops: Stops,
        constrained: ReplyFormat | None = None,
    ) -> None:
        self._detokenizer = None
        if tokenizer:
            # A constraint holds for each token's own text, whatever the prompt ends with.
            context = tokenizer.plain_context if constrained else prompt_ids
            self._detokenizer = Detokenizer(tokenizer, context, params.skip_special_tokens)
        self._marks = stops.marks
        self._has_stops = bool(stops.by_spelling)
        self.stop_string: str | None = None
        self._stops = StopFilter(stops, params.include_stop_in_text)
        self._without_marks = stops.without_marks
        # A stop string in the reasoning could only cut off the answer or call that has to follow.
        self._reasoning: Parser | None = None
        if constrained and constrained.reasoning and not constrained.allows_free_text:
            self._reasoning = constrained.parser() if self._has_stops else None
        self._min_length = len(prompt_ids) + (params.min_new_tokens or 0)
        self._read = len(prompt_ids)
        self._pieces: list[str] = []
        self._taken = 0

    def read(self, token_ids: list[int], end: int) -> None:
        """Catches up with `token_ids[:end]`, which start with the prompt."""
        if self._detokenizer and not self.stop_string and end > self._read:
            push, new_ids = self._detokenizer.push, token_ids[self._read : end]
            if self._marks:
                piece = "".join(push([token]) + self._marks.get(token, "") for token in new_ids)
            else:
                piece = push(new_ids)
            if self._has_stops:
                reasoning, piece = self._split_off_reasoning(piece)
                piece = reasoning + self._stops.push(piece, armed=end > self._min_length)
                self.stop_string = self._stops.found
            self._pieces.append(piece)
            self._read = end

    def stream(self, token_ids: list[int]) -> str:
        """Reads all of `token_ids`, and takes the new text. Most often that is one token's."""
        detokenizer, end = self._detokenizer, len(token_ids)
        is_single = end == self._read + 1 and not self._has_stops
        if not (detokenizer and is_single and (piece := detokenizer.known_text(token_ids[-1]))):
            self.read(token_ids, end)
            return self.take_new()
        self._pieces.append(piece)
        self._read = end
        self._taken += 1
        return piece

    def close(self, token_ids: list[int], end: int) -> str:
        """Reads for the last time, lets go of what was held back, and returns the whole text."""
        self.read(token_ids, end)
        if self._detokenizer and not self.stop_string:
            self._pieces.append(self._stops.flush() + self._detokenizer.flush())
        return "".join(self._pieces)

    def take_new(self) -> str:
        """The text that has come since the last call."""
        new, self._taken = self._pieces[self._taken :], len(self._pieces)
        return "".join(new)

    def _split_off_reasoning(self, piece: str) -> tuple[str, str]:
        """The start of the piece in which stop strings do not count, and the rest."""
        if self._reasoning is None:
            return "", piece
        piece = self._without_marks(piece)
        parts = self._reasoning.push(piece, is_last=False)
        rest = parts.content + (self._reasoning.call_so_far or "")
        if rest or parts.calls:
            self._reasoning = None
        cut = max(len(piece) - len(rest), 0)
        return piece[:cut], piece[cut:]
