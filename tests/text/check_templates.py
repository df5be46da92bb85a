"""Checks that chat templates lose nothing, and that their calls can be read and enforced.

    python -m tests.text.check_templates FOLDER...

Each folder holds a chat_template.jinja or a tokenizer_config.json. The tests run the same checks
on the small templates of tests/support/templates.py.
"""

import json
import sys
import tempfile
from pathlib import Path

import llguidance

from stanchion.text.chat import Chat, ChatFormat
from stanchion.text.formats.pieces import merged
from stanchion.text.formats.plan import Calls, Tool
from stanchion.text.formats.reader import ReplyReader
from stanchion.text.formats.syntaxes.json_text import to_json
from stanchion.text.grammar.rules import rules_for
from stanchion.text.grammar.trial import assemble
from stanchion.text.template import ChatTemplate
from stanchion.text.tokenizer import Tokenizer

# In alphabetical order, since one format sorts them.
ARGUMENTS = {
    "code": '  if a < b:\n    say("é}]")',
    "count": 2,
    "dry": True,
    "marks": ["x", {"low": -1.5, "note": None}],
    "zip": "1234",
}
MARK = {
    "type": "object",
    "properties": {"low": {"type": "number"}, "note": {"type": ["string", "null"]}},
}
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "count": {"type": "integer", "minimum": 1},
        "dry": {"type": "boolean"},
        "marks": {"type": "array", "items": {"anyOf": [{"enum": ["x"]}, {"$ref": "#/$defs/M"}]}},
        "unit": {"enum": ["m", "ft"]},
        "zip": {"type": "string", "pattern": "^[0-9]{4}$"},
    },
    "required": ["code", "zip"],
    "additionalProperties": False,
    "$defs": {"M": MARK},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "tide", "description": "Tides", "parameters": SCHEMA},
    },
    {"type": "function", "function": {"name": "tide_now"}},
]
OFFERED = {"tide": Tool(SCHEMA), "tide_now": Tool({"type": "object"})}
VARIABLES = {"functions": "[]", "datetime": "today"}  # FireFunction's template insists on these
BYTES = llguidance.LLTokenizer("byte")


def chat_format(source, tokenizer, *parsers):
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    return ChatFormat(ChatTemplate({"default": source}, special), tokenizer, *parsers)


def read(plan, chunks, is_constrained=False):
    reader = ReplyReader(plan, is_constrained)
    return merged([*(piece for chunk in chunks for piece in reader.feed(chunk)), *reader.flush()])


def calls_in(pieces):
    found = [text for kind, text in pieces if kind in ("call", "arguments")]
    return list(zip(found[::2], map(json.loads, found[1::2]), strict=True))


def matcher(plan, shape=None):
    rules = rules_for(shape, plan, "shape")
    source = assemble(rules.lark, rules.answer_format, rules.answer)
    return llguidance.LLMatcher(BYTES, source, log_level=0)


def accepts(start, text):
    following = start.deep_copy()
    return following.consume_tokens(list(text.encode())) and following.is_accepting()


def find_call(grammar, text, before, after):
    """The first stretch of `text` that the grammar takes for a whole reply."""
    for start in range(text.index("tide") + 1):
        written = (before + text[start:]).encode()
        taken = written[: grammar.validate_tokens(list(written))].decode(errors="ignore")
        ends = range(len(taken), taken.find("1234"), -1) if "1234" in taken else ()
        for stretch in (taken[:end] + ending for ending in ("", after) for end in ends):
            if accepts(grammar, stretch):
                return stretch
    return None


def turn(text, *arguments):
    """An assistant's calls, with ids as long as the server's, and their results."""
    ids = [f"chatcmpl-tool-{place}{'0' * 31}" for place in range(len(arguments))]
    functions = [{"name": "tide", "arguments": to_json(given)} for given in arguments]
    calls = [
        {"id": i, "type": "function", "function": f} for i, f in zip(ids, functions, strict=True)
    ]
    results = [
        {"role": "tool", "tool_call_id": id_, "content": f"Result{given['zip']}"}
        for id_, given in zip(ids, arguments, strict=True)
    ]
    return [{"role": "assistant", "content": text, "tool_calls": calls}, *results]


def say(role, text):
    return [{"role": role, "content": text}]


def check_nothing_is_lost(format_, **variables):
    """At every point of a long tool loop where a model is asked to go on."""
    first, second, third, fourth = ({"code": f"Code{n}", "zip": f"000{n}"} for n in (1, 2, 3, 4))
    steps = [
        (say("system", "Rules") + say("user", "Question"), ["Rules", "Question"]),
        (
            turn("Checking", first, second),
            ["Checking", "Code1", "Code2", "Result0001", "Result0002"],
        ),
        (turn(None, third), ["Code3", "Result0003"]),
        (turn("Almost", fourth), ["Almost", "Code4", "Result0004"]),
        (say("user", "Hurry"), ["Hurry"]),
        (say("assistant", "Answer") + say("system", "Nudge"), []),
        (say("user", "Thanks") + say("user", "More"), ["Answer", "Nudge", "Thanks", "More"]),
    ]
    messages, words = [], ["Almanac"]
    for added, shown in steps:
        messages, words = messages + added, words + shown
        if shown:
            chat = Chat(messages, TOOLS, [{"text": "Almanac"}], variables=variables)
            text = format_.render(chat).text
            assert [word for word in words if text.count(word) != 1] == [], text
            assert "Code1" not in words or text.index("Code1") < text.index("Result0001")


def check_round_trip(format_):
    """A call that the template writes is read back however it is split, and fits the grammar."""
    question = say("user", "Question")
    prompt = format_.render(Chat(question, TOOLS, variables={"enable_thinking": False}))
    text = format_.render(Chat(question + turn(None, ARGUMENTS), TOOLS)).text
    text = text.rpartition("Question")[2].partition("Result")[0]
    free, forced = (
        format_.plan(prompt, Calls(OFFERED, is_required=is_required), None)
        for is_required in (False, True)
    )
    grammar, reasoning, section = (
        matcher(forced),
        format_.format.reasoning,
        forced.format.calls[0].section,
    )
    before = reasoning.region.closer.write() if forced.start == "reasoning" else ""
    after = section.closer.write() if section else ""  # DeepSeek's templates may forget it
    written = find_call(grammar, text, before, after)
    assert written, text
    assert not accepts(grammar, written.replace("1234", "12345"))
    for plan in free, forced:
        whole = read(plan, [written])
        assert calls_in(whole) == [("tide", ARGUMENTS)], whole
        assert [kind for kind, _ in whole] == ["call", "arguments"], whole
        assert read(plan, written) == whole
        assert all(read(plan, [written[:at], written[at:]]) == whole for at in range(len(written)))


def main(folders):
    from tests.support.tiny import save_tokenizer

    with tempfile.TemporaryDirectory() as scratch:
        save_tokenizer(Path(scratch))
        tokenizer = Tokenizer(Path(scratch))
    failures = 0
    for folder in map(Path, folders):
        sources = [path.read_text() for path in folder.glob("chat_template.jinja")]
        configs = [json.loads(path.read_text()) for path in folder.glob("tokenizer_config.json")]
        for source in {*sources, *(config.get("chat_template") for config in configs)} - {None}:
            format_ = chat_format(source, tokenizer)
            try:
                check_nothing_is_lost(format_, **VARIABLES)
                if format_.format.calls:
                    check_round_trip(format_)
                print(f"ok   {folder.name}: {format_.name}")
            except (AssertionError, ValueError) as error:
                failures += 1
                print(f"FAIL {folder.name}: {format_.name}: {repr(error)[-500:]}")
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:])))
