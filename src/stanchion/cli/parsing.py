"""Reads a command line against a table of flags, in every spelling that vLLM takes.

argparse cannot: a switch's optional value would swallow the model, and it has no dotted keys.
"""

import difflib
import json
import re
import reprlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stanchion.cli.values import SWITCHES, json_object, json_or_text, media_limits, strings, switch
from stanchion.types.errors import StartupError, noting, refuse_all

FLAG_WORD = re.compile(r"(--?[A-Za-z][\w-]*)(?:\.([^=]+))?(?:=(.*))?", re.DOTALL)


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
            got = reprlib.repr(" ".join(texts))
            raise StartupError(f"--{self.name} must be {wanted}, got {got}") from None


CONFIG = Flag("config", str, "a YAML file of flags, which the command line overrides")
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
        values: dict[str, Any] = {}
        words, problems = deque(arguments), list[str]()
        while words:
            with noting(problems):
                self._read_word(words, values)
        if CONFIG.key in values:
            with noting(problems):
                values = self._read_file(Path(values[CONFIG.key]).expanduser(), problems) | values
        return values, problems

    def _read_word(self, words: deque[str], values: dict[str, Any]) -> None:
        word = re.sub(r"^-O(?=\d$)", "-O=", words.popleft())  # vLLM takes -O3
        if match := FLAG_WORD.fullmatch(word):
            spelling, path, attached = match.groups()
            try:
                flag, is_inverse = self._find(spelling)
            except StartupError:
                _take_values(UNKNOWN, words)  # which may be secrets, and are no faults of their own
                raise
            texts = _take_values(flag, words) if attached is None else [attached]
            _store(values, flag, is_inverse, path, texts)
        elif self.positional and self.positional not in values:
            values[self.positional] = word
        else:
            raise StartupError(f"{reprlib.repr(word)} is neither a flag nor a flag's value")

    def help(self) -> str:
        lines = [f"usage: stanchion {self.usage}"]
        for title, flags in self.groups.items():
            lines += ["", f"{title}:"]
            for flag in flags:
                shorts = [alias for alias in flag.aliases if not alias.startswith("--")]
                lines.append(f"  {', '.join([f'--{flag.name}', *shorts]):32} {flag.help}")
        return "\n".join(lines)

    def _find(self, spelling: str) -> tuple[Flag, bool]:
        spelling = spelling.replace("_", "-")
        known = {text: (flag, off) for flag in self.flags for text, off in flag.spellings()}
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

    def _read_file(self, path: Path, problems: list[str]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, texts in _yaml_entries(path):
            name, _, keys = key.removeprefix("--").partition(".")
            with noting(problems, f"{path}: "):
                _store(values, *self._find(f"--{name}"), keys, texts)
        return values


def _take_values(flag: Flag, words: deque[str]) -> list[str]:
    if flag.read is switch:
        return [words.popleft() if words and words[0].lower() in SWITCHES else "true"]
    texts: list[str] = []
    while words and not FLAG_WORD.fullmatch(words[0]) and (flag.many or not texts):
        texts.append(words.popleft())
    return texts


def _store(
    values: dict[str, Any], flag: Flag, is_inverse: bool, path: str | None, texts: list[str]
) -> None:
    if flag.read is strings and len(texts) > 1:  # a YAML list
        texts = [json.dumps(texts)]
    if not path:
        values[flag.key] = not flag.value(texts) if is_inverse else flag.value(texts)
        return
    if flag.read not in (json_object, media_limits) or len(texts) != 1:
        raise StartupError(f"--{flag.name}.{path} needs a flag that takes JSON, and one value")
    *parents, last = flag.key, *path.split(".")
    for parent in parents:
        if not isinstance(values.get(parent), dict):
            values[parent] = {}
        values = values[parent]
    values[last] = json_or_text(texts[0])


def _yaml_entries(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each key, with its value as a command line would spell it."""
    import yaml

    try:
        content = path.read_bytes()
        # As text too, or YAML would make numbers of the revision 1e5 and the key 0123.
        typed, texts = yaml.safe_load(content) or {}, yaml.load(content, yaml.BaseLoader) or {}
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = str(error).replace('in "<byte string>", ', "at ")
        raise StartupError(f"{path} is not valid YAML: {cause}") from None
    if not isinstance(typed, dict):
        raise StartupError(f"{path} must hold lines of the form `flag: value`")
    for key, value in typed.items():
        text = texts.get(key, value)  # a merge key brings entries that only `typed` has
        if isinstance(value, dict):
            yield str(key), [json.dumps(value, default=str)]
        elif value is not None:
            yield str(key), list(map(str, text if isinstance(text, list) else [text]))
