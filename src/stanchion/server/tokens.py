"""POST /tokenize and /detokenize."""

from stanchion.server.exchange import Json
from stanchion.server.frontend import Frontend
from stanchion.server.schemas import DetokenizeBody, TokenizeBody, TokenizeChatBody
from stanchion.types import checks


def tokenize(frontend: Frontend, fields: Json, request_id: str | None = None) -> Json:
    engine = frontend.engine
    body: TokenizeBody | TokenizeChatBody
    if fields.get("messages") is None:
        body = frontend.parse(fields, TokenizeBody)
        text = checks.text("prompt", body.prompt)
    else:
        body = frontend.parse(fields, TokenizeChatBody)
        text = checks.text("messages", frontend.render(body))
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
