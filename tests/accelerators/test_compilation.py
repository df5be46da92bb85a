import json
import os
import subprocess
import sys

import pytest

from tests.accelerators.ahead_of_time import CHIPS
from tests.support.server import ROOT

KERNELS = {
    *("_embed", "_normalise", "_multiply", "_add_segments", "_prepare", "_attend"),
    *("_merge_partials", "_route", "_sort_pairs", "_mix", "_pick"),
}


@pytest.fixture(scope="module")
def compilers():
    """One for each chip, side by side. They need a Triton that does not interpret."""
    command = sys.executable, "-m", "tests.accelerators.ahead_of_time"
    options = {"cwd": ROOT, "env": os.environ | {"TRITON_INTERPRET": "0"}, "text": True}
    started = {
        n: subprocess.Popen([*command, str(n)], stdout=subprocess.PIPE, **options) for n in CHIPS
    }
    yield started
    for process in started.values():
        process.kill()
        process.communicate()


@pytest.mark.parametrize("capability", CHIPS)
def test_every_kernel_compiles_and_fits_at_the_real_shapes(compilers, capability):
    compiled = [json.loads(line) for line in compilers[capability].stdout]
    assert compilers[capability].wait() == 0
    assert {kernel["kernel"] for kernel in compiled} == KERNELS
    matmuls = [kernel for kernel in compiled if kernel["kernel"] == "_multiply"]
    assert {kernel["KIND"].split()[0] for kernel in matmuls} == {"float", "int8", "int4", "fp8"}
    for kernel in compiled:
        assert kernel["shared_memory"] <= CHIPS[capability].shared_memory, kernel
        assert kernel["hot_spills"] == 0, kernel
        if kernel["kernel"] in ("_multiply", "_attend"):
            assert kernel["tensor_cores"] and kernel["copies_ahead"], kernel
    # One instruction for every row count, or a row's bits could depend on its batch.
    instruction = "wgmma" if capability == 90 else "mma"
    assert all(kernel["tensor_cores"] == [instruction] for kernel in matmuls)
    assert any(kernel["converts_fp8"] for kernel in matmuls) == (capability >= 89)
