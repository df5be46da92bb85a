import subprocess
import sys

from tests.support.server import ROOT

# What a bare GPU machine lacks.
SCRIPT = """
import runpy, sys
for name in ("fastapi", "llguidance", "msgspec", "stanchion.ops.native"):
    sys.modules[name] = None
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def test_the_gpu_benchmark_runs_to_its_end_at_a_tiny_size():
    command = sys.executable, "-c", SCRIPT, "--smoke"
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert sum(line.startswith("ok") for line in lines) == 5
    assert lines[-1].startswith("0 checks failed")
