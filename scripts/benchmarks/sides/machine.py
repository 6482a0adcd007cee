"""The most that PyTorch gets out of the machine: matrix products, and reading memory."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from ..worker import Timer

ROWS, INNER, COLUMNS = 1024, 768, 3072  # GPT-1's feed-forward product


def _probe(kind: str, device: str, numbers: int) -> Callable[[], object]:
    if kind == "memory":
        return partial(torch.mv, torch.ones(numbers // 1024, 1024, device=device), torch.ones(1024, device=device))
    if kind == "memory, summed":
        return torch.ones(numbers, device=device).sum
    inputs, weight = torch.randn(ROWS, INNER, device=device), torch.randn(COLUMNS, INNER, device=device)
    if kind == "int8":
        return partial(torch._int_mm, (30 * inputs).to(torch.int8), (30 * weight).to(torch.int8).T)
    if kind == "fp32, as a convolution":  # which reaches oneDNN
        image = inputs[None, :, None].permute(0, 3, 1, 2)
        return partial(F.conv2d, image, weight[:, :, None, None].to(memory_format=torch.channels_last))
    dtype = torch.bfloat16 if kind == "bf16" else torch.float32
    return partial(F.linear, inputs.to(dtype), weight.to(dtype))


def probe(timer: Timer, kind: str, numbers: int, calls: int, repeats: int) -> None:
    workload = _probe(kind, timer.device, numbers)
    workload()
    timer.pause()
    for _ in range(repeats):
        for _ in range(calls):
            workload()
        timer.lap()
