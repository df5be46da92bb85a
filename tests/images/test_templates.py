"""Images keep their places through whatever a conversation and a template do to it."""

import pytest

from stanchion.text.attachments import Placeholder
from stanchion.text.chat import Chat, ChatFormat
from stanchion.text.template import ChatTemplate
from stanchion.text.tokenizer import Tokenizer
from stanchion.types.errors import InvalidRequestError

PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
# It shows only a user's images, and in its own words.
CHOOSY = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.text else 'see <i>' if m.role == 'user' }}{% endfor %}"
    "{% endif %};{% endfor %}"
)


def render(tiny, template, *messages):
    chat_format = ChatFormat(ChatTemplate({"default": template}, {}), Tokenizer(tiny))
    return chat_format.render(Chat(list(messages)), Placeholder("<i>", "(<i>)"))


def saying(role, *parts, **fields):
    content = [p if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": role, "content": content, **fields}


def test_an_image_that_the_template_would_not_write_is_spelled_out(tiny):
    messages = saying("system", 1), saying("user", "a", "b", 2, 3, "<i>")
    assert render(tiny, PLAIN, *messages).text == "system: (<i>);user: a\nb(<i>)(<i>)<i>;"
    assert render(tiny, CHOOSY, *messages).text == "system: (<i>);user: a\nbsee <i>see <i><i>;"


def test_images_follow_results_that_are_put_in_the_order_of_their_calls(tiny):
    calls = [{"id": id_, "function": {"name": "look", "arguments": "{}"}} for id_ in "xy"]
    results = saying("tool", 2, tool_call_id="y"), saying("tool", 1, tool_call_id="x")
    caller = saying("assistant", tool_calls=calls)
    images = render(tiny, CHOOSY, saying("user", "<i>"), caller, *results).images
    assert [each and each.part["image"] for each in images] == [None, 1, 2]


def test_an_image_is_never_dropped_in_silence(tiny):
    with pytest.raises(InvalidRequestError, match="leave out an image"):
        render(tiny, PLAIN.replace("m.content", "m.content[:20]"), saying("user", "a" * 20, 1))
