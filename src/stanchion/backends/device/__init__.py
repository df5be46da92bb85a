"""All that the back ends on PyTorch tensors share: everything but their kernels."""
