"""Tries a grammar in a process of its own, since the compiler cannot be stopped or contained.

A long chain of $refs overflows its stack, and a long regex keeps it busy without end. The arguments
of `assemble` come as JSON on stdin. Out goes the whole grammar, or with REFUSED why not.
"""

import json
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

REFUSED = 3
CPU_SECONDS = 2
MEMORY_BYTES = 2 << 30
STACK_BYTES = 1 << 20  # a fraction of what the server's threads have
STEPS = 8
ALLOWED = 200  # in a logit bias

# Masks are computed on the event loop. Past these, the request fails and the loop goes on.
BOUNDS: dict[str, Any] = {
    "step_lexer_fuel": 200_000,
    "step_max_items": 50_000,
    "max_lexer_states": 50_000,  # each takes a kilobyte or two
    "verbose_errors": False,
}


def assemble(lark: str, answer_format: Any, answer: str) -> str:
    """Raises ValueError."""
    import llguidance

    grammars: list[dict[str, Any]] = [{"name": "reply", "lark_grammar": lark}]
    if answer_format:
        source = llguidance.grammar_from(answer_format, answer)
        own = json.loads(source)["grammars"][0] if source[:1] == "{" else {"lark_grammar": source}
        grammars.append(own | {"name": "answer"})
    source = json.dumps({"grammars": grammars})
    bounds = llguidance.LLParserLimits(**BOUNDS)
    matcher = llguidance.LLMatcher(
        llguidance.LLTokenizer("byte"), source, log_level=0, limits=bounds
    )
    for _ in range(STEPS):
        byte = matcher.compute_logit_bias()[:256].find(ALLOWED)
        if byte < 0 or not matcher.consume_token(byte):
            break
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return source


def main() -> int:
    for kind, most in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, CPU_SECONDS),
        (resource.RLIMIT_AS, MEMORY_BYTES),
    ):
        with suppress(ValueError):  # the limit is lower already
            resource.setrlimit(kind, (most, most))
    threading.stack_size(STACK_BYTES)
    try:
        print(ThreadPoolExecutor(1).submit(assemble, *json.load(sys.stdin)).result())
    except (ValueError, LookupError, RecursionError, MemoryError) as error:
        print(json.dumps(str(error)))
        return REFUSED
    return 0


if __name__ == "__main__":
    sys.exit(main())
