"""Schemas as pydantic and zod write them."""

import datetime
import decimal
import enum
import pathlib
import re
import uuid
import weakref
from typing import Annotated, Literal

import pydantic
import pytest

from stanchion import StructuredOutputsParams
from stanchion.text.formats.plan import PLAIN
from stanchion.text.grammar.lark import Effort
from stanchion.text.grammar.schema import FORMATS, enforceable, standalone
from tests.support.garbage import uncollected
from tests.text.check_templates import accepts, matcher


class Side(enum.StrEnum):
    PORT = "port"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


def written_for(kind):
    return pydantic.TypeAdapter(kind).json_schema()


ID = "123e4567-e89b-42d3-a456-426614174000"
RECORD = {"type": "object", "additionalProperties": {"type": "boolean"}}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
ZOD_EMAIL += r"([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DIGITS = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
CASES = {
    "path": (written_for(pathlib.Path), '"/a"', "1"),
    "uuid4": (written_for(pydantic.UUID4), f'"{ID}"', f'"{ID.replace("-4", "-1")}"'),
    "date": (written_for(datetime.date), '"2024-02-29"', '"today"'),
    "decimal": (written_for(decimal.Decimal), "1.5", "true"),
    "older decimal": ({"anyOf": [{"type": "number"}, DIGITS]}, "1.5", '"."'),
    "enum keys": (written_for(dict[Side, int]), '{"port":1}', '{"bow":1}'),
    "uuid keys": (written_for(dict[uuid.UUID, int]), f'{{"{ID}":1}}', '{"a":1}'),
    "short keys": (written_for(dict[pydantic.constr(max_length=2), int]), '{"ab":1}', '{"abc":1}'),
    "tagged union": (
        written_for(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]),
        '{"kind":"dog"}',
        "{}",
    ),
    "record": (RECORD | {"propertyNames": {"type": "string"}}, '{"a":true}', '{"a":1}'),
    "optional": ({"anyOf": [{"not": {}}, {"type": "string"}]}, '"a"', "1"),
    "email": (
        {"type": "string", "format": "email", "pattern": ZOD_EMAIL},
        '"a.b@c.de"',
        '"a..b@c.de"',
    ),
    "any character": ({"type": "string", "pattern": "^[^]$"}, '"\\n"', '"ab"'),
    "keywords as keys": (
        {"properties": {"format": {"const": {"format": "x"}}}, "required": ["format"]},
        '{"format":{"format":"x"}}',
        '{"format":{}}',
    ),
}


def grammar(schema):
    return matcher(PLAIN, StructuredOutputsParams(json=schema))


@pytest.mark.parametrize("name", CASES)
def test_a_librarys_schema_is_enforced(name):
    schema, good, bad = CASES[name]
    assert accepts(grammar(schema), good) and not accepts(grammar(schema), bad)


class Berth(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")] | None = None
    beside: list["Berth"] = []
    fares: dict[str, int] = {}


def lists(*keys, **more):
    return {"type": "object", "properties": {key: {"type": "integer"} for key in keys}} | more


def closed_grammar(schema):
    return matcher(PLAIN, StructuredOutputsParams(json=schema, disable_additional_properties=True))


@pytest.mark.parametrize(
    "text", ['{"x":1}', '{"pet":{"kind":"cat","x":1}}', '{"beside":[{"beside":[{"x":1}]}]}']
)
def test_closing_rules_out_unlisted_keys_at_every_depth(text):
    schema = written_for(Berth)
    assert accepts(grammar(schema), text) and not accepts(closed_grammar(schema), text)
    listed = '{"pet":{"kind":"dog"},"beside":[{}],"fares":{"x":1}}'
    assert accepts(closed_grammar(schema), listed) and schema == written_for(Berth)


BASE = {"$defs": {"base": lists("a")}}
BOTH = '{"a":1,"b":2}'
LEFT_OPEN = {
    "any object": ({"type": "object"}, BOTH),
    "said to be open": (lists("a", additionalProperties=True), BOTH),
    "an unlisted key is required": (lists("a", required=["b"]), BOTH),
    "allOf": ({"allOf": [{"$ref": "#/$defs/base"}, lists("b")]} | BASE, BOTH),
    "keys beside branches": (lists("a", anyOf=[lists("b"), lists("c")]), BOTH),
    "within allOf": (
        {"allOf": [{"properties": {"in": lists(key)}} for key in "ab"]},
        f'{{"in":{BOTH}}}',
    ),
    "an enum": (lists("a", enum=[{"a": 1, "b": 2}]), BOTH),
    "a const beside a reference": (
        {"$ref": "#/$defs/base", "const": {"a": 1, "b": 2}} | BASE,
        BOTH,
    ),
    "a key that a pattern matches too": (
        {"properties": {"in": lists("a")}, "patternProperties": {"^i": lists("b")}},
        f'{{"in":{BOTH}}}',
    ),
    "an unlisted tag": ({"oneOf": [lists("a")], "discriminator": {"propertyName": "b"}}, BOTH),
    "allOf with an anchor": (
        {
            "properties": {"in": {"allOf": [{"$ref": "#base"}, lists("b")]}},
            "$defs": {"base": lists("a") | {"$anchor": "base"}},
        },
        f'{{"in":{BOTH}}}',
    ),
    "allOf under an $id of its own": (
        {
            "properties": {"in": {"$ref": "#/$defs/part"}},
            "$defs": {
                "base": {},
                "part": {
                    "$id": "urn:x:part",
                    "items": {"allOf": [{"$ref": "#/$defs/base"}, lists("b")]},
                }
                | BASE,
            },
        },
        f'{{"in":[{BOTH}]}}',
    ),
    "a key named properties": ({"const": {"properties": {}}}, '{"properties":{}}'),
}


@pytest.mark.parametrize("name", LEFT_OPEN)
def test_closing_keeps_the_keys_that_a_schema_asks_for(name):
    schema, text = LEFT_OPEN[name]
    assert accepts(closed_grammar(schema), text)


@pytest.mark.parametrize("tag", [{}, {"discriminator": "a"}, {"discriminator": None}], ids=str)
def test_closing_does_not_make_overlapping_branches_pass_for_exclusive(tag):
    """{"a": 1, "b": 2} fits only the second when closed, but both as they are written."""
    schema = {"oneOf": [lists("a", required=["a"]), lists("a", "b", required=["a", "b"])]}
    with pytest.raises(ValueError, match="oneOf"):
        closed_grammar(schema | tag)


def test_closing_reaches_a_tagged_union_within_another():
    def tagged(tag, *branches):
        return {"oneOf": list(branches), "discriminator": {"propertyName": tag}}

    schema = tagged("a", tagged("b", lists("a", "b")))
    assert accepts(closed_grammar(schema), BOTH)
    assert not accepts(closed_grammar(schema), '{"a":1,"b":2,"x":3}')


def test_no_comma_is_offered_after_the_last_possible_key():
    schema = {"type": "object", "patternProperties": {"^(a|b)$": {}}, "additionalProperties": False}
    start = b'{"a":1,"b":2'
    assert grammar(schema).validate_tokens(list(start + b",")) == len(start)


def test_a_keyword_that_cannot_be_enforced_is_not_dropped():
    with pytest.raises(ValueError, match="uniqueItems"):
        grammar(written_for(set[int]))


SAMPLES = {
    "date": ("2024-02-29", "2024-02-30"),
    "time": ("23:59:00.5+01:00", "24:00:00Z"),
    "date-time": ("2024-12-31T00:00:00Z", "2024-12-31"),
    "duration": ("P1DT2H30M", "PT"),
    "email": ("a.b@c-d.example", "a..b@c.example"),
    "hostname": ("a-b.example", "-a.example"),
    "ipv4": ("192.0.2.255", "192.0.2.256"),
    "ipv6": ("2001:db8::1", "2001:db8:::1"),
    "uuid": (ID, ID[:-1]),
    "uri": ("https://a.example/b%20c?d=1", "a b"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_bare_string_has_its_format_as_one_in_json_does(name):
    in_json = grammar({"type": "string", "format": name})
    assert [accepts(in_json, f'"{text}"') for text in SAMPLES[name]] == [True, False]
    assert [bool(re.fullmatch(FORMATS[name], text)) for text in SAMPLES[name]] == [True, False]


def test_a_rewrite_does_not_keep_the_schema_until_a_collection():
    class Root(dict):
        pass

    part = {"type": "array", "items": {"$ref": "#/$defs/part"}}
    root = Root({"properties": {"a": part}, "$defs": {"part": part}})
    kept, renamed = weakref.ref(root), {"type": "array", "items": {"$ref": "#/$defs/0"}}
    with uncollected():
        assert enforceable(root, Effort()) == root
        assert standalone(part, root) == renamed | {"$defs": {"0": renamed}}
        del root
        assert kept() is None
