"""Cutting streamed text at the first stop string."""

from collections.abc import Sequence


class StopStringFilter:
    """Passes text on, except for a suffix that may turn out to begin a stop string."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = stop_strings
        self._buffer = ""
        self.has_matched = False

    def add_text(self, text: str, *, is_last: bool = False) -> str:
        """Return the text that is known to precede any stop string."""
        text = self._buffer + text
        if matches := [index for stop in self._stop_strings if (index := text.find(stop)) >= 0]:
            self.has_matched = True
            return text[: min(matches)]
        end = len(text) if is_last else self._find_partial_match(text)
        self._buffer = text[end:]
        return text[:end]

    def _find_partial_match(self, text: str) -> int:
        for index in range(len(text)):
            if any(stop.startswith(text[index:]) for stop in self._stop_strings):
                return index
        return len(text)
