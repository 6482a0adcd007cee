"""Storing an ONNX graph's weight matrices in int8. Activations are not quantized."""

from typing import Any

import numpy as np
import torch

from hf_gpt1_lstm.models.quantization import compute_row_maxima, quantize_weight

MIN_AXIS_SIZE = 8  # a narrower matrix is hardly larger than its scales


def quantize_graph(graph: Any) -> None:
    """Replace each weight matrix of an `onnx_ir.Graph`, in place, by int8 codes and the nodes that decode them.

    A runtime folds these nodes into constants when it loads the file, which it does not do for `DequantizeLinear`.
    """
    import onnx_ir

    def add_initializer(name: str, array: np.ndarray) -> Any:
        graph.register_initializer(value := onnx_ir.Value(name=name, const_value=onnx_ir.tensor(array, name=name)))
        return value

    for name, value in list(graph.initializers.items()):
        weight = value.const_value.numpy()
        if weight.dtype != np.float32 or weight.ndim < 2 or min(weight.shape[-2:]) < MIN_AXIS_SIZE:
            continue
        matrix = torch.tensor(weight).flatten(0, -2)
        # A few outlier columns have much larger weights. Scaling them down leaves finer steps for the others.
        column_scales = compute_row_maxima(matrix.T).flatten().sqrt().bfloat16()
        matrix_codes, row_scales = quantize_weight(matrix / column_scales)
        codes = add_initializer(f"{name}.codes", matrix_codes.view(weight.shape).numpy())
        nodes = [onnx_ir.node("Cast", [codes], {"to": onnx_ir.DataType.FLOAT})]
        row_scales = row_scales.view(*weight.shape[:-1], 1)
        for suffix, scales in {"row_scales": row_scales, "column_scales": column_scales}.items():
            factor = add_initializer(f"{name}.{suffix}", scales.float().numpy())
            nodes.append(onnx_ir.node("Mul", [nodes[-1].outputs[0], factor]))
        graph.insert_before(graph[0], nodes)
        value.replace_all_uses_with(nodes[-1].outputs[0])
        del graph.initializers[name]
