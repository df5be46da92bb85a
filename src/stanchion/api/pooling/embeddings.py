"""POST /v1/embeddings and /classify."""

import base64
import struct
from array import array
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from stanchion.api.encoding import Json
from stanchion.api.pooling.common import PoolingBody, PoolingResponder, listed
from stanchion.api.pooling.tasks import Vectors
from stanchion.api.schemas import ChatBody
from stanchion.api.served import ServedModel
from stanchion.types.errors import InvalidRequestError
from stanchion.types.pooling import Task

LARGEST_FLOAT16 = 65504.0


class InputBody(PoolingBody, kw_only=True):
    input: str | list[Any] | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None


class EmbeddingBody(InputBody, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"  # of base64
    endianness: Literal["native", "little", "big"] = "native"


class VectorResponder(PoolingResponder):
    task: ClassVar[Task]

    def __init__(
        self, model: ServedModel, fields: Json, body: InputBody, request_id: str | None
    ) -> None:
        model.pooling.expect(self.task)
        if (body.input is None) == (body.messages is None):
            raise InvalidRequestError("give either input or messages", "input")
        if body.messages is None:
            inputs = listed("input", body.input)
            options = body.options(model, "input", body.add_special_tokens is not False)
        else:
            opens_reply = {"add_generation_prompt": fields.get("add_generation_prompt") or False}
            inputs = [model.render(model.parse(fields | opens_reply, ChatBody)).text]
            options = body.options(model, "messages", bool(body.add_special_tokens))
        self._vectors = Vectors(model.pooling, inputs, body.params(), options)
        super().__init__(model, body, self._vectors.jobs, request_id)

    def _numbered(self, emitted: list[bytes]) -> Iterator[tuple[int, "array[float]"]]:
        return enumerate(self._vectors.results(emitted))


class EmbeddingResponder(VectorResponder):
    id_prefix, task = "embd-", "embed"

    def __init__(self, model: ServedModel, fields: Json, request_id: str | None = None) -> None:
        self._body = model.parse(fields, EmbeddingBody)
        super().__init__(model, fields, self._body, request_id)

    def content(self, emitted: list[bytes]) -> Json:
        data = (
            {"index": index, "object": "embedding", "embedding": self._encoded(vector)}
            for index, vector in self._numbered(emitted)
        )
        return {"data": data}

    def _encoded(self, vector: "array[float]") -> "array[float] | str":
        body = self._body
        if body.encoding_format == "float":
            return vector
        order = ">" if body.endianness == "big" else "<"
        if body.embed_dtype == "float32":
            packed = struct.pack(f"{order}{len(vector)}f", *vector)
        else:
            clamped = (max(-LARGEST_FLOAT16, min(value, LARGEST_FLOAT16)) for value in vector)
            packed = struct.pack(f"{order}{len(vector)}e", *clamped)
        return base64.b64encode(packed).decode()


class ClassifyResponder(VectorResponder):
    id_prefix, task = "classify-", "classify"

    def __init__(self, model: ServedModel, fields: Json, request_id: str | None = None) -> None:
        super().__init__(model, fields, model.parse(fields, InputBody), request_id)

    def content(self, emitted: list[bytes]) -> Json:
        labels = self._vectors.model.pooler.labels
        data = (
            {
                "index": index,
                "label": labels[probs.index(max(probs))],
                "probs": probs,
                "num_classes": len(probs),
            }
            for index, probs in self._numbered(emitted)
        )
        return {"data": data}
