"""What the vision towers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from stanchion.models.config import ModelConfig
from stanchion.ops import (
    GELU,
    GELU_ERF,
    NO_ROPE,
    SILU,
    Activation,
    Attention,
    Call,
    Columns,
    Given,
    Norm,
    Rope,
    ScoreScale,
    Trace,
    Value,
    Vector,
    project,
)
from stanchion.ops.ranges import consecutive
from stanchion.types import checks
from stanchion.types.errors import InvalidRequestError, StartupError

# In a text model's config: its wrapper's keys, with the image processor's under PROCESSOR.
VISION, PROCESSOR = "vision", "processor"
ROW, COLUMN = 0, 1  # the axes of a patch's coordinates
CHANNELS = 3
ACTIVATIONS = {"gelu_pytorch_tanh": GELU, "gelu": GELU_ERF, "silu": SILU}


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True, slots=True)
class Tile:
    """How a Picture is made: the image is resized to each of `steps` in turn, and then cropped."""

    steps: tuple[Size, ...]
    size: Size
    left: int = 0
    top: int = 0

    @property
    def box(self) -> tuple[int, int, int, int]:
        return self.left, self.top, self.left + self.size.width, self.top + self.size.height


# What stands for an image in a prompt: text, tokens by their ids, and runs of placeholders.
Layout = Sequence[str | int | Tile]


class Tower(ABC):
    """Two programs. The encoder takes a picture's patches as one joined range, and the merger takes
    the encoded patches of each token side by side. The tokens, and each one's patches, go row by
    row.

    A patch is given as its normalised pixels, row by row, and then its position's embedding.
    """

    renames: ClassVar[Mapping[str, str]] = {}
    defaults: ClassVar[Mapping[str, Any]]
    processor_defaults: ClassVar[Mapping[str, Any]]  # the family's own, for a folder without them
    options: ClassVar[frozenset[str]]  # the processor's keys that may be overridden
    # The wrapper's keys for the tokens that a chat template writes for an image.
    spelling: ClassVar[Mapping[str, int]]
    has_coordinates: ClassVar[bool] = False  # the text model rotates by them, and not by position

    merge: int  # patches along a token's side
    most_tokens: int  # that the processor's settings allow in one picture
    # Either [cells, width], a square that is stretched over the picture, or [2, cells, width], a
    # table for the column and one for the row.
    positions: Vector
    stand_in = 0  # the token that the text model looks up for a picture's rows
    is_joined = False  # in the text model too, a picture's rows see each other
    taps: Sequence[int] = ()  # layers whose output also goes to the text model's first layers

    def __init__(self, text: ModelConfig, overrides: Mapping[str, Any] | None = None) -> None:
        self.text = text
        self.wrapper = wrapper = ModelConfig(text.get(VISION, dict)).with_defaults(self.spelling)
        own = ModelConfig(wrapper.get("vision_config", dict))
        self.config = config = own.renamed(self.renames).with_defaults(self.defaults)
        stated = {k: v for k, v in wrapper.get(PROCESSOR, dict).items() if v is not None}
        self.processor = self.overridden({**self.processor_defaults, **stated}, overrides or {})
        self.width, self.patch_size = config.size("hidden_size"), config.size("patch_size")
        self.heads = config.size("num_attention_heads")
        self.text_width = text.size("hidden_size")
        self.placeholder = wrapper.get("image_token_id", int)
        self.resample = checks.integer("resample", self.processor["resample"], 0, 5)
        self.configure()

    @classmethod
    def overridden(
        cls, processor: Mapping[str, Any], overrides: Mapping[str, Any]
    ) -> dict[str, Any]:
        if unknown := overrides.keys() - cls.options:
            wanted = f"limited to {', '.join(sorted(cls.options))}"
            raise checks.refuse("mm_processor_kwargs", wanted, min(unknown))
        return {**processor, **{k: v for k, v in overrides.items() if v is not None}}

    def cpu_settings(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """To add to the server's `overrides`, if a picture could otherwise stall a CPU for long."""
        return {}

    @abstractmethod
    def configure(self) -> None:
        """Reads the family's settings. Raises InvalidRequestError for a processor's bad one."""

    @abstractmethod
    def layout(self, size: Size) -> Layout:
        """Raises InvalidRequestError."""

    @abstractmethod
    def encode(self, pixels: Value, positions: Value) -> Value: ...

    @abstractmethod
    def project(self, patches: Value) -> Value:
        """To a token's embedding, and then one more for each of `taps`."""

    @cached_property
    def encoder(self) -> Trace:
        widths = CHANNELS * self.patch_size**2, self.width
        return Trace(lambda tokens: self.encode(*apart(Given(sum(widths))(tokens), *widths)))

    @cached_property
    def merger(self) -> Trace:
        width = self.encoder.output.width * self.merge**2
        return Trace(lambda tokens: self.project(Given(width)(tokens)))

    @property
    def calls(self) -> list[Call]:
        return self.encoder.calls + self.merger.calls

    @property
    def max_tokens(self) -> int:
        """In one picture, which must fit the context too."""
        return min(self.most_tokens, self.text.size("max_model_len", self.most_tokens))

    @property
    def normalisation(self) -> tuple[list[float], list[float]]:
        """For each channel, what its bytes are multiplied by, and what is then added."""
        given = ModelConfig(self.processor)
        scale = given.number("rescale_factor", 1 / 255) if self.switch("do_rescale") else 1.0
        if not self.switch("do_normalize"):
            return [scale] * CHANNELS, [0.0] * CHANNELS
        means, spreads = (_each_channel(key, self.processor) for key in ("image_mean", "image_std"))
        return [scale / s for s in spreads], [-m / s for m, s in zip(means, spreads, strict=True)]

    def grid(self, size: Size) -> Size:
        """A picture's size in tokens."""
        side = self.patch_size * self.merge
        return Size(size.width // side, size.height // side)

    def switch(self, key: str) -> bool:
        value = self.processor.get(key, True)
        if not isinstance(value, bool):
            raise checks.refuse(key, "true or false", value)
        return value

    def edge(self, key: str, edge: str) -> int:
        edges = self.processor[key]
        if not isinstance(edges, Mapping):
            raise checks.refuse(key, f"an object with a {edge}", edges)
        return checks.integer(f"{key}.{edge}", edges.get(edge), 1, 2**30)

    def whole(self, size: Size, resized: Size) -> Tile:
        """For a family that takes an image as one picture."""
        if self.switch("do_resize"):
            return Tile((resized,), resized)
        side = self.patch_size * self.merge
        if size.width % side or size.height % side:
            raise InvalidRequestError(f"without do_resize, its sides must be multiples of {side}")
        return Tile((), size)

    def attention(self, head_size: int, scale: float, rope: Rope = NO_ROPE) -> Attention:
        """No layer's keys outlive it, so all share one cache."""
        kv_heads = self.config.size("num_key_value_heads", self.heads)
        return Attention(
            "patches", self.heads, kv_heads, head_size, ScoreScale(scale), rope, joins=True
        )

    def axial_rope(self, head_size: int, first: int, second: int) -> Rope:
        """Half of the pairs turn with each of two axes."""
        if head_size % 4:
            raise StartupError(f"config.json: a vision head of {head_size} cannot be rotated")
        config, pairs = self.config, head_size // 4
        theta = config.overlaid(config.get("rope_parameters", dict, {})).number("rope_theta")
        frequencies = tuple(theta ** (-pair / pairs) for pair in range(pairs))
        return Rope(frequencies * 2, axes=(first,) * pairs + (second,) * pairs)

    def activation(self, key: str) -> Activation:
        self.config.expect(key, *ACTIVATIONS)
        return ACTIVATIONS[self.config.get(key, str, "gelu_pytorch_tanh")]

    def layer_norm(self, x: Value, name: str) -> Value:
        epsilon = self.config.number("layer_norm_eps", 1e-6)
        return Norm(name, x.width, epsilon, centred=True, bias=True)(x)


def apart(x: Value, *widths: int) -> list[Value]:
    return [Columns((run,))(x) for run in consecutive(*widths)]


def by_channel(pixels: Value, frames: int = 1) -> Value:
    """In the order of a convolution's weights. A still image is the same in each frame."""
    channels = (range(channel, pixels.width, CHANNELS) for channel in range(CHANNELS))
    return Columns(tuple(channel for channel in channels for _ in range(frames)))(pixels)


def dense(
    x: Value, module: str, outputs: int, residual: Value | None = None, **options: Any
) -> Value:
    """Quantising at load spares a tower, as those who publish quantised models do."""
    return project(x, module, outputs, residual, **{"bias": True, "min_bits": 16, **options})


def _each_channel(key: str, processor: Mapping[str, Any]) -> list[float]:
    given = processor[key]
    listed = given if isinstance(given, list) else [given] * CHANNELS
    if len(listed) != CHANNELS or not all(isinstance(each, int | float) for each in listed):
        raise checks.refuse(key, "a number for each of three channels", given)
    if key == "image_std" and 0 in listed:
        raise checks.refuse(key, "free of zeros", given)
    return listed
