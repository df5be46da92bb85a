"""The words that 4-bit weights become, in both 16-bit types, for every byte.

The interpreter has neither assembly nor bfloat16, so the first is evaluated here, and PyTorch
reads the words.
"""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from stanchion.backends.triton.nibbles import e2m1_pairs, int4_pairs
from tests.backends.device.support import DEVICE, IS_INTERPRETED

pytestmark = pytest.mark.parametrize(
    "dtype, kind", [(torch.float16, tl.float16), (torch.bfloat16, tl.bfloat16)], ids=["f16", "bf16"]
)
BYTES = torch.arange(256, dtype=torch.uint8)
NIBBLES = torch.stack([BYTES % 16, BYTES // 16], 1).long()


def as_floats(words, dtype):
    return torch.from_numpy(np.atleast_1d(words).astype(np.uint32)).view(dtype).view(-1, 2).double()


def evaluate(assembly, constraints, operands, *_):
    """The three instructions, as NVIDIA's PTX manual defines them."""
    named = {f"${place}": x.handle.data for place, x in enumerate(operands, 1)}
    for statement in assembly.strip("{} \n").split(";")[1:-1]:
        name, target, *words = statement.replace(",", "").split()
        values = [named[word] if word in named else np.uint32(int(word, 0)) for word in words]
        if name == "mov.b32":
            (named[target],) = values
        elif name == "lop3.b32":
            a, b, c, table = values
            rows = [(a >> n & 1) * 4 + (b >> n & 1) * 2 + (c >> n & 1) for n in range(32)]
            named[target] = sum((table >> row & 1) << n for n, row in enumerate(rows))
        else:
            dtype = {"fma.rn.f16x2": torch.float16, "fma.rn.bf16x2": torch.bfloat16}[name]
            a, b, c = (as_floats(value, dtype) for value in values)
            named[target] = (a * b + c).to(dtype).view(torch.uint32).flatten().numpy()
    return tl.tensor(TensorHandle(named["$0"], tl.uint32), operands[0].type)


@triton.jit
def expand(codes, zeros, scales, out, KIND: tl.constexpr):
    at = tl.arange(0, 256)
    if zeros is None:
        words = e2m1_pairs(tl.load(codes + at), KIND)
    else:
        words = int4_pairs(tl.load(codes + at), tl.load(zeros + at), tl.load(scales + at), KIND)
    tl.store(out + at, words)


def expanded(dtype, kind, zeros=None, scales=None):
    out = torch.empty(256, 2, dtype=dtype, device=DEVICE)
    given = [x if x is None else x.to(DEVICE) for x in (BYTES, zeros, scales)]
    expand[(1,)](*given, out.view(torch.uint32), kind)
    return out.cpu()


def test_int4_is_the_level_less_its_zero_times_the_scale(dtype, kind, monkeypatch):
    if IS_INTERPRETED:
        monkeypatch.setattr(tl, "inline_asm_elementwise", evaluate)
    torch.manual_seed(0)
    for zero in range(17):  # a GPTQ checkpoint can hold 16
        zeros, scales = torch.full_like(BYTES, zero), (torch.randn(256) / 50).to(dtype)
        wanted = ((NIBBLES - zero) * scales.float()[:, None]).to(dtype)
        assert torch.equal(expanded(dtype, kind, zeros, scales.view(torch.uint16)), wanted)


def test_e2m1_keeps_its_value_but_for_the_exponents_bias(dtype, kind):
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    wanted = torch.cat([sizes, -sizes])[NIBBLES] * torch.finfo(dtype).smallest_normal
    assert torch.equal(expanded(dtype, kind).double(), wanted)
