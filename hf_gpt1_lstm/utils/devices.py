"""The device, its precision, and the CPU's memory allocator."""

import ctypes
import os
import platform

import torch

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.models.kernels_linear import has_onednn
from hf_gpt1_lstm.utils.messages import format_count


def select_device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name in (None, "auto"):
        return accelerator or torch.device("cpu")
    available = ["cpu"]
    if accelerator is not None:
        available += [accelerator.type, *(f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count()))]
    if str(name) not in available:
        raise InputError(f"device={name!r} is not available. Choose from: {', '.join(available)}.")
    return torch.device(name)


def has_fast_bf16(device: torch.device) -> bool:
    """Without instructions for it, bf16 is emulated and far slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and has_onednn(torch.bfloat16)


def should_use_bf16(precision: str, device: torch.device) -> bool:
    return precision == "bf16" or (precision == "auto" and has_fast_bf16(device))


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')}, {format_count(threads, 'threads')}"
    return device.type


HEAP_PADDING_BYTES = 512 << 20  # address space only, until it is used
# glibc's environment variable -> its `mallopt` parameter (from malloc.h) and value
MALLOC_OPTIONS = {
    "MALLOC_TRIM_THRESHOLD_": (-1, -1),  # never shrink the heap
    # glibc's maximum. Larger blocks of varying sizes would fragment the heap without bound, so they may use its
    # padding but never extend it.
    "MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20),
    "MALLOC_TOP_PAD_": (-2, HEAP_PADDING_BYTES),
}
HUGE_PAGES_VARIABLE = "THP_MEM_ALLOC_ENABLE"  # PyTorch reads it when it allocates the first tensor
# What `tune_allocator` sets, as the environment of another process. A large number replaces -1 there.
ALLOCATOR_ENVIRONMENT = {name: str(value if value > 0 else 1 << 40) for name, (_, value) in MALLOC_OPTIONS.items()}
ALLOCATOR_ENVIRONMENT[HUGE_PAGES_VARIABLE] = "1"


def tune_allocator() -> None:
    """Tune this process for large tensors, except where the user's environment configures the allocator."""
    os.environ.setdefault(HUGE_PAGES_VARIABLE, "1")
    if platform.libc_ver()[0] == "glibc" and not os.environ.keys() & {*MALLOC_OPTIONS, "GLIBC_TUNABLES"}:
        for parameter, value in MALLOC_OPTIONS.values():
            ctypes.CDLL(None).mallopt(parameter, value)


def release_free_memory() -> None:
    """Return free pages to the system. Batches of varying sizes fragment the heap over a long run."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(HEAP_PADDING_BYTES)
