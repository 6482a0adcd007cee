"""Inference with int8 weights, which reads a quarter of the bytes for each token.

A few outliers would make a row's quantization step coarse. Weights and inputs are therefore both multiplied by a
Hadamard matrix H, which spreads each outlier over a block of columns: `x Wᵀ = (x H)(W H)ᵀ / BLOCK_SIZE`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from .kernels_linear import MIN_KERNEL_WEIGHT_SIZE, has_onednn, iter_linear_layers, linear
from .kernels_ops import is_tracing

BLOCK_SIZE = 128  # a power of 2; a larger block has a smaller error and a slower rotation
# Within both limits, memory bandwidth is the bottleneck, and the kernel that reads unquantized inputs is used.
MAX_WEIGHT_ONLY_ROWS = 48
MAX_WEIGHT_ONLY_BATCH_SIZE = 4  # not in rows, so that one short prompt does not wait for the codes to be prepacked
INPUT_ZERO_POINT = 128  # oneDNN is fast only on unsigned inputs
HAS_OPERATORS = hasattr(torch, "_weight_int8pack_mm") and hasattr(torch.ops.onednn, "qlinear_pointwise")

_prepacked_codes = WeakTensorKeyDictionary()  # not module attributes, since oneDNN's tensors cannot be copied


class Int8Linear(nn.Module):
    """`x Wᵀ + b`, with `W H / BLOCK_SIZE ≈ diag(scales) · codes` and codes from -127 to 127."""

    codes: Tensor  # (outputs, inputs rounded up to a multiple of BLOCK_SIZE)
    scales: Tensor  # (outputs,)
    hadamard: Tensor  # (BLOCK_SIZE, BLOCK_SIZE), symmetric, in int8
    hadamard_scales: Tensor  # (BLOCK_SIZE,), all 1

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.bias = len(weight), bias
        self.register_buffer("hadamard", build_hadamard_matrix(BLOCK_SIZE).to(weight.device))
        self.register_buffer("hadamard_scales", weight.new_ones(BLOCK_SIZE, dtype=torch.bfloat16))
        codes, scales = quantize_weight(self.rotate_rows(weight))
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales / BLOCK_SIZE)

    def rotate_rows(self, inputs: Tensor, can_use_kernel: bool = False) -> Tensor:
        """`x H`, from (..., inputs) to a matrix as wide as `codes`."""
        if padding := -inputs.shape[-1] % BLOCK_SIZE:
            inputs = F.pad(inputs, (0, padding))
        blocks = inputs.reshape(-1, BLOCK_SIZE)
        if can_use_kernel and blocks.shape[0] <= MAX_WEIGHT_ONLY_ROWS:  # a bf16 product has three times the overhead
            blocks = multiply_weight_only(blocks, self.hadamard, self.hadamard_scales)
        else:
            blocks = blocks @ self.hadamard.to(blocks.dtype)
        return blocks.view(-1, inputs.shape[-1])

    def forward(self, inputs: Tensor) -> Tensor:
        # Both kernels are private CPU operators, which have no gradients.
        is_inference = not (inputs.requires_grad or is_tracing())
        can_use_kernel = HAS_OPERATORS and inputs.is_cpu and is_inference and inputs.numel() > 0
        rows = self.rotate_rows(inputs, can_use_kernel)
        is_weight_only = can_use_kernel and rows.shape[0] <= MAX_WEIGHT_ONLY_ROWS
        is_compute_bound = can_use_kernel and (not is_weight_only or inputs.shape[0] > MAX_WEIGHT_ONLY_BATCH_SIZE)
        # Every x86 processor with bf16 instructions has VNNI, without which oneDNN's int8 sums saturate at 16 bits.
        if is_compute_bound and inputs.dtype == torch.bfloat16 and has_onednn(torch.bfloat16):
            outputs = multiply_quantized_rows(rows, self.codes, self.scales)
        elif is_weight_only:
            outputs = multiply_weight_only(rows, self.codes, self.scales)
        else:
            outputs = linear(rows, self.codes.to(rows.dtype)).mul_(self.scales)
        outputs = outputs.to(inputs.dtype).view(*inputs.shape[:-1], self.out_features)
        return outputs if (bias := self.bias) is None else outputs.add_(bias)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError('A model with precision="int8" cannot be saved. Load it again with precision="fp32".')


@torch.no_grad()
def quantize_model(model: nn.Module) -> None:
    """Replace the model's large linear layers with `Int8Linear`, in place."""
    for name, module, weight in iter_linear_layers(model):
        if weight.numel() >= MIN_KERNEL_WEIGHT_SIZE:
            model.set_submodule(name, Int8Linear(weight, module.bias))
    model.requires_grad_(False)


def build_hadamard_matrix(size: int) -> Tensor:
    """Sylvester's construction: entries are ±1, and `H Hᵀ = size · I`."""
    matrix = torch.ones(1, 1, dtype=torch.int8)
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix


def compute_row_maxima(matrix: Tensor) -> Tensor:
    """(rows, 1): each row's largest magnitude, which is positive so that it can be a divisor."""
    return matrix.abs().amax(dim=1, keepdim=True).clamp_(min=1e-12)


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 codes and a bf16 scale for each row, with `weight ≈ diag(scales) · codes`."""
    scales = (compute_row_maxima(weight) / 127).bfloat16()
    codes = weight.to(torch.float32, copy=True).div_(scales).round_().clamp_(-127, 127).to(torch.int8)
    return codes.contiguous(), scales.flatten()


def multiply_weight_only(rows: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """`rows @ codes.T * scales` in bf16, the only dtype in which the kernel is fast."""
    return torch._weight_int8pack_mm(rows.bfloat16().contiguous(), codes, scales.bfloat16())


def multiply_quantized_rows(rows: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """`rows @ codes.T * scales` in integers. Each row has its own scale, so it does not depend on the other rows."""
    if (weight := _prepacked_codes.get(codes)) is None:
        zero_points = codes.new_zeros(1, dtype=torch.long)
        weight = _prepacked_codes[codes] = torch.ops.onednn.qlinear_prepack(codes, None), scales.float(), zero_points
    maxima = compute_row_maxima(rows)
    # The cast to uint8 truncates, so adding 0.5 rounds.
    row_codes = rows.to(torch.float32, copy=True).mul_(127 / maxima.float()).add_(INPUT_ZERO_POINT + 0.5).byte()
    outputs = torch.ops.onednn.qlinear_pointwise.default(
        row_codes, 1 / 127, INPUT_ZERO_POINT, *weight, None, 1.0, 0, rows.dtype, "none", [], ""
    )
    return outputs.mul_(maxima)
