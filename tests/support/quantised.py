"""Quantised checkpoints, each with a float twin that holds exactly the values it stands for.

A packer takes a weight [out, in], and returns the tensors to store and the weight they mean.
"""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny import edit_json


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


def awq(weight, group, bits):
    levels, zeros, scales, meant = round_groups(weight, group, bits)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": pack(levels, 4, order),
        "qzeros": pack(zeros, 4, order),
        "scales": scales,
    }, meant


def gptq(weight, group, bits):
    levels, zeros, scales, meant = round_groups(weight, group, bits)
    index = torch.arange(len(levels), dtype=torch.int32) // (group if group > 0 else len(levels))
    stored = {"qweight": pack(levels.T, bits).T, "qzeros": pack(zeros - 1, bits), "scales": scales}
    return stored | {"g_idx": index}, meant


def fp8(weight, group, bits):
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight.abs(), (0, -columns % 128, 0, -rows % 128))
    scale = torch.nn.functional.max_pool2d(padded[None], 128)[0] / 448
    spread = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    stored = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": stored, "weight_scale_inv": scale}, stored.float() * spread


def ascend(weight, group, bits):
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


def quantise(twin, folder, method, group=None, bits=4):
    """Writes the quantised checkpoint to `folder`, and rounds the twin's weights to match."""
    shutil.copytree(twin, folder)
    packer = {"awq": awq, "gptq": gptq, "fp8": fp8, "ascend": ascend}[method]
    endings = ("_proj.weight", "_with_mqa.weight") if method == "fp8" else ("_proj.weight",)
    packed = {name: w.clone() for name, w in load_file(twin / "model.safetensors").items()}
    floats = {name: w.float() for name, w in packed.items()}
    for name in [name for name in packed if name.endswith(endings)]:
        stored, floats[name] = packer(packed.pop(name).float(), group, bits)
        packed |= {name.removesuffix("weight") + part: tensor for part, tensor in stored.items()}
    for place, tensors in ((folder, packed), (twin, floats)):
        dense = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(dense, place / "model.safetensors", {"format": "pt"})
    if method == "ascend":
        describe_ascend(folder, packed)
        return folder
    details = {
        "awq": {"bits": 4, "group_size": group, "version": "gemm", "zero_point": True},
        "gptq": {"bits": bits, "group_size": group, "desc_act": False, "sym": False},
        "fp8": {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    }
    edit_json(
        folder / "config.json", quantization_config={"quant_method": method} | details[method]
    )
    return folder
