"""A server whose device breaks for good, as a GPU does, at a pass that starts with POISON."""

import sys

POISON = [300] * 5
COMMAND = (sys.executable, "-m", "tests.backends.device.broken_device")

if __name__ == "__main__" and sys.argv[1] == "worker":
    import torch

    from stanchion.backends.torch.kernels import TorchKernels
    from stanchion.worker import service

    def fault(*arguments):
        torch.cpu.synchronize = TorchKernels.norm = fault
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    def embed(self, tokens, table, sound=TorchKernels.embed):
        return fault() if tokens[: len(POISON)].tolist() == POISON else sound(self, tokens, table)

    TorchKernels.embed = embed
    service.main()
elif __name__ == "__main__":
    from stanchion.cli import main, serve
    from stanchion.cluster.process import WorkerProcess

    sys.exit(main.run(lambda: serve.main(sys.argv[2:], [WorkerProcess((*COMMAND, "worker"))])))
