"""POST /tokenize and /detokenize."""

from stanchion.server.exchange import Json
from stanchion.server.frontend import Frontend
from stanchion.server.schemas import DetokenizeBody, TokenizeBody, TokenizeChatBody
from stanchion.types import checks, limits
from stanchion.types.errors import InvalidRequestError


def tokenize(frontend: Frontend, fields: Json, request_id: str | None = None) -> Json:
    engine = frontend.engine
    body: TokenizeBody | TokenizeChatBody
    if fields.get("messages") is None:
        body = frontend.parse(fields, TokenizeBody)
        field, text = "prompt", body.prompt
    else:
        body = frontend.parse(fields, TokenizeChatBody)
        field, text = "messages", frontend.render(body)
    most = max(limits.MAX_TOKENIZE_CHARS, 8 * engine.admission.max_length)
    if len(checks.text(field, text)) > most:
        raise InvalidRequestError(f"{field} has {len(text)} characters; the limit is {most}", field)
    tokenizer = engine.text.tokenizer
    tokens = tokenizer.encode(text, body.add_special_tokens)
    return {
        "count": len(tokens),
        "max_model_len": engine.admission.max_length,
        "tokens": tokens,
        "token_strs": list(map(tokenizer.piece, tokens)) if body.return_token_strs else None,
    }


def detokenize(frontend: Frontend, fields: Json, request_id: str | None = None) -> Json:
    engine = frontend.engine
    body = frontend.parse(fields, DetokenizeBody)
    tokens = checks.token_ids("tokens", body.tokens, engine.admission.vocab_size)
    return {"prompt": engine.text.tokenizer.decode(tokens)}
