"""One sample's text: its tokens decoded, up to a stop string."""

from cbjax.sampling import SamplingParams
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
        is_constrained: bool = False,
    ) -> None:
        self._detokenizer = None
        if tokenizer:
            # A constraint holds for each token's own text, whatever the prompt ends with.
            context = tokenizer.plain_context if is_constrained else prompt_ids
            self._detokenizer = Detokenizer(tokenizer, context, params.skip_special_tokens)
        self._marks = stops.marks
        self._has_stops = bool(stops.by_spelling)
        self.stop_string: str | None = None
        self._stops = StopFilter(stops, params.include_stop_in_text)
        self._min_length = len(prompt_ids) + params.min_new_tokens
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
                piece = self._stops.push(piece, armed=end > self._min_length)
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
