"""The table of routes that take a body, for the server and for batch files."""

from collections.abc import Callable
from typing import NamedTuple

from stanchion.api.anthropic.errors import anthropic_error_body
from stanchion.api.anthropic.messages import MessagesResponder, count_tokens
from stanchion.api.encoding import Json
from stanchion.api.errors import error_body
from stanchion.api.openai.chat import ChatResponder
from stanchion.api.openai.completions import CompletionResponder
from stanchion.api.openai.responses.reply import ResponsesResponder
from stanchion.api.openai.tokens import detokenize, tokenize
from stanchion.api.pooling.embeddings import ClassifyResponder, EmbeddingResponder
from stanchion.api.pooling.scores import RerankResponder, ScoreResponder
from stanchion.api.responder import Responder
from stanchion.api.served import ServedModel
from stanchion.types.errors import RequestError

Handler = Callable[[ServedModel, Json, str | None], Responder | Json]


class Route(NamedTuple):
    # Takes the body's fields and the request's id. Gives the answer, or what will generate it.
    # It runs off the event loop, and again if the request has had to wait for memory.
    handler: Handler
    error_body: Callable[[RequestError], Json] = error_body


def _generating(handler: Handler) -> Handler:
    """A pooling model is refused before its lack of a chat template can be blamed."""

    def checked(model: ServedModel, fields: Json, request_id: str | None) -> Responder | Json:
        model.engine.admission.expect_generation()
        return handler(model, fields, request_id)

    return checked


ROUTES = {
    "/v1/completions": Route(CompletionResponder),
    "/v1/chat/completions": Route(_generating(ChatResponder)),
    "/v1/responses": Route(_generating(ResponsesResponder)),
    "/v1/messages": Route(_generating(MessagesResponder), anthropic_error_body),
    "/v1/messages/count_tokens": Route(count_tokens, anthropic_error_body),
    "/v1/embeddings": Route(EmbeddingResponder),
    "/classify": Route(ClassifyResponder),
    **dict.fromkeys(["/score", "/v1/score"], Route(ScoreResponder)),
    **dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], Route(RerankResponder)),
    "/tokenize": Route(tokenize),
    "/detokenize": Route(detokenize),
}
