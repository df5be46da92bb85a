"""Single-stream speed with n-gram drafts, as a ratio to the same server without them.

python -m benchmarks.speculation
"""

import statistics
import time

from benchmarks.models import REAL
from tests.support.server import Server, serve

PAIRS = 15
DRAFTS = '{"method":"ngram","num_speculative_tokens":5,"prompt_lookup_min":1,"prompt_lookup_max":4}'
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
CASES = {
    "copy": {"prompt": f"Text:\n{REPORT}\n\nThe same text again:\nThe bridge"},
    "edit": {"prompt": f"{CODE}\n# The same, with order renamed to item:\ndef summarise(items):"},
    "nothing repeats": {"prompt": "A story about a fox:", "temperature": 1, "presence_penalty": 1},
}


def timed(server: Server, request: dict[str, object]) -> tuple[float, str]:
    start = time.perf_counter()
    text = "".join(event["choices"][0]["text"] for event in server.stream(**request))
    return time.perf_counter() - start, text


def main() -> None:
    with serve(REAL["135M"]) as plain, serve(REAL["135M"], "--speculative-config", DRAFTS) as fast:
        for name, fields in CASES.items():
            ratios = []
            for pair in range(PAIRS + 1):
                request = fields | {"max_tokens": 64, "ignore_eos": True, "seed": pair}
                order = (plain, fast) if pair % 2 else (fast, plain)
                runs = {server: timed(server, request) for server in order}
                assert runs[plain][1] == runs[fast][1]
                ratios.append(runs[plain][0] / runs[fast][0])
            low, middle, high = statistics.quantiles(ratios[1:])  # the first warms the cache
            print(f"RESULT {name}: {middle:.2f} (quartiles {low:.2f} to {high:.2f})", flush=True)


if __name__ == "__main__":
    main()
