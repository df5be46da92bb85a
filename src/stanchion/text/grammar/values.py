"""Grammars for a schema's objects and strings where the syntax is not JSON's."""

from collections.abc import Callable, Collection

from stanchion.text.grammar.lark import ANY_TEXT, Lark, either, literal, without
from stanchion.text.grammar.schema import COMBINERS, KEYWORDS, Schema, cases, string_patterns

# Any that every syntax can read without quotes.
KEY_CHARACTER = r"""[^\s\x00-\x1f=:,(){}\[\]'"<>\\]"""
OTHER_KEY = f"/{KEY_CHARACTER}( ?{KEY_CHARACTER}){{0,63}}/"
UNDERSTOOD = {
    *KEYWORDS["string"],
    *("items", "minItems", "maxItems", "properties", "required", "additionalProperties"),
}

# Takes a key (None for any other), the key as part of a terminal, and its value's schema.
Member = Callable[[str | None, str, object], str]


def unknown_keywords(case: Schema) -> Collection[str]:
    """Those that only llguidance's own JSON compiler could enforce."""
    return sorted(case.keys() & (COMBINERS | KEYWORDS.get(case["type"], set())) - UNDERSTOOD)


def require_known(case: Schema) -> None:
    if unknown := unknown_keywords(case):
        raise ValueError(f"{', '.join(unknown)} cannot be enforced in this model's call syntax")


def bare_string(case: Schema, closer: str) -> str:
    """For a terminal: text without escapes, which `closer` will end."""
    import llguidance

    parts: list[Schema] = [
        {key: case[key] for key in case if key != "allOf"},
        *case.get("allOf", ()),
    ]
    if any(not part.keys() <= KEYWORDS["string"] for part in parts[1:]):
        parts = [case]
    require_known(parts[0])
    wanted = (pattern for part in parts for pattern in string_patterns(part))
    patterns = [f"/{llguidance.regex_to_lark(pattern, 'dw')}/" for pattern in wanted]
    text = either(map(literal, case["enum"])) if "enum" in case else " & ".join(patterns)
    return without(text or ANY_TEXT, closer)


def arguments(lark: Lark, schema: Schema, member: Member, comma: str, is_sorted: bool) -> str:
    """The members of a tool's parameters."""
    objects = [case for case in cases(schema, schema, lark.effort) if case["type"] == "object"]
    if not objects:
        raise ValueError("no object fits its parameters")
    each = (one for case in objects for one in _without_enum(case))
    return either(members(lark, case, member, comma, is_sorted) for case in each)


def _without_enum(case: Schema) -> list[Schema]:
    """An object's `enum`, as a schema of keys for each of its values."""
    if "enum" not in case:
        return [case]
    require_known(case)  # `members` will not see this one's keywords
    constants = ({key: {"const": value[key]} for key in value} for value in case["enum"])
    closed = {"type": "object", "additionalProperties": False}
    return [closed | {"properties": keys, "required": list(keys)} for keys in constants]


def members(lark: Lark, case: Schema, member: Member, comma: str, is_sorted: bool) -> str:
    """An object's members in their order, with `comma` between them."""
    require_known(case)
    required, other = case.get("required", ()), case.get("additionalProperties")
    listed = dict(case.get("properties", {}))
    listed |= {key: {} if other is None else other for key in required if key not in listed}
    # `first` goes on from where nothing has been written yet, and `later` from anywhere else.
    first = later = '""'
    if other is not False and (other is not None or "properties" not in case):
        taken = f" & ~{either(map(literal, listed))}" if listed else ""
        extra = lark.rule(member(None, f"({OTHER_KEY}{taken})", other or {}))
        later = lark.rule(f"({comma} {extra})*")
        first = lark.rule(f"({extra} {later})?")
    for key in sorted(listed, key=str.lower, reverse=True) if is_sorted else reversed(listed):
        if listed[key] is False and key not in required:
            continue
        this = lark.rule(member(key, literal(key), listed[key]))
        first = lark.rule(f"{this} {later}" + ("" if key in required else f" | {first}"))
        later = lark.rule(f"({comma} {this}){'' if key in required else '?'} {later}")
    return first
