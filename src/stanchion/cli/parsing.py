"""Reads a command line against a table of flags, in every spelling that vLLM takes.

argparse cannot: a switch's optional value would swallow the model, and it has no dotted keys.
"""

import difflib
import json
import logging
import os
import re
import reprlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from stanchion.cli.config_file import read_entries
from stanchion.cli.values import SWITCHES, json_object, json_or_text, media_limits, strings, switch
from stanchion.types.errors import StartupError, noting, refuse_all

log = logging.getLogger(__name__)

SECRETS = ("api_key", "hf_token")
FLAG_WORD = re.compile(r"(--?[A-Za-z][\w-]*)(?:\.([^=]+))?(?:=(.*))?", re.DOTALL)
# One that shares its argument with other words, or has the dash of a word processor.
MISTYPED_FLAG = re.compile(
    r"(?:(?:^|\s)--+|^-(?=\w+\s)|^\s*-?[\u2010-\u2015\u2212]+-?)[A-Za-z][\w-]*"
)
SECRET_FLAG = r"--(?:api[-_]key|hf[-_]token)\b"
DASHED_KEY = re.compile(r"-\w[\w-]{3}")  # longer than any short flag


@dataclass(frozen=True, slots=True)
class Flag:
    name: str
    read: Callable[[str], Any]
    help: str
    aliases: tuple[str, ...] = ()
    many: bool = False

    @property
    def key(self) -> str:
        return self.name.replace("-", "_")

    def spellings(self) -> Iterator[tuple[str, bool]]:
        """Each way to write it, and whether that way turns it off."""
        for spelling in (f"--{self.name}", *self.aliases):
            yield spelling, False
        if self.read is switch:
            yield f"--no-{self.name}", True
            verb, _, subject = self.name.partition("-")
            if opposite := {"enable": "disable", "disable": "enable"}.get(verb):
                yield f"--{opposite}-{subject}", True
                yield f"--no-{opposite}-{subject}", False

    def value(self, texts: Sequence[str]) -> Any:
        if not texts or (len(texts) > 1 and not self.many):
            raise StartupError(f"--{self.name} needs {'a' if self.many else 'one'} value")
        try:
            return tuple(map(self.read, texts)) if self.many else self.read(texts[0])
        except ValueError as wanted:
            got = reprlib.repr(re.sub(f"(?s)({SECRET_FLAG}).*", r"\1 ...", " ".join(texts)))
            raise StartupError(f"--{self.name} must be {wanted}, got {got}") from None


class Entry(NamedTuple):
    """What one flag sets."""

    keys: tuple[str, ...]  # the flag's own, and then any dotted ones
    value: Any

    def store(self, values: dict[str, Any]) -> None:
        *parents, last = self.keys
        for parent in parents:
            if not isinstance(values.get(parent), dict):
                values[parent] = {}
            values = values[parent]
        values[last] = self.value


CONFIG = Flag(
    "config", os.path.expanduser, "a YAML file of flags, which the command line overrides"
)
UNKNOWN = Flag("", str, "", many=True)


@dataclass(frozen=True, slots=True)
class Parser:
    usage: str
    groups: Mapping[str, Sequence[Flag]]
    unlisted: Sequence[Flag] = ()  # taken, but left out of --help
    positional: str | None = None  # the key of the flag that a bare word sets
    foreign: Collection[str] = ()  # vLLM's spellings that are no flags here, and no typos either

    @property
    def flags(self) -> list[Flag]:
        return [*(flag for group in self.groups.values() for flag in group), *self.unlisted]

    @property
    def _spellings(self) -> dict[str, tuple[Flag, bool]]:
        return {text: (flag, off) for flag in self.flags for text, off in flag.spellings()}

    def parse(self, arguments: Sequence[str]) -> dict[str, Any]:
        """The flags that were given, by key. For --help, prints it and exits."""
        values, problems = self.parse_all(arguments)
        refuse_all(problems)
        return values

    def parse_all(self, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """The flags that could be read, and what is wrong with each of the others."""
        if any(word.partition("=")[0] in ("-h", "--help") for word in arguments):
            print(self.help())
            raise SystemExit(0)
        words, entries, problems = deque(arguments), list[Entry](), list[str]()
        while words:
            with noting(problems):
                entries.append(self._read_word(words, entries))
        from_files: list[Entry] = []
        for path in (entry.value for entry in entries if entry.keys == (CONFIG.key,)):
            with noting(problems):
                from_files += self._read_file(Path(path), problems)
        return _stored(from_files) | _stored(entries), problems

    def _read_word(self, words: deque[str], earlier: Sequence[Entry]) -> Entry:
        word = re.sub(r"^-O(?=\d$)", "-O=", words.popleft())  # vLLM takes -O3
        try:
            if not (match := FLAG_WORD.fullmatch(word)):
                self._refuse_mistyped(word)
                return self._read_bare(word, [entry.keys[0] for entry in earlier])
            spelling, path, attached = match.groups()
            flag, is_inverse = self._find(spelling)
        except StartupError:
            self._take_values(UNKNOWN, words)  # which may be secrets, and are not at fault
            raise
        if flag.many or re.match(rf"\S+\s+{SECRET_FLAG}", word):
            self._refuse_mistyped(word, len(spelling))
        texts = self._take_values(flag, words) if attached is None else [attached]
        if flag.key in SECRETS and words and DASHED_KEY.match(words[0]):
            words.popleft()
            raise StartupError(f"write a key that starts with a dash as --{flag.name}=KEY")
        return _entry(flag, is_inverse, path, texts)

    def _take_values(self, flag: Flag, words: deque[str]) -> list[str]:
        if flag.read is switch:
            return [words.popleft() if words and words[0].lower() in SWITCHES else "true"]
        texts: list[str] = []
        while words and not FLAG_WORD.fullmatch(words[0]) and (flag.many or not texts):
            if flag.many and self._mistyped(words[0]):
                break
            texts.append(words.popleft())
        return texts

    def _mistyped(self, word: str, start: int = 0) -> str | None:
        """Only one of its own flags, since other text may be a name or a key."""
        for match in MISTYPED_FLAG.finditer(word, start):
            name = re.sub(r"^\W+", "", match[0]).replace("_", "-")
            if self._spellings.keys() & {f"--{name}", f"-{name}"}:
                return match[0].strip()
        return None

    def _refuse_mistyped(self, word: str, start: int = 0) -> None:
        if not (flag := self._mistyped(word, start)):
            return
        if not flag.isascii() or flag.startswith("---"):
            raise StartupError(f"{flag} has the wrong dashes; a flag starts with two plain hyphens")
        raise StartupError(
            f"{flag} shares its argument with other text; "
            "give each flag and each value an argument of its own"
        )

    def _read_bare(self, word: str, given: Sequence[str]) -> Entry:
        if self.positional and self.positional not in given:
            return Entry((self.positional,), word)
        shown = "the word after the key" if given and given[-1] in SECRETS else reprlib.repr(word)
        raise StartupError(f"{shown} is neither a flag nor a flag's value")

    def help(self) -> str:
        lines = [f"usage: stanchion {self.usage}"]
        for title, flags in self.groups.items():
            lines += ["", f"{title}:"]
            for flag in flags:
                shorts = [alias for alias in flag.aliases if not alias.startswith("--")]
                lines.append(f"  {', '.join([f'--{flag.name}', *shorts]):32} {flag.help}")
        return "\n".join(lines)

    def _find(self, spelling: str) -> tuple[Flag, bool]:
        spelling, known = spelling.replace("_", "-"), self._spellings
        if spelling in known:
            return known[spelling]
        if spelling in self.foreign or spelling.replace("--no-", "--", 1) in self.foreign:
            raise StartupError(f"{spelling} is a flag of vLLM's that Stanchion lacks; leave it out")
        longer = sorted(text for text in known if text.startswith(spelling) and text[1] == "-")
        if len({known[text] for text in longer}) == 1:
            return known[longer[0]]
        if longer:
            raise StartupError(f"{spelling} could be any of {', '.join(longer)}")
        close = difflib.get_close_matches(spelling, known, n=1, cutoff=0.75)
        advice = f"did you mean {close[0]}?" if close else "see --help"
        raise StartupError(f"there is no flag {spelling}; {advice}")

    def _read_file(self, path: Path, problems: list[str]) -> list[Entry]:
        entries: list[Entry] = []
        for key, texts in read_entries(path):
            name, _, keys = key.removeprefix("--").partition(".")
            name = re.sub(r"(?s)([\s:=]).+", r"\1...", name)  # to YAML, api-key:KEY is one name
            if texts is None:
                entries[:0] = self._read_blank(path, name.removesuffix(":..."))
            elif name == CONFIG.name:
                log.warning("%s: config is ignored in a file; give --config for each file", path)
            else:
                with noting(problems, f"{path}: "):
                    entries.append(_file_entry(*self._find(f"--{name}"), keys, texts))
        return entries

    def _read_blank(self, path: Path, name: str) -> list[Entry]:
        """It sets nothing. But an API key that has gone missing must be noticed."""
        try:
            flag, _ = self._find(f"--{name}")
        except StartupError as error:
            log.warning("%s: %s", path, error)
            return []
        return [Entry((flag.key,), ())] if flag.many and flag.key in SECRETS else []


def _stored(entries: Sequence[Entry]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for entry in entries:
        entry.store(values)
    return values


def _file_entry(flag: Flag, is_inverse: bool, path: str, texts: list[str]) -> Entry:
    """A YAML list is a JSON flag's one value, and may be empty."""
    if flag.read is strings and len(texts) != 1:
        texts = [json.dumps(texts)]
    if flag.many and not texts:
        return Entry((flag.key,), ())
    return _entry(flag, is_inverse, path, texts)


def _entry(flag: Flag, is_inverse: bool, path: str | None, texts: list[str]) -> Entry:
    if not path:
        return Entry((flag.key,), not flag.value(texts) if is_inverse else flag.value(texts))
    if flag.read not in (json_object, media_limits) or len(texts) != 1:
        raise StartupError(f"--{flag.name}.{path} needs a flag that takes JSON, and one value")
    return Entry((flag.key, *path.split(".")), json_or_text(texts[0]))
