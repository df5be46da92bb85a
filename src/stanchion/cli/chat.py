"""`stanchion chat`: a conversation with a running server."""

import contextlib
import sys
from collections.abc import Iterator, Sequence

from stanchion.cli.client import ApiClient, Json, ServerError
from stanchion.cli.parsing import Flag, Parser
from stanchion.cli.values import count, number

FLAGS = [
    Flag("url", str, "the server (default: http://127.0.0.1:8000)"),
    Flag("model-name", str, "(default: the server's first model)", ("--model",)),
    Flag("api-key", str, "(default: OPENAI_API_KEY or VLLM_API_KEY)"),
    Flag("system-prompt", str, "the conversation's first message"),
    Flag("temperature", number, "(default: the server's)"),
    Flag("max-tokens", count, "the longest reply (default: the server's)"),
    Flag("quick", str, "send this one message, print the reply and exit", ("-q",)),
]
DIM, NORMAL = "\x1b[2m", "\x1b[0m"


def main(arguments: Sequence[str]) -> int:
    values = Parser("chat [flags]", {"chat": FLAGS}).parse(arguments)
    client = ApiClient(values.get("url", "http://127.0.0.1:8000"), values.get("api_key"))
    body: Json = {name: values[name] for name in ("temperature", "max_tokens") if name in values}
    body["model"] = values.get("model_name") or client.first_model()["id"]
    history: list[Json] = []
    if "system_prompt" in values:
        history.append({"role": "system", "content": values["system_prompt"]})

    def ask(text: str) -> None:
        question = {"role": "user", "content": text}
        answer = _print_reply(client, body | {"messages": [*history, question]})
        history.extend([question, {"role": "assistant", "content": answer}])

    if "quick" in values:
        ask(values["quick"])
        return 0
    print(f"Chatting with {body['model']}. Ctrl-C stops a reply; Ctrl-D leaves.", file=sys.stderr)
    has_failed = False
    for text in _questions():
        try:
            ask(text)
        except ServerError as error:
            print(f"error: {error}", file=sys.stderr)
            has_failed = True
        except KeyboardInterrupt:
            print()
    return 1 if has_failed and not sys.stdin.isatty() else 0


def _questions() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    with contextlib.suppress(EOFError):
        while True:
            if text := input("> " if sys.stdin.isatty() else "").strip():
                yield text


def _print_reply(client: ApiClient, body: Json) -> str:
    """Reasoning goes to stderr, so that a pipe gets only the answer."""
    parts = []
    for event in client.stream("/v1/chat/completions", body):
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            if thought := delta.get("reasoning") or delta.get("reasoning_content"):
                shown = f"{DIM}{thought}{NORMAL}" if sys.stderr.isatty() else thought
                print(shown, end="", file=sys.stderr, flush=True)
            parts.append(delta.get("content") or "")
            print(parts[-1], end="", flush=True)
    print()
    return "".join(parts)
