"""The images in `LLM`'s prompts, made ready as the server does it."""

import copy
from collections.abc import Mapping
from typing import Any

from stanchion.api.pictures.fetch import linked_parts
from stanchion.api.served import ServedModel
from stanchion.llm.background import Background
from stanchion.text.attachments import Attachment
from stanchion.text.chat import Prompt
from stanchion.text.formats.plan import PLAIN
from stanchion.types import checks
from stanchion.types.errors import InvalidRequestError

FIELD = "multi_modal_data"


def fetched(model: ServedModel, turns: object, background: Background) -> object:
    """With the bytes behind its links. The caller's own conversation is left as it is."""
    fetcher = model.pictures and model.pictures.fetcher
    if not fetcher or not any(linked_parts(turns)):
        return turns
    turns = copy.deepcopy(turns)
    background.call(fetcher.fill(list(linked_parts(turns)), cover=lambda size: None))
    return turns


def with_images(model: ServedModel, text: object, fields: Mapping[str, Any]) -> object:
    """For a prompt of `generate`, whose text has a placeholder for each of its images."""
    data = fields.get(FIELD) or {}
    if not isinstance(data, Mapping):
        raise checks.refuse(FIELD, "a mapping", data)
    taken = {"image"} if model.placeholder else set()
    if other := {kind for kind, value in data.items() if value is not None} - taken:
        raise InvalidRequestError(
            f"{FIELD} holds {min(other)}, which the model does not take", FIELD
        )
    if model.placeholder is None or (images := data.get("image")) is None:
        return text
    images = images if isinstance(images, list | tuple) else [images]
    text, token = checks.text("prompt", text), model.placeholder.token
    if text.count(token) != len(images):
        problem = f"the prompt has {token} {text.count(token)} times, for {len(images)} images"
        raise InvalidRequestError(problem, FIELD)
    prompt = Prompt(text, PLAIN, [Attachment(FIELD, {"image": image}) for image in images])
    return model.with_images(prompt, True, fields.get("mm_processor_kwargs")) or text
