"""The task registry, and loading a saved model with the task and the tokenizer that it belongs to."""

import os
import tempfile
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from transformers import PreTrainedConfig, PreTrainedModel, TokenizersBackend

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.inference.decoding import InferenceConfig
from hf_gpt1_lstm.loading.model_names import apply_revision, pin_model_name
from hf_gpt1_lstm.loading.model_source import ModelSource
from hf_gpt1_lstm.loading.pretrained import load_config
from hf_gpt1_lstm.models.quantization import quantize_model
from hf_gpt1_lstm.models.task_tokens import TOKENIZER_ATTRIBUTE
from hf_gpt1_lstm.tasks.base import Task
from hf_gpt1_lstm.tasks.captioning import Captioning
from hf_gpt1_lstm.tasks.classification import Classification
from hf_gpt1_lstm.tasks.entailment import Entailment
from hf_gpt1_lstm.tasks.lm import LanguageModeling, RecurrentLanguageModeling, TransformerLanguageModeling
from hf_gpt1_lstm.tasks.multiple_choice import MultipleChoice
from hf_gpt1_lstm.tasks.similarity import Similarity
from hf_gpt1_lstm.tasks.summarization import PromptedSummarization, Seq2SeqSummarization
from hf_gpt1_lstm.tasks.tagging import Tagging
from hf_gpt1_lstm.tasks.translation import Translation
from hf_gpt1_lstm.training_config import TrainingConfig
from hf_gpt1_lstm.utils.devices import has_fast_bf16, select_device
from hf_gpt1_lstm.utils.global_state import GLOBAL_STATE_LOCK
from hf_gpt1_lstm.utils.messages import suggest_name

# Entries that share a name train different architectures. `TASKS` holds the first of them.
REGISTRY: tuple[Task, ...] = (
    RecurrentLanguageModeling(),
    TransformerLanguageModeling(),
    Classification(),
    Entailment(),
    Similarity(),
    MultipleChoice(),
    Tagging(),
    PromptedSummarization(),
    Seq2SeqSummarization(),
    Translation(),
    Captioning(),
)
TASKS = {task.name: next(first for first in REGISTRY if first.name == task.name) for task in REGISTRY}

ModelName = str | os.PathLike  # a directory or a Hub id
ModelOrName = ModelName | PreTrainedModel
Precision = Literal["fp32", "bf16", "int8"]


def get_task(name: str) -> Task:
    if name not in TASKS:
        raise InputError(f"There is no task {name!r}. {suggest_name(name, TASKS)}")
    return TASKS[name]


def get_task_for_source(name: str, model_source: ModelSource) -> Task:
    """The implementation of the task `name` that trains the architecture of `model_source`."""
    tasks = (task for task in REGISTRY if task.name == name)
    return next(task for task in tasks if issubclass(model_source.config_class, task.config_class))


def find_unused_settings(task: Task, settings: TrainingConfig) -> dict[str, str]:
    """Map each enabled setting that only another task reads to that task's name."""
    others = (other for other in TASKS.values() if other.name != task.name)
    return {name: other.name for other in others for name in other.specific_settings if getattr(settings, name)}


def get_architecture_name(config: PreTrainedConfig) -> str:
    return (config.architectures or [config.model_type])[0]


def get_task_for_model(model: ModelOrName | PreTrainedConfig) -> Task:
    if isinstance(model, str | os.PathLike):
        model = load_config(model)
    config = model if isinstance(model, PreTrainedConfig) else model.config
    class_name = get_architecture_name(config) if model is config else type(model).__name__
    for task in REGISTRY:
        if task.supports_model(config, class_name):
            return task
    raise InputError(f"The model is a {class_name}, which has none of these tasks: {', '.join(TASKS)}.")


def build_inference_config(task: Task, options: dict[str, Any]) -> InferenceConfig:
    names = [field.name for field in fields(InferenceConfig)]
    if unknown := options.keys() - names:
        raise InputError(f"There is no option {min(unknown)!r}. {suggest_name(min(unknown), names)}")
    inference = InferenceConfig(**options)
    if not task.writes_text and inference != InferenceConfig(inference.batch_size):
        raise InputError(f"A {task.name} model writes no text, so beams, n-best lists and alignments do not apply.")
    return inference


def load_task_model(
    model: ModelOrName,
    tokenizer: TokenizersBackend | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    revision: str | None = None,
) -> tuple[Task, PreTrainedModel, TokenizersBackend]:
    """A model with its task and tokenizer. By name, it is loaded in fp32 on the best device."""
    if precision not in (None, *get_args(Precision)):
        raise InputError(f"precision is {precision!r}, but must be 'fp32', 'bf16' or 'int8'.")
    (model,) = apply_revision(revision, model)
    if not isinstance(model, str | os.PathLike):
        if not hasattr(model, "config"):
            raise InputError(f"`model` is a {type(model).__name__}, but must be a directory, a Hub id or a model.")
        if device is not None or precision is not None:
            raise InputError("device and precision apply to a model given by name. Move a loaded one with `model.to`.")
        task = get_task_for_model(model)
        return task, model, _get_tokenizer(task, model) if tokenizer is None else tokenizer

    model = pin_model_name(model)
    with GLOBAL_STATE_LOCK:
        config = load_config(model)
        task, target_device = get_task_for_model(config), select_device(device)
        loaded_model = task.load_model(model, config)
        if tokenizer is None:
            tokenizer = vars(loaded_model)[TOKENIZER_ATTRIBUTE] = task.load_tokenizer(model)
    # An int8 model's activations are bf16 or fp32, whichever is faster on the device.
    is_bf16 = precision == "bf16" or (precision == "int8" and has_fast_bf16(target_device))
    loaded_model.to(target_device, torch.bfloat16 if is_bf16 else torch.float32)
    if precision == "int8":
        quantize_model(loaded_model)
    return task, loaded_model, tokenizer


def _get_tokenizer(task: Task, model: PreTrainedModel) -> TokenizersBackend:
    """The tokenizer that was saved beside `model` when it was loaded. Its directory may have changed since."""
    attributes = vars(model)
    if TOKENIZER_ATTRIBUTE not in attributes:
        if not model.name_or_path:
            raise InputError("This model was not loaded from a directory. Pass its tokenizer as `tokenizer`.")
        files = getattr(model, "tokenizer_files", None)  # our classes keep those of a local directory
        (model_name,) = apply_revision(getattr(model, "hub_revision", None), str(model.name_or_path))
        with GLOBAL_STATE_LOCK, tempfile.TemporaryDirectory() as directory:
            for name, content in (files or {}).items():
                Path(directory, name).write_bytes(content)
            attributes[TOKENIZER_ATTRIBUTE] = task.load_tokenizer(directory if files else model_name)
    return attributes[TOKENIZER_ATTRIBUTE]


def load_language_model(model: ModelOrName, **options: Any) -> tuple[PreTrainedModel, TokenizersBackend]:
    task, loaded_model, tokenizer = load_task_model(model, **options)
    if not isinstance(task, LanguageModeling):
        raise InputError(f"This is a {task.name} model, not a language model. Use `predict` or `evaluate` with it.")
    return loaded_model, tokenizer
