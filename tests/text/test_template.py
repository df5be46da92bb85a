import shutil
import weakref
from contextlib import nullcontext

import pytest
import transformers

from stanchion.text.chat import Chat, ChatFormat
from stanchion.text.template import ChatTemplate
from stanchion.text.tokenizer import Tokenizer
from stanchion.types.errors import InvalidRequestError, StartupError
from tests.support.garbage import uncollected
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
    tokenizer = Tokenizer(folder)
    return ChatFormat(ChatTemplate.load(folder, tokenizer, override), tokenizer)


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
    assert load(folder).render(chat).text == wanted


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
        ChatFormat(ChatTemplate({}, {}), Tokenizer(tiny)).render(Chat(TALK))


@pytest.mark.parametrize("ending", ["", "{{ raise_exception('no') }}"])
def test_macros_do_not_keep_the_conversation_until_a_collection(ending):
    class Conversation(list):
        pass

    source = """{% set all = messages %}
    {% macro count(m) %}{{ all | length if m is mapping else count(m[0]) }}{% endmacro %}
    {{- count(messages) }}"""
    template, talk = ChatTemplate({"default": source + ending}, {}), Conversation(TALK)
    kept = weakref.ref(talk)
    with uncollected():
        with pytest.raises(InvalidRequestError) if ending else nullcontext():
            assert template.fill("default", talk, {}) == "2"
        del talk
        assert kept() is None
