"""Small chat templates with the habits of real families."""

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
