import shutil

import pytest
import transformers

from stanchion.text.messages import normalise
from stanchion.text.template import Chat, ChatTemplate
from stanchion.text.tokenizer import Tokenizer
from stanchion.types.errors import InvalidRequestError, StartupError
from tests.support.tiny import edit_json

TALK = [{"role": "user", "content": "Hi <é>"}, {"role": "assistant", "content": "Well, "}]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é>", "a": 1}}]
BUSY_TEMPLATE = """{{ eos_token }}{{ strftime_now("%Y") }}
{% set seen = namespace(count=0) %}
{% if tools is not none %}
    {{ tools | tojson(indent=2) }}{{ tools | tojson }}
{% endif %}
{% for message in messages %}
    {% if loop.index > 5 %}{% break %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}[{{ message.content | trim }}]{% endgeneration %}
{% endfor %}
{{ seen.count }}{{ mood }}{% if add_generation_prompt %}go{% endif %}
"""


def load(folder, override=None):
    return ChatTemplate.load(folder, Tokenizer(folder), override)


@pytest.mark.parametrize("layout", ["real", "file", "named"])
@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("continues", [False, True])
def test_prompts_agree_with_transformers(real_folder, tiny, tmp_path, layout, tools, continues):
    folder = real_folder if layout == "real" else shutil.copytree(tiny, tmp_path / "model")
    if layout == "file":
        (folder / "chat_template.jinja").write_text(BUSY_TEMPLATE)
    elif layout == "named":
        named = [
            {"name": name, "template": name + BUSY_TEMPLATE} for name in ("default", "tool_use")
        ]
        edit_json(folder / "tokenizer_config.json", chat_template=named)
    wanted = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        TALK,
        tools,
        tokenize=False,
        add_generation_prompt=not continues,
        continue_final_message=continues,
        mood="calm",
    )
    chat = Chat(TALK, tools, None, not continues, continues, {"mood": "calm"})
    assert load(folder).render(chat) == wanted


@pytest.mark.parametrize(
    "source, message",
    [
        ("{{ raise_exception('no system turns') }}", "no system turns"),
        ("{{ messages[9].content }}", "refused the messages"),
        ("{{ messages.__class__.__base__ }}", "unsafe"),
    ],
)
def test_a_template_that_raises_refuses_the_request(tiny, source, message):
    with pytest.raises(InvalidRequestError, match=message):
        load(tiny, source).render(Chat(TALK))


def test_a_broken_or_missing_template_is_named(tiny):
    with pytest.raises(StartupError, match="broken at line 1"):
        load(tiny, "{% for %}")
    with pytest.raises(StartupError, match=r"cannot read the chat template absent\.jinja"):
        load(tiny, "absent.jinja")
    with pytest.raises(InvalidRequestError, match="--chat-template"):
        ChatTemplate({}, {}).render(Chat(TALK))


def test_messages_are_brought_into_the_templates_form():
    calls = [{"function": {"name": "f", "arguments": text}} for text in ('{"a": 1}', "{oops")]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "developer", "content": "be brief"},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "assistant", "content": "c", "tool_calls": [], "name": None},
    ]
    parsed = [{"function": {"name": "f", "arguments": value}} for value in ({"a": 1}, {})]
    assert normalise(messages, keep_developer=False) == [
        {"role": "system", "content": "be brief"},
        {"role": "user", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": parsed},
        {"role": "assistant", "content": "c"},
    ]
    assert normalise(messages, keep_developer=True)[1]["role"] == "developer"
