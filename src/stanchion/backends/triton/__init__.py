"""The kernels in Triton, for NVIDIA GPUs from Ampere on."""
