import json
import sys

import pytest

from stanchion.text import template
from stanchion.text.chat import Chat, overlay
from stanchion.text.formats.plan import Calls
from stanchion.types.errors import InvalidRequestError, StartupError
from tests.support import templates
from tests.support.tiny import CHAT_TEMPLATE
from tests.text import check_templates as check
from tests.text.check_templates import TOOLS, chat_format, say, turn

ASK = say("user", "Q")
ONE, TWO = {"zip": "1"}, {"zip": "2"}
CALLS = (
    "{% for c in m.tool_calls %}({{ c.function.name }} {{ c.function.arguments.zip }}){% endfor %}"
)


def looping(body):
    return "{% for m in messages %}[" + body + "]{% endfor %}"


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


# What a template does, the conversation, and the prompt that it must become.
HABITS = {
    "arguments as text": (
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}"
        "{% endfor %}",
        turn("A", ONE),
        '[Q][Atide{"zip": "1"}][Result1]',
    ),
    "calls only beside null": (
        f"{{% if m.content is none %}}{CALLS}{{% else %}}{{{{ m.content }}}}{{% endif %}}",
        turn("A", ONE),
        "[Q][A][(tide 1)][Result1]",
    ),
    "content as parts": (
        "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}",
        say("assistant", [{"type": "text", "text": "A"}, "B"]),
        "[Q][A\nB]",
    ),
    "ids of nine characters": (
        "{{ m.content }}{{ m.tool_call_id }}{% for c in m.tool_calls %}{{ c.function.name }}"
        f"{refusing('c.id | length != 9')}{{{{ c.id }}}}{{% endfor %}}",
        turn(None, ONE, TWO),
        "[Q][tidecall00000tidecall00001][Result1call00000][Result2call00001]",
    ),
    "one call a turn": (
        refusing("m.tool_calls | length > 1") + "{{ m.content }}" + CALLS,
        [turn("A", ONE, TWO)[index] for index in (0, 2, 1)],
        "[Q][A(tide 1)][Result1][(tide 2)][Result2]",
    ),
    "results that say nothing of their calls": (
        "{{ m.content }}" + CALLS,
        [turn("A", ONE, TWO)[index] for index in (0, 2, 1)],
        "[Q][A(tide 1)(tide 2)][Result1][Result2]",
    ),
    "results only after the turn that called": (
        "{{ m.content }}" + CALLS,
        [turn("A", ONE)[0], *turn("B", TWO)],
        "[Q][A\n\nB(tide 1)(tide 2)][Result2]",
    ),
    "text only beside the first call": (
        "{{ m.content if loop.index < 3 or not m.tool_calls }}" + CALLS,
        turn("A", ONE) + turn("B", TWO),
        "[Q][A][(tide 1)][Result1][B][(tide 2)][Result2]",
    ),
    "no text before a result": (
        refusing("m.tool_calls and (m.content or loop.previtem.role == 'assistant')")
        + "{{ m.content }}"
        + CALLS,
        turn("A", ONE),
        "[Q][(tide 1)][(You said: A)\n\nResult1]",
    ),
    "no calls and no results": (
        "{% if m.role != 'tool' %}{{ m.role[0] }} {{ m.content }}{% endif %}",
        turn("", ONE),
        '[u Q][a {"name": "tide", "parameters": {"zip": "1"}}][u The tool returned:\nResult1]',
    ),
    "instructions only at the start": (
        "{% if loop.first or m.role != 'system' %}{{ m.content }}{% endif %}",
        say("system", "S"),
        "[Q\n\nS]",
    ),
    "no developer role": ("{{ m.role[0] }}{{ m.content }}", say("developer", "S"), "[sS][uQ]"),
    "a developer role": (
        "{{ m.role == 'developer' }}{{ m.content }}",
        say("developer", "S"),
        "[FalseQ][TrueS]",
    ),
    "no instructions, and strict turns": (
        refusing("m.role != loop.cycle('user', 'assistant')") + "{{ m.content }}",
        say("system", "S") + say("user", "R"),
        "[Q\n\nS\n\nR]",
    ),
    "reasoning as thinking": (
        "{{ m.thinking }}{{ m.content }}" + CALLS,
        [{"role": "assistant", "content": "A", "reasoning": "T"}],
        "[Q][TA]",
    ),
    "broken arguments": (
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}",
        [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{oops"}}]}],
        '[Q][{"name": "f", "arguments": {}}]',
    ),
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_template_gets_what_it_expects(tokenizer, habit):
    body, messages, wanted = HABITS[habit]
    assert chat_format(looping(body), tokenizer).render(Chat(ASK + messages)).text == wanted


def test_a_message_that_cannot_be_shown_is_refused(tokenizer):
    with pytest.raises(InvalidRequestError, match="leave out a message of the role 'critic'"):
        body = "{% if m.role != 'critic' %}{{ m.content }}{% endif %}"
        chat_format(looping(body), tokenizer).render(Chat(ASK + say("critic", "No")))


def test_kimis_ids_count_through_the_conversation(tokenizer):
    format_ = chat_format(
        looping("{{ m.content }}{{ m.tool_call_id }}" + CALLS), tokenizer, "kimi_k2"
    )
    text = format_.render(Chat(ASK + turn("", ONE) + turn("", TWO))).text
    assert "Result1functions.tide:0" in text and "Result2functions.tide:1" in text


def test_documents_reach_the_prompt_by_the_template_or_without_it(tokenizer):
    own = chat_format("{{ documents[0].text }}" + looping("{{ m.content }}"), tokenizer)
    documents = [{"text": "D"}]
    for chat in Chat(ASK, documents=documents), Chat(ASK, variables={"documents": documents}):
        plain = chat_format(looping("{{ m.content }}"), tokenizer)
        assert plain.render(chat).text == '[Documents:\n{"text": "D"}][Q]'
        assert own.render(chat).text == "D[Q]"
    for unread in [{"body": "E"}], [*documents, {"text": "E"}]:
        assert '"E"}][Q]' in own.render(Chat(ASK, documents=unread)).text


def test_calls_are_written_for_a_template_that_opens_only_their_first_section(tokenizer):
    opener = templates.DEEPSEEK["before"]
    once = f"{{% if loop.index < 3 %}}{opener}{{% endif %}}"
    format_ = chat_format(templates.BY_PARSER["deepseek_v3"].replace(opener, once), tokenizer)
    text = format_.render(Chat(ASK + turn("A", ONE) + turn("B", TWO), TOOLS)).text
    assert f"A\n\n{opener}" in text and f"B\n\n{opener}" in text


def test_arguments_too_deep_to_write_are_refused(tokenizer):
    depth = 700 if sys.version_info < (3, 12) else 1200  # that json reads and Python cannot walk
    call = {"function": {"name": "f", "arguments": '{"a": ' + "[" * depth + "]" * depth + "}"}}
    chat = Chat([*ASK, {"role": "assistant", "tool_calls": [call]}])
    with pytest.raises(InvalidRequestError, match="nested too deeply"):
        chat_format(CHAT_TEMPLATE, tokenizer, "lfm2").render(chat)


@pytest.mark.parametrize(
    "opens, kind", [("messages[-1].role != 'tool'", "content"), ("true", "reasoning")]
)
def test_thinking_is_implied_only_where_a_turn_opens(tokenizer, opens, kind):
    source = (
        looping("{{ m.content }}" + CALLS) + f"{{{{ '>' if add_generation_prompt and {opens} }}}}"
    )
    format_ = chat_format(source, tokenizer, None, "deepseek_r1")
    first, later = (format_.render(Chat(ASK + more)).plan for more in ([], turn("", ONE)))
    assert check.read(first, ["Hm"]) == [("reasoning", "Hm")]
    assert check.read(later, ["Dawn"]) == [(kind, "Dawn")]
    assert check.read(later, ["<think>Hm</think>Dawn"]) == [
        ("reasoning", "Hm"),
        ("content", "Dawn"),
    ]


def test_a_template_that_writes_calls_but_lists_no_tools_is_given_them(tokenizer):
    source = templates.BY_PARSER["deepseek_v3"].replace("{{ tools | tojson }}", "")
    text = chat_format(source, tokenizer).render(Chat(ASK, TOOLS)).text
    assert '"name": "tide_now"' in text and "tool_name\n```json" in text


def test_a_tool_gets_the_description_that_a_template_insists_on(tokenizer):
    source = "{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}"
    assert (
        chat_format(source + CHAT_TEMPLATE, tokenizer)
        .render(Chat(ASK, TOOLS))
        .text.startswith("tideTidestide_now<")
    )


def test_a_list_of_types_is_spelled_out_for_a_template_that_fails_on_one(tokenizer):
    source = (
        "{% for t in tools %}{% for p in t.function.parameters.properties.values() %}"
        + refusing("p.type and p.type is not string")
        + "{{ t.function.name }}{{ p | tojson }}{% endfor %}{% endfor %}"
    )
    parameters = {"properties": {"a": {"type": ["integer", "null"]}}}
    chat = Chat(ASK, [{"function": {"name": "f", "description": "d", "parameters": parameters}}])
    text = chat_format(source + looping("{{ m.content }}"), tokenizer).render(chat).text
    assert text == 'f{"anyOf": [{"type": "integer"}, {"type": "null"}]}[Q]'


# It walks a schema, as gpt-oss's and Gemma 4's do.
WALKING = (
    "{% macro show(p) %}{{ p.type }}{{ '?' if p.nullable }}"
    "{{ '=' + p.default if p.enum and p.default is defined }}"
    "{% for key, value in (p.properties or {}).items() %}({{ key }} {{ show(value) }}){% endfor %}"
    "{% endmacro %}{% for t in tools %}{{ t.function.name }} {{ show(t.function.parameters) }}"
    "{% endfor %}"
)


def shown_schema(tokenizer, parameters, source=WALKING):
    chat = Chat(ASK, [{"function": {"name": "f", "description": "d", "parameters": parameters}}])
    return chat_format(source + looping("{{ m.content }}"), tokenizer).render(chat).text


def test_a_template_that_walks_a_schema_is_shown_what_pydantic_refers_to(tokenizer):
    def optional(name):
        return {"anyOf": [{"$ref": f"#/$defs/{name}"}, {"type": "null"}], "default": None}

    parameters = {"type": "object", "properties": {"to": {"$ref": "#/$defs/Place"}}}
    place = {"type": "object", "properties": {"size": optional("Size"), "in": optional("Place")}}
    parameters["$defs"] = {"Place": place, "Size": {"type": "integer", "enum": [1, 2]}}
    wanted = "f object(to object(size integer?=null)(in ?))[Q]"
    assert shown_schema(tokenizer, parameters) == wanted
    printing = "{% for t in tools %}{{ t.function | tojson }}{% endfor %}"
    assert json.dumps(parameters) in shown_schema(tokenizer, parameters, printing)


def test_references_that_multiply_are_followed_to_one_depth_that_fits(tokenizer):
    linked = {"type": "object", "properties": {n: {"$ref": f"#/$defs/{n}"} for n in "abcdefgh"}}
    parameters = linked | {"$defs": dict.fromkeys("abcdefgh", linked)}
    shown = shown_schema(tokenizer, parameters)
    assert shown.count("object") == 1 + 8 and len(shown) < len(json.dumps(parameters))


def test_a_schema_is_given_as_it_came_if_the_template_fails_on_what_it_refers_to(tokenizer):
    flawed = {"type": "object", "properties": ["size"]}
    parameters = {"properties": {"to": {"allOf": [{"$ref": "#/$defs/T"}]}}}
    for target, wanted in ({"type": "string"}, "(to string)[Q]"), (flawed, "(to )[Q]"):
        assert shown_schema(tokenizer, parameters | {"$defs": {"T": target}}).endswith(wanted)


def test_text_beside_a_call_takes_no_turn_that_would_drop_the_reasoning(tokenizer):
    answers = (
        "messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls')"
    )
    body = f"{{{{ m.reasoning if not {answers} | list }}}}{{{{ m.content if not m.tool_calls }}}}"
    (first, result), second = turn("", ONE), turn("B", TWO)
    chat = Chat([*ASK, first | {"reasoning": "T"}, result, *second])
    text = chat_format(looping(body + CALLS), tokenizer).render(chat).text
    assert text == "[Q][T(tide 1)][Result1][(tide 2)][(You said: B)\n\nResult2]"


@pytest.mark.parametrize(
    "opens, wanted",
    [
        ("true", "Q.<model>A.<model>(tide 1).Result1.<model>"),
        ("loop.previtem.role != m.role", "Q.<model>(tide 1).(You said: A)\n\nResult1.<model>"),
    ],
)
def test_text_beside_a_call_takes_a_turn_only_if_another_opens(tokenizer, opens, wanted):
    source = (
        f"{{% for m in messages %}}{{{{ '<model>' if m.role == 'assistant' and {opens} }}}}"
        f"{{{{ m.content if not m.tool_calls }}}}{CALLS}.{{% endfor %}}"
        "{{ '<model>' if add_generation_prompt }}"
    )
    assert chat_format(source, tokenizer).render(Chat(ASK + turn("A", ONE))).text == wanted


def test_enable_thinking_works_the_templates_own_switch(tokenizer):
    source = looping("{{ m.content }}") + "{{ '<think>' if thinking else '</think>' }}"
    format_ = chat_format(source, tokenizer, None, "deepseek_v3")
    for variables, start in (({}, "after reasoning"), ({"enable_thinking": True}, "reasoning")):
        assert format_.render(Chat(ASK, variables=variables)).plan.start == start
    variables = overlay({"thinking": True}, {"enable_thinking": False}, {"mood": "calm"})
    assert format_.render(Chat(ASK, variables=variables)).text.endswith("</think>")


@pytest.mark.parametrize(
    "source", [CHAT_TEMPLATE, "{{ messages | map(attribute='content') | join }}"]
)
def test_a_user_who_quotes_the_tag_opens_no_reasoning(tokenizer, source):
    format_, quote = chat_format(source, tokenizer, None, "glm45"), say("user", "Explain <think>")

    def start(reply):
        return format_.render(
            Chat(quote + say("assistant", reply), None, None, False, True)
        ).plan.start

    assert format_.render(Chat(quote)).plan.start == "before reasoning"
    assert [start(text) for text in ("It is", "<think>It")] == ["after reasoning", "reasoning"]


def test_the_format_may_be_taught_by_the_template_and_never_shown(tokenizer):
    for source, name in (templates.QWEN3, "hermes"), (templates.LLAMA3, "llama3_json"):
        assert name in chat_format(source, tokenizer).name
    unknown = chat_format(CHAT_TEMPLATE, tokenizer)
    with pytest.raises(InvalidRequestError, match="auto needs --tool-call-parser"):
        unknown.plan(unknown.render(Chat(ASK)), Calls(check.OFFERED), None)
    with pytest.raises(StartupError, match="response_template"):
        chat_format(CHAT_TEMPLATE, tokenizer, "hf")


@pytest.mark.parametrize(
    "source",
    [
        "{% for _ in range(99999) %}{% for _ in range(99999) %}ab{% endfor %}{% endfor %}",
        "{{ tools | tojson(indent=400) }}",
    ],
)
def test_a_prompt_is_refused_as_soon_as_it_outgrows_its_limit(tokenizer, monkeypatch, source):
    monkeypatch.setattr(template, "MAX_PROMPT_CHARS", 1000)
    with pytest.raises(InvalidRequestError, match="exceed 1000 characters"):
        chat_format(source, tokenizer).render(Chat(ASK, TOOLS))


def test_a_template_that_rescans_a_long_conversation_is_stopped(tokenizer, monkeypatch):
    monkeypatch.setattr(template, "MAX_LOOKUPS", 1000)
    body = "{{ m.content }}{% for other in messages if other.name %}{% endfor %}"
    format_ = chat_format(looping(body), tokenizer)
    with pytest.raises(InvalidRequestError, match="over 1000 steps"):
        format_.render(Chat(ASK * 40))
    assert format_.render(Chat(ASK * 25)).text == "[Q]" * 25
