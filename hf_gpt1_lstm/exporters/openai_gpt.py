"""A GPT-1 language model as transformers' own `openai-gpt`, which loads without this package or remote code."""

import json
import shutil
from contextlib import suppress
from copy import deepcopy
from dataclasses import fields
from os.path import lexists
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import OpenAIGPTConfig, OpenAIGPTLMHeadModel, PreTrainedConfig

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.exporters.onnx import ExportResult
from hf_gpt1_lstm.loading.pretrained import suppress_transformers_logs
from hf_gpt1_lstm.models.modeling_gpt1 import GPT1ForCausalLM
from hf_gpt1_lstm.models.quantization import Int8Linear
from hf_gpt1_lstm.tasks.registry import ModelName, ModelOrName, load_task_model
from hf_gpt1_lstm.utils.files import compute_digest, has_digest
from hf_gpt1_lstm.utils.messages import format_argument

DIGESTS_FILE = "exported_digests.json"  # of the files that the export wrote, which `overwrite` may replace
TOLERANCE = 1e-4  # relative to the largest logit, or to 1 if that is larger


def export_openai_gpt(model: ModelOrName, out: ModelName, tokenizer: Any, overwrite: bool) -> ExportResult:
    """Write the fp32 weights, the configs and the tokenizer to the directory `out`, once the logits have matched."""
    _, source, tokenizer = load_task_model(model, tokenizer, "cpu" if isinstance(model, str) else None)
    if not isinstance(source, GPT1ForCausalLM):
        raise InputError(f"The model is a {type(source).__name__}, but openai-gpt holds only a GPT-1 language model.")
    if getattr(source, "peft_config", None) or any(isinstance(module, Int8Linear) for module in source.modules()):
        raise InputError("The model has adapters or int8 weights. Merge the adapters, or pass the model's directory.")
    out = Path(out).expanduser()
    try:
        # On the file system of `out`, which is created last, so that a failed export leaves nothing.
        existing_directory = next(filter(Path.exists, [out.absolute(), *out.absolute().parents]))
        with TemporaryDirectory(prefix=".", dir=existing_directory) as temporary_name:
            error = _write_verified_model(deepcopy(source).to("cpu", torch.float32).eval(), Path(temporary_name))
            tokenizer = deepcopy(tokenizer)
            tokenizer.backend_tokenizer.no_padding()  # it keeps the padding and truncation of its last call
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.save_pretrained(temporary_name)
            _move_files(Path(temporary_name), out, overwrite)
    except (OSError, SafetensorError) as os_error:
        raise InputError(f"Cannot write the directory {out}: {os_error}. Choose a writable path.") from os_error
    return ExportResult(out, error)


@torch.no_grad()
def _write_verified_model(source: GPT1ForCausalLM, directory: Path) -> float:
    """Return the largest difference between the logits of `source` and those of the saved model."""
    names = {field.name for field in fields(OpenAIGPTConfig)} - {field.name for field in fields(PreTrainedConfig)}
    values = {name: value for name, value in source.config.to_dict().items() if name in names}
    values["initializer_range"] = float(values["initializer_range"])  # ours may be an int
    config = OpenAIGPTConfig(**values)
    with suppress_transformers_logs(), torch.random.fork_rng(devices=[]):
        upstream = OpenAIGPTLMHeadModel(config)
        upstream.load_state_dict(source.state_dict())
        upstream.generation_config = deepcopy(source.generation_config)
        # The class has no cache, and with `use_cache` it would be given only the last token.
        upstream.generation_config.update(use_cache=False, cache_implementation=None, _from_model_config=False)
        upstream.save_pretrained(directory)
        upstream = OpenAIGPTLMHeadModel.from_pretrained(directory, disable_mmap=True)
    for path in directory.glob("*.safetensors"):  # written with mode 0600, whatever the umask
        shutil.copymode(directory / "config.json", path)
    shape, generator = (2, min(16, config.n_positions)), torch.Generator().manual_seed(0)
    input_ids = torch.randint(config.vocab_size, shape, generator=generator)
    expected = source(input_ids, return_dict=True).logits
    error = (upstream(input_ids).logits - expected).abs().max().item()
    if not error <= TOLERANCE * max(1.0, expected.abs().max().item()):
        raise InputError(f"The exported logits differ from the model's by {error:.2g}, so nothing was written.")
    return error


def _move_files(directory: Path, out: Path, overwrite: bool) -> None:
    """Only the unedited files of an earlier export are replaced or deleted."""
    digests = {path.name: compute_digest(path) for path in directory.iterdir()}
    previous_digests: dict[str, str] = {}
    with suppress(OSError, ValueError, TypeError):
        previous_digests = dict(json.loads((out / DIGESTS_FILE).read_bytes()))
    exported_names = {name for name, digest in previous_digests.items() if has_digest(out, name, digest)}
    for name in filter(lambda name: lexists(out / name), [*digests, DIGESTS_FILE]):
        if name not in exported_names and not (name == DIGESTS_FILE and previous_digests):
            raise InputError(f"{out / name} exists, and is not an unedited earlier export. Choose another directory.")
        if not overwrite:
            raise InputError(
                f"{out / name} exists. Choose another directory, or add {format_argument('overwrite', True)}."
            )
    (directory / DIGESTS_FILE).write_text(json.dumps(digests, indent=2, sort_keys=True) + "\n")
    out.mkdir(parents=True, exist_ok=True)
    for name in exported_names - digests.keys():
        (out / name).unlink()
    for name in [*digests, DIGESTS_FILE]:
        (directory / name).replace(out / name)
