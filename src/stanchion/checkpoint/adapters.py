"""Checks a PEFT adapter against its model, and keeps a copy of each module's factors."""

import hashlib
import json
import math
import mmap
import re
import tempfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stanchion.checkpoint.folder import read_json
from stanchion.checkpoint.matrices import to_float32
from stanchion.checkpoint.names import HEAD, embedding_of, module_names, plain_name, tower_of
from stanchion.checkpoint.targets import WEIGHT, Target, Values, find_targets
from stanchion.checkpoint.tensors import DTYPES, FLOATS, Tensor, read_headers
from stanchion.ops import Model
from stanchion.types.adapters import AdaptedModule, Adapter, Factor
from stanchion.types.errors import StartupError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.\w+)?\.weight")
KINDS = {DTYPES[kind]: kind for kind in FLOATS}
MOST_BYTES = (1 << 32) - 1  # that a message to a worker can carry in one piece

# Settings that make an adapter more than a sum of low-rank products, unless they are unset.
UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "arrow_config"),
    *("layer_replication", "alora_invocation_tokens", "trainable_token_indices"),
    *("kasa_config", "monteclora_config", "velora_config"),
)
# These also change the base model's weights, and the adapter's file does not record how.
REWRITING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class Change(NamedTuple):
    target: Target
    a: Tensor
    b: Tensor
    is_turned: bool
    scale: float


def read_adapter(
    folder: Path, model: Model, skips_towers: bool = False, max_rank: int | None = None
) -> Adapter:
    """Raises StartupError, with the cause. It holds one pair of factors in memory at a time."""
    config = read_json(folder / CONFIG)
    _check_config(config)
    targets = find_targets(model.trace.calls)
    known, changes = module_names(model) | set(targets), []
    for stored, (a, b) in _pairs(folder / WEIGHTS).items():
        name = _model_name(stored.removesuffix(".base_layer"), model, known)
        if (skips_towers and tower_of(name)) or not b.floats().any():  # a zero B is untrained
            continue
        if name not in known and model.ignores(f"{name}.weight"):  # such as BERT's pooler
            continue
        if name not in targets or (name == embedding_of(model) and HEAD not in stored):
            raise StartupError(f"it adapts {stored}, {_why_not(name, known)}")
        key, target = _choose(config, stored, targets[name])
        rank = len(a.shape) and a.shape[0] // len(target.matrices)
        turnings = target.turnings(config.get("peft_version"), key.endswith(f".{WEIGHT}"))
        if not (fitting := [t for t in turnings if target.shapes(rank, t) == (a.shape, b.shape)]):
            count = f" for each of {len(target.matrices)} experts" if target.is_fused else ""
            raise StartupError(
                f"its factors for {key} have the shapes {list(a.shape)} and {list(b.shape)}, "
                f"but that module has {target.inputs} inputs and {target.outputs} outputs{count}: "
                f"it was trained on another model ({config.get('base_model_name_or_path')})"
            )
        if max_rank and rank > max_rank:
            raise StartupError(f"its rank is {rank}; --max-lora-rank is {max_rank}")
        changes.append(Change(target, a, b, fitting[0], _scale(config, key, rank)))
    return _private_copy(changes)


def _choose(
    config: Mapping[str, Any], stored: str, parameters: Mapping[str, Target]
) -> tuple[str, Target]:
    """What a pair adapts, and the name under which `alpha_pattern` would list that.

    The file names no parameter. PEFT wraps a module once for each that it adapts, in their order,
    so the earlier of two is the `base_layer`.
    """
    module, listed = stored.removesuffix(".base_layer"), config.get("target_parameters")
    endings = tuple(f".{each}" for each in listed) if isinstance(listed, list) else ()
    adapted = [name for name in parameters if f".{module}.{name}".endswith(endings)]
    name = (adapted or list(parameters))[-1 if module == stored else 0]
    return f"{module}.{name}" if adapted or name != WEIGHT else module, parameters[name]


def _check_config(config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise StartupError(f"its peft_type is {kind}, and only LORA is supported")
    for key in UNSUPPORTED:
        if config.get(key):
            raise StartupError(f"{key} is not supported; merge the adapter into the weights")
    if str(start := config.get("init_lora_weights")).lower().startswith(REWRITING_INITS):
        raise StartupError(
            f"init_lora_weights={start} changed the base model too; save the adapter with "
            "path_initial_model_for_weight_conversion, or merge it into the weights"
        )


def _pairs(path: Path) -> dict[str, tuple[Tensor, Tensor]]:
    """Each module's A and B."""
    if not path.exists():
        advice = "; only safetensors are read, since loading a pickled .bin could run code"
        raise StartupError(f"{path.parent} has no {path.name}{advice}")
    tensors, found = read_headers([path]), dict[str, list[str]]()
    for name, tensor in sorted(tensors.items()):
        if name.endswith(".base_layer.weight"):  # PEFT saves an adapted head's frozen weight too
            continue
        if not (factor := FACTOR.fullmatch(name)):
            raise StartupError(
                f"the tensor {name} is not a factor of a linear module; modules_to_save, trained "
                "biases and adapted embeddings are not supported"
            )
        if tensor.kind not in FLOATS:
            raise StartupError(f"the tensor {name} has the unsupported type {tensor.kind}")
        if 0 in tensor.shape:  # it would pass for an untrained one
            raise StartupError(
                f"the tensor {name} is empty; gather the weights before saving them "
                "from DeepSpeed ZeRO-3 or FSDP"
            )
        found.setdefault(factor[1], []).append(name)
    if not found:
        raise StartupError(f"{WEIGHTS} holds no tensors")
    for module, pair in found.items():
        if [".lora_A." in name for name in pair] != [True, False]:
            raise StartupError(f"{module} needs one lora_A and one lora_B")
    return {module: (tensors[a], tensors[b]) for module, (a, b) in found.items()}


def _private_copy(changes: Iterable[Change]) -> Adapter:
    """Mapped from a file that has no name: nobody can change it, and it can be paged out."""

    def copy(module: str, values: Values) -> Factor:
        if not np.isfinite(to_float32(values)).all():
            raise StartupError(f"a factor of {module} holds NaN or infinity")
        if (offset := file.tell()) + values.nbytes > MOST_BYTES:
            raise StartupError("its factors take over 4 GiB; save them in 16 bits, or merge them")
        file.write(values.tobytes())
        return Factor(offset, KINDS[values.dtype], values.shape)

    modules: dict[str, AdaptedModule] = {}
    with tempfile.TemporaryFile() as file:
        for target, a, b, is_turned, scale in changes:
            for own_a, shares in target.split(a.read(a.shape[1]), b.read(b.shape[1]), is_turned):
                shared = copy(next(iter(shares)), own_a)
                for name, own_b in shares.items():
                    if name in modules:
                        raise StartupError(f"it adapts {name} twice, under two names")
                    modules[name] = AdaptedModule(name, shared, copy(name, own_b), scale)
        file.flush()
        weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if modules else b""
    digest = hashlib.sha256(weights)
    digest.update(json.dumps(list(modules.values())).encode())
    return Adapter(digest.digest(), tuple(modules.values()), memoryview(weights))


def _model_name(stored: str, model: Model, known: Collection[str]) -> str:
    name, embedding = plain_name(stored), embedding_of(model)
    if name == HEAD and HEAD not in known:
        return embedding  # a tied head
    # It was trained on the model without its head, or transformers gave the root another name.
    rooted = f"{embedding.partition('.')[0]}.{name.removeprefix('model.')}"
    if rooted in known or model.ignores(f"{rooted}.weight"):
        return rooted
    published = rooted.replace(".mlp.", ".block_sparse_moe.")  # transformers 5 renames Mixtral's
    return published if published in known else name


def _why_not(name: str, known: Collection[str]) -> str:
    if tower_of(name):
        return "and towers take no adapters; --language-model-only leaves that part out"
    if name in known:
        return "and adapted embeddings are not supported"
    return "which this model lacks"


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = float(next(own, config["lora_alpha"]))
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError, re.error):
        alpha = math.nan
    if not math.isfinite(alpha):
        raise StartupError(f"{CONFIG} has no valid lora_alpha or alpha_pattern")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
