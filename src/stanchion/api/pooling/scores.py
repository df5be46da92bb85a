"""POST /score and /rerank."""

from typing import Any

from stanchion.api.encoding import Json
from stanchion.api.pooling.common import PoolingBody, PoolingResponder, listed
from stanchion.api.pooling.tasks import Scores, checked_texts
from stanchion.api.served import ServedModel
from stanchion.types import checks, limits
from stanchion.types.errors import InvalidRequestError

LONG_TOKEN = 32  # characters. So many for each token are tokenised first, to find a cut.
# vLLM has had each of these names for the two sides.
SIDES = [("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")]


class ScoreBody(PoolingBody, kw_only=True):
    max_tokens_per_query: int = 0  # 0 sets no limit
    max_tokens_per_doc: int = 0

    def scores(
        self, model: ServedModel, queries: list[str], documents: list[str], names: tuple[str, str]
    ) -> Scores:
        admission = model.pooling
        queries = _clipped(model, queries, "max_tokens_per_query", self.max_tokens_per_query)
        documents = _clipped(model, documents, "max_tokens_per_doc", self.max_tokens_per_doc)
        options = self.options(model, names[1])
        return Scores(admission, queries, documents, self.params(), options, names[0])


class RerankBody(ScoreBody, kw_only=True):
    query: str
    documents: str | list[Any]
    top_n: int = 0  # 0 is all
    return_documents: bool = True


class ScoreResponder(PoolingResponder):
    id_prefix = "score-"

    def __init__(self, model: ServedModel, fields: Json, request_id: str | None = None) -> None:
        body = model.parse(fields, ScoreBody)
        given = [names for names in SIDES if None not in map(fields.get, names)]
        if not given:
            raise InvalidRequestError("give queries and documents, or text_1 and text_2", "queries")
        queries, documents = (_texts(name, fields[name]) for name in given[0])
        self._scores = body.scores(model, queries, documents, given[0])
        super().__init__(model, body, self._scores.jobs, request_id)

    def content(self, emitted: list[bytes]) -> Json:
        scores = enumerate(self._scores.results(emitted))
        return {"data": ({"index": i, "object": "score", "score": score} for i, score in scores)}


class RerankResponder(PoolingResponder):
    id_prefix = "rerank-"

    def __init__(self, model: ServedModel, fields: Json, request_id: str | None = None) -> None:
        self._body = body = model.parse(fields, RerankBody)
        self._top = checks.integer("top_n", body.top_n, 0) or None
        self._documents = _texts("documents", body.documents)
        queries = _texts("query", body.query)
        self._scores = body.scores(model, queries, self._documents, ("query", "documents"))
        super().__init__(model, body, self._scores.jobs, request_id)

    def content(self, emitted: list[bytes]) -> Json:
        ranked = sorted(enumerate(self._scores.results(emitted)), key=lambda each: -each[1])
        return {"results": (self._result(*each) for each in ranked[: self._top])}

    def _result(self, index: int, score: float) -> Json:
        result: Json = {"index": index, "relevance_score": score}
        if self._body.return_documents:
            result["document"] = {"text": self._documents[index]}
        return result


def _clipped(model: ServedModel, texts: list[str], field: str, most: int) -> list[str]:
    most = min(checks.integer(field, most, 0), model.engine.admission.max_length)

    def clip(text: str) -> str:
        size = LONG_TOKEN * (most + 1)
        # WordPiece makes one token of an inline image, and none of padding.
        while len(starts := model.engine.text.tokenizer.offsets(text[:size], False)) <= most:
            if size >= min(len(text), limits.MAX_TOKENIZE_CHARS):
                return text
            size *= 2
        return text[: starts[most]]

    return list(map(clip, texts)) if most else texts


def _texts(field: str, given: object) -> list[str]:
    """Cohere's and Jina's clients may wrap each in an object."""
    texts = [x.get("text", x) if isinstance(x, dict) else x for x in listed(field, given)]
    return checked_texts(field, texts)
