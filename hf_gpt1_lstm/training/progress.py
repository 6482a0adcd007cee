"""Progress reporting: a progress bar on standard error, and a record for each event in the log and the tracker."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path

from accelerate import Accelerator
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from hf_gpt1_lstm.tasks.base import Metrics
from hf_gpt1_lstm.training.checkpoints import TrainerState
from hf_gpt1_lstm.training.distributed import is_main_process
from hf_gpt1_lstm.utils.devices import describe_device

LOG_INTERVAL_STEPS = 10
PRINT_INTERVAL_SECONDS = 30  # when standard error is not a terminal


def log_on_main_process(message: str) -> None:
    if is_main_process():
        print(message, file=sys.stderr, flush=True)


def format_metrics(metrics: Metrics) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())


def describe_hardware(accelerator: Accelerator) -> str:
    precision = "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
    prefix = f"{accelerator.num_processes} processes, each on " if accelerator.num_processes > 1 else ""
    return f"{prefix}{describe_device(accelerator.device)}, {precision}"


class ProgressReporter:
    """Writes and prints only in the main process."""

    def __init__(self, log_path: Path, accelerator: Accelerator) -> None:
        self.log_path, self.accelerator = log_path, accelerator
        self.last_print_time = time.monotonic()
        console = Console(stderr=True)
        self.is_live = is_main_process() and (console.is_interactive or console.is_jupyter)
        columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
        self.bar = Progress(*columns, console=console, disable=not self.is_live, transient=True, refresh_per_second=2)
        self.task_id = self.bar.add_task("", total=1.0)

    @contextmanager
    def start_reporting(self, state: TrainerState) -> Iterator[None]:
        """The steps after `state` are about to be repeated, so they are dropped from the log and TensorBoard."""
        if is_main_process():
            _truncate_log(self.log_path, state)
        self.accelerator.init_trackers("hf-gpt1-lstm", init_kwargs={"tensorboard": {"purge_step": state.step + 1}})
        try:
            with self.bar if self.is_live else nullcontext():
                yield
        finally:
            for tracker in self.accelerator.trackers:
                tracker.finish()  # `end_training` would also destroy the process group

    def log_step(self, state: TrainerState, learning_rate: float, losses: Metrics) -> None:
        """Each logged loss is the mean over the steps since the previous record."""
        step, progress = state.step, state.progress
        for name, value in losses.items():
            state.unlogged_losses.setdefault(name, []).append(value)
        means = {name: sum(values) / len(values) for name, values in state.unlogged_losses.items()}
        remaining_time = timedelta(seconds=round(state.seconds * (1 - progress) / progress))
        status = f"step {step}, {format_metrics(means)}, {remaining_time} left"
        self.bar.update(self.task_id, completed=progress, description=status)
        if not self.is_live and time.monotonic() - self.last_print_time > PRINT_INTERVAL_SECONDS:
            self.last_print_time = time.monotonic()
            log_on_main_process(f"{progress:.0%}, {status}")
        if state.owes_validation or step == 1 or step % LOG_INTERVAL_STEPS == 0:
            self._write_record(state, {"learning_rate": learning_rate, **means})
            state.unlogged_losses.clear()

    def log_validation(self, state: TrainerState, epoch: float, is_best: bool, is_training_data: bool) -> None:
        values = {f"valid_{name}": value for name, value in state.metrics.items()}
        self._write_record(state, {"epoch": round(epoch, 3), **values})
        title = "Training metrics" if is_training_data else "Validation"
        summary = format_metrics(state.metrics) + (" (best so far)" if is_best and not is_training_data else "")
        log_on_main_process(f"{title} at step {state.step} (epoch {epoch:.3g}): {summary}")

    def _write_record(self, state: TrainerState, values: Metrics) -> None:
        if is_main_process():
            with self.log_path.open("a") as file:
                file.write(json.dumps({"step": state.step, "seconds": round(state.seconds, 2), **values}) + "\n")
            self.accelerator.log(values, step=state.step)


def _truncate_log(log_path: Path, state: TrainerState) -> None:
    """In place, so that a kill loses no earlier record. A previous kill may have left a partial last line."""
    with log_path.open("ab+") as file:
        file.seek(0)
        size = 0
        for line in file:
            record = json.loads(line) if line.endswith(b"}\n") else None
            if record is None or record["step"] > state.step:
                break
            if state.owes_validation and record["step"] == state.step and "epoch" in record:
                break
            size += len(line)
        file.truncate(size)
