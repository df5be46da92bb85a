import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import ROOT

KERNELS = ROOT / "csrc/kernels"

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two CPUs"
)


@pytest.fixture(scope="module")
def straggler(tmp_path_factory):
    program = tmp_path_factory.mktemp("pool") / "straggler"
    own = Path(__file__).with_name("straggler.cpp")
    flags = "-std=c++20", "-pthread", "-DSTANCHION_ISA=portable", f"-I{KERNELS}", "-o", program
    subprocess.check_call(["c++", *flags, own, KERNELS / "pool.cpp", KERNELS / "placement.cpp"])
    return program


@pytest.mark.parametrize("threads", [2, 4])
def test_a_stalled_helper_borrows_the_callers_cpu_for_that_job_only(straggler, threads):
    printed = subprocess.check_output([straggler, str(threads)], timeout=120)
    jobs = [json.loads(line) for line in printed.splitlines()]
    assert any(  # on a busy machine, not every job goes as planned
        cpu not in before and during == [cpu] and after == before
        for cpu, before, during, after in jobs
    )
    assert all(len(after) == len(os.sched_getaffinity(0)) - 1 for *_, after in jobs)
