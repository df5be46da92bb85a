"""Picks the subcommand, and turns an error into one line."""

import importlib
import os
import re
import sys
from collections.abc import Callable, Sequence

import stanchion
from stanchion.cli.logs import set_up_logging
from stanchion.types.errors import CommandError, StartupError, one_line

# Each command's module in this package, and its summary.
COMMANDS = {
    "serve": ("serve", "serve a model over the OpenAI API"),
    "run-batch": ("batch", "answer a file of requests, with no server"),
    "bench": ("bench", "`bench serve` measures a running server"),
    "chat": ("chat", "talk to a running server"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-v", "--version"):
        print(stanchion.__version__)
        return 0
    if command in ("-h", "--help"):
        print("usage: stanchion COMMAND [flags]\n")
        print("\n".join(f"  {name:12}{summary}" for name, (_, summary) in COMMANDS.items()))
        return 0
    if command.startswith("-"):  # as vLLM's image takes them: flags alone mean `serve`
        command, rest = "serve", [command, *rest]
    return run(lambda: _dispatch(command, rest))


def _dispatch(command: str, arguments: list[str]) -> int:
    if command not in COMMANDS:
        shown = re.sub(r"(?s)(?<=[\s=]).+", "...", command)  # the rest may hold a key
        raise StartupError(f"there is no command {shown!r}; try {', '.join(COMMANDS)}")
    module = importlib.import_module(f"stanchion.cli.{COMMANDS[command][0]}")
    return int(module.main(arguments))


def run(command: Callable[[], int]) -> int:
    """Run a command with logging set up, and return its exit status."""
    try:
        set_up_logging()
        return command()
    except CommandError as error:
        print(f"stanchion: error: {one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # its reader has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 141
