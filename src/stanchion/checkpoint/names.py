"""Gives published tensors the names that models use: a text model's, with separate experts."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from stanchion.checkpoint.tensors import DTYPES, Tensor, Tensors, Turned
from stanchion.ops import Embed, Linear, Model, costs
from stanchion.types.errors import StartupError

HEAD = "lm_head"

# Left by torch.compile, DDP, FSDP and activation checkpointing.
TRAINING_WRAPPERS = re.compile(r"^module\.|\b(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")
TEXT_MODEL = re.compile(r"^(model\.)?(language_model\.)+(model\.)?")
TOWER = re.compile(
    r"(model\.)?(visual|(vision|audio)_(tower|model|embedder)|embed_(vision|audio)"
    r"|multi_modal_projector|mm_projector|connector)\."
)

OUTSIDE_ROOT = re.compile(rf"{HEAD}|score\.|classifier\.|.*/")  # the last is a Dense module
OLDER_NORMS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}

STACKED = re.compile(r"(.*\.experts)\.((?:gate_up|gate|up|down)_proj)(\w*)")
# The end of a stacked tensor's name, and what one module calls the same thing.
STACKED_ENDINGS = {
    "": "weight",
    "_bias": "bias",
    "_blocks": "weight_packed",
    "_scales": "weight_scale",
    "_scale_inv": "weight_scale_inv",
}
# The modules that a stacked tensor may hold for each expert, if not one of its own name.
STACKED_MODULES: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("w2",)],
}


def plain_name(name: str) -> str:
    name = TEXT_MODEL.sub("model.", TRAINING_WRAPPERS.sub("", name))
    for old, new in OLDER_NORMS.items():
        name = name.replace(old, new)
    if tower_of(name):
        return f"model.{name.removeprefix('model.')}"
    return name.removeprefix("model.") if name.startswith(f"model.{HEAD}") else name


def tower_of(name: str) -> str | None:
    """The part of a multimodal model that holds this tensor, unless that is its text model."""
    found = TOWER.match(name)
    return found and found[2]


def module_names(model: Model) -> set[str]:
    return set(_stored_widths(model))


def _stored_widths(model: Model) -> dict[str, int]:
    """For each module, the columns of its matrix of floats."""
    linears = costs.weights(model.trace.calls, Linear)
    return {
        p.name: p.outputs if p.transposed else each.inputs for each in linears for p in each.parts
    }


def embedding_of(model: Model) -> str:
    ops = (call.op for call in model.trace.calls)
    return next(op.table.parts[0].name for op in ops if isinstance(op, Embed))


def as_model_names_them(published: Tensors, model: Model) -> dict[str, Tensor]:
    modules, embedding = _stored_widths(model), embedding_of(model)
    plain = [(plain_name(name), tensor) for name, tensor in published.items()]
    root, _, inner = embedding.partition(".")
    if any(name.startswith(f"{inner}.") for name, _ in plain):  # it was saved from inside its root
        plain = [(name if OUTSIDE_ROOT.match(name) else f"{root}.{name}", t) for name, t in plain]
    tensors: dict[str, Tensor] = {}
    for name, tensor in (each for n, t in plain for each in _unstacked(n, t, modules)):
        if tower_of(name) and len(tensor.shape) > 3:  # a convolution over patches is a linear
            tensor = replace(tensor, shape=(tensor.shape[0], math.prod(tensor.shape[1:])))
        if tensors.setdefault(name, tensor) is not tensor:
            raise StartupError(f"the checkpoint holds the tensor {name} twice, under two names")
    # Savers keep one name of a tied tensor, and it may be either.
    is_tied, head = HEAD not in modules, f"{HEAD}.weight"
    if is_tied and head in tensors and f"{embedding}.weight" not in tensors:
        tensors[f"{embedding}.weight"] = tensors.pop(head)
    return tensors


def _unstacked(
    name: str, tensor: Tensor, modules: Mapping[str, int]
) -> Iterator[tuple[str, Tensor]]:
    """Each expert's share of a tensor that holds a whole layer's. Any other is left as it is."""
    found = STACKED.fullmatch(name)
    if found and found[3] in STACKED_ENDINGS and len(tensor.shape) > 1 and tensor.kind in DTYPES:
        layer, stacked, ending = found.groups()
        count, rows, rest = tensor.shape[0], tensor.shape[1], tensor.shape[2:]
        if ending == "_blocks" and len(rest) == 2:
            rest = (rest[0] * rest[1],)
        for held in [(stacked,), *STACKED_MODULES.get(stacked, [])]:
            if (width := modules.get(f"{layer}.0.{held[0]}")) is None or not count:
                continue
            experts = replace(tensor, shape=(count * rows, *rest))
            # Qwen3-VL's are published as [experts, inputs, outputs].
            if not ending and len(rest) == 1 and rows == width != rest[0]:
                shares = [s for each in experts.split(count) for s in Turned.of(each, len(held))]
            elif rows % len(held) == 0:
                shares = experts.split(count * len(held))
            else:
                continue
            names = (f"{layer}.{expert}.{module}" for expert in range(count) for module in held)
            yield from zip((f"{n}.{STACKED_ENDINGS[ending]}" for n in names), shares, strict=True)
            return
    yield name, tensor
