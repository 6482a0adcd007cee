"""Each model as a function from named tensors to named tensors, which is what an ONNX file holds."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from hf_gpt1_lstm.models.cache_utils import RecurrentCache
from hf_gpt1_lstm.models.configuration_lstm import LSTMConfig
from hf_gpt1_lstm.models.modeling_heads import (
    CausalLMHead,
    MultipleChoiceHead,
    SequenceClassificationHead,
    TokenClassificationHead,
)

Shape = tuple[str | int, ...]  # a string names a dynamic axis
TOKEN_INPUTS = ("input_ids", "attention_mask")


class Graph(nn.Module):
    """A classifier. The inputs start with `TOKEN_INPUTS` and the outputs with the logits; the rest is state."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        if isinstance(model.config, LSTMConfig):
            self.model = deepcopy(model)
            if model.config.bidirectional:  # its rows of words are padded on the right, and it needs no final state
                for layers in (self.model.rnn.encoder.forward_layers, self.model.rnn.encoder.backward_layers):
                    _replace_layers(layers, model.config.cell, _SequenceLengths())
            else:
                self.model.rnn = OperatorBackbone(self.model.rnn)
        has_options = isinstance(model, MultipleChoiceHead)
        tokens: Shape = ("batch", "options", "length") if has_options else ("batch", "length")
        rows = tokens if isinstance(model, TokenClassificationHead) else ("batch",)
        self.inputs: dict[str, Shape] = dict.fromkeys(TOKEN_INPUTS, tokens)
        self.outputs: dict[str, Shape] = {"logits": (*rows, "options" if has_options else model.config.num_labels)}

    def forward(self, input_ids: Tensor, attention_mask: Tensor, state: list[Tensor]) -> list[Tensor]:
        return [self.model(input_ids, attention_mask, return_dict=True).logits]


class LanguageModelGraph(Graph):
    """The state goes in as `prefix.LAYER.PART`, and comes out as `present.LAYER.PART`."""

    def __init__(self, model: Any, prefix: str, parts: list[str], input_shape: Shape, output_shape: Shape) -> None:
        super().__init__(model)
        self.parts = parts
        names = [f"{layer}.{part}" for layer in range(model.config.num_hidden_layers) for part in parts]
        self.inputs["attention_mask"] = ("batch", "total_length")
        self.inputs |= {f"{prefix}.{name}": input_shape for name in names}
        self.outputs = {"logits": ("batch", "length", model.config.vocab_size)}
        self.outputs |= {f"present.{name}": output_shape for name in names}

    def split_by_layer(self, state: list[Tensor]) -> list[list[Tensor]]:
        return [state[start : start + len(self.parts)] for start in range(0, len(state), len(self.parts))]


class AttentionGraph(LanguageModelGraph):
    def __init__(self, model: Any) -> None:
        head_count, size = model.config.n_head, model.config.n_embd // model.config.n_head
        input_shape, output_shape = (("batch", head_count, length, size) for length in ("past_length", "total_length"))
        super().__init__(model, "past_key_values", ["key", "value"], input_shape, output_shape)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, state: list[Tensor]) -> list[Tensor]:
        cache: Any = DynamicCache(config=self.model.config)
        for layer, (keys, values) in zip(cache.layers, self.split_by_layer(state), strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        logits = self.model(input_ids, attention_mask, cache=cache, return_dict=True).logits
        return [logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))]


class RecurrentGraph(LanguageModelGraph):
    def __init__(self, model: Any) -> None:
        parts = ["hidden", "cell"] if model.config.cell == "lstm" else ["hidden"]
        shape = ("batch", model.config.hidden_size)
        super().__init__(model, "past_state", parts, shape, shape)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, state: list[Tensor]) -> list[Tensor]:
        cache = RecurrentCache([torch.stack(parts) for parts in self.split_by_layer(state)])
        new_token_mask = attention_mask[:, torch.arange(input_ids.shape[1]) - input_ids.shape[1]]
        logits = self.model(input_ids, new_token_mask, cache=cache, return_dict=True).logits
        return [logits, *(part for layer in cache.states for part in layer.unbind())]


def build_graph(model: Any) -> Graph:
    if not isinstance(model, CausalLMHead):
        return Graph(model).eval()
    return (RecurrentGraph if isinstance(model.config, LSTMConfig) else AttentionGraph)(model).eval()


def resolve_shape(shape: Shape, **sizes: int) -> list[int]:
    return [sizes[axis] if isinstance(axis, str) else axis for axis in shape]


def trace_graph(graph: Graph) -> Any:
    """The graph as an `onnx_ir.Model`."""
    from onnx_ir import Shape as OnnxShape
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    from hf_gpt1_lstm.exporters.onnx_operators import TRANSLATIONS

    # The exporter specializes an axis of size 1, and unifies axes of equal size.
    sizes = {"batch": 2, "options": 3, "length": 5, "past_length": 4, "total_length": 9}
    if isinstance(graph.model, SequenceClassificationHead):  # the number of chunks is also an axis
        sizes["length"] += 4 * (graph.model.get_chunk_length() or 0)
    examples = [
        torch.ones(resolve_shape(shape, **sizes), dtype=torch.long if name in TOKEN_INPUTS else torch.float32)
        for name, shape in graph.inputs.items()
    ]
    dynamic_axes = [
        {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(shape) if isinstance(size, str)}
        for shape in graph.inputs.values()
    ]
    program: Any = torch.onnx.export(
        graph,
        (*examples[:2], examples[2:]),
        dynamic_shapes=(*dynamic_axes[:2], dynamic_axes[2:]),
        input_names=list(graph.inputs),
        output_names=list(graph.outputs),
        opset_version=18,
        custom_translation_table=TRANSLATIONS,
        verbose=False,
    )
    model = program.model
    ClearMetadataAndDocStringPass()(model)  # each node has a stack trace, with local paths
    boundary_values = [*model.graph.inputs, *model.graph.outputs]
    for node in model.graph:
        for value in node.outputs:
            value.shape = None  # in the exporter's symbols; a runtime infers it again from the inputs
    for value, shape in zip(boundary_values, [*graph.inputs.values(), *graph.outputs.values()], strict=True):
        value.shape = OnnxShape(shape)
    return model


# Each cell's operator, the order of PyTorch's gates in ONNX, and the attributes that give PyTorch's equations.
OPERATORS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),  # i, f, g, o → i, o, f, g
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),  # r, z, n → z, r, n
    "rnn": ("RNN", [0], {}),
}


@dataclass
class _SequenceLengths:
    """Shared by the backbone and its layers, which receive no attention mask."""

    values: Any = None  # (B,), or None to read every position


class _OperatorLayer(nn.Module):
    """A `LayerFunction` with a PyTorch layer's weights. It can be traced, but computes nothing in PyTorch."""

    def __init__(self, layer: Any, cell: str, sequence_lengths: _SequenceLengths) -> None:
        super().__init__()
        self.operator, gates, attributes = OPERATORS[cell]
        self.attributes, self.sequence_lengths = attributes | {"hidden_size": layer.hidden_size}, sequence_lengths

        def reorder_gates(weight: Tensor) -> Tensor:
            return weight.detach().unflatten(0, (len(gates), -1))[gates].flatten(0, 1)[None]

        self.W = nn.Parameter(reorder_gates(layer.weight_ih_l0))
        self.R = nn.Parameter(reorder_gates(layer.weight_hh_l0))
        self.B = nn.Parameter(torch.cat([reorder_gates(layer.bias_ih_l0), reorder_gates(layer.bias_hh_l0)], dim=1))

    def forward(self, inputs: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        if state is None:
            state = inputs.new_zeros(2 if self.operator == "LSTM" else 1, inputs.shape[0], self.R.shape[-1])
        parts, lengths = state.split(1), self.sequence_lengths.values
        if lengths is None:
            lengths = torch.full(inputs.shape[:1], inputs.shape[1])
        outputs, *final_state = torch.onnx.ops.symbolic_multi_out(
            self.operator,
            [inputs.transpose(0, 1), self.W, self.R, self.B, lengths.clamp(min=1).int(), *parts],
            self.attributes,
            dtypes=[inputs.dtype] * (1 + len(parts)),
            shapes=[(inputs.shape[1], *parts[0].shape), *(part.shape for part in parts)],  # (L, 1, B, H), (1, B, H)
        )
        # A row of only padding keeps its state.
        return outputs[:, 0].transpose(0, 1), torch.where(lengths[:, None] > 0, torch.cat(final_state), state)


def _replace_layers(layers: nn.ModuleList, cell: str, sequence_lengths: _SequenceLengths) -> None:
    for index, layer in enumerate(list(layers)):
        layers[index] = _OperatorLayer(layer, cell, sequence_lengths)


class OperatorBackbone(nn.Module):
    """Wraps an `LSTMModel`. Each row's tokens are moved before its padding, so padding may be at any position."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone, self.sequence_lengths = backbone, _SequenceLengths()
        _replace_layers(backbone.layers, backbone.config.cell, self.sequence_lengths)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **kwargs: Any) -> Any:
        mask = attention_mask.long()  # (B, L)
        self.sequence_lengths.values = mask.sum(dim=1)
        padding_ranks = self.sequence_lengths.values[:, None] + (1 - mask).cumsum(dim=1)
        indices = torch.where(mask > 0, mask.cumsum(dim=1), padding_ranks) - 1
        kwargs.pop("layout", None)  # the head's is for the original order; the operators skip the padding
        output = self.backbone(input_ids.scatter(1, indices, input_ids), **kwargs)

        def restore_order(states: Tensor) -> Tensor:
            return states.gather(1, indices[..., None].expand_as(states))

        output.last_hidden_state = restore_order(output.last_hidden_state)
        output.hidden_states = output.hidden_states and tuple(map(restore_order, output.hidden_states))
        return output
