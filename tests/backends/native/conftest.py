import pytest

from stanchion.backends.native.kernels import instruction_sets, load_kernels


@pytest.fixture(params=instruction_sets())
def kernels(request, monkeypatch):
    """Each build that this processor can run."""
    monkeypatch.setenv("STANCHION_CPU_ISA", request.param)
    return load_kernels()
