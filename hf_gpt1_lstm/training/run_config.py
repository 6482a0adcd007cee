"""Resolving a `RunConfig` from the task's defaults, a recipe (a TOML file of settings) and the caller's overrides."""

import os
import tomllib
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from hf_gpt1_lstm.data.sources import DataSource
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.loading.model_source import RELEASED_GPT1
from hf_gpt1_lstm.loading.vocabulary_coverage import is_covered_by_gpt1
from hf_gpt1_lstm.tasks.base import RunConfig, Task
from hf_gpt1_lstm.tasks.registry import get_task_for_source
from hf_gpt1_lstm.training.distributed import get_launcher_settings
from hf_gpt1_lstm.training.lora import get_lora_defaults
from hf_gpt1_lstm.training.progress import log_on_main_process
from hf_gpt1_lstm.training_config import TrainingConfig, merge_settings
from hf_gpt1_lstm.utils.files import expand_user_path
from hf_gpt1_lstm.utils.messages import format_argument

RECIPE_FORMAT_VERSION = 1
FALLBACK_MODEL = "lstm"
# The settings that are valid for any model.
COMMON_SETTINGS = {field.name for field in fields(TrainingConfig)} - {"lora_rank"} | {"problem_type"}
NAMED_RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}


def resolve_run_config(
    task: Task,
    train: DataSource,
    valid: DataSource | None,
    model: str | os.PathLike | None,
    recipe: str | os.PathLike | None,
    overrides: dict[str, Any],
) -> RunConfig:
    if not isinstance(model, str | os.PathLike | None):
        raise InputError(
            f"`model` must be a directory or a Hub id, not a {type(model).__name__}. Save a loaded model with its "
            "tokenizer, and pass the directory."
        )
    recipe_settings = {} if recipe is None else read_recipe(recipe)
    if (recipe_task := recipe_settings.pop("task", task.name)) != task.name:
        raise InputError(f"The recipe {recipe} is for the task {recipe_task}, not {task.name}.")
    if model is None and "model" not in recipe_settings and task.default_model == RELEASED_GPT1:
        values = merge_settings(recipe_settings, overrides)
        values = {name: value for name, value in values.items() if name in COMMON_SETTINGS}
        resolve = partial(resolve_run_config, task, train, valid)
        resolve_for_model = partial(resolve, recipe=recipe, overrides=overrides)
        return replace(resolve(FALLBACK_MODEL, None, values), resolve_for_model=resolve_for_model)
    recipe_model = recipe_settings.pop("model", task.default_model)
    model_source = task.resolve_model_source(recipe_model if model is None else model)
    task = get_task_for_source(task.name, model_source)
    defaults = merge_settings(asdict(TrainingConfig()), task.get_defaults(model_source))
    overrides = merge_settings(recipe_settings, overrides)
    if overrides.pop("task_format", task.name) != task.name:
        raise InputError(f"task_format follows from the task, {task.name}. Omit it.")
    recipe_name = None if recipe is None else Path(recipe).name
    run_config = RunConfig(task, train, valid, model_source, recipe_name, defaults, overrides)
    if run_config.settings.lora_rank:
        defaults = defaults | get_lora_defaults(model_source)
    return replace(run_config, defaults=defaults, overrides=overrides | get_launcher_settings(run_config.settings))


def select_default_model(run_config: RunConfig, resumed_model: str | None) -> RunConfig:
    """The released GPT-1 if it can read the training text, or if the unfinished run uses it. Otherwise an LSTM."""
    if (resolve := run_config.resolve_for_model) is None:
        return run_config
    if resumed_model == RELEASED_GPT1:
        return resolve(RELEASED_GPT1)
    examples = run_config.task.load_training_examples(run_config)
    return replace(resolve(select_model_name(list(run_config.task.list_texts(examples)))), train_examples=examples)


def select_model_name(texts: list[str]) -> str:
    if not texts or is_covered_by_gpt1(texts):
        return RELEASED_GPT1
    log_on_main_process(
        "The text is mostly outside GPT-1's English vocabulary, so an LSTM is trained from scratch, "
        f"as with {format_argument('model', FALLBACK_MODEL)}."
    )
    return FALLBACK_MODEL


def read_recipe(name: str | os.PathLike) -> dict[str, Any]:
    """The recipe's settings, which may include `task` and `model`. `name` is a key of `NAMED_RECIPES` or a path."""
    path = NAMED_RECIPES.get(os.fspath(name), Path(expand_user_path(name)))
    if not path.is_file():
        raise InputError(
            f"There is no recipe {os.fspath(name)!r}. Pass a TOML file, or one of: {', '.join(NAMED_RECIPES)}."
        )
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f'{path} is not a TOML file of lines like `epochs = 3` or `cell = "gru"`: {error}') from error
    version = values.pop("format_version", RECIPE_FORMAT_VERSION)
    if str(version) != str(RECIPE_FORMAT_VERSION):  # any value may be quoted
        raise InputError(f"{path} has format_version={version}, not {RECIPE_FORMAT_VERSION}. Upgrade hf-gpt1-lstm.")
    return values
