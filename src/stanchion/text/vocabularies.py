"""Reads the files in which models publish their vocabulary. None of a model's code is run."""

import base64
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from stanchion.checkpoint.folder import is_present, read_json, why_unreadable
from stanchion.types.errors import StartupError

log = logging.getLogger(__name__)

Config = Mapping[str, Any]

# Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_UNPRINTABLE)}
CHAR_OF = {byte: char for char, byte in BYTE_OF.items()}

# Kimi keeps these in its tokenizer's code, and not in a file of data.
KIMI_RESERVED_TOKENS = 256
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_WORDS = "|".join(
    [
        r"\p{Han}+",
        _WORD % f"{_UPPER}*{_LOWER}+",
        _WORD % f"{_UPPER}+{_LOWER}*",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)


def split_into_bytes(words: str, add_prefix_space: bool = False) -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(words), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False),
        ]
    )


def _read_whole(path: Path, config: Config) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))


def _read_merges(path: Path, config: Config) -> tokenizers.Tokenizer:
    ids, source = read_json(path), path.with_name("merges.txt")
    with _reading(source):
        lines = source.read_text("utf-8-sig").split("\n")
        pairs = [line.partition(" ")[::2] for line in lines if line and line[:8] != "#version"]
        if lost := next(_unmade(ids, pairs), None):  # no error, since people add words by hand
            log.warning("%s may be cut short: none of its merges makes %r", source, lost)
        tokenizer = tokenizers.Tokenizer(models.BPE(ids, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if tokenizer.token_to_id("<|endoftext|>") is not None:
        tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def _unmade(ids: Mapping[str, int], pairs: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Tokens that a merge should make. Special ones, such as `<s>`, span several words."""
    made = {left + right for left, right in pairs if right}
    words, decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    for piece in ids:
        cuts = () if piece in made else range(1, len(piece))
        has_halves = any(piece[:cut] in ids and piece[cut:] in ids for cut in cuts)
        if has_halves and len(words.pre_tokenize_str(decoder.decode([piece]))) == 1:
            yield piece


def _read_word_pieces(path: Path, config: Config) -> tokenizers.Tokenizer:
    built = tokenizers.BertWordPieceTokenizer(
        str(path),
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", True),
    )
    return tokenizers.Tokenizer.from_str(built.to_str())


def _read_tiktoken(path: Path, config: Config) -> tokenizers.Tokenizer:
    lines = [line.split() for line in path.read_bytes().splitlines() if line.strip()]
    ranked = [token for token, _ in sorted(lines, key=lambda line: int(line[1]))]
    named = {int(id_): entry for id_, entry in config.get("added_tokens_decoder", {}).items()}
    if min(named, default=0) > len(ranked) + KIMI_RESERVED_TOKENS:
        raise ValueError(f"it is cut short: it has {len(ranked)} tokens of {min(named)}")
    special = {
        named[id_]["content"] if id_ in named else f"<|reserved_token_{id_}|>": id_
        for id_ in range(len(ranked), len(ranked) + KIMI_RESERVED_TOKENS)
    }
    tokenizer = _from_ranks(ranked, 0, special, KIMI_WORDS)
    tokenizer.add_special_tokens([text for text, id_ in special.items() if id_ not in named])
    return tokenizer


def _read_tekken(path: Path, config: Config) -> tokenizers.Tokenizer:
    stored = read_json(path)
    size, count = (
        stored["config"][f"default_{key}"] for key in ("vocab_size", "num_special_tokens")
    )
    named = {entry["rank"]: entry["token_str"] for entry in stored["special_tokens"]}
    special = {named.get(id_, f"<SPECIAL_{id_}>"): id_ for id_ in range(count)}
    ranked = [entry["token_bytes"] for entry in stored["vocab"][: size - count]]
    tokenizer = _from_ranks(ranked, count, special, stored["config"]["pattern"])
    tokenizer.add_special_tokens(list(special))
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", special["<s>"])]
    )
    return tokenizer


def _from_ranks(
    ranked: Sequence[str | bytes], first_id: int, special: dict[str, int], words: str
) -> tokenizers.Tokenizer:
    """tiktoken joins any two neighbours that make a token, the lowest rank first."""
    pieces = (base64.b64decode(token).decode("latin-1").translate(CHAR_OF) for token in ranked)
    ids = {piece: id_ for id_, piece in enumerate(pieces, first_id)}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in ids
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    tokenizer = tokenizers.Tokenizer(models.BPE(ids | special, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = split_into_bytes(words)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


READERS: dict[str, Callable[[Path, Config], tokenizers.Tokenizer]] = {
    "tokenizer.json": _read_whole,
    "tiktoken.model": _read_tiktoken,
    "tekken.json": _read_tekken,
    "vocab.json": _read_merges,
    "vocab.txt": _read_word_pieces,
}


def read_vocabulary(folder: Path, config: Config) -> tokenizers.Tokenizer:
    path = next((folder / name for name in READERS if is_present(folder / name)), None)
    if path is None:
        raise StartupError(f"{folder} has no tokenizer.json")
    with _reading(path):
        return READERS[path.name](path, config)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"cannot read {path}: {why_unreadable(path, error)}") from None
