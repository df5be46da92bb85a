"""Small chat templates with the habits of real families."""
# ruff: noqa: RUF001 (DeepSeek's marks have full-width bars)

QWEN3 = r"""
{%- if tools %}
{{- '<|im_start|>system\n<tools>' + tools | map('tojson') | join('\n') + '</tools>\n' }}
{{- "<tool_call>{\"name\": N, \"arguments\": A}</tool_call><|im_end|>\n" }}
{%- endif %}
{%- for m in messages %}
{{- '<|im_start|>' + m.role + '\n' }}
{%- if m.reasoning_content %}{{ '<think>' + m.reasoning_content + '</think>' }}{% endif %}
{{- m.content }}
{%- for call in m.tool_calls %}
{{- '<tool_call>' + call.function.name + call.function.arguments | tojson + '</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant\n' }}
{%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}"""

DEEPSEEK_R1 = r"""
{%- for m in messages %}{{ '<' + m.role + '>' + m.content }}{% endfor %}
{%- if add_generation_prompt %}{{ '<assistant><think>\n' }}{% endif %}"""

LLAMA3 = r"""
{%- if tools %}{{ 'Respond as {"name": N, "parameters": A}.' + tools | tojson }}{% endif %}
{%- for m in messages %}{{ '<|start_header_id|>' + m.role + '<|end_header_id|>' + m.content }}
{%- endfor %}
{{- '<|start_header_id|>assistant<|end_header_id|>' }}"""


def with_calls(call, before="", between="", after="", ending="<assistant>"):
    """A template that writes each call by `call`, which can use f.name and f.arguments."""
    return (
        "{% macro bare(v) %}{{ v if v is string else v | tojson }}{% endmacro %}"
        '{% macro gemma(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
        "{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ gemma(x) }}"
        "{{ '' if loop.last else ',' }}{% endfor %}}"
        "{% elif v is sequence %}[{% for x in v %}{{ gemma(x) }}{{ '' if loop.last else ',' }}"
        "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
        "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}"
        f"{call}{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}{{% endif %}}"
        f"<end>{{% endfor %}}{ending}"
    ).replace("⏎", "{{ '\\n' }}")


def each_argument(text):
    return "{% for k, v in f.arguments.items() %}" + text + "{% endfor %}"


JSON = "{{ f.arguments | tojson }}"
NAMED = '{"name": "{{ f.name }}", "arguments": ' + JSON
PYTHON = (
    "{{ f.name }}(" + each_argument("{{ k }}={{ '%r' % (v,) }}{{ ', ' * (not loop.last) }}") + ")"
)
DEEPSEEK = {"before": "<｜tool▁calls▁begin｜>", "after": "<｜tool▁calls▁end｜>"}
DSML = (
    '<｜DSML｜invoke name="{{ f.name }}">⏎'
    + each_argument(
        '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">{{ bare(v) }}'
        "</｜DSML｜parameter>⏎"
    )
    + "</｜DSML｜invoke>⏎"
)

# By the parser that must be picked, with a word after it where it reads more than one form.
BY_PARSER = {
    "hermes": with_calls("<tool_call>⏎" + NAMED + "}⏎</tool_call>", between="⏎"),
    "llama3_json": with_calls(NAMED.replace('"arguments"', '"parameters"') + "}", between="; "),
    "qwen3_coder": with_calls(
        "<tool_call>⏎<function={{ f.name }}>⏎"
        + each_argument("<parameter={{ k }}>⏎{{ v if v is boolean else bare(v) }}⏎</parameter>⏎")
        + "</function>⏎</tool_call>",
        between="⏎",
    ),
    "glm45": with_calls(
        "<tool_call>{{ f.name }}⏎"
        + each_argument("<arg_key>{{ k }}</arg_key>⏎<arg_value>{{ bare(v) }}</arg_value>⏎")
        + "</tool_call>"
    ),
    "glm45 close": with_calls(
        "<tool_call>{{ f.name }}"
        + each_argument("<arg_key>{{ k }}</arg_key><arg_value>{{ bare(v) }}</arg_value>")
        + "</tool_call>"
    ),
    "minimax_m2": with_calls(
        '<invoke name="{{ f.name }}">⏎'
        + each_argument('<parameter name="{{ k }}">{{ bare(v) }}</parameter>⏎')
        + "</invoke>⏎",
        before="<minimax:tool_call>⏎",
        after="</minimax:tool_call>",
    ),
    "deepseek_v3": with_calls(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}⏎```json⏎{{ '' + f.arguments }}⏎```"
        "<｜tool▁call▁end｜>",
        between="⏎",
        **DEEPSEEK,
    ),
    "deepseek_v31": with_calls(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ f.arguments }}<｜tool▁call▁end｜>",
        **DEEPSEEK,
    ),
    "deepseek_v32": with_calls(DSML, "<｜DSML｜function_calls>⏎", "", "</｜DSML｜function_calls>"),
    "deepseek_v4": with_calls(DSML, "<｜DSML｜tool_calls>⏎", "", "</｜DSML｜tool_calls>"),
    "kimi_k2": with_calls(
        "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        + JSON
        + "<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "mistral": with_calls("[TOOL_CALLS]{{ f.name }}[ARGS]" + JSON),
    "mistral ids": with_calls("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + JSON),
    "mistral list": with_calls(NAMED + ', "id": "{{ c.id }}"}', "[TOOL_CALLS][", ", ", "]"),
    "gemma4": with_calls("<|tool_call>call:{{ f.name }}{{ gemma(f.arguments) }}<tool_call|>"),
    "openai": with_calls(
        "<|start|>assistant<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json"
        "<|message|>" + JSON + "<|call|>"
    ),
    "lfm2": with_calls(PYTHON, "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    "pythonic": with_calls(PYTHON, "[", ", ", "]"),
}
