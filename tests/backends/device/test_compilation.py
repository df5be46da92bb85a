import json
import os
import subprocess
import sys

import pytest

from tests.backends.device.ahead_of_time import CHIPS
from tests.backends.device.machine_code import hazards, tensor_memory_hazards
from tests.backends.device.support import KERNELS
from tests.support.server import ROOT

OLDEST_TRITON = ROOT / "build/triton-oldest"  # `make test` installs it
ON_TENSOR_CORES = "--kernel", "_multiply", "_attend", "_score_keys"


def compile_for(capability, is_oldest, *flags):
    """In a process of its own, since it needs a Triton that does not interpret."""
    if is_oldest and not OLDEST_TRITON.exists():
        pytest.skip("build/triton-oldest is not installed")
    command = sys.executable, "-m", "tests.backends.device.ahead_of_time", str(capability), *flags
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    environment |= {"PYTHONPATH": str(OLDEST_TRITON)} if is_oldest else {}
    lines = subprocess.check_output(command, cwd=ROOT, env=environment).splitlines()
    compiled = list(map(json.loads, lines))
    assert not is_oldest or all(kernel["triton"].startswith("3.6.") for kernel in compiled)
    for kernel in compiled:
        assert kernel["shared_memory"] <= CHIPS[capability].shared_memory, kernel
        assert kernel["tensor_memory"] <= 512, kernel
        assert kernel["hot_spills"] == kernel["hazards"] == 0, kernel
        assert bool(kernel["tensor_cores"]) == (kernel["kernel"] in ON_TENSOR_CORES), kernel
    # One instruction for every row count, or a row's bits could depend on its batch.
    instruction = {90: "wgmma", 100: "tcgen05"}.get(capability, "mma")
    assert all(kernel["tensor_cores"] == [instruction] for kernel in named("_multiply", compiled))
    assert all(kernel["copies_async"] for kernel in named("_multiply", compiled))
    assert capability >= 89 or not any(kernel["converts_fp8"] for kernel in compiled)
    for kernel in named("_multiply", compiled):
        assert kernel["multiplies_fp8"] == (kernel["KIND"] == "fp8" and capability >= 89), kernel
        if kernel["multiplies_fp8"] and kernel["HEIGHT"] >= 64:  # the threads share out its scales
            assert kernel["narrow_copies"] <= 5, kernel
    for kernel in named("_attend", compiled):
        assert kernel["KEY_SIZE"] != 576 or kernel["tensor_cores"] == [instruction], kernel
    return compiled


def named(name, compiled):
    return [kernel for kernel in compiled if kernel["kernel"] == name]


@pytest.mark.parametrize("is_oldest", [False, True], ids=["installed", "oldest"])
def test_every_kernel_compiles_and_fits_on_hopper_with_no_register_race(is_oldest):
    compiled = compile_for(90, is_oldest)
    assert {kernel["kernel"] for kernel in compiled} == KERNELS
    kinds = {kernel["KIND"] for kernel in named("_multiply", compiled)}
    assert kinds == {"float", "int8", "int4", "fp8", "fp4"}
    assert all(kernel["blocks_ahead"] >= 2 for kernel in named("_attend", compiled))
    for kernel in named("_attend", compiled):  # a block that every row sees whole skips its mask
        assert kernel["masked_scores"] > kernel["always_masked_scores"] == 0, kernel
    assert any(kernel["converts_fp8"] for kernel in named("_attend", compiled))
    assert sum(kernel["KEY_SIZE"] == 576 for kernel in named("_attend", compiled)) == 2


@pytest.mark.parametrize(
    "capability, is_oldest, models",
    [
        (80, False, ["Qwen3-32B-W8A8", "Nemotron-3-Nano-NVFP4"]),
        # The largest tiles, in the least shared memory.
        (89, False, ["DeepSeek-V3.2", "Gemma-4-26B"]),
        (100, False, ["Qwen2.5-7B", "DeepSeek-V3.2"]),
        (100, True, ["DeepSeek-V3.2"]),
    ],
)
def test_what_differs_by_chip_compiles_and_fits(capability, is_oldest, models):
    compiled = compile_for(capability, is_oldest, *ON_TENSOR_CORES, "--model", *models)
    assert named("_attend", compiled)


@pytest.mark.parametrize("left_in_flight, count", [(1, 1), (0, 0)])
def test_a_write_to_an_operand_before_its_wait_counts_as_a_race(left_in_flight, count):
    loop = [
        "F2FP.BF16.F32.PACK_AB R41, R3, R2",
        "HGMMA.64x16x16.F32.BF16 R24, R40, gdesc[UR4], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, {left_in_flight:#x}",
    ]
    assert len(hazards(loop)) == count


@pytest.mark.parametrize("between, count", [("", 1), ("bar.sync 0;", 0), ("bra.uni $L__BB0_2;", 0)])
def test_a_product_that_the_next_turn_starts_over_unread_sums_counts_as_a_race(between, count):
    loop = ["$L__BB0_1:", "tcgen05.mma;", "tcgen05.ld;", between, "@%p1 bra $L__BB0_1;"]
    assert len(tensor_memory_hazards("\n".join([*loop, "$L__BB0_2:"]))) == count
