"""The kernels in plain PyTorch, for any device that it supports."""
