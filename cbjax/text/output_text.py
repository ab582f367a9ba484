"""One sample's text: its tokens decoded, up to a stop string."""

from cbjax.sampling import SamplingParams, constraint_of
from cbjax.text.detokenizer import Detokenizer
from cbjax.text.stops import StopFilter, Stops
from cbjax.text.tokenizer import Tokenizer


class OutputText:
    """One sample's text, up to its stop string. Without a tokenizer it stays empty."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        prompt_ids: list[int],
        params: SamplingParams,
        stops: Stops,
    ) -> None:
        self._detokenizer = None
        if tokenizer:
            # A constraint holds for each token's own text, whatever the prompt ends with.
            context = tokenizer.plain_context if constraint_of(params) else prompt_ids
            self._detokenizer = Detokenizer(tokenizer, context, params.skip_special_tokens)
        self._marks = stops.marks
        self._stops = StopFilter(stops, params.include_stop_in_text)
        self._min_length = len(prompt_ids) + params.min_new_tokens
        self._read = len(prompt_ids)
        self._pieces: list[str] = []
        self._taken = 0

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    def read(self, token_ids: list[int], end: int) -> None:
        """Catches up with `token_ids[:end]`, which start with the prompt."""
        if self._detokenizer and not self.stop_string:
            push, new_ids = self._detokenizer.push, token_ids[self._read : end]
            if self._marks:
                piece = "".join(push([token]) + self._marks.get(token, "") for token in new_ids)
            else:
                piece = push(new_ids)
            self._pieces.append(self._stops.push(piece, armed=end > self._min_length))
            self._read = end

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
