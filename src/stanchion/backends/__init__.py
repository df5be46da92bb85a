"""What executes a model's ops: C++ kernels on the CPU, and Triton or PyTorch on a device."""
