"""The convolution and the scans, against numpy in float64 and under every way to cut a span."""

import random
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stanchion import ops
from stanchion.backends.native.kernels import instruction_sets, load_kernels
from stanchion.ops import Convolve, Scan, Vector
from stanchion.types.cache import NO_PAGE
from tests.backends.native import oracle
from tests.backends.native.rig import Rig, normal

LENGTH = 150


def convolve(channels, kernel, **options):
    op = Convolve("conv", Vector.of("taps", channels, 1, kernel), **options)
    return op, oracle.convolve, [normal(LENGTH, channels)]


def scan(rule, heads, key_heads, key_size, value_size):
    rate, bias, skip = (Vector.of(name, heads) for name in ("rate", "bias", "skip"))
    skip = skip if rule == "mamba2" else None
    op = Scan("scan", rule, heads, key_heads, key_size, value_size, rate, bias, skip)
    qkv = normal(LENGTH, 2 * key_heads * key_size + heads * value_size)
    gates = normal(LENGTH, op.gates * heads, seed=1)
    gates[:, :heads] -= 3  # so that a state lasts for pages
    gates[70, :heads], gates[90, :heads] = 200, -200
    return op, oracle.scan, [qkv, gates]


CASES = {
    "conv 4": convolve(37, 4, bias=Vector.of("bias", 37), activation=ops.SILU),
    "conv 1": convolve(3, 1),
    "conv 20": convolve(16, 20),
    "delta": scan("delta", 6, 2, 13, 21),
    "delta, wide": scan("delta", 1, 1, 128, 128),
    "mamba2": scan("mamba2", 4, 2, 16, 5),
}
each_case = pytest.mark.parametrize("op, formula, inputs", CASES.values(), ids=list(CASES))


@each_case
def test_it_follows_the_formula_with_the_same_bits_in_every_build(monkeypatch, op, formula, inputs):
    results = []
    for threads, name in enumerate(instruction_sets(), 1):
        monkeypatch.setenv("STANCHION_CPU_ISA", name)
        rig = Rig(load_kernels(), op, *inputs, threads=threads)
        results.append(rig.run())
        assert_array_equal(results[-1], results[0])
    wanted = formula(op, rig.source, *inputs)
    scale = np.abs(wanted).max(axis=1, keepdims=True)
    assert_allclose(results[0] / scale, wanted / scale, atol=2e-5)


@each_case
@pytest.mark.parametrize("seed", range(3))
def test_cuts_wrong_drafts_repeats_and_missing_pages_change_no_bit(
    kernels, op, formula, inputs, seed
):
    rig, rng = Rig(kernels, op, *inputs), random.Random(seed)
    solo, (group,), done, missing = rig.run(), rig.groups, 0, 0
    rig.spoil_cache()
    while done < LENGTH:
        count = min(LENGTH - done, rng.choice([1, 1, 3, 16, 70]) if done else 70)
        drafts = min(LENGTH - done - count, rng.choice([0, 4]))
        span, first = rig.span(done, done + count + drafts), group.first_page(done)
        unneeded = range(-(-done // 16), group.first_page(done + count))
        table = [NO_PAGE if i in unneeded else page for i, page in enumerate(span.tables[0], first)]
        missing += table.count(NO_PAGE)
        other = rig.span(0, rng.randint(1, 40), sequence=1)
        rows = np.vstack([rig.inputs[: other.end], rig.inputs[done : span.end]])
        rows[other.end + count :] = np.nan
        for _ in range(rng.choice([1, 2])):
            out = rig.run(other, replace(span, tables=[table]), inputs=rows)
        assert_array_equal(out[: other.end], solo[: other.end])
        assert_array_equal(out[other.end :][:count], solo[done : done + count])
        done += count
    assert missing


@pytest.mark.parametrize("name", ["conv 4", "delta"])
@pytest.mark.parametrize("start", [16, 20])
def test_a_span_without_the_page_that_it_starts_from_is_refused(kernels, name, start):
    op, _, inputs = CASES[name]
    rig = Rig(kernels, op, *inputs)
    span = rig.span(start, 40)
    span.tables[0][0] = NO_PAGE
    with pytest.raises(ValueError, match="outside the cache"):
        rig.run(span)
