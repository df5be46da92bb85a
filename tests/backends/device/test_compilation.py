import json
import os
import subprocess
import sys

import pytest

from tests.backends.device.ahead_of_time import CHIPS
from tests.backends.device.machine_code import hazards
from tests.backends.device.support import KERNELS
from tests.support.server import ROOT

OLDEST_TRITON = ROOT / "build/triton-oldest"  # `make test` installs it
ON_TENSOR_CORES = "--kernel", "_multiply", "_attend", "_score_keys"


def compile_for(capability, *flags, **environment):
    """In a process of its own, since it needs a Triton that does not interpret."""
    command = sys.executable, "-m", "tests.backends.device.ahead_of_time", str(capability), *flags
    environment = os.environ | {"TRITON_INTERPRET": "0"} | environment
    lines = subprocess.check_output(command, cwd=ROOT, env=environment).splitlines()
    compiled = list(map(json.loads, lines))
    for kernel in compiled:
        assert kernel["shared_memory"] <= CHIPS[capability].shared_memory, kernel
        assert kernel["hot_spills"] == kernel["hazards"] == 0, kernel
        assert bool(kernel["tensor_cores"]) == (kernel["kernel"] in ON_TENSOR_CORES), kernel
    # One instruction for every row count, or a row's bits could depend on its batch.
    instruction = {90: "wgmma", 100: "tcgen05"}.get(capability, "mma")
    assert all(kernel["tensor_cores"] == [instruction] for kernel in named("_multiply", compiled))
    assert all(kernel["copies_async"] for kernel in named("_multiply", compiled))
    assert capability >= 89 or not any(kernel["converts_fp8"] for kernel in compiled)
    for kernel in named("_multiply", compiled):
        assert kernel["multiplies_fp8"] == (kernel["KIND"] == "fp8" and capability >= 89), kernel
    return compiled


def named(name, compiled):
    return [kernel for kernel in compiled if kernel["kernel"] == name]


@pytest.mark.parametrize("is_oldest", [False, True], ids=["installed", "oldest"])
def test_every_kernel_compiles_and_fits_on_hopper_with_no_register_race(is_oldest):
    if is_oldest and not OLDEST_TRITON.exists():
        pytest.skip("build/triton-oldest is not installed")
    compiled = compile_for(90, **{"PYTHONPATH": str(OLDEST_TRITON)} if is_oldest else {})
    assert not is_oldest or all(kernel["triton"].startswith("3.6.") for kernel in compiled)
    assert {kernel["kernel"] for kernel in compiled} == KERNELS
    kinds = {kernel["KIND"] for kernel in named("_multiply", compiled)}
    assert kinds == {"float", "int8", "int4", "fp8", "fp4"}
    assert all(kernel["blocks_ahead"] >= 2 for kernel in named("_attend", compiled))
    for kernel in named("_attend", compiled):  # a block that every row sees whole skips its mask
        assert kernel["masked_scores"] > kernel["always_masked_scores"] == 0, kernel
    assert any(kernel["converts_fp8"] for kernel in named("_attend", compiled))
    latent = [kernel for kernel in named("_attend", compiled) if kernel["KEY_SIZE"] == 576]
    assert [kernel["tensor_cores"] for kernel in latent] == [["wgmma"]] * 2


@pytest.mark.parametrize(
    "capability, models",
    [
        (80, ["Qwen3-32B-W8A8", "Nemotron-3-Nano-NVFP4"]),
        (89, ["DeepSeek-V3.2", "Gemma-4-26B"]),  # the largest tiles, in the least shared memory
        (100, ["Qwen2.5-7B", "DeepSeek-V3.2"]),
    ],
)
def test_what_differs_by_chip_compiles_and_fits(capability, models):
    assert named("_attend", compile_for(capability, *ON_TENSOR_CORES, "--model", *models))


@pytest.mark.parametrize("left_in_flight, count", [(1, 1), (0, 0)])
def test_a_write_to_an_operand_before_its_wait_counts_as_a_race(left_in_flight, count):
    loop = [
        "F2FP.BF16.F32.PACK_AB R41, R3, R2",
        "HGMMA.64x16x16.F32.BF16 R24, R40, gdesc[UR4], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, {left_in_flight:#x}",
    ]
    assert len(hazards(loop)) == count
