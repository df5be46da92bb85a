"""One tool, calls of it, and a grammar that fails late."""

import json

from tests.support.tiny import EOS

QUESTION = [{"role": "user", "content": "Rain?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
ARGUMENTS = '{"city": "Oslo"}'
NO_TOKEN = {"allowed_token_ids": [EOS], "min_tokens": 2}  # fails once it has started

# After "y" it forces more text than a step's budget allows.
DEAD_END = 'start: "x" | "y" r0\nr60: "a"\n' + "".join(
    f"r{i}: r{i + 1} r{i + 1}\n" for i in range(60)
)


def call(name, /, **arguments):
    written = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{written}\n</tool_call>"


CALL = call("weather", city="Oslo")
SCRIPT = f"<think>Hm.</think>Checking.{CALL}\n{CALL}"


def as_chat_tokens(server):
    """The length of the prompt that follows SCRIPT and its results, when sent as a chat."""
    calls = [{"function": {"name": "weather", "arguments": ARGUMENTS}}] * 2
    said = {"role": "assistant", "reasoning": "Hm.", "content": "Checking.", "tool_calls": calls}
    results = [{"role": "tool", "content": "wet"}] * 2
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION, said, *results]
    return server.ok("/tokenize", messages=messages, tools=TOOLS)["count"]


def prompt_of(server, chat):
    return server.ok("/detokenize", tokens=server.ok("/tokenize", **chat)["tokens"])["prompt"]
