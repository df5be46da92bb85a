import pytest
import torch

from stanchion.backends.torch.kernels import TorchKernels
from stanchion.backends.triton.kernels import TritonKernels


@pytest.fixture(params=[TorchKernels, TritonKernels], ids=["torch", "triton"])
def kernels(request):
    torch.manual_seed(0)
    return request.param(torch.device("cpu"), torch.float32)
