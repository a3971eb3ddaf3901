"""Turns Triton's responses into the text that a client gets."""

from collections.abc import Sequence

_HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class AnswerText:
    """The text so far, up to the first stop word.

    Triton matches stop words by their tokens and leaves them in the text, so they are found here.
    """

    def __init__(self, stop_words: Sequence[str], *, accumulates: bool) -> None:
        self.text = ""
        self.has_stopped = False
        self.pieces = 0  # responses that added text, each of which took a token or more
        self._stop_words = stop_words
        self._accumulates = accumulates
        self._sent = 0

    def add(self, output: str) -> str:
        """Take a response's text, and return what is new and can no longer change."""
        text = output if self._accumulates else self.text + output
        self.pieces += text != self.text
        found = [at for word in self._stop_words if (at := text.find(word, self._sent)) >= 0]
        self.has_stopped = bool(found)
        self.text = text[: min(found, default=len(text))]
        if self.has_stopped:
            return self.rest()
        whole = len(text.rstrip(_HALF_A_CHARACTER)) if self._accumulates else len(text)
        starts = (at for at in range(self._sent, whole) if self._may_start_a_stop_word(at, whole))
        return self._up_to(next(starts, whole))

    def rest(self) -> str:
        """Return what was held back, once no more will come."""
        return self._up_to(len(self.text))

    def _may_start_a_stop_word(self, at: int, end: int) -> bool:
        return any(
            end - at < len(word) and word.startswith(self.text[at:end]) for word in self._stop_words
        )

    def _up_to(self, end: int) -> str:
        new, self._sent = self.text[self._sent : end], max(end, self._sent)
        return new


def without_echo(output: str, echoes: Sequence[str]) -> str:
    """Return the output less the prompt, which a model repeats unless it is told not to."""
    return next((output.removeprefix(e) for e in echoes if e and output.startswith(e)), output)
