"""How many programs a decode launches, at a real model's widths."""

import math
from unittest import mock

import torch
from triton.runtime.interpreter import InterpretedFunction

from benchmarks.gpu_shapes import R1
from stanchion.backends.triton.kernels import TritonKernels
from stanchion.checkpoint.matrices import Format
from stanchion.models import build_model
from stanchion.parallel.program import rank_program
from stanchion.types.worker import Grid, Rank
from tests.backends.device.ahead_of_time import CHIPS, NoWeights
from tests.backends.device.meta import META, on_meta_device, span_on_first_pages


def test_one_row_of_r1_on_eight_ranks_spreads_its_narrow_matmuls(monkeypatch):
    programs = {}

    def note_launch(kernel, *_, grid, **named):
        if kernel.__name__ == "_multiply":
            programs[named["STORED"], named["INPUTS"], named["pairs"] is not None] = math.prod(grid)

    monkeypatch.setattr(InterpretedFunction, "run", note_launch)
    program = rank_program(build_model(R1), Rank(Grid(8, 1)), mock.Mock())
    kernels, source = TritonKernels(META, torch.float16, CHIPS[90]), NoWeights(Format("fp8", 128))
    passes = on_meta_device(program, source, kernels, 16, torch.float16)
    passes.forward([span_on_first_pages(passes.cache, 0, 1)])
    query, shared, routed = (1536, 7168, False), (512, 7168, False), (512, 7168, True)
    assert [programs[each] for each in (query, shared, routed)] == [192, 32, 256]
