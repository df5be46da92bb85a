"""Expands 4-bit weights. The two of a byte stay in one word, so an instruction takes both.

At its memory's rate, an H100 can issue only about five instructions for each of these weights.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

HAS_ASSEMBLY = tl.constexpr(not triton.knobs.runtime.interpret)
BOTH = tl.constexpr(0x10001)  # copies a 16-bit value into both halves of a word
APART = tl.constexpr(0x1001)  # puts a byte's nibbles at the start of each half, among other bits
SIGNS = tl.constexpr(0x80008000)


@triton.jit
def expand_int4(
    codes: tl.tensor, zeros: tl.tensor, scales: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    """With a zero and a scale for each byte. The scale is rounded to TYPE, and then the product."""
    scales = scales.to(TYPE)
    if HAS_ASSEMBLY and not TYPE.is_fp32():
        weights = _halves(int4_pairs(codes, zeros, scales.to(tl.uint16, bitcast=True), TYPE), TYPE)
    else:
        low, high = (codes & 15).to(TYPE), (codes >> 4).to(TYPE)
        weights = tl.interleave((low - zeros.to(TYPE)) * scales, (high - zeros.to(TYPE)) * scales)
    return weights


@triton.jit
def int4_pairs(
    codes: tl.tensor, zeros: tl.tensor, scale_bits: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    """In the low bits of the float whose last place is 1, an integer is added to it.

    It is in assembly, since the compiler would take each pair apart and join it again.
    """
    OFFSETS: tl.constexpr = BOTH * (0x6400 if TYPE.is_fp16() else 0x4300)
    negated = zeros.to(tl.uint32) * BOTH | OFFSETS | SIGNS
    operands = codes.to(tl.uint32) * APART, negated, scale_bits.to(tl.uint32) * BOTH
    code: tl.constexpr = _int4_assembly(TYPE, OFFSETS)
    return tl.inline_asm_elementwise(code, "=r,r,r,r", operands, tl.uint32, True, 1)


@triton.constexpr_function
def _int4_assembly(dtype: tl.dtype, offsets: int) -> str:
    """Ampere has no sum or product of bfloat16 pairs, but has their fma."""
    pair, ones = ("f16x2", 0x3C003C00) if dtype.is_fp16() else ("bf16x2", 0x3F803F80)
    return f"""{{
        .reg .b32 x, one, minus_zero;
        mov.b32 one, {ones};
        mov.b32 minus_zero, 0x80008000;
        lop3.b32 x, $1, 0xF000F, {offsets}, 0xEA;
        fma.rn.{pair} x, x, one, $2;
        fma.rn.{pair} $0, x, $3, minus_zero;
    }}"""


@triton.jit
def expand_e2m1(codes: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Exactly. The product makes up for the wider exponent's bias."""
    HALF: tl.constexpr = tl.bfloat16 if TYPE.is_bf16() else tl.float16
    rebias = tl.full((), 2.0**126 if TYPE.is_bf16() else 2.0**14, HALF)
    return (_halves(e2m1_pairs(codes, HALF), HALF) * rebias).to(TYPE)


@triton.jit
def e2m1_pairs(codes: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The same sign, exponent and fraction in the fields of TYPE."""
    SHIFT: tl.constexpr = 9 if TYPE.is_fp16() else 6
    codes = codes.to(tl.uint32)
    return codes * (APART << SHIFT) & (7 * BOTH << SHIFT) | codes * (APART << 12) & SIGNS


@triton.jit
def _halves(words: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    low, high = words.to(tl.uint16), (words >> 16).to(tl.uint16)
    return tl.interleave(low.to(TYPE, bitcast=True), high.to(TYPE, bitcast=True))
