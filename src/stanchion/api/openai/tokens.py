"""POST /tokenize and /detokenize."""

from array import array

from stanchion.api.agents import chat_tokens
from stanchion.api.encoding import Json, LazyText
from stanchion.api.openai.spelling import decode_in_slices
from stanchion.api.schemas import Body, ChatBody
from stanchion.api.served import ServedModel
from stanchion.types import checks


class TokenizeBody(Body, kw_only=True):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(ChatBody, kw_only=True):
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


def tokenize(model: ServedModel, fields: Json, request_id: str | None = None) -> Json:
    body: TokenizeBody | TokenizeChatBody
    if fields.get("messages") is None:
        body = model.parse(fields, TokenizeBody)
        tokens = array("i", model.tokenize("prompt", body.prompt, body.add_special_tokens))
    else:
        body = model.parse(fields, TokenizeChatBody)
        tokens = array("i", chat_tokens(model, body))
    pieces = map(model.engine.text.tokenizer.piece, tokens)
    return {
        "count": len(tokens),
        "max_model_len": model.engine.admission.max_length,
        "tokens": tokens,
        "token_strs": pieces if body.return_token_strs else None,
    }


def detokenize(model: ServedModel, fields: Json, request_id: str | None = None) -> Json:
    engine = model.engine
    body = model.parse(fields, DetokenizeBody)
    tokens = array("i", checks.token_ids("tokens", body.tokens, engine.admission.vocab_size))
    return {"prompt": LazyText(decode_in_slices(engine.text.tokenizer, tokens))}
