"""Closes a schema's objects to the keys that they do not list."""

from collections.abc import Iterator, Mapping
from functools import partial

from stanchion.text.grammar.schema import KEYWORDS, Schema, resolve, with_children


def closed(schema: Schema) -> Schema:
    """What several schemas describe together stays open, or each would forbid the others' keys."""
    joint = (node for node in _reachable([schema], schema) if _is_joint(node))
    return _close({id(node) for node in _reachable(list(joint), schema)}, schema)


def _close(left_open: set[int], node: Schema) -> Schema:
    if id(node) in left_open:
        return node
    copy = with_children(node, partial(_close, left_open))
    only_lists_keys = node.keys() & KEYWORDS["object"] - {"required"} == {"properties"}
    if only_lists_keys and all(key in node["properties"] for key in node.get("required", ())):
        copy["additionalProperties"] = False
    return copy


def _is_joint(node: Schema) -> bool:
    """`oneOf` counts, since a value that fits one closed branch may fit two open ones."""
    has_own = any(node.keys() & KEYWORDS[kind] for kind in ("object", "array"))
    others = len(node.get("allOf", ())) + len(node.keys() & {"$ref", "anyOf", "oneOf"})
    return has_own + others > 1 or ("oneOf" in node and "discriminator" not in node)


def _reachable(starts: list[Schema], root: Schema) -> Iterator[Schema]:
    """Each schema once, through children and references."""
    seen, stack = set[int](), [*starts]

    def push(node: Schema) -> Schema:
        stack.append(node)
        return node

    while stack:
        if id(node := stack.pop()) not in seen:
            seen.add(id(node))
            yield node
            with_children(node, push)
            if isinstance(target := resolve(node.get("$ref"), root), Mapping):
                push(target)
