"""Reads `quantization_config`: which encodings a checkpoint uses, and for which modules."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from stanchion.checkpoint.formats.ascend import AscendInt8
from stanchion.checkpoint.formats.encoding import Encoding, checked_group
from stanchion.checkpoint.formats.fp4 import MODELOPT_NVFP4, PACKED_MXFP4, PACKED_NVFP4
from stanchion.checkpoint.formats.packed import Awq, Gptq, PackQuantized
from stanchion.checkpoint.formats.scaled import Scaled
from stanchion.checkpoint.formats.selection import EVERY, Selection
from stanchion.checkpoint.matrices import GROUP_UNIT
from stanchion.models.config import ModelConfig
from stanchion.types.errors import StartupError

Rules = Iterator[tuple[Encoding, Selection]]

EXCLUSIONS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
MODELOPT_ALGORITHMS: dict[str, Encoding] = {
    "FP8": Scaled("fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scaled("fp8", height=1),
    "NVFP4": MODELOPT_NVFP4,
    "W4A16_NVFP4": MODELOPT_NVFP4,
}
ASCEND_TYPES = {
    "W8A8": AscendInt8(is_static=True),
    "W8A8_MIX": AscendInt8(is_static=True),
    "W8A8_DYNAMIC": AscendInt8(is_static=False),
}


@dataclass(frozen=True)
class Method:
    """A module's own tensors decide among the encodings. The selections serve until they arrive."""

    name: str | None
    rules: list[tuple[Encoding, Selection]]
    excluded: Selection

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Method":
        if not config["quantization_config"]:
            return cls(None, [], EVERY)
        settings = ModelConfig(config["quantization_config"])
        name = settings.get("quant_method", str, "(unnamed)").lower().replace("_", "-")
        if name not in METHODS:
            supported = ", ".join(METHODS)
            raise StartupError(f"the quantisation method {name} is not supported; use {supported}")
        excluded = [entry for key in EXCLUSIONS for entry in settings.get(key, list, [])]
        dynamic = settings.get("dynamic", dict, {}) if name == "gptq" else {}
        excluded += [f"re:{key[2:]}" for key in dynamic if key.startswith("-:")]
        return cls(name, list(METHODS[name](settings)), Selection(excluded))

    def planned(self, module: str) -> Encoding | None:
        if module in self.excluded:
            return None
        return next((encoding for encoding, targets in self.rules if module in targets), None)


def _awq(settings: ModelConfig) -> Rules:
    settings.expect("bits", 4)
    settings.expect("w_bit", 4)
    settings.expect("zero_point", True)
    settings.expect("version", "gemm", "GEMM", "Gemm")
    settings.expect("format", "gemm", "GEMM", "Gemm")
    group = settings.get("group_size", int, settings.get("q_group_size", int, 128))
    yield Awq(4, checked_group(group)), EVERY


def _gptq(settings: ModelConfig) -> Rules:
    settings.expect("bits", 4, 8)
    settings.expect("checkpoint_format", "gptq")
    settings.expect("format", "gptq")
    settings.expect("is_marlin_format", False)
    # A key that starts with -: leaves modules out. Under any other are settings for single modules.
    dynamic = settings.get("dynamic", dict, {})
    if any(changes for key, changes in dynamic.items() if not key.startswith("-:")):
        settings.expect("dynamic", {})
    yield Gptq(settings.size("bits"), checked_group(settings.get("group_size", int, -1))), EVERY


def _fp8(settings: ModelConfig) -> Rules:
    settings.expect("fmt", "e4m3", "float8_e4m3fn")
    blocks = [_block(settings, "weight_block_size")] if "weight_block_size" in settings else []
    for height, group in (*blocks, (0, 0), (1, 0)):
        for scale in ("weight_scale_inv", "weight_scale"):
            yield Scaled("fp8", height, group, scale), EVERY


def _mxfp4(settings: ModelConfig) -> Rules:
    yield PACKED_MXFP4, EVERY


def _compressed_tensors(settings: ModelConfig) -> Rules:
    settings.expect("transform_config", {})
    _section(settings, "sparsity_config").expect("format", "dense")
    groups = _section(settings, "config_groups")
    for name in settings.get("config_groups", dict, {}):
        group = _section(groups, name)
        if "weights" in group:
            stored = group.get("format", str, settings.get("format", str, ""))
            encoding = _compressed_encoding(_section(group, "weights"), stored)
            yield encoding, Selection(group.get("targets", list, ["Linear"]))


def _compressed_encoding(weights: ModelConfig, stored: str) -> Encoding:
    weights.expect("strategy", "tensor", "channel", "group", "tensor_group", "block")
    kind, bits = weights.get("type", str, "int"), weights.size("num_bits", 8)
    size = weights.get("group_size", int, 0)
    strategy = weights.get("strategy", str, "group" if size else "tensor")
    if (kind, bits) == ("float", 4):
        weights.expect("group_size", 16, 32)
        return PACKED_MXFP4 if size == 32 else PACKED_NVFP4
    height, group = (0, 0) if strategy == "tensor" else (1, checked_group(size or -1))
    if strategy == "block":
        height, group = _block(weights, "block_structure")
    if stored == "pack-quantized" and kind == "int" and bits in (4, 8) and height == 1:
        return PackQuantized(bits, group, weights.get("symmetric", bool, True))
    if stored in ("int-quantized", "float-quantized", "naive-quantized") and bits == 8:
        return Scaled("fp8" if kind == "float" else "int8", height, group)
    raise StartupError(
        f"compressed-tensors' {kind}{bits} weights by {strategy} are not supported "
        f"in the format {stored or '(unnamed)'}"
    )


def _modelopt(settings: ModelConfig) -> Rules:
    settings.expect("quant_algo", "MIXED_PRECISION", *MODELOPT_ALGORITHMS)
    settings.expect("group_size", 16, 128)  # the second is a default that FP8 does not use
    if (algorithm := settings.get("quant_algo", str)) != "MIXED_PRECISION":
        yield MODELOPT_ALGORITHMS[algorithm], EVERY
        return
    layers = _section(settings, "quantized_layers")
    names = settings.get("quantized_layers", dict)
    types = {name: _section(layers, name).get("quant_algo", str) for name in names}
    yield from _by_type(types, MODELOPT_ALGORITHMS)


def _ascend(settings: ModelConfig) -> Rules:
    description = settings.get("description", dict)
    for key in ("kv_quant_type", "kv_cache_type", "fa_quant_type"):
        if description.get(key):
            raise StartupError(f"Ascend's {key} = {description[key]} is not supported")
    types = {
        name.removesuffix(".weight"): str(kind)
        for name, kind in description.items()
        if name.endswith(".weight") and kind != "FLOAT"
    }
    yield from _by_type(types, ASCEND_TYPES)


def _by_type(types: dict[str, str], encodings: Mapping[str, Encoding]) -> Rules:
    """For configs that list each module with its type."""
    for module, kind in types.items():
        if kind not in encodings:
            raise StartupError(f"{module} is of type {kind}; use {', '.join(encodings)}")
    for kind, encoding in encodings.items():
        if modules := [module for module in types if types[module] == kind]:
            yield encoding, Selection(modules)


def _section(settings: ModelConfig, key: str) -> ModelConfig:
    return ModelConfig(settings.get(key, dict, {}))


def _block(settings: ModelConfig, key: str) -> tuple[int, int]:
    block = settings.get(key, list)
    if len(block) != 2 or not all(type(n) is int and n > 0 for n in block) or block[1] % GROUP_UNIT:
        raise StartupError(f"a {key} of {block} is not supported")
    return block[0], block[1]


METHODS: dict[str, Callable[[ModelConfig], Rules]] = {
    "ascend": _ascend,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
