"""Rotary frequencies for each kind of scaling that keeps a position's rotation fixed."""

import math
from dataclasses import replace

from stanchion.models.config import ModelConfig
from stanchion.models.towers.tower import VISION
from stanchion.ops import Rope, ScoreScale
from stanchion.types.errors import StartupError
from stanchion.types.step import AXES

FULL, SLIDING = "full_attention", "sliding_attention"
KINDS = "default", "linear", "llama3", "longrope", "proportional", "yarn"


class RopeConfig:
    """Reads both spellings: `rope_scaling` (transformers 4) and `rope_parameters` (5)."""

    def __init__(self, config: ModelConfig, layer_type: str = FULL) -> None:
        section = config.get("rope_scaling", dict, {}) or config.get("rope_parameters", dict, {})
        if any(isinstance(value, dict) for value in section.values()):
            section = ModelConfig(section).get(layer_type, dict)
        self._values = values = config.overlaid(section)
        kind = values.get("rope_type", str, values.get("type", str, "default"))
        self.kind = "longrope" if kind == "su" else kind  # its name in the first Phi-3 configs
        if self.kind not in KINDS:
            raise StartupError(
                f"RoPE scaling of type {self.kind} is not supported; use {', '.join(KINDS[1:])}"
            )
        self._theta = values.number("rope_theta", 10000.0)
        self._declared = config.size("max_position_embeddings", 2048)
        self._trained = values.size("original_max_position_embeddings", self._declared)
        stretch = self._declared / self._trained
        implied = {"yarn": stretch, "longrope": stretch, "proportional": 1.0}.get(self.kind)
        self._factor = 1.0 if self.kind == "default" else values.number("factor", implied)

    @property
    def max_length(self) -> int:
        """Linear and YaRN configs often state only the length from before they were stretched."""
        if self.kind in ("linear", "yarn"):
            return max(self._declared, int(self._trained * self._factor))
        return self._declared

    @property
    def score_gain(self) -> float:
        """What DeepSeek multiplies attention scores by under YaRN."""
        return self._gain(self._values.get("mscale_all_dim", float, 0.0)) ** 2

    def expect_whole_heads(self) -> None:
        """For families in which transformers ignores the key and vLLM honours it."""
        self._values.expect("partial_rotary_factor", 1)

    def score_scale(self, factor: float) -> ScoreScale:
        growth = self._values.get("llama_4_scaling_beta", float, 0.0)
        return ScoreScale(factor, growth, self._trained) if growth else ScoreScale(factor)

    def rope(self, head_size: int) -> Rope:
        """For as much of a head as the config says."""
        share = self._values.number("partial_rotary_factor", 1.0)
        turned = self._values.size("rotary_dim", int(head_size * share))
        if turned > head_size:
            raise StartupError(f"config.json: a head of {head_size} has no {turned} to rotate")
        if self.kind != "proportional":
            return replace(self.whole_rope(turned), axes=self._axes(turned // 2))
        # Its pairs span the whole head, and the slowest stand still.
        frequencies = self.whole_rope(head_size).frequencies
        return Rope(tuple(f * (pair < turned // 2) for pair, f in enumerate(frequencies)))

    def _axes(self, pairs: int) -> tuple[int, ...]:
        """Interleaved M-RoPE: pairs take time, row and column in turn, and then time alone."""
        if VISION not in self._values or "mrope_section" not in self._values:
            return ()
        shares = self._values.get("mrope_section", list)
        if len(shares) != AXES or not all(isinstance(share, int) for share in shares):
            raise StartupError(f"config.json: mrope_section must list {AXES} integers")
        turns = (divmod(pair, AXES) for pair in range(pairs))
        return tuple(axis if turn < shares[axis] else 0 for turn, axis in turns)

    def whole_rope(self, width: int, interleaved: bool = False) -> Rope:
        if width % 2:
            raise StartupError(f"config.json: a head of odd size {width} cannot be rotated")
        plain = [self._theta ** (-2 * pair / width) for pair in range(width // 2)]
        if self.kind == "longrope":
            return self._longrope(plain, interleaved)
        # How far each frequency is slowed: from 0, not at all, to 1, by the whole factor.
        if self.kind == "llama3":
            slowed = self._llama3_ramp(plain)
        elif self.kind == "yarn":
            slowed = self._yarn_ramp(width)
        else:
            slowed = [1.0] * len(plain)
        pairs = zip(plain, slowed, strict=True)
        frequencies = tuple(f * (1 - share) + f / self._factor * share for f, share in pairs)
        magnitude = self._yarn_magnitude() if self.kind == "yarn" else 1.0
        return Rope(frequencies, magnitude, interleaved)

    def _longrope(self, frequencies: list[float], interleaved: bool) -> Rope:
        """Chosen once, by the context. By each sequence's length, it would undo cached keys."""
        is_long = self._values.size("max_model_len", self._declared) > self._trained
        key = "long_factor" if is_long else "short_factor"
        divisors = self._values.get(key, list)
        if len(divisors) != len(frequencies) or not all(map(_is_positive, divisors)):
            raise StartupError(f"config.json: {key} must list {len(frequencies)} positive numbers")
        gain = math.sqrt(1 + math.log(max(1, self._factor), max(2, self._trained)))
        slowed = tuple(f / divisor for f, divisor in zip(frequencies, divisors, strict=True))
        return Rope(slowed, self._values.number("attention_factor", gain), interleaved)

    def _llama3_ramp(self, frequencies: list[float]) -> list[float]:
        few, many = self._values.number("low_freq_factor"), self._values.number("high_freq_factor")
        return [1 - _ramp(self._trained * f / math.tau, few, many) for f in frequencies]

    def _yarn_ramp(self, width: int) -> list[float]:
        def pair_that_turns(times: float) -> float:
            return width / 2 * math.log(self._trained / (times * math.tau), self._theta)

        low = pair_that_turns(self._values.get("beta_fast", float, 0.0) or 32)
        high = pair_that_turns(self._values.get("beta_slow", float, 0.0) or 1)
        if self._values.get("truncate", bool, True):
            low, high = math.floor(low), math.ceil(high)
        return [_ramp(pair, max(low, 0), min(high, width - 1)) for pair in range(width // 2)]

    def _yarn_magnitude(self) -> float:
        if "attention_factor" in self._values:
            return self._values.number("attention_factor")
        own, shared = (self._values.get(key, float, 0.0) for key in ("mscale", "mscale_all_dim"))
        return self._gain(own) / self._gain(shared) if own and shared else self._gain(1)

    def _gain(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(1, self._factor))


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and value > 0


def _ramp(x: float, low: float, high: float) -> float:
    return min(1, max(0, (x - low) / (high - low or 0.001)))
