"""Makes a pooling model's prompts: of a text, of token ids, or of a query and a document."""

import functools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stanchion.models.bert import POSITION_AXIS, TYPE_AXIS, Bert
from stanchion.models.pooling import PoolingModel
from stanchion.text.template import ChatTemplate
from stanchion.text.tokenizer import Tokenizer
from stanchion.types import checks, limits
from stanchion.types.errors import ContextLengthError, InvalidRequestError, StartupError
from stanchion.types.pooling import Pair, PoolingParams
from stanchion.types.step import AXES

Layout = list[tuple[int | None, int]]  # as `Tokenizer.layout` gives it
# From a text and the side to cut: its tokens, or enough of them to overflow the context.
Encode = Callable[[str, str], list[int]]

BARE: Layout = [(None, 0)]
MARK = "\x00document\x00"


class Input(NamedTuple):
    tokens: "array[int]"
    joined: Sequence[tuple[int, int]]
    coordinates: bytes = b""


class Inputs:
    """Truncation cuts only the texts, and keeps the tokens that surround them."""

    def __init__(
        self, model: PoolingModel, tokenizer: Tokenizer, template: ChatTemplate, max_length: int
    ) -> None:
        self._model, self._template, self._max_length = model, template, max_length
        self._side = tokenizer.config.get("truncation_side", "right")
        self._single, self._pair = tokenizer.layout(1), tokenizer.layout(2)
        self._ending = _template_ending(template) if model.pooler.task == "classify" else None
        if self._ending is not None:
            self._pair = [*BARE, *((token, 0) for token in tokenizer.encode(self._ending, False))]

    def prompts(
        self,
        inputs: Sequence[object],
        params: PoolingParams,
        field: str,
        add_special_tokens: bool,
        encode: Encode,
    ) -> Iterator[Input]:
        keep, side = params.truncate_prompt_tokens, params.truncation_side or self._side
        if side not in ("left", "right"):
            raise checks.refuse("truncation_side", "left or right", side)
        if keep is not None:
            keep = self._max_length if keep == -1 else keep
            checks.integer("truncate_prompt_tokens", keep, 1, self._max_length)

        characters = 0

        @functools.lru_cache(2)  # a query comes again with each document
        def tokens(text: str) -> list[int]:
            nonlocal characters
            characters += len(text)
            if characters > limits.MAX_INPUT_CHARS:
                problem = f"the inputs hold more than {limits.MAX_INPUT_CHARS} characters"
                raise InvalidRequestError(problem, field)
            return self._encoded(checks.text(field, text), side, field, encode)

        for index, given in enumerate(inputs):
            name = checks.item_name(field, index, len(inputs))
            if isinstance(given, Pair):
                layout, parts = self._pair, list(map(tokens, self._texts(given)))
            elif isinstance(given, str):
                layout = self._single if add_special_tokens else BARE
                parts = [tokens(given)]
            elif given is None:
                raise InvalidRequestError(f"{name} is null; give a text or token ids", field)
            else:
                layout, parts = self._unwrap(checks.items(field, given), field)
            fixed = len(layout) - len(parts)
            if keep is not None:
                if keep < len(layout):
                    wanted = f"at least {len(layout)}, to leave room beside the special tokens"
                    raise checks.refuse("truncate_prompt_tokens", wanted, keep)
                parts = _truncated(parts, keep - fixed, side)
            self._check_length(fixed + sum(map(len, parts)), name, field)
            yield self._lay_out(layout, parts, field)

    def _encoded(self, text: str, side: str, field: str, encode: Encode) -> list[int]:
        """WordPiece drops spaces and makes one token of a long word, so tokens bound no text."""
        most = max(limits.MAX_TOKENIZE_CHARS, 8 * self._max_length)
        part = text[-most:] if side == "left" else text[:most]
        ids = encode(part.lower() if self._model.pooler.lower_case else part, side)
        if len(text) > most and len(ids) <= self._max_length:
            problem = f"{field} has {len(text)} characters but few tokens; the limit is {most}"
            raise InvalidRequestError(problem, field)
        return ids

    def _texts(self, pair: Pair) -> Sequence[str]:
        if self._ending is None:
            return pair
        return [_render(self._template, *pair).removesuffix(self._ending)]

    def _unwrap(self, given: list[object], field: str) -> tuple[Layout, list[list[int]]]:
        """Token ids are taken as they are, but may bring the special tokens with them."""
        ids = checks.token_ids(field, given, self._model.vocab_size)
        fixed = [token for token, _ in self._single]
        start = fixed.index(None)
        end = len(ids) - (len(fixed) - start - 1)
        if start <= end and [*ids[:start], None, *ids[end:]] == fixed:
            return self._single, [ids[start:end]]
        return BARE, [ids]

    def _check_length(self, length: int, name: str, field: str) -> None:
        if not length:
            raise InvalidRequestError(f"{name} is empty: it must give at least one token", field)
        if length > self._max_length:
            raise ContextLengthError(
                f"This model's maximum context length is {self._max_length} tokens, but {name} "
                f"has at least {length}; shorten it, or set truncate_prompt_tokens to -1 "
                "(context_length_exceeded)",
                field,
            )

    def _lay_out(self, layout: Layout, parts: list[list[int]], field: str) -> Input:
        backbone, texts = self._model.backbone, iter(parts)
        runs = [(next(texts) if token is None else [token], kind) for token, kind in layout]
        ids = [token for run, _ in runs for token in run]
        tokens = array("i", checks.token_ids(field, ids, backbone.vocab_size))
        joined = [(0, len(tokens))] if self._model.longest_joined else []
        if not isinstance(backbone, Bert):
            return Input(tokens, joined)
        types = array("i")
        for run, kind in runs:
            types += array("i", [min(kind, backbone.type_count - 1)]) * len(run)
        coordinates = array("i", [0]) * (AXES * len(tokens))
        coordinates[POSITION_AXIS::AXES] = array("i", backbone.positions(tokens))
        coordinates[TYPE_AXIS::AXES] = types
        return Input(tokens, joined, coordinates.tobytes())


def _truncated(parts: list[list[int]], room: int, side: str) -> list[list[int]]:
    """Of a pair, the longer gives way first."""
    kept = [room]
    if len(parts) == 2:
        shorter = min(*map(len, parts), room // 2)
        is_first_longer = len(parts[0]) > len(parts[1])
        kept = [room - shorter, shorter] if is_first_longer else [shorter, room - shorter]
    return [
        part[:count] if side == "right" else part[max(0, len(part) - count) :]
        for part, count in zip(parts, kept, strict=True)
    ]


def _render(template: ChatTemplate, query: str, document: str) -> str:
    messages = [{"role": "query", "content": query}, {"role": "document", "content": document}]
    return template.fill("default", messages, {"add_generation_prompt": True})


def _template_ending(template: ChatTemplate) -> str | None:
    """What follows the document, if the template is one that knows the roles of a pair."""
    source = template.sources.get("default", "")
    if not all(f"'{role}'" in source.replace('"', "'") for role in ("query", "document")):
        return None
    try:
        return _render(template, "", MARK).rpartition(MARK)[2]
    except InvalidRequestError as error:
        raise StartupError(f"for a query and a document, {error}") from None
