"""Linear layers that use oneDNN on x86 where it is faster, and `F.linear` elsewhere.

oneDNN reorders a weight matrix in every product, which dominates the time for a few rows. Inference therefore
reads prepacked copies of the weights, which are already in oneDNN's layout.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import MappingProxyType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import pytorch_utils

from .kernels_ops import is_tracing

MIN_KERNEL_WEIGHT_SIZE = 2**16  # elements; a smaller product is too fast for its kernel to matter
MIN_PREPACK_TOKENS = 1024  # for fewer tokens, validating the prepacked weights costs more than they save
ONEDNN_OPERATORS = ("_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported")

# The prepacked weights of the enclosing `use_prepacked_weights`, by `_get_weight_key`.
PREPACKED_WEIGHTS: ContextVar[Mapping[tuple, Tensor]] = ContextVar("prepacked_weights", default=MappingProxyType({}))
_prepack_cache: WeakKeyDictionary[nn.Module, tuple[Tensor, Tensor]] = WeakKeyDictionary()  # fingerprint, weight


class Linear(nn.Linear):
    """`nn.Linear`, computed by `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Conv1D(pytorch_utils.Conv1D):
    """A linear layer whose weight is stored as (inputs, outputs), as in the released checkpoint."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.T, self.bias)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    is_large = inputs.is_cpu and not is_tracing() and weight.numel() >= MIN_KERNEL_WEIGHT_SIZE and inputs.numel() > 0
    if is_large and inputs.dtype == weight.dtype and not torch.is_autocast_enabled("cpu"):
        if not torch.is_grad_enabled():
            prepacked_weight = PREPACKED_WEIGHTS.get().get(_get_weight_key(weight))
            if prepacked_weight is not None:
                return run_onednn_linear(inputs, prepacked_weight, bias)
        if inputs.dtype == torch.float32 and has_onednn(torch.float32) and _is_onednn_faster_than_blas():
            return _OneDNNLinear.apply(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


def is_unwrapped_module(module: nn.Module, module_classes: tuple[type, ...] = (Linear, nn.Linear)) -> bool:
    """Whether using the module's weights equals calling it: it has no adapter, hook or patched `forward`."""
    return type(module) in module_classes and not (
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or "forward" in vars(module)
    )


def iter_linear_layers(model: nn.Module) -> Iterator[tuple[str, Any, Tensor]]:
    """Each linear layer's name, its module, and its weight as (outputs, inputs)."""
    for name in [name for name, _ in model.named_modules()]:  # so that the caller may replace, and free, each layer
        module: Any = model.get_submodule(name)
        if type(module) in (nn.Linear, Linear, Conv1D):
            yield name, module, module.weight.detach().T if isinstance(module, Conv1D) else module.weight.detach()


def has_onednn(dtype: torch.dtype) -> bool:
    """Whether oneDNN is enabled, and multiplies `dtype` at full speed on this x86 processor."""
    return bool(torch.backends.mkldnn.enabled) and _is_onednn_supported(dtype)


@cache
def _is_onednn_supported(dtype: torch.dtype) -> bool:
    # A saved model's code may run under a later PyTorch that lacks these private operators.
    has_operators = all(hasattr(torch.ops.mkldnn, name) for name in ONEDNN_OPERATORS) and hasattr(torch, "_int_mm")
    capabilities: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    if not (has_operators and torch.backends.mkldnn.is_available() and capabilities.get("avx2")):
        return False
    has_bf16 = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    is_fast_bf16 = dtype == torch.bfloat16 and has_bf16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32 or bool(is_fast_bf16)


@cache
def _is_onednn_faster_than_blas() -> bool:
    # PyTorch sends fp32 products to MKL, which leaves an AMD core's AVX-512 unused. With AVX2 alone, MKL is faster.
    capabilities = torch.cpu.get_capabilities()
    return "AMD" in capabilities.get("cpu_name", "") and bool(capabilities.get("avx512_f"))


def round_up_row_count(row_count: int) -> int:
    """Add at most a sixteenth. oneDNN compiles and caches a kernel for each shape, so fewer shapes are faster."""
    return row_count + -row_count % min(64, 2 ** max(0, row_count.bit_length() - 5))


def run_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (weight.is_mkldnn or weight.T.is_contiguous()):
        weight = weight.contiguous()  # oneDNN reads a matrix or its transpose in place, and is very slow otherwise
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return run_onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        grad_inputs = linear(grad, weight.T) if ctx.needs_input_grad[0] else None
        grad, inputs = grad.reshape(-1, grad.shape[-1]), inputs.reshape(-1, inputs.shape[-1])
        grad_weight = None
        if ctx.needs_input_grad[1]:
            # In the weight's memory layout, which saves autograd a transposing copy.
            grad_weight = linear(grad.T, inputs.T) if weight.is_contiguous() else linear(inputs.T, grad.T).T
        return grad_inputs, grad_weight, grad.sum(0) if ctx.needs_input_grad[2] else None


@contextmanager
def use_prepacked_weights(model: nn.Module, token_count: int = MIN_PREPACK_TOKENS) -> Iterator[None]:
    """Make `linear` read prepacked weights. They are cached for the model's lifetime, and validated on entry."""
    prepacked_weights = dict(PREPACKED_WEIGHTS.get())
    if token_count >= MIN_PREPACK_TOKENS and not (model.training or is_tracing() or torch.is_autocast_enabled("cpu")):
        for _, module, weight in iter_linear_layers(model):
            if type(module) is nn.Linear or _get_weight_key(weight) in prepacked_weights:
                continue  # the module does not call `linear`, or an outer context has validated its weight
            is_cpu_parameter = type(module.weight) is nn.Parameter and weight.is_cpu
            if is_cpu_parameter and weight.numel() >= MIN_KERNEL_WEIGHT_SIZE and has_onednn(weight.dtype):
                prepacked_weights[_get_weight_key(weight)] = prepack_weight(module, weight)
    token = PREPACKED_WEIGHTS.set(prepacked_weights)
    try:
        yield
    finally:
        PREPACKED_WEIGHTS.reset(token)


def prepack_weight(module: nn.Module, weight: Tensor) -> Tensor:
    """A copy of `weight` in oneDNN's layout, cached for `module` until the weight changes."""
    fingerprint, cached = _compute_fingerprint(weight), _prepack_cache.get(module)
    if cached is None or cached[1].shape != weight.shape or not torch.equal(cached[0], fingerprint):
        cached = _prepack_cache[module] = fingerprint, torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    return cached[1]


def _get_weight_key(weight: Tensor) -> tuple:
    return weight.data_ptr(), weight.shape, weight.stride()


def _compute_fingerprint(weight: Tensor) -> Tensor:
    """The weight times a random vector. A version counter would miss an edit through `.data`, such as PEFT's merge."""
    if weight.dtype == torch.float32:
        return run_onednn_linear(_get_random_vector(weight.shape[1]), weight, None)
    # A product in bf16 would round small edits away, so this one multiplies the bytes as integers.
    rows = (weight.T if weight.T.is_contiguous() else weight).contiguous().view(torch.int8)
    return torch._int_mm((_get_random_vector(rows.shape[1]) * 125).to(torch.int8), rows.T)


@cache
def _get_random_vector(size: int) -> Tensor:
    return torch.rand(1, size, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu") + 0.01
