"""Every format's reader, grammar and writer agree with each other and with a template."""

import json
import random
from functools import reduce

import jsonschema
import pytest

from stanchion import StructuredOutputsParams
from stanchion.text.chat import Chat
from stanchion.text.formats.plan import Calls, ReplyPlan, Tool
from stanchion.text.formats.table import REASONING_PARSERS, TOOL_PARSERS
from stanchion.types.errors import InvalidRequestError
from tests.support.templates import BY_PARSER
from tests.text import check_templates as check
from tests.text.check_templates import ARGUMENTS, OFFERED, accepts, calls_in, matcher, read

QUESTION = Chat(check.say("user", "Question"), check.TOOLS)
TWO_KEYS = {"propertyNames": {"enum": ["a", "b"]}}
AWKWARD = {
    "type": "object",
    "properties": {
        "-A": {"type": ["integer", "null"], "minimum": 3, "maximum": 40},
        "day": {"type": "string", "format": "date"},
        "kind": {"enum": ["it's", "2", 7.5, True, None]},
        "pair": {"type": "array", "prefixItems": [{"const": "a"}], "items": False},
        "short": {"type": "string", "minLength": 1, "maxLength": 3},
        "tree": {"$ref": "#/$defs/tree"},
    },
    "required": ["day", "kind", "more"],
    "additionalProperties": {"type": "boolean"},
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {
                "kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}
            },
            "additionalProperties": False,
        }
    },
}


@pytest.fixture(scope="module", params=BY_PARSER)
def parser(request):
    return request.param


@pytest.fixture(scope="module")
def format_(parser, tokenizer):
    return check.chat_format(BY_PARSER[parser], tokenizer)


def plan_for(format_, tools, **calls):
    return format_.plan(format_.render(QUESTION), Calls(tools, **calls), None)


def wander(grammar, chance):
    """A random reply. It leans to the signs that end things, which also try the escapes."""
    following, written = grammar.deep_copy(), bytearray()
    while not (following.is_accepting() and chance.random() < 0.7) and not following.is_stopped():
        allowed = [b for b, bias in enumerate(following.compute_logit_bias()[:128]) if bias]
        keen = [byte for byte in allowed if chr(byte) in "\"'</|>}])\n,:=\\"]
        allowed = keen if keen and chance.random() < 0.5 else allowed
        written.append(chance.choice(allowed or [following.compute_logit_bias().index(200)]))
        assert following.consume_token(written[-1]), written
        if len(written) > 1500:
            return wander(grammar, chance)
    assert following.is_accepting(), written
    return written.decode()


def test_every_format_has_a_template_here():
    tested = [TOOL_PARSERS[name.split()[0]] for name in BY_PARSER]
    assert all(format_ in tested for format_ in TOOL_PARSERS.values())


def test_the_format_is_picked_from_what_the_template_writes(parser, format_):
    assert set(map(id, format_.format.calls)) == set(map(id, TOOL_PARSERS[parser.split()[0]].calls))


def test_a_rendered_call_is_read_back_and_fits_the_grammar(format_):
    check.check_round_trip(format_)


def test_a_tool_loop_loses_nothing(format_):
    check.check_nothing_is_lost(format_)


def test_written_calls_are_read_back_under_every_tool_choice(format_):
    written = format_.format.calls[0]
    calls = [("tide", ARGUMENTS), ("tide_now", {})][: 2 if written.separator else 1]
    text, strict = written.write(calls), {**OFFERED, "tide": Tool(check.SCHEMA, True)}
    for plan in (
        plan_for(format_, OFFERED, is_required=True),
        plan_for(format_, strict, is_enforced=True),
        plan_for(format_, OFFERED, is_enforced=True),
    ):
        assert accepts(matcher(plan), text), text
        assert calls_in(read(plan, text)) == calls


def test_only_a_strict_tool_is_held_to_its_schema_and_prose_stays_free(format_):
    wrong = format_.format.calls[0].write([("tide", {"code": "x", "zip": "none"})])
    content = format_.format.content
    for is_strict in True, False:
        plan = plan_for(format_, {"tide": Tool(check.SCHEMA, is_strict)}, is_enforced=True)
        assert accepts(matcher(plan), wrong) != is_strict
        assert accepts(matcher(plan), (content.opener.write() if content else "") + "At 5 < 6.")


def test_whatever_the_grammar_allows_fits_the_schema(format_):
    plan = plan_for(format_, {"f": Tool(AWKWARD)}, is_required=True, is_parallel=False)
    plan = format_.plan(
        format_.render(Chat(QUESTION.messages, variables={"enable_thinking": False})),
        plan.calls,
        None,
    )
    grammar, chance = matcher(plan), random.Random(0)
    validator = jsonschema.Draft202012Validator(AWKWARD)
    for _ in range(12):
        pieces = read(plan, [text := wander(grammar, chance)], is_constrained=True)
        assert [kind for kind, _ in pieces] == ["call", "arguments"], text
        assert validator.is_valid(json.loads(pieces[1].text)), text


def test_an_enum_of_whole_arguments_is_enforced(format_):
    allowed = [{"port": "Oslo", "tons": 2}, {"port": "Rome"}]
    grammar = matcher(plan_for(format_, {"f": Tool({"enum": allowed})}, is_required=True))
    for arguments in (*allowed, {"port": "Oslo"}, {"port": "Rome", "tons": 2}, {}):
        text = format_.format.calls[0].write([("f", arguments)])
        assert accepts(grammar, text) == (arguments in allowed), text


def test_a_cut_call_is_content_unless_a_grammar_has_streamed_it(format_):
    text = format_.format.calls[0].write([("tide", ARGUMENTS)]).partition("say")[0]
    assert read(plan_for(format_, OFFERED), text) == [("content", text)]
    name, arguments = read(plan_for(format_, OFFERED, is_required=True), text)
    assert (name.text, arguments.text) == ("tide", '{"code": "  if a < b:\\n    ')


@pytest.mark.parametrize("name", REASONING_PARSERS)
def test_a_shape_or_a_call_follows_the_reasoning(name, tokenizer):
    source = BY_PARSER["openai" if name == "openai_gptoss" else "hermes"]
    format_ = check.chat_format(source, tokenizer, None, name)
    region, content = format_.format.reasoning.region, format_.format.content
    thought = region.opener.write() + "Hm {" + region.closer.write()
    prompt, opening = format_.render(QUESTION), content.opener.write() if content else ""
    shaped = matcher(prompt.plan, StructuredOutputsParams(choice=["yes"]))
    assert accepts(shaped, f"{thought}{opening}yes") and not accepts(
        shaped, f"{thought}{opening}no"
    )
    assert accepts(shaped, f"{opening}yes") != format_.format.reasoning.is_implied
    assert read(prompt.plan, f"{thought}{opening}yes", True) == [
        ("reasoning", "Hm {"),
        ("content", "yes"),
    ]
    forced = plan_for(format_, OFFERED, is_required=True)
    called = thought + format_.format.calls[0].write([("tide_now", {})])
    assert accepts(matcher(forced), called)
    assert [text for _, text in read(forced, called, True)] == ["Hm {", "tide_now", "{}"]


@pytest.mark.parametrize(
    "name, schema, cause",
    [
        ("a b", {}, "name 'a b' cannot be written"),
        ("f", {"properties": {"a>b": {}}}, "key 'a>b' cannot be written"),
        ("f", {"minProperties": 1}, "minProperties cannot be enforced"),
        ("f", {"properties": {"a": {"type": "string", "not": {"const": "x"}}}}, "not cannot be"),
        ("f", {"properties": 3}, "is not valid"),
        ("f", {"anyOf": [{"$ref": "#"}, {"$ref": "#"}]}, "larger than"),
        (
            "f",
            reduce(lambda value, _: TWO_KEYS | {"additionalProperties": value}, range(40), {}),
            "larger than",
        ),
    ],
)
def test_what_a_syntax_cannot_enforce_is_refused_by_name(tokenizer, name, schema, cause):
    format_ = check.chat_format(BY_PARSER["qwen3_coder"], tokenizer)
    with pytest.raises(InvalidRequestError, match=cause):
        matcher(plan_for(format_, {name: Tool(schema)}, is_required=True))


def any_call(parser, **fields):
    calls = Calls({"f": Tool({"type": "object"})}, **fields)
    return ReplyPlan(TOOL_PARSERS[parser], "after reasoning", calls=calls)


@pytest.mark.parametrize("parser", TOOL_PARSERS)
def test_a_tool_that_is_not_strict_may_be_given_any_key(parser):
    plan, arguments = any_call(parser, is_enforced=True), {"$top": 1, "-i": 2, "2d": 3, "città": 4}
    arguments["First Name"] = {"of a city": 5}
    written = plan.format.calls[0].write([("f", arguments)])
    assert check.accepts(check.matcher(plan), written)
    assert check.calls_in(check.read(plan, written)) == [("f", arguments)]


@pytest.mark.parametrize("parser", ["hermes", "mistral", "pythonic"])
@pytest.mark.parametrize("value", ["NaN", r'"\ud83d"'])
def test_arguments_that_a_client_could_not_parse_make_no_call(parser, value):
    plan = any_call(parser)
    written = plan.format.calls[0].write([("f", {"a": 7})]).replace("7", value)
    assert check.read(plan, written) == [("content", written)]


def test_pythons_escapes_give_whole_characters():
    pieces = check.read(any_call("pythonic"), r"[f(a='\U0001F600\xe9')]")
    assert check.calls_in(pieces) == [("f", {"a": "\U0001f600é"})]
    plan, half = any_call("glm45", is_enforced=True), r"['\ud83d']"
    written = plan.format.calls[0].write([("f", {"a": half})])
    assert check.calls_in(check.read(plan, written)) == [("f", {"a": half})]


def test_a_bare_string_fits_all_of_its_patterns():
    text = {"type": "string", "allOf": [{"pattern": "^a"}, {"pattern": "b$"}]}  # as zod chains them
    schema = {"properties": {"text": text, "list": {"type": "array", "uniqueItems": False}}}
    calls = Calls({"f": Tool(schema)}, is_required=True)
    plan = ReplyPlan(TOOL_PARSERS["qwen3_coder"], calls=calls)
    written = (plan.format.calls[0].write([("f", {"text": v})]) for v in ("a-b", "a-", "-b"))
    assert [accepts(matcher(plan), call) for call in written] == [True, False, False]


@pytest.mark.parametrize("parser", TOOL_PARSERS)
def test_a_string_may_end_far_short_of_its_longest(parser):
    schema = {"properties": {"text": {"type": "string", "minLength": 2, "maxLength": 5000}}}
    calls = Calls({"f": Tool(schema)}, is_required=True)
    plan = ReplyPlan(TOOL_PARSERS[parser], "after reasoning", calls=calls)
    following = matcher(plan)
    for byte in plan.format.calls[0].write([("f", {"text": "Oslo"})]).encode():
        assert following.compute_logit_bias()[byte], following.get_error()
        following.consume_token(byte)
    assert following.is_accepting()
