"""Requests for a server that is compared with another by ==."""

from tests.support.tiny import STORY

COMMON = {"max_tokens": 40, "logprobs": 1, "ignore_eos": True}
SAMPLED = COMMON | {"temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.1}
# They overlap in prefix, repeat themselves, and differ in length.
MIXED = [
    COMMON | {"prompt": STORY},
    COMMON | {"prompt": STORY * 2, "allowed_token_ids": [310, 311]},  # not the faulty cues
    COMMON | {"prompt": "A", "echo": True},
    SAMPLED | {"prompt": STORY * 3, "seed": 1},
    SAMPLED | {"prompt": STORY + "He said", "seed": 2},
    SAMPLED | {"prompt": STORY, "seed": 3, "structured_outputs": {"regex": "([ab]{3} ){30}"}},
]
LONG = SAMPLED | {"seed": 4, "max_tokens": 300}


def streamed(server, request, interrupt):
    """The text and logprobs of a stream, which `interrupt` is called in the middle of."""
    parts = []
    for event in server.stream(**request):
        parts += event["choices"]
        if len(parts) == 5:
            interrupt()
    scores = [score for part in parts for score in part["logprobs"]["token_logprobs"]]
    return "".join(part["text"] for part in parts), scores


def whole(server, request):
    choice = server.choice(**request)
    return choice["text"], choice["logprobs"]["token_logprobs"]
