"""The engine's tokenizer behind the methods of transformers' that scripts use most."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from functools import lru_cache
from typing import Any

from stanchion.api.served import ServedModel
from stanchion.text.chat import Chat, ChatFormat
from stanchion.text.template import ChatTemplate, is_jinja
from stanchion.text.tokenizer import Tokenizer
from stanchion.types import checks

Conversation = Sequence[Mapping[str, Any]]
ROLES = ("bos", "eos", "pad", "unk")


class Encoding(dict[str, Any]):
    """Scripts read it by key and by attribute."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]


class ScriptTokenizer:
    """It gives lists, never tensors. The attributes include `eos_token` and `eos_token_id`."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._tokenizer = tokenizer = model.engine.text.tokenizer
        self.all_special_ids = sorted(tokenizer.special_ids)
        for role in ROLES:
            piece = tokenizer.special_tokens.get(f"{role}_token")
            setattr(self, f"{role}_token", piece)
            setattr(self, f"{role}_token_id", tokenizer.token_id(piece) if piece else None)

    def __len__(self) -> int:
        return self._tokenizer.size

    def __call__(self, text: str | Iterable[str], add_special_tokens: bool = True) -> Encoding:
        if isinstance(text, str):
            return Encoding(input_ids=self.encode(text, add_special_tokens))
        return Encoding(input_ids=[self.encode(each, add_special_tokens) for each in text])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        token_ids = plain(token_ids)
        ids = [token_ids] if isinstance(token_ids, int) else list(map(int, token_ids))
        return self._tokenizer.decode(ids, skip_special_tokens)

    def batch_decode(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def tokenize(self, text: str) -> list[str]:
        return list(map(self._tokenizer.piece, self.encode(text, add_special_tokens=False)))

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> str | list[str]:
        piece, ids = self._tokenizer.piece, plain(ids)
        return piece(ids) if isinstance(ids, int) else list(map(piece, ids))

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> int | list[int | None] | None:
        find = self._tokenizer.token_id
        return find(tokens) if isinstance(tokens, str) else list(map(find, tokens))

    def apply_chat_template(
        self,
        conversation: Conversation | Sequence[Conversation],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """Text or token ids, for one conversation or for each in a list."""
        if tensors := variables.keys() & {"return_tensors", "padding", "truncation"}:
            raise TypeError(f"apply_chat_template does not support {min(tensors)}")
        ending = add_generation_prompt, continue_final_message
        chat_format = format_for(self._model, chat_template)
        texts = [
            chat_format.render(Chat(turns, tools, None, *ending, variables)).text
            for turns in conversations(conversation)
        ]
        text = texts if is_batch(conversation) else texts[0]
        if not tokenize:
            return text
        encoding = self(text, add_special_tokens=False)
        return encoding if return_dict else encoding.input_ids


def plain(value: Any) -> Any:
    """Python's own numbers and lists, for those of NumPy, PyTorch and pandas."""
    return value.tolist() if hasattr(value, "tolist") else value


def format_for(model: ServedModel, template: str | None) -> ChatFormat:
    """As in transformers, `template` is Jinja, or a name: here, `default` or `tool_use`."""
    if template is None:
        return model.chat_format
    text = model.engine.text
    source = text.template.sources.get(template, template)
    if not is_jinja(source):
        wanted = " or ".join(["Jinja", *text.template.sources])
        raise checks.refuse("chat_template", wanted, template)
    return _format(source, text.tokenizer)


@lru_cache(4)  # a script gives the same one for each of its prompts
def _format(source: str, tokenizer: Tokenizer) -> ChatFormat:
    return ChatFormat(ChatTemplate({"default": source}, tokenizer.special_tokens), tokenizer)


def is_batch(messages: Conversation | Sequence[Conversation]) -> bool:
    if isinstance(messages, Mapping) or not isinstance(messages, Sized):
        raise checks.refuse("messages", "a list of messages, or a list of such lists", messages)
    return len(messages) > 0 and isinstance(messages[0], list | tuple)


def conversations(messages: Conversation | Sequence[Conversation]) -> Sequence[Any]:
    return messages if is_batch(messages) else [messages]
