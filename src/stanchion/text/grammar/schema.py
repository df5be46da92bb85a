"""Rewrites JSON schemas, as libraries write them, into forms that a grammar can be made of.

A rewrite may rule out values that the schema allows, and never the reverse.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import unquote

from stanchion.text.grammar.lark import Effort

Schema = Mapping[str, Any]

TYPES = ("string", "number", "boolean", "null", "array", "object")
STEP_EFFORT = 64  # of one step in listing a value's cases

# The keywords that hold a schema, a list of them, or a map of them.
HOLDS_ONE = ("items", "additionalItems", "additionalProperties", "propertyNames", "not")
HOLDS_LIST = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
HOLDS_MAP = ("properties", "patternProperties", "$defs", "definitions")

# The keywords that constrain each type. Any that is not here is an annotation.
COMBINERS = {"allOf", "not", "if", "$ref"}
KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
        *("dependencies", "unevaluatedProperties"),
    },
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
CONSTRAINTS = {"type", "enum", "const", "anyOf", "oneOf"}.union(COMBINERS, *KEYWORDS.values())

_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_LABEL = r"[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_UUID = "[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-%s[0-9a-f]{3}-[0-9a-f]{12}"
# The formats that llguidance enforces in JSON, as patterns for text outside JSON.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P([0-9]+[YMWD]|([0-9]+D)?T([0-9]+H([0-9]+M)?|[0-9]+M([0-9]+S)?|[0-9]+S))",
    "email": rf"[\w+-]+(\.[\w+-]+)*@({_LABEL}\.)+[a-zA-Z]{{2,}}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": r"[0-9a-f]{1,4}(:[0-9a-f]{1,4}){7}|([0-9a-f]{1,4}:){1,3}(:[0-9a-f]{1,4}){1,3}|::1",
    "uuid": _UUID % ("[0-9a-f]", "[0-9a-f]"),
    "uri": r"[a-z][a-z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+",
}
POINTER = re.compile("#(/.{0,1024})?")
LOOKAROUND = re.compile(r"\(\?<?[=!]")
EMAIL_GUARDS = r"(?!\.)(?!.*\.\.)"  # zod's, against dots that the format rules out too
LISTED_KEYS = re.compile(r"\^(?:([\w-]+)|\((?:\?:)?([\w|-]+)\))\$")


def enforceable(schema: Schema, effort: Effort) -> Schema:
    """Without the spellings that llguidance refuses but that need no more than it has."""
    return _rewrite(schema, effort, schema)


def _rewrite(root: Schema, effort: Effort, node: Schema) -> Schema:
    """Not a closure: one that calls itself is a cycle, which would keep the schema in memory."""
    rewritten = with_children(node, partial(_rewrite, root, effort))
    if rewritten.get("uniqueItems") is False:
        del rewritten["uniqueItems"]
    _rewrite_string(rewritten)
    _rewrite_unions(rewritten)
    _rewrite_keys(rewritten, root, effort)
    return rewritten


def _rewrite_string(node: dict[str, Any]) -> None:
    format_ = str(node.get("format"))
    if re.fullmatch("uuid[1-8]", format_):
        node.setdefault("pattern", f"^{_UUID % (format_[-1], '[89ab]')}$")
    if format_ not in FORMATS:
        node.pop("format", None)
    if isinstance(node.get("pattern"), str):
        node["pattern"] = node["pattern"].replace("[^]", r"[\s\S]")
        if format_ == "email":
            node["pattern"] = node["pattern"].replace(EMAIL_GUARDS, "")


def _rewrite_unions(node: dict[str, Any]) -> None:
    tag = node.get("discriminator")
    if isinstance(tag, Mapping) and "oneOf" in node and "anyOf" not in node:
        # Once the tag must be written, no value fits two branches.
        node["anyOf"] = node.pop("oneOf")
        node["required"] = [*node.get("required", ()), tag.get("propertyName")]
    if isinstance(branches := node.get("anyOf"), list):
        node["anyOf"] = [branch for branch in branches if not _is_hopeless(branch)] or branches


def _is_hopeless(branch: object) -> bool:
    """zod's optional values have a branch that nothing fits; pydantic's Decimal looks ahead."""
    if not isinstance(branch, Mapping):
        return False
    return branch.get("not") == {} or bool(LOOKAROUND.search(str(branch.get("pattern"))))


def _rewrite_keys(node: dict[str, Any], root: Schema, effort: Effort) -> None:
    if "propertyNames" in node and not node.keys() & {"properties", "patternProperties"}:
        _replace_property_names(node, root, effort)
    # llguidance offers a comma after the last key that a pattern admits, and is then stuck.
    for pattern, value in list(node.get("patternProperties", {}).items()):
        if listed := LISTED_KEYS.fullmatch(pattern):
            del node["patternProperties"][pattern]
            known = node.setdefault("properties", {})
            for key in (listed[1] or listed[2]).split("|"):
                effort.spend(len(str(value)))
                known[key] = {"allOf": [known[key], value]} if key in known else value
    if node.get("patternProperties") == {}:
        del node["patternProperties"]


def _replace_property_names(node: dict[str, Any], root: Schema, effort: Effort) -> None:
    names = [
        case for case in cases(node["propertyNames"], root, effort) if case["type"] == "string"
    ]
    if len(names) != 1:
        return
    (name,), value = names, node.get("additionalProperties", {})
    patterns = string_patterns(name)
    if "enum" in name:
        effort.spend(len(name["enum"]) * len(str(value)))
        node |= {"properties": dict.fromkeys(name["enum"], value), "additionalProperties": False}
    elif len(patterns) > 1 or name.keys() & COMBINERS:
        return
    elif patterns:
        node |= {"patternProperties": {f"^({patterns[0]})$": value}, "additionalProperties": False}
    del node["propertyNames"]


def string_patterns(case: Schema) -> list[str]:
    """Patterns that the whole of a string must match."""
    patterns = [FORMATS[case["format"]]] if case.get("format") in FORMATS else []
    if case.keys() & {"minLength", "maxLength"}:
        patterns.append(rf"[\s\S]{{{case.get('minLength', 0)},{case.get('maxLength', '')}}}")
    if pattern := case.get("pattern"):
        pattern = pattern.replace("$|^", "|")
        is_closed = re.search(r"(?<!\\)(\\\\)*\$$", pattern)
        before = "" if pattern.startswith("^") else r"[\s\S]*"
        core = (pattern[:-1] if is_closed else pattern).removeprefix("^")
        patterns.append(f"{before}({core})" + ("" if is_closed else r"[\s\S]*"))
    return patterns


def cases(schema: object, root: Schema, effort: Effort) -> list[Schema]:
    """The schema as a union of schemas that each have one `type`, and perhaps an `enum`."""
    found: list[Schema] = []
    # Each entry has the schemas that a value must still fit, and the sum of those before.
    stack: list[tuple[list[object], Schema]] = [([schema], {})]
    while stack:
        pending, merged = stack.pop()
        if not pending:
            effort.spend(len(str(merged)) * len(merged.get("type", TYPES)) // len(TYPES))
            found += _by_type(merged)
        elif pending[-1] is not False:
            *rest, last = pending
            given = last if isinstance(last, Mapping) else {}
            node = {key: given[key] for key in sorted(CONSTRAINTS) if key in given}
            rest += node.pop("allOf", ())
            if (target := resolve(node.get("$ref"), root)) is not None:
                rest.append(target)
                del node["$ref"]
            branches = node.pop("anyOf" if "anyOf" in node else "oneOf", None)
            if "oneOf" in node:
                rest.append({"oneOf": node.pop("oneOf")})
            effort.spend((STEP_EFFORT + len(rest)) * len(branches or [last]) + len(str(node)))
            merged = _merge(merged, node)
            ways = [rest] if branches is None else [[*rest, branch] for branch in branches]
            stack += [(way, merged) for way in reversed(ways)]
    return found


def _merge(first: Schema, second: dict[str, Any]) -> Schema:
    if "const" in second:
        second["enum"] = [second.pop("const")]
    if "required" in second:
        second["required"] = [*first.get("required", ()), *second["required"]]
    clashes = [
        {key: first[key]}
        for key, value in second.items()
        if key != "required" and first.get(key, value) != value
    ]
    return {**first, **second} | ({"allOf": [*first.get("allOf", ()), *clashes]} if clashes else {})


def _by_type(node: Schema) -> list[Schema]:
    stated = node.get("type", TYPES)
    typed = [{**node, "type": kind} for kind in ([stated] if isinstance(stated, str) else stated)]
    if "enum" not in node:
        return list(typed)
    for case in typed:
        case["enum"] = [value for value in node["enum"] if has_type(value, case["type"])]
    return [case for case in typed if case["enum"]]


def has_type(value: object, kind: str) -> bool:
    classes = {"string": str, "boolean": bool, "array": list, "object": dict, "integer": int}
    if kind == "number":
        return type(value) in (int, float)
    return type(value) is classes.get(kind, type(None))


def resolve(reference: object, root: Schema) -> object:
    """None unless it is a pointer to something in `root`."""
    if not isinstance(reference, str) or not POINTER.fullmatch(reference):
        return None
    node: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return node


def standalone(part: Schema, root: Schema) -> Schema:
    """A part of `root`, with its own copy of everything that it refers to."""
    definitions: dict[str, object] = {}
    return part if root is part else {**_repoint(root, {}, definitions, part), "$defs": definitions}


def _repoint(
    root: Schema, numbers: dict[str, str], definitions: dict[str, object], node: Schema
) -> Schema:
    repoint = partial(_repoint, root, numbers, definitions)
    copy = with_children(node, repoint)
    if (target := resolve(reference := node.get("$ref", ""), root)) is not None:
        if reference not in numbers:
            name = numbers[reference] = str(len(numbers))
            definitions[name] = repoint(target) if isinstance(target, Mapping) else target
        copy["$ref"] = f"#/$defs/{numbers[reference]}"
    return copy


def with_children(node: Schema, change: Callable[[Schema], Schema]) -> dict[str, Any]:
    def changed(child: object) -> object:
        return change(child) if isinstance(child, Mapping) else child

    copy = dict(node)
    for key, value in node.items():
        if key in HOLDS_LIST and isinstance(value, list):
            copy[key] = list(map(changed, value))
        elif key in HOLDS_MAP and isinstance(value, Mapping):
            copy[key] = {name: changed(child) for name, child in value.items()}
        elif key in HOLDS_ONE:
            copy[key] = changed(value)
    return copy
