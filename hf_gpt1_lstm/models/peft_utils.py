"""PEFT adapters: default LoRA targets, and saving and loading an adapter with its head and its task tokens.

PEFT saves only the adapter's weights and the name of the base model. Beside them go the config, the tokenizer and the
code of the adapted model, whose labels, vocabulary and class may differ from the base model's.
"""

import copy
import json
import os
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import Any

from torch import nn
from transformers import AutoProcessor, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.pytorch_utils import Conv1D
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, GENERATION_CONFIG_NAME, cached_file

from .task_tokens import TOKENIZER_ATTRIBUTE, resize_embeddings

DOWNLOAD_OPTIONS = ("cache_dir", "local_files_only", "proxies", "token")
ADAPTER_LOADERS = {
    f"{class_name}.{method_name}"
    for class_name in ("PeftModel", "PeftMixedModel", "PeftAdapterMixin")
    for method_name in ("from_pretrained", "load_adapter")
}


def list_head_modules(model: Any) -> list[str]:
    """The names of a task head's trainable modules. Other models have none."""
    modules = model.named_children() if model.base_model is not model else ()
    excluded = model.base_model_prefix, "lm_head"
    return [name for name, module in modules if name not in excluded and list(module.parameters())]


def get_lora_targets(model: Any, weight_prefix: str = "weight_") -> dict[str, Any]:
    """The fields of a `LoraConfig` that adapt each linear layer, and the recurrent matrices with `weight_prefix`.

    The heads, the embeddings and a vision backbone are not adapted.
    """
    excluded = ("lm_head", "encoder.backbone", *list_head_modules(model))
    modules = {
        name.replace(".base_layer", ""): module  # an earlier adapter wraps a layer, and adds its own
        for name, module in model.named_modules()
        if not name.startswith(excluded) and ".lora_" not in name
    }
    layers = {name: module for name, module in modules.items() if isinstance(module, nn.RNNBase)}
    parameters = (dict(layer.named_parameters(name)) for name, layer in layers.items())
    return {
        "target_modules": {name for name, module in modules.items() if isinstance(module, Conv1D | nn.Linear)},
        "target_parameters": [name for names in parameters for name in names if f".{weight_prefix}" in name] or None,
        "fan_in_fan_out": any(isinstance(module, Conv1D) for module in modules.values()),  # stored transposed
    }


def _read_unset_peft_config(model: Any) -> None:
    """PEFT reads this attribute before it adapts a model, in whichever order the libraries were imported."""
    if peft := sys.modules.get("peft"):
        install_peft_hooks(peft)
    raise AttributeError("peft_config")


def _is_loading_adapter() -> bool:
    """With `is_trainable=True`, a saved adapter's config equals a new one's, so only the call stack identifies it.

    Wrapping the loaders would not work: the first one is already running when the hooks are installed.
    """
    return any(frame.f_code.co_qualname in ADAPTER_LOADERS for frame, _ in traceback.walk_stack(sys._getframe()))


class AdapterMixin:
    """The two methods that PEFT calls once `install_peft_hooks` has run."""

    has_modified_embeddings = False  # whether the frozen output layer differs from the base model's
    peft_config: Any = cached_property(_read_unset_peft_config)  # until PEFT assigns it

    def complete_adapter_config(self: Any, config: Any) -> None:
        """Train the task head with a new adapter. Without targets, LoRA gets the defaults and the control tokens."""
        head_modules = list_head_modules(self)
        if head_modules and hasattr(config, "modules_to_save") and not config.inference_mode:
            config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *head_modules]))
        if config.peft_type == "LORA" and config.target_modules is None and not config.target_parameters:
            vars(config).update(get_lora_targets(self))
            saves_embeddings = any("embed" in name or name == "lm_head" for name in config.modules_to_save or ())
            # A bidirectional encoder, which has no `lm_head`, embeds n-grams and not tokens.
            if config.trainable_token_indices is None and not saves_embeddings and getattr(self, "lm_head", None):
                config.trainable_token_indices = getattr(self.config, "control_token_ids", None)

    def save_adapter_metadata(self: Any, save_directory: str | os.PathLike) -> None:
        """Save the config, the code and, unless one is there, the tokenizer. A complete model's files are kept."""
        directory = Path(save_directory)
        if not self.name_or_path or any(directory.glob("model*.safetensors")):
            return
        self.update_auto_map()
        self.config.architectures = [type(self).__name__]
        self.config.save_pretrained(directory)
        if self.can_generate():
            self.generation_config.save_pretrained(directory)
        if self._auto_class is not None:
            custom_object_save(self, directory)
        if any(directory.glob("tokenizer*.json")):
            return
        if (tokenizer := vars(self).get(TOKENIZER_ATTRIBUTE)) is not None:
            tokenizer.save_pretrained(directory)
        else:
            with suppress(OSError, ValueError):  # the base model may have none
                options = {"trust_remote_code": False, "local_files_only": True}
                AutoProcessor.from_pretrained(self.name_or_path, **options).save_pretrained(directory)


def install_peft_hooks(peft: Any) -> None:
    """Make PEFT call the methods of `AdapterMixin`. Other models are unaffected.

    PEFT's table of default targets cannot name a recurrent layer's matrices or a head, and its saving has no callback.
    """
    tuner_class = peft.tuners.tuners_utils.BaseTuner
    inject_adapter, save_pretrained = tuner_class.inject_adapter, peft.PeftModel.save_pretrained
    if hasattr(tuner_class, "calls_complete_adapter_config"):
        return

    @wraps(inject_adapter)
    def inject_completed_adapter(tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        if hasattr(model, "complete_adapter_config") and not _is_loading_adapter():
            model.complete_adapter_config(tuner.peft_config[adapter_name])
        return inject_adapter(tuner, model, adapter_name, *args, **kwargs)

    @wraps(save_pretrained)
    def save_with_metadata(peft_model: Any, save_directory: str, *args: Any, **kwargs: Any) -> None:
        model = peft_model.get_base_model()
        if getattr(model, "has_modified_embeddings", False) and len(args) < 3:
            kwargs.setdefault("save_embedding_layers", True)
        save_pretrained(peft_model, save_directory, *args, **kwargs)
        is_saved = kwargs.get("is_main_process", True) and Path(save_directory, ADAPTER_CONFIG_NAME).exists()
        if is_saved and hasattr(model, "save_adapter_metadata"):
            model.save_adapter_metadata(save_directory)

    tuner_class.inject_adapter, peft.PeftModel.save_pretrained = inject_completed_adapter, save_with_metadata
    tuner_class.calls_complete_adapter_config = True


@dataclass(frozen=True)
class SavedAdapter:
    name: str  # a directory or a Hub id
    options: dict[str, Any]  # for downloading its files

    def find_file(self, file: str) -> Any:
        return cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self.options)

    def read_base_model(self) -> tuple[str, str | None]:
        """The base model's name and revision."""
        fields = json.loads(Path(self.find_file(ADAPTER_CONFIG_NAME)).read_bytes())
        if not (name := fields.get("base_model_name_or_path")) or Path(name, ADAPTER_CONFIG_NAME).exists():
            raise OSError(f"The adapter {self.name} has base_model_name_or_path={name!r}, which is no base model.")
        return name, fields.get("revision")


def find_adapter(name: str | os.PathLike | None, kwargs: dict[str, Any]) -> SavedAdapter | None:
    """The adapter that `from_pretrained(name, **kwargs)` refers to, if it was saved with a config and no base model."""
    options = {key: kwargs[key] for key in DOWNLOAD_OPTIONS if key in kwargs} | (kwargs.get("adapter_kwargs") or {})
    path = options.pop("_adapter_model_path", None)  # from an Auto class
    if path is None and name and Path(name, ADAPTER_CONFIG_NAME).is_file():
        path = name
    if path is None or any(Path(path).glob("model*.safetensors")):
        return None
    adapter = SavedAdapter(os.fspath(path), options)
    return adapter if adapter.find_file(CONFIG_NAME) else None


def load_adapter_base(model_class: Any, adapter: SavedAdapter, kwargs: dict[str, Any]) -> PreTrainedModel:
    """The base model with the adapted model's config, to which the adapter's weights fit."""
    base_name, revision = adapter.read_base_model()
    config = copy.deepcopy(kwargs.get("config"))
    if not (isinstance(config, PreTrainedConfig) and Path(adapter.name).is_dir()):  # else it is the base model's
        config = model_class.config_class.from_pretrained(adapter.find_file(CONFIG_NAME))
    overrides = {key: value for key, value in kwargs.items() if key != "dtype" and hasattr(config, key)}
    config.update(overrides)

    kwargs = {key: value for key, value in kwargs.items() if key not in overrides}
    kwargs |= {"revision": kwargs.get("revision") or revision, "adapter_kwargs": None, "output_loading_info": False}
    options = {key: kwargs[key] for key in (*DOWNLOAD_OPTIONS, "revision") if key in kwargs}
    base_config = model_class.config_class.from_pretrained(base_name, **options)
    fields = {"vocab_size": config.vocab_size, "architectures": config.architectures}
    config.update({name: getattr(base_config, name) for name in fields})
    model = model_class.from_pretrained(base_name, **kwargs | {"config": config})
    resize_embeddings(model, fields["vocab_size"], config.pad_token_id)
    model.config.architectures = fields["architectures"]
    if model.can_generate() and (path := adapter.find_file(GENERATION_CONFIG_NAME)):
        model.generation_config = GenerationConfig.from_pretrained(Path(path).parent)
    return model
