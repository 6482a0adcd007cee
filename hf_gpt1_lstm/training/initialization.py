"""The checkpoint that a run starts from, saved for `Trainer` or a custom loop."""

import logging
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from hf_gpt1_lstm.data.readers.arrow import load_if_on_hub
from hf_gpt1_lstm.data.sources import DataSource, read_lines
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.loading.pretrained import suppress_transformers_logs
from hf_gpt1_lstm.models.peft_utils import list_head_modules
from hf_gpt1_lstm.tasks.base import DataSplits, RunConfig, Task
from hf_gpt1_lstm.training.output_directory import is_system_file
from hf_gpt1_lstm.training.run_config import resolve_run_config, select_model_name
from hf_gpt1_lstm.utils.global_state import GLOBAL_STATE_LOCK
from hf_gpt1_lstm.utils.messages import format_argument

logger = logging.getLogger(__name__)


def write_initial_checkpoint(
    task: Task,
    source: DataSource | None,
    out: str | os.PathLike,
    model: str | os.PathLike | None,
    recipe: str | os.PathLike | None,
    overrides: dict[str, Any],
) -> Path:
    directory = Path(out).expanduser()
    if directory.exists() and not (directory.is_dir() and all(map(is_system_file, directory.iterdir()))):
        raise InputError(f"{directory} exists. Choose a new or empty directory for {format_argument('out')}.")
    if source is not None and isinstance(source.data, Iterator):  # it may be read twice
        source = replace(source, data=list(source.data))
    run_config = resolve_run_config(task, source or DataSource([]), None, model, recipe, overrides)
    examples, texts = (None, []) if source is None else _read_data(run_config)
    if run_config.resolve_for_model is not None:
        input_texts = texts if examples is None else list(run_config.task.list_texts(examples))
        run_config = run_config.resolve_for_model(select_model_name(input_texts))
    if source is None and not run_config.model_source.pretrained_vocab_size:
        raise InputError(
            f"{task.name} with {run_config.model_source.public_name} needs text to learn a vocabulary from. Pass "
            f"{format_argument('data')}, or a {format_argument('model')} that has a vocabulary."
        )
    task = run_config.task
    task.check_settings(run_config)
    with GLOBAL_STATE_LOCK, torch.random.fork_rng(devices=[]), tempfile.TemporaryDirectory() as temporary_directory:
        torch.manual_seed(run_config.settings.seed)
        run_config = replace(run_config, temporary_directory=Path(temporary_directory))
        if examples is None:
            initial_model, tokenizer = task.build_from_texts(run_config, texts)
        else:  # none is held out
            splits = DataSplits(examples, examples, examples, duplicate_count=0, validates_on_training_data=True)
            _, dataset, initial_model = task.build_from_splits(run_config, splits)
            tokenizer = dataset.tokenizer
        if initial_model.config.is_encoder_decoder and not run_config.model_source.pretrained_vocab_size:
            # The data may be a sample, so a token that its targets lack may occur in training or evaluation.
            initial_model.allow_tokens(torch.ones_like(initial_model.lm_head.bias, dtype=torch.bool))
        # The head infers it from its labels, which the user of the checkpoint chooses.
        initial_model.config.problem_type = run_config.config_fields.get("problem_type")
        if list_head_modules(initial_model):  # the calibration belongs to the head's weights
            initial_model.config.update({"logit_bias": None, "logit_temperature": 1.0})
    try:
        _save_checkpoint(initial_model, tokenizer, directory)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{directory} could not be written: {error}") from error
    return directory


def _read_data(run_config: RunConfig) -> tuple[Any, list[str]]:
    """The task's examples or, if the data has no targets, None and its lines."""
    task, source = run_config.task, run_config.train
    try:
        return task.load_training_examples(run_config), []
    except InputError as error:
        try:
            texts = list(read_lines(load_if_on_hub(source.data), source.get_options("train", None)))
        except InputError:
            raise error from None
        if not any(map(str.strip, texts)):
            raise
        logger.warning("%s is read as plain text, since it has no examples of %s. (%s)", source.name, task.name, error)
        return None, texts


def _save_checkpoint(model: Any, tokenizer: Any, directory: Path) -> None:
    """Without a task head's weights, so that `from_pretrained` accepts any `num_labels`."""
    prefixes = tuple(f"{name}." for name in list_head_modules(model))
    weights = {name: weight for name, weight in model.state_dict().items() if not name.startswith(prefixes)}
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=directory) as staging_directory, suppress_transformers_logs():
        model.save_pretrained(staging_directory, state_dict=weights)
        tokenizer.save_pretrained(staging_directory)
        if prefixes:  # the name of a head would make the commands and `from_pretrained` expect its weights
            model.config.architectures = [type(model.base_model).__name__]
            model.config.save_pretrained(staging_directory)
        # Nothing loads without config.json, so it is moved last.
        for file in sorted(Path(staging_directory).iterdir(), key=lambda file: file.name == "config.json"):
            file.replace(directory / file.name)
