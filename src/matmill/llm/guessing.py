"""Guesses the next tokens from an earlier place where the text ended as it does now."""

import sys
from collections.abc import Sequence

#: The lengths of the matches that are sought, and how many tokens are guessed after each. A wrong
#: guess costs about a twentieth of a pass, and after a shorter match most are wrong.
_GUESSES = {8: 7, 4: 3}
#: After so many passes in a row whose first guess was wrong, only the longest match counts.
_PATIENCE = 2


class Guesser:
    def __init__(self) -> None:
        #: A character for each token, so that the search is that of `str`.
        self._text, self._misses = "", 0

    def guesses(self, tokens: Sequence[int], most: int) -> list[int]:
        new = tokens[len(self._text) :]
        self._text = text = self._text + "".join([chr(x % sys.maxunicode) for x in new])
        found: list[int] = []
        for length, count in sorted(_GUESSES.items()):
            if (start := text.rfind(text[-length:], 0, -1)) < 0:
                break
            if self._misses < _PATIENCE or length == max(_GUESSES):
                following = tokens[start + length :][:count]
                found = ([*following] * count)[: min(count, most)]  # A short period repeats.
        return found

    def note(self, was_right: bool) -> None:
        self._misses = 0 if was_right else self._misses + 1
