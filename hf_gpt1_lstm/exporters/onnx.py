"""ONNX export. The destination is written only after onnxruntime's logits have matched PyTorch's."""

import hashlib
import json
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from hf_gpt1_lstm.errors import InputError, import_extra
from hf_gpt1_lstm.exporters.onnx_graphs import TOKEN_INPUTS, Graph, build_graph, resolve_shape, trace_graph
from hf_gpt1_lstm.exporters.onnx_quantization import quantize_graph
from hf_gpt1_lstm.loading.pretrained import get_max_input_length, load_config
from hf_gpt1_lstm.models.configuration_utils import HeadsConfig
from hf_gpt1_lstm.models.modeling_heads import CausalLMHead, MultipleChoiceHead, TaskHead
from hf_gpt1_lstm.models.quantization import Int8Linear
from hf_gpt1_lstm.tasks import registry
from hf_gpt1_lstm.tasks.registry import ModelName, ModelOrName, get_task_for_model, load_task_model
from hf_gpt1_lstm.utils.files import has_digest, write_atomically
from hf_gpt1_lstm.utils.global_state import suppress_warnings
from hf_gpt1_lstm.utils.messages import format_argument

GRAPH_FILE = "model.onnx"
DIGESTS_KEY = "hf-gpt1-lstm.digests"  # in the graph's metadata: the digests of the files that were exported with it
MAX_MODEL_BYTES = 2**31 - 2**24  # protobuf limits a message to 2 GiB
TOLERANCES = {"fp32": 1e-3, "int8": 0.05}  # relative to the largest logit, or to 1 if that is larger

type ExportPrecision = Literal["fp32", "int8"]


@dataclass(frozen=True)
class ExportResult:
    path: Path  # the .onnx file
    error: float  # the largest difference between onnxruntime's logits and PyTorch's in the check


def export(
    model: ModelOrName,
    out: ModelName,
    *,
    tokenizer: Any = None,
    precision: ExportPrecision = "fp32",
    overwrite: bool = False,
) -> ExportResult:
    """Write a language model or a classifier as ONNX.

    Args:
        model: a directory, a Hub id or a loaded model, which is not modified.
        out: a `.onnx` file; or a directory, which gets `model.onnx`, the config and the tokenizer.
        tokenizer: for the directory, in place of the one saved with the model.
        precision: of the stored weight matrices, embeddings included. The graph computes in fp32.
        overwrite: replace an earlier export. Other files are never replaced.
    """
    if precision not in TOLERANCES:
        raise InputError(f"precision is {precision!r}, but must be 'fp32' or 'int8'.")
    if sys.version_info >= (3, 15) and not find_spec("onnxruntime"):
        raise InputError(
            "Exporting checks its result with onnxruntime, which has no build for Python 3.15 yet. "
            "Run the export under Python 3.14."
        )
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "Exporting")
    out = Path(out).expanduser()
    is_file = out.suffix.lower() == ".onnx"
    target = out if is_file else out / GRAPH_FILE
    try:
        if not is_file and any(out.glob("*.safetensors")):
            raise InputError(
                f"{out} holds a model, whose config would be replaced. Choose another directory, or {target}."
            )
        _require_replaceable(target, {}, overwrite)
        model_copy = _load_exportable_model(model)
        source = model_copy if isinstance(model, str | os.PathLike) else model
        files = {} if is_file else _serialize_config_and_tokenizer(model_copy, load_task_model(source, tokenizer)[2])
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        _require_replaceable(target, digests, overwrite)
        # The destination's directory is created last, so that a failed export leaves nothing.
        existing_directory = next(filter(Path.exists, target.absolute().parents))
        with ExitStack() as stack:
            temporary_path = stack.enter_context(write_atomically(target, existing_directory))
            error = _write_verified_graph(model_copy, temporary_path, precision, {DIGESTS_KEY: json.dumps(digests)})
            for name, content in files.items():
                stack.enter_context(write_atomically(target.with_name(name), existing_directory)).write_bytes(content)
            _require_replaceable(target, digests, overwrite)  # a file may have appeared during the export
            target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as os_error:
        raise InputError(f"Cannot write {out}: {os_error.strerror}. Choose a writable path.") from os_error
    return ExportResult(target, error)


def _require_replaceable(target: Path, digests: dict[str, str], overwrite: bool) -> None:
    """Raise `InputError` unless the export may write its files. `digests` are those of the files beside `target`."""
    if target.parent.is_file():
        raise InputError(f"{target.parent} is a file, not a directory. Choose a directory or a .onnx file.")
    previous_digests = _read_digests(target)
    for name in (target.name, *digests):
        if not os.path.lexists(path := target.with_name(name)):
            continue
        is_exported = previous_digests is not None and (
            path == target
            or any(has_digest(path.parent, name, known.get(name)) for known in (previous_digests, digests))
        )
        if not is_exported:
            raise InputError(f"{path} exists, and is not an unedited earlier export. Move it, or choose another name.")
        if not overwrite:
            raise InputError(f"{path} exists. Choose another name, or add {format_argument('overwrite', True)}.")


def _read_digests(graph_file: Path) -> dict[str, str] | None:
    """None unless `export` wrote the file."""
    import onnx
    from google.protobuf.message import DecodeError

    if graph_file.is_symlink() or not graph_file.is_file():
        return None
    try:
        metadata = onnx.load(graph_file, format="protobuf", load_external_data=False).metadata_props
    except DecodeError:
        return None
    return next((json.loads(entry.value) for entry in metadata if entry.key == DIGESTS_KEY), None)


def _load_exportable_model(model_or_name: ModelOrName) -> Any:
    """A private copy of the model: on the CPU, in fp32 and in evaluation mode."""
    model: Any = model_or_name
    class_name = type(model).__name__
    if isinstance(model_or_name, str | os.PathLike):
        config = load_config(model_or_name)
        class_name = registry.get_architecture_name(config)
        if isinstance(config, HeadsConfig):
            model = get_task_for_model(config).load_model(model_or_name, config)
    if getattr(model, "peft_config", None):
        raise InputError("The model has adapters. Merge them with merge_and_unload(), and export its result.")
    if not isinstance(model, CausalLMHead | TaskHead):
        raise InputError(
            f"The model is a {class_name}, which cannot be exported. Pass a GPT-1 or recurrent language model, "
            "classifier, multiple-choice model or tagger."
        )
    if any(isinstance(module, Int8Linear) for module in model.modules()):
        raise InputError("The model was loaded in int8, but export needs fp32 weights. Pass its directory or Hub id.")
    if (size := 4 * model.num_parameters()) > MAX_MODEL_BYTES:
        raise InputError(f"The weights take {size / 2**30:.2f} GiB, but an ONNX file holds less than 2 GiB.")
    return (deepcopy(model) if model is model_or_name else model).to("cpu", torch.float32).eval()


def _serialize_config_and_tokenizer(model: Any, tokenizer: Any) -> dict[str, bytes]:
    tokenizer = deepcopy(tokenizer)
    backend = tokenizer.backend_tokenizer  # it keeps the padding and truncation of its last call
    backend.no_padding()
    backend.no_truncation()
    if not isinstance(model, CausalLMHead):
        tokenizer.model_max_length = get_max_input_length(model, tokenizer)
        side = "left" if isinstance(model, MultipleChoiceHead) else "right"  # a question follows its article
        tokenizer.truncation_side = tokenizer.init_kwargs["truncation_side"] = side
        backend.enable_truncation(tokenizer.model_max_length, direction=side)
    # `auto_map` names code that is not exported, which `AutoTokenizer` would prompt to run.
    vars(model.config).pop("auto_map", None)
    with tempfile.TemporaryDirectory() as directory:
        tokenizer.save_pretrained(directory)
        model.config.to_json_file(Path(directory, "config.json"))
        return {path.name: path.read_bytes() for path in sorted(Path(directory).iterdir())}


def _write_verified_graph(model: Any, path: Path, precision: ExportPrecision, metadata: dict[str, str]) -> float:
    """Write the graph, and return the largest difference between its logits and the model's."""
    import onnx_ir

    with _suppress_exporter_logs(), torch.no_grad():
        traced = trace_graph(graph := build_graph(model))
        traced.metadata_props.update(metadata)
        input_ids, mask = _create_test_batch(graph, model.config)
        expected = model(input_ids, mask, return_dict=True).logits.numpy()
    is_defined = mask.numpy() > 0 if expected.ndim == 3 else slice(None)  # the logits at padding are not
    expected = expected[is_defined]
    if not np.isfinite(expected).all():
        raise InputError("The model's own logits are not all finite, so nothing was written. Check its weights.")

    def save_and_verify(tolerance: float, remedy: str) -> float:
        onnx_ir.save(traced, path, format="protobuf")
        actual = _run_graph(graph, path, input_ids.numpy(), mask.numpy())[is_defined]
        if not (error := float(np.abs(actual - expected).max())) <= tolerance * max(1.0, np.abs(expected).max()):
            raise InputError(
                f"onnxruntime's logits differ from PyTorch's by {error:.2g}, so nothing was written. {remedy}."
            )
        return error

    # Also for int8, whose tolerance could hide an incorrect graph.
    error = save_and_verify(TOLERANCES["fp32"], "Upgrade torch, onnxscript and onnxruntime, and export again")
    if precision == "int8":
        quantize_graph(traced.graph)
        error = save_and_verify(TOLERANCES["int8"], f"Export this model with {format_argument('precision', 'fp32')}")
    return error


def _create_test_batch(graph: Graph, config: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """A batch of another shape than the traced one, with rows without padding and padded on each side."""
    length = max(1, min(8, getattr(config, "n_positions", 16) // 2))  # a tagger reads a row twice
    shape = resolve_shape(graph.inputs["input_ids"], batch=3, options=2, length=length)
    input_ids = torch.randint(config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    if config.delimiter_token_id is not None:
        input_ids[..., length // 2] = config.delimiter_token_id
    mask = torch.ones_like(input_ids)
    mask[1, ..., length - length // 4 :] = mask[2, ..., : length // 4] = 0
    return input_ids, mask


def _run_graph(graph: Graph, path: Path, input_ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The file's logits. A language model reads the rows in chunks, which also tests its state."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    shapes = [shape for name, shape in graph.inputs.items() if name not in TOKEN_INPUTS]
    state = [np.zeros(resolve_shape(shape, batch=len(input_ids), past_length=0), np.float32) for shape in shapes]
    length, chunks, start = input_ids.shape[-1], [], 0
    for end in sorted({length // 2, length // 2 + 1, length} - {0}) if state else [length]:
        inputs = zip(graph.inputs, [input_ids[..., start:end], mask[..., :end], *state], strict=True)
        logits, *state = session.run(None, dict(inputs))
        chunks.append(logits)
        start = end
    return np.concatenate(chunks, axis=1)


@contextmanager
def _suppress_exporter_logs() -> Iterator[None]:
    """The exporter warns about its internals, and about libraries that these models do not use."""
    with suppress_warnings():
        previous_level = logging.root.manager.disable
        logging.disable(logging.WARNING)
        try:
            yield
        finally:
            logging.disable(previous_level)
