"""ONNX translations of the PyTorch operators that the n-gram features use. Importing it needs the onnx extra."""

import operator
from typing import Any

import torch
from onnxscript import opset18

op: Any = opset18  # its annotations reject the results of its own operators
MAX_SEARCH_STEPS = 31  # for a sequence whose length is not known at export


def translate_searchsorted(sorted_sequence: Any, self: Any) -> Any:
    """For a non-empty vector `sorted_sequence`, the number of its elements below each value: a binary search."""
    length, counts = op.Size(sorted_sequence), op.Mul(self, op.Constant(value_int=0))
    static_length = sorted_sequence.shape[0]
    for bit in reversed(range(static_length.bit_length() if isinstance(static_length, int) else MAX_SEARCH_STEPS)):
        candidates = op.Min(op.Add(counts, op.Constant(value_int=1 << bit)), length)
        elements = op.Gather(sorted_sequence, op.Sub(candidates, op.Constant(value_int=1)))
        counts = op.Where(op.Less(elements, self), candidates, counts)
    return counts


def translate_less_or_equal(self: Any, other: Any) -> Any:
    """The exporter asserts an upper bound for each data-dependent size, which may exceed int64."""
    return op.LessOrEqual(self, min(other, torch.iinfo(torch.int64).max) if isinstance(other, int) else other)


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.searchsorted.Tensor: translate_searchsorted,
    operator.le: translate_less_or_equal,
}
