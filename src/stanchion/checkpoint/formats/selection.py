"""The lists of modules that a quantisation config applies to, or leaves out."""

import re
from collections.abc import Iterable

from stanchion.checkpoint.names import plain_name
from stanchion.types.errors import StartupError


class Selection:
    """An entry is the start or the end of a name, and may have `*`. After `re:` it is a regex."""

    def __init__(self, entries: Iterable[object]) -> None:
        self._names: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in map(str, entries):
            if entry.startswith("re:"):
                self._add_pattern(re.sub(r"language_model\\?\.", "", entry.removeprefix("re:")))
            elif "*" in entry:
                self._add_pattern(re.escape(plain_name(entry)).replace(r"\*", ".*") + r"(\.|$)")
            else:
                self._names.add(plain_name(entry))

    def _add_pattern(self, pattern: str) -> None:
        try:
            self._patterns.append(re.compile(pattern))
        except re.error as error:
            raise StartupError(f"config.json: {pattern} is not a regex: {error}") from None

    def __contains__(self, module: str) -> bool:
        names = self._names
        if module in names or "Linear" in names:
            return True
        dots = (at for at, letter in enumerate(module) if letter == "." and names)
        return any(module[:at] in names or module[at + 1 :] in names for at in dots) or any(
            pattern.match(module) for pattern in self._patterns
        )


EVERY = Selection(["Linear"])
