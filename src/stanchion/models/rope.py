"""Rotary frequencies for each kind of scaling that keeps a position's rotation fixed."""

import math

from stanchion.models.config import ModelConfig
from stanchion.ops.protocol import Rope
from stanchion.types.errors import StartupError


class RopeConfig:
    """Reads both spellings: `rope_scaling` (transformers 4) and `rope_parameters` (5)."""

    def __init__(self, config: ModelConfig) -> None:
        section = config.get("rope_scaling", dict, {}) or config.get("rope_parameters", dict, {})
        self._values = values = config.overlaid(section)
        values.expect("partial_rotary_factor", 1)
        self.kind = values.get("rope_type", str, values.get("type", str, "default"))
        if self.kind not in ("default", "linear", "llama3", "yarn"):
            raise StartupError(
                f"RoPE scaling of type {self.kind} is not supported; use linear, llama3 or yarn"
            )
        self._theta = values.number("rope_theta", 10000.0)
        self._declared = config.size("max_position_embeddings", 2048)
        self._trained = values.size("original_max_position_embeddings", self._declared)
        implied = self._declared / self._trained if self.kind == "yarn" else None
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

    def rope(self, width: int, interleaved: bool = False) -> Rope:
        if width % 2:
            raise StartupError(f"config.json: a head of odd size {width} cannot be rotated")
        plain = [self._theta ** (-2 * pair / width) for pair in range(width // 2)]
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


def _ramp(x: float, low: float, high: float) -> float:
    return min(1, max(0, (x - low) / (high - low or 0.001)))
