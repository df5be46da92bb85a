"""A model's tokenizer, set up as transformers sets it up."""

import itertools
import re
import reprlib
from collections.abc import Sequence
from pathlib import Path

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from stanchion.checkpoint.folder import read_json
from stanchion.text.vocabularies import BYTE_OF, READERS, read_vocabulary, split_into_bytes
from stanchion.types.errors import StartupError

FILES = (*READERS, "merges.txt", "tokenizer_config.json", "special_tokens_map.json")
# Keys of tokenizer_config.json, and what the library's normaliser calls them.
BERT_RULES = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
SPECIAL_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
FRAGMENT_LEAD = "\x02"  # a character that merges with nothing
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Tokenizer:
    """`model_type` is that of the folder's config.json, for a caller that has read it already."""

    def __init__(self, folder: Path, model_type: str | None = None) -> None:
        self.files = [folder / name for name in FILES]
        self.config = read_json(folder / "tokenizer_config.json", required=False)
        if "added_tokens_decoder" not in self.config:  # older folders keep these apart
            self.config |= read_json(folder / "special_tokens_map.json", required=False)
        self._backend = read_vocabulary(folder, self.config)
        self._backend.no_truncation()
        self._backend.no_padding()
        self.special_tokens = {
            f"{role}_token": _content(f"{role}_token", self.config[f"{role}_token"])
            for role in SPECIAL_ROLES
            if self.config.get(f"{role}_token")
        }
        self._byte_level = "ByteLevel" in repr(self._backend.decoder)
        try:
            self._add_configured_tokens()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            problem = f"the added tokens in {folder / 'tokenizer_config.json'} are malformed"
            raise StartupError(f"{problem}: {error!r}") from None
        model_type = model_type or read_json(folder / "config.json", False).get("model_type")
        self._apply_class(model_type)
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        self.added_tokens = {id_: str(token.content) for id_, token in added.items()}
        self._bytes: dict[int, bytes] = {}
        # SentencePiece starts every word with a space, and its decoder drops a text's first.
        self.drops_first_space = self.decode(self.encode_fragment(" a")) == "a"

    def _add_configured_tokens(self) -> None:
        listed = self.config.get("added_tokens_decoder") or {}
        self._backend.add_tokens(
            [
                tokenizers.AddedToken(
                    entry["content"],
                    **{key: entry[key] for key in ADDED_TOKEN_FLAGS if key in entry},
                )
                for _, entry in sorted(listed.items(), key=lambda item: int(item[0]))
            ]
        )
        known = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        extra = self.config.get("extra_special_tokens") or self.config.get(
            "additional_special_tokens"
        )
        extra = extra.values() if isinstance(extra, dict) else extra or []
        names = [
            *self.special_tokens.values(),
            *(_content("each extra special token", token) for token in extra),
        ]
        self._backend.add_special_tokens([name for name in names if name not in known])

    def _apply_class(self, model_type: str | None) -> None:
        """For these classes transformers keeps the file's vocabulary but not its text rules."""
        name = str(self.config.get("tokenizer_class")).removesuffix("Fast")
        backend, prefix_space = self._backend, self.config.get("add_prefix_space")
        if model_type == "mistral":
            return
        if name == "Qwen2Tokenizer" or (model_type == "qwen2" and self._byte_level):
            backend.normalizer = normalizers.NFC()
            backend.pre_tokenizer = split_into_bytes(QWEN2_WORDS, bool(prefix_space))
        elif name == "GPT2Tokenizer":
            backend.normalizer = None
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
        elif name == "BertTokenizer" and isinstance(backend.normalizer, normalizers.BertNormalizer):
            for key, rule in BERT_RULES.items():
                if isinstance(stated := self.config.get(key), bool):
                    setattr(backend.normalizer, rule, stated)
        elif name == "LlamaTokenizer" and not self._byte_level:
            scheme = "always" if self.config.get("legacy") else "first"
            backend.normalizer = None
            backend.pre_tokenizer = pre_tokenizers.Metaspace(
                "▁", "never" if prefix_space is False else scheme, split=False
            )
            steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
            strip = [] if prefix_space is False else [decoders.Strip(" ", left=1)]
            backend.decoder = decoders.Sequence([*steps, *strip])

    @property
    def eos_token_id(self) -> int | None:
        name = self.special_tokens.get("eos_token")
        return self.token_id(name) if name else None

    @property
    def size(self) -> int:
        return int(self._backend.get_vocab_size())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch call, unlike `encode`, lets other threads run.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def layout(self, texts: int) -> list[tuple[int | None, int]]:
        """The tokens that it puts around one text or a pair, with their types. None is a text."""
        encoding = self._backend.encode("a", "a" if texts == 2 else None)
        laid: list[tuple[int | None, int]] = []
        tokens = zip(encoding.ids, encoding.type_ids, encoding.sequence_ids, strict=True)
        for text, run in itertools.groupby(tokens, key=lambda token: token[2]):
            fixed = [(token, kind) for token, kind, _ in run]
            laid += fixed if text is None else [(None, fixed[0][1])]
        return laid

    def offsets(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Where in `text` each of its tokens starts. One that it lacks, such as a BOS, is empty."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        starts, reached = [], 0
        for start, end in encoding.offsets:
            # Some tokenizers leave a token's leading space out of its span.
            starts.append(min(start, reached) if end else reached)
            reached = max(reached, end)
        return starts

    def encode_fragment(self, text: str) -> list[int]:
        """As in the middle of a text, where no tokenizer puts a space before it."""
        lead = self.encode(FRAGMENT_LEAD, add_special_tokens=False)
        return self.encode(FRAGMENT_LEAD + text, add_special_tokens=False)[len(lead) :]

    def token_id(self, piece: str) -> int | None:
        found: int | None = self._backend.token_to_id(piece)
        return found

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        if self._byte_level:  # the library would take an added token's accents for bytes
            skipped = self.special_ids if skip_special_tokens else ()
            return self.spell([t for t in token_ids if t not in skipped]).decode(errors="replace")
        (text,) = self._backend.decode_batch([list(token_ids)], skip_special_tokens)
        return str(text)

    def piece(self, token: int) -> str:
        """The token as the vocabulary spells it. Models may have more ids than pieces."""
        return self._backend.id_to_token(token) or ""

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def spell(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self.token_bytes, tokens))

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def _spell(self, token: int) -> bytes:
        piece = self.piece(token)
        if self._byte_level:
            is_added = token in self.added_tokens and self._backend.model.token_to_id(piece) is None
            is_spelled = not is_added and all(char in BYTE_OF for char in piece)
            return bytes(BYTE_OF[char] for char in piece) if is_spelled else piece.encode()
        if match := BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(match[1])
        # Decoders treat a text's first token specially, so read the token's second occurrence.
        once, twice = (self._backend.decode([token] * n, False) for n in (1, 2))
        return str(twice[len(once) :]).encode()


def _content(name: str, token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    if not isinstance(text, str):
        raise StartupError(
            f"{name} in tokenizer_config.json or special_tokens_map.json must be one token's text, "
            f"got {reprlib.repr(token)}"
        )
    return text
