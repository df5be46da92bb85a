"""Closes a schema's objects to the keys that they do not list."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial

from stanchion.text.grammar.lark import Effort
from stanchion.text.grammar.schema import (
    HOLDS_LIST,
    HOLDS_MAP,
    HOLDS_ONE,
    KEYWORDS,
    Schema,
    resolve,
    with_children,
)

CHILDREN = {*HOLDS_ONE, *HOLDS_LIST, *HOLDS_MAP}
BRANCHES = {"anyOf", "oneOf"}
VISIT_EFFORT = 16  # of coming to one schema


def closed(schema: Schema, effort: Effort) -> Schema:
    """What several schemas describe together stays open, or each would forbid the others' keys."""
    nodes = list(_reachable([schema], schema, effort))
    has_bases = any(not str(node.get("$id", "#")).startswith("#") for node in nodes[1:])
    if has_bases and any(str(node.get("$ref")).startswith("#/") for node in nodes):
        return schema  # a pointer starts from the nearest `$id`, and `resolve` from the root
    joint = [node for node in nodes if _is_joint(node) or _may_overlap(node, schema, effort)]
    left_open = list(_reachable(joint, schema, effort))
    if any(_refers_by_name(node, schema) for node in left_open):
        return schema  # any object may be the one that it names
    return _close(set(map(id, left_open)), schema)


def _close(left_open: set[int], node: Schema) -> Schema:
    if id(node) in left_open:
        return node
    copy = with_children(node, partial(_close, left_open))
    only_lists_keys = node.keys() & KEYWORDS["object"] - {"required"} == {"properties"}
    if only_lists_keys and all(key in node["properties"] for key in node.get("required", ())):
        copy["additionalProperties"] = False
    return copy


def _is_joint(node: Schema) -> bool:
    """Whether two schemas may describe one value: its own, or that of a key."""
    has_own = any(node.keys() & KEYWORDS[kind] for kind in ("object", "array"))
    others = len(node.get("allOf", ())) + len(node.keys() & {"$ref", "enum", "const", *BRANCHES})
    for_a_key = len(node.get("patternProperties", ())) + ("properties" in node)
    return has_own + others > 1 or for_a_key > 1


def _may_overlap(node: Schema, root: Schema, effort: Effort) -> bool:
    """A value that fits one closed branch of `oneOf` may fit two open ones, unless they list a tag.

    The tag will be required, so a branch that does not list it could not be closed anyway.
    """
    if "oneOf" not in node:
        return False
    if not isinstance(tag := node.get("discriminator"), Mapping):
        return True
    return any(
        _refers_by_name(branch, root)
        or ("properties" in branch and tag.get("propertyName") not in branch["properties"])
        for branch in _reachable([node], root, effort, BRANCHES)
    )


def _refers_by_name(node: Schema, root: Schema) -> bool:
    """By `$anchor` or `$id`, which only llguidance follows."""
    return "$ref" in node and resolve(node["$ref"], root) is None


def _reachable(
    starts: list[Schema], root: Schema, effort: Effort, through: Collection[str] = CHILDREN
) -> Iterator[Schema]:
    """Each schema once, through references and the children under these keywords."""
    seen, stack = set[int](), list[object](starts)
    while stack:
        if isinstance(node := stack.pop(), Mapping) and id(node) not in seen:
            seen.add(id(node))
            yield node
            found = [resolve(node["$ref"], root)] if "$ref" in node else []
            for key in sorted(node.keys() & through):
                if key in HOLDS_MAP and isinstance(node[key], Mapping):
                    found += node[key].values()
                else:
                    found += node[key] if isinstance(node[key], list) else [node[key]]
            effort.spend(VISIT_EFFORT * len(found) + len(str(node.get("$ref", ""))))
            stack += found
