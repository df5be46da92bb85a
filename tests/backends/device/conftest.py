import os

# Triton reads this when it is imported, and again for each kernel that is defined.
os.environ["TRITON_INTERPRET"] = "1"

import functools

import pytest
import torch

from stanchion.ops.torch.kernels import TorchKernels
from stanchion.ops.triton.kernels import TritonKernels
from tests.support.families import make_family


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    return functools.cache(lambda name: make_family(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(params=[TorchKernels, TritonKernels], ids=["torch", "triton"])
def kernels(request):
    torch.manual_seed(0)
    return request.param(torch.device("cpu"), torch.float32)
