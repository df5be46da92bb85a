"""An agent's request with any one value wrong is answered or refused, and never a fault."""

import pytest

from tests.support.agents import QUESTION

WRONG = (None, 1, "\ud83d", [[]], {"type": {}})
FUNCTION = {"type": "function", "name": "f", "description": "d", "parameters": {}}
CUSTOM = {"type": "custom", "name": "c", "format": {"type": "grammar", "definition": "x"}}
NAMESPACE = {"type": "namespace", "name": "n", "description": "d", "tools": [CUSTOM]}
RESPONSE = {
    "input": [
        *QUESTION,
        {"type": "reasoning", "content": [{"text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "So."}]},
        {"type": "custom_tool_call", "call_id": "1", "namespace": "n", "name": "c", "input": "x"},
        {"type": "custom_tool_call_output", "call_id": "1", "output": [{"type": "input_image"}]},
        {"type": "tool_search_output", "tools": [FUNCTION]},
    ],
    "tools": [NAMESPACE, {"type": "web_search"}],
    "tool_choice": {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "namespace", "name": "n"}, {"type": "function", "name": "f"}],
    },
}
THOUGHT = {"type": "thinking", "thinking": "", "signature": "stanchion:SG0u"}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": "b"}}
FOUND = [{"type": "tool_reference", "tool_name": "f"}]
MESSAGE = {
    "system": [{"type": "text", "text": "x-anthropic-billing-header: 1\nHi"}],
    "messages": [
        *QUESTION,
        {"role": "assistant", "content": [THOUGHT, USE]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": FOUND}],
        },
        {"role": "system", "content": [{"type": "tool_addition", "tool": {"name": "f"}}]},
    ],
    "tools": [{"name": "f", "description": "d", "input_schema": {"type": "object"}}],
    "thinking": {"type": "enabled", "budget_tokens": 1, "display": "omitted"},
    "output_config": {"effort": "high"},
}


def mutations(value):
    if isinstance(value, dict):
        for key, child in value.items():
            yield from (value | {key: wrong} for wrong in (*WRONG, *mutations(child)))
    elif isinstance(value, list):
        for at, child in enumerate(value):
            for wrong in (*WRONG, *mutations(child)):
                yield [*value[:at], wrong, *value[at + 1 :]]


@pytest.mark.parametrize(
    "path, body", [("/v1/responses", RESPONSE), ("/v1/messages", MESSAGE)], ids=["codex", "claude"]
)
def test_no_wrong_value_is_a_fault(qwen, path, body):
    qwen.dictate("")
    qwen.ok(path, **body, max_tokens=1)
    replies = ((qwen.post(path, **wrong, max_tokens=1), wrong) for wrong in mutations(body))
    assert [wrong for reply, wrong in replies if reply.status_code not in (200, 400)] == []
