"""Speed with each kind of draft, as a ratio to the same server without drafts.

python -m benchmarks.speculation [ngram] [small] [itself] [small-itself] [--cases ...] [--seconds N]
"""

import argparse
import json
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.models import REAL
from benchmarks.serving import Server, serve

REPORT = (
    "The bridge over the estuary closed on Monday after engineers found cracks in two of its "
    "piers. Traffic now goes through the old town, where the council has banned parking until "
    "spring. A ferry will carry pedestrians every twenty minutes, and school buses will leave "
    "half an hour earlier than usual. Repairs should cost about four million pounds."
)
CODE = """def summarise(orders):
    total = 0
    count = 0
    for order in orders:
        if order.status == "cancelled":
            continue
        total += order.price * order.quantity
        count += 1
    if count == 0:
        return {"total": 0, "average": 0}
    return {"total": total, "average": total / count}
"""
QUESTIONS = [
    "Why is the sky blue?",
    "Give me some tips for a first job interview.",
    "Write a short story about a lighthouse keeper.",
    "How do I cook rice on a stove?",
    "Write a Python function that merges two sorted lists.",
    "What were the causes of the French Revolution?",
    "Write a polite email that asks my landlord to mend a leaking tap.",
    "Explain how a vaccine works.",
    "Plan a weekend in Lisbon for me.",
    "What is the difference between a stock and a bond?",
    "How can I get better at running long distances?",
    "Explain recursion to a beginner.",
    "What should I know before I adopt a dog?",
    "Describe the water cycle.",
    "Should I learn the piano or the guitar first?",
    "How does a bill become a law?",
]
SMALLEST = ("--max-model-len", "1024", "--kv-cache-memory-bytes", "400M")
GENERATED = "vllm:generation_tokens_total"

Request = dict[str, object]


def chat(index: int, temperature: float, ignore_eos: bool = False) -> Request:
    """Text past a reply's end may be easier to guess. It serves only to keep a batch full."""
    messages = [{"role": "user", "content": QUESTIONS[index % len(QUESTIONS)]}]
    limits = {"max_tokens": 128, "ignore_eos": ignore_eos}
    return {"messages": messages, "temperature": temperature} | limits


# Each case gives the requests that one pair of runs sends at once.
COPYING = {
    "copy": lambda _: [{"prompt": f"Text:\n{REPORT}\n\nThe same text again:\nThe bridge"}],
    "edit": lambda _: [
        {"prompt": f"{CODE}\n# The same, with order renamed to item:\ndef summarise(items):"}
    ],
    "story": lambda _: [
        {"prompt": "A story about a fox:", "temperature": 1, "presence_penalty": 1}
    ],
}
CHATTING = {
    "greedy": lambda pair: [chat(pair, 0)],
    "sampled": lambda pair: [chat(pair, 0.7)],
    "4-streams": lambda pair: [chat(4 * pair + index, 0.7, True) for index in range(4)],
    "16-streams": lambda _: [chat(index, 0.7, True) for index in range(16)],
}
NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 4}
INT4 = {"method": "draft_model", "quantization": "int4"}
DRAFTS = {
    "ngram": ("135M", NGRAM, COPYING),
    "small": ("360M", INT4 | {"model": REAL["135M"]}, CHATTING),
    "itself": ("360M", INT4, CHATTING),
    "small-itself": ("135M", INT4, CHATTING),
}


def reply(server: Server, request: Request) -> str:
    path = "/v1/chat/completions" if "messages" in request else "/v1/completions"
    choices = (event["choices"][0] for event in server.events(path, **request))
    return "".join(c.get("text") or c.get("delta", {}).get("content") or "" for c in choices)


def timed(server: Server, requests: list[Request]) -> tuple[float, list[str]]:
    with ThreadPoolExecutor(len(requests)) as pool:
        start = time.perf_counter()
        texts = list(pool.map(lambda request: reply(server, request), requests))
        return time.perf_counter() - start, texts


def compare(plain: Server, fast: Server, requests: list[Request], pair: int) -> tuple[float, float]:
    """The plain server's tokens a second, which follow the machine's bandwidth, and the ratio."""
    defaults = {"temperature": 0, "max_tokens": 64, "ignore_eos": True, "seed": pair}
    requests = [defaults | request for request in requests]
    order = (plain, fast) if pair % 2 else (fast, plain)
    before = plain.metric(GENERATED)
    runs = {server: timed(server, requests) for server in order}
    assert runs[plain][1] == runs[fast][1]
    return (plain.metric(GENERATED) - before) / runs[plain][0], runs[plain][0] / runs[fast][0]


def pairs_within(seconds: float) -> Iterator[int]:
    """Two at least, and then those that should end in time, up to one for each question."""
    start = time.perf_counter()
    for pair in range(len(QUESTIONS)):
        if pair >= 2 and (time.perf_counter() - start) * (pair + 1) / pair > seconds:
            return
        yield pair


def counts(server: Server) -> list[float]:
    names = "accepted", "draft"
    return [server.metric(f"vllm:spec_decode_num_{name}_tokens_total") for name in names]


def measure(kind: str, seconds: float, wanted: list[str] | None) -> None:
    size, draft, cases = DRAFTS[kind]
    config = json.dumps(draft | {"num_speculative_tokens": 5})
    with (
        serve(REAL[size], *SMALLEST) as plain,
        serve(REAL[size], *SMALLEST, "--speculative-config", config) as fast,
    ):
        for name in (name for name in cases if wanted is None or name in wanted):
            for server in plain, fast:  # each has seen the prompts' shared start
                timed(server, [request | {"max_tokens": 4} for request in cases[name](-1)])
            before = counts(fast)
            pairs = [compare(plain, fast, cases[name](n), n) for n in pairs_within(seconds)]
            ratios = [ratio for _, ratio in pairs]
            listed = ", ".join(f"{rate:.0f} {ratio:.2f}" for rate, ratio in sorted(pairs))
            accepted, drafted = (b - a for a, b in zip(before, counts(fast), strict=True))
            low, middle, high = statistics.quantiles(ratios, method="inclusive")
            print(
                f"RESULT {kind}, {name}: {middle:.2f} (quartiles {low:.2f} to {high:.2f}) "
                f"over {len(ratios)} pairs; "
                f"{accepted:.0f} of {drafted:.0f} drafts accepted; "
                f"each pair's tokens a second without them, and its ratio: {listed}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=", ".join(DRAFTS))
    parser.add_argument("--seconds", type=float, default=60, help="for each case")
    parser.add_argument("--cases", nargs="+", choices=[*COPYING, *CHATTING])
    arguments = parser.parse_args()
    for kind in arguments.kinds or DRAFTS:
        measure(kind, arguments.seconds, arguments.cases)


if __name__ == "__main__":
    main()
