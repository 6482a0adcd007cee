"""Loading a model from a directory or the Hub, without unpickling and without randomly initialized layers."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, TokenizersBackend, utils
from transformers.utils import logging

from hf_gpt1_lstm.errors import InputError, import_extra
from hf_gpt1_lstm.loading.model_names import apply_revision, get_loading_options, open_model, pin_model_name
from hf_gpt1_lstm.models.configuration_gpt1 import GPT1Config
from hf_gpt1_lstm.models.configuration_utils import BaseConfig
from hf_gpt1_lstm.models.modeling_heads import SequenceClassificationHead, TokenClassificationHead
from hf_gpt1_lstm.models.peft_utils import SavedAdapter, load_adapter_base
from hf_gpt1_lstm.tokenization.gpt1 import convert_upstream_tokenizer, is_upstream_tokenizer
from hf_gpt1_lstm.tokenization.templates import keep_leading_space
from hf_gpt1_lstm.tokenization.vocabularies import keep_byte_fallback
from hf_gpt1_lstm.utils.files import expand_user_path
from hf_gpt1_lstm.utils.global_state import GLOBAL_STATE_LOCK
from hf_gpt1_lstm.utils.messages import format_values

SAFE_LOADING_OPTIONS = {"dtype": torch.float32, "use_safetensors": True, "trust_remote_code": False}
SAFE_LOADING_OPTIONS |= {"use_kernels": False}  # or on a GPU, transformers fetches and runs kernels from the Hub


def resolve_max_length(config: PreTrainedConfig, max_length: int | None) -> int:
    """The maximum tokens in a row. A recurrent model has no position limit."""
    positions = getattr(config, "n_positions", None)
    if max_length and positions and max_length > positions:
        raise InputError(
            f"max_length is {max_length}, but the model has {positions} positions. "
            "Lower max_length or, when training from scratch, raise n_positions."
        )
    return max_length or positions or 2048


def get_max_input_length(model: PreTrainedModel, tokenizer: TokenizersBackend) -> int:
    """The tokenizer's `model_max_length`, limited by the model's positions unless it reads a text in chunks."""
    reads_chunks = isinstance(model, SequenceClassificationHead) and model.get_chunk_length()
    positions = 2**17 if reads_chunks else getattr(model.config, "n_positions", 2**17)
    reads_twice = isinstance(model, TokenClassificationHead) and model.config.read_twice
    return min(tokenizer.model_max_length, positions // 2 if reads_twice else positions)


class DataFormat(TypedDict, total=False):
    """`config.data_format`: what `train` stores about its data, for `evaluate` and `predict` to reuse."""

    columns: dict[str, list[str]]  # field name -> column names
    label_base: int  # multiple choice: the number of the first option
    problem_type: str | None  # classification: how label cells are read. These two keys are derived, not stored.
    class_names: tuple[str, ...]
    spans_begin_with_b: bool  # tagging: the constraints on decoding
    spans_end_with_e: bool
    longest_source: int  # seq2seq, in tokens
    length_ratio: float  # seq2seq: target tokens per source token
    splits_sentences: bool  # translation: whether the sources were single sentences, so that a paragraph is split


def get_data_format(config: PreTrainedConfig | None) -> DataFormat:
    """Empty for a model that `train` did not write."""
    return getattr(config, "data_format", None) or DataFormat()


@contextmanager
def suppress_transformers_logs() -> Iterator[None]:
    """Hide transformers' load reports and progress bars. Holds `GLOBAL_STATE_LOCK`, as loading a model must."""
    with GLOBAL_STATE_LOCK:
        level = logging.get_logger().level
        logging.set_verbosity_error()
        hook = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
        try:
            yield
        finally:
            logging.set_verbosity(level)
            logging.set_tqdm_hook(hook)


def load_config(name: str | os.PathLike) -> PreTrainedConfig:
    """The config of any model. An upstream OpenAI GPT checkpoint is read as our GPT-1."""
    name = pin_model_name(name)
    if Path(name).exists() and not (Path(name) / "config.json").is_file():
        hint = "Pass the directory that `train` wrote, or a Hub id."
        if (Path(name) / "checkpoints").is_dir():
            hint = "Its training has not finished: run the same `train` command again to resume it."
        raise InputError(f"{name} holds no model. {hint}")
    with open_model(name):
        options = get_loading_options(name)
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False, **options)
            return GPT1Config.from_pretrained(name, **options) if config.model_type == "openai-gpt" else config
        except (OSError, ValueError, StrictDataclassError) as error:
            problem = "cannot be loaded" if Path(name).exists() else "is neither a directory nor a loadable Hub model"
            raise InputError(f"{name} {problem}. {_format_reason(error)}") from error


def find_optional_file(name: str | os.PathLike, file: str, **options: Any) -> Path | None:
    """A file of a model's directory or Hub repository, if it has one. `options` are from `get_loading_options`."""
    path = utils.cached_file(expand_user_path(name), file, _raise_exceptions_for_missing_entries=False, **options)
    return None if path is None else Path(path)


def build_config(config_class: type[PreTrainedConfig], values: dict[str, Any]) -> PreTrainedConfig:
    try:
        return config_class(**values)
    except (ValueError, StrictDataclassError) as error:
        raise InputError(_format_reason(error)) from error


def load_weights(
    auto_class: Any, name: str | os.PathLike, config: PreTrainedConfig, optional_prefixes: tuple[str, ...] = ()
) -> PreTrainedModel:
    """The model in fp32. Only the parameters with a prefix in `optional_prefixes` may be absent or of another shape."""
    with open_model(name) as name:
        options = get_loading_options(name)
        try:
            _require_safetensors(name, config, options)
            is_adapter = find_optional_file(name, utils.ADAPTER_CONFIG_NAME, **options) is not None
            if is_adapter and not find_optional_file(name, utils.SAFE_WEIGHTS_NAME, **options):
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
                    _save_merged_model(name, options, directory)
                    return load_weights(auto_class, directory, config, optional_prefixes)
            with suppress_transformers_logs():
                model, loading_info = auto_class.from_pretrained(
                    name,
                    config=config,
                    ignore_mismatched_sizes=True,
                    output_loading_info=True,
                    adapter_kwargs=dict(options),  # the Auto classes look for an adapter without the other options
                    **options | SAFE_LOADING_OPTIONS,
                )
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(f"The weights of {name} cannot be read. {_format_reason(error)}") from error
    mismatched_keys = {key for key, *_ in loading_info["mismatched_keys"]}
    unloaded_keys = mismatched_keys.union(loading_info["missing_keys"])
    if invalid_keys := {key for key in unloaded_keys if not key.startswith(optional_prefixes)}:
        raise InputError(
            f"The weights of {name} do not fit its config. Missing or of another size: "
            f"{format_values(sorted(invalid_keys), max_count=3)}. A trained model's sizes cannot be changed."
        )
    # Another head's weights may be unexpected, but additional layers of the backbone may not.
    key_patterns = {_strip_layer_indices(key, model) for key in model.state_dict()}
    extra_keys = [key for key in loading_info["unexpected_keys"] if _strip_layer_indices(key, model) in key_patterns]
    if extra_keys:
        raise InputError(
            f"The weights of {name} do not fit its config: they have more layers, such as {min(extra_keys)}. "
            "A trained model's sizes cannot be changed."
        )
    return model


def _save_merged_model(name: str, options: dict[str, Any], directory: str) -> None:
    """Merge the PEFT adapter `name` into its base model, so that kernels, quantization and export apply."""
    peft, config = import_extra("peft", "lora", f"The adapter {name}"), load_config(name)
    module = sys.modules.get(type(config).__module__.replace("configuration_", "modeling_"))
    model_class = getattr(module, (config.architectures or [""])[0], None)
    if not isinstance(config, BaseConfig) or model_class is None:
        raise InputError(f"{name} is an adapter of another library's model. Merge it into its base model.")
    adapter = SavedAdapter(name, options)
    base_name, revision = adapter.read_base_model()
    with open_model(apply_revision(revision, base_name)[0]) as base_name:
        base_options = get_loading_options(base_name)
        _require_safetensors(base_name, load_config(base_name), base_options)
        with suppress_transformers_logs():
            base_model = load_adapter_base(model_class, adapter, base_options | SAFE_LOADING_OPTIONS)
    with suppress_transformers_logs():
        adapted_model = peft.PeftModel.from_pretrained(base_model, name, torch_device="cpu", **options)
        if adapted_model.active_peft_config.is_prompt_learning:
            raise InputError(f"{name} holds virtual tokens, which cannot be merged. Load it with PEFT.")
        adapted_model.merge_and_unload().save_pretrained(directory)


def _require_safetensors(name: str | os.PathLike, config: PreTrainedConfig, options: dict[str, Any]) -> None:
    """Despite `use_safetensors`, transformers would read a pickle, or send `name` to a conversion service.

    This also downloads the weights, before `GLOBAL_STATE_LOCK` is held.
    """
    files = [utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME]
    configured_file = getattr(config, "transformers_weights", None) or ""
    if find_optional_file(name, utils.ADAPTER_CONFIG_NAME, **options):
        files = [utils.ADAPTER_SAFE_WEIGHTS_NAME]
    elif configured_file:
        files = [configured_file]
    if configured_file.endswith(".bin") or not any(find_optional_file(name, file, **options) for file in files):
        raise OSError("They are missing or pickled, and only safetensors files are read.")


def _strip_layer_indices(key: str, model: PreTrainedModel) -> str:
    """A parameter's name without its layer indices."""
    return re.sub(r"\d+", "", key.removeprefix(f"{model.base_model_prefix}."))


def _format_reason(error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error, StrictDataclassError) and error.__cause__ else error
    return str(cause).strip().split("\n")[0]


def load_tokenizer(name_or_path: str | os.PathLike[str], *, revision: str | None = None) -> TokenizersBackend:
    """Load a tokenizer as it was saved, except that the released GPT-1's regains its original preprocessing.

    Code in the repository is never run.
    """
    with open_model(*apply_revision(revision, name_or_path)) as name:
        return _read_tokenizer(name, get_loading_options(name))


def _read_tokenizer(name_or_path: str, options: dict[str, Any]) -> TokenizersBackend:
    try:
        with GLOBAL_STATE_LOCK:
            tokenizer: Any = AutoTokenizer.from_pretrained(name_or_path, trust_remote_code=False, **options)
    except Exception as error:  # tokenizers reports a damaged file as a bare Exception
        raise InputError(
            f"No tokenizer could be loaded from '{name_or_path}'. Pass a model's directory or its Hub id "
            "(owner/name). After model.save_pretrained or model.push_to_hub, call the same method of the "
            f"tokenizer. The cause: {error}"
        ) from error
    # Without its files, transformers builds the model type's tokenizer around an empty vocabulary.
    if tokenizer.vocab_size <= 1:
        raise InputError(
            f"'{name_or_path}' holds a model but no vocabulary. Save the model's tokenizer there too, "
            "with tokenizer.save_pretrained."
        )
    tokenizer.init_kwargs.pop("auto_map", None)  # it names code that was not run, and will not be saved
    if is_upstream_tokenizer(tokenizer):
        config_path = find_optional_file(name_or_path, "config.json", **options)
        tokenizer = convert_upstream_tokenizer(tokenizer, json.loads(config_path.read_bytes()) if config_path else {})
        keep_leading_space(tokenizer)
    keep_byte_fallback(tokenizer)
    return tokenizer
