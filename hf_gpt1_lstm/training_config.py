"""The settings of a training run. The defaults here are the GPT-1 paper's fine-tuning recipe."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin

import numpy as np

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.utils.messages import suggest_name

DURATION_SETTINGS = ("epochs", "max_steps", "max_minutes")


@dataclass(frozen=True)
class TrainingConfig:
    """docs/training.md describes each field. If a new field's default changes results, add it to `LEGACY_SETTINGS`."""

    # The run ends at the first of these limits.
    epochs: float | None = 3
    max_steps: int | None = None
    max_minutes: float | None = None
    min_steps: int | None = None  # extends `epochs` on tiny data

    batch_size: int = 32
    tokens_per_pass: int | None = None
    max_length: int | None = None
    seed: int = 42

    optimizer: Literal["adamw", "muon", "sgd"] = "adamw"
    learning_rate: float = 6.25e-5
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    weight_decay: float = 0.01
    embedding_weight_decay: float | None = None
    max_grad_norm: float = 1.0
    average_start: float | None = None

    schedule: Literal["linear", "cosine", "exponential", "constant"] = "linear"
    warmup_share: float = 0.002
    warmup_steps: int = 0
    decay_start: float = 0.0
    final_rate_ratio: float = 0.0

    trainable_blocks: int | None = None
    lora_rank: int = 0
    lora_alpha: float = 16.0

    augmented_rows: int | None = None  # for a teacher to label; None derives it from the data

    valid_share: float | None = None
    deduplicate_validation: bool = True
    validation_version: int = 3  # of the rules that hold out rows, select the checkpoint and calibrate it
    early_stopping_patience: int | Literal["auto"] | None = "auto"  # in validations
    eval_steps: int | None = None
    save_steps: int | None = None
    snapshot_steps: int | Literal["powers-of-two"] | None = None  # the interval of the models that are kept
    tracker: str | None = None

    vocabulary: Literal["auto", "word", "char", "bpe", "chinese-words"] = "auto"
    vocab_size: int | None = None
    min_count: int | None = None
    extend_vocabulary: bool = True
    mark_capitals: bool = False
    label_base: int = 0
    class_name_rows: int = 0
    encoding_version: int = 3  # of the rules that encode labeled rows as token ids
    sampled_softmax: int = 0
    dropout_ramp_epochs: float = 0.0

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    activation_checkpointing: bool = False

    def __post_init__(self) -> None:
        non_negative = {"seed", "label_base", "warmup_steps", "weight_decay", "max_grad_norm", "learning_rate"}
        non_negative |= {"embedding_weight_decay", "sampled_softmax", "dropout_ramp_epochs", "lora_rank"}
        non_negative |= {"augmented_rows", "class_name_rows"}
        fractions = {"adam_beta1", "adam_beta2", "warmup_share", "decay_start", "final_rate_ratio", "average_start"}
        for name, value in vars(self).items():
            if isinstance(value, bool) or not isinstance(value, int | float):
                continue
            if name in non_negative | fractions and value < 0:
                raise InputError(f"{name}={value} is out of range: it must be >= 0.")
            if name not in non_negative | fractions and value <= 0:
                raise InputError(f"{name}={value} is out of range: it must be > 0.")
            if name in fractions | {"valid_share"} and value >= 1:
                raise InputError(f"{name}={value} is out of range: it must be < 1.")
        if all(getattr(self, name) is None for name in DURATION_SETTINGS):
            raise InputError("The run has no duration limit. Set epochs, max_steps or max_minutes.")
        if self.schedule == "exponential" and self.final_rate_ratio == 0:
            raise InputError("schedule=exponential needs final_rate_ratio > 0. Set it, for example to 0.01.")


def merge_settings(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers take precedence. A layer that sets any duration limit clears those of earlier layers."""
    merged: dict[str, Any] = {}
    for values in layers:
        if any(values.get(name) is not None for name in DURATION_SETTINGS):
            merged |= dict.fromkeys((*DURATION_SETTINGS, "min_steps"))
        merged |= values
    return merged


def split_settings(values: Mapping[str, Any], config_types: Mapping[str, Any]) -> tuple[TrainingConfig, dict[str, Any]]:
    """Split `values` into the training settings and the model's config fields, converted to their types."""
    setting_types = {field.name: field.type for field in fields(TrainingConfig)}
    types = {**config_types, **setting_types}
    for name in values.keys() - types.keys():
        raise InputError(f"There is no setting {name!r}. {suggest_name(name, types)}")
    converted = {name: _convert_value(name, value, types[name]) for name, value in values.items()}
    settings = {name: converted.pop(name) for name in list(converted) if name in setting_types}
    return TrainingConfig(**settings), converted


def _convert_value(name: str, raw_value: Any, annotation: Any) -> Any:
    """Convert `raw_value`, which may be a string from the command line, to the annotated type."""
    options = [annotation] if get_origin(annotation) is Literal else get_args(annotation) or [annotation]
    literals = [literal for option in options if get_origin(option) is Literal for literal in get_args(option)]
    types = [get_origin(option) or option for option in options if get_origin(option) is not Literal]
    value = raw_value.item() if isinstance(raw_value, np.generic) else raw_value
    if isinstance(raw_value, str):
        value = _parse_value(raw_value)
    if raw_value in literals or (isinstance(raw_value, str) and str in types and value is not None):
        return raw_value
    if isinstance(value, int | float) and not isinstance(value, bool):
        is_integer = abs(value) < 2**63 and value == int(value)
        if (float in types and abs(value) < 3e38) or (int in types and is_integer):  # the range of fp32
            return float(value) if float in types else int(value)
    elif type(value) in types:
        return value
    names = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "none"}
    expected = " or ".join([*map(repr, literals), *(names.get(type_, "JSON") for type_ in types)])
    raise InputError(f"{name}={raw_value!r} is invalid: it must be {expected}.")


def _parse_value(text: str) -> Any:
    constants = {"true": True, "false": False, "none": None, "null": None}
    if text.lower() in constants:
        return constants[text.lower()]
    for parse in (int, float, json.loads):
        try:
            return parse(text)
        except ValueError:
            continue
    return text
