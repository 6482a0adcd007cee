"""The gates of PyTorch's recurrent layers, which its fused kernels do not return. T: tokens, H: hidden size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def compute_gates(layer: Any, inputs: Tensor, outputs: Tensor) -> dict[str, Tensor]:
    """Each gate, (T, H), and an LSTM's cell state, by the equations in modeling_lstm.py. A plain RNN has none.

    `layer` mapped `inputs` to `outputs` from a zero state, so the `h` of every step is already known.
    """
    previous_states = F.pad(outputs[:-1].float(), (0, 0, 1, 0))
    input_weight, state_weight, input_bias, state_bias = (weight.float() for weight in layer.parameters())
    from_input = F.linear(inputs.float(), input_weight, input_bias)
    from_state = F.linear(previous_states, state_weight, state_bias)
    blocks = (from_input + from_state).split(layer.hidden_size, dim=1)
    if isinstance(layer, nn.GRU):
        reset, update = blocks[0].sigmoid(), blocks[1].sigmoid()
        candidate = torch.tanh(from_input.chunk(3, dim=1)[2] + reset * from_state.chunk(3, dim=1)[2])
        return {"reset_gate": reset, "update_gate": update, "candidate": candidate}
    if not isinstance(layer, nn.LSTM):
        return {}
    i, f, g, o = blocks[0].sigmoid(), blocks[1].sigmoid(), blocks[2].tanh(), blocks[3].sigmoid()
    cell_states = i * g
    for step in range(1, len(cell_states)):
        cell_states[step] += f[step] * cell_states[step - 1]
    return {"input_gate": i, "forget_gate": f, "output_gate": o, "candidate": g, "cell_state": cell_states}
