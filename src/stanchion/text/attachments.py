"""Carries a conversation's images through its rearranging and its template, as marks in its text.

A mark is an image's number between lone surrogates, which no message may hold. So a placeholder
that a user has typed is never taken for an image's.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stanchion.types.errors import InvalidRequestError

FENCE = "\ud800"
MARK = re.compile(rf"{FENCE}(\d{{1,9}}){FENCE}")
IMAGE_PARTS = ("image_url", "input_image", "image", "image_pil")


class Attachment(NamedTuple):
    name: str  # of its field
    part: Mapping[str, Any]


class Placeholder(NamedTuple):
    token: str
    spelling: str  # the token with whatever a chat template puts around it


def kind_of(part: Mapping[str, Any]) -> str:
    """vLLM lets an image's key stand for its type."""
    return str(part.get("type") or next((key for key in IMAGE_PARTS if key in part), "text"))


def mark(number: int | str) -> str:
    return f"{FENCE}{number}{FENCE}"


def as_parts(text: str) -> Iterator[dict[str, str]]:
    """For the template to write each placeholder, which its mark then follows."""
    for index, piece in enumerate(MARK.split(text)):
        if index % 2:
            yield {"type": "image"}
        if piece:
            yield {"type": "text", "text": mark(piece) if index % 2 else piece}


def spelled_out(text: str, spelling: str) -> str:
    return MARK.sub(lambda found: spelling + found[0], text)


def locate(
    text: str, token: str, attached: Sequence[Attachment]
) -> tuple[str, list[Attachment | None]]:
    """A prompt without its marks, and what each `token` in it stands for, up to the last image."""
    pieces = MARK.split(text)
    texts, numbers = pieces[::2], list(map(int, pieces[1::2]))
    counts = [before.count(token) for before in texts[:-1]]
    if 0 in counts or set(numbers) != set(range(len(attached))):
        raise InvalidRequestError("the chat template would leave out an image", "messages")
    meanings: list[Attachment | None] = []
    for count, number in zip(counts, numbers, strict=True):
        meanings += [None] * (count - 1)
        meanings.append(attached[number])
    return "".join(texts), meanings
