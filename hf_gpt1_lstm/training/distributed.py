"""The run's `Accelerator`, and collectives between the processes that `torchrun` or `accelerate launch` started.

Each process holds the whole model and computes its shard of every batch. Only the main process validates, writes and
prints. All processes must call the collectives in the same order; without a launcher they are plain calls.
"""

import atexit
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, utils
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.tracking import LOGGER_TYPE_TO_CLASS

from hf_gpt1_lstm.errors import InputError, TrainingError, import_extra
from hf_gpt1_lstm.training_config import TrainingConfig
from hf_gpt1_lstm.utils.devices import select_device, should_use_bf16
from hf_gpt1_lstm.utils.messages import suggest_name

logger = logging.getLogger(__name__)

# Long, because the other processes wait while the main process reads a large corpus or validates.
PROCESS_GROUP_TIMEOUT = timedelta(hours=2)
RNG_LOCK = threading.RLock()

# `accelerate launch` passes its options as environment variables. By variable: the option and its supported values.
LAUNCHER_OPTIONS = {
    "ACCELERATE_MIXED_PRECISION": ("mixed_precision", ("no", "bf16", "fp16")),
    "ACCELERATE_USE_DEEPSPEED": ("use_deepspeed", ("false",)),
    "ACCELERATE_USE_FSDP": ("use_fsdp", ("false",)),
    "ACCELERATE_USE_MEGATRON_LM": ("use_megatron_lm", ("false",)),
    "ACCELERATE_USE_PARALLELISM_CONFIG": ("use_parallelism_config", ("false",)),
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": ("gradient_accumulation_steps", ("1",)),
}


def get_launcher_settings(settings: TrainingConfig) -> dict[str, str]:
    """The settings that Accelerate's options override. Raise `InputError` for an unsupported option."""
    for variable, (option, supported_values) in LAUNCHER_OPTIONS.items():
        if (value := os.environ.get(variable, supported_values[0]).lower()) not in supported_values:
            raise InputError(
                f"`train` does not support Accelerate's option {option}={value} ({variable}). "
                f"Set it to {' or '.join(supported_values)}."
            )
    overrides = {"device": "cpu"} if utils.parse_flag_from_env("ACCELERATE_USE_CPU") else {}
    if settings.precision == "auto" and (precision := os.environ.get("ACCELERATE_MIXED_PRECISION", "").lower()):
        overrides["precision"] = "fp32" if precision == "no" else precision
    return overrides


@contextmanager
def create_accelerator(settings: TrainingConfig, tracker_directory: Path | None = None) -> Iterator[Accelerator]:
    """An `Accelerator` that is valid inside the block, and independent of any that the caller has."""
    if settings.tracker == "tensorboard":
        import_extra("tensorboard", "tensorboard", "tracker=tensorboard")
    elif settings.tracker is not None and settings.tracker not in LOGGER_TYPE_TO_CLASS:
        raise InputError(
            f"Unknown tracker {settings.tracker!r}. {suggest_name(settings.tracker, LOGGER_TYPE_TO_CLASS)}"
        )
    device = select_device(settings.device)
    if settings.precision == "fp16" and device.type == "cpu":  # Accelerate would silently train in fp32
        raise InputError("precision=fp16 (Accelerate's mixed_precision=fp16) needs a GPU. On a CPU use bf16 or fp32.")
    mixed_precision = "bf16" if should_use_bf16(settings.precision, device) else "no"

    with _isolate_global_state(), isolate_accelerate_state():
        accelerator = Accelerator(
            cpu=device.type == "cpu",
            mixed_precision="fp16" if settings.precision == "fp16" else mixed_precision,
            dynamo_backend="no",
            kwargs_handlers=[
                utils.InitProcessGroupKwargs(timeout=PROCESS_GROUP_TIMEOUT),
                utils.DistributedDataParallelKwargs(find_unused_parameters=True),  # such as `lm_head.bias` at lm_coef=0
            ],
            log_with=settings.tracker,
            project_dir=tracker_directory,
        )
        # Given to the constructor, the launcher's dynamo options would enable TF32 for the whole process.
        accelerator.state.dynamo_plugin = utils.TorchDynamoPlugin()
        if settings.tracker and not accelerator.log_with:  # Accelerate would only warn
            raise InputError(f"tracker={settings.tracker} is not installed. Install it, or omit `tracker`.")
        if not accelerator.is_main_process:
            logging.getLogger("hf_gpt1_lstm").setLevel(logging.ERROR)  # warnings would repeat the main process's
        # `accelerate launch` sets both variables for --num_processes > 1, even when it then starts one process.
        if accelerator.num_processes == 1 and {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= os.environ.keys():
            logger.warning("`accelerate launch` started only one process. For several on CPUs, use `torchrun`.")
        atexit.unregister(_destroy_process_group)
        yield accelerator
        if accelerator.num_processes > 1:
            # At exit, because another run may follow; and not after a failure, when it could hang.
            atexit.register(_destroy_process_group)


def is_main_process() -> bool:
    """True without a launcher. Valid before, during and after a run."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() == 0
    return "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"


def all_gather[Value](value: Value) -> list[Value]:
    """Every process's `value`, by process index. Tensors in it must be on the CPU."""
    with translate_connection_errors():
        return utils.gather_object([value])


def run_on_all_processes[Result](function: Callable[[], Result]) -> Result:
    """If `function` raises in one process, all raise, so that none blocks in a later collective."""
    try:
        result = function()
    except Exception as error:
        all_gather((isinstance(error, InputError), f"In process {PartialState().process_index}: {error}"))
        raise
    failures: list[Any] = all_gather(None)
    for is_input_error, message in filter(None, failures):
        raise (InputError if is_input_error else TrainingError)(message)
    return result


def run_on_main_process[Result](function: Callable[[], Result]) -> Result:
    """Call `function` in the main process and broadcast its result."""
    result = run_on_all_processes(lambda: function() if PartialState().is_main_process else None)
    with translate_connection_errors():
        return utils.broadcast_object_list([result])[0]


def run_on_main_process_first[Result](function: Callable[[], Result]) -> Result:
    """Call `function` in the main process and then in the others, which reuse its downloads and caches."""
    is_main = PartialState().is_main_process
    main_result: Any = run_on_all_processes(lambda: function() if is_main else None)
    return run_on_all_processes(lambda: main_result if is_main else function())


@contextmanager
def translate_connection_errors() -> Iterator[None]:
    """Raise `TrainingError` if a collective fails, including DDP's in the forward and backward passes."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):  # gloo raises a plain RuntimeError
            raise
        raise TrainingError(
            f"Process {PartialState().process_index} lost its connection to the other processes "
            f"({str(error).splitlines()[0]}). The last checkpoint is intact: repeat the command to resume."
        ) from error


@contextmanager
def isolate_accelerate_state() -> Iterator[None]:
    """Swap out Accelerate's singletons, which reject a second device or precision, and restore them afterwards."""
    states = [state_class._shared_state for state_class in (PartialState, AcceleratorState, GradientState)]
    snapshots = [state.copy() for state in states]
    for state in states:
        state.clear()
    try:
        yield
    finally:
        for state, snapshot in zip(states, snapshots, strict=True):
            state.clear()
            state.update(snapshot)


@contextmanager
def _isolate_global_state() -> Iterator[None]:
    """Serialize runs, which use PyTorch's global RNG, and restore the RNG, the log level and the thread count."""
    package_logger = logging.getLogger("hf_gpt1_lstm")
    with RNG_LOCK, torch.random.fork_rng(devices=range(torch.accelerator.device_count())):
        level, thread_count = package_logger.level, torch.get_num_threads()
        try:
            yield
        finally:
            package_logger.setLevel(level)
            if torch.get_num_threads() != thread_count:  # Accelerate sets it for several CPU processes
                torch.set_num_threads(thread_count)


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
