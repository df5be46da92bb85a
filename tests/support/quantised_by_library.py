"""Lets compressed-tensors choose the scales, pack the weights and write the config.

It is imported late, because most tests have no need of it.
"""

import torch

GROUP = 32  # for integer schemes, whose usual 128 is wider than the test models


def load_scheme(name):
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(name, ["Linear"])
    if scheme.weights.type == "int" and scheme.weights.strategy == "group":
        scheme.weights.group_size = GROUP
    return scheme


def stored_format(scheme):
    from compressed_tensors.compressors.format import infer_module_format

    return infer_module_format(torch.nn.Linear, scheme).value


def settings(name):
    from compressed_tensors.quantization import QuantizationConfig

    scheme = load_scheme(name)
    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=stored_format(scheme),
        ignore=["lm_head", "re:.*mlp.gate$"],
        quantization_status="compressed",
    )
    return config.model_dump(mode="json")


def compress(weight, name):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = load_scheme(name)
    how, state, overall = scheme.weights, {"weight": weight}, None
    if how.strategy == "tensor_group":
        overall = state["weight_global_scale"] = generate_gparam(*weight.aminmax())
        state["input_global_scale"] = 2 * overall
    scale, zero = calculate_qparams(*extremes(weight, how), how, overall)
    if how.type == "int":
        scale = scale.bfloat16()  # as for a bfloat16 model
    state |= {"weight_scale": scale, "weight_zero_point": zero}
    compressor = BaseCompressor.get_value_from_registry(stored_format(scheme))
    meant = fake_quantize(weight, scale.float(), zero, how, global_scale=overall)
    return compressor.compress(state, scheme), meant


def extremes(weight, how):
    """The least and the greatest weight under each scale."""
    if how.strategy == "tensor":
        return weight.min()[None], weight.max()[None]
    tile = how.block_structure or (1, how.group_size or weight.shape[1])
    greatest = torch.nn.MaxPool2d(tuple(tile), ceil_mode=True)
    return -greatest(-weight[None])[0], greatest(weight[None])[0]
