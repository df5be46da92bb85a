"""A model's generation_config.json: each key is honoured, or named as ignored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from stanchion.types import checks
from stanchion.types.errors import InvalidRequestError, StartupError
from stanchion.types.sampling import GENERATION_KEYS, sampling_defaults

FILE = "generation_config.json"
TOKEN_KEYS = ("eos_token_id", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids")
# These describe the file, or how transformers computes, and have no bearing on a reply.
INERT_KEYS = (
    *("bos_token_id", "pad_token_id", "transformers_version", "_from_model_config"),
    *("_commit_hash", "use_cache", "cache_implementation", "attn_implementation"),
    *("output_attentions", "output_hidden_states", "output_scores", "return_dict_in_generate"),
)
# Values that ask for what happens anyway.
NEUTRAL = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("typical_p", "length_penalty", "encoder_repetition_penalty"), 1.0),
    "do_sample": True,
}


@dataclass(frozen=True, slots=True)
class Bans:
    words: list[list[int]]  # never completed
    first_tokens: list[int]  # never a reply's first


@dataclass(frozen=True, slots=True)
class GenerationConfig:
    sampling_defaults: dict[str, Any]
    eos_tokens: list[int]
    bans: Bans
    ignored: list[str]

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        def listed(key: str) -> list[object]:
            value = values.get(key)
            return [] if value is None else value if isinstance(value, list) else [value]

        try:
            eos, suppressed, first = (checks.token_ids(k, listed(k)) for k in TOKEN_KEYS[:3])
            words = [checks.token_ids("bad_words_ids", word) for word in listed("bad_words_ids")]
        except InvalidRequestError as error:
            raise StartupError(f"{FILE}: {error}") from None
        # As in transformers, bad_words_ids cannot keep a reply from ending.
        words = [word for word in words if len(word) != 1 or word[0] not in eos]
        bans = Bans([*words, *([token] for token in suppressed)], first)
        known = {*GENERATION_KEYS, *TOKEN_KEYS, *INERT_KEYS}
        ignored = [
            key
            for key, value in values.items()
            if key not in known and value is not None and (value or None) != NEUTRAL.get(key)
        ]
        return cls(sampling_defaults(values, FILE), eos, bans, ignored)
