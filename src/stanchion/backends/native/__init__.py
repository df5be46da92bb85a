"""The CPU back end, on the C++ kernels in csrc/."""
