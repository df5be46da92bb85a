"""One tool, a call of it, and a grammar that fails late."""

QUESTION = [{"role": "user", "content": "Rain?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
ARGUMENTS = '{"city": "Oslo"}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'

# After "y" it forces more text than a step's budget allows.
DEAD_END = 'start: "x" | "y" r0\nr60: "a"\n' + "".join(
    f"r{i}: r{i + 1} r{i + 1}\n" for i in range(60)
)
