"""Quantised checkpoints, each with a float twin that holds exactly the values it stands for.

A packer takes a weight [out, in], and returns the tensors to store and the weight they mean.
"""

import json
import random
import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from tests.support import quantised_by_library as library
from tests.support.tiny import edit_json

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

# Widths that are whole groups, where a format needs them.
BY_16 = {"hidden_size": 144, "intermediate_size": 208, "moe_intermediate_size": 48, "head_dim": 24}
BY_32 = {"hidden_size": 96, "intermediate_size": 160, "moe_intermediate_size": 64, "head_dim": 16}

# A family, how its checkpoint is quantised, and changes to its config.
QUANTISED = {
    "awq-32": ("qwen2", {"method": "awq", "group": 32}, {}),
    "awq-64-deepseek": ("deepseek-v3", {"method": "awq", "group": 64}, {}),
    "awq-128": ("llama", {"method": "awq", "group": 128}, {}),
    "gptq": ("qwen2", {"method": "gptq", "group": 64}, {}),
    "gptq-8-bit-whole-rows": ("llama", {"method": "gptq", "group": -1, "bits": 8}, {}),
    "gptq-desc-act-experts": ("qwen3-moe", {"method": "gptq", "group": 32, "desc_act": True}, {}),
    "fp8-deepseek": ("deepseek-v3", {"method": "fp8"}, {}),
    "ascend": ("qwen3", {"method": "ascend"}, {}),
    "compressed-fp8-channel": ("llama", {"method": "compressed", "scheme": "FP8_DYNAMIC"}, {}),
    "compressed-w4a16": ("qwen2", {"method": "compressed", "scheme": "W4A16_ASYM"}, BY_32),
    "compressed-nvfp4-experts": ("qwen3-moe", {"method": "compressed", "scheme": "NVFP4"}, BY_16),
    "mxfp4-gpt-oss": ("gpt-oss", {"method": "mxfp4"}, BY_32),
}


def pack(values, bits, order=None):
    """Packs the last axis into 32-bit words, lowest bits first."""
    count = 32 // bits
    fields = torch.nn.functional.pad(values.long(), (0, -values.shape[-1] % count))
    fields = fields.unflatten(-1, (-1, count))[..., order or list(range(count))]
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def round_groups(weight, group, bits):
    """Levels [in, out], zeros and scales [groups, out], and the weight they mean."""
    levels, zeros, scales, meant, top = [], [], [], [], 2**bits - 1
    for rows in weight.T.split(group if group > 0 else weight.shape[1]):
        low, high = rows.aminmax(dim=0)
        scales.append(((high - low) / top).half())
        zeros.append((-low / scales[-1]).round().clamp(1, top))
        levels.append((rows / scales[-1] + zeros[-1]).round().clamp(0, top))
        meant.append((levels[-1] - zeros[-1]) * scales[-1])
    return torch.cat(levels), torch.stack(zeros), torch.stack(scales), torch.cat(meant).T


def awq(weight, group):
    levels, zeros, scales, meant = round_groups(weight, group, 4)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": pack(levels, 4, order),
        "qzeros": pack(zeros, 4, order),
        "scales": scales,
    }, meant


def gptq(weight, group, bits, order):
    """The inputs are grouped in this order, but stored in their own."""
    levels, zeros, scales, meant = round_groups(weight[:, order], group, bits)
    place = order.argsort()
    index = place.int() // (group if group > 0 else len(levels))
    stored = {"qweight": pack(levels[place].T, bits).T, "qzeros": pack(zeros - 1, bits)}
    return stored | {"scales": scales, "g_idx": index}, meant[:, place]


def fp8(weight):
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight.abs(), (0, -columns % 128, 0, -rows % 128))
    scale = torch.nn.functional.max_pool2d(padded[None], 128)[0] / 448
    spread = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    stored = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": stored, "weight_scale_inv": scale}, stored.float() * spread


def fp8_by_tensor(weight, scale_name="weight_scale"):
    scale = weight.abs().max() / 448
    stored = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": stored, scale_name: scale, "input_scale": 2 * scale}, stored.float() * scale


def round_e2m1(weight, scales):
    """Two codes to a byte, and the weight they mean."""
    groups = weight.unflatten(-1, (scales.shape[-1], -1)) / scales[..., None]
    sizes = (groups.abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (sizes + 8 * (groups < 0)).to(torch.uint8)
    meant = E2M1[sizes] * groups.sign() * scales[..., None]
    return codes[..., 0::2] | codes[..., 1::2] << 4, meant.flatten(-2)


def modelopt_nvfp4(weight):
    factor = weight.abs().max() / (6 * 448)
    largest = weight.abs().unflatten(-1, (-1, 16)).amax(-1)
    scales = (largest / 6 / factor).to(torch.float8_e4m3fn)
    codes, meant = round_e2m1(weight, scales.float() * factor)
    stored = {"weight": codes.flatten(-2), "weight_scale": scales, "weight_scale_2": factor}
    return stored | {"input_scale": 2 * factor}, meant


def stacked_mxfp4(weights):
    """gpt-oss's experts, which as floats are [experts, in, out]."""
    exponents = (weights.mT.abs().unflatten(-1, (-1, 32)).amax(-1) / 6).log2().ceil()
    codes, meant = round_e2m1(weights.mT, 2**exponents)
    return {"blocks": codes, "scales": (exponents + 127).to(torch.uint8)}, meant.mT


def ascend(weight):
    """W8A8_DYNAMIC for matrices that narrow their input, and static W8A8 for the others."""
    scale = weight.abs().amax(1, keepdim=True) / 127
    levels = (weight / scale).round()
    if weight.shape[0] < weight.shape[1]:
        rest = {"weight_scale": scale, "weight_offset": torch.zeros_like(scale)}
    else:
        step, offset = torch.tensor([0.0625]), torch.tensor([3.0])
        rest = {"input_scale": step, "input_offset": offset, "deq_scale": step * scale[:, 0]}
        rest["quant_bias"] = (-offset * levels.sum(1)).to(torch.int32)
    return {"weight": levels.to(torch.int8)} | rest, levels * scale


def describe_ascend(folder, tensors):
    def kind(name):
        module = name.rpartition(".")[0]
        if f"{module}.deq_scale" in tensors:
            return "W8A8"
        return "W8A8_DYNAMIC" if f"{module}.weight_scale" in tensors else "FLOAT"

    description = {"model_quant_type": "W8A8"} | {name: kind(name) for name in tensors}
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    (folder / "model.safetensors").rename(folder / "quant_model_weight_w8a8.safetensors")


def order_of_importance(name, inputs):
    """Modules that read the same input see the same activations, and so have the same order."""
    shared = re.sub(r"\b([qkv]|gate|up)_proj", "", name)
    return torch.tensor(random.Random(shared).sample(range(inputs), inputs))


def packer_and_settings(method, group=None, bits=4, desc_act=False, scheme=None):
    """The packer also takes the tensor's name."""

    def ordered_gptq(weight, name):
        inputs = weight.shape[1]
        order = order_of_importance(name, inputs) if desc_act else torch.arange(inputs)
        return gptq(weight, group, bits, order)

    if method == "gptq":
        return ordered_gptq, {"bits": bits, "group_size": group, "desc_act": desc_act, "sym": False}
    if method == "compressed":
        return lambda weight, _: library.compress(weight, scheme), library.settings(scheme)
    blocks = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    static = {"quant_method": "fp8", "activation_scheme": "static"}
    packer, settings = {
        "awq": (partial(awq, group=group), {"bits": 4, "group_size": group, "version": "gemm"}),
        "fp8": (fp8, blocks),
        "fp8-tensor": (fp8_by_tensor, static),
        "fp8-mistral": (partial(fp8_by_tensor, scale_name="weight_scale_inv"), static),
        "modelopt-fp8": (fp8_by_tensor, {"quant_algo": "FP8"}),
        "modelopt-nvfp4": (modelopt_nvfp4, {"quant_algo": "NVFP4", "group_size": 16}),
        "mxfp4": (stacked_mxfp4, {"modules_to_not_convert": ["model.layers.*.self_attn"]}),
        "ascend": (ascend, {}),
    }[method]
    return lambda weight, _: packer(weight), settings


def quantise(twin, folder, method, **options):
    """Writes the quantised checkpoint to `folder`, and rounds the twin's weights to match."""
    shutil.copytree(twin, folder)
    packer, settings = packer_and_settings(method, **options)
    endings = {"fp8": ("_proj.weight", "_with_mqa.weight"), "mxfp4": "_proj"}
    packed = {name: w.clone() for name, w in load_file(twin / "model.safetensors").items()}
    floats = {name: w.float() for name, w in packed.items()}
    for name in [name for name in packed if name.endswith(endings.get(method, "_proj.weight"))]:
        stored, floats[name] = packer(packed.pop(name).float(), name)
        start = f"{name}_" if method == "mxfp4" else name.removesuffix("weight")
        packed |= {start + part: tensor for part, tensor in stored.items()}
    for place, tensors in ((folder, packed), (twin, floats)):
        dense = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(dense, place / "model.safetensors", {"format": "pt"})
    if method == "ascend":
        describe_ascend(folder, packed)
    elif method.startswith("modelopt"):
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    else:
        edit_json(folder / "config.json", quantization_config={"quant_method": method} | settings)
    return folder
