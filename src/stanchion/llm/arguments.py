"""`LLM`'s keyword arguments. They are read as a command line, so the two cannot disagree."""

import argparse
import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from stanchion.cli import flags
from stanchion.cli.foreign import FOREIGN
from stanchion.cli.parsing import CONFIG, Flag
from stanchion.cli.settings import Settings
from stanchion.cli.values import switch

FLAGS = [
    *(flag for group in flags.ENGINE_FLAGS.values() for flag in group if flag is not CONFIG),
    *flags.LOGGING,
    *flags.SPECULATION_KEYS,
    *flags.IGNORED,
    *(entry.flag for entry in flags.UNSUPPORTED),
]
BY_SPELLING = {spelling: flag for flag in FLAGS for spelling, _ in flag.spellings()}


def read_arguments(arguments: Mapping[str, Any]) -> Settings:
    """None takes the default. Raises TypeError for an unknown name, and else StartupError."""
    given = ((name, value) for name, value in arguments.items() if value is not None)
    words = [word for name, value in given for word in _words(name, value)]
    return Settings.read("LLM", flags.LOGGING, words)


def _words(name: str, value: Any) -> Iterator[str]:
    spelling = f"--{name.replace('_', '-')}"
    if spelling not in BY_SPELLING:
        whose = "vLLM's argument" if spelling in FOREIGN else "the argument"
        raise TypeError(f"LLM does not support {whose} {name}")
    if BY_SPELLING[spelling].many and isinstance(value, list | tuple):
        yield from (spelling, *map(_text, value)) if value else ()
    else:
        yield f"{spelling}={_text(value)}"


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return json.dumps(value, default=_plain)
    if isinstance(value, float) and value.is_integer():  # such as 4e9 bytes
        return str(int(value))
    return str(value).removeprefix("torch.") if type(value).__name__ == "dtype" else str(value)


def _plain(value: Any) -> Any:
    """For what JSON lacks: NumPy's values, paths and other containers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Iterable) else str(value)


if TYPE_CHECKING:
    Fields = Any
else:
    Fields = dataclasses.make_dataclass(
        "Fields", [(flag.key, Any, 0 if flag.key == "seed" else None) for flag in FLAGS]
    )


class EngineArgs(Fields):  # type: ignore[misc]
    """A dataclass of `LLM`'s arguments, for `LLM(**vars(args))`. None takes the default."""

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        for flag in FLAGS:
            about = flag.help.replace("%", "%%")
            parser.add_argument(f"--{flag.name}", *flag.aliases, help=about, **_reading(flag))
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        given = {flag.key: getattr(args, flag.key, None) for flag in FLAGS}
        return cls(**{key: value for key, value in given.items() if value is not None})


def _reading(flag: Flag) -> dict[str, Any]:
    if flag.read is switch:
        return {"action": argparse.BooleanOptionalAction}
    return {"nargs": "+"} if flag.many else {"type": flag.read}
