"""PyTorch's recurrent layers behind one signature. B: batch, L: length, H: hidden size."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .kernels_linear import has_onednn, is_unwrapped_module
from .kernels_ops import dropout, is_tracing, sample_dropout_mask

# Maps inputs (B, L, D) and a state, or None for zeros, to outputs (B, L, H) and the next state.
# A state is (2, B, H) for an LSTM's h and c, and (1, B, H) for the other cells' h.
LayerFunction = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]
LAYER_CLASSES = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}
LSTM_WEIGHT_NAMES = "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"
MAX_LSTM_CELL_BATCH_SIZE = 8


def build_recurrent_layers(cell: str, input_sizes: list[int], hidden_size: int) -> nn.ModuleList:
    """One single-layer, unidirectional module for each of `input_sizes`."""
    return nn.ModuleList(LAYER_CLASSES[cell](size, hidden_size, batch_first=True) for size in input_sizes)


def run_layer(
    layer: nn.Module, inputs: Tensor, state: Tensor | None, overrides: dict[str, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Call `layer` as a `LayerFunction`, with the weights in `overrides` replacing its parameters."""
    # ONNX has recurrent operators, which its exporter derives from the layers.
    if torch.compiler.is_exporting() and isinstance(layer, nn.RNNBase) and not torch.onnx.is_in_onnx_export():
        return _scan_layer(layer, inputs, state, overrides or {})
    base_layer = get_base_layer(layer)
    is_lstm, is_cpu_autocast = isinstance(base_layer, nn.LSTM), inputs.is_cpu and torch.is_autocast_enabled("cpu")
    if is_lstm and is_cpu_autocast and not has_onednn(torch.get_autocast_dtype("cpu")):
        # oneDNN has no LSTM in this dtype on this processor, or only a slow one.
        with torch.autocast("cpu", enabled=False):
            return run_layer(layer, inputs.to(base_layer.bias_ih_l0.dtype), state, overrides)
    if inputs.is_cuda:
        inputs = inputs.to(base_layer.bias_ih_l0.dtype)
    initial_state: Any = None if state is None else state.to(inputs.dtype).contiguous()
    if state is not None and not (overrides or is_cpu_autocast) and _can_use_lstm_cell(layer, inputs):
        weights = (getattr(layer, name) for name in LSTM_WEIGHT_NAMES)
        state = torch.stack(torch.lstm_cell(inputs[:, 0], initial_state.unbind(), *weights))
        return state[0, :, None], state
    arguments = inputs, initial_state.split(1) if is_lstm and state is not None else initial_state
    with _use_cudnn_precision() if inputs.is_cuda else nullcontext():
        outputs, next_state = (
            torch.func.functional_call(layer, overrides, arguments) if overrides else layer(*arguments)
        )
    return outputs, torch.cat(next_state) if is_lstm else next_state


def _scan_layer(
    layer: nn.RNNBase, inputs: Tensor, state: Tensor | None, overrides: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """`run_layer` as a loop operator. `torch.export` unrolls the layer itself, which fixes the length."""
    from torch._higher_order_ops import scan

    is_lstm = isinstance(layer, nn.LSTM)
    cell = torch.lstm_cell if is_lstm else torch.gru_cell if isinstance(layer, nn.GRU) else torch.rnn_tanh_cell
    weights = [overrides.get(name, getattr(layer, name)).clone() for name in LSTM_WEIGHT_NAMES]  # it forbids aliases

    def run_step(state: Tensor, step_inputs: Tensor) -> tuple[Tensor, Tensor]:
        parts: Any = cell(step_inputs, state.unbind() if is_lstm else state[0], *weights)  # type: ignore[arg-type]
        next_state = torch.stack(parts if is_lstm else [parts])
        return next_state, next_state[0].clone()

    state = inputs.new_zeros(1 + is_lstm, inputs.shape[0], layer.hidden_size) if state is None else state
    state, outputs = scan(run_step, state.to(inputs.dtype).contiguous(), inputs.transpose(0, 1))
    return outputs.transpose(0, 1), state


def run_layer_in_order(
    layer: LayerFunction, inputs: Tensor, state: Tensor | None, token_mask: Tensor, reverse: bool = False
) -> Tensor:
    """The outputs (B, L, H) of reading each row's tokens before its padding, so that none depends on padding.

    PyTorch's packed sequences would do the same, but do not use the CPU's fused kernel.
    """
    batch_size, length = inputs.shape[:2]
    positions = torch.arange(length, device=inputs.device)
    order = torch.where(token_mask, -positions if reverse else positions, length).argsort(dim=1)
    flat_indices = (order + length * torch.arange(batch_size, device=inputs.device)[:, None]).flatten()
    outputs, _ = layer(inputs.flatten(0, 1).index_select(0, flat_indices).unflatten(0, (batch_size, length)), state)
    return outputs.flatten(0, 1).index_select(0, flat_indices.argsort()).unflatten(0, (batch_size, length))


def apply_weight_dropout(layer: nn.Module, p: float) -> LayerFunction:
    """`layer` with dropout on its hidden-to-hidden weights. One mask serves the batch, so the fused kernel applies."""
    if not p:
        return partial(run_layer, layer)
    weight = get_base_layer(layer).weight_hh_l0
    if isinstance(layer, nn.RNNBase):
        return partial(run_layer, layer, overrides={"weight_hh_l0": dropout(weight, p, training=True)})
    return partial(_run_peft_layer, layer, sample_dropout_mask(weight.shape, p, weight))


def get_base_layer(layer: Any) -> Any:
    """The PyTorch layer, without any PEFT wrappers."""
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer


def _run_peft_layer(layer: nn.Module, mask: Tensor, inputs: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """PEFT adapts `weight_hh_l0` only during the call, so a pre-hook applies the dropout mask."""

    def apply_mask(base_layer: Any, arguments: Any) -> None:
        base_layer._update_flat_weights()
        base_layer._flat_weights[1] = base_layer.weight_hh_l0 * mask  # the list that the fused kernel reads

    base_layer = get_base_layer(layer)
    try:
        with base_layer.register_forward_pre_hook(apply_mask):
            return run_layer(layer, inputs, state)
    finally:
        base_layer._flat_weights[1] = base_layer.weight_hh_l0


def _can_use_lstm_cell(layer: nn.Module, inputs: Tensor) -> bool:
    """oneDNN's LSTM reorders its weights in every call, which takes several times as long as one decoding step."""
    if not inputs.is_cpu or is_tracing() or torch.is_grad_enabled():
        return False
    is_small_step = inputs.shape[1] == 1 and len(inputs) <= MAX_LSTM_CELL_BATCH_SIZE
    return is_small_step and is_unwrapped_module(layer, (nn.LSTM,)) and hasattr(torch, "lstm_cell")


@contextmanager
def _use_cudnn_precision() -> Iterator[None]:
    """Run fp32 exactly, and autocast in TF32.

    By default cuDNN rounds fp32 to TF32, and autocast may give it fp16, which underflows without a loss scale.
    """
    settings: Any = torch.backends.cudnn.rnn
    previous_precision = settings.fp32_precision
    settings.fp32_precision = "tf32" if torch.is_autocast_enabled("cuda") else "ieee"
    try:
        with torch.autocast("cuda", enabled=False):
            yield
    finally:
        settings.fp32_precision = previous_precision
