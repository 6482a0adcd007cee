"""A complete run: from a task and its data to a saved model."""

import logging
import os
import shlex
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from safetensors import SafetensorError
from transformers import TokenizersBackend

from hf_gpt1_lstm.data.sources import DataSource
from hf_gpt1_lstm.data.splits import describe_training_metrics
from hf_gpt1_lstm.errors import InputError, TrainingError
from hf_gpt1_lstm.hub.cards import describe_validation, write_card
from hf_gpt1_lstm.hub.push import check_push, push
from hf_gpt1_lstm.tasks.base import Metrics, Report, RunConfig, Task, TrainingComponents
from hf_gpt1_lstm.tasks.registry import find_unused_settings
from hf_gpt1_lstm.training import distributed
from hf_gpt1_lstm.training.checkpoints import CheckpointManager, TrainerState, load_checkpoint_tokenizer
from hf_gpt1_lstm.training.distillation import DistillationRunConfig, add_teacher
from hf_gpt1_lstm.training.loop import TrainingLoop
from hf_gpt1_lstm.training.lora import LoraAdapters
from hf_gpt1_lstm.training.optimization import freeze_lower_layers
from hf_gpt1_lstm.training.output_directory import RUNTIME_SETTINGS, OutputDirectory, Record, list_changes
from hf_gpt1_lstm.training.progress import describe_hardware, log_on_main_process
from hf_gpt1_lstm.training.run_config import resolve_run_config, select_default_model
from hf_gpt1_lstm.utils.files import choose_name
from hf_gpt1_lstm.utils.messages import format_argument, format_count
from hf_gpt1_lstm.utils.report_tables import split_report

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A finished run. It is path-like, and accepted wherever the path of its model is."""

    out: Path
    metrics: Metrics  # of the saved model, on the validation data
    best_step: int
    steps: int
    seconds: float
    validates_on_training_data: bool = False  # if true, `metrics` are training metrics
    details: Report = field(default_factory=dict, repr=False)  # the other keys that `evaluate` returns

    def __fspath__(self) -> str:
        return str(self.out)


@dataclass(frozen=True)
class TrainingInputs:
    """The data and the models that a run reads."""

    train: DataSource
    valid: DataSource | None
    unlabeled: DataSource | None
    model: str | os.PathLike | None
    teacher: str | os.PathLike | None


def run_training(
    task: Task,
    inputs: TrainingInputs,
    out: str | os.PathLike,
    recipe: str | os.PathLike | None,
    overwrite: bool,
    overrides: dict[str, Any],
    check_preconditions: Callable[[], None] = lambda: None,
) -> Run:
    """Under a launcher, every process calls this and gets the same result.

    The main process calls `check_preconditions` before any data is read; it raises to reject the run.
    """
    output_directory = OutputDirectory(Path(out).expanduser(), overwrite)
    run_config = resolve_run_config(task, inputs.train, inputs.valid, inputs.model, recipe, overrides)
    run_config = add_teacher(run_config, inputs.teacher, inputs.unlabeled, output_directory.teacher_cache_path)
    sources = [
        run_config.model_source,
        *([run_config.teacher] if isinstance(run_config, DistillationRunConfig) else []),
    ]
    for name in (source.name for source in sources if source.pretrained_config):
        run_directories = output_directory.checkpoints_path, output_directory.snapshots_path
        if Path(name).resolve().parent in map(Path.resolve, run_directories):
            raise InputError(
                f"{name} is a checkpoint of {out}, which this run would delete or move. Copy it elsewhere, or "
                f"choose another {format_argument('out')}."
            )
    with distributed.create_accelerator(run_config.settings, output_directory.trackers_path) as accelerator:
        if accelerator.num_processes > 1 and run_config.reads_standard_input:
            raise InputError("Several processes cannot share standard input. Save the data to a file, and pass that.")
        try:
            with ExitStack() as stack:
                distributed.run_on_main_process(check_preconditions)
                distributed.run_on_main_process(lambda: stack.enter_context(output_directory.acquire_lock()))
                temporary_directory = output_directory.temporary_path
                if not accelerator.is_main_process:
                    local_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
                    temporary_directory = Path(stack.enter_context(local_directory))
                resumed_model = distributed.run_on_main_process(partial(_find_resumed_model, output_directory))
                run_config = distributed.run_on_main_process_first(
                    partial(select_default_model, run_config, resumed_model)
                )
                return _train_model(run_config, output_directory, temporary_directory, accelerator)
        except (OSError, SafetensorError) as error:
            message = f"The run in {out} could not read or write a file: {error}."
            if output_directory.list_checkpoints("step"):
                message += " The last checkpoint is intact: fix the cause and repeat the command to resume."
            raise TrainingError(message) from error


def _find_resumed_model(output_directory: OutputDirectory) -> str | None:
    resumable_run = None if output_directory.overwrite else output_directory.find_resumable_run()
    return resumable_run[0]["model"] if resumable_run else None


def _train_model(
    run_config: RunConfig, output_directory: OutputDirectory, temporary_directory: Path, accelerator: Accelerator
) -> Run:
    task = run_config.task
    # Not an error, since one recipe may serve several tasks.
    for name, task_name in find_unused_settings(task, run_config.settings).items():
        logger.warning(f"{name} is for the task {task_name}, and has no effect on {task.name}.")
    components = _prepare_components(run_config, output_directory, temporary_directory)
    run_config = components.run_config
    record, settings = run_config.build_record(components.fingerprint), run_config.settings
    if any(other_record != record for other_record in distributed.all_gather(record)):
        raise InputError("The processes differ in their data or settings. Use the same on every machine.")

    summary, lora = components.summary | {"parameters": components.model.num_parameters()}, None
    if settings.lora_rank and (pretrained_config := run_config.model_source.pretrained_config):
        lora = LoraAdapters(components.model, settings, pretrained_config.vocab_size)
        summary["adapter parameters"] = sum(factor.numel() for factor in lora.factors)
    elif settings.trainable_blocks:
        freeze_lower_layers(components.model, settings.trainable_blocks)
    defaults = run_config.stored_defaults or run_config.defaults
    distributed.run_on_main_process(lambda: output_directory.initialize_run(record | {"defaults": defaults}))
    log_on_main_process(f"{task.name}: {', '.join(format_count(count, name) for name, count in summary.items())}.")
    values, requested_values = run_config.values.items(), replace(run_config, stored_defaults=None).values
    if restored := [f"{name}={value}" for name, value in values if value != requested_values.get(name, value)]:
        log_on_main_process(f"The run keeps its original settings: {', '.join(restored)}.")

    checkpoints = CheckpointManager(output_directory, components, lora)
    state = TrainingLoop(checkpoints, settings, accelerator).run()
    if components.validates_on_training_data:
        log_on_main_process(describe_training_metrics())
    record["summary"] = summary
    return distributed.run_on_main_process(
        lambda: _save_best_model(run_config, checkpoints, record, state, accelerator)
    )


def _prepare_components(
    run_config: RunConfig, output_directory: OutputDirectory, temporary_directory: Path
) -> TrainingComponents:
    """Prepare with the unfinished run's defaults, if there is one. With `overwrite`, only if its data matches."""
    if stored_run := distributed.run_on_main_process(lambda: _read_stored_run(run_config, output_directory)):
        stored_record, tokenizer = stored_run
        model_source = replace(run_config.model_source, resumed_tokenizer=tokenizer)
        resumed_config = replace(run_config, stored_defaults=stored_record["defaults"], model_source=model_source)
        with suppress(InputError) if output_directory.overwrite else nullcontext():
            components = distributed.run_on_main_process_first(lambda: resumed_config.prepare(temporary_directory))
            record = components.run_config.build_record(components.fingerprint)
            if not output_directory.overwrite or not list_changes(stored_record, record):
                return components
    return distributed.run_on_main_process_first(lambda: run_config.prepare(temporary_directory))


def _read_stored_run(
    run_config: RunConfig, output_directory: OutputDirectory
) -> tuple[Record, TokenizersBackend | None] | None:
    """The record and the trained tokenizer of the unfinished run, which another release may compute differently."""
    if (resumable_run := output_directory.find_resumable_run()) is None:
        return None
    (record, checkpoint_path), source = resumable_run, run_config.model_source
    if (record["task"], record["model"]) != (run_config.task.name, source.public_name):
        return None
    defaults = record["defaults"] | {name: run_config.defaults[name] for name in RUNTIME_SETTINGS}
    is_changed = bool(list_changes(record, replace(run_config, defaults=defaults).build_record(record["data"])))
    is_redundant = is_changed or defaults == run_config.defaults
    if output_directory.overwrite and (is_redundant or run_config.reads_standard_input):
        return None  # `_prepare_components` need not, or cannot, read the data twice
    tokenizer = None if source.pretrained_vocab_size or is_changed else load_checkpoint_tokenizer(checkpoint_path)
    return record | {"defaults": defaults}, tokenizer


def _save_best_model(
    run_config: RunConfig, checkpoints: CheckpointManager, record: Record, state: TrainerState, accelerator: Accelerator
) -> Run:
    components, output_directory = checkpoints.components, checkpoints.output_directory
    model, best_state = checkpoints.load_best()
    report = components.calibrate(model.to(accelerator.device)) if components.calibrate else best_state.metrics
    components.model.config = model.config  # with the calibration
    (metrics, details), is_training_data = split_report(report), components.validates_on_training_data
    if is_training_data:  # an interval would suggest a range for new data
        details.pop("confidence_intervals", None)
    result = {
        "metrics": metrics,
        "details": details,
        "best_step": best_state.step,
        "steps": state.step,
        "epochs": state.step / components.batch_sampler.steps_per_epoch,
        "seconds": state.seconds,
        "hardware": describe_hardware(accelerator),
    }
    validation = describe_validation(run_config.valid.name if run_config.valid else None, is_training_data)
    record = record | {"result": result, "validation": validation}

    directory, log_path = output_directory.temporary_path / "finished", output_directory.log_path
    checkpoints.save_model(directory, model.state_dict())
    owned_files = output_directory.find_owned_files()
    choose_free_name = partial(choose_name, directory=output_directory.path, owned_names=owned_files)
    task, source, data_name = run_config.task, run_config.model_source, run_config.train.name
    write_card(directory, task, components.model, source, data_name, record, log_path, choose_free_name)
    output_directory.finalize_run(directory, record)
    return Run(output_directory.path, metrics, best_state.step, state.step, state.seconds, is_training_data, details)


@contextmanager
def push_after_training(out: str | os.PathLike, repo_id: str | None, public: bool) -> Iterator[Callable[[], None]]:
    """Yield `check_preconditions` for `run_training`, and push the model from the main process after the block."""
    if repo_id is None and public:
        remedy = f"Add {format_argument('push', 'OWNER/NAME')}, or omit it."
        raise InputError(f"{format_argument('public')} applies to a push. {remedy}")

    def check_repository() -> None:
        try:
            if repo_id is not None:
                check_push(repo_id, public)
        except InputError as error:
            raise InputError(f"{error} Training has not started.") from error

    yield check_repository
    if repo_id is None or not distributed.is_main_process():
        return
    directory = Path(out).expanduser()
    try:
        log_on_main_process(f"Pushed to {push(directory, repo_id, public=public)}")
    except InputError as error:
        command = shlex.join(["gpt1-lstm", "push", str(directory), repo_id, *["--public"] * public])
        raise InputError(f"{error} The model is trained and saved. To finish, run: {command}") from error
