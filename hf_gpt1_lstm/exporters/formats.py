"""`export`, which selects the exporter of a format."""

import os
from typing import Any, Literal

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.exporters import onnx
from hf_gpt1_lstm.exporters.openai_gpt import export_openai_gpt
from hf_gpt1_lstm.loading.model_names import apply_revision, pin_model_name
from hf_gpt1_lstm.tasks.registry import ModelName, ModelOrName
from hf_gpt1_lstm.utils.messages import format_argument


def export(
    model: ModelOrName,
    out: ModelName,
    *,
    format: Literal["onnx", "openai-gpt"] = "onnx",
    revision: str | None = None,
    tokenizer: Any = None,
    precision: onnx.ExportPrecision = "fp32",
    overwrite: bool = False,
) -> onnx.ExportResult:
    """Write a language model or a classifier as ONNX, or a GPT-1 language model as transformers' `openai-gpt`.

    Args:
        model: a directory, a Hub id or a loaded model, which is not modified.
        out: a directory, which also gets the config and the tokenizer; or, for ONNX, a `.onnx` file.
        revision: the branch, tag or commit to read, if `model` is a Hub id.
        tokenizer: for the directory, in place of the one saved with the model.
        precision: of an ONNX file's weight matrices, embeddings included. The graph computes in fp32.
        overwrite: replace an earlier export. Other files are never replaced.
    """
    if format not in ("onnx", "openai-gpt"):
        raise InputError(f"format is {format!r}, but must be 'onnx' or 'openai-gpt'.")
    if format != "onnx" and precision != "fp32":
        raise InputError(f"{format_argument('precision', precision)} applies only to ONNX. Omit it.")
    (model,) = apply_revision(revision, model)
    if isinstance(model, str | os.PathLike):
        model = pin_model_name(model)
    if format == "onnx":
        return onnx.export(model, out, tokenizer=tokenizer, precision=precision, overwrite=overwrite)
    return export_openai_gpt(model, out, tokenizer, overwrite)
